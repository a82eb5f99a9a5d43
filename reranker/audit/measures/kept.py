"""The first searches that an audit reads, kept whole: for examples, and to try a policy on."""

from typing import Any

import numpy as np
import pandas as pd

from reranker.audit.inputs.batch import Batch, Source
from reranker.core.measures import Ints
from reranker.tables import group_frame

MAX_ROWS = 2**20
MAX_SAMPLE_ROWS = 100_000  # of long lists, fewer are taken
FIRST_RESULTS, PASSED_OVER = 5, 3


class KeptSearches:
    def __init__(self) -> None:
        self._batches: list[dict[str, Any]] = []
        self._rows = 0

    def add(self, batch: Batch, real: str) -> None:
        if self._rows < MAX_ROWS:
            self._rows += len(batch.documents)
            stage, ranks = batch.stages[real], np.full(len(batch.documents), np.inf, np.float32)
            ranks[stage.rows] = stage.ranks
            columns = {"document": batch.documents, "rank": ranks}
            columns |= {"score": batch.scores, "label": batch.labels}
            queries = np.where(batch.counted > 0, batch.queries, -1)
            self._batches.append({"queries": queries, "offsets": batch.offsets, "rows": columns})

    def example(self, source: Source, query: int, group: str) -> dict[str, Any]:
        """A search's first results, and the best placed members of `group` that are not there."""
        found = np.flatnonzero(self._queries() == query)[:1]
        *_, members = source.members.values()
        if not len(found) or members.weights is not None:
            return {}
        rows = self._table(found)
        documents, ranks = rows["document"].to_numpy(), rows["rank"].to_numpy()
        labels = [
            (name,) if isinstance(name, str) else name or () for name in members.values(documents)
        ]
        results = [
            {
                "rank": None if rank == np.inf else int(rank) + 1,
                "docno": source.ids[document],
                "group": ", ".join(names) or None,
            }
            for rank, document, names in zip(ranks, documents, labels, strict=True)
        ]
        first = min(int((ranks < (source.rules.depth or np.inf)).sum()), FIRST_RESULTS)
        passed_over = [
            one
            for one, names in zip(results[first:], labels[first:], strict=True)
            if group in names
        ]
        return {"first_results": results[:first], "passed_over": passed_over[:PASSED_OVER]}

    def sample(self, source: Source, count: int) -> pd.DataFrame:
        """Up to `count` searches as a table, the same ones whatever the order of the queries."""
        queries = self._queries()
        lists = np.argsort(queries, kind="stable")[np.count_nonzero(queries < 0) :]
        count = min(count, MAX_SAMPLE_ROWS * len(queries) // self._rows)
        table = self._table(np.random.default_rng(0).permutation(lists)[:count])
        documents = table.pop("document").to_numpy()
        attributes = (members for members in source.members.values() if not members.is_intersection)
        groups = group_frame(
            {members.attribute: members.values(documents) for members in attributes}
        )
        rank = table.groupby("qid").cumcount()
        return table.assign(docno=documents.astype(str), rank=rank, **groups).astype({"qid": str})

    def _queries(self) -> Ints:
        return np.concatenate([np.empty(0, np.int64), *(one["queries"] for one in self._batches)])

    def _table(self, lists: Ints) -> pd.DataFrame:
        """The rows of some lists, each list's in their real order."""
        starts = np.cumsum([0, *(len(one["queries"]) for one in self._batches)])
        parts: list[dict[str, Any]] = []
        for number in lists.tolist():
            at = int(np.searchsorted(starts, number, "right")) - 1
            batch, first = self._batches[at], number - starts[at]
            rows = slice(*batch["offsets"][first : first + 2])
            part = {name: x[rows] for name, x in batch["rows"].items() if x is not None}
            order = np.lexsort((-part.get("score", part["rank"]), part["rank"]))
            parts.append(
                {"qid": np.full(len(order), len(parts))} | {n: x[order] for n, x in part.items()}
            )
        names = parts[0] if parts else ["qid", "document"]
        return pd.DataFrame(
            {
                name: np.concatenate([np.empty(0, np.int64), *(p[name] for p in parts)])
                for name in names
            }
        )
