"""A booster that LightGBM trained, scored by evenrank."""

from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from opensearchpy import helpers

from indexer.errors import EvenrankError
from reranker import load_model, read_table
from reranker.training import ImportedBooster
from tests.proxy.support import proxy_for, send

FEATURES = ["rating", "city", "unused", "years worked"]
CITIES = [f"city {number}" for number in range(12)]


def jobs(seed, rows=900):
    """Both kinds of feature have missing values, and `rating` is often exactly 0."""
    rng = np.random.default_rng(seed)
    city, rating, years = rng.integers(12, size=rows), *rng.normal(size=(2, rows))
    merit = np.sin(3 * city) + rating + years * (city % 2)
    table = pd.DataFrame({"qid": np.arange(rows) // 30, "docno": np.arange(rows)})
    table["group"] = rng.choice(["f", "m"], rows)
    table["rating"] = np.where(rng.random(rows) < 0.1, np.nan, rating.round(1))
    table["city"] = pd.Categorical.from_codes(np.where(rng.random(rows) < 0.1, -1, city), CITIES)
    table["unused"] = 1.0
    table["years worked"] = np.where(rng.random(rows) < 0.1 * seed, np.nan, years)
    return table.assign(label=(merit > 0.5).astype(int))


def trained(inputs, categorical="auto", **parameters):
    labels = jobs(0)["label"]
    data = lightgbm.Dataset(inputs, labels, group=[30] * 30, categorical_feature=categorical)
    usual = {"objective": "lambdarank", "verbosity": -1, "num_threads": 1, "num_leaves": 12}
    return lightgbm.train(usual | {"min_data_per_group": 5} | parameters, data, 10)


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"zero_as_missing": True},
        {"use_missing": False},
        {"objective": "regression"},
        {"objective": "binary", "sigmoid": 0.7},
        {"objective": "poisson"},
        {"objective": "binary", "boosting": "rf", "bagging_fraction": 0.6, "bagging_freq": 1},
        {"objective": "rank_xendcg", "boosting": "dart"},
    ],
    ids=str,
)
def test_the_command_keeps_lightgbms_scores(evenrank, parameters):
    booster, fresh = trained(jobs(0)[FEATURES], **parameters), jobs(1)
    booster.save_model("booster.txt")
    assert any(tree["num_cat"] for tree in booster.dump_model()["tree_info"])
    jobs(2).to_csv("table.csv", index=False)
    done = evenrank("train", "table.csv", "--from-lightgbm", "booster.txt", "--out", "model.json")
    assert done.code == 0, done.err
    assert "unused  the booster does not use it" in done.out
    fresh["city"] = fresh["city"].cat.rename_categories({"city 3": "never seen"})
    fresh.to_csv("fresh.csv", index=False)
    model = load_model("model.json")
    scores = model.predict(model.features_of(read_table("fresh.csv", features=model.feature_names)))
    assert_allclose(scores, booster.predict(fresh[FEATURES]), rtol=0, atol=1e-9)
    assert model.relevance(scores).mean() == pytest.approx(fresh["label"].mean(), abs=0.05)


@pytest.mark.parametrize("coding", ["ordered", "numbered categories", "codes", "array"])
def test_every_way_to_give_lightgbm_a_category(coding):
    def coded(table):
        codes = table["city"].cat.codes.where(table["city"].notna())
        if coding == "ordered":
            return table.assign(city=table["city"].cat.as_ordered())
        if coding == "numbered categories":
            return table.assign(city=table["city"].cat.rename_categories(range(120, 0, -10)))
        return table.assign(city=codes)

    def inputs(table):
        return coded(table)[FEATURES].to_numpy() if coding == "array" else coded(table)[FEATURES]

    booster = trained(inputs(jobs(0)), [1] if coding in ("codes", "array") else "auto")
    fitted = ImportedBooster(booster=booster).fit(coded(jobs(2)).set_axis([0] * 900))
    assert "city" in fitted.model_.categorical_features
    assert_allclose(fitted.predict(coded(jobs(1))), booster.predict(inputs(jobs(1))), atol=1e-9)


