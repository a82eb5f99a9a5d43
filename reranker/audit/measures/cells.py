"""The pairs of a list and a group that occur in a batch, and each one's share of its list."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from reranker.audit.arrays import numbered, part_of, sums
from reranker.audit.inputs.batch import Batch, Targets
from reranker.audit.inputs.roster import GROUP_BITS, Roster
from reranker.core.dues import Due, parts_due
from reranker.core.measures import Floats, Ints


class Cells:
    """For one attribute. A group also has a cell wherever `stated` gives it a share."""

    def __init__(self, batch: Batch, members: Roster, stated: Iterable[Targets]) -> None:
        self._width = max(len(members.names), 1)
        self._rows, groups, self._weights = members.of(batch.documents)
        if batch.unpinned is not None:
            self._weights = self._weights * batch.unpinned[self._rows]
        self._row_lists = batch.lists[self._rows]
        keys = [self._row_lists * self._width + groups]
        keys += [shares.lists * self._width + shares.groups for shares in stated]
        positions, self._keys = numbered(np.concatenate(keys))
        self._cell_of = positions[: len(self._rows)]
        self.lists, self.groups = np.divmod(self._keys, self._width)
        self.counts = sums(self._cell_of, self._weights, len(self._keys))

    def keys_by(self, by_list: Ints) -> Ints:
        """For each cell, a key of its list's number here and of its group."""
        return np.asarray(by_list[self.lists] << GROUP_BITS | self.groups)

    def total(self, by_row: Floats) -> Floats:
        return sums(self._cell_of, by_row[self._rows] * self._weights, len(self._keys))

    def of_list(self, by_cell: Floats) -> Floats:
        """For each cell, the total over all the cells of its list."""
        return sums(self.lists, by_cell)[self.lists]

    def share(
        self, claims: Floats | None, stated: Targets | None = None, due: Due = "all_hits"
    ) -> Floats:
        """The part of its list's total that each cell is due. `claims` are by row; None is 1."""
        share = (
            self._even_share if claims is None and due == "all_hits" else self._parts(claims, due)
        )
        if stated is None:
            return share
        values, is_stated = np.zeros(len(share)), np.zeros(len(share), bool)
        cells = np.searchsorted(self._keys, stated.lists * self._width + stated.groups)
        np.add.at(values, cells, stated.values)
        is_stated[cells] = True
        # Shares that add up to 1 say nothing of other groups, which then keep their own.
        total, others = self.of_list(values), self.of_list(share * ~is_stated)
        rest = np.where(total < 1 - 1e-9, 1 - total, others)
        weights = part_of(values * (1 - rest), total) + part_of(rest * share * ~is_stated, others)
        if not stated.even_if_absent:
            weights *= self.counts > 0
        return np.where(total > 0, part_of(weights, self.of_list(weights)), share)

    def raked(self, claims: Floats, stated: Targets) -> Floats:
        """The rows' claims, scaled so that each group's add up to its stated share."""
        scaled = claims.copy()
        scaled[self._rows] *= part_of(self.share(None, stated), self.share(claims))[self._cell_of]
        return scaled

    @cached_property
    def _even_share(self) -> Floats:
        return self._parts(None, "all_hits")

    def _parts(self, claims: Floats | None, due: Due) -> Floats:
        of_rows = self._weights if claims is None else claims[self._rows] * self._weights
        parts = parts_due(self._cell_of, self._row_lists, of_rows, due)
        return np.pad(parts, (0, len(self._keys) - len(parts)))
