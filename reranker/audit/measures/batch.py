"""Some queries with their groups and rankings: what tables and logs are both turned into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from indexer.errors import EvenrankError
from reranker.core.groups import JOINER, Spellings
from reranker.core.measures import Floats, Ints, top_rows
from reranker.tables import group_columns

MAX_GROUPS = 1000
MAX_DEPTH = 1_000_000  # a wild rank must not size an array
BATCH_ROWS = 2**17  # few enough that the arrays stay in the processor's cache


class Membership:
    """Who belongs to which groups of one attribute. A *kind* is one distinct set of groups."""

    def __init__(self, values: "pd.Series[Any]", spellings: Spellings) -> None:
        codes, distinct = pd.factorize(values)
        kinds: dict[tuple[str, ...], int] = {(): 0}
        kind_of_code = [
            kinds.setdefault(_names(spellings[value]), len(kinds)) for value in distinct.tolist()
        ]
        self.kinds: Ints = np.array([*kind_of_code, 0])[codes]  # a missing value's code is -1
        self.known = self.kinds > 0
        index: dict[str, int] = {}
        groups = [index.setdefault(name, len(index)) for kind in kinds for name in kind]
        self.names = list(index)
        check_group_count(self.names)
        self._groups = np.array(groups, dtype=np.int64)
        self._offsets = np.cumsum([0, *map(len, kinds)])
        self.is_single_valued = all(len(kind) < 2 for kind in kinds)

    def of(self, rows: Ints | slice = slice(None)) -> tuple[Ints, Ints]:
        """One entry for each membership of `rows`: its position in `rows`, and its group."""
        kinds = self.kinds[rows]
        if self.is_single_valued:
            positions = np.flatnonzero(kinds > 0)
            return positions, kinds[positions] - 1
        sizes = np.diff(self._offsets)
        _, positions, nth = top_rows(np.append(0, np.cumsum(sizes[kinds])), None)
        return positions, self._groups[self._offsets[kinds[positions]] + nth]


def memberships(
    frame: pd.DataFrame, spellings: dict[str, Spellings], lone: str = "group"
) -> dict[str, Membership]:
    """Each attribute of a table and, last, their intersection if there are several."""
    columns = dict(group_columns(frame))
    if len(columns) > 1:
        columns[JOINER.join(columns)] = "group"
    else:
        columns = {lone: "group"}
    return {
        attribute: Membership(frame[column], spellings.setdefault(attribute, Spellings()))
        for attribute, column in columns.items()
    }


def check_group_count(names: Sequence[str]) -> None:
    if len(names) > MAX_GROUPS:
        raise EvenrankError(
            f"Found over {MAX_GROUPS:,} groups (such as {names[0]!r} and {names[1]!r}), which is "
            "more than an audit compares. Choose a column of categories, or merge rare values."
        )


def _names(value: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(sorted(value or ()))


@dataclass(frozen=True)
class Stage:
    """The top of every ranking that one stage may show, flat, with one entry per filled rank."""

    rows: Ints
    ranks: Ints  # from 0
    offsets: Ints  # ranking i owns the entries offsets[i]:offsets[i + 1]
    chances: Floats  # of each entry's ranking
    # Rows that share a number take turns in each other's places. None: nothing rotates.
    ties: Ints | None = None
    # For each query: the utility of the plain sort, and how much of it this stage gave up.
    best_utility: Floats | None = None
    cost: Floats | None = None
    signed: bool = False  # some utility is negative, so a share of their total means nothing

    @classmethod
    def fixed(cls, order: Ints, offsets: Ints, k: int | None) -> "Stage":
        """One ranking for each query: `order[offsets[i]:offsets[i + 1]]`."""
        top, queries, ranks = top_rows(offsets, k)
        return cls.of(order[top], queries, ranks, len(offsets) - 1)

    @classmethod
    def of(cls, rows: Ints, queries: Ints, ranks: Ints, count: int) -> "Stage":
        """One ranking for each of `count` queries, from entries in order of query and rank."""
        offsets = np.append(0, np.bincount(queries, minlength=count).cumsum())
        return cls(rows, ranks, offsets, np.ones(len(rows)))

    def expected(self, by_rank: Floats, size: int) -> Floats:
        """The expectation, for each of `size` rows, of a value that depends on its rank."""
        totals = sums(self.rows, self.chances * by_rank[self.ranks], size)
        if self.ties is None:
            return totals
        return np.bincount(self.ties, totals)[self.ties] / np.bincount(self.ties)[self.ties]


@dataclass(frozen=True)
class Batch:
    """Query i owns the rows `offsets[i]:offsets[i + 1]`, and has at least one."""

    offsets: Ints
    blocks: Ints  # each query's unit of resampling
    attributes: Mapping[str, Membership]
    stages: dict[str, Stage] = field(default_factory=dict)
    labels: Floats | None = None  # NaN is unjudged
    ideal: Floats | None = None  # each query's ideal DCG, given with the labels
    merit: Floats | None = None  # what disparate treatment and impact divide by

    @cached_property
    def queries(self) -> Ints:
        """Each row's query."""
        return np.repeat(np.arange(len(self.blocks)), np.diff(self.offsets))

    def per_query(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self.offsets[:-1])


def sums(index: Ints, values: Floats | None, size: int) -> Floats:
    """The sum of the values (or their count) at each index."""
    return np.bincount(index, values, size).astype(np.float64, copy=False)
