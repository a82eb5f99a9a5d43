import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from indexer.errors import EvenrankError
from reranker import FairStar
from reranker.training import DELTR, fair_labels
from tests.training.tables import biased_table, exposure_ratio, scores_of


def weights(estimator):
    return np.array(estimator.model_.linear.weights)


def test_the_weights_minimise_the_stated_loss():
    table = biased_table(10, 20)
    inputs = np.column_stack([table["skill"], table["noise"], table["group"] == "f"])
    inputs = ((inputs - inputs.mean(0)) / inputs.std(0)).reshape(10, 20, 3)
    targets = softmax(table["label"].to_numpy().reshape(10, 20), axis=1)
    member = inputs[..., 2] > 0

    def loss(w):
        exposure = softmax(inputs @ w, axis=1) / np.log(2)
        gaps = exposure.mean(1, where=~member) - exposure.mean(1, where=member)
        listnet = -(targets * log_softmax(inputs @ w, axis=1)).sum()
        return listnet + 30 * (np.maximum(gaps, 0) ** 2).sum() + 10 * 0.001 * w @ w

    fitted = DELTR(protected=["f"], gamma=30).fit(table)
    assert_allclose(weights(fitted), minimize(loss, np.zeros(3)).x, atol=1e-4)


@pytest.mark.parametrize(("queries", "size"), [(300, 30), (3, 2000), (1, 5000)])
def test_auto_meets_the_target_on_new_data_without_overshooting(queries, size):
    fitted = DELTR(protected=["f"], depth=None).fit(biased_table(queries, size, gap=0.2))
    assert 0.985 <= fitted.report_.chosen.ratios["f"] <= 0.996
    fresh = biased_table(queries, size, 1, gap=0.2)
    assert exposure_ratio(fitted.model_, fresh) == pytest.approx(0.99, 0.03)


def test_target_and_depth_change_what_auto_aims_for():
    table = biased_table(200, gap=0.7)
    top = DELTR(protected=["f"], target=0.8, depth=5).fit(table)
    assert 0.78 <= top.report_.chosen.ratios["f"] < 0.83
    assert not DELTR(protected=["f"], target=0.5, depth=None).fit(table).model_.group_inputs


def test_a_group_that_is_ahead_is_left_alone():
    fitted = DELTR(protected=["m"]).fit(biased_table(gap=0.3))
    assert fitted.gamma_ == 0 and not fitted.model_.group_inputs


def test_with_none_named_every_group_is_protected():
    table = biased_table(200, groups=("f", "m", "x"), gap=0.8)
    fitted = DELTR().fit(table)
    assert set(fitted.report_.chosen.ratios) == {"f", "m", "x"}
    assert exposure_ratio(DELTR(gamma=0).fit(table).model_, table) < 0.85
    assert exposure_ratio(fitted.model_, table) > 0.92


def test_each_group_gets_its_own_gamma():
    groups = ("f", "f", "a", "b", "c")

    def table_of(queries, seed):
        table = biased_table(queries, seed=seed, groups=groups)
        table["label"] -= table["group"].map({"f": -0.1, "a": 0.25, "b": 0.0, "c": 0.0})
        noise = np.random.default_rng(seed + 9).normal(0, 0.1, (len(table), 4))
        return table.join(pd.get_dummies(table["group"], prefix="hint") + noise)

    fitted = DELTR(colorblind=True, depth=None).fit(table_of(400, 0))
    fresh = table_of(1000, 1)
    for group in set(groups):
        assert exposure_ratio(fitted.model_, fresh, group) == pytest.approx(1, abs=0.05)
    assert {"a", "f"} <= set(fitted.report_.penalised)


def test_a_target_out_of_reach_is_reported_and_relevance_is_kept():
    table = biased_table(100).drop(columns="noise")
    table["skill"] -= 2 * (table["group"] == "f")
    fitted = DELTR(protected=["f"], colorblind=True).fit(table)
    assert "out of reach for f" in str(fitted.report_)
    assert fitted.score(table) >= 0.95 * DELTR(gamma=0).fit(table).score(table)


def test_colorblind_lets_groups_shape_the_loss_but_not_the_score():
    table = biased_table(100)
    table["proxy"] = (table["group"] == "m") + np.random.default_rng(1).normal(0, 0.2, len(table))
    plain, fair = (DELTR(protected="f", gamma=g, colorblind=True).fit(table) for g in (0, 500))
    assert exposure_ratio(fair.model_, table) > exposure_ratio(plain.model_, table) + 0.1
    assert not fair.model_.group_inputs
    assert (scores_of(fair.model_, table) == scores_of(fair.model_, table.assign(group="m"))).all()


def test_several_attributes_and_several_values():
    table = biased_table().rename(columns={"group": "group.sex"})
    table["group.age"] = np.resize(["young", "old", "young|old", None], len(table))
    model = DELTR(protected=["F", "old"], gamma=100).fit(table).model_
    assert model.input_names == ["skill", "noise", "sex=f", "age=old"]


@pytest.mark.parametrize(("queries", "size"), [(60, 30), (2, 200)])
def test_the_order_of_rows_and_the_cut_into_parts_change_nothing(queries, size, monkeypatch):
    table = biased_table(queries, size, gap=0.3)
    expected = DELTR(protected=["f"]).fit(table)
    monkeypatch.setattr("reranker.training.estimator.ROWS_PER_PART", 100)
    shuffled = DELTR(protected=["f"]).fit(table.sample(frac=1, random_state=0))
    assert shuffled.gamma_ == pytest.approx(expected.gamma_)
    assert_allclose(weights(shuffled), weights(expected), atol=1e-6)


