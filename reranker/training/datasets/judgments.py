"""What training knows of each row, features apart: its label, its groups and its fold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reranker.core.measures import Floats, Ints
from reranker.training.datasets.lists import Lists

# A softmax over labels further apart than this keeps only the best document.
WIDEST = 10.0
# Over mostly zeros and a few small labels it is nearly flat, and learns little about the top.
NARROWEST_SPARSE = 2.5

FOLDS = 5
# This many held-out rows settle γ and the calibration; a larger table holds out no more.
ENOUGH_ROWS = 50_000
# With fewer queries, each list is dealt into the folds row by row.
ENOUGH_QUERIES = 10


@dataclass(frozen=True)
class Judgments:
    """What the loss needs to know about the rows of some queries, features apart."""

    offsets: Ints
    labels: Floats  # shifted up to start at 0, if some were negative
    targets: Floats  # softmax(labels) within a query, before it is divided by its sum
    folds: NDArray[np.int32]
    codes: NDArray[np.int32]  # (attributes, rows), from `Groups.encode`
    sides: NDArray[np.int8]  # (groups under a stated γ, rows): 1 member, -1 other, 0 unknown
    costs: Floats  # of each row's exposure, under γ auto
    weights: Floats | None = None  # of each row's query; their mean over queries is 1
    old_scores: Floats | None = None  # the order that the table came with; higher is better
    logged: Floats | None = None  # (2, rows): a click table's clicks and looks

    @classmethod
    def without_groups(
        cls, offsets: Ints, labels: Floats, weights: Floats | None = None
    ) -> "Judgments":
        folds, none = np.zeros(len(labels), np.int32), np.empty((0, len(labels)), np.int32)
        costs = np.zeros(len(labels))
        return cls(offsets, labels, labels, folds, none, none.astype(np.int8), costs, weights)

    @cached_property
    def query_weights(self) -> Floats:
        starts = self.offsets[:-1]
        return np.ones(len(starts)) if self.weights is None else self.weights[starts]

    def by_row(self, by_value: Floats) -> Floats:
        """For each row, the sum of an amount for each of its attributes' values."""
        return np.asarray(by_value[self.codes].sum(axis=0))

    def with_costs(self, by_value: Floats) -> "Judgments":
        return replace(self, costs=self.by_row(by_value))

    def take(self, rows: Ints) -> "Judgments":
        """These rows, which must keep each query together."""
        queries = np.searchsorted(self.offsets, rows, "right")
        offsets = np.flatnonzero(np.diff(queries, prepend=-1, append=-1))
        taken = {name: column.take(rows, axis=-1) for name, column in self._columns().items()}
        return Judgments(offsets if len(rows) else np.zeros(1, np.int64), **taken)

    @classmethod
    def join(cls, parts: Sequence["Judgments"]) -> "Judgments":
        offsets = np.concatenate([[0], *(np.diff(part.offsets) for part in parts)]).cumsum()
        columns = {
            name: np.concatenate([getattr(part, name) for part in parts], axis=-1)
            for name in parts[0]._columns()
        }
        return cls(offsets, **columns)

    def _columns(self) -> dict[str, NDArray[Any]]:
        """The arrays whose last axis is the rows."""
        columns = {item.name: getattr(self, item.name) for item in fields(self)[1:]}
        return {name: column for name, column in columns.items() if column is not None}


@dataclass(frozen=True)
class LabelScale:
    """Puts labels on a scale that a softmax, and so every trainer, can learn from."""

    levels: Floats  # distinct labels, rising, with the lowest and the highest among them
    mostly_zero: bool

    def relevance(self, labels: Floats) -> Floats:
        """Labels as they are measured and calibrated: moved up to start at 0, if negative."""
        return labels - min(float(self.levels[0]), 0.0)

    def grades(self, labels: Floats) -> Floats:
        """Labels as trainers see them. Every rule keeps their order."""
        above, span = labels - float(self.levels[0]), float(self.levels[-1] - self.levels[0])
        if span > WIDEST:
            return np.log1p(above)
        return above * max(NARROWEST_SPARSE / span, 1) if self.mostly_zero else above

    def targets(self, labels: Floats) -> Floats:
        """The softmax of the grades, before it is divided by its sum within a query."""
        return np.exp(self.grades(labels) - self.grades(self.levels[-1:]))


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

    def of(self, lists: Lists, codes: NDArray[np.int32]) -> NDArray[np.int32]:
        """Each row's fold."""
        if self.cuts is not None:
            return lists.per_row(np.searchsorted(self.cuts, lists.keys, "right").astype(np.int32))
        # Dealt in order of group and label, so that every fold gets its share of each.
        starts = lists.per_row(lists.offsets[:-1])
        order = np.lexsort((lists.document_keys(), lists.labels, *codes, starts))
        first = lists.per_row((lists.keys % np.uint64(self.count)).astype(np.int64))
        folds = np.empty(len(lists), np.int32)
        folds[order] = (first + np.arange(len(lists)) - starts) % self.count
        return folds
