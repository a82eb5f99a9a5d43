import random
import socket

import pandas as pd
import pytest
from opensearchpy import helpers

from indexer import index_documents
from reranker import Retriever
from reranker.features import Provenance
from reranker.training import DELTR
from tests.proxy.support import proxy_for, send, shim_for

WORDS = ["python", "java", "data", "cloud", "senior", "lead", "remote", "design", "sales"]
KEYWORD = {"type": "keyword"}
MAPPING = {
    "properties": {
        **dict.fromkeys(("sku", "gender", "age", "employer"), KEYWORD),
        "title": {"type": "text"},
        "summary": {"type": "text"},
        "typed": {"type": "completion"},
        "votes": {"type": "integer"},
        "salary": {"type": "double"},
        "posted": {"type": "date"},
        "city": {"type": "keyword", "store": True},
        "skills": {"type": "nested", "properties": {"name": {"type": "text"}}},
    }
}
FEATURES = {
    "secret_title": {"match": {"title": "{{query}}"}},
    "secret_summary": {"match": {"summary": "{{query}}"}},
    "secret_votes": {"field": "votes", "transform": "log1p"},
}
QUERY = {"multi_match": {"query": "{{query}}", "fields": ["title", "summary"]}}


def generated_jobs(count=240):
    """Group F's summaries are longer, so BM25 ranks them lower."""
    rng = random.Random(7)
    for number in range(count):
        gender = rng.choice(["group-f", "group-f", "group-m", "group-m", "group-m", None])
        padding = " filler" * (rng.randrange(5, 20) if gender == "group-f" else rng.randrange(6))
        job = {
            "sku": f"sku-{number}",
            "gender": gender,
            "age": rng.choice(["age-young", "age-old"]),
            "employer": rng.choice([None, *(f"employer-{n}" for n in range(30))]),
            "title": " ".join(rng.sample(WORDS, 3)) + padding,
            "summary": " ".join(rng.choices(WORDS, k=6)) + padding,
            "votes": rng.randrange(900) if number % 5 else None,
            "salary": rng.randrange(30, 90) + 0.5,
            "posted": f"2026-{rng.randrange(1, 13):02}-{rng.randrange(1, 28):02}",
            "city": rng.choice(["north", "south"]),
            "skills": [{"name": word} for word in rng.sample(WORDS, 2)],
        }
        yield {"_id": f"job-{number}", **job, "typed": f"{job['title'][:12]} {number}"}


@pytest.fixture(scope="session")
def load(client, new_index_name):
    """Build an index without the indexer, as an existing cluster would have it."""

    def build(documents, mapping=None, shards=1, name=None):
        name = name or new_index_name()
        settings = {"number_of_shards": shards, "number_of_replicas": 0}
        client.indices.create(index=name, body={"settings": settings, "mappings": mapping or {}})
        helpers.bulk(client, documents, index=name, refresh=True)
        return name

    return build


@pytest.fixture(scope="session")
def with_pipeline(engine_url, client, new_index_name):
    """Give an index a default search pipeline."""
    made = []

    def attach(index, pipeline):
        made.append(new_index_name())
        if send(engine_url, f"/_search/pipeline/{made[-1]}", pipeline, "PUT").code != 200:
            pytest.skip("this engine has no search pipelines")
        client.indices.put_settings(index=index, body={"index.search.default_pipeline": made[-1]})
        return made[-1]

    yield attach
    for name in made:
        send(engine_url, f"/_search/pipeline/{name}", method="DELETE")


@pytest.fixture(scope="session")
def jobs(load):
    return load(generated_jobs(), MAPPING, shards=3)


@pytest.fixture(scope="session")
def one_shard_jobs(load):
    return load(generated_jobs(), MAPPING)


@pytest.fixture(scope="session")
def indexed_jobs(client, new_index_name):
    """Built by the indexer, so its key is a copy of `_id`. Some hits carry `_ignored`."""
    name, lenient = new_index_name(), {"type": "integer", "ignore_malformed": True}
    properties = {**MAPPING["properties"], "level": lenient}
    mapping = {"settings": {"number_of_shards": 2}, "mappings": {"properties": properties}}
    documents = [{**job, "level": job["votes"] or "none"} for job in generated_jobs()]
    for document in documents:
        del document["_id"]
    index_documents(client, documents, index=name, group="gender", id_field="sku", mapping=mapping)
    return name


@pytest.fixture(scope="session")
def model_file(client, jobs, tmp_path_factory):
    retriever = Retriever(client, jobs, "gender", 40, QUERY, FEATURES)
    table = retriever.transform(pd.DataFrame({"query": WORDS}))
    table["label"] = table["secret_title"] + table["secret_votes"].fillna(0) / 3
    path = tmp_path_factory.mktemp("model") / "model.json"
    DELTR(gamma=0).fit(table, provenance=Provenance()).model_.save(path)
    return path


@pytest.fixture(scope="session")
def modelled(model_file):
    return {"group": "gender", "window": 40, "model": str(model_file), "features": FEATURES}


@pytest.fixture(scope="session")
def proxy(engine_url, jobs, modelled):
    with proxy_for(engine_url, {jobs: modelled}) as url:
        yield url


@pytest.fixture
def shim(engine_url):
    with shim_for(engine_url) as shim:
        yield shim


@pytest.fixture
def dead_url():
    with socket.socket() as held:  # bound, so that nobody else gets the port, but not listening
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"
