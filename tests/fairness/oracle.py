"""The exposure LP written out in full for HiGHS, sharing no code with the solver."""

from itertools import permutations

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

TIGHT = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}


def log_attention(n, depth=None):
    ranks = np.arange(1, n + 1)
    return np.where(ranks <= (depth or n), 1 / np.log2(1 + ranks), 0.0)


def rate_vectors(constraint, utilities, groups, shares=None):
    """For each group that has a rate, the f for which it is f @ exposure."""
    if constraint == "individual":
        constraint, groups = "disparate_treatment", range(len(utilities))
    memberships = [g if isinstance(g, tuple) else () if g is None else (g,) for g in groups]
    vectors = {}
    for name in dict.fromkeys(name for names in memberships for name in names):
        member = np.array([name in names for names in memberships], float)
        claim = member.sum() if constraint == "demographic_parity" else member @ utilities
        claim = shares[name] if shares else claim
        if claim > 0:
            vectors[name] = member * (utilities if constraint == "disparate_impact" else 1) / claim
    return vectors


def pair_constraints(vectors, tolerance=0.0, protected=None):
    """Rows f with f @ exposure <= 0: one for each ordered pair of groups."""
    return [
        (1 - tolerance) * vectors[other] - vectors[low]
        for low, other in permutations(vectors, 2)
        if not protected or (low in protected and other not in protected)
    ]


def sorted_exposure(utilities, attention, tiers=None):
    """Each document's exposure under a sort in which equals share their ranks."""
    keys = list(zip(np.zeros(len(utilities)) if tiers is None else tiers, -utilities, strict=True))
    by_rank = sorted(keys)
    return np.array([attention[[other == key for other in by_rank]].mean() for key in keys])


def held_sets(groups, vectors, protected=None):
    """The documents of unknown group, and those with no rate, if anything is compared."""
    if not pair_constraints(vectors, protected=protected):
        return []
    memberships = [g if isinstance(g, tuple) else () if g is None else (g,) for g in groups]
    unknown = np.array([not names for names in memberships])
    unrated = np.array([all(name not in vectors for name in names) for names in memberships])
    return [members for members in (unknown, unrated & ~unknown) if members.any()]


def optimise(
    utilities, attention, rows=(), bounds=None, extra_cost=(), held=(), tiers=None, cost=None
):
    """The most of utilities @ e - extra_cost @ z with rows @ (e, z) <= bounds; None if infeasible.

    The variables are all n * n entries of P, the exposure e = P @ attention, and z >= 0.
    Each set of documents in `held` gets what sorting gives it. `cost` replaces -utilities.
    """
    n, extra = len(utilities), len(extra_cost)
    one, eye = np.ones((1, n)), sparse.eye(n)
    equalities = sparse.bmat(
        [
            [sparse.kron(eye, one), None],
            [sparse.kron(one, eye), None],
            [sparse.kron(eye, attention[None]), -sparse.eye(n, n + extra)],
        ]
    )
    targets = [members @ sorted_exposure(utilities, attention, tiers) for members in held]
    holding = np.reshape(
        [[*np.zeros(n * n), *one, *np.zeros(extra)] for one in held], (-1, n * n + n + extra)
    )
    tiers = np.zeros(n) if tiers is None else np.asarray(tiers)
    allowed = (tiers[:, None] == np.sort(tiers)).ravel()
    rows = sparse.csr_array(np.reshape(rows, (len(rows), n + extra)))
    result = linprog(
        np.concatenate([np.zeros(n * n), -utilities if cost is None else cost, extra_cost]),
        A_ub=sparse.hstack([sparse.csr_array((rows.shape[0], n * n)), rows]),
        b_ub=np.zeros(rows.shape[0]) if bounds is None else bounds,
        A_eq=sparse.vstack([equalities, sparse.csr_array(holding)]),
        b_eq=np.concatenate([np.ones(2 * n), np.zeros(n), targets]),
        bounds=[(0, int(one)) for one in allowed] + [(0, None)] * (n + extra),
        options=TIGHT,
    )
    assert result.status in (0, 2), result.message
    return -result.fun if result.status == 0 else None


def closest(utilities, attention, vectors, tolerance=0.0, protected=None, **fixed):
    """The least total distance of rates from a band, and the best utility at that distance."""
    n, count = len(utilities), len(vectors)
    rows = []
    for index, (name, vector) in enumerate(vectors.items()):
        outside = -np.eye(count)[index]
        if not protected or name in protected:
            rows.append([*-vector, 1 - tolerance, *outside])
        if not protected or name not in protected:
            rows.append([*vector, -1, *outside])
    distance = np.r_[0, np.ones(count)]
    least = -optimise(utilities, attention, rows, extra_cost=distance, cost=np.zeros(n), **fixed)
    bounds = np.r_[np.zeros(len(rows)), least + 1e-12]
    rows.append([*np.zeros(n), *distance])
    return least, optimise(utilities, attention, rows, bounds, np.zeros(count + 1), **fixed)


def distance_from_band(exposure, vectors, tolerance=0.0, protected=None):
    rates = {name: vector @ exposure for name, vector in vectors.items()}
    floors = np.array([r for name, r in rates.items() if not protected or name in protected])
    caps = np.array([r for name, r in rates.items() if not protected or name not in protected])
    return min(
        np.maximum((1 - tolerance) * level - floors, 0).sum() + np.maximum(caps - level, 0).sum()
        for level in [*caps, *floors / (1 - tolerance)]
    )


def assert_consistent(plan, attention):
    """Rankings, weights, matrix and exposure describe one and the same distribution."""
    n = len(attention)
    assert (np.sort(plan.rankings, axis=1) == np.arange(n)).all()
    assert (plan.weights > 0).all()
    assert abs(plan.weights.sum() - 1) < 1e-12
    matrix = plan.matrix()
    assert np.abs(np.r_[matrix.sum(axis=0), matrix.sum(axis=1)] - 1).max(initial=0) < 1e-12
    assert np.abs(matrix @ attention - plan.exposure).max(initial=0) < 1e-12
    ranking, probability = plan.draw(n)
    assert abs(plan.weights[(plan.rankings == ranking).all(axis=1)].sum() - probability) < 1e-12
