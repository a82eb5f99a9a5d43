"""Which rows are held out, and when."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from reranker.training.lists import Lists

FOLDS = 5
# This many held-out rows settle γ and the calibration; a larger table holds out no more.
ENOUGH_ROWS = 50_000
# With fewer queries, each list is dealt into the folds row by row.
ENOUGH_QUERIES = 10


@dataclass(frozen=True)
class Folds:
    count: int
    tried: int  # folds 0 to tried - 1 are held out in turn
    cuts: NDArray[np.uint64] | None  # the query keys that part the folds; None deals rows

    @classmethod
    def plan(cls, rows: int, keys: NDArray[np.uint64]) -> "Folds":
        count = max(FOLDS, rows // ENOUGH_ROWS)
        by_query = len(keys) >= ENOUGH_QUERIES
        count = min(count, len(keys) if by_query else rows)
        tried = min(count, math.ceil(ENOUGH_ROWS * count / rows))
        cuts = keys[np.arange(1, count) * len(keys) // count] if by_query else None
        return cls(count, tried, cuts)

    def of(self, lists: Lists, sides: NDArray[np.int8]) -> NDArray[np.int32]:
        """Each row's fold."""
        if self.cuts is not None:
            return lists.per_row(np.searchsorted(self.cuts, lists.keys, "right").astype(np.int32))
        # Dealt in order of group and label, so that every fold gets its share of each.
        starts = lists.per_row(lists.offsets[:-1])
        order = np.lexsort((lists.document_keys(), lists.labels, *sides, starts))
        first = lists.per_row((lists.keys % np.uint64(self.count)).astype(np.int64))
        folds = np.empty(len(lists), np.int32)
        folds[order] = (first + np.arange(len(lists)) - starts) % self.count
        return folds
