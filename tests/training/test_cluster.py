import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

from reranker.models import load_model
from reranker.training import DELTR, BoostedDELTR, LambdaMART
from tests.training.tables import biased_table, exposure_ratio, scores_of


@pytest.fixture(scope="module")
def scheduler():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    # Workers in this process start at once, and over TCP they still exchange real messages.
    with distributed.LocalCluster(
        n_workers=2, processes=False, protocol="tcp", **options
    ) as cluster:
        yield cluster.scheduler_address


def write_parts(table, folder, count=3):
    """Every query is spread over every file."""
    folder.mkdir()
    shuffled = table.sample(frac=1, random_state=0)
    for part in range(count):
        shuffled[part::count].to_parquet(folder / f"part.{part}.parquet")
    return folder


@pytest.mark.parametrize(("queries", "size", "gamma"), [(60, 30, 300), (2, 300, 1e4)])
def test_two_workers_give_the_weights_of_one_machine(
    evenrank, scheduler, tmp_path, queries, size, gamma
):
    table = biased_table(queries, size, groups=("f", "m", "x"))
    table.loc[::17, "skill"] = table.loc[::19, "label"] = table.loc[::23, "group"] = None
    parts = write_parts(table, tmp_path / "parts")
    options = ["--protected", "f", "--gamma", gamma, "--scheduler", scheduler]
    done = evenrank("train", parts, "--out", "model.json", *options)
    assert done.code == 0, done.err
    alone, together = DELTR(protected=["f"], gamma=gamma).fit(table), load_model("model.json")
    assert together.training["gamma"] == alone.gamma_ > 0
    assert_allclose(together.linear.weights, alone.model_.linear.weights, rtol=0, atol=1e-6)
    assert f"{table['label'].isna().sum()} unjudged" in done.out


def test_columns_in_folder_names_are_read(evenrank, scheduler):
    table = biased_table()
    table["city"], table["rank"] = np.resize(["a", "b", None], len(table)), table.index % 30
    table.to_parquet("parts", partition_cols=["group"])
    done = evenrank("train", "parts", "--out", "m.json", "--gamma", 50, "--scheduler", scheduler)
    assert done.code == 0, done.err
    expected = DELTR(gamma=50).fit(table).model_.linear.weights
    assert_allclose(load_model("m.json").linear.weights, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("method", ["lightgbm", "deltr-lightgbm"])
def test_trees_grow_on_the_cluster(evenrank, scheduler, tmp_path, monkeypatch, method):
    monkeypatch.setattr(
        "reranker.training.datasets.judgments.ENOUGH_ROWS", 400
    )  # one fold is held out
    monkeypatch.setattr("reranker.training.trees.cluster_growing.TREES_AT_ONCE", 15)
    monkeypatch.setattr("reranker.training.trees.settings.MAX_TREES", 30)
    parts = write_parts(biased_table(75), tmp_path / "parts")
    options = ["--gamma", 10, "--protected", "f"] if method != "lightgbm" else []
    options += ["--method", method, "--scheduler", scheduler]
    done = evenrank("train", parts, "--out", "model.json", *options)
    assert done.code == 0, done.err
    model, fresh = load_model("model.json"), biased_table(seed=1)
    assert np.corrcoef(scores_of(model, fresh), fresh["skill"])[0, 1] > 0.8
    estimator = LambdaMART() if method == "lightgbm" else BoostedDELTR(gamma=10, protected="f")
    alone = exposure_ratio(estimator.fit(biased_table(75)).model_, fresh)
    assert exposure_ratio(model, fresh) == pytest.approx(alone, abs=0.03)


def test_a_table_that_is_not_parquet_is_refused(evenrank, scheduler):
    biased_table().to_csv("table.csv", index=False)
    done = evenrank("train", "table.csv", "--out", "model.json", "--scheduler", scheduler)
    assert done.code == 1
    assert "must be a Parquet file" in done.err


def test_a_missing_extra_gives_the_line_that_installs_it(evenrank, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    done = evenrank("train", "parts", "--out", "model.json", "--scheduler", "tcp://127.0.0.1:1")
    assert done.code == 1
    assert "pip install '.[dask]'" in done.err
