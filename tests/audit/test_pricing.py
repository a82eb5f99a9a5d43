"""What closing a gap would cost, where no constraint was asked for."""

import pickle

import numpy as np
import pandas as pd
import pytest

from reranker import FairExposure, Reranker, write_table
from reranker.audit import audit_log, compare
from tests.audit.data import biased, impressions, write_log

TABLE = biased(queries=40, size=30)
RANKS = TABLE.groupby("qid")["score"].rank(ascending=False)
FAIR = {"fair": Reranker(policy=FairExposure())}


def test_a_gap_is_priced_in_places_as_the_named_option_would_price_it(audit, tmp_path):
    write_table(TABLE, tmp_path / "table.csv")
    done = audit("table.csv", "--fail-under", 0.8)
    estimate, sentence = done.figures["cost_estimate"], done.figures["finding"]["details"][-1]
    assert (done.code, list(done.figures["stages"])) == (3, ["ranking"])
    assert f"{estimate['places_changed']:.1f} of the results in the top 10 would be new" in sentence
    assert sentence in done.page

    full = audit("table.csv", *estimate["options"].split()).figures
    assert (estimate["options"], full["cost_estimate"]) == ("--constraint proportional", None)
    for key in ("relative_cost", "places_changed"):
        assert estimate[key] == pytest.approx(full["overall"][key], rel=0.1)
    ndcgs = [stage["overall"]["ndcg"] for stage in full["stages"].values()]
    assert estimate["relative_ndcg_change"] == pytest.approx(ndcgs[1] / ndcgs[0] - 1, abs=0.02)


def test_a_sample_is_bounded_and_close_to_the_whole_in_any_row_order():
    table = biased(queries=600, size=20)
    estimate = pickle.loads(pickle.dumps(compare(table))).cost_estimate  # as between processes
    whole = compare(table, None, FAIR).overall.loc["fair", "relative_cost"]
    assert (estimate.searches, estimate.relative_cost) == (100, pytest.approx(whole, rel=0.2))
    assert compare(table[::-1]).cost_estimate.relative_cost == pytest.approx(whole, rel=0.2)


def test_places_changed_are_those_of_real_draws_whatever_the_scale_of_the_scores():
    drawn = pd.concat(FAIR["fair"].transform(TABLE, seed) for seed in range(10))
    new = RANKS[drawn.query("rank < 10")["docno"].astype(int)] > 10
    for scores in (TABLE["score"], TABLE["score"] + 100, -TABLE["score"]):
        estimate = compare(TABLE.assign(rank=RANKS, score=scores)).cost_estimate
        assert estimate.places_changed == pytest.approx(10 * new.mean(), abs=0.15)
    assert np.isnan(estimate.relative_cost)  # those last scores are distances


def test_sellers_get_no_price_from_a_sample_but_the_options_that_measure_it(audit, tmp_path):
    table = biased(queries=300, size=30, groups=[f"s{n}" for n in range(60)])
    table["score"] -= 2 * (table["group"] == "s59")
    write_table(table, tmp_path / "table.csv")
    done = audit("table.csv")
    estimate = done.figures["cost_estimate"]
    assert estimate["relative_cost"] is None and estimate["options"] in done.page
    full = audit("table.csv", *estimate["options"].split()).figures
    assert 0 < full["overall"]["relative_cost"] < 0.05


def test_a_log_without_a_constraint_is_priced_and_a_shadow_log_has_its_own_price(tmp_path):
    plain = audit_log(write_log(tmp_path / "plain", impressions(TABLE, constraint="none")))
    records = impressions(TABLE, shadow=True, constraint="proportional")
    shadow = audit_log(write_log(tmp_path / "shadow", records))
    assert shadow.cost_estimate is None
    logged = shadow.overall.loc["fair", "relative_cost"]
    assert plain.cost_estimate.relative_cost == pytest.approx(logged, rel=0.1)
