"""What `init` chooses, on indices that evenrank did not build, and on managed clusters."""

import hashlib
import json
import random
from pathlib import Path
from urllib.parse import urlsplit

import pandas as pd
import pytest

from indexer.connection import connect
from indexer.errors import EvenrankError
from reranker import Retriever, read_table
from reranker.config import load_settings
from reranker.engine import keys
from reranker.engine.hits import Hit, WindowReader
from reranker.engine.schema import Schema, engine_version
from reranker.features import Provenance
from reranker.proxy import running
from tests.proxy.support import send, shim_for

COUNT = 1200
SHUFFLED = random.Random(0).sample(range(COUNT), COUNT)


def gender(n):
    return "fm"[SHUFFLED[n] % 3 > 0]


# Each makes the value for document n, whose `_id` is n + 1.
FIELDS = {
    "copy": lambda n: str(n + 1),
    "number": lambda n: n + 1,
    "token": lambda n: hashlib.md5(str(n).encode()).hexdigest(),
    "gap": lambda n: str(n + 1) if n != 700 else None,
    "twice": lambda n: str(n + 1) if n != 700 else ["701", "x"],
    "repeat": lambda n: str(n + 1) if n != 700 else "3",
    "prefixed": lambda n: f"{'xy'[gender(n) == 'f']}{n:04}",
    "suffixed": lambda n: f"{n:04}-{gender(n).upper()}",
    "blocks": lambda n: n + 10_000 * (gender(n) == "f"),
    "email": lambda n: f"person{n}@example.org",
}


@pytest.fixture(scope="module")
def shop(client, new_index_name):
    """Make an index of two shards with some of FIELDS. Dynamic mapping makes them text."""

    def make(*fields, routed=False):
        name = new_index_name()
        mapping = {"properties": {"brand": {"type": "keyword"}}}
        body = {"settings": {"number_of_shards": 2, "number_of_replicas": 0}, "mappings": mapping}
        client.indices.create(index=name, body=body)
        lines = []
        for n in range(COUNT):
            document = {"title": "lamp", "gender": gender(n), "seller": f"s{n % 300}"}
            document |= {"brand": ["12", "007", None][n % 3], **{f: FIELDS[f](n) for f in fields}}
            action = {"_id": str(n + 1)} | ({"routing": "ab"[n == 700]} if routed else {})
            lines += [{"index": action}, document]
        assert not client.bulk(body=lines, index=name, refresh=True)["errors"]
        return name

    return make


@pytest.fixture(scope="module")
def index(shop):
    return shop("token", "number")


def initialised(evenrank, url, index, group="gender"):
    result = evenrank("init", "--index", index, "--group", group, "--url", url, "--force")
    assert result.code == 0, result.err
    return load_settings().index(index), result.err


def test_a_copy_of_the_id_is_the_best_key(evenrank, engine_url, index):
    settings, _ = initialised(evenrank, engine_url, index)
    assert (settings.key, "number" in settings.features) == ("number", False)
    assert initialised(evenrank, engine_url, index, "number")[0].key == "token.keyword"


def test_a_key_is_in_every_document_once(evenrank, engine_url, shop, monkeypatch):
    monkeypatch.setattr(keys, "SAMPLE_SIZE", 20)  # so that only the full check can tell
    monkeypatch.setattr(keys, "KEYS_AT_ONCE", 500)
    monkeypatch.setattr(keys, "_hides_groups", lambda *_: True)
    index = shop("gap", "twice", "repeat", "token", routed=True)
    assert initialised(evenrank, engine_url, index)[0].key == "token.keyword"


def test_a_key_never_reveals_the_group(evenrank, engine_url, shop):
    index = shop("prefixed", "suffixed", "blocks", "email", "token")
    assert initialised(evenrank, engine_url, index)[0].key == "token.keyword"


def test_many_groups_get_traffic_scope_and_a_bounded_cost(evenrank, engine_url, index):
    few, _ = initialised(evenrank, engine_url, index)
    assert (few.scope, few.max_cost) == ("query", None)
    many, said = initialised(evenrank, engine_url, index, "seller")
    assert (many.scope, many.max_cost) == ("traffic", 0.02)
    assert "300 groups" in said
    assert "300 groups" in Path("evenrank.toml").read_text()

    settings = load_settings()
    settings.server.port = 0
    exact = {
        "bool": {"should": [{"match_all": {}}, {"term": {"number": {"value": 7, "boost": 3}}}]}
    }
    with running(settings) as proxy:
        for draw in range(30):
            body = {"query": exact, "ext": {"evenrank": {"draw": draw}}}
            answer = send(proxy, f"/{index}/_search", body)
            assert (answer.ids[0], answer.status.startswith(("skipped", "degr"))) == ("7", False)


