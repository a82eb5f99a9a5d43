"""All that is kept of a log. It grows with the distinct queries and documents, not with traffic."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from indexer.errors import EvenrankError
from reranker.core.ranges import Derived

# The engines refuse to page further, by default.
MAX_POSITION = 10_000
_STRIDE = MAX_POSITION + 1
_MIN_PENDING = 1 << 16
MAX_ACTIONS = 16


@dataclass(frozen=True)
class ReadOptions:
    """How a log is to be read. `click_table` explains each field."""

    actions: Mapping[str, float]  # weights, by lower-case name
    position_base: int | None = None
    index: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    groups: Sequence[str] = ()
    keep: Sequence[str] = ()
    derived: Mapping[str, Derived] = field(default_factory=dict)  # those among `groups`

    def __post_init__(self) -> None:
        if not 0 < len(self.actions) <= MAX_ACTIONS:
            raise EvenrankError(f"Name 1 to {MAX_ACTIONS} actions, not {len(self.actions)}.")
        for name, weight in self.actions.items():
            if not 0 < weight < math.inf:
                raise EvenrankError(f"The action {name!r} needs a weight above 0, not {weight}.")
        if self.position_base not in (None, 0, 1):
            raise EvenrankError(f"The position base is 0 or 1, not {self.position_base!r}.")

    def gains(self, taken: NDArray[np.integer]) -> NDArray[np.float64]:
        """Weigh sets of actions. Bit i stands for action i, so a repeated one counts once."""
        gains = np.zeros(len(taken))
        for bit, weight in enumerate(self.actions.values()):
            gains += weight * (taken >> bit & 1)
        return gains


@dataclass(frozen=True)
class PositionCounts:
    """One entry per pair (a query and a document) and position."""

    pair: NDArray[np.int64]
    position: NDArray[np.int64]
    shown: NDArray[np.float64]
    clicks: NDArray[np.float64]  # showings that drew any counted action
    gain: NDArray[np.float64]  # the actions' weights, summed


class ClickTally:
    """What has been read so far. A pair is a query and a document; each has a number."""

    def __init__(self) -> None:
        self.pairs: dict[tuple[str, str], int] = {}
        self.texts: dict[str, str] = {}  # by qid, as first spelled in a UBI record
        self.searches = 0
        self.skipped: Counter[str] = Counter()  # by what was skipped and why
        self.example = ""  # the first record that could not be read
        self.actions: Counter[str] = Counter()  # every name seen, counted or not
        self.indices: set[str] = set()  # of our own log's records
        self.id_fields: set[str] = set()  # what UBI records say their ids are
        self.categories: set[str] = set()  # features that the proxy logged as text
        self.left_out: dict[str, str] = {}  # a flat log's columns that are no features, and why
        self.events: list[tuple[str, str, int, str]] | None = None
        self._descriptions: list[pd.DataFrame] = []
        self._known_values = np.zeros(0, np.int32)  # by pair
        self._cells = np.zeros(0, np.int64)  # sorted
        self._totals = np.zeros((0, 3))
        self._pending: list[tuple[NDArray[np.int64], NDArray[np.float64]]] = []
        self._pending_rows = 0

    def number(self, pairs: Iterable[tuple[str, str]]) -> NDArray[np.int64]:
        """The number of each (qid, docno)."""
        known = self.pairs
        return np.array([known.setdefault(pair, len(known)) for pair in pairs], np.int64)

    def describe(self, pairs: NDArray[np.int64], values: pd.DataFrame) -> None:
        """Note query text, groups and features.

        The first value of each stays: later ones, such as a popularity, may already hold the
        clicks that they are meant to predict.
        """
        if len(self._known_values) < len(self.pairs):
            self._known_values = np.pad(self._known_values, (0, len(self.pairs)))
        known = values.notna().to_numpy().sum(axis=1)
        rows = np.flatnonzero(known > self._known_values[pairs])
        if len(rows):
            distinct = pairs[rows] * (values.shape[1] + 1) + known[rows]
            rows = np.sort(rows[np.unique(distinct, return_index=True)[1]])
            np.maximum.at(self._known_values, pairs[rows], known[rows])
            self._descriptions.append(values.iloc[rows].set_axis(pd.Index(pairs[rows])))

    def count(
        self, pairs: NDArray[np.int64], positions: NDArray[np.int64], gains: NDArray[np.float64]
    ) -> None:
        """Add shown results."""
        self._add(pairs * _STRIDE + positions, np.c_[np.ones(len(gains)), gains > 0, gains])

    def merge(self, other: "ClickTally") -> "ClickTally":
        """Take in a later part of the log."""
        pairs = self.number(other.pairs)
        for values in other._descriptions:
            self.describe(pairs[values.index], values)
        other._settle()
        self._add(pairs[other._cells // _STRIDE] * _STRIDE + other._cells % _STRIDE, other._totals)
        for qid, text in other.texts.items():
            self.texts.setdefault(qid, text)
        self.searches += other.searches
        self.skipped += other.skipped
        self.example = self.example or other.example
        self.actions += other.actions
        self.indices |= other.indices
        self.id_fields |= other.id_fields
        self.categories |= other.categories
        self.left_out = other.left_out | self.left_out
        return self

    def counts(self) -> PositionCounts:
        self._settle()
        return PositionCounts(*np.divmod(self._cells, _STRIDE), *self._totals.T)

    def descriptions(self) -> pd.DataFrame:
        """`qid`, `docno` and whatever was noted; row i is pair i."""
        table = pd.DataFrame(list(self.pairs), columns=["qid", "docno"], dtype="str")
        if self._descriptions:
            noted = pd.concat(self._descriptions)
            table = table.join(noted if noted.index.is_unique else noted.groupby(level=0).first())
        table = table.drop(columns=list(self.left_out), errors="ignore")
        # A column may have been text in one part of the log, and blank or numbers in another.
        table = table.astype(dict.fromkeys(table.columns[table.dtypes == np.dtype(object)], "str"))
        if self.texts:
            texts = table["qid"].map(self.texts).astype("str")
            table["query"] = texts.fillna(table["query"]) if "query" in table else texts
        return table

    def _add(self, cells: NDArray[np.int64], totals: NDArray[np.float64]) -> None:
        self._pending.append((cells, totals))
        self._pending_rows += len(cells)
        # Waiting for a fixed share of the whole keeps the cost of merging linear.
        if self._pending_rows > max(_MIN_PENDING, len(self._cells) // 8):
            self._settle()

    def _settle(self) -> None:
        if not self._pending:
            return
        cells, totals = (np.concatenate(parts) for parts in zip(*self._pending, strict=True))
        self._pending, self._pending_rows = [], 0
        cells, inverse = np.unique(cells, return_inverse=True)
        totals = np.column_stack([np.bincount(inverse, column) for column in totals.T])
        at = np.searchsorted(self._cells, cells)
        old = at < len(self._cells)
        old[old] = self._cells[at[old]] == cells[old]
        self._totals[at[old]] += totals[old]
        if not old.all():
            self._cells = np.insert(self._cells, at[~old], cells[~old])
            self._totals = np.insert(self._totals, at[~old], totals[~old], axis=0)


def actions_seen(actions: Counter[str]) -> str:
    """The commonest actions with their counts, for a message."""
    return ", ".join(f"{name[:40]!r} ({n:,})" for name, n in actions.most_common(30) if n) or "none"
