import json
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
        ('"format":1', '"format":3,"novel":0', "format 3.*Upgrade"),
        ('"format":1,', "", "not an evenrank model"),
        ("]}]}", "", "truncated"),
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
    assert not {"pandas", "lightgbm", "scipy.optimize"} & set(modules)
