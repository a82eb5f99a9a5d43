"""Fold batches of queries into sums whose size does not depend on the number of queries."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from reranker.audit.measures import per_query
from reranker.audit.measures.batch import Batch, Membership, Stage, check_group_count, sums
from reranker.core.groups import JOINER
from reranker.core.measures import Floats, Ints, ratio

# Queries are dealt into this many blocks, and the bootstrap resamples the blocks.
BLOCKS = 500
RANKS_KEPT = 20


class Cells:
    """The pairs of a query and a group that occur in a batch, for one attribute."""

    def __init__(self, batch: Batch, members: Membership) -> None:
        self.members = members
        self._rows, groups = members.of()
        width = max(len(members.names), 1)
        self._cell_of, keys = _numbered(batch.queries[self._rows] * width + groups)
        self.queries, self.groups = np.divmod(keys, width)
        self.counts = sums(self._cell_of, None, len(keys))
        self.known = batch.per_query(members.known.astype(np.float64))[self.queries]
        self._slots = self.groups * BLOCKS + batch.blocks[self.queries]

    def total(self, by_row: Floats) -> Floats:
        return sums(self._cell_of, by_row[self._rows], len(self.counts))

    def by_row(self, by_cell: Floats) -> Floats:
        values = np.full(len(self.members.kinds), np.nan)
        values[self._rows] = by_cell[self._cell_of]
        return values

    def by_group_and_block(self, by_cell: Floats) -> Floats:
        return sums(self._slots, by_cell, len(self.members.names) * BLOCKS).reshape(-1, BLOCKS)


@dataclass
class GroupSums:
    """One stage's sums for one attribute."""

    # By group, then by the name of the sum: one value for each block.
    groups: dict[str, dict[str, Floats]] = field(default_factory=dict)
    by_rank: defaultdict[str, Floats] = field(
        default_factory=lambda: defaultdict(lambda: np.zeros(RANKS_KEPT))
    )
    known_by_rank: Floats = field(default_factory=lambda: np.zeros(RANKS_KEPT))
    # The count, exposure and selections of the rows whose group is known, and of the rest.
    known: Floats = field(default_factory=lambda: np.zeros(3))
    unknown: Floats = field(default_factory=lambda: np.zeros(3))

    def add_group(self, group: str, more: dict[str, Floats]) -> None:
        ours = self.groups.setdefault(group, {})
        ours |= {name: ours.get(name, 0) + blocks for name, blocks in more.items()}

    def merge(self, other: "GroupSums") -> None:
        for group, more in other.groups.items():
            self.add_group(group, more)
            self.by_rank[group] += other.by_rank[group]
        check_group_count(list(self.groups))
        self.known_by_rank += other.known_by_rank
        self.known += other.known
        self.unknown += other.unknown


@dataclass(frozen=True)
class Detail:
    """What a stage did in each query of a batch, for the batch's last attribute."""

    measures: dict[str, Floats]  # by query
    cells: Cells
    exposure: Floats  # by cell
    available: Floats  # by cell: the exposure of all its query's rows of known group

    @property
    def due(self) -> Floats:
        """By cell: the exposure that parity would give."""
        return self.available * self.cells.counts / self.cells.known


