"""The rules of FairExposure, one window at a time."""

import copy
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from reranker import EvenrankError, FairExposure
from reranker.core.policy import position_weights
from reranker.fairness import make_policy, tradeoff
from tests.fairness.oracle import assert_consistent, log_attention

UTILITIES = np.array([0.82, 0.81, 0.80, 0.79, 0.78, 0.77])
GROUPS = list("mmmfff")
PAPER = 1 / np.log(np.arange(2, 8))
EVERY = ["demographic_parity", "disparate_treatment", "disparate_impact", "individual"]


@pytest.mark.parametrize(
    ("constraint", "utility"),
    [("demographic_parity", 3.8031), ("disparate_treatment", 3.8044), ("disparate_impact", 3.8031)],
)
def test_the_papers_example(constraint, utility):
    plan = FairExposure(constraint, attention=PAPER).solve(UTILITIES, GROUPS)
    assert plan.status == "fair"
    assert plan.utility == pytest.approx(utility, abs=5e-5)
    assert plan.utility + plan.cost_of_fairness == pytest.approx(3.8193, abs=5e-5)


@pytest.mark.parametrize("constraint", EVERY)
@pytest.mark.parametrize("utilities", [UTILITIES, [0.9, 0.9, 0.7, 0.7, 0.7, 0.7]])
def test_samples_and_draws_converge_to_the_plan(constraint, utilities):
    plan = FairExposure(constraint, depth=4).solve(utilities, GROUPS)
    promised = dict(zip(map(tuple, plan.rankings), plan.weights, strict=True))
    rng = np.random.default_rng(0)
    for draw in (lambda _: plan.sample(rng), lambda seed: plan.draw(seed)[0]):
        rankings = np.array([draw(seed) for seed in range(8000)])
        seen = Counter(map(tuple, rankings.tolist()))
        assert set(seen) <= set(promised)
        assert_allclose([seen[r] / 8000 for r in promised], plan.weights, atol=0.02)
        assert_allclose(plan.attention[rankings.argsort()].mean(axis=0), plan.exposure, atol=0.02)


def test_a_seed_always_gives_the_same_point():
    # SplitMix64's first output from state 0 is 0xE220A8397B1DCDAF, or 0.8833 of its range.
    ranking, probability = (
        FairExposure("demographic_parity").solve(np.ones(100), ["a"] * 100).draw(0)
    )
    assert (ranking[0], probability) == (88, pytest.approx(0.01))


def test_a_window_with_no_fair_ranking_is_closest():
    plan = FairExposure("disparate_treatment", depth=None).solve([0.9, 0.9, 0.1, 0.1], list("AABB"))
    v = log_attention(4)
    assert plan.status == "closest"
    assert plan.shortfall == pytest.approx(1 - (v[:2].sum() / 1.8) / (v[2:].sum() / 0.2))
    assert set(plan.rankings[:, :2].ravel()) == {0, 1}


@pytest.mark.parametrize("constraint", ["disparate_treatment", "disparate_impact"])
def test_a_group_without_utility_is_not_constrained(constraint):
    policy, utilities = FairExposure(constraint), [0.9, 0.8, 0.7, 0.6, 0, 0]
    plan = policy.solve(utilities, list("aabbcc"))
    assert plan.status == "fair"
    assert_allclose(plan.exposure, policy.solve(utilities, [*"aabb", None, None]).exposure)
    assert policy.solve([0.9, 0.8, 0, 0], list("aabb")).status == "single_group"


def test_a_draw_under_individual_fairness_does_not_write_out_the_other_rankings():
    plan = FairExposure("individual", depth=None).solve(np.linspace(1, 0.5, 40))
    order, probability = plan.draw(7)
    assert "_table" not in vars(plan)
    assert probability == pytest.approx(plan.weights[(plan.rankings == order).all(axis=1)].sum())


def test_documents_without_utility_come_last_under_individual_fairness():
    plan = FairExposure("individual").solve([0, 0.5, 0.6, 0])
    assert set(plan.rankings[:, :2].ravel()) == {1, 2}
    assert plan.exposure[1] / 0.5 == pytest.approx(plan.exposure[2] / 0.6)
    assert plan.exposure[0] == pytest.approx(plan.exposure[3])


