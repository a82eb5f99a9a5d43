"""Fold batches of lists into sums whose size does not depend on the number of lists."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from reranker.audit.measures import per_query
from reranker.audit.measures.batch import (
    BLOCKS,
    RANKS_KEPT,
    Batch,
    GroupMembers,
    Stage,
    count_documents,
    distinct,
    expand,
    pair_numbers,
    sums,
)
from reranker.core.groups import JOINER
from reranker.core.measures import Floats, Ints, ratio

# An interval needs each group's sums by block: too much time and memory for thousands.
MAX_GROUPS_WITH_INTERVALS = 250
EVERY = ""  # in place of a stage or an attribute, for a sum that is the same for all


class Cells:
    """The pairs of a list and a group that occur in a batch, for one attribute."""

    def __init__(self, batch: Batch, members: GroupMembers) -> None:
        self.members = members
        self.rows, groups = members.of()
        width = max(len(members.names), 1)
        self._cell_of, keys = _numbered(batch.lists[self.rows] * width + groups)
        self.lists, self.groups = np.divmod(keys, width)
        self.counts = sums(self._cell_of, None, len(keys))
        self.row_groups = groups
        # The cell's part of its list's rows of known group, and of their claims.
        self.share = self.counts / batch.per_list(members.known.astype(np.float64))[self.lists]
        self.claim = self.share
        if batch.claims is not None:
            in_list = batch.per_list(batch.claims * members.known)[self.lists]
            self.claim = np.where(in_list > 0, ratio(self.total(batch.claims), in_list), self.share)
        self._blocks = BLOCKS if width <= MAX_GROUPS_WITH_INTERVALS else 1
        self._slots = self.groups * self._blocks + batch.blocks[self.lists] % self._blocks

    def total(self, by_row: Floats) -> Floats:
        return sums(self._cell_of, by_row[self.rows], len(self.counts))

    def by_row(self, by_cell: Floats) -> Floats:
        values = np.full(len(self.members.kinds), np.nan)
        values[self.rows] = by_cell[self._cell_of]
        return values

    def by_group_and_block(self, by_cell: Floats) -> Floats:
        size = len(self.members.names) * self._blocks
        return sums(self._slots, by_cell, size).reshape(-1, self._blocks)


@dataclass(frozen=True)
class Detail:
    """What a stage did in each list of a batch, for the batch's last attribute."""

    measures: dict[str, Floats]  # by list
    cells: Cells
    exposure: Floats  # by cell
    available: Floats  # by cell: the exposure of all its list's rows of known group

    @property
    def at_parity(self) -> Floats:
        """By cell: the exposure that parity would give."""
        return self.available * self.cells.share