class Tally:
    def __init__(self, k: int | None) -> None:
        self.k = k
        self.queries = np.zeros(BLOCKS)
        self.rows = 0
        self.primary = ""  # the attribute that stands for all: their intersection
        self.attributes: defaultdict[str, defaultdict[str, GroupSums]] = defaultdict(
            lambda: defaultdict(GroupSums)
        )
        # By stage, then by measure: each block's sum, and its number of queries with a value.
        self.measures: defaultdict[str, defaultdict[str, Floats]] = defaultdict(
            lambda: defaultdict(lambda: np.zeros((2, BLOCKS)))
        )

    @property
    def has_groups(self) -> bool:
        return any(t.groups for by_stage in self.attributes.values() for t in by_stage.values())

    def merge(self, other: "Tally") -> None:
        self.queries += other.queries
        self.rows += other.rows
        self.primary = other.primary
        for attribute, by_stage in other.attributes.items():
            for stage, totals in by_stage.items():
                self.attributes[attribute][stage].merge(totals)
        for stage, by_measure in other.measures.items():
            for measure, blocks in by_measure.items():
                self.measures[stage][measure] += blocks

    def add(self, batch: Batch, attention: Floats) -> dict[str, Detail]:
        """`attention` has a weight for every rank that occurs, and for every row of a query."""
        size = int(batch.offsets[-1])
        self.queries += sums(batch.blocks, None, BLOCKS)
        self.rows += size
        last = list(batch.attributes)[-1]
        # A log's attributes may vary, and the order of its records must not pick among them.
        self.primary = max(self.primary, last, key=lambda name: (name.count(JOINER), name))
        cells = {name: Cells(batch, members) for name, members in batch.attributes.items()}
        members = batch.attributes[last]
        shares = _window_shares(batch, cells[last])
        if batch.labels is not None:
            target = per_query.target_exposure(batch, batch.labels, attention)

        details = {}
        for name, stage in batch.stages.items():
            exposure = stage.expected(attention, size)
            selected = stage.expected(np.ones_like(attention), size)
            measures = per_query.relevance(batch, stage, selected, self.k)
            measures["ndkl"] = per_query.ndkl(batch, stage, members, shares)
            if batch.labels is not None:
                measures["expected_exposure_loss"] = batch.per_query((exposure - target) ** 2)
            if stage.cost is not None and stage.best_utility is not None:
                measures["cost_of_fairness"] = stage.cost
                measures["best_utility"] = stage.best_utility
            for measure, values in measures.items():
                has_value = ~np.isnan(values)
                blocks = batch.blocks[has_value]
                self.measures[name][measure] += [
                    sums(blocks, values[has_value], BLOCKS),
                    sums(blocks, None, BLOCKS),
                ]
            if stage.signed:
                self.measures[name]["best_utility"][0] = np.nan
            for attribute, its_cells in cells.items():
                totals = self.attributes[attribute][name]
                got, available = _add_groups(totals, batch, its_cells, exposure, selected)
                _add_ranks(totals, stage, its_cells.members)
                details[name] = Detail(measures, its_cells, got, available)
        return details


def _add_groups(
    totals: GroupSums, batch: Batch, cells: Cells, exposure: Floats, selected: Floats
) -> tuple[Floats, Floats]:
    known = cells.members.known
    got = cells.total(exposure)
    known_exposure = batch.per_query(exposure * known)
    available = known_exposure[cells.queries]
    share = cells.counts / cells.known
    by_cell = {
        "count": cells.counts,
        "exposure": got,
        "selected": cells.total(selected),
        # The two sides of Mantel and Haenszel's rate ratio, with each query as a stratum.
        "within_own": got * (1 - share),
        "within_rest": np.maximum(available - got, 0) * share,
        "contested": cells.counts * (share < 1),
    }
    if batch.merit is not None:
        merit = np.nan_to_num(batch.merit)
        by_cell["merit"] = cells.total(merit)
        by_cell["merit_exposure"] = cells.total(exposure * ~np.isnan(batch.merit))
        by_cell["merit_clicks"] = cells.total(exposure * merit)
    by_group = {name: cells.by_group_and_block(values) for name, values in by_cell.items()}
    for at, group in enumerate(cells.members.names):
        totals.add_group(group, {name: blocks[at] for name, blocks in by_group.items()})
    check_group_count(list(totals.groups))
    unknown = np.flatnonzero(~known)
    totals.known += [len(known) - len(unknown), known_exposure.sum(), (selected * known).sum()]
    totals.unknown += [len(unknown), exposure[unknown].sum(), selected[unknown].sum()]
    return got, available


def _add_ranks(totals: GroupSums, stage: Stage, members: Membership) -> None:
    early = np.flatnonzero(stage.ranks < RANKS_KEPT)
    positions, groups = members.of(stage.rows[early])
    ranks, chances = stage.ranks[early], stage.chances[early]
    size = len(members.names) * RANKS_KEPT
    by_rank = sums(groups * RANKS_KEPT + ranks[positions], chances[positions], size)
    for group, values in zip(members.names, by_rank.reshape(-1, RANKS_KEPT), strict=True):
        totals.by_rank[group] += values
    totals.known_by_rank += sums(ranks, chances * members.known[stage.rows[early]], RANKS_KEPT)


def _window_shares(batch: Batch, cells: Cells) -> Floats:
    members = cells.members
    if members.is_single_valued:  # a kind is then a group, and the cells have counted those
        return cells.by_row(cells.counts / cells.known)
    pairs, _ = _numbered(batch.queries * (members.kinds.max() + 1) + members.kinds)
    known = batch.per_query(members.known.astype(np.float64))
    return ratio(sums(pairs, None, 0)[pairs], known[batch.queries])


def _numbered(keys: Ints) -> tuple[Ints, Ints]:
    """Each key's position among the distinct keys, and those keys."""
    size = int(keys.max(initial=0)) + 1
    if size > 8 * len(keys):
        return pd.factorize(keys)
    # A table with a slot for every possible key is several times faster than hashing.
    present = np.zeros(size, dtype=bool)
    present[keys] = True
    return (present.cumsum() - 1)[keys], np.flatnonzero(present)
