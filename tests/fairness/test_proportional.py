"""`proportional` in one search: its rankings against HiGHS, and the rules that every one keeps."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.optimize import linprog

from reranker import FairExposure
from reranker.fairness import make_policy
from tests.fairness.oracle import assert_consistent, log_attention


def window(sizes, seed=0):
    """Generated: later groups score lower, and no match is clearly the best."""
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.array([*sizes], object), [*sizes.values()]))
    lower = np.array([[*sizes].index(group) for group in groups])
    return 10 + rng.normal(size=len(groups)) - 0.6 * lower, groups


def best_by_highs(utilities, groups, shares, depth):
    """Each group holds each rank that is not held still with a chance equal to its share."""
    n = len(utilities)
    ranks = np.argsort(np.argsort(-utilities))
    held = [at for at in range(n) if groups[at] not in shares]
    free_ranks = np.delete(np.eye(n), ranks[held], axis=0)
    rows = [sparse.kron(sparse.eye(n), np.ones(n)), sparse.kron(np.ones(n), sparse.eye(n))]
    rows += [sparse.kron((groups == group).astype(float), free_ranks) for group in shares]
    chances = [share for share in shares.values() for _ in free_ranks]
    lowest = np.zeros((n, n))
    lowest[held, ranks[held]] = 1
    result = linprog(
        -np.outer(utilities, log_attention(n, depth)).ravel(),
        A_eq=sparse.vstack(rows),
        b_eq=[*np.ones(2 * n), *chances],
        bounds=np.c_[lowest.ravel(), np.ones(n * n)],
    )
    assert result.status == 0
    return -result.fun


@pytest.mark.parametrize("depth", [10, None])
@pytest.mark.parametrize(
    "sizes",
    [
        {"a": 70, "b": 30},
        {"a": 13, "b": 11, "c": 7},
        {"a": 9, "b": 11, "c": 10, "d": 13},
        dict.fromkeys("abcde", 6),
        {"a": 20, "b": 17, "small": 3, None: 4},
        {"a": 14, "b": 12, "c": 13, "small": 2},
    ],
)
def test_the_plan_is_optimal_and_every_page_is_within_a_place(sizes, depth):
    utilities, groups = window(sizes)
    plan = FairExposure(depth=depth).solve(utilities, groups)
    large = {group: size for group, size in sizes.items() if group not in ("small", None)}
    shares = {group: size / sum(large.values()) for group, size in large.items()}

    assert_consistent(plan, log_attention(len(groups), depth))
    assert plan.utility == pytest.approx(best_by_highs(utilities, groups, shares, depth), abs=1e-7)
    assert (plan.status, plan.left_to_traffic) == ("fair", ("small",) * ("small" in sizes))
    shown = groups[plan.rankings]
    is_large = np.vectorize(shares.__contains__)(shown)
    for group, share in shares.items():
        assert np.abs((shown == group).cumsum(1) - share * is_large.cumsum(1)).max() < 1
        assert_allclose(plan.weights @ (shown == group), share * is_large[0], atol=1e-9)


@pytest.mark.parametrize("sizes", [{"a": 700, "b": 300}, {"a": 310, "b": 297, "c": 193}])
def test_long_lists_stay_within_a_place_to_their_end(sizes):
    utilities, groups = window(sizes)
    plan = FairExposure(depth=None).solve(utilities, groups)
    for seed in range(20):
        shown = groups[plan.draw(seed)[0]]
        for group, size in sizes.items():
            lead = (shown == group).cumsum() - size / len(groups) * np.arange(1, len(groups) + 1)
            assert np.abs(lead).max() <= 1


@pytest.mark.parametrize("pinned", [(), (0, 3)])
def test_few_rankings_give_the_chances_of_the_first_ranks(pinned):
    plan = FairExposure().solve(*window({"a": 61, "b": 32, "small": 3, None: 4}), pinned=pinned)
    rankings, weights, _ = plan.without_turns(20)
    chances = np.zeros((100, 20))
    np.add.at(chances, (rankings[:, :20], np.arange(20)), weights[:, None])
    assert_allclose(chances, plan.matrix()[:, :20], atol=1e-12)
    assert len(weights) <= 21 < len(plan.weights)


def test_a_lone_best_candidate_is_first_for_everyone():
    for lead in (2.0, 1.01):
        plan = FairExposure().solve([lead, *np.linspace(1, 0.5, 99)], ["x", *["m", "f"] * 49, "m"])
        assert set(plan.rankings[:, 0]) == {0}
        assert plan.left_to_traffic == ("x",)


def test_a_clear_best_match_stays_first_and_the_others_catch_up():
    groups = np.array([*"m" * 10, *"f" * 10])
    plan = FairExposure().solve([3, *np.linspace(2, 1, 19)], groups)
    assert set(plan.rankings[:, 0]) == {0}
    assert_allclose(plan.matrix()[groups == "f"].sum(axis=0).cumsum()[1:], np.arange(2, 21) / 2)
    assert set(FairExposure().solve([2.9, *np.linspace(2, 1, 19)], groups).rankings[:, 0]) == {
        0,
        10,
    }


@pytest.mark.parametrize(
    ("sizes", "shares", "expected"),
    [
        ({"m": 80, "f": 20}, {"f": 0.45}, 0.45),
        ({"m": 85, "f": 15}, {"f": 1, "m": 2}, 1 / 3),
        ({**dict.fromkeys("abcdeg", 14), "f": 16}, {"f": 0.4}, 0.4),
    ],
)
def test_a_stated_share_holds_on_every_rank(sizes, shares, expected):
    utilities, groups = window(sizes)
    plan = FairExposure(shares=shares).solve(utilities, groups)
    assert_allclose(plan.matrix()[groups == "f"].sum(axis=0)[:20], expected)


def test_counts_of_matches_are_the_pool_and_make_no_group_large():
    utilities, groups = window({"m": 70, "f": 25, "x": 5})
    policy = make_policy(shares={"m": 550, "f": 400, "x": 40, "y": 10}, shares_are_counts=True)
    plan = policy.solve(utilities, groups)
    chances = {group: plan.matrix()[groups == group].sum(axis=0)[:10] for group in "mf"}
    assert_allclose(chances["f"] * 550, chances["m"] * 400)
    assert (plan.status, plan.left_to_traffic, plan.missing_groups) == ("fair", ("x",), ())


def test_a_group_that_runs_out_is_not_called_fair():
    plan = FairExposure(shares={"f": 0.5}).solve(*window({"m": 28, "f": 2}))
    assert (plan.status, plan.shortfall) == ("closest", pytest.approx(0.4))  # it lacks 3 of 5
    assert FairExposure(shares={"f": 0.5}).solve(*window({"m": 9})).missing_groups == ("f",)


@pytest.mark.parametrize("sizes", [{"a": 70, "b": 30}, {"a": 40, "b": 35, "c": 25}])
def test_a_tolerance_bounds_every_ratio_at_every_depth_and_costs_less(sizes):
    utilities, groups = window(sizes)
    plans = [FairExposure(tolerance=t).solve(utilities, groups) for t in (0, 0.2, 1)]
    within = plans[1].matrix().cumsum(axis=1)
    rates = np.array([within[groups == group].mean(axis=0) for group in sizes])
    assert (rates.min(axis=0) / rates.max(axis=0)).min() >= 0.8 - 1e-6
    assert plans[0].cost_of_fairness > plans[1].cost_of_fairness > plans[2].cost_of_fairness == 0


def test_a_protected_group_is_raised_and_never_held_down():
    utilities, groups = window({"m": 20, "f": 20})
    raised = FairExposure(protected=["f"]).solve(utilities, groups)
    assert raised.matrix()[groups == "f"].sum(axis=0).cumsum()[9] >= 5
    ahead = FairExposure(protected=["m"]).solve(
        np.where(groups == "m", 1.1, 1) * 100 + utilities, groups
    )
    assert (ahead.status, ahead.cost_of_fairness) == ("already_fair", 0)


def test_two_attributes_each_share_each_rank():
    utilities, gender = window({"m": 60, "f": 40})
    age = np.random.default_rng(5).permutation(["young"] * 50 + ["old"] * 50)
    plan = FairExposure().solve(utilities - (age == "old"), {"gender": gender, "age": age})
    assert_allclose(plan.matrix()[gender == "f"].sum(axis=0)[:20], 0.4, atol=0.03)
    assert_allclose(plan.matrix()[age == "old"].sum(axis=0)[:20], 0.5, atol=0.03)


def test_a_draw_falls_short_only_by_what_it_lacks_beyond_the_place_allowed():
    utilities, groups = np.linspace(2, 1.5, 40), ["m"] * 20 + ["f"] * 20
    shut_out = FairExposure().solve(utilities, groups, tiers=[0] * 20 + [1] * 20)
    assert (shut_out.status, shut_out.shortfall) == ("closest", pytest.approx(4 / 5))
    # Near misses are common with three attributes, and must not set off EvenrankGroupBehind.
    sizes = [
        {"m": 50, "f": 43, None: 7},
        {"y": 60, "o": 30, None: 10},
        {"a": 45, "b": 35, None: 20},
    ]
    shortfalls = []
    for seed in range(100):
        scores, columns = zip(
            *(window(one, [seed, at]) for at, one in enumerate(sizes)), strict=True
        )
        plan = FairExposure().solve(sum(scores), dict(zip("ABC", columns, strict=True)))
        shortfalls.append(plan.at(seed / 100).shortfall)
    assert 0 < np.mean(shortfalls) < 0.1


@pytest.mark.parametrize("sizes", [{"m": 14, "f": 6}, {"m": 10, "f": 7, "x": 2, None: 1}])
def test_equal_documents_get_equal_exposure(sizes):
    groups = np.repeat(np.array([*sizes], object), [*sizes.values()])
    exposure = FairExposure().solve(np.ones(20), groups).exposure
    assert_allclose(exposure, exposure.mean(), rtol=0.03)


documents = st.tuples(
    st.sampled_from([-1, 0, 0.5, 0.51, 0.52, 0.6, 1, 1e38]),
    st.sampled_from(["a", "a", "b", "b", "c", None, ("a", "c")]),
    st.sampled_from(["x", "y", None]),
    st.sampled_from([False] * 5 + [True]),
    st.integers(0, 1),
)


@settings(max_examples=150)
@given(
    st.lists(documents, max_size=14),
    st.sampled_from([None, 0, 0.05]),
    st.sampled_from([{}, {"tolerance": 0.3}, {"protected": ["b"]}, {"intersect": True}]),
    st.booleans(),
    st.booleans(),
)
def test_every_ranking_keeps_pins_tiers_and_max_cost(rows, max_cost, options, has_two, is_priced):
    utilities, first, second, pins, tiers = ([row[at] for row in rows] for at in range(5))
    groups = {"one": first, "two": second} if has_two else {"one": first}
    pinned = np.flatnonzero(pins).tolist()
    prices = {"one": {"c": [3, 2, 1, -1]}} if is_priced else None
    policy = make_policy(depth=4, max_cost=max_cost, prices=prices, **options)
    plan = policy.solve(utilities, groups, pinned=pinned, tiers=tiers)

    free = [at for at in range(len(rows)) if at not in pinned]
    by_utility = sorted(free, key=lambda at: (tiers[at], -utilities[at]))
    worth = np.array(utilities, float) - min([0, *(utilities[at] for at in free)])
    attention = log_attention(len(rows), 4)
    assert plan.weights.sum() == pytest.approx(1)
    assert_allclose(plan.matrix() @ attention, plan.exposure, atol=1e-12)
    assert plan.draw(7)[0].tolist() in plan.rankings.tolist()
    for order in plan.rankings:
        assert sorted(order) == list(range(len(rows)))
        assert order[pinned].tolist() == pinned
        assert [tiers[at] for at in order[free]] == [tiers[at] for at in by_utility]
        if max_cost is not None:
            best = worth[by_utility] @ attention[free]
            assert worth[order[free]] @ attention[free] >= (1 - max_cost - 1e-12) * best
