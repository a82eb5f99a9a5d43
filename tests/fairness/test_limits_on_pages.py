"""Pins, tiers and `max_cost`: rules that every drawn page must keep."""

from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from reranker import Candidates, EvenrankError, FairExposure, FairStar, Reranker
from reranker.fairness import make_policy, minimum_counts, tradeoff
from tests.fairness import oracle
from tests.fairness.test_against_highs import CONSTRAINTS, tolerances, windows

EVERY = [*CONSTRAINTS, "individual"]


def assert_keeps_pins_and_tiers(plan, pinned, tiers):
    free = np.setdiff1d(np.arange(len(tiers)), pinned)
    assert (plan.rankings[:, pinned] == pinned).all()
    assert (np.diff(tiers[plan.rankings[:, free]]) >= 0).all()


@settings(max_examples=150)
@given(windows(), st.sampled_from(EVERY), st.sampled_from([0, 0.2, 0.5, 0.8]), st.integers(0, 3))
def test_pins_and_tiers_agree_with_highs(window, constraint, tolerance, pins):
    utilities, groups, depth, rng = window
    n = len(utilities)
    groups = [None if group is None else group % 3 for group in groups]
    tiers = rng.choice([7, -2, 2**60][: rng.integers(1, 4)], n)
    pinned = rng.permutation(n)[: min(pins, n - 1)]
    free = np.setdiff1d(np.arange(n), pinned)
    utilities = utilities + (constraint == "individual")
    utilities[pinned] = 1.7e38
    attention = oracle.log_attention(n, depth)
    policy = FairExposure(constraint, depth=depth, tolerance=tolerance)
    plan = policy.solve(utilities, groups, pinned=pinned, tiers=tiers)
    oracle.assert_consistent(plan, attention)
    assert_keeps_pins_and_tiers(plan, pinned, tiers)

    others = [groups[at] for at in free]
    utilities, attention, exposure = utilities[free], attention[free], plan.exposure[free]
    vectors = oracle.rate_vectors(constraint, utilities, others)
    rows = oracle.pair_constraints(vectors, tolerance)
    held = [] if constraint == "individual" else oracle.held_sets(others, vectors)
    fixed = {"held": held, "tiers": tiers[free]}
    best = oracle.optimise(utilities, attention, rows, **fixed)
    as_sorted = oracle.sorted_exposure(utilities, attention, tiers[free])
    assert (plan.status == "closest") == (best is None)
    assert plan.cost_of_fairness == pytest.approx(utilities @ (as_sorted - exposure), abs=1e-9)
    if best is not None:
        assert all(row @ exposure <= 1e-9 for row in rows)
    elif constraint == "individual":
        rows = oracle.pair_constraints(vectors, tolerance + plan.shortfall - 1e-5)
        assert oracle.optimise(utilities, attention, rows, **fixed) is None
        return
    else:
        _, best = oracle.closest(utilities, attention, vectors, tolerance, **fixed)
    assert utilities @ exposure == pytest.approx(best, abs=1e-7)


@settings(max_examples=30)
@given(st.integers(0, 2**32))
def test_fair_star_in_tiers_is_the_best_ranking_that_passes(seed):
    rng = np.random.default_rng(seed)
    utilities, protected, tiers = rng.random(7), rng.random(7) < 0.5, rng.integers(2, size=7)
    plan = FairStar([True], 0.7, adjust=False).solve(utilities, protected, pinned=[2], tiers=tiers)
    assert_keeps_pins_and_tiers(plan, [2], tiers)
    every = np.array(list(permutations([0, 1, 3, 4, 5, 6])))
    every = every[(np.diff(tiers[every]) >= 0).all(axis=1)]
    passes = (protected[every].cumsum(axis=1) >= minimum_counts(6, 0.7, 0.1, False)).all(axis=1)
    assert (plan.status == "closest") == (not passes.any())
    if passes.any():
        worth = utilities[every[passes]] @ np.delete(oracle.log_attention(7), 2)
        assert_array_equal(np.delete(plan.rankings[0], 2), every[passes][worth.argmax()])


