"""The general form of Singh and Joachims: any constraints f·P g = h, solved by HiGHS."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from indexer.errors import EvenrankError
from reranker.core.distribution import Floats, RankingDistribution, sorted_plan
from reranker.core.policy import Attention, Depth, position_weights
from reranker.fairness.inputs import check_utilities, read_utilities
from reranker.fairness.policies.birkhoff import decompose

MAX_DOCUMENTS = 1000
MAX_CELLS = 100_000  # documents times the ranks that matter
SIGNS = {"==": (1, -1), "<=": (1,), ">=": (-1,)}
SATISFIED = 1e-9


@dataclass(frozen=True)
class Constraint:
    """`f @ P @ g` compared with `h`. f has one entry per document and g one per rank.

    g is the attention unless given, so that `Constraint(f)` asks for `f @ exposure == 0`.
    A g shorter than the window is 0 from there on.
    """

    f: ArrayLike
    g: ArrayLike | None = None
    h: float = 0.0
    sense: Literal["==", "<=", ">="] = "=="


def solve_general(
    utilities: ArrayLike,
    constraints: Iterable[Constraint],
    *,
    attention: Attention = None,
    depth: Depth = "auto",
) -> RankingDistribution:
    """The most useful distribution that meets every constraint.

    Args:
        utilities: one per document.
        constraints: any number of `Constraint`s.
        attention, depth: as in `FairExposure`.

    Returns:
        A plan. If none meets the constraints, its status is "closest": it has the least sum of
        violations, which is its `shortfall`, and the best utility for that sum.
    """
    values = read_utilities(utilities)
    check_utilities(values)
    n = len(values)
    weights = position_weights(attention, n, depth)
    # Each row reads f @ P @ g <= h.
    rows = [row for i, one in enumerate(constraints) for row in _rows(one, i, weights)]
    best = sorted_plan(values, weights)
    if all(f[best.rankings[0]] @ g <= h + SATISFIED * _size(f, g) for f, g, h in rows):
        return best

    k = max(len(np.trim_zeros(g, "b")) for g in [weights, *(g for _, g, _ in rows)])
    if n > MAX_DOCUMENTS or n * k > MAX_CELLS:
        raise EvenrankError(
            f"{n} documents by {k} ranks is too large for the general form. The limits are "
            f"{MAX_DOCUMENTS:,} documents and {MAX_CELLS:,} cells; FairExposure has neither."
        )
    if not n:
        best.status, best.shortfall = "closest", sum(max(0.0, -h) for _, _, h in rows)
        return best
    head, shortfall = _optimise(values, weights[:k], rows)
    mix = decompose(_completed(head))
    rankings, order = mix.rankings, best.rankings[0]
    for ranking in rankings:  # nothing ties the later ranks down, so they go by utility
        ranking[k:] = order[np.isin(order, ranking[k:])]
    rankings, which = np.unique(rankings, axis=0, return_inverse=True)
    merged = np.bincount(which.ravel(), mix.weights).astype(np.float64)
    return RankingDistribution(
        rankings, merged, values, weights, "closest" if shortfall else "fair", shortfall
    )


def _rows(
    constraint: Constraint, index: int, weights: Floats
) -> list[tuple[Floats, Floats, float]]:
    n = len(weights)
    try:
        f = np.array(constraint.f, np.float64)
        g = np.array(weights if constraint.g is None else constraint.g, np.float64)
        h, signs = float(constraint.h), SIGNS[constraint.sense]
        valid = f.shape == (n,) and g.ndim == 1 and np.isfinite(np.r_[f, g, h]).all()
    except (AttributeError, KeyError, TypeError, ValueError):
        valid = False
    if not valid:
        raise EvenrankError(
            f"constraints[{index}] must be a Constraint with {n} finite numbers in f, one per "
            f"rank in g, a number h, and a sense among {', '.join(SIGNS)}."
        )
    return [(sign * f, np.r_[g, np.zeros(n)][:n], sign * h) for sign in signs]


def _size(f: Floats, g: Floats) -> float:
    return float(np.abs(f).max(initial=0) * np.abs(g).max(initial=0)) or 1.0


def _optimise(
    utilities: Floats, weights: Floats, rows: list[tuple[Floats, Floats, float]]
) -> tuple[Floats, float]:
    """The first k columns of P, and the least sum of violations."""
    from scipy import sparse
    from scipy.optimize import linprog

    n, k, count = len(utilities), len(weights), len(rows)
    sizes = np.array([_size(f, g) for f, g, _ in rows])  # HiGHS's tolerances are absolute
    own = [
        sparse.kron(f[None] / size, g[None, :k])
        for (f, g, _), size in zip(rows, sizes, strict=True)
    ]
    # The variables are P, row by row, and then each constraint's violation over its size.
    violation = np.r_[np.zeros(n * k), sizes / sizes.max()]
    at_most_once = sparse.kron(sparse.eye_array(n), np.ones((1, k)))
    filled = sparse.kron(np.ones((1, n)), sparse.eye_array(k))
    blocks: Any = [[sparse.vstack(own), -sparse.eye_array(count)], [at_most_once, None]]
    upper: Any = sparse.block_array(blocks)
    rows_and_total: Any = sparse.vstack([upper, sparse.csr_array(violation[None])])
    equal: Any = sparse.hstack([filled, sparse.csr_array((k, count))])
    limits = np.r_[np.array([h for _, _, h in rows]) / sizes, np.ones(n)]

    def solve(cost: Floats, most_violation: float | None) -> Floats | None:
        bounded = most_violation is not None
        result = linprog(
            cost,
            A_ub=rows_and_total if bounded else upper,
            b_ub=np.r_[limits, most_violation] if bounded else limits,
            A_eq=equal,
            b_eq=np.ones(k),
            options={"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10},
        )
        return result.x if result.success else None

    gain = np.outer((utilities - utilities.min()) / (np.ptp(utilities) or 1), weights / weights[0])
    cost = np.r_[-gain.ravel(), np.zeros(count)]
    solution = solve(cost, 0)
    if solution is None:  # find the least violation, and then the best plan that has no more
        nearest = solve(violation, None)
        if nearest is not None:
            solution = solve(cost, float(violation @ nearest) * (1 + 1e-12) + 1e-12)
    if solution is None:
        raise EvenrankError(
            "HiGHS could not solve these constraints. Scale f, g and h nearer to 1."
        )
    violated = solution[n * k :]
    shortfall = float(sizes @ np.where(violated > SATISFIED, violated, 0.0))
    return solution[: n * k].reshape(n, k).clip(0), shortfall


def _completed(head: Floats) -> Floats:
    """Extend the first columns of P to all n, pouring what each document has left into them."""
    n, k = head.shape
    poured = np.r_[0, np.cumsum((1 - head.sum(axis=1)).clip(0))]
    return np.hstack([head, np.diff((poured[:, None] - np.arange(n - k)).clip(0, 1), axis=0)])
