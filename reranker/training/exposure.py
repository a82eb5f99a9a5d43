"""The exposure that scores give each protected group, measured as an audit measures it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from reranker.core.kernels import kernel
from reranker.core.measures import Floats, Ints, rank_order, ratio
from reranker.training.datasets.judgments import Judgments

_ROWS, _SUM, _SQUARES = range(3)
_FEW_RANKS = 50


@dataclass(frozen=True)
class Exposure:
    """Sums over lists, so that those of a table's parts add up."""

    # Shape (groups, 2, 3). For members and for the rest: rows, attention, and its squares.
    sums: Floats
    mixed_lists: Floats  # for each group, the lists that hold both a member and another

    @classmethod
    def of(cls, scores: Floats, judgments: Judgments, attention: Floats) -> "Exposure":
        """`attention` is that of the ranks that are seen. Tied rows share their places."""
        groups = len(judgments.sides)
        sums, mixed = np.zeros((groups, 2, 3)), np.zeros(groups)
        scores, offsets, sides = np.fmax(scores, -1e308), judgments.offsets, judgments.sides
        if len(attention) > _FEW_RANKS:  # inserting many scores is quick only if they are sorted
            order = rank_order(scores, offsets)
            scores, sides = scores[order], sides.take(order, axis=1)
        seen = np.zeros(len(scores))
        _share_attention(scores, offsets, attention, seen)
        _add_lists(seen, offsets, sides, judgments.query_weights, sums, mixed)
        return cls(sums, mixed)

    def __add__(self, other: "Exposure") -> "Exposure":
        return Exposure(self.sums + other.sums, self.mixed_lists + other.mixed_lists)

    @property
    def rates(self) -> Floats:
        """Exposure for each row, shape (groups, 2): of members, and of the rest."""
        return ratio(self.sums[..., _SUM], self.sums[..., _ROWS])

    def pooled(self, groups: NDArray[np.bool_]) -> float:
        """Exposure for each member of these groups together."""
        return float(self.sums[groups, 0, _SUM].sum() / self.sums[groups, 0, _ROWS].sum())

    @property
    def variances(self) -> Floats:
        """The squared standard errors of `rates`."""
        rows = self.sums[..., _ROWS]
        return ratio((ratio(self.sums[..., _SQUARES], rows) - self.rates**2).clip(0), rows)

    @property
    def ratios(self) -> Floats:
        """Each group's rate over that of the rest; NaN if no list sets the two side by side."""
        members, rest = self.rates.T
        with np.errstate(all="ignore"):
            return np.where(self.mixed_lists > 0, members / rest, np.nan)


@kernel()
def _share_attention(scores: Floats, offsets: Ints, attention: Floats, seen: Floats) -> None:
    best, best_rows = np.empty(len(attention)), np.empty(len(attention), np.int64)
    for query in range(len(offsets) - 1):
        first, end = offsets[query], offsets[query + 1]
        depth = min(len(attention), end - first)
        # An insertion sort that keeps only the rows that are seen.
        for row in range(first, end):
            if row - first >= depth and scores[row] <= best[depth - 1]:
                continue
            rank = min(row - first, depth - 1)
            while rank > 0 and best[rank - 1] < scores[row]:
                best[rank], best_rows[rank] = best[rank - 1], best_rows[rank - 1]
                rank -= 1
            best[rank], best_rows[rank] = scores[row], row
        start, total = 0, 0.0
        for rank in range(depth):
            total += attention[rank]
            if rank + 1 < depth and best[rank + 1] < best[rank]:
                for place in range(start, rank + 1):
                    seen[best_rows[place]] = total / (rank + 1 - start)
                start, total = rank + 1, 0.0
        # The last tie may reach beyond the ranks that are seen.
        tied = 0
        for row in range(first, end):
            tied += scores[row] == best[start]
        for row in range(first, end):
            if scores[row] == best[start]:
                seen[row] = total / tied


@kernel(fastmath=True)
def _add_lists(
    seen: Floats,
    offsets: Ints,
    sides: NDArray[np.int8],
    weights: Floats,
    sums: Floats,
    mixed: Floats,
) -> None:
    for query in range(len(offsets) - 1):
        first, end = np.uint64(offsets[query]), np.uint64(offsets[query + 1])
        for group in range(len(sides)):
            present = 0
            for column in range(2):
                side, rows, total, squares = 1 - 2 * column, 0.0, 0.0, 0.0
                for row in range(first, end):
                    inside = 1.0 if sides[group, row] == side else 0.0
                    rows += inside
                    total += inside * seen[row]
                    squares += inside * seen[row] * seen[row]
                sums[group, column, _ROWS] += weights[query] * rows
                sums[group, column, _SUM] += weights[query] * total
                sums[group, column, _SQUARES] += weights[query] * squares
                present += rows > 0
            mixed[group] += present == 2
