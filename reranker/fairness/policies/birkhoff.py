"""Birkhoff-von Neumann decomposition: a doubly stochastic matrix as a mix of rankings."""

import numpy as np
from numpy.typing import ArrayLike

from indexer.errors import EvenrankError
from reranker.core.distribution import Floats, RankingDistribution
from reranker.core.policy import Attention, Depth, position_weights
from reranker.fairness.inputs import check_utilities, read_utilities

# Rows and columns may miss 1 by this much, as those of a matrix printed with few digits do.
ROUNDING = 0.02


def decompose(
    matrix: ArrayLike,
    utilities: ArrayLike | None = None,
    *,
    attention: Attention = None,
    depth: Depth = "auto",
) -> RankingDistribution:
    """The rankings and weights whose `matrix()` is the one given, up to its rounding.

    Args:
        matrix: `matrix[i, j]` is the chance of document i at rank j.
        utilities, attention, depth: serve only the plan's exposure and utility.

    Returns:
        A plan of at most n² rankings, since each one empties a cell of the matrix.
    """
    from scipy.optimize import linear_sum_assignment

    left = _read_matrix(matrix)
    n = len(left)
    values = np.zeros(n) if utilities is None else read_utilities(utilities)
    check_utilities(values)
    if len(values) != n:
        raise EvenrankError(f"Got {len(values)} utilities for a matrix of {n} documents.")

    rankings, weights, ranks = [], [], np.arange(n)
    while True:
        # The largest product favours heavy rankings, which keeps the list short.
        cost = -np.log(left, out=np.full((n, n), -np.inf), where=left > 1e-14)
        try:
            ranking = linear_sum_assignment(cost.T)[1]
        except ValueError:  # no ranking fits in what is left, which is only rounding
            break
        rankings.append(ranking)
        weights.append(left[ranking, ranks].min(initial=1.0))
        left[ranking, ranks] -= weights[-1]
        if sum(weights) > 1 - 1e-13 and left.max(initial=0) < 1e-12:
            break
    if sum(weights) < 0.5:
        raise EvenrankError("matrix is too far from doubly stochastic. Give it with more digits.")
    return RankingDistribution(
        np.array(rankings, np.int64),
        np.array(weights) / np.sum(weights),
        values,
        position_weights(attention, n, depth),
    )


def _read_matrix(matrix: ArrayLike) -> Floats:
    try:
        square = np.array(matrix, np.float64)
    except (TypeError, ValueError) as error:
        raise EvenrankError(f"matrix must hold n rows of n numbers ({error}).") from error
    if square.ndim != 2 or square.shape[0] != square.shape[1]:
        raise EvenrankError(f"matrix must hold n rows of n numbers; got the shape {square.shape}.")
    if not (square >= -1e-6).all():
        raise EvenrankError("matrix must hold probabilities, but has a negative entry or NaN.")
    for axis, name in ((1, "row"), (0, "column")):
        sums = square.sum(axis=axis)
        bad = np.flatnonzero(abs(sums - 1) > ROUNDING)
        if len(bad):
            raise EvenrankError(
                f"matrix must be doubly stochastic, but {name} {bad[0]} sums to {sums[bad[0]]:g}."
            )
    return square
