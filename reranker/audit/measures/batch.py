"""Some lists of results with their groups and rankings: what tables and logs are turned into."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from indexer.basics.groups import group_key, group_names
from indexer.errors import EvenrankError
from reranker.core.groups import JOINER, Spellings
from reranker.core.measures import Floats, Ints, top_rows
from reranker.tables import group_columns

MAX_GROUPS = 1_000_000
GROUP_BITS = MAX_GROUPS.bit_length()
MAX_DEPTH = 1_000_000  # a wild rank must not size an array
BATCH_ROWS = 2**17  # few enough that the arrays stay in the processor's cache
RANKS_KEPT = 20  # these ranks are reported one by one, whatever the audit's depth
BLOCKS = 500  # lists are dealt into this many blocks, and the bootstrap resamples the blocks


@dataclass(frozen=True)
class GroupMembers:
    """Which rows belong to which groups of one attribute.

    A *kind* is one distinct set of groups. Kind i has `groups[offsets[i]:offsets[i + 1]]`, and
    kind 0, the unknown one, has none.
    """

    kinds: Ints  # by row
    groups: Ints
    offsets: Ints
    names: Any  # a text array, by group

    @cached_property
    def known(self) -> Any:
        return self.kinds > 0

    @cached_property
    def is_single_valued(self) -> bool:
        return len(self.groups) == len(self.offsets) - 2

    def of(self, rows: Ints | slice = slice(None)) -> tuple[Ints, Ints]:
        """One entry for each membership of `rows`: its position in `rows`, and its group."""
        kinds = self.kinds[rows]
        if self.is_single_valued:
            positions = np.flatnonzero(kinds > 0)
            return positions, kinds[positions] - 1
        positions, entries = expand(self.offsets, kinds)
        return positions, self.groups[entries]

    def take(self, rows: Ints | slice) -> "GroupMembers":
        return replace(self, kinds=self.kinds[rows])

    def label(self, row: int) -> str | None:
        """The row's groups, for a reader."""
        return ", ".join(self.names[self.of(np.array([row]))[1]]) or None


class Attribute:
    """Numbers one attribute's groups as they turn up, so that all batches agree."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self._spellings = Spellings()
        self._kinds: dict[tuple[str, ...], int] = {(): 0}
        self._groups: list[int] = []
        self._offsets = [0, 0]

    def members(self, cells: "pd.Series[Any]") -> GroupMembers:
        codes, distinct = pd.factorize(cells)
        kinds = np.array([*map(self._kind, distinct.tolist()), 0])  # a missing cell's code is -1
        if len(self.numbers) > MAX_GROUPS:
            raise EvenrankError(
                f"Found over {MAX_GROUPS:,} groups, such as {distinct[0]!r}, which is more than "
                "an audit compares. Choose a column of categories, or merge rare values."
            )
        names = pd.array(list(self.numbers), dtype="str")
        groups = np.array(self._groups, dtype=np.int64)
        return GroupMembers(kinds[codes], groups, np.array(self._offsets), names)

    def _kind(self, cell: str) -> int:
        value = self._spellings[cell]
        names = (value,) if isinstance(value, str) else tuple(sorted(value or ()))
        if names not in self._kinds:
            self._kinds[names] = len(self._kinds)
            self._groups += [self.numbers.setdefault(name, len(self.numbers)) for name in names]
            self._offsets.append(len(self._groups))
        return self._kinds[names]


def memberships(
    frame: pd.DataFrame, attributes: dict[str, Attribute], lone: str = "group"
) -> dict[str, GroupMembers]:
    """Each attribute of a table and, last, their intersection if there are several."""
    columns = dict(group_columns(frame))
    if len(columns) > 1:
        columns[JOINER.join(columns)] = "group"
    else:
        columns = {lone: "group"}
    return {
        name: attributes.setdefault(name, Attribute()).members(frame[column])
        for name, column in columns.items()
    }


def without_groups(frame: pd.DataFrame, labels: Collection[str]) -> pd.DataFrame:
    """The table with `labels`, such as "Prefer not to say", erased from its group columns."""
    erased = set(map(group_key, labels))

    def kept(cell: str) -> str | None:
        names = [
            name
            for name in group_names(cell)
            if erased.isdisjoint(map(group_key, [name, *name.split(JOINER)]))
        ]
        return "|".join(names) or None

    for column in {"group", *group_columns(frame).values()} if erased else ():
        codes, cells = pd.factorize(frame[column])
        cleaned = pd.array([*map(kept, cells), None], dtype="str")
        frame = frame.assign(**{column: cleaned.take(codes)})
    return frame


def ranks_needed(k: int | None) -> int | None:
    """How deep a stage's rankings must go for an audit of depth k."""
    return None if k is None else max(k, RANKS_KEPT)


