"""Regression trees as plain arrays, so that serving neither loads nor trusts LightGBM's parser."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from reranker.core.kernels import kernel

Index = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_ROWS_AT_ONCE = 256


class Tree(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Nodes are numbered splits first, then leaves; node 0 is the root.

    A split sends an input above its threshold to `right`, and a missing one to `missing`.
    """

    inputs: tuple[Index, ...]
    thresholds: tuple[float, ...]
    left: tuple[Index, ...]
    right: tuple[Index, ...]
    missing: tuple[Index, ...]
    leaves: tuple[float, ...]

    def __post_init__(self) -> None:
        splits = len(self.inputs)
        lengths = {len(part) for part in (self.thresholds, self.left, self.right, self.missing)}
        if lengths != {splits} or len(self.leaves) != splits + 1:
            raise ValueError("a tree's arrays differ in length")
        children = np.array([self.left, self.right, self.missing])
        if (children <= np.arange(splits)).any() or (children > 2 * splits).any():
            raise ValueError("a tree's split must lead to a later node of the same tree")
        if not np.isfinite(self.thresholds + self.leaves).all():
            raise ValueError("a tree's thresholds and leaves must be finite")

    def scaled(self, factor: float, shift: float) -> "Tree":
        leaves = tuple(factor * leaf + shift for leaf in self.leaves)
        return msgspec.structs.replace(self, leaves=leaves)


class Forest:
    """Trees joined end to end for the kernel."""

    def __init__(self, trees: Sequence[Tree]) -> None:
        splits = [
            row for t in trees for row in zip(t.inputs, t.left, t.right, t.missing, strict=True)
        ]
        self._splits = np.array(splits, dtype=np.int64).reshape(-1, 4)
        self._thresholds = np.array([x for tree in trees for x in tree.thresholds], dtype=float)
        self._leaves = np.array([leaf for tree in trees for leaf in tree.leaves], dtype=float)
        self._offsets = np.cumsum([0, *(len(tree.inputs) for tree in trees)])

    def scores(self, inputs: NDArray[np.float64]) -> NDArray[np.float64]:
        """The sum of the trees for `inputs` of shape (inputs, rows)."""
        scores = np.zeros(inputs.shape[1])
        for start in range(0, len(scores), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            block = np.ascontiguousarray(inputs[:, rows])
            _add_leaves(
                block, self._splits, self._thresholds, self._leaves, self._offsets, scores[rows]
            )
        return scores


@kernel()
def _add_leaves(
    inputs: NDArray[np.float64],
    splits: NDArray[np.int64],
    thresholds: NDArray[np.float64],
    leaves: NDArray[np.float64],
    offsets: NDArray[np.int64],
    scores: NDArray[np.float64],
) -> None:
    # Every split is tried on every row. That is more comparisons than walking down each tree,
    # but they have no branches and run several rows at a time.
    nodes = np.zeros(len(scores), np.int64)
    for tree in range(len(offsets) - 1):
        first, end = offsets[tree], offsets[tree + 1]
        for split in range(first, end):
            column, threshold = splits[split, 0], thresholds[split]
            left, right, missing = splits[split, 1], splits[split, 2], splits[split, 3]
            for row in range(len(scores)):
                value, node = inputs[column, row], nodes[row]
                child = right if value > threshold else left
                child = child if abs(value) < np.inf else missing
                nodes[row] = child if node == split - first else node
        for row in range(len(scores)):
            scores[row] += leaves[first + tree + nodes[row] - (end - first)]
            nodes[row] = 0