@pytest.mark.parametrize("versions", [["8.0", "9.0"], ["007", "8.10"], ["8.1", "8.10"]])
def test_categories_that_a_csv_turns_into_numbers_and_names_with_spaces(evenrank, versions):
    table = jobs(0).rename(columns={"city": "os version"})
    table["os version"] = pd.Categorical(np.array(versions)[(table["rating"] > 0).astype(int)])
    inputs = table[["os version", "years worked"]]
    trained(inputs).save_model("booster.txt")
    table.to_csv("table.csv", index=False)
    done = evenrank("train", "table.csv", "--from-lightgbm", "booster.txt", "--out", "model.json")
    if versions == ["8.1", "8.10"]:
        assert done.code == 1 and "'8.1', '8.10' apart" in done.err
        return
    model, expected = load_model("model.json"), trained(inputs).predict(inputs)
    assert model.categorical_features == {"os_version"}
    for frame in (table, read_table("table.csv"), pd.read_csv("table.csv")):
        assert_allclose(model.predict(model.features_of(frame)), expected, atol=1e-9)
    assert_allclose(model.predict({name: table[name].to_numpy() for name in inputs}), expected)


def test_the_proxy_serves_lightgbms_scores(client, engine_url, new_index_name, tmp_path):
    booster, fresh, index = trained(jobs(0)[FEATURES]), jobs(1, 60), new_index_name()
    ImportedBooster(booster=booster).fit(jobs(2)).model_.save(tmp_path / "model.json")
    kinds = {"rating": "double", "city": "keyword", "years_worked": "double", "group": "keyword"}
    properties = {name: {"type": kind} for name, kind in kinds.items()}
    client.indices.create(index=index, body={"mappings": {"properties": properties}})
    stored = fresh.rename(columns={"years worked": "years_worked"})[list(kinds)]
    documents = [{"_id": at, **row.dropna()} for at, row in stored.iterrows()]
    helpers.bulk(client, documents, index=index, refresh=True)
    settings = {
        "group": "group",
        "constraint": "none",
        "explain": True,
        "model": str(tmp_path / "model.json"),
        "features": {name: {"field": name} for name in kinds if name != "group"},
    }
    with proxy_for(engine_url, {index: settings}) as url:
        answer = send(
            url, f"/{index}/_search", {"size": 60, "ext": {"evenrank": {"explain": True}}}
        )
    expected = booster.predict(fresh[FEATURES])
    assert (np.diff(expected[list(map(int, answer.ids))]) <= 0).all()
    served = {
        int(one["id"]): one["score"] for one in answer.json["ext"]["evenrank"]["explain"]["window"]
    }
    assert_allclose([served[at] for at in range(60)], expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"objective": "multiclass", "num_class": 2}, "several classes"),
        ({"objective": "regression", "linear_tree": True}, "linear trees"),
        ({"objective": "regression", "reg_sqrt": True}, "cannot repeat exactly"),
        ({"min_data_in_leaf": 800}, "no split"),
    ],
)
def test_a_booster_whose_scores_cannot_be_kept_is_refused(parameters, message):
    with pytest.raises(EvenrankError, match=message):
        ImportedBooster(booster=trained(jobs(0)[FEATURES], **parameters)).fit(jobs(1))


def test_a_table_that_does_not_fit_the_booster_is_refused():
    table = jobs(0)
    with pytest.raises(EvenrankError, match="needs the feature 'rating'"):
        ImportedBooster(booster=trained(table[FEATURES])).fit(table.drop(columns="rating"))
    by_position = ImportedBooster(booster=trained(table[["rating"]].to_numpy()))
    with pytest.raises(EvenrankError, match=r"1 columns by position.*--feature"):
        by_position.fit(table)
    assert by_position.set_params(features=["rating"]).fit(table).score(table) > 0.6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[: len(text) // 3], "cut short"),
        (lambda text: text.replace("left_child=", "left_chilled=", 1), "damaged"),
        (lambda text: '{"learner": {}}', "it is an XGBoost model"),
        (lambda text: text.replace("\n", "\r\n"), None),
    ],
)
def test_files_as_they_arrive(tmp_path, change, message):
    path = Path(tmp_path, "booster.txt")
    path.write_bytes(change(trained(jobs(0)[FEATURES]).model_to_string()).encode())
    if message is None:
        assert len(ImportedBooster(booster=path).fit(jobs(1)).model_.trees) == 10
        return
    with pytest.raises(EvenrankError, match=message):
        ImportedBooster(booster=path).fit(jobs(1))
