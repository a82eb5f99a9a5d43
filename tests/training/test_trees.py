import lightgbm
import numpy as np
import pytest
from numpy.testing import assert_allclose

from indexer.errors import EvenrankError
from reranker.models import load_model
from reranker.models.trees import Forest
from reranker.training import DELTR, BoostedDELTR, LambdaMART
from reranker.training.datasets.judgments import LabelScale
from reranker.training.trees.growing import read_trees
from tests.training.tables import biased_table, exposure_ratio, scores_of

ESTIMATORS = [LambdaMART(), BoostedDELTR(gamma=0), DELTR(gamma=0, feature_model=True)]


@pytest.fixture(autouse=True)
def small_forests(monkeypatch):
    monkeypatch.setattr("reranker.training.trees.settings.MAX_TREES", 20)
    monkeypatch.setattr("reranker.training.datasets.judgments.ENOUGH_ROWS", 500)


def agreement(model, table, truth):
    return table.assign(score=scores_of(model, table))["score"].corr(truth, method="spearman")


def test_saved_trees_score_as_lightgbm_does():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(1200, 3))
    labels = np.sin(3 * inputs[:, 0]) + inputs[:, 1] * inputs[:, 2]
    inputs[::5, 0] = inputs[600::7, 1] = np.nan  # the second is missing only in new rows
    parameters = {"verbosity": -1, "num_threads": 1}
    booster = lightgbm.train(parameters, lightgbm.Dataset(inputs[:600], labels[:600]), 20)
    forest = Forest([tree for tree, _ in read_trees(booster)])
    assert_allclose(forest.scores(inputs.T), booster.predict(inputs, num_threads=1), atol=1e-12)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=["lambdamart", "boosted", "feature-model"])
def test_trees_learn_what_a_line_cannot(estimator, tmp_path):
    table, fresh = biased_table(40), biased_table(20, seed=1)
    estimator.fit(table.assign(label=table["skill"].abs())).model_.save(tmp_path / "model.json")
    model = load_model(tmp_path / "model.json")
    assert agreement(model, fresh, fresh["skill"].abs()) > 0.8
    assert model.relevance(scores_of(model, fresh)).mean() == pytest.approx(0.8, abs=0.15)
    assert max(estimator.report_.importances, key=estimator.report_.importances.get) == "skill"


def test_boosting_on_the_deltr_loss_evens_exposure():
    table = biased_table(40, gap=1)
    fitted = BoostedDELTR(protected=["f"], target=0.85, depth=None).fit(table)
    assert exposure_ratio(BoostedDELTR(gamma=0).fit(table).model_, table) < 0.8
    assert exposure_ratio(fitted.model_, biased_table(seed=1, gap=1)) == pytest.approx(
        0.85, abs=0.06
    )


def test_the_penalty_in_the_trees_loss_raises_exposure():
    table = biased_table(40)
    plain, fair = (BoostedDELTR(protected=["f"], gamma=gamma).fit(table) for gamma in (0, 1e4))
    assert exposure_ratio(fair.model_, table) > exposure_ratio(plain.model_, table) + 0.03


def test_tree_settings_reach_lightgbm_under_either_name():
    table = biased_table(20)
    model = LambdaMART(tree_settings={"num_leaves": 3, "num_iterations": 4}).fit(table).model_
    assert len(model.trees) <= 4
    assert {len(tree.leaves) for tree in model.trees} == {3}
    assert model.training["tree_settings"] == {"num_leaves": 3, "n_estimators": 4}


def test_the_feature_model_does_not_leak_labels():
    table = biased_table(40)
    table["label"] = np.random.default_rng(5).permutation(table["label"])
    report = DELTR(gamma=0, feature_model=True).fit(table).report_
    by_chance = DELTR(gamma=0).fit(table).report_.chosen.ndcg
    assert report.chosen.ndcg == pytest.approx(by_chance, abs=0.05)
    assert abs(report.weights["(LambdaMART score)"]) < 0.1


def test_a_table_sorted_by_label_gives_the_same_trees():
    table = biased_table(20)
    ordered = LambdaMART().fit(table.sort_values("label", ascending=False))
    assert ordered.model_.trees == LambdaMART().fit(table).model_.trees


@pytest.mark.parametrize("estimator", [DELTR(gamma=0), *ESTIMATORS[:2]], ids=lambda e: e._method)
@pytest.mark.parametrize(
    "relabel",
    [
        lambda skill: np.array([0, 0.5, 40])[np.digitize(skill, [-0.5, 1])],
        lambda skill: np.maximum(skill - 0.3, 0) / 100,  # like click rates
        lambda skill: skill - 100,
    ],
    ids=["0, 0.5, 40", "small", "negative"],
)
def test_labels_on_any_scale_are_learned(estimator, relabel):
    table = biased_table(25)
    table["label"] = relabel(table["skill"])
    assert agreement(estimator.fit(table).model_, table, table["label"]) > 0.7


@pytest.mark.parametrize("mostly_zero", [False, True])
@pytest.mark.parametrize("levels", [[0, 1], [0, 0.5, 40], [-3, 0, 2], [0, 1e-6, 1, 1e9]])
def test_every_label_rule_keeps_the_order(levels, mostly_zero):
    levels = np.array(levels, float)
    assert (np.diff(LabelScale(levels, mostly_zero).targets(levels)) > 0).all()


def test_one_list_longer_than_lightgbm_allows(monkeypatch):
    monkeypatch.setattr("reranker.training.trees.settings.MAX_TREES", 5)
    table = biased_table(1, 11_000)
    assert agreement(LambdaMART().fit(table).model_, table, table["skill"]) > 0.8


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=["lambdamart", "boosted", "feature-model"])
def test_a_constant_model_is_refused(estimator):
    with pytest.raises(EvenrankError, match=r"no split in 20 rows.*constant"):
        estimator.fit(biased_table(2, 10))