@pytest.mark.parametrize("constraint", [*EVERY, "fa_ir"])
@pytest.mark.parametrize("utilities", [[], [0.5], [0.5, 0.6], [0, 0, 0]])
def test_short_windows_have_valid_plans(constraint, utilities):
    policy = make_policy(constraint, depth=50, protected=["a"] if constraint == "fa_ir" else None)
    plan = policy.solve(utilities, list("abc")[: len(utilities)])
    assert_consistent(plan, log_attention(len(utilities)))
    assert plan.status != "closest"


def test_negative_scores_are_fine_and_a_constant_changes_nothing():
    scores, groups = np.array([-3.0, -1.0, 0.0, -2.5, -7.0]), list("abbab")
    plan, shifted = (
        FairExposure("demographic_parity").solve(scores + shift, groups) for shift in (0, 1000)
    )
    assert plan.status == "fair"
    assert_allclose(plan.exposure, shifted.exposure)
    assert all((plan.draw(seed)[0] == shifted.draw(seed)[0]).all() for seed in range(100))


@pytest.mark.parametrize("groups", [list("aaabbb"), list("aaaaaa"), [*"aabb", None, None]])
def test_equal_scores_rotate_across_draws(groups):
    plan = FairExposure("demographic_parity").solve(np.ones(6), groups)
    assert_allclose(plan.matrix(), 1 / 6)
    assert {plan.draw(seed)[0][0] for seed in range(100)} == set(range(6))


def test_a_list_within_tolerance_keeps_its_order():
    plan = FairExposure("demographic_parity", tolerance=0.2).solve(UTILITIES, list("abbaba"))
    assert (plan.status, plan.cost_of_fairness) == ("already_fair", 0)
    assert plan.rankings.tolist() == [[0, 1, 2, 3, 4, 5]]


@pytest.mark.parametrize(
    ("groups", "protected"),
    [("aaaa", None), (["a", None, "a", None], None), ([None] * 4, None), ("aabb", ["c"])],
)
def test_nothing_to_compare_is_never_called_fair(groups, protected):
    plan = FairExposure("demographic_parity", protected=protected).solve([1, 4, 3, 2], list(groups))
    assert plan.status == "single_group"
    assert plan.rankings.tolist() == [[1, 2, 3, 0]]


def test_an_unknown_group_is_ranked_but_not_constrained():
    plan = FairExposure("demographic_parity").solve([9, 3, 2, 1], [None, "M", "M", "F"])
    assert plan.exposure[0] == pytest.approx(1)
    assert plan.exposure[3] == pytest.approx(plan.exposure[1:3].mean())


def test_a_floor_never_caps():
    assert (
        FairExposure("demographic_parity", protected=["M"]).solve(UTILITIES, GROUPS).status
        == "already_fair"
    )
    assert (
        FairExposure("demographic_parity", protected="f").solve(UTILITIES, GROUPS).status == "fair"
    )


@pytest.mark.parametrize("constraint", EVERY)
def test_ranks_past_the_depth_go_by_utility(constraint):
    utilities = np.random.default_rng(0).random(30)
    plan = FairExposure(constraint, depth=4).solve(utilities, utilities > 0.3)
    assert (np.diff(utilities[plan.rankings[:, 4:]]) < 0).all()


@pytest.mark.parametrize(
    "groups",
    [
        ("m", " M", "m", "f", "F ", ""),
        np.array(["m", "m", "m", "f", "f", ""]),
        np.array(["m", "m", "m", "f", "f", None], dtype=object),
        np.array([1, 1, 1, 0, 0, np.nan]),
        [True, True, True, False, False, float("nan")],
        [["m"], ("m",), {"m"}, ["f", "F"], "f|f", []],
        pd.Series(["m", "m", "m", "f", "f", None], dtype="string", index=list("uvwxyz")),
        pd.Categorical(["m", "m", "m", "f", "f", None]),
        pd.DataFrame({"gender": ["m", "m", "m", "f", "f", None]}),
        ["m", "m", "m", "f", "f", pd.NA],
    ],
)
def test_groups_come_in_any_form(groups):
    policy = FairExposure("demographic_parity")
    expected = policy.solve(UTILITIES, [*"mmmff", None]).exposure
    for _ in range(2):  # the second time, values are remembered
        assert_allclose(policy.solve(UTILITIES.tolist(), groups).exposure, expected)