@pytest.mark.parametrize("constraint", [*EVERY, "fa_ir", "none"])
@pytest.mark.parametrize("pinned", [[], [0, 1], [0, 1, 2, 3, 4]])
def test_a_reranker_keeps_the_pins_and_tiers_of_its_candidates(constraint, pinned):
    policy = make_policy(constraint, depth=2, protected=["b"] if constraint == "fa_ir" else None)
    scores, tiers = np.array([1.0, 2, 5, 3, 4]), np.array([0, 0, 1, 0, 0])
    candidates = Candidates(scores, {"group": list("bbbba")}, pinned=pinned, tiers=tiers)
    plan = Reranker(policy=policy).plan(candidates)
    assert_keeps_pins_and_tiers(plan, np.array(pinned, int), tiers)
    if pinned == [0, 1]:  # no attention is left to share
        assert plan.rankings.tolist() == [[0, 1, 4, 3, 2]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pinned": [3]}, "from 0 to 2; got 3"),
        ({"pinned": [-1]}, "got -1"),
        ({"pinned": [True, False, False]}, "document indices"),
        ({"tiers": [0, 1]}, "3 whole numbers"),
        ({"tiers": [0.5, 1, 2]}, "3 whole numbers"),
        ({"pinned": [0]}, r"utilities\[2\] is nan"),
    ],
)
def test_bad_pins_and_tiers_are_named(arguments, message):
    with pytest.raises(EvenrankError, match=message):
        FairExposure("demographic_parity").solve([3, 2, np.nan], list("abb"), **arguments)


@settings(max_examples=150)
@given(windows(), st.sampled_from(EVERY), tolerances, st.sampled_from([0, 0.01, 0.05, 0.3]))
def test_no_page_costs_more_than_max_cost(window, constraint, tolerance, max_cost):
    utilities, groups, depth, rng = window
    n = len(utilities)
    tiers = rng.integers(rng.integers(1, 3), size=n)
    attention = oracle.log_attention(n, depth)
    as_sorted = oracle.sorted_exposure(utilities, attention, tiers)
    least = (1 - max_cost) * utilities @ as_sorted
    free, plan = (
        FairExposure(constraint, depth=depth, tolerance=tolerance, max_cost=limit).solve(
            utilities, groups, tiers=tiers
        )
        for limit in (None, max_cost)
    )
    oracle.assert_consistent(plan, attention)
    assert_keeps_pins_and_tiers(plan, np.zeros(0, int), tiers)
    assert (utilities[plan.rankings] @ attention).min() >= least - 1e-12

    vectors = oracle.rate_vectors(constraint, utilities, groups)
    rows = oracle.pair_constraints(vectors, tolerance)
    assert (plan.status == "closest") == any(row @ plan.exposure > 1e-9 for row in rows)
    for members in [] if constraint == "individual" else oracle.held_sets(groups, vectors):
        assert members @ plan.exposure == pytest.approx(members @ as_sorted, abs=1e-9)
    margin = (utilities[free.rankings] @ attention).min() - least
    if margin > 1e-12:
        assert (plan.reason, plan.optimal) == (None, True)
        assert_array_equal(plan.rankings, free.rankings)
    elif margin < -1e-12:
        assert plan.reason == ("max_cost" if plan.status == "closest" else None)


def test_max_cost_buys_nearly_all_the_fairness_that_it_can():
    """Against every page that is cheap enough. With two groups, the best is a single page."""
    rng, attention = np.random.default_rng(0), oracle.log_attention(9, 4)
    pages, low = np.array(list(permutations(range(9), 4))), np.arange(9) >= 4
    gained = possible = 0
    for _ in range(50):
        utilities = np.sort(rng.random(9))[::-1]
        plan = FairExposure("demographic_parity", depth=4, max_cost=0.08).solve(utilities, low)
        cheap = pages[utilities[pages] @ attention[:4] >= 0.92 * utilities @ attention]
        gained += plan.exposure[low].sum()
        possible += min((low[cheap] @ attention[:4]).max(), attention.sum() * low.mean())
    assert 0.95 * possible <= gained <= possible + 1e-9


@pytest.mark.parametrize("constraint", ["demographic_parity", "individual"])
def test_a_dominant_match_stays_on_top_while_the_rest_take_turns(constraint):
    utilities = np.r_[10, np.linspace(2, 1.8, 29)]
    plan = FairExposure(constraint, max_cost=0.05).solve(utilities, range(30))
    assert (plan.status, plan.reason) == ("closest", "max_cost")
    assert (plan.rankings[:, 0] == 0).all()
    assert plan.exposure[1:].min() > 0.7 * plan.exposure[1:].max()


def test_negative_utilities_count_from_the_lowest():
    utilities, groups = np.linspace(1, 0, 20), [0] * 10 + [1] * 10
    plan, shifted = (
        FairExposure("demographic_parity", max_cost=0.05).solve(utilities - by, groups)
        for by in (0, 8)
    )
    assert plan.reason == "max_cost"
    assert_allclose(plan.exposure, shifted.exposure)


def test_a_tradeoff_stays_within_max_cost():
    points = tradeoff(
        np.linspace(1, 0, 20), [0] * 10 + [1] * 10, "demographic_parity", max_cost=0.02
    )
    assert 0.015 < points[0].cost_of_fairness / points[-1].utility <= 0.02
