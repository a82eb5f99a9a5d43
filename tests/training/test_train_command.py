from pathlib import Path

import numpy as np
import pytest

from reranker import read_table
from reranker.features import Provenance
from reranker.models import load_model
from tests.training.tables import biased_table, scores_of


def test_train_reports_and_writes_a_model_that_rerank_applies(evenrank):
    biased_table(gap=0.2).to_csv("table.csv", index=False)
    definitions = {"skill": {"field": "skill"}, "noise": {"field": "noise"}}
    Provenance(definitions, "opensearch 3.5.0").save_beside("table.csv")
    done = evenrank(
        "train", "table.csv", "--out", "m.json", "--protected", "F", "--feature", "skill"
    )
    assert done.code == 0, done.err
    for text in ("no old order", "exposure of f", "nDCG@10", "f  is favoured"):
        assert text in done.out
    assert load_model("m.json").provenance == Provenance(
        {"skill": {"field": "skill"}}, "opensearch 3.5.0"
    )
    assert evenrank("rerank", "table.csv", "--model", "m.json", "--out", "out.csv").code == 0
    ranked = read_table("out.csv")
    assert ranked["rank"].corr(ranked["skill"]) < -0.8


def test_ranklib_rows_with_sparse_features_and_feature_zero(evenrank):
    Path("lists.txt").write_text("2 qid:7 1:0.4 # job9\n1 qid:7 2:1 # job3\n0 qid:7 0:0.5 # job1\n")
    assert evenrank("train", "lists.txt", "--out", "model.json").code == 0
    zero, one, two = load_model("model.json").linear.weights
    assert zero < two < one


def test_labels_and_groups_can_come_from_other_files(evenrank):
    table = biased_table()
    table.to_csv("whole.csv", index=False)
    table.drop(columns=["label", "group"]).to_csv("run.csv", index=False)
    table.assign(zero=0)[["qid", "zero", "docno", "label"]].astype({"label": int}).to_csv(
        "qrels.txt", sep=" ", index=False, header=False
    )
    table[["docno", "group"]].to_csv("groups.csv", index=False)
    joined = ["run.csv", "--qrels", "qrels.txt", "--groups-from", "groups.csv"]
    whole = evenrank("train", "whole.csv", "--out", "model.json")
    assert evenrank("train", *joined, "--out", "model.json").out == whole.out != ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--method", "lightgbm", "--gamma", "5"], "deltr-lightgbm"),
        (["--method", "lightgbm", "--feature-model"], "linear DELTR"),
        (["--method", "lightgbm"], "no split"),
        (["--method", "lightgbm", "--tree", "num_leafs=3"], "Did you mean 'num_leaves'"),
        (["--method", "lightgbm", "--tree", "num_leaves=2.5"], "a whole number from 2"),
        (["--tree", "num_leaves=3"], "no trees to set"),
        (["--from-lightgbm", "table.csv", "--gamma", "5"], "trains nothing"),
        (["--from-lightgbm", "table.csv"], "not a booster that LightGBM saved"),
        (["--index", "jobs"], "no settings file"),
        (["--protected", "nobody"], "Groups: f, m"),
        (["--out", "table.csv"], "would overwrite"),
        (["--out", "absent/model.json"], "create the folder"),
    ],
)
def test_a_mistake_leaves_the_old_model(evenrank, options, message):
    biased_table(2, 10).to_csv("table.csv", index=False)
    Path("model.json").write_text("old")
    done = evenrank("train", "table.csv", "--out", "model.json", *options)
    assert done.code == 1
    assert message in done.err
    assert Path("model.json").read_text() == "old"
    assert sorted(path.name for path in Path().iterdir()) == ["model.json", "table.csv"]


@pytest.mark.parametrize(
    ("served", "options", "attention"),
    [
        ("", [], 1 / np.log2(np.arange(2, 12))),
        ("depth = 3", [], 1 / np.log2([2, 3, 4])),
        ('attention = "seen.json"', [], [1, 0.2]),
        ("depth = 3", ["--depth", "2", "--attention", "geometric"], [1, 0.5]),
    ],
)
def test_training_aims_at_the_page_that_the_settings_serve(evenrank, served, options, attention):
    table = biased_table(300, gap=0.5)
    table.to_csv("table.csv", index=False)
    Path("seen.json").write_text('{"attention": [1, 0.2]}')
    Path("evenrank.toml").write_text(f'[indices.jobs]\ngroup = "sex"\n{served}\n')
    done = evenrank("train", "table.csv", "--out", "m.json", *options)
    assert f"(top {len(attention)};" in done.out
    scores = table.assign(score=scores_of(load_model("m.json"), table)).groupby("qid")["score"]
    seen = scores.rank(ascending=False).map(dict(enumerate(attention, 1))).fillna(0)
    rates = seen.groupby(table["group"]).mean()
    assert rates["f"] / rates["m"] == pytest.approx(0.99, abs=0.04)