@pytest.mark.parametrize("dtype", ["U2", "U9", "int64", "int32", "int8"])
def test_a_plan_owes_nothing_to_earlier_windows(dtype):
    rng, used = np.random.default_rng(0), FairExposure("demographic_parity", protected=[1])
    for count in [2, 2, 3, 3, 30, 30, 2]:
        utilities, groups = rng.random(80), rng.integers(count, size=80).astype(dtype)[::2]
        fresh = FairExposure("demographic_parity", protected=[1]).solve(
            utilities[::2], groups.tolist()
        )
        assert_array_equal(used.solve(utilities[::2], groups).rankings, fresh.rankings)
        used = copy.deepcopy(used) if count == 30 else used


def test_omitted_groups_divide_what_the_shares_leave():
    plan = FairExposure("demographic_parity", depth=2, shares={"F": 0.4}).solve(
        UTILITIES, list("aabfff")
    )
    totals = np.add.reduceat(plan.exposure, [0, 2, 3])
    assert_allclose(totals / totals.sum(), [0.4, 0.2, 0.4])


def test_shares_by_attribute():
    groups = {"gender": GROUPS, "age": list("oyoyoy")}
    exposure = (
        FairExposure("demographic_parity", depth=2)
        .solve(UTILITIES, groups, {"age": {"y": 3, "o": 1}})
        .exposure
    )
    assert exposure[1::2].sum() == pytest.approx(3 * exposure[::2].sum())
    assert exposure[:3].sum() == pytest.approx(exposure[3:].sum())


def test_a_group_that_misses_the_window_is_reported():
    shares = {"gender": {"m": 50, "f": 30, "X": 20}}
    plan = FairExposure("demographic_parity", depth=2).solve(UTILITIES, GROUPS, shares)
    assert (plan.status, plan.missing_groups, plan.shortfall) == ("closest", ("X",), 0.2)
    assert plan.exposure[:3].sum() / plan.exposure[3:].sum() == pytest.approx(5 / 3)
    alone = FairExposure("demographic_parity").solve(UTILITIES, ["m"] * 6, shares)
    assert (alone.status, alone.missing_groups) == ("closest", ("f", "X"))


def test_attention_and_depth():
    listed = np.linspace(1, 0.1, 15)
    assert_allclose(position_weights(None, 12), log_attention(12, 10))
    assert_allclose(position_weights("geometric", 4, 3), [1, 0.5, 0.25, 0])
    assert_allclose(position_weights(listed, 16), [*listed, 0])
    assert_allclose(position_weights({"attention": listed}, 3, 2), [*listed[:2], 0])
    plan = FairExposure("demographic_parity", attention=listed).solve(np.arange(20), [0, 1] * 10)
    assert np.count_nonzero(plan.attention) == 15


@pytest.mark.parametrize("n", [127, 129, 700])
def test_long_windows(n):
    utilities = np.random.default_rng(n).random(n)
    alone = FairExposure("demographic_parity").solve(utilities, ["a"] * n)
    assert_array_equal(alone.rankings, [np.argsort(-utilities)])
    low = utilities < 0.3
    exposure = FairExposure("demographic_parity", depth=None).solve(utilities, low).exposure
    assert exposure[low].mean() == pytest.approx(exposure[~low].mean())


def test_a_hundred_groups_in_a_hundred_documents():
    plan = FairExposure("demographic_parity").solve(
        np.random.default_rng(0).random(100).round(1), range(100)
    )
    assert plan.optimal
    assert_allclose(plan.exposure, log_attention(100, 10).mean(), atol=1e-10)


def test_utility_rises_with_tolerance():
    points = tradeoff(UTILITIES, GROUPS, "demographic_parity", attention=PAPER)
    assert [round(point.utility, 4) for point in (points[0], points[-1])] == [3.8031, 3.8193]
    assert (np.diff([point.cost_of_fairness for point in points]) <= 0).all()
    assert points[-1].statuses == {"already_fair": 1}