@dataclass(frozen=True)
class Stage:
    """The top of every ranking that one stage may show, flat, with one entry per filled rank."""

    rows: Ints
    ranks: Ints  # from 0
    offsets: Ints  # ranking i owns the entries offsets[i]:offsets[i + 1]
    chances: Floats  # of each entry's ranking
    # By row. Rows that share a number take turns in each other's places. None: nothing rotates.
    ties: Ints | None = None
    # For each list: the utility of the plain sort, and how much of it this stage gave up.
    best_utility: Floats | None = None
    cost: Floats | None = None
    signed: bool = False  # some utility is negative, so a share of their total means nothing

    @classmethod
    def of(cls, rows: Ints, lists: Ints, ranks: Ints, count: int) -> "Stage":
        """One ranking for each of `count` lists, from entries in order of list and rank."""
        offsets = np.append(0, np.bincount(lists, minlength=count).cumsum())
        return cls(rows, ranks, offsets, np.ones(len(rows)))

    def cut(self, k: int | None) -> "Stage":
        """The same rankings, down to rank k."""
        if k is None or self.ranks.max(initial=0) < k:
            return self
        kept = np.flatnonzero(self.ranks < k)
        return replace(
            self,
            rows=self.rows[kept],
            ranks=self.ranks[kept],
            chances=self.chances[kept],
            offsets=np.searchsorted(kept, self.offsets),
        )

    def expected(self, by_entry: Floats | float, size: int) -> Floats:
        """For each of `size` rows, the expectation of a value that its places earn."""
        totals = sums(self.rows, self.chances * by_entry, size)
        if self.ties is None:
            return totals
        return np.bincount(self.ties, totals)[self.ties] / np.bincount(self.ties)[self.ties]


@dataclass(frozen=True)
class ClickRates:
    """What a click log says about a batch.

    Row 0 of `attention` and `rates` is the best guess. Row 1 is what follows if attention falls
    faster with rank, by one standard error.
    """

    attention: Floats  # (2, ranks)
    rates: Floats  # (2, rows): clicks for each look; NaN for a document that was never shown
    page_sizes: Ints  # by list: how many ranks its visitor could see
    blocks: Ints  # by list: searches for one query share their rates, so they share a block


@dataclass(frozen=True)
class Batch:
    """List i owns the rows `offsets[i]:offsets[i + 1]`, and has at least one."""

    offsets: Ints
    blocks: Ints  # each list's unit of resampling
    documents: Ints  # by row, numbered across all batches
    attributes: Mapping[str, GroupMembers]
    stages: dict[str, Stage] = field(default_factory=dict)
    labels: Floats | None = None  # NaN is unjudged
    ideal: Floats | None = None  # each list's ideal DCG, given with the labels
    merit: Floats | None = None  # what disparate treatment and impact divide by
    claims: Floats | None = None  # by row: what a group's due follows; None is 1 for each
    clicks: ClickRates | None = None
    # By list. False for a later page, whose candidates were counted with its first page.
    is_first_page: Any = None

    @cached_property
    def lists(self) -> Ints:
        """Each row's list."""
        return np.repeat(np.arange(len(self.blocks)), np.diff(self.offsets))

    @cached_property
    def counted(self) -> Floats:
        """By list: 1 if its rows count as candidates, else 0."""
        if self.is_first_page is None:
            return np.ones(len(self.blocks))
        return np.asarray(self.is_first_page, np.float64)

    def per_list(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self.offsets[:-1])


def sums(index: Ints, values: Floats | None, size: int) -> Floats:
    """The sum of the values (or their count) at each index."""
    return np.bincount(index, values, size).astype(np.float64, copy=False)


def expand(offsets: Ints, owners: Ints) -> tuple[Ints, Ints]:
    """Every entry of each of `owners`, where owner i has `offsets[i]:offsets[i + 1]`.

    Returns the owner's position in `owners`, and the entry.
    """
    sizes = np.diff(offsets)[owners]
    _, positions, nth = top_rows(np.append(0, np.cumsum(sizes)), None)
    return positions, offsets[owners[positions]] + nth


def pair_numbers(documents: Ints, groups: Ints) -> Ints:
    """One number for each pair of a document and a group."""
    return documents << GROUP_BITS | groups


def count_documents(pairs: Ints, groups: int) -> tuple[Floats, int]:
    """From such numbers: how many distinct documents each group has, and how many there are."""
    pairs = distinct(pairs)
    documents, of_group = pairs >> GROUP_BITS, pairs & (2**GROUP_BITS - 1)
    changes = np.count_nonzero(documents[1:] != documents[:-1])
    return sums(of_group, None, groups), int(changes) + bool(len(documents))


def distinct(keys: Ints) -> Ints:
    """The different keys, sorted. This is several times faster than `np.unique`, which hashes."""
    keys = np.sort(keys)
    is_new = np.ones(len(keys), bool)
    is_new[1:] = keys[1:] != keys[:-1]
    return keys if is_new.all() else keys.compress(is_new)
