import json
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from indexer.errors import EvenrankError
from reranker import Retriever
from reranker.features import Provenance, fill
from reranker.models import Calibration, CategoryInput, GroupInputs, Linear, Model, Tree
from reranker.models.export import to_ltr_plugin, to_rescore
from reranker.pipeline import Reranker

TEXT = 'red "fox'
QUERY = {"match": {"text": "{{query}}"}}
FEATURES = {
    "title": {"match": {"title": "{{query}}"}},
    "votes": {"field": "votes", "transform": "log1p"},
    "root": {"field": "votes", "transform": "sqrt"},
    "balance": {"field": "balance"},
    "added": {"field": "added"},
    "open": {"field": "open"},
}


def linear_model(engine_weight=0.5, complete=True):
    return Model(
        feature_names=("engine_score", *FEATURES),
        group_inputs=(GroupInputs("group", ("Low Cost", "7", "aB3", "cd4"), complete),),
        provenance=Provenance(FEATURES),
        linear=Linear(
            weights=(engine_weight, -0.4, 0.3, -0.2, -0.6, 0.2, 0.3, 0.5, -0.3, 0.4, 0.6),
            means=(1, 0.5, 3, 5, -2, 1.7e12, 0.5, 0.3, 0.2, 0.1, 0.1),
            scales=(0.5, 0.6, 2, 4, 10, 1e9, 0.5, 0.4, 0.4, 0.3, 0.3),
        ),
        calibration=Calibration((0, 1), (0.1, 0.9)),
    )


@pytest.fixture(scope="module")
def index(client, new_index_name):
    rng, name = np.random.default_rng(0), new_index_name()
    kinds = {"votes": "long", "balance": "double", "added": "date", "open": "boolean"}
    kinds["kind"] = "keyword"
    properties = {field: {"type": kind} for field, kind in kinds.items()}
    properties["offers"] = {"type": "nested", "properties": {"tier": {"type": "keyword"}}}
    body = {"settings": {"number_of_shards": 2}, "mappings": {"properties": properties}}
    client.indices.create(index=name, body=body)
    tiers = ["low cost", " LOW  Cost", "7", "7.0", "other", ["7", "low cost"], "7|other", "", None]
    tiers += ["aB3", "Ab3", "ab3", "cd4", "CD4", "cD4"]
    lines = []
    for number in range(80):
        values = {
            "votes": [int(v) for v in rng.integers(-5, 500, rng.integers(1, 3))],
            "balance": rng.normal(0, 10),
            "added": int(1.7e12 + rng.normal(0, 1e9)),
            "open": bool(rng.integers(2)),
        }
        document = {field: value for field, value in values.items() if rng.random() > 0.2}
        for field in ("text", "title"):
            document[field] = " ".join(rng.choice(["red", "fox", "a", "b", "c"], 1 + number % 4))
        document["kind"] = ["a", "B b", "c", None, ["c", "a"]][number % 5]
        lines += [{"index": {"_id": number}}, document | {"tier": tiers[number % len(tiers)]}]
    assert not client.bulk(body=lines, index=name, refresh=True)["errors"]
    return name


def model_scores(client, index, model):
    table = Retriever(client, index, "tier", 100, QUERY, FEATURES).transform(
        pd.DataFrame({"query": [TEXT]})
    )
    windows = Reranker(model).windows(table)
    scores = model.predict(
        {name: table[name].to_numpy() for name in model.feature_names},
        {"group": [windows.groups["group"][at] for at in np.argsort(windows.rows)]},
    )
    return pd.Series(scores, table["docno"])


def engine_scores(client, index, query, size=100, **body):
    found = client.search(index=index, body=fill({"query": query, "size": size, **body}, TEXT))
    assert not found["_shards"]["failed"]
    return pd.Series({hit["_id"]: hit["_score"] for hit in found["hits"]["hits"]})


@pytest.mark.parametrize(("engine_weight", "complete"), [(0.5, True), (-0.5, False), (0, True)])
def test_the_rescore_gives_the_models_order(client, index, engine_weight, complete):
    model = linear_model(engine_weight, complete)
    expected = model_scores(client, index, model).sort_values(ascending=False)
    served = engine_scores(client, index, QUERY, **to_rescore(model, {"group": "tier"}))
    assert list(served.index) == list(expected.index)
    assert np.ptp(served - expected) < 1e-4
    assert served.min() > 0


def test_each_shard_rescores_its_own_window(client, index):
    model = linear_model()
    first_pass = engine_scores(client, index, QUERY)
    served = engine_scores(client, index, QUERY, **to_rescore(model, {"group": "tier"}, window=5))
    expected = model_scores(client, index, model)
    assert np.ptp((served - expected)[served.index[:10]]) < 1e-4  # two shards of five
    assert first_pass[served.index[10:]].is_monotonic_decreasing