@pytest.mark.parametrize(
    ("options", "utilities", "groups", "message"),
    [
        ({}, [1, np.nan], "ab", r"utilities\[1\] is nan"),
        ({"constraint": "individual"}, [np.inf, 1], "ab", r"utilities\[0\] is inf"),
        ({"constraint": "disparate_impact"}, [1, -1], "ab", "cannot be negative"),
        ({}, ["x", 1], "ab", "utilities must be numbers"),
        ({}, [[1, 2]], "ab", "utilities must be one number"),
        ({}, [1, 2, 3], "ab", "3 utilities but 2 groups"),
        ({}, [1, 2], None, "groups must hold"),
        ({}, range(300), range(300), "more than 256 groups"),
        ({"attention": [1, 0.5, 0.6]}, [1], "a", "attention rises from 0.5 at rank 2"),
        ({"attention": [0, 0]}, [1], "a", "attention must be"),
        ({"attention": "geometrc"}, [1], "a", "Did you mean 'geometric'"),
        ({"depth": 0}, [1], "a", "depth must be"),
        ({"tolerance": 20}, [1], "a", "tolerance must be"),
        ({"constraint": "demographic-parity"}, [1], "a", "Did you mean 'demographic_parity'"),
        ({"shares": {"a": -1}}, [1], "a", "shares must map"),
        ({"shares": {"a": 0}, "constraint": "disparate_impact"}, [1], "a", "Leave out shares"),
        ({"shares": {"a": 50}}, [1], "a", "shares must be fractions"),
        ({"shares": {"a": 0.5}}, [1], {"x": ["a"], "y": ["b"]}, "must name their attribute"),
        ({"constraint": "fa_ir"}, [1], "a", "needs a protected group"),
    ],
)
def test_mistakes_name_the_argument(options, utilities, groups, message):
    groups = list(groups) if isinstance(groups, str) else groups
    with pytest.raises(EvenrankError, match=message):
        make_policy(**{"constraint": "demographic_parity", **options}).solve(utilities, groups)


@pytest.mark.parametrize("utilities", [[1] * 60, [2] * 30 + [1] * 30])
def test_ties_give_mixed_pages_and_not_one_group_at_a_time(utilities):
    groups = np.array(["m"] * 30 + ["f"] * 30)
    plan = FairExposure("demographic_parity").solve(utilities, groups)
    women_on_page = (groups[plan.rankings[:, :10]] == "f").sum(axis=1)
    assert set(women_on_page) <= {4, 5, 6}


def test_documents_of_unknown_group_get_what_sorting_gives_them():
    plan = FairExposure("demographic_parity", depth=2).solve(
        [9, 8, 7, 6, 1, 1], ["a", "b", None, None, "c", "d"]
    )
    assert plan.status == "fair"
    assert_allclose(plan.exposure, np.array([1, 1, 0, 0, 1, 1]) * plan.attention.sum() / 4)


@pytest.mark.parametrize("raised", [[1.7e38], [1.7e38, 1.7e38 - 2e31], [1e38, 1e25, 1e12]])
@pytest.mark.parametrize("groups", [[0] * 30 + [1] * 30, [0, 0, 1] * 5 + [0, 1, 2] * 15])
def test_huge_scores_give_the_plan_of_large_ones(raised, groups):
    scores = np.arange(60.0, 0, -1) ** 1.01
    large, huge = (
        FairExposure("demographic_parity").solve(np.r_[top, scores[len(top) :]], groups)
        for top in ([1e6, 1e5, 1e4][: len(raised)], raised)
    )
    assert huge.optimal
    assert_allclose(huge.exposure, large.exposure, atol=1e-9)
    assert huge.cost_of_fairness == pytest.approx(large.cost_of_fairness)


@pytest.mark.parametrize("constraint", EVERY[:3])
def test_a_huge_score_of_unknown_group_releases_nobody(constraint):
    policy, groups = FairExposure(constraint), [None, *GROUPS]
    modest, huge = (policy.solve([top, *UTILITIES], groups) for top in (1, 1.7e38))
    assert huge.status == "fair"
    assert huge.cost_of_fairness == pytest.approx(modest.cost_of_fairness)


def test_a_share_for_a_group_that_is_absent_is_never_single_group():
    plan = FairExposure("demographic_parity", shares={"new": 0.1}).solve([3, 2, 1], ["old"] * 3)
    assert (plan.status, plan.missing_groups, plan.shortfall) == ("closest", ("new",), 0.1)


def test_a_group_that_the_shares_leave_out_is_not_the_solvers_slack():
    groups = ["a", ("x", "y"), "b", None, "y", ("b", "x")]
    plan = FairExposure("demographic_parity", depth=3, shares={"a": 1, "b": 9}).solve(
        UTILITIES, groups
    )
    assert plan.exposure[[1, 4]].sum() == pytest.approx(plan.attention[1])
    assert plan.exposure[[2, 5]].sum() == pytest.approx(9 * plan.exposure[0])
