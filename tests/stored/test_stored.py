"""What an earlier release stored still opens, and gives the figures that it gave then.

The files hold generated data. evenrank 0.1.0 wrote format-1, and 0.2.0 wrote format-2, each through
the write.py of its day. Never edit them.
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

HERE = Path(__file__).parent
MODELS = sorted(str(path.relative_to(HERE)) for path in HERE.glob("format-*/model-*.json"))


@pytest.fixture(params=["format-1", "format-2"])
def folder(request):
    return HERE / request.param


def stored(path):
    return json.loads(path.read_text())


def first_search(folder):
    return json.loads((folder / "log/impressions-1.jsonl").read_text().splitlines()[0])


@pytest.mark.parametrize("file", MODELS)
def test_a_model_gives_the_same_scores_and_can_be_saved_again(file, tmp_path):
    folder, name = (HERE / file).parent, Path(file).stem.removeprefix("model-")
    expected = pd.read_csv(folder / "predictions.csv")
    table = (
        read_table(folder / "table.csv").head(len(expected)).join(expected)
    )  # with its categories
    load_model(HERE / file).save(tmp_path / "again.json")
    for path in (HERE / file, tmp_path / "again.json"):
        model = load_model(path)
        features = {feature: table[feature].to_numpy() for feature in model.feature_names}
        scores = model.predict(features, {"group": list(table["group"])})
        assert_allclose(scores, expected[f"{name} score"], atol=1e-9)
        assert_allclose(model.relevance(scores), expected[f"{name} relevance"], atol=1e-9)


def test_a_model_keeps_the_version_by_which_the_log_names_it(folder):
    version = first_search(folder)["evenrank"]["model"]
    assert load_model(folder / "model-deltr.json").version == version


def test_a_table_hands_its_features_definitions_to_a_new_model(folder, evenrank):
    assert evenrank("train", folder / "table.csv", "--gamma", 0, "--out", "new.json").code == 0
    new = load_model("new.json").provenance
    assert new.definitions == stored(folder / "table.csv.features.json")["definitions"]


@pytest.mark.parametrize(("source", "figures"), [("table.csv", "table"), ("log", "log")])
def test_an_audit_gives_the_same_figures(folder, evenrank, tmp_path, source, figures):
    assert evenrank("audit", folder / source, "--json", "now.json").code == 0
    then, now = (
        stored(folder / f"audit-of-{figures}.json"),
        json.loads((tmp_path / "now.json").read_text()),
    )
    assert now.keys() >= then.keys()
    for stage, old in then["stages"].items():
        new = now["stages"][stage]
        for measure in ("ndcg", "exposure_ratio", "impact_ratio", "within_query_ratio"):
            assert new["overall"][measure] == pytest.approx(old["overall"][measure])
        for group, before in old["groups"].items():
            for measure in ("count", "selected", "exposure", "exposure_share"):
                assert new["groups"][group][measure] == pytest.approx(before[measure])


def test_a_log_and_its_clicks_give_the_same_table(folder, evenrank):
    logs = [folder / "log", folder / "clicks.jsonl", "--attention", folder / "attention.json"]
    assert evenrank("clicks", *logs, "--out", "now.csv").code == 0
    then, now = (
        read_table(path).set_index(["qid", "docno"]).sort_index()
        for path in (folder / "click-table.csv", "now.csv")
    )
    assert_frame_equal(now[then.columns], then, atol=1e-3)  # the stored attention is rounded


@pytest.fixture
def old_index(folder, client, engine_url, evenrank, new_index_name):
    """The stored index under a new name, filled by --append."""
    name = new_index_name()
    text = (folder / "index.json").read_text().replace("stored-people", name)
    [(concrete, body)] = json.loads(text).items()
    for reported in ("uuid", "creation_date", "provided_name", "version", "replication"):
        del body["settings"]["index"][reported]
    client.indices.create(index=concrete, body=body)
    load = ["index", folder / "people.csv", "--index", name, "--group", "gender"]
    assert evenrank(*load, "--url", engine_url, "--append").code == 0
    return name, concrete, load


def test_an_index_can_be_added_to_and_replaced(old_index, client, engine_url, evenrank):
    name, concrete, load = old_index
    assert client.count(index=concrete)["count"] == 80
    assert evenrank(*load, "--url", engine_url).code == 0
    assert client.count(index=name)["count"] == 80
    assert not client.indices.exists(index=concrete)


def test_settings_serve_the_stored_model_on_the_stored_index(
    folder, old_index, engine_url, tmp_path
):
    name, _, _ = old_index
    text = (folder / "evenrank.toml").read_text().replace("stored-people", name)
    text = text.replace("http://127.0.0.1:9200", engine_url)
    (tmp_path / "evenrank.toml").write_text(text.replace("9280", "0\ndeadline = 60"))
    shutil.copy(folder / "model-deltr.json", tmp_path)
    then = first_search(folder)
    with running(load_settings(tmp_path / "evenrank.toml")) as proxy_url:
        search = {"query": {"match": {"summary": then["user_query"]}}, "size": 20}
        answer = send(proxy_url, f"/{name}/_search", search)
    assert answer.status == "fair" and len(set(answer.ids)) == 20
    assert answer.ids != then["evenrank"]["window"]["ids"]  # the engine's order
