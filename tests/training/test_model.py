import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from indexer.errors import EvenrankError
from reranker.models import Calibration, GroupInputs, Linear, Model, Tree, load_model
from reranker.training.calibrate import calibrate


def small_model(complete=False):
    return Model(
        feature_names=("votes",),
        group_inputs=(GroupInputs("group", ("Low Cost",), complete),),
        linear=Linear(weights=(4.0, 1.0), means=(1.0, 0.25), scales=(2.0, 1.0)),
        trees=(Tree((0,), (2.0,), (1,), (2,), (2,), (0.0, 100.0)),),
        calibration=Calibration((0.0, 1.0), (0.1, 0.5)),
    )


def test_a_saved_model_scores_the_same(tmp_path):
    small_model().save(tmp_path / "model.json")
    model = load_model(tmp_path / "model.json")
    scores = model.predict({"votes": np.array([2, 3, np.nan, np.inf])}, {"tier": [None] * 4})
    assert_array_equal(scores, [2, 104, 100, 100])
    assert model.version == small_model().version != small_model(complete=True).version
    assert model.predict({"votes": np.array([])}, {"group": []}).shape == (0,)


@pytest.mark.parametrize(("complete", "unseen"), [(False, -0.25), (True, 0)])
def test_unknown_groups_score_as_the_average(complete, unseen):
    groups = [" low  COST", ("x", "Low Cost"), None, "never seen"]
    scores = small_model(complete).predict({"votes": np.ones(4)}, {"group": groups})
    assert_array_equal(scores, [0.75, 0.75, 0, unseen])


@pytest.mark.parametrize(
    ("features", "groups", "message"),
    [
        ({"vote": np.ones(1)}, {"group": ["a"]}, "needs the feature 'votes'.*Did you mean 'vote'"),
        ({"votes": np.ones(1)}, {}, "reads the group attribute"),
        ({"votes": np.ones(2)}, {"group": ["a"]}, "one number per document"),
    ],
)
def test_missing_inputs_are_named(features, groups, message):
    with pytest.raises(EvenrankError, match=message):
        small_model().predict(features, groups)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format":2', '"format":3,"novel":0', "format 3.*Upgrade"),
        ('"format":2,', "", "not an evenrank model"),
        ("null}", "", "truncated"),
        ("4.0", "NaN", "damaged"),
        ("4.0", "1e999", "damaged"),
        ("[4.0,1.0]", "[4.0]", "differ in length"),
        ('["votes"]', '["votes","year"]', "2 weights for 3 inputs"),
        ("[2.0,1.0]", "[0.0,1.0]", "positive"),
        ("[0.1,0.5]", "[0.5,0.5]", "strictly increasing"),
        ('"left":[1]', '"left":[0]', "later node"),
        ('"right":[2]', '"right":[3]', "later node"),
        ('"inputs":[0]', '"inputs":[2]', "reads beyond"),
        ('"definitions":{}', '"definitions":{"votes":{"field":"v","transform":"x"}}', "transform"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, old, new, message):
    path = tmp_path / "model.json"
    small_model().save(path)
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(EvenrankError, match=message):
        load_model(path)


@pytest.mark.parametrize("content", [b"", b"\x80\x04K\x01.", b"[1]", b'{"a":' * 100_000])
def test_other_files_are_not_models(tmp_path, content):
    (tmp_path / "model.json").write_bytes(content)
    with pytest.raises(EvenrankError, match="not an evenrank model"):
        load_model(tmp_path / "model.json")


@given(st.lists(st.tuples(st.floats(-50, 50, width=16), st.integers(0, 4)), min_size=2))
def test_any_calibration_is_positive_and_strictly_increasing(rows):
    scores, labels = np.array(rows, dtype=float).T
    relevance = calibrate(scores, labels)([-1e9, -1e3, *np.linspace(-60, 60, 50), 1e3, 1e9])
    assert relevance[0] > 0
    assert (np.diff(relevance) > 0).all()


def test_serving_trees_needs_no_heavy_library(tmp_path):
    small_model().save(tmp_path / "model.json")
    code = (
        "import json, sys; from reranker.models import load_model; load_model('model.json');"
        "print(json.dumps(list(sys.modules)))"
    )
    modules = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path))
    assert not {"pandas", "lightgbm", "sklearn", "scipy.optimize"} & set(modules)


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"tree\nversion=v4\nnum_class=1\n", "a LightGBM booster"),
        (b'{"learner":{"attributes":{}},"version":[2,0,0]}', "an XGBoost model"),
        (b"{L\0\0\0\0\0\0\0\x07learner{", "an XGBoost model"),
        (b"CBM1\x10\x27", "a CatBoost model"),
        (b"## LambdaMART\n## No. of trees = 10\n<ensemble>", "a RankLib model"),
        (pickle.dumps({"weights": [1]}), "a Python pickle"),
    ],
)
def test_another_librarys_model_is_named_with_a_way_to_use_it(tmp_path, content, kind):
    (tmp_path / "model").write_bytes(content)
    with pytest.raises(EvenrankError, match=f"it is {kind}.*`score` column.*--from-lightgbm"):
        load_model(tmp_path / "model")


def test_a_large_table_scores_the_same_in_pieces(monkeypatch):
    votes = np.random.default_rng(0).normal(2, 1, 1000)
    arguments = {"votes": votes}, {"group": ["Low Cost", None] * 500}
    whole = small_model().predict(*arguments)
    monkeypatch.setattr("reranker.models.model._CELLS_AT_ONCE", 1)
    assert_array_equal(small_model().predict(*arguments), whole)
