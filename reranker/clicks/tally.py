"""All that is kept of a log. It grows with the distinct queries and documents, not with traffic."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from indexer.errors import EvenrankError
from reranker.core.ranges import Derived

# The engines refuse to page further, by default.
MAX_POSITION = 10_000
MAX_ACTIONS = 16
_ROWS_BEFORE_MERGING = 200_000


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

    @property
    def gain_sql(self) -> str:
        """The weight of `actions`, in which bit i stands for action i, so repeats count once."""
        weights = enumerate(self.actions.values())
        return " + ".join(
            f"(actions >> {bit} & 1) * {float(weight):.17e}" for bit, weight in weights
        )


@dataclass
class ClickTally:
    """What has been read so far. A pair is a query and a document."""

    # By `pair` and `position`: `shown`, the `clicks` that drew any action, and their `gain`.
    counts: pd.DataFrame = field(default_factory=pd.DataFrame)
    # `qid`, `docno`, and any text, groups and features, indexed by pair. Earlier frames come first.
    descriptions: list[pd.DataFrame] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict)  # by qid, as first spelled in a UBI record
    searches: int = 0
    skipped: Counter[str] = field(default_factory=Counter)  # by what was skipped and why
    first_unreadable: str = ""
    actions: Counter[str] = field(default_factory=Counter)  # every name seen, counted or not
    indices: set[str] = field(default_factory=set)  # of our own log's records
    id_fields: set[str] = field(default_factory=set)  # what UBI records say their ids are
    categories: set[str] = field(default_factory=set)  # features that the proxy logged as text
    left_out: dict[str, str] = field(default_factory=dict)  # a flat log's columns, and why

    def describe(self, rows: pd.DataFrame) -> None:
        """Note what rows, indexed by their pairs, say of them."""
        self.descriptions.append(_first_values(rows))
        merged, *waiting = map(len, self.descriptions)
        # Waiting for as many rows again keeps the cost of merging linear.
        if sum(waiting) > max(merged, _ROWS_BEFORE_MERGING):
            self.descriptions = [_first_values(pd.concat(self.descriptions))]

    def merge(self, later: "ClickTally") -> "ClickTally":
        """Take in a later part of the log."""
        counts = pd.concat([self.counts, later.counts])
        self.counts = counts.groupby(["pair", "position"], as_index=False).sum()
        for rows in later.descriptions:
            self.describe(rows)
        self.texts = later.texts | self.texts
        self.searches += later.searches
        self.skipped += later.skipped
        self.first_unreadable = self.first_unreadable or later.first_unreadable
        self.actions += later.actions
        self.indices |= later.indices
        self.id_fields |= later.id_fields
        self.categories |= later.categories
        self.left_out = later.left_out | self.left_out
        return self

    def table_and_counts(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """A sorted row for each pair that was shown, and the counts, in which pair i is row i."""
        table = pd.concat(self.descriptions)
        self.descriptions.clear()  # to free their memory
        table = _first_values(table)
        table = table[table.index.isin(self.counts["pair"])].sort_values(["qid", "docno"])
        numbers = table.index.get_indexer(pd.Index(self.counts["pair"]))
        table = table.reset_index(drop=True)
        table = table.drop(columns=list(self.left_out), errors="ignore")
        # A column may have been text in one part of the log, and blank or numbers in another.
        table = table.astype(dict.fromkeys(table.columns[table.dtypes == np.dtype(object)], "str"))
        if self.texts:
            texts = table["qid"].map(self.texts).astype("str")
            table["query"] = texts.fillna(table["query"]) if "query" in table else texts
        return table, self.counts.assign(pair=numbers)


def hashes(rows: pd.DataFrame, *columns: str) -> NDArray[np.uint64]:
    """64 bits in place of some ids, which makes counting twice as fast.

    The odds that any two of ten million pairs share them are 1 in 370,000.
    """
    return np.asarray(pd.util.hash_pandas_object(rows[list(columns)], index=False), np.uint64)


def by_pair(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows, indexed by a hash of their `qid` and `docno`."""
    return rows.set_axis(pd.Index(hashes(rows, "qid", "docno")))


def _first_values(rows: pd.DataFrame) -> pd.DataFrame:
    """One row for each pair, with the first value of each column that is not missing.

    Later values, such as a popularity, may already hold the clicks that they are meant to predict.
    """
    repeated = rows.index.duplicated()
    if not repeated.any():
        return rows
    first = rows[~repeated]
    with_gaps = [name for name in first.columns if first[name].hasnans]
    known = {name: rows[name].dropna() for name in with_gaps}
    return first.assign(**{name: one[~one.index.duplicated()] for name, one in known.items()})
