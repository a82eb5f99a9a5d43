"""Some searches with their rankings: what every input is turned into."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from reranker.audit.arrays import expand, offsets_of, sums
from reranker.audit.inputs.roster import Roster
from reranker.audit.rules import Rules, Standard
from reranker.core.measures import Floats, Ints

MAX_SEGMENTS = 1000


class Targets(NamedTuple):
    """Stated shares, with an entry for each list and group that has one."""

    lists: Ints
    groups: Ints
    values: Floats  # a list's add up to at most 1, and its other groups divide the rest
    even_if_absent: bool  # a group keeps its share of a list that it is not in


@dataclass(frozen=True)
class Stage:
    """The top of every ranking that one stage may show, flat, with one entry per filled rank."""

    rows: Ints
    ranks: Ints  # from 0
    offsets: Ints  # ranking i owns the entries offsets[i]:offsets[i + 1]
    chances: Floats | float = 1.0  # of each entry's ranking
    ties: Ints | None = None  # by row: those that share a number take turns in each other's places
    # These have an entry for each list.
    is_promised: Any = False  # a policy made this order
    best_utility: Floats | None = None  # of the plain sort; NaN if some utility is negative
    cost: Floats | None = None  # how much of that this stage gave up
    # What the policy owes, if not the same to each row.
    claims: Floats | None = None  # by row
    worth: Floats | None = None  # by row: what a unit of exposure counts for
    shares: Mapping[str, Targets] = field(default_factory=dict)  # by attribute

    def expected(self, by_entry: Any, size: int) -> Floats:
        """For each of `size` rows, the expectation of a value that its places earn."""
        totals = sums(self.rows, self.chances * by_entry, size)
        if self.ties is None:
            return totals
        return sums(self.ties, totals)[self.ties] / np.bincount(self.ties)[self.ties]

    def places(self, kept: Any) -> tuple[Ints, Ints, Floats]:
        """The row, rank and chance of the `kept` entries, with a tie's places given to each row."""
        rows, ranks = self.rows[kept], self.ranks[kept]
        chances = np.broadcast_to(self.chances, len(self.rows))[kept]
        if self.ties is None:
            return rows, ranks, chances
        sizes = np.bincount(self.ties)
        places, tied = expand(offsets_of(sizes), self.ties[rows])
        chances = chances / sizes[self.ties[rows]]
        return np.argsort(self.ties, kind="stable")[tied], ranks[places], chances[places]


class Arm(NamedTuple):
    name: str
    split: tuple[tuple[str, float], ...]  # the share of visitors that each arm was to get
    shadow: bool


class Tag(NamedTuple):
    """What all the searches of a batch have in common."""

    arm: Arm | None = None
    segment: str | None = None
    is_earlier: bool = False  # they are from the period before the one that is audited


@dataclass(frozen=True, kw_only=True)
class Batch:
    """A *list* is one search's candidates. List i owns the rows `offsets[i]:offsets[i + 1]`."""

    tag: Tag
    offsets: Ints
    stages: dict[str, Stage]
    # By list.
    queries: Ints  # numbered across all batches
    query_lots: Ints  # the same for repeats of a query, whatever the order of the input
    draw_lots: Ints  # the same for repeats of one draw from a policy
    counted: Floats  # 0 for a later page, whose candidates were counted with its first page
    seconds: Floats | None = None  # since 1970
    ideal: Floats | None = None  # the ideal DCG, given with the labels
    page_sizes: Ints | None = None  # 0 for a search whose clicks do not count
    has_policy: Any = False  # a policy was to order it, live or in shadow mode
    matches: Mapping[str, Targets] = field(default_factory=dict)  # by attribute, for a sample
    # By row.
    documents: Ints  # numbered across all batches
    unpinned: Floats | None = None  # 0 for a pinned hit, which is due nothing and receives nothing
    retrieved: Floats | None = None  # 1 for the engine's window, in the lists that have `matches`
    scores: Floats | None = None
    labels: Floats | None = None  # NaN is unjudged
    merit: Floats | None = None  # what disparate treatment and impact divide by
    decisions: Floats | None = None  # 1, 0, or NaN for undecided
    clicks: Floats | None = None

    @cached_property
    def sizes(self) -> Ints:
        return np.diff(self.offsets)

    @cached_property
    def lists(self) -> Ints:
        """Each row's list."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def per_list(self, values: Any) -> Floats:
        totals: Floats = np.add.reduceat(values, self.offsets[:-1])
        return totals


class Source:
    """A table or a log. What it says of itself is complete once `batches` has ended."""

    def __init__(self, name: str, rules: Rules) -> None:
        self.name, self.rules = name, rules
        self.members: dict[str, Roster] = {}  # by attribute; the last one stands for all
        self.standards: dict[str, Standard] = {}  # by stage, in the order that they are shown
        self.real: str | None = None  # the stage that people saw
        self.what_ifs: list[str] = []  # the stages that could be served in its place
        self.audited = ""
        self.statuses: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by stage
        self.ids: Any = []  # by document
        self.has_repeats = True  # some document may have several results
        self.query_names = pd.DataFrame()  # `qid` and `query`, by query
        self.merit = ""  # what stands for relevance in disparate treatment and impact
        self.period = np.inf, -np.inf  # the first and last second, if they are known
        self.median: float | None = None  # of a table's scores
        self.outcome: str | None = None  # the column of a real decision
        self.cut: str | None = None  # why the lists say too little of who was left out
        self.doubts: list[str] = []  # each rules out a pass
        self.warnings: list[str] = []  # these stand beside the finding
        self.notes: list[str] = []
        self.policy: dict[str, Any] | None = None  # the settings that a log records
        self.is_regrouped = False  # a log is audited by other groups than it was ranked by
        self.coverage: float | None = None  # the share of a log's searches that got a fair page
        self.actions: Sequence[str] = ()  # the events that were counted
        # For each arm and visitor: their searches, and their events of each action.
        self.visits: dict[Arm, dict[str, list[int]]] = {}

    def batches(self) -> Iterator[Batch]:
        raise NotImplementedError