def test_the_calibration_gives_the_mean_label_of_new_rows():
    model, fresh = DELTR(gamma=0).fit(biased_table(300)).model_, biased_table(300, seed=1)
    expected = pd.Series(model.relevance(scores_of(model, fresh)))
    tenths = pd.qcut(expected, 10)
    assert_allclose(
        expected.groupby(tenths).mean(), fresh["label"].groupby(tenths).mean(), atol=0.1
    )


def test_a_query_with_no_protected_document():
    table = biased_table(12)
    table.loc[table["qid"] == "0", "group"] = "m"
    assert np.isfinite(weights(DELTR(protected=["f"], gamma=1e4).fit(table))).all()


def test_large_values_a_constant_feature_and_a_missing_value():
    table = biased_table().assign(constant=0.1, empty=np.nan)
    table["skill"] = table["skill"] * 10_000 + 1.7e12
    table["label"] *= 250
    table.loc[3, "skill"] = np.nan
    fitted = DELTR(protected=["f"], gamma=10).fit(table)
    assert fitted.report_.weights["constant"] == fitted.report_.weights["empty"] == 0
    assert fitted.report_.chosen.ndcg > 0.9
    assert fitted.model_.linear.missing == "mean"
    filled = table.fillna({"skill": table["skill"].mean()})
    assert_allclose(scores_of(fitted.model_, table), scores_of(fitted.model_, filled), atol=1e-6)


def test_each_query_keeps_its_own_label_for_a_document():
    run = pd.DataFrame({"qid": list("aabb"), "docno": list("xyxy"), "match": [1, 0, 0, 1]})
    qrels = pd.DataFrame({"qid": list("bbaa"), "docno": list("xyxy"), "label": [0, 1, 1, 0]})
    assert DELTR().fit(run, qrels).report_.weights["match"] > 0.1


def test_hits_that_the_judgments_omit_are_irrelevant_unless_their_query_is_unjudged():
    table = biased_table()
    table["label"] = (table["label"] > 2).astype(float)
    table.loc[::7, "label"] = table.loc[table["qid"] == "7", "label"] = np.nan
    qrels = table.loc[(table["label"] != 0) & (table["qid"] != "7"), ["qid", "docno", "label"]]
    fitted = DELTR(gamma=0).fit(table.drop(columns="label"), qrels)
    assert fitted.report_.unjudged == table["label"].isna().sum()
    assert_allclose(weights(fitted), weights(DELTR(gamma=0).fit(table)))


def test_a_named_feature_called_rating_is_not_taken_for_the_label():
    table = biased_table().rename(columns={"skill": "rating"})
    fitted = DELTR(gamma=0, features=["rating"]).fit(table.drop(columns="label"), table)
    assert fitted.report_.weights["rating"] > 0.3


def test_a_blank_label_is_unjudged_and_counted():
    table = biased_table()
    table.loc[::3, "label"] = table.loc[table["qid"] == "7", "label"] = np.nan
    fitted = DELTR(gamma=0).fit(table)
    assert (fitted.report_.unjudged, fitted.report_.queries) == (table["label"].isna().sum(), 59)
    judged = DELTR(gamma=0).fit(table.dropna())
    assert_allclose(weights(fitted), weights(judged))
    assert "judged rows alone" in str(fitted.report_.verdict)
    assert "judged rows alone" not in str(judged.report_.verdict)


def test_the_row_numbers_of_a_table_sorted_by_label_are_no_feature():
    table = biased_table().sort_values("label", ignore_index=True).reset_index()
    assert "index" not in DELTR(gamma=0).fit(table).model_.feature_names


def test_two_rows_are_enough():
    table = pd.DataFrame({"qid": "q", "docno": ["a", "b"], "score": [2, 1], "label": [0, 1]})
    model = DELTR().fit(table.assign(group=["f", "m"])).model_
    assert model.feature_names == ("engine_score",)
    assert model.linear.weights[0] < 0


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        (
            {"protected": ["fem"]},
            {},
            "No judged row is in the protected group 'fem'.* Groups: f, m",
        ),
        ({"gamma": -1}, {}, "gamma must be"),
        ({"gamma": np.nan}, {}, "gamma must be"),
        ({"target": 2}, {}, "target must be"),
        ({"depth": 0}, {}, "depth must be"),
        ({"features": ["skil"]}, {}, "Did you mean 'skill'"),
        ({"gamma": 5}, {"group": "f"}, "two or more groups"),
        ({}, {"label": 1}, "same label"),
        ({}, {"label": np.nan}, "no judged row"),
        ({}, {"skill": np.inf}, "'skill' has an infinite value"),
        ({}, {"skill": 1, "noise": 2}, "Every feature is constant"),
        ({}, {"skill": "a", "noise": "b"}, "no numeric feature"),
        ({"gamma": 5}, {"group": lambda table: table["docno"]}, "limit is 100"),
    ],
)
def test_what_cannot_be_learned_is_refused(settings, change, message):
    with pytest.raises(EvenrankError, match=message):
        DELTR(**settings).fit(biased_table(12).assign(**change))


def test_fa_ir_before_training_moves_labels_to_the_protected():
    table = biased_table(20)
    fair = fair_labels(table, FairStar(["f"], 0.7, depth=None))
    protected = table["group"] == "f"
    assert fair["label"][protected].mean() > table["label"][protected].mean() + 0.3
    assert (
        fair.groupby("qid")["label"].agg(sorted).equals(table.groupby("qid")["label"].agg(sorted))
    )
