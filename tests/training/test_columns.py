"""Which columns become features, and whether the model beats the order that it was given."""

import ir_measures
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from reranker import Reranker, load_model, read_table
from reranker.features import Provenance
from reranker.training import DELTR, LambdaMART
from tests.training.tables import biased_table

EFFECTS = {"Oslo": 1.5, "Lima": 0.0, "007": -1.5}


def with_cities(queries=40, seed=0):
    table = biased_table(queries, seed=seed)
    table["city"] = np.random.default_rng(seed + 9).choice([*EFFECTS, None], len(table))
    return table.assign(label=table["city"].map(EFFECTS).fillna(0) + table["skill"] / 2 + 4)


@pytest.mark.parametrize("options", [[], ["--method", "lightgbm"], ["--feature-model"]])
def test_a_categorical_column_is_learned_saved_and_applied(evenrank, options):
    with_cities().to_csv("table.csv", index=False)
    options = [*options, "--tree", "n_estimators=30", "--tree", "num_leaves=7"] if options else []
    done = evenrank("train", "table.csv", "--out", "model.json", *options)
    assert done.code == 0, done.err
    model = load_model("model.json")
    assert (model.format, model.categorical_features) == (2, {"city"})
    cities = np.array(["Oslo", "Lima", "007", None, "never seen"], object)
    scores = model.predict({"skill": np.zeros(5), "noise": np.zeros(5), "city": cities})
    assert scores[0] > scores[1] > scores[2]
    assert scores[3] == scores[4]
    with_cities(seed=1).to_csv("new.csv", index=False)
    done = evenrank("rerank", "new.csv", "--model", "model.json", "--out", "out.csv")
    assert done.code == 0, done.err
    ranked = read_table("out.csv")
    assert ranked["rank"].corr(ranked["label"]) < -0.8


def test_numbers_are_categories_where_their_type_or_the_engine_says_so():
    table = with_cities()
    table["city"] = table["city"].map({"Oslo": 2, "Lima": 3, "007": 1})
    typed = DELTR().fit(table.astype({"city": "category"}))
    declared = DELTR().fit(table, provenance=Provenance(categories=["city"]))
    assert typed.model_.input_names == ["skill", "noise", "city=1", "city=2", "city=3"]
    assert_array_equal(typed.predict(table), declared.predict(table))


def test_every_column_that_is_left_out_is_named_with_its_reason(caplog):
    table = with_cities()
    rng, rows = np.random.default_rng(5), len(table)
    reasons = {
        "title": ("too many different", "job " + table["docno"]),
        "posted": ("dates", rng.choice(["2025-01-02", "2025-03-04"], rows)),
        "hover_ms": ("only after the search", rng.random(rows)),
        "propensity": ("only after the search", rng.random(rows)),
        "is_female": ("gives the group away", (table["group"] == "f").astype(int)),
        "salutation": ("gives the group away", table["group"].map({"f": "Ms", "m": "Mr"})),
        "ethnicity": ("looks like a group", rng.choice(["a", "b"], rows)),
        "device": ("all of a query's", np.where(table["qid"].astype(int) % 2, "phone", "desk")),
        "source": ("constant", "web"),
        "rank": ("old order", np.arange(rows) % 30),
    }
    table = table.assign(**{name: values for name, (_, values) in reasons.items()})
    table["position"] = rng.choice(["nurse", "cook"], rows)
    fitted = DELTR().fit(table)
    assert fitted.model_.feature_names == ("skill", "noise", "city", "position")
    lines = {line.split()[0]: line for line in str(fitted.report_).splitlines() if line}
    for name, (reason, _) in reasons.items():
        assert reason in lines[name]
    assert "hover_ms" in caplog.text
    named = DELTR(features=["hover_ms", "is_female"]).fit(table).report_
    assert set(named.suspect) == {"hover_ms", "is_female"}
    assert "not named" in named.left_out["skill"]


