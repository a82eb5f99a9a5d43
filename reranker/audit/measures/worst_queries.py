"""Find, in each query, the group that falls furthest below its share of the exposure."""

from typing import Any

import numpy as np
import pandas as pd

from reranker.audit.measures.batch import sums
from reranker.audit.measures.tally import Detail
from reranker.core.measures import Floats, Ints, ratio

# A log may hold any number of queries, so only the most searched are followed.
MAX_PAIRS = 50_000


def query_columns(detail: Detail, count: int) -> dict[str, Any]:
    """The measures of each of a batch's `count` queries, and the group that lost most in it."""
    cells = detail.cells
    rates = detail.exposure / cells.counts
    lowest, highest = np.full(count, np.inf), np.zeros(count)
    np.minimum.at(lowest, cells.queries, rates)
    np.maximum.at(highest, cells.queries, rates)
    highest[sums(cells.queries, None, count) < 2] = 0
    chosen, columns = _most_lost(
        cells.queries, count, detail.due, detail.exposure, detail.available
    )
    names = pd.array([*cells.members.names, None], dtype="str")
    return {
        **{name: values for name, values in detail.measures.items() if name != "best_utility"},
        "exposure_ratio": ratio(lowest, highest),
        "group": names.take(np.append(cells.groups, -1)[chosen]),
        **columns,
    }


class QueryLedger:
    """What each group was due and what it got, summed over the searches for each query."""

    def __init__(self) -> None:
        self._pairs: list[pd.DataFrame] = []

    def add(self, texts: list[str], detail: Detail) -> None:
        cells = detail.cells
        columns = {
            "query": pd.array(texts, dtype="str").take(cells.queries),
            "group": pd.array(cells.members.names, dtype="str").take(cells.groups),
            "searches": 1,
            "due": detail.due,
            "got": detail.exposure,
            "available": detail.available,
        }
        pairs = pd.concat([*self._pairs, pd.DataFrame(columns)])
        pairs = pairs.groupby(["query", "group"], sort=False, as_index=False).sum()
        self._pairs = [pairs.nlargest(MAX_PAIRS, "available") if len(pairs) > MAX_PAIRS else pairs]

    def by_query(self, stage: str) -> pd.DataFrame:
        (pairs,) = self._pairs
        queries, texts = pd.factorize(pairs["query"])
        due, got, available = pairs[["due", "got", "available"]].to_numpy().T
        chosen, columns = _most_lost(queries, len(texts), due, got, available)
        searches = pairs.groupby("query", sort=False)["searches"].max().to_numpy()
        group = pairs["group"].array.take(chosen)
        return pd.DataFrame(
            {"stage": stage, "query": texts, "searches": searches, "group": group, **columns}
        )


def _most_lost(
    queries: Ints, count: int, due: Floats, got: Floats, available: Floats
) -> tuple[Ints, dict[str, Floats]]:
    """Of pairs of a query and a group: each query's worst pair (-1 if none), and its figures."""
    lost, most, chosen = due - got, np.full(count, -np.inf), np.full(count, -1)
    np.maximum.at(most, queries, lost)
    candidates = np.flatnonzero(lost == most[queries])
    chosen[queries[candidates]] = candidates
    due, got, available = (np.append(values, np.nan)[chosen] for values in (due, got, available))
    return chosen, {
        "share": ratio(due, available),
        "exposure_share": ratio(got, available),
        "exposure_lost": np.maximum(due - got, 0),
    }
