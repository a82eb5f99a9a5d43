"""Fold batches of queries into sums whose size does not depend on the number of queries."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from reranker.audit import per_query
from reranker.audit.batch import Batch, Membership, Stage, check_group_count, sums
from reranker.measures import Floats, Ints, ratio

# Queries are dealt into this many blocks, and the bootstrap resamples the blocks.
BLOCKS = 500
RANKS_KEPT = 20


class Cells:
    """The pairs of a query and a group that occur in a batch, for one attribute."""

    def __init__(self, batch: Batch, members: Membership) -> None:
        self.members = members
        self._rows, groups = members.of()
        width = max(len(members.names), 1)
        self._cell_of, keys = pd.factorize(batch.queries[self._rows] * width + groups)
        self.queries, self.groups = np.divmod(keys, width)
        self.counts = sums(self._cell_of, None, len(keys))
        self.known = batch.per_query(members.known.astype(np.float64))[self.queries]
        self._slots = self.groups * BLOCKS + batch.blocks[self.queries]

    def total(self, by_row: Floats) -> Floats:
        return sums(self._cell_of, by_row[self._rows], len(self.counts))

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


@dataclass(frozen=True)
class Detail:
    """What a stage did in each query of a batch, for the batch's last attribute."""

    measures: dict[str, Floats]  # by query
    cells: Cells
    exposure: Floats  # by cell
    available: Floats  # by cell: the exposure of all its query's rows of known group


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

    def add(self, batch: Batch, attention: Floats) -> dict[str, Detail]:
        """`attention` has a weight for every rank that occurs, and for every row of a query."""
        size = int(batch.offsets[-1])
        self.queries += sums(batch.blocks, None, BLOCKS)
        self.rows += size
        self.primary = list(batch.attributes)[-1]
        cells = {name: Cells(batch, members) for name, members in batch.attributes.items()}
        members = batch.attributes[self.primary]
        shares = _window_shares(batch, members)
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
    for name, values in by_cell.items():
        for group, blocks in zip(
            cells.members.names, cells.by_group_and_block(values), strict=True
        ):
            of_group = totals.groups.setdefault(group, {})
            of_group[name] = of_group.get(name, 0) + blocks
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


def _window_shares(batch: Batch, members: Membership) -> Floats:
    pairs: Ints = pd.factorize(batch.queries * (members.kinds.max() + 1) + members.kinds)[0]
    known = batch.per_query(members.known.astype(np.float64))
    return ratio(np.bincount(pairs)[pairs].astype(np.float64), known[batch.queries])
