"""Round the loop on a real engine: serve, click, `clicks`, `train`, serve the new model."""

import numpy as np
import pytest
from opensearchpy import helpers

from indexer import index_documents
from indexer.connection import connect
from reranker.config import load_settings
from reranker.features import Provenance
from reranker.proxy import running
from reranker.tables import feature_names, read_table
from tests.clicks.logs import event, query, write

TOPICS = [f"topic{i}" for i in range(8)]
PER_TOPIC = 16
SETTINGS = """
[cluster]
url = "{url}"
[server]
port = 0
[log]
{log}
[indices.{index}]
group = "maker"
window = 16
query = {{ match = {{ title = "{{{{query}}}}" }} }}
{more}
[indices.{index}.features]
title = {{ match = {{ title = "{{{{query}}}}" }} }}
quality = {{ field = "quality" }}
"""


@pytest.fixture(scope="module")
def products():
    """People click on quality, which the engine's score knows nothing about."""
    rng = np.random.default_rng(0)
    return {
        f"p{i}": {
            "id": f"p{i}",
            "sku": f"SKU-{i}",
            "title": TOPICS[i // PER_TOPIC] + " filler" * int(rng.integers(12)),
            "maker": "small" if i % 3 else "large",
            "quality": float(rng.random()),
        }
        for i in range(len(TOPICS) * PER_TOPIC)
    }


@pytest.fixture(scope="module")
def index(client, new_index_name, products):
    name = new_index_name()
    index_documents(client, products.values(), index=name, group="maker", id_field="id")
    return name


@pytest.fixture
def configure(engine_url, index, tmp_path):
    def write_settings(log="", more=""):
        text = SETTINGS.format(url=engine_url, index=index, log=log, more=more)
        (tmp_path / "evenrank.toml").write_text(text)
        return load_settings(tmp_path / "evenrank.toml")

    return write_settings


def search(application, index, topic, visitor, start=0, **ubi):
    body = {"query": {"match": {"title": topic}}, "from": start, "size": 5, "ext": {"ubi": ubi}}
    answer = application.search(index=index, body=body, preference=f"visitor-{visitor}")
    return answer["ext"], [hit["_source"] for hit in answer["hits"]["hits"]]


def first_page_quality(url, index, **ubi):
    pages = [search(connect(url), index, topic, 0, **ubi) for topic in TOPICS]
    return np.mean([hit["quality"] for _, hits in pages for hit in hits]), pages[0][0]


@pytest.mark.parametrize(
    ("destination", "id_field", "mode"),
    [("path", "id", ""), ("path", "id", 'constraint = "none"'), ("index", "sku", "shadow = true")],
)
def test_the_retrained_model_serves_what_people_click(
    evenrank, configure, index, new_index_name, client, products, destination, id_field, mode
):
    rng = np.random.default_rng(0)
    log, events_index = new_index_name(), new_index_name()
    ubi = {"object_id_field": "sku"} if id_field == "sku" else {}
    events = []
    with running(configure(f'{destination} = "{log}"', mode)) as url:
        application = connect(url)
        for visitor in range(64):
            topic = TOPICS[visitor % len(TOPICS)]
            ext, hits = search(application, index, topic, visitor, **ubi)
            query_id = ext["ubi"]["query_id"]
            hits += search(application, index, topic, visitor, 5, query_id=query_id, **ubi)[1]
            seen = rng.random(10) < 1 / np.sqrt(np.arange(1, 11))
            clicked = seen & (rng.random(10) < [hit["quality"] ** 2 for hit in hits])
            events += [event(query_id, hits[slot][id_field]) for slot in np.flatnonzero(clicked)]
        helpers.bulk(application, events, index=events_index, refresh=True)
        before, _ = first_page_quality(url, index, **ubi)

    if destination == "index":
        client.indices.refresh(index=log)
    source = [log] if destination == "path" else ["--ubi-index", log]
    done = evenrank("clicks", *source, "--ubi-index", events_index, "--out", "clicks.csv")
    assert f"72 searches: 680 results shown, {len(events)} clicked" in done.out
    assert "Skipped" not in done.out
    table = read_table("clicks.csv")
    by_id = {product[id_field]: product for product in products.values()}
    shown = [by_id[docno] for docno in table["docno"]]
    assert table["quality"].tolist() == pytest.approx([product["quality"] for product in shown])
    assert table["group"].tolist() == [product["maker"] for product in shown]

    assert evenrank("train", "clicks.csv", "--out", "model.json").code == 0
    with running(configure(more='model = "model.json"')) as url:
        after, ext = first_page_quality(url, index)
    assert ext["evenrank"]["model"]
    assert after > before + 0.15


def test_a_log_from_before_evenrank_gets_its_features_from_the_index(
    evenrank, configure, products, tmp_path
):
    configure()
    searches = [query("s", ["SKU-3", "SKU-1", "SKU-gone"], "topic0", object_id_field="sku")]
    write(tmp_path / "ubi.jsonl", [*searches, event("s", "SKU-1")])
    done = evenrank("clicks", "ubi.jsonl", "--out", "clicks.csv")
    assert "Skipped 1 query-document pairs with no features" in done.out
    table = read_table("clicks.csv")
    assert table["docno"].tolist() == ["SKU-1", "SKU-3"]
    assert table["group"].tolist() == ["small", "large"]
    assert feature_names(table) == ["engine_score", "title", "quality"]
    assert table["quality"].tolist() == pytest.approx(
        [products[p]["quality"] for p in ("p1", "p3")]
    )
    assert (table["title"] > 0).all()
    provenance = Provenance.beside("clicks.csv")
    assert provenance.definitions["quality"] == {"field": "quality"}
    assert provenance.engine


def test_a_missing_events_index_is_named(evenrank, engine_url, new_index_name):
    name = new_index_name()
    done = evenrank("clicks", "--ubi-index", name, "--url", engine_url, "--out", "clicks.csv")
    assert done.code == 1
    assert f"no index {name!r}" in done.err
