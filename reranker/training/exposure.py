"""The exposure that scores give each protected group, measured as an audit measures it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from reranker.core.kernels import kernel
from reranker.core.measures import Floats, Ints, ratio
from reranker.training.datasets.judgments import Judgments

_ROWS, _SUM, _SQUARES = range(3)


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
        arrays = (judgments.offsets, judgments.sides, judgments.query_weights)
        _add_lists(np.nan_to_num(scores, nan=-1e308), *arrays, attention, sums, mixed)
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
def _add_lists(
    scores: Floats,
    offsets: Ints,
    sides: NDArray[np.int8],
    weights: Floats,
    attention: Floats,
    sums: Floats,
    mixed: Floats,
) -> None:
    for query in range(len(offsets) - 1):
        first, end = offsets[query], offsets[query + 1]
        seen = _attention_by_row(scores[first:end], attention)
        for group in range(len(sides)):
            present = 0
            for column, side in enumerate((1, -1)):
                rows, total, squares = 0.0, 0.0, 0.0
                for row in range(len(seen)):
                    inside = 1.0 if sides[group, first + row] == side else 0.0
                    rows += inside
                    total += inside * seen[row]
                    squares += inside * seen[row] ** 2
                sums[group, column, _ROWS] += weights[query] * rows
                sums[group, column, _SUM] += weights[query] * total
                sums[group, column, _SQUARES] += weights[query] * squares
                present += rows > 0
            mixed[group] += present == 2


@kernel()
def _attention_by_row(scores: Floats, attention: Floats) -> Floats:
    unseen = len(scores) - len(attention)
    lowest = np.partition(scores, unseen)[unseen] if unseen > 0 else -np.inf
    top = np.flatnonzero(scores >= lowest)
    top = top[np.argsort(-scores[top])]
    seen, rank = np.zeros(len(scores)), 0
    while rank < len(top):
        end = rank + 1
        while end < len(top) and scores[top[end]] == scores[top[rank]]:
            end += 1
        share = attention[rank:end].sum() / (end - rank)
        for place in range(rank, end):
            seen[top[place]] = share
        rank = end
    return seen