@pytest.mark.parametrize("share_set", [1.0, 0.2])
def test_a_column_that_gives_the_label_away_is_noticed_whatever_its_name(share_set):
    table = biased_table()
    table["label"] = (table["label"] > 2).astype(float)
    rng = np.random.default_rng(0)
    table["x1"] = table["label"] * rng.exponential(size=len(table))
    table["x1"] *= rng.random(len(table)) < share_set
    table["rare"] = rng.random(len(table)) < 0.002
    report = DELTR().fit(table).report_
    assert list(report.suspect) == ["x1"]
    assert "Check the feature 'x1': it may be known only after the search" in str(report)


def test_raters_columns_beside_their_final_rating_draw_the_warning(evenrank):
    table, rng = biased_table(), np.random.default_rng(0)
    raters = {name: (table["label"] + rng.normal(0, 0.7, len(table))).round() for name in "xyz"}
    raters = pd.DataFrame(raters).clip(0, 4)
    table = table[["qid", "docno"]].join(raters).assign(final_rating=raters.median(axis=1))
    table.to_csv("table.csv", index=False)
    done = evenrank("train", "table.csv", "--column", "label=final_rating", "--out", "m.json")
    assert all(f"Check the feature {name!r}: it may be known only" in done.out for name in raters)


def test_what_the_engine_computes_is_trusted_and_other_text_is_not():
    table = with_cities().rename(columns={"noise": "dwell_time"})
    fitted = DELTR().fit(table, provenance=Provenance({"dwell_time": {"field": "dwell"}}))
    assert fitted.model_.feature_names == ("skill", "dwell_time")
    assert "the engine computes" in fitted.report_.left_out["city"]


def test_pyterriers_features_column_is_read():
    table = biased_table()
    packed = table.drop(columns=["skill", "noise"])
    packed["features"] = list(table[["skill", "noise"]].to_numpy())
    fitted = DELTR().fit(packed)
    assert_allclose(fitted.predict(packed), DELTR().fit(table).predict(table))
    assert len(Reranker(fitted.model_).transform(packed)) == len(table)


@pytest.mark.parametrize(
    ("column", "noise", "verdict"),
    [
        ("score", 3, "is better than the engine's order"),
        ("score", 0.01, "is worse than the engine's order"),
        ("logged_rank", 0.01, "is worse than the logged order"),
    ],
)
def test_the_model_is_set_against_the_old_order(column, noise, verdict):
    table = biased_table()
    old = table["label"] + np.random.default_rng(1).normal(0, noise, len(table))
    table[column] = old if column == "score" else old.groupby(table["qid"]).rank(ascending=False)
    report = DELTR().fit(table).report_
    assert verdict in str(report)
    judged = pd.DataFrame({"query_id": table["qid"], "doc_id": table["docno"]})
    qrels, run = judged.assign(relevance=table["label"].astype(int)), judged.assign(score=old)
    [expected] = ir_measures.calc_aggregate([ir_measures.nDCG @ 10], qrels, run).values()
    assert report.verdict.before.ndcg == pytest.approx(expected)
    assert report.verdict.change.change == pytest.approx(report.chosen.ndcg - expected)


def test_the_interval_holds_no_difference_when_there_is_none():
    held = 0
    for seed in range(20):
        table = biased_table(30, 15, seed)
        table["label"] = (table["skill"] + table["noise"] + 2).round().clip(0, 4)
        table = table.rename(columns={"noise": "score"})  # just as telling as skill
        change = DELTR(gamma=0).fit(table).report_.verdict.change
        held += change.low < 0 < change.high
        assert change.high - change.low < 0.2
    assert held >= 17


def test_trees_are_set_against_the_old_order_too():
    table = biased_table(20).assign(score=lambda table: table["label"])
    report = LambdaMART(tree_settings={"n_estimators": 3}).fit(table).report_
    assert report.verdict.before.ndcg == 1
    assert report.verdict.change.high < 0
