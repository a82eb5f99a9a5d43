"""`init`, `features` and `Retriever`, against scores that the engine gives by itself."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from indexer import index_documents
from indexer.errors import EvenrankError
from reranker import Retriever, read_table
from reranker.config import load_settings
from reranker.engine.starter import ACROSS_FIELDS
from reranker.features import Provenance

DOCUMENTS = [
    {"id": "007", "title": "python data", "about": {"my text": "python"}, "votes": 9000, "g": "f"},
    {
        "id": "2",
        "title": "python",
        "about": {"my text": "java"},
        "votes": 1,
        "score": 2.5,
        "g": "m",
    },
    {"id": "3", "title": "java python", "when": "2026-01-02T00:00:00Z"},
    *({"id": f"x{n}", "title": "sales", "votes": n, "g": "m"} for n in range(9)),
]


@pytest.fixture(scope="module")
def index(client, new_index_name):
    name = new_index_name()
    index_documents(client, DOCUMENTS, index=name, group="g", id_field="id")
    return name


@pytest.fixture
def initialised(evenrank, engine_url, index):
    assert evenrank("init", "--index", index, "--group", "g", "--url", engine_url).code == 0


def test_features_equal_stand_alone_scores(client, index):
    features = {
        "about": {"match": {"about.my text": "{{query}}"}},
        "votes": {"field": "votes", "transform": "log1p"},
        "when": {"field": "when"},
    }
    retriever = Retriever(
        client, index, "g", query={"match": {"title": "{{query}}"}}, features=features
    )
    table = retriever.transform(pd.DataFrame({"query": ["python", "absent"]})).set_index("docno")

    def alone(field):
        hits = client.search(index=index, body={"query": {"match": {field: "python"}}})["hits"][
            "hits"
        ]
        return {hit["_id"]: hit["_score"] for hit in hits}

    assert table["score"].to_dict() == table["engine_score"].to_dict() == alone("title")
    assert table["about"].to_dict() == {"2": 0, "3": 0} | alone("about.my text")
    np.testing.assert_array_equal(
        table.loc[["007", "2", "3"], "votes"], np.log1p([9000, 1, np.nan])
    )
    assert table.loc["3", "when"] == pd.Timestamp("2026-01-02", tz="UTC").timestamp() * 1000
    assert table["group"].fillna("?").to_dict() == {"007": "f", "2": "m", "3": "?"}
    assert table["rank"].tolist() == [0, 1, 2]
    assert Provenance.of(table).definitions == features

    pairs = pd.DataFrame({"query": "python", "docno": ["007", "x1", "gone"]})
    described = retriever.describe(pairs).set_index("docno")
    assert described["score"].to_dict() == {"007": alone("title")["007"], "x1": 0}
    assert retriever.groups_of(["007", "gone"]).to_dict("list") == {
        "docno": ["007"],
        "group": ["f"],
    }


def test_a_feature_that_fails_on_a_shard_is_an_error(client, index):
    fragile = {"function_score": {"field_value_factor": {"field": "votes"}}}
    retriever = Retriever(client, index, "g", features={"fragile": fragile})
    with pytest.raises(EvenrankError, match="votes"):
        retriever.transform(pd.DataFrame({"query": ["java"]}))


def test_init_writes_working_settings_and_keeps_existing_ones(
    evenrank, initialised, engine_url, index
):
    features = load_settings().index(index).features
    assert set(features) == {"title", "about.my text", "votes", "score_field", *ACROSS_FIELDS}
    assert features["votes"] == {"field": "votes", "transform": "log1p"}
    assert "--force" in evenrank("init", "--index", index, "--group", "g", "--url", engine_url).err
    wrong = evenrank("init", "--index", index, "--group", "titel", "--url", engine_url, "--force")
    assert (wrong.code, "Did you mean 'title'" in wrong.err) == (1, True)
    assert load_settings().index(index).features == features


@pytest.mark.parametrize(("option", "unlisted"), [("zero", 0), ("blank", -1)])
def test_each_query_keeps_its_own_labels(option, unlisted, evenrank, initialised, index):
    Path("judged.csv").write_text(
        "query,docid,rating\npython,007,3\npython,2,\njava,2,1\njava,3,2\n"
    )
    result = evenrank(
        "features", "judged.csv", "--index", index, "--out", "t.csv", "--unjudged", option
    )
    labels = read_table("t.csv").set_index(["query", "docno"])["label"].fillna(-1).to_dict()
    expected = {("python", "007"): 3, ("python", "2"): -1, ("java", "2"): 1, ("java", "3"): 2}
    assert labels == {**expected, ("python", "3"): unlisted}
    assert "3 judged" in result.out
    assert Provenance.beside("t.csv").definitions == load_settings().index(index).features


def test_qrels_take_their_text_from_a_second_file(evenrank, initialised):
    Path("judged.qrels").write_text("1 0 007 2\n")
    Path("queries.csv").write_text("qid,query\n1,python\n")
    assert "--queries" in evenrank("features", "judged.qrels", "--out", "t.csv").err
    assert (
        evenrank("features", "judged.qrels", "--queries", "queries.csv", "--out", "t.csv").code == 0
    )
    assert read_table("t.csv").set_index("docno")["label"].to_dict() == {"007": 2, "2": 0, "3": 0}


def test_groups_can_be_joined_from_the_index(evenrank, initialised, index):
    Path("run.csv").write_text("qid,docno,score\n1,2,3\n1,007,2\n1,3,1\n")
    assert (
        evenrank("rerank", "run.csv", "--groups-from-index", index, "--out", "fair.csv").code == 0
    )
    groups = read_table("fair.csv").set_index("docno")["group"].fillna("?").to_dict()
    assert groups == {"007": "f", "2": "m", "3": "?"}