class Tally:
    """Named sums, each for a stage and an attribute.

    A group's sums are (groups, blocks). A measure of whole lists is (2, blocks): the total, and
    the number of lists that have a value.
    """

    def __init__(self, k: int | None) -> None:
        self.k = k
        self.rows = 0
        self.attributes: dict[str, None] = {}
        self._sums: dict[tuple[str, str, str], Floats] = {}
        self._members: dict[str, list[Ints]] = {}  # pairs of a document and a group, as one number

    @property
    def primary(self) -> str:
        """The attribute that stands for all: their intersection."""
        # A log's attributes may vary, and the order of its records must not pick among them.
        return max(self.attributes, key=lambda name: (name.count(JOINER), name))

    def get(self, name: str, stage: str = EVERY, attribute: str = EVERY) -> Floats | None:
        return self._sums.get((name, stage, attribute), self._sums.get((name, EVERY, attribute)))

    def sum(self, name: str, stage: str = EVERY, attribute: str = EVERY) -> Floats:
        """`get`, for a sum that every batch adds to."""
        found = self.get(name, stage, attribute)
        assert found is not None
        return found

    def documents(self, attribute: str, groups: int) -> tuple[Floats, int]:
        """How many distinct documents each group has, and how many have any group."""
        return count_documents(np.concatenate(self._members[attribute]), groups)

    def merge(self, other: "Tally") -> None:
        self.rows += other.rows
        self.attributes |= other.attributes
        for key, values in other._sums.items():
            self._add(*key, values)
        for attribute, parts in other._members.items():
            for pairs in parts:
                self._add_members(attribute, pairs)

    def add_measure(self, name: str, stage: str, values: Floats, blocks: Ints) -> None:
        """Add a value for each list; NaN is none."""
        has_value = ~np.isnan(values)
        blocks = blocks[has_value]
        totals = [sums(blocks, values[has_value], BLOCKS), sums(blocks, None, BLOCKS)]
        self._add(name, stage, EVERY, np.array(totals))

    def add(self, batch: Batch, attention: Floats) -> dict[str, Detail]:
        """`attention` has a weight for every rank that occurs, and for every row of a list."""
        size = int(batch.offsets[-1])
        self.rows += int(batch.counted @ np.diff(batch.offsets))
        self.add_measure("lists", EVERY, batch.counted, batch.blocks)
        cells = {name: Cells(batch, members) for name, members in batch.attributes.items()}
        for attribute, its_cells in cells.items():
            self._add_candidates(attribute, batch, its_cells)
        last = list(cells.values())[-1]
        shares = _kind_shares(batch, last)
        if batch.labels is not None:
            target = per_query.target_exposure(batch, batch.labels, attention)

        details = {}
        for name, deep_stage in batch.stages.items():
            stage = deep_stage.cut(self.k)
            exposure = stage.expected(attention[stage.ranks], size)
            selected = stage.expected(1.0, size)
            measures = per_query.relevance(batch, stage, selected, self.k)
            measures["ndkl"] = per_query.ndkl(batch, stage, last.members, shares)
            if batch.labels is not None:
                measures["expected_exposure_loss"] = batch.per_list((exposure - target) ** 2)
            if stage.cost is not None and stage.best_utility is not None:
                measures["cost_of_fairness"] = stage.cost
                self.add_measure("best_utility", name, stage.best_utility, batch.blocks)
            for measure, values in measures.items():
                self.add_measure(measure, name, values, batch.blocks)
            if stage.signed:  # NaN spoils the total, so that no relative cost is given
                self._add("best_utility", name, EVERY, np.full((2, BLOCKS), np.nan))
            if batch.clicks is not None:
                for measure, values in per_query.clicks(batch, batch.clicks, deep_stage).items():
                    self.add_measure(measure, name, values, batch.clicks.blocks)
            for attribute, its_cells in cells.items():
                got, available = self._add_groups(
                    name, attribute, batch, its_cells, exposure, selected
                )
                self._add_ranks(name, attribute, deep_stage.cut(RANKS_KEPT), its_cells.members)
                details[name] = Detail(measures, its_cells, got, available)
        return details

    def _add(self, name: str, stage: str, attribute: str, more: Floats) -> None:
        """Later batches may bring more groups, and with many groups the blocks are given up."""
        total = self._sums.get((name, stage, attribute))
        if total is not None:
            if total.shape[1:] != more.shape[1:]:
                total, more = total.sum(axis=1, keepdims=True), more.sum(axis=1, keepdims=True)
            if len(total) < len(more):
                total, more = more.copy(), total
            total[: len(more)] += more
        self._sums[name, stage, attribute] = more.copy() if total is None else total

    def _add_members(self, attribute: str, pairs: Ints) -> None:
        parts = self._members.setdefault(attribute, [])
        parts.append(pairs)
        if len(parts) > 16:
            parts[:] = [distinct(np.concatenate(parts))]

    def _add_candidates(self, attribute: str, batch: Batch, cells: Cells) -> None:
        """The sums that no ranking changes."""
        self.attributes[attribute] = None
        counted = batch.counted[cells.lists]
        by_cell = {
            "count": cells.counts * counted,
            "contested": cells.counts * counted * (cells.share < 1),
        }
        if batch.merit is not None:
            by_cell["merit"] = cells.total(np.nan_to_num(batch.merit)) * counted
        for name, values in by_cell.items():
            self._add(name, EVERY, attribute, cells.by_group_and_block(values))
        self._add_members(attribute, pair_numbers(batch.documents[cells.rows], cells.row_groups))

    def _add_groups(
        self,
        stage: str,
        attribute: str,
        batch: Batch,
        cells: Cells,
        exposure: Floats,
        selected: Floats,
    ) -> tuple[Floats, Floats]:
        known = cells.members.known
        got = cells.total(exposure)
        known_exposure = batch.per_list(exposure * known)
        available = known_exposure[cells.lists]
        by_cell = {
            "exposure": got,
            "selected": cells.total(selected),
            "due": available * cells.claim,
            # The two sides of Mantel and Haenszel's rate ratio, with each list as a stratum.
            "within_own": got * (1 - cells.share),
            "within_rest": np.maximum(available - got, 0) * cells.share,
        }
        if batch.merit is not None:
            by_cell["merit_exposure"] = cells.total(exposure * ~np.isnan(batch.merit))
            by_cell["merit_clicks"] = cells.total(exposure * np.nan_to_num(batch.merit))
        for name, values in by_cell.items():
            self._add(name, stage, attribute, cells.by_group_and_block(values))

        # A missing label belongs to a document, so these rows are summed by document.
        unknown = np.flatnonzero(~known)
        documents, counted = batch.documents[unknown], batch.counted[batch.lists[unknown]]
        by_row = {"count": counted, "exposure": exposure[unknown], "selected": selected[unknown]}
        for name, values in by_row.items():
            self._add(f"unknown_{name}", stage, attribute, sums(documents, values, 0))
        known_count = batch.counted @ np.diff(batch.offsets) - counted.sum()
        self._add("known", stage, attribute, np.array([known_count, known_exposure.sum()]))
        return got, available

    def _add_ranks(self, name: str, attribute: str, stage: Stage, members: GroupMembers) -> None:
        rows, ranks, chances = stage.rows, stage.ranks, stage.chances
        if stage.ties is not None:
            # Each place of a tie goes to all its rows equally. One row stands for each kind.
            ties = stage.ties
            pairs, keys = _numbered(ties * len(members.offsets) + members.kinds)
            one_row = np.empty(len(keys), np.int64)
            one_row[pairs] = np.arange(len(pairs))
            one_row = one_row[np.argsort(keys, kind="stable")]
            parts = np.bincount(pairs)[pairs[one_row]] / np.bincount(ties)[ties[one_row]]
            offsets = np.append(0, np.bincount(ties[one_row]).cumsum())
            places, entries = expand(offsets, ties[rows])
            rows, ranks = one_row[entries], ranks[places]
            chances = chances[places] * parts[entries]
        positions, groups = members.of(rows)
        size = len(members.names) * RANKS_KEPT
        by_rank = sums(groups * RANKS_KEPT + ranks[positions], chances[positions], size)
        self._add("by_rank", name, attribute, by_rank.reshape(-1, RANKS_KEPT))
        known_by_rank = sums(ranks, chances * members.known[rows], RANKS_KEPT)
        self._add("known_by_rank", name, attribute, known_by_rank)


def _kind_shares(batch: Batch, cells: Cells) -> Floats:
    """For each row, its kind's share of the list's rows of known group."""
    members = cells.members
    if members.is_single_valued:  # a kind is then a group, and the cells have counted those
        return cells.by_row(cells.share)
    pairs, _ = _numbered(batch.lists * (members.kinds.max() + 1) + members.kinds)
    known = batch.per_list(members.known.astype(np.float64))
    return ratio(sums(pairs, None, 0)[pairs], known[batch.lists])


def _numbered(keys: Ints) -> tuple[Ints, Ints]:
    """Each key's position among the distinct keys, and those keys."""
    size = int(keys.max(initial=0)) + 1
    if size > 8 * len(keys):
        return pd.factorize(keys)
    # A table with a slot for every possible key is several times faster than hashing.
    present = np.zeros(size, dtype=bool)
    present[keys] = True
    return (present.cumsum() - 1)[keys], np.flatnonzero(present)