def test_the_plugins_weights_and_templates_add_up_to_the_model(client, index):
    """The plugin is not installed, so each template runs as the query that it would run."""
    model = linear_model()
    exported = to_ltr_plugin(model, {"group": "tier"})
    weights = json.loads(exported["model"]["model"]["definition"])
    total = engine_scores(client, index, QUERY) * exported["rescore"]["query"]["query_weight"]
    for feature in exported["featureset"]["features"]:
        parameters = dict.fromkeys(feature["params"], TEXT)
        source = {"query": feature["template"], "size": 100}
        hits = client.search_template(index=index, body={"source": source, "params": parameters})
        values = pd.Series({hit["_id"]: hit["_score"] for hit in hits["hits"]["hits"]})
        total += weights.pop(feature["name"]) * values.reindex(total.index, fill_value=0)
    assert not weights
    assert exported["model"]["model"]["type"] == "model/linear"
    assert (
        exported["rescore"]["query"]["rescore_query"]["sltr"]["model"] == exported["model"]["name"]
    )
    assert np.ptp(total - model_scores(client, index, model)) < 1e-4


def write_settings(url, index, group):
    text = f'[cluster]\nurl = "{url}"\n[indices.{index}]\ngroup = "{group}"\nwindow = 90\n'
    Path("evenrank.toml").write_text(text)
    linear_model().save("model.json")


def test_the_command_takes_group_and_window_from_the_settings(evenrank, client, engine_url, index):
    write_settings(engine_url, index, "tier")
    body = json.loads(evenrank("export", "model.json", "--to", "rescore", "--query", TEXT).out)
    assert {clause["window_size"] for clause in body["rescore"]} == {90}
    assert "{{query}}" not in json.dumps(body)
    expected = model_scores(client, index, linear_model())
    served = engine_scores(client, index, QUERY, 10, **body)
    assert_allclose(expected[served.index], expected.nlargest(10))


def test_a_nested_group_is_refused(evenrank, engine_url, index):
    write_settings(engine_url, index, "offers.tier")
    done = evenrank("export", "model.json", "--to", "rescore")
    assert (done.code, done.out) == (1, "")
    assert "nested" in done.err


@pytest.mark.parametrize("export", [to_rescore, to_ltr_plugin])
@pytest.mark.parametrize(
    ("change", "fields", "reason"),
    [
        (
            {"trees": (Tree((0,), (0.5,), (1,), (2,), (1,), (0, 1)),)},
            {"group": "g"},
            "only a linear",
        ),
        ({"provenance": Provenance()}, {"group": "g"}, "computes the feature 'title'"),
        ({}, {}, "--group FIELD"),
    ],
)
def test_what_cannot_be_expressed_is_refused(export, change, fields, reason):
    with pytest.raises(EvenrankError, match=reason):
        export(msgspec.structs.replace(linear_model(), **change), fields)


def test_text_that_the_plugin_would_read_as_a_template_is_refused():
    provenance = Provenance(FEATURES | {"title": {"match": {"title": "{{other}}"}}})
    model = msgspec.structs.replace(linear_model(), provenance=provenance)
    with pytest.raises(EvenrankError, match="template"):
        to_ltr_plugin(model, {"group": "g"})


@pytest.mark.parametrize("clause", ["query_string", "simple_query_string"])
def test_a_clause_that_the_plugin_would_not_escape_goes_only_to_a_rescore(client, index, clause):
    features = FEATURES | {"title": {clause: {"query": "{{query}}", "fields": ["title"]}}}
    model = msgspec.structs.replace(linear_model(), provenance=Provenance(features))
    with pytest.raises(EvenrankError, match=r"'title'.*would not escape"):
        to_ltr_plugin(model, {"group": "tier"})
    body = fill({"query": QUERY, **to_rescore(model, {"group": "tier"})}, "c++ (senior red")
    assert client.search(index=index, body=body)["hits"]["hits"]


def test_categorical_features_are_exported(client, index):
    features = {"kind": {"field": "kind"}, "open": {"field": "open"}}
    table = Retriever(client, index, "tier", 100, QUERY, features).transform(
        pd.DataFrame({"query": [TEXT]})
    )
    values = [("kind", "a"), ("kind", "B b"), ("open", "1")]
    model = Model(
        feature_names=("engine_score", "kind", "open"),
        category_inputs=tuple(CategoryInput(name, (value,)) for name, value in values),
        provenance=Provenance(features),
        linear=Linear((0.5, 2.0, -3.0, 0.7), (1, 0.2, 0.3, 0.5), (1, 0.5, 0.5, 1)),
        calibration=Calibration((0, 1), (0.1, 0.9)),
    )
    expected = pd.Series(model.predict(model.features_of(table)), table["docno"])
    served = engine_scores(client, index, QUERY, **to_rescore(model))
    assert np.ptp(served - expected) < 1e-4 < 5 < np.ptp(expected)
