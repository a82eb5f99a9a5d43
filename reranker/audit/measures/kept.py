"""The first searches that an audit reads, kept whole: for examples, and to try a policy on."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from indexer.basics.groups import group_names
from reranker.audit.inputs.batch import Batch, Source
from reranker.tables import group_frame

MAX_ROWS = 2**20
MAX_SAMPLE_ROWS = 100_000  # of long lists, fewer are taken
FIRST_RESULTS, PASSED_OVER = 5, 3


class KeptSearches:
    def __init__(self, source: Source) -> None:
        self._source, self._rows = source, 0
        self._parts: list[pd.DataFrame] = []

    def add(self, batch: Batch) -> None:
        if self._source.real and self._rows < MAX_ROWS:
            stage, ranks = batch.stages[self._source.real], np.full(len(batch.documents), np.inf)
            ranks[stage.rows] = stage.ranks
            queries = np.where(batch.counted > 0, batch.queries, -1)  # later pages are no example
            columns = {"qid": self._rows + batch.lists, "query": queries[batch.lists]}
            columns |= {"docno": batch.documents, "rank": ranks}
            numbers = {"score": batch.scores, "label": batch.labels}
            columns |= {name: values for name, values in numbers.items() if values is not None}
            self._parts.append(pd.DataFrame(columns, copy=False))
            self._rows += len(ranks)

    def example(self, query: int, group: str) -> dict[str, Any]:
        """A search's first results, and the best placed members of `group` that are not there."""
        rows = self._rows_of(self._lists["qid"][self._lists["query"] == query].head(1))
        *_, members = self._source.members.values()
        names = map(group_names, members.values(rows["docno"].to_numpy()))
        first: list[dict[str, Any]] = []
        passed_over = []
        for rank, document, its_names in zip(rows["rank"], rows["docno"], names, strict=True):
            result: dict[str, Any] = {"rank": None if rank == np.inf else int(rank) + 1}
            result |= {"docno": self._source.ids[document], "group": ", ".join(its_names) or None}
            if len(first) < FIRST_RESULTS and rank < (self._source.rules.depth or np.inf):
                first.append(result)
            elif group in its_names:
                passed_over.append(result)
        return {"first_results": first, "passed_over": passed_over[:PASSED_OVER]}

    def sample(self, count: int) -> pd.DataFrame:
        """Up to `count` searches as a table, the same ones whatever the order of the queries."""
        count = min(count, max(MAX_SAMPLE_ROWS * len(self._lists) // self._rows, 1))
        rows = self._rows_of(self._lists["qid"].sample(frac=1, random_state=0).head(count))
        members = (one for one in self._source.members.values() if not one.is_intersection)
        groups = {one.attribute: one.values(rows["docno"].to_numpy()) for one in members}
        rows = rows.assign(rank=rows.groupby("qid").cumcount(), **group_frame(groups))
        return rows.drop(columns="query").astype({"qid": str, "docno": str})

    @cached_property
    def _lists(self) -> pd.DataFrame:
        firsts = pd.concat(part[np.diff(part["qid"], prepend=-1) > 0] for part in self._parts)
        return firsts[firsts["query"] >= 0].sort_values("query", kind="stable")

    def _rows_of(self, qids: "pd.Series[int]") -> pd.DataFrame:
        """Each list's are in their real order."""
        rows = pd.concat(part[np.isin(part["qid"], qids)] for part in self._parts)
        best_first = np.lexsort((-rows.get("score", rows["rank"]), rows["rank"], rows["qid"]))
        return rows.iloc[best_first].reset_index(drop=True)
