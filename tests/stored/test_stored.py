"""What an earlier release stored still opens, and gives the figures that it gave then.

write.py made the files in format-1 from generated data, under evenrank 0.1.0. Never edit them.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

from reranker.config import load_settings
from reranker.models import load_model
from reranker.proxy import running
from reranker.tables import read_table
from tests.proxy.support import send

STORED = Path(__file__).parent / "format-1"
MODELS = ["deltr", "listnet", "colorblind", "lightgbm", "deltr-lightgbm", "feature-model"]


def stored(name):
    return json.loads((STORED / name).read_text())


def logged_searches():
    return [json.loads(line) for line in (STORED / "log/impressions-1.jsonl").open()]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_the_same_scores_and_can_be_saved_again(name, tmp_path):
    expected = pd.read_csv(STORED / "predictions.csv")
    table = read_table(STORED / "table.csv").head(len(expected))
    load_model(STORED / f"model-{name}.json").save(tmp_path / "again.json")
    for path in (STORED / f"model-{name}.json", tmp_path / "again.json"):
        model = load_model(path)
        features = {feature: table[feature].to_numpy(float) for feature in model.feature_names}
        scores = model.predict(features, {"group": list(table["group"])})
        assert_allclose(scores, expected[f"{name} score"], atol=1e-9)
        assert_allclose(model.relevance(scores), expected[f"{name} relevance"], atol=1e-9)


def test_a_model_keeps_the_version_by_which_the_log_names_it():
    version = logged_searches()[0]["evenrank"]["model"]
    assert load_model(STORED / "model-deltr.json").version == version


def test_a_table_hands_its_features_definitions_to_a_new_model(evenrank):
    assert evenrank("train", STORED / "table.csv", "--gamma", 0, "--out", "new.json").code == 0
    new = load_model("new.json").provenance
    assert new.definitions == stored("table.csv.features.json")["definitions"]


@pytest.mark.parametrize(("source", "figures"), [("table.csv", "table"), ("log", "log")])
def test_an_audit_gives_the_same_figures(evenrank, tmp_path, source, figures):
    assert evenrank("audit", STORED / source, "--json", "now.json").code == 0
    then, now = stored(f"audit-of-{figures}.json"), json.loads((tmp_path / "now.json").read_text())
    assert now.keys() >= then.keys()
    for stage, old in then["stages"].items():
        new = now["stages"][stage]
        for measure in ("ndcg", "exposure_ratio", "impact_ratio", "within_query_ratio"):
            assert new["overall"][measure] == pytest.approx(old["overall"][measure])
        for group, before in old["groups"].items():
            for measure in ("count", "selected", "exposure", "exposure_share"):
                assert new["groups"][group][measure] == pytest.approx(before[measure])


def test_a_log_and_its_clicks_give_the_same_table(evenrank):
    logs = [STORED / "log", STORED / "clicks.jsonl", "--attention", STORED / "attention.json"]
    assert evenrank("clicks", *logs, "--out", "now.csv").code == 0
    then, now = (
        read_table(path).set_index(["qid", "docno"]).sort_index()
        for path in (STORED / "click-table.csv", "now.csv")
    )
    assert_frame_equal(now[then.columns], then, atol=1e-3)  # the stored attention is rounded


@pytest.fixture
def old_index(client, engine_url, evenrank, new_index_name):
    """The stored index under a new name, filled by --append."""
    name = new_index_name()
    text = (STORED / "index.json").read_text().replace("stored-people", name)
    [(concrete, body)] = json.loads(text).items()
    for reported in ("uuid", "creation_date", "provided_name", "version", "replication"):
        del body["settings"]["index"][reported]
    client.indices.create(index=concrete, body=body)
    load = ["index", STORED / "people.csv", "--index", name, "--group", "gender"]
    assert evenrank(*load, "--url", engine_url, "--append").code == 0
    return name, concrete, load


def test_an_index_can_be_added_to_and_replaced(old_index, client, engine_url, evenrank):
    name, concrete, load = old_index
    assert client.count(index=concrete)["count"] == 80
    assert evenrank(*load, "--url", engine_url).code == 0
    assert client.count(index=name)["count"] == 80
    assert not client.indices.exists(index=concrete)


def test_settings_serve_the_stored_model_on_the_stored_index(old_index, engine_url, tmp_path):
    name, _, _ = old_index
    text = (STORED / "evenrank.toml").read_text().replace("stored-people", name)
    text = text.replace("http://127.0.0.1:9200", engine_url)
    (tmp_path / "evenrank.toml").write_text(text.replace("9280", "0\ndeadline = 60"))
    shutil.copy(STORED / "model-deltr.json", tmp_path)
    then = logged_searches()[0]
    with running(load_settings(tmp_path / "evenrank.toml")) as proxy_url:
        search = {"query": {"match": {"summary": then["user_query"]}}, "size": 20}
        answer = send(proxy_url, f"/{name}/_search", search)
    assert answer.status == "fair" and len(set(answer.ids)) == 20
    assert answer.ids != then["evenrank"]["window"]["ids"]  # the engine's order
