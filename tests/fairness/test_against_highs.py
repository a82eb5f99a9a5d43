"""Property tests: every plan agrees with HiGHS on the full LP."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reranker import FairExposure
from tests.fairness import oracle

CONSTRAINTS = ["demographic_parity", "disparate_treatment", "disparate_impact"]
UTILITIES = [
    lambda rng, n: rng.random(n),
    lambda rng, n: 0.8 + 0.2 * rng.random(n),
    lambda rng, n: rng.integers(0, 4, n) / 3,  # ties and zeros
    lambda rng, n: rng.random(n) * (rng.random(n) < 0.6),
    lambda rng, n: rng.lognormal(0, 1.5, n),
]
tolerances = st.sampled_from([0.0, 0.0, 0.05, 0.2, 0.5])


@st.composite
def windows(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    count = int(rng.integers(2, 17))
    n = count + int(rng.integers(0, 9))
    utilities = UTILITIES[rng.integers(len(UTILITIES))](rng, n)
    groups = rng.permutation(np.arange(n) % count)
    if draw(st.booleans()):  # the worst case: groups follow utility
        groups = np.argsort(np.argsort(utilities)) * count // n
    unknown = rng.random(n) < draw(st.sampled_from([0, 0.25]))
    groups = np.where(unknown, None, groups).tolist()
    return utilities, groups, draw(st.sampled_from([None, 10, 3, 1])), rng


def assert_optimal(plan, utilities, attention, rows, held=(), tiers=None):
    """Returns whether the constraints can be met."""
    oracle.assert_consistent(plan, attention)
    assert plan.optimal
    as_sorted = oracle.sorted_exposure(utilities, attention, tiers)
    for members in held:
        assert members @ plan.exposure == pytest.approx(members @ as_sorted, abs=1e-9)
    best = oracle.optimise(utilities, attention, rows, held=held, tiers=tiers)
    assert (plan.status == "closest") == (plan.shortfall > 0) == (best is None)
    if best is not None:
        assert plan.utility == pytest.approx(best, abs=1e-7)
        assert all(row @ plan.exposure <= 1e-9 for row in rows)
    return best is not None


@settings(max_examples=200)
@given(
    windows(), st.sampled_from(CONSTRAINTS), tolerances, st.sampled_from([None, None, [0], [0, 1]])
)
def test_groups(window, constraint, tolerance, protected):
    utilities, groups, depth, _ = window
    policy = FairExposure(constraint, depth=depth, tolerance=tolerance, protected=protected)
    vectors = oracle.rate_vectors(constraint, utilities, groups)
    rows = oracle.pair_constraints(vectors, tolerance, protected)
    plan = policy.solve(utilities, groups)
    held = oracle.held_sets(groups, vectors, protected)
    assert_optimal(plan, utilities, oracle.log_attention(len(groups), depth), rows, held)
    assert (plan.status == "single_group") == (not rows)


@settings(max_examples=50)
@given(windows(), tolerances, st.sampled_from([None, ["heavy"]]))
def test_infeasible_windows_get_the_least_violation_then_the_best_utility(
    window, tolerance, protected
):
    utilities, groups, _, _ = window
    utilities = np.r_[utilities + 0.05, 100.0]  # no rank gives this one its due
    groups = [*groups[1:], "light", "heavy"]
    attention = oracle.log_attention(len(groups))
    policy = FairExposure(
        "disparate_treatment", depth=None, tolerance=tolerance, protected=protected
    )
    plan = policy.solve(utilities, groups)

    vectors = oracle.rate_vectors("disparate_treatment", utilities, groups)
    held = oracle.held_sets(groups, vectors, protected)
    least, best = oracle.closest(utilities, attention, vectors, tolerance, protected, held=held)
    rates = {name: vector @ plan.exposure for name, vector in vectors.items()}
    assert plan.status == "closest"
    assert plan.shortfall == pytest.approx(1 - tolerance - rates["heavy"] / max(rates.values()))
    distance = oracle.distance_from_band(plan.exposure, vectors, tolerance, protected)
    assert distance == pytest.approx(least, abs=1e-7)
    assert plan.utility == pytest.approx(best, abs=1e-7)


@settings(max_examples=50)
@given(windows(), st.sampled_from(CONSTRAINTS), tolerances, st.booleans())
def test_several_attributes_and_values(window, constraint, tolerance, intersect):
    utilities, _, depth, rng = window
    n = len(utilities)
    gender = [["f", "m", None][i] for i in rng.integers(3, size=n)]
    genre = [[("a",), ("b",), ("a", "c"), ("b", "c"), ()][i] for i in rng.integers(5, size=n)]
    policy = FairExposure(constraint, depth=depth, tolerance=tolerance, intersect=intersect)
    plan = policy.solve(utilities, {"gender": gender, "genre": genre})

    crossed = [tuple(g + one for one in many if g) for g, many in zip(gender, genre, strict=True)]
    rows, held = [], []
    for groups in [crossed] if intersect else [gender, genre]:
        vectors = oracle.rate_vectors(constraint, utilities, groups)
        rows += oracle.pair_constraints(vectors, tolerance)
        held += oracle.held_sets(groups, vectors)
    assert_optimal(plan, utilities, oracle.log_attention(n, depth), rows, held)


@settings(max_examples=40)
@given(windows(), tolerances)
def test_target_shares(window, tolerance):
    utilities, groups, depth, rng = window
    shares = {group: int(rng.integers(1, 5)) for group in groups if group is not None}
    plan = FairExposure("demographic_parity", depth=depth, tolerance=tolerance).solve(
        utilities, groups, shares
    )
    vectors = oracle.rate_vectors("demographic_parity", utilities, groups, shares)
    rows = oracle.pair_constraints(vectors, tolerance)
    held = oracle.held_sets(groups, vectors)
    assert_optimal(plan, utilities, oracle.log_attention(len(groups), depth), rows, held)


@settings(max_examples=80)
@given(windows(), tolerances, st.sampled_from([0.02, 1.0]))
def test_individual(window, tolerance, least_utility):
    utilities, _, depth, _ = window
    utilities = utilities + least_utility
    attention = oracle.log_attention(len(utilities), depth)
    plan = FairExposure("individual", depth=depth, tolerance=tolerance).solve(utilities)
    vectors = oracle.rate_vectors("individual", utilities, None)
    assert len(plan.rankings) <= len(utilities)
    if not assert_optimal(plan, utilities, attention, oracle.pair_constraints(vectors, tolerance)):
        rows = oracle.pair_constraints(vectors, tolerance + plan.shortfall - 1e-5)
        assert oracle.optimise(utilities, attention, rows) is None


@pytest.mark.parametrize(
    ("n", "count", "depth"), [(100, 2, 10), (100, 16, 10), (50, 50, 10), (60, 3, None)]
)
def test_full_size_windows(n, count, depth):
    rng = np.random.default_rng(count)
    groups = np.arange(n) % count
    utilities = rng.random(n) + groups / count
    plan = FairExposure("demographic_parity", depth=depth).solve(utilities, groups)
    rows = oracle.pair_constraints(oracle.rate_vectors("demographic_parity", utilities, groups))
    assert_optimal(plan, utilities, oracle.log_attention(n, depth), rows)
    assert len(plan.rankings) <= count


@settings(max_examples=60)
@given(windows(), tolerances, st.sampled_from([1e6, 1e12, 1.7e38, -1e38]))
def test_one_huge_score_leaves_the_others_their_best_plan(window, tolerance, huge):
    """HiGHS cannot take such a score: it settles that document's exposure first, then the rest."""
    utilities, groups, depth, _ = window
    n = len(utilities)
    utilities[0] = huge
    plan = FairExposure("demographic_parity", depth=depth, tolerance=tolerance).solve(
        utilities, groups
    )
    assert plan.optimal
    assert plan.status != "closest"

    attention = oracle.log_attention(n, depth)
    vectors = oracle.rate_vectors("demographic_parity", utilities, groups)
    rows, held = oracle.pair_constraints(vectors, tolerance), oracle.held_sets(groups, vectors)
    first, rest = np.sign(huge) * np.eye(n)[0], np.r_[0, utilities[1:]]
    most = oracle.optimise(utilities, attention, rows, held=held, cost=-first)
    bounds = np.r_[np.zeros(len(rows)), 1e-12 - most]
    best = oracle.optimise(utilities, attention, [*rows, -first], bounds, held=held, cost=-rest)
    assert first @ plan.exposure == pytest.approx(most, abs=1e-7)
    assert rest @ plan.exposure == pytest.approx(best, abs=1e-7)
