"""The estimators in scikit-learn's and polars's hands."""

import pickle

import ir_measures
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score

from indexer.errors import EvenrankError
from reranker.training import DELTR, BoostedDELTR, LambdaMART
from tests.training.tables import biased_table, scores_of

FEW_TREES = {"n_estimators": 8, "num_leaves": 7}
ESTIMATORS = [
    DELTR(),
    LambdaMART(tree_settings=FEW_TREES),
    BoostedDELTR(gamma=0, tree_settings=FEW_TREES),
]
each_estimator = pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda one: one._method)


def test_predict_keeps_the_rows_order_and_score_is_ndcg():
    fitted = DELTR(protected=["f"], gamma=50).fit(biased_table())
    table = biased_table(seed=1).sample(frac=1, random_state=0)
    scores = fitted.predict(table[["noise", "group", "skill"]])
    assert_array_equal(scores, scores_of(fitted.model_, table))
    judged = pd.DataFrame({"query_id": table["qid"], "doc_id": table["docno"]})
    qrels, run = judged.assign(relevance=table["label"].astype(int)), judged.assign(score=scores)
    [expected] = ir_measures.calc_aggregate([ir_measures.nDCG @ 10], qrels, run).values()
    assert fitted.score(table) == pytest.approx(expected)
    assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict(table), scores)


@each_estimator
def test_cross_val_score_with_grouped_folds(estimator):
    table = biased_table(24)
    x, y, folds = table.drop(columns="label"), table["label"], GroupKFold(2)
    scores = cross_val_score(estimator, x, y, groups=table["qid"], cv=folds, error_score="raise")
    train, test = next(folds.split(x, y, table["qid"]))
    assert scores[0] == clone(estimator).fit(table.iloc[train]).score(table.iloc[test]) > 0.8


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas], ids=["pandas", "polars"])
def test_grid_search_finds_the_feature_that_matters(convert):
    table = biased_table(24)
    grid = {"features": [["noise"], ["skill"]], "gamma": [0, 10]}
    search = GridSearchCV(DELTR(), grid, cv=GroupKFold(2), error_score="raise")
    weights = 1.0 + table["qid"].astype(int).to_numpy() % 2
    search.fit(convert(table), groups=table["qid"], sample_weight=weights)
    assert search.best_params_["features"] == ["skill"]
    assert np.corrcoef(search.predict(convert(table)), table["skill"])[0, 1] > 0.9


def test_polars_gives_the_model_that_pandas_does():
    table = biased_table(gap=0.5).assign(city=lambda table: np.resize(["a", "b", None], len(table)))
    frame = pl.from_pandas(table).with_columns(pl.col("city").cast(pl.Categorical))
    expected = DELTR().fit(table)
    by_series = DELTR().fit(frame.drop("label"), frame["label"])
    by_qrels = DELTR().fit(frame.drop("label"), frame.select("qid", "docno", "label"))
    assert by_series.model_.version == by_qrels.model_.version == expected.model_.version
    assert by_series.score(frame) == expected.score(table)


@each_estimator
def test_heavy_queries_decide_what_is_learned(estimator):
    table = biased_table(40)
    is_odd = table["qid"].astype(int) % 2 == 1
    table["label"] = np.where(is_odd, table["label"], 4 - table["label"])
    for weights, sign in ((1 + 30 * is_odd, 1), (1 + 30 * ~is_odd, -1)):
        fitted = clone(estimator).fit(table, sample_weight=weights)
        assert sign * np.corrcoef(fitted.predict(table), table["skill"])[0, 1] > 0.7
        assert fitted.score(table, sample_weight=weights) > fitted.score(table) + 0.1


def test_a_query_that_weighs_nothing_is_absent():
    table = biased_table(20)
    weighted = DELTR(gamma=5).fit(table, sample_weight={qid: 3 * (qid < 15) for qid in range(20)})
    fewer = DELTR(gamma=5).fit(table[table["qid"].astype(int) < 15])
    assert_allclose(weighted.predict(table), fewer.predict(table))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": [1, 2]}, "2 labels for 360 rows"),
        ({"sample_weight": np.ones(12)}, "12 numbers for 360 rows"),
        ({"sample_weight": np.arange(360)}, "Query '0' needs one weight"),
        ({"sample_weight": {"0": 1}}, "Query '1' needs one weight"),
        ({"sample_weight": -np.ones(360)}, "0 or more"),
        ({"sample_weight": np.zeros(360)}, "no judged row"),
    ],
)
def test_labels_and_weights_that_do_not_fit_are_refused(arguments, message):
    with pytest.raises(EvenrankError, match=message):
        DELTR().fit(biased_table(12), **arguments)


def test_predicting_before_fitting_is_refused():
    with pytest.raises(EvenrankError, match="not fitted"):
        DELTR().predict(biased_table(2))
