"""What a person would notice, under each policy that `init` writes or has written."""

import tomllib

import numpy as np
import pandas as pd
import pytest

from reranker import Reranker
from reranker.config import parse_settings
from reranker.engine.starter import ALL_TRAFFIC, EACH_SEARCH
from reranker.pipeline import build_policy
from tests.fairness import candidates
from tests.fairness.candidates import BIAS, THREE_ATTRIBUTES, minority, ratios, searches

FOR_PEOPLE, FOR_SELLERS = tomllib.loads(EACH_SEARCH), tomllib.loads(ALL_TRAFFIC)
WITH_A_MODEL = {"constraint": "disparate_treatment", "max_cost": 0.05, "tolerance": 0.2}
OF_0_2_0 = {"scope": "traffic", "constraint": "demographic_parity", "tolerance": 0.5}
SELLERS = {
    "for sellers": FOR_SELLERS,
    "with a model": FOR_SELLERS | WITH_A_MODEL,
    "from 0.2.0": OF_0_2_0 | {"max_cost": 0.02},
    "from 0.2.0, with a model": OF_0_2_0 | WITH_A_MODEL,
}
EVERY = SELLERS | {"for people": FOR_PEOPLE}


def reranked(table, settings=FOR_PEOPLE):
    index = parse_settings({"indices": {"any": {"group": "group", **settings}}}).index(None)
    return Reranker(policy=build_policy(index)).transform(table, 0)


@pytest.mark.parametrize(
    ("share", "bias"), [(0.04, 0), (0.1, 0), (0.1, BIAS), (0.1, -BIAS), (0.3, BIAS), (0.5, 0)]
)
def test_a_minority_is_even_at_every_depth(share, bias):
    table = searches(np.random.default_rng(0), minority(share, bias), 4000, 50)
    assert ratios(reranked(table)) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("options", "most"), [({"tolerance": 0.2}, 1.25), ({"protected": ["majority"]}, 1)]
)
def test_a_small_group_that_is_ahead_is_held_to_its_ceiling(options, most):
    table = searches(np.random.default_rng(0), minority(0.1, -BIAS), 2000)
    assert ratios(reranked(table, options)) == pytest.approx(most, rel=0.12)


def test_biases_that_run_both_ways_do_not_cancel():
    ranked = reranked(candidates.both_ways(np.random.default_rng(0), 3000, 50))
    for _, half in ranked.groupby(ranked["qid"].astype(int) < 3000):
        assert ratios(half) == pytest.approx(1, abs=0.1)


def test_with_three_attributes_no_group_loses_the_top_places():
    ranked = reranked(searches(np.random.default_rng(0), THREE_ATTRIBUTES, 4000, 50))
    for column, (largest, *others) in THREE_ATTRIBUTES.items():
        for group in others:
            found = ratios(ranked, group, largest, column)
            assert found.min() > 0.8 and found.max() < 1.25, (group, found)


@pytest.mark.parametrize(("name", "most"), [("for sellers", 1.1), ("with a model", 1.25)])
def test_unbiased_scores_leave_small_sellers_even_at_every_depth(name, most):
    """A floor lifts a seller that was only unlucky too, and the higher floor does so more."""
    large = {f"large {number}": (0.05, 0) for number in range(16)}
    small = {f"small {number}": (0.002, 0) for number in range(100)}
    table = searches(np.random.default_rng(0), {"group": large | small}, 4000, 50)
    ranked = reranked(table, SELLERS[name])
    ranked["group"] = ranked["group"].str[:5]
    found = ratios(ranked, "small", "large")
    assert found.min() > 1 / most and found.max() < most


def repeated(scores, groups, times, first=0):
    table = pd.DataFrame({"docno": range(len(scores)), "score": scores, "group": groups})
    return pd.concat([table.assign(qid=f"q{first + number:04}") for number in range(times)])


@pytest.mark.parametrize("name", EVERY)
def test_a_seller_gains_nothing_by_200_copies(name):
    """The copies are of the 15th hit, and push the last hits out of the window."""

    def window(copies):
        places = np.sort(np.r_[np.arange(100), np.full(copies - 1, 14)])[:100]
        return np.linspace(1, 0.8, 100)[places], [f"seller {place}" for place in places]

    def exposure(copies):
        table = pd.concat([repeated(*window(1), 1), repeated(*window(copies), 500, first=1)])
        ranked = reranked(table, EVERY[name])
        ranks = ranked["rank"][(ranked["group"] == "seller 14") & (ranked["rank"] < 10)]
        return (1 / np.log2(ranks + 2)).sum()

    assert 0 < exposure(200) <= 1.2 * exposure(1)


def test_the_best_candidate_of_a_rare_background_is_second_at_worst():
    table = repeated([1.4, *np.linspace(1, 0.5, 99)], ["rare", *["usual"] * 99], 300)
    groups = table.pop("group").to_numpy()
    ranked = reranked(table.assign(**{f"group.{name}": groups for name in "abc"}))
    assert ranked["rank"][ranked["group.c"] == "rare"].max() == 1


def test_ranks_alone_make_no_clear_best_match():
    table = repeated([2, 1], ["male", "female"], 400).rename(columns={"score": "rank"})
    ranked = reranked(table)
    assert (ranked["group"][ranked["rank"] == 0] == "male").mean() == pytest.approx(0.5, abs=0.1)


def test_a_large_group_that_adds_people_takes_no_more_for_each():
    for women in (25, 50, 75):
        groups = ["male"] * (100 - women) + ["female"] * women
        ranked = reranked(repeated(np.linspace(1, 0.8, 100), groups, 1500))
        assert ratios(ranked, "female", "male")[1:] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("name", "groups"), [*((name, 80) for name in EVERY), ("for people", 2), ("for sellers", 12)]
)
def test_a_clear_best_match_stays_first_though_its_group_is_far_ahead(name, groups):
    others = [f"group {number % (groups - 1)}" for number in range(99)]
    table = repeated([1.6, *np.linspace(1, 0.8, 99)], ["best", *others], 200)
    ranked = reranked(table, EVERY[name])
    assert set(ranked["group"][ranked["rank"] == 0]) == {"best"}
