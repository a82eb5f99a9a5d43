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


def test_the_second_line_prices_a_gap_as_the_named_option_does(audit, tmp_path):
    write_table(TABLE, tmp_path / "table.csv")
    done = audit("table.csv", "--fail-under", 0.8)
    estimate, sentence = done.figures["cost_estimate"], done.figures["finding"]["details"][0]
    assert (done.code, list(done.figures["stages"])) == (3, ["ranking"])
    assert f"{estimate['relative_cost']:.1%}" in sentence
    assert "estimate of a what-if" in sentence
    assert sentence in done.page

    full = audit("table.csv", *estimate["options"].split()).figures
    assert full["cost_estimate"] is None
    assert estimate["relative_cost"] == pytest.approx(full["overall"]["relative_cost"])
    ndcgs = [stage["overall"]["ndcg"] for stage in full["stages"].values()]
    assert estimate["relative_ndcg_change"] == pytest.approx(ndcgs[1] / ndcgs[0] - 1)


def test_a_sample_is_bounded_close_to_the_whole_and_the_same_in_any_row_order():
    table = biased(queries=600, size=20)
    estimate = pickle.loads(pickle.dumps(compare(table))).cost_estimate  # as between processes
    whole = compare(table, None, FAIR).overall.loc["fair", "relative_cost"]
    assert (estimate.searches, estimate.relative_cost) == (200, pytest.approx(whole, rel=0.2))
    assert compare(table[::-1]).cost_estimate.relative_cost == pytest.approx(estimate.relative_cost)


def test_labels_give_the_price_where_scores_cannot():
    distances = TABLE.assign(rank=RANKS, score=-TABLE["score"])
    estimate = compare(distances).cost_estimate
    assert np.isnan(estimate.relative_cost)
    assert abs(estimate.relative_ndcg_change) > 0
    unpriced = compare(distances.drop(columns="label"))
    assert unpriced.cost_estimate is None
    assert "add labels" in " ".join(unpriced.finding.details)


def test_a_gap_in_places_alone_is_priced_with_equal_attention():
    groups = np.tile(list("bbaaaaaaaa" + "b" * 10 + "aaaa"), 12)
    rows = np.arange(len(groups))
    table = pd.DataFrame({"qid": rows // 24, "docno": rows, "group": groups})
    audit = compare(table.assign(score=50 - rows % 24), attention=[1, 1, *[0.25] * 8])
    assert audit.figures()["exposure_ratio"] == pytest.approx(1)
    assert audit.cost_estimate.options.endswith("--attention 1,1,1,1,1,1,1,1,1,1")
    assert audit.cost_estimate.ratio_reached == pytest.approx(1)


def test_sellers_are_priced_with_a_ledger():
    audit = compare(biased(queries=300, size=30, groups=[f"s{n}" for n in range(60)]))
    assert audit.cost_estimate.options.startswith("--scope traffic")
    assert 0 < audit.cost_estimate.relative_cost < 0.05


def test_a_log_without_a_constraint_is_priced_and_a_shadow_log_has_its_own_price(tmp_path):
    plain = audit_log(write_log(tmp_path / "plain", impressions(TABLE, constraint="none")))
    shadow = audit_log(write_log(tmp_path / "shadow", impressions(TABLE, shadow=True)))
    assert shadow.cost_estimate is None
    logged = shadow.overall.loc["fair", "relative_cost"]
    assert plain.cost_estimate.relative_cost == pytest.approx(logged)
