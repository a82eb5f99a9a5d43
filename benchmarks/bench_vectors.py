"""Fair k-NN and hybrid searches beside direct ones, on 100,000 generated documents. Needs Maven."""

from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from opensearchpy import helpers

from benchmarks.bench_serving import documents
from benchmarks.harness import EVENRANK, Row
from benchmarks.load import caller, free_port, listening, medians
from indexer.connection import connect
from tests.engines.servers.opensearch import OpenSearch

INDEX, COUNT, DIMENSIONS, TOPICS = "vectors", 100_000, 128, 200
FUSION = {"phase_results_processors": [{"normalization-processor": {}}]}
MAPPING = {
    "properties": {
        "id": {"type": "keyword"},
        "group": {"type": "keyword"},
        "vector": {
            "type": "knn_vector",
            "dimension": DIMENSIONS,
            "method": {"name": "hnsw", "engine": "lucene"},
        },
    }
}


def run(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    words = np.array(["".join(rng.choice(list("bcdfgklmnprtaiou"), 6)) for _ in range(20_000)])
    topics = rng.normal(size=(TOPICS, DIMENSIONS))
    with OpenSearch("2.19.1", ["opensearch-knn", "neural-search"], quick=False) as engine:
        load(engine.url, rng, words, topics)
        yield from measure(engine.url, rng, words, topics, folder)


def near_a_topic(rng: np.random.Generator, topics: np.ndarray) -> list[float]:
    return (topics[rng.integers(TOPICS)] + rng.normal(size=DIMENSIONS)).round(4).tolist()


def load(url: str, rng: np.random.Generator, words: np.ndarray, topics: np.ndarray) -> None:
    client = connect(url)
    settings = {"knn": True, "number_of_replicas": 0, "refresh_interval": -1}
    client.indices.create(index=INDEX, body={"settings": settings, "mappings": MAPPING})
    client.search_pipeline.put(id="fusion", body=FUSION)
    records = (
        {**record, "_id": record["id"], "vector": near_a_topic(rng, topics)}
        for record in documents(rng, words, COUNT, 24)
    )
    helpers.bulk(client, records, index=INDEX, request_timeout=600)
    client.indices.refresh(index=INDEX, request_timeout=600)


def measure(url, rng, words, topics, folder) -> Iterator[Row]:
    port, shown = free_port(), {"_source": {"excludes": ["vector"]}}
    (folder / "evenrank.toml").write_text(
        f'[cluster]\nurl = "{url}"\n[server]\nport = {port}\nadmin_port = 0\n'
        f'[indices.{INDEX}]\ngroup = "group"\nkey = "id"\n'
    )
    nearest = [
        {"knn": {"vector": {"vector": near_a_topic(rng, topics), "k": 100}}} for _ in range(500)
    ]
    texts = [{"match": {"body": " ".join(rng.choice(words[20:200], 2))}} for _ in nearest]
    hybrid = [
        {"hybrid": {"queries": pair, "pagination_depth": 100}}
        for pair in zip(texts, nearest, strict=True)
    ]
    with listening([EVENRANK, "serve", "--config", folder / "evenrank.toml"], port, folder):
        for what, queries, params in (
            ("k-NN, k = 100", nearest, ""),
            ("Hybrid, depth 100", hybrid, "?search_pipeline=fusion"),
        ):
            path = f"/{INDEX}/_search{params}"
            calls = {"ours": caller(port, path, True), "direct": caller(urlsplit(url).port, path)}
            took = medians(calls, [{"query": query, **shown} for query in queries], 1000, 500)
            yield Row(what, "HTTP", took["ours"], "direct", took["direct"], at_most=2)