def test_the_groups_may_be_in_a_table(evenrank, engine_url, index):
    Path("owners.csv").write_text("id,owner\n" + "".join(f"{n},o{n % 20}\n" for n in range(COUNT)))
    Path("etc").mkdir()
    where = ["--url", engine_url, "--groups-from", "owners.csv", "--config", "etc/evenrank.toml"]
    assert evenrank("init", "--index", index, "--group", "owner", *where).code == 0
    settings = load_settings("etc/evenrank.toml").index(index)
    assert Path(settings.groups_from).samefile("owners.csv")
    assert (settings.key, settings.scope) == ("number", "traffic")


def test_a_keyword_is_a_categorical_feature(client, index):
    features = {"brand": {"field": "brand"}, "seller": {"field": "seller"}}
    pairs = pd.DataFrame({"query": "lamp", "docno": ["1", "2", "3"]})
    table = Retriever(client, index, "gender", features=features).describe(pairs)
    assert table.sort_values("docno")["brand"].fillna("?").tolist() == ["12", "007", "?"]
    assert Provenance.of(table).categories == ["brand", "seller"]
    for definition, problem in [
        ({"field": "gender"}, "the group itself"),
        ({"field": "brand", "transform": "log1p"}, "mapped as keyword"),
    ]:
        with pytest.raises(EvenrankError, match=problem):
            Retriever(client, index, "gender", features={"f": definition}).describe(pairs)


def test_hits_are_read_with_no_mapping_and_no_score():
    reader = WindowReader(Schema("shop"), ["g"], {"brand": {"field": "b"}, "n": {"field": "n"}})
    hits = [Hit(index="shop", score=None, fields={"b": ("x",), "n": (2,)}), Hit(index="shop")]
    window = reader.candidates(hits)
    assert pd.isna(window.scores).all()
    assert (window.features["brand"].tolist(), window.features["n"][0]) == (["x", None], 2)


@pytest.mark.parametrize("code", [403, 404])
def test_a_managed_cluster_need_only_answer_for_the_index(evenrank, engine_url, index, code):
    """Serverless services lack `GET /`, `_refresh` and an index's uuid; roles may forbid more."""

    def only_the_index(request):
        path = urlsplit(request.path).path
        allowed = [f"/{index}/{api}" for api in ("_search", "_mapping", "_field_caps")]
        return path not in allowed and (404 if path.startswith("/other") else code, b"{}")

    Path("judged.csv").write_text("query,docno,label\nlamp,1,1\n")
    with shim_for(engine_url) as shim:
        shim.before = only_the_index
        assert engine_version(connect(shim.url)) is None
        assert initialised(evenrank, shim.url, index)[0].key == "number"
        Path("evenrank.toml").write_text(
            Path("evenrank.toml").read_text().replace("= 100", "= 2000")
        )
        assert evenrank("features", "judged.csv", "--out", "t.csv").code == 0
        absent = evenrank("init", "--index", "other", "--group", "g", "--url", shim.url, "--force")
    assert (len(read_table("t.csv")), Provenance.beside("t.csv").engine) == (COUNT, None)
    assert "has no index 'other'" in absent.err


@pytest.mark.parametrize(("names", "said"), [(["f", "m"], "masked"), ([], "hidden")])
def test_a_masked_or_hidden_group_is_reported_as_that(evenrank, engine_url, index, names, said):
    buckets = [{"key": hashlib.sha256(n.encode()).hexdigest(), "doc_count": 9} for n in names]
    answer = {"_shards": {"failed": 0}, "timed_out": False}
    answer["aggregations"] = {"groups": {"buckets": buckets}}
    with shim_for(engine_url) as shim:
        shim.before = lambda sent: b'"groups"' in sent.body and (200, json.dumps(answer).encode())
        assert said in initialised(evenrank, shim.url, index)[1]


def test_a_default_pipeline_chooses_the_hits_and_hides_no_group(evenrank, client, engine_url, shop):
    index = shop("number")
    steps = [
        {"rename_field": {"field": "gender", "target_field": "other"}},
        {"truncate_hits": {"target_size": 3}},
    ]
    client.search_pipeline.put(id=index, body={"response_processors": steps})
    try:
        client.indices.put_settings(index=index, body={"index.search.default_pipeline": index})
        assert initialised(evenrank, engine_url, index)[0].key == "number"
        retriever = Retriever.from_settings(load_settings())
        table = retriever.transform(pd.DataFrame({"query": ["lamp"]}))
        own = client.search(index=index, q="title:lamp", size=100)["hits"]["hits"]
        assert len(retriever.groups_of(map(str, range(1, 11)))) == 10
    finally:
        client.search_pipeline.delete(id=index)
    assert table[["docno", "group", "score"]].to_numpy().tolist() == [
        [hit["_id"], hit["_source"]["other"], hit["_score"]] for hit in own
    ]
