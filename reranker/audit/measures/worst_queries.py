"""Find, in each query, the group that falls furthest below its share of the exposure."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from reranker.audit.measures.batch import GroupMembers, sums
from reranker.audit.measures.tally import Detail
from reranker.core.measures import Floats, Ints, ratio

# A log may hold any number of queries, so only the most searched are followed.
MAX_PAIRS = 50_000
FIRST_RESULTS, PASSED_OVER = 5, 3

Example = dict[str, Any]  # one search for a query: its first results, and who was passed over


def query_columns(detail: Detail, count: int) -> dict[str, Any]:
    """The measures of each of a batch's `count` lists, and the group that lost most in it."""
    cells = detail.cells
    rates = detail.exposure / cells.counts
    lowest, highest = np.full(count, np.inf), np.zeros(count)
    np.minimum.at(lowest, cells.lists, rates)
    np.maximum.at(highest, cells.lists, rates)
    highest[sums(cells.lists, None, count) < 2] = 0
    chosen, columns = _most_lost(
        cells.lists, count, detail.at_parity, detail.exposure, detail.available
    )
    groups = np.append(cells.groups, -1)[chosen]
    return {
        **detail.measures,
        "exposure_ratio": ratio(lowest, highest),
        "group": cells.members.names.take(groups, allow_fill=True),
        **columns,
    }


class QueryTotals:
    """What parity would give each group and what it got, summed over each query's searches."""

    def __init__(self) -> None:
        self._pairs: pd.DataFrame | None = None

    def add(self, queries: Any, counted: Floats, detail: Detail) -> None:
        """`queries` is a text array that names each list's query."""
        cells = detail.cells
        columns = {
            "query": queries.take(cells.lists),
            "group": cells.members.names.take(cells.groups),
            "searches": counted[cells.lists].astype(np.int64),
            "at_parity": detail.at_parity,
            "got": detail.exposure,
            "available": detail.available,
        }
        pairs = pd.concat([self._pairs, pd.DataFrame(columns)])
        pairs = pairs.groupby(["query", "group"], sort=False, as_index=False).sum()
        self._pairs = pairs.nlargest(MAX_PAIRS, "available") if len(pairs) > MAX_PAIRS else pairs

    def by_query(self) -> pd.DataFrame:
        pairs = self._pairs
        assert pairs is not None
        queries, texts = pd.factorize(pairs["query"])
        at_parity, got, available = pairs[["at_parity", "got", "available"]].to_numpy().T
        chosen, columns = _most_lost(queries, len(texts), at_parity, got, available)
        searches = pairs.groupby("query", sort=False)["searches"].max().to_numpy()
        group = pairs["group"].array.take(chosen)
        return pd.DataFrame({"query": texts, "searches": searches, "group": group, **columns})


def example(
    ids: Sequence[str], members: GroupMembers, ranks: Floats, group: str, k: int | None
) -> Example:
    """One list's first results, and the best placed members of `group` that were not among them.

    The rows come best first. `ranks` count from 0, and are NaN for a row that was not shown.
    """

    def results(rows: Ints) -> list[Example]:
        return [
            {
                "rank": None if np.isnan(ranks[row]) else int(ranks[row]) + 1,
                "docno": ids[row],
                "group": members.label(row),
            }
            for row in rows.tolist()
        ]

    rows, groups = members.of()
    rows = rows[np.asarray(members.names.take(groups) == group, bool)]
    first = np.flatnonzero(ranks < (k or np.inf))[:FIRST_RESULTS]
    passed_over = rows[~np.isin(rows, first)][:PASSED_OVER]
    return {"first_results": results(first), "passed_over": results(passed_over)}


def _most_lost(
    lists: Ints, count: int, at_parity: Floats, got: Floats, available: Floats
) -> tuple[Ints, dict[str, Floats]]:
    """Of pairs of a list and a group: each list's worst pair (-1 if none), and its figures."""
    lost = at_parity - got
    most, chosen = np.full(count, -np.inf), np.full(count, -1)
    np.maximum.at(most, lists, lost)
    candidates = np.flatnonzero(lost == most[lists])
    chosen[lists[candidates]] = candidates
    at_parity, got, available = (
        np.append(values, np.nan)[chosen] for values in (at_parity, got, available)
    )
    return chosen, {
        "share": ratio(at_parity, available),
        "exposure_share": ratio(got, available),
        "exposure_lost": np.maximum(at_parity - got, 0),
    }
