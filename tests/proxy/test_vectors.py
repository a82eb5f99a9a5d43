"""Hybrid search, k-NN and retrievers.

The first tests run on an engine that has the feature, and skip elsewhere. The others stand in for
it, and check our requests against clients that are generated from the engines' specifications.
"""

import inspect
import json
import random

import pytest
from elasticsearch import Elasticsearch
from elasticsearch.dsl.query import Knn
from opensearch.protobufs.schemas import common_pb2
from opensearchpy import RequestError

from tests.proxy.conftest import MAPPING, generated_jobs
from tests.proxy.shapes import BY_CITY, Q
from tests.proxy.support import proxy_for, send

VECTOR = [0.5, 0.5]
KNN = {"field": "v", "query_vector": VECTOR}
FUSED = [{"standard": {"query": Q}}, {"knn": {**KNN, "k": 30, "num_candidates": 60}}]
NEAREST = {"knn": {"v": {"vector": VECTOR, "k": 30}}}
NORMALISED = {"phase_results_processors": [{"normalization-processor": {}}]}
ELASTICSEARCH = {
    "knn with no k": {"knn": KNN},
    "knn beside a query": {"knn": [{**KNN, "num_candidates": 20}], "query": Q},
    "knn as a query": {"query": {"bool": {"should": [{"knn": KNN}, Q]}}},
    "knn retriever": {"retriever": FUSED[1]},
    "rrf": {"retriever": {"rrf": {"retrievers": FUSED}}},
    "wide rrf": {"retriever": {"rrf": {"retrievers": FUSED, "rank_window_size": 30}}},
}
OPENSEARCH = {
    "k-NN": {"query": NEAREST},
    "hybrid": {"query": {"hybrid": {"queries": [Q, NEAREST]}}, "search_pipeline": NORMALISED},
    "deep hybrid": {
        "query": {"hybrid": {"queries": [Q, NEAREST], "pagination_depth": 50}},
        "search_pipeline": NORMALISED,
    },
}


@pytest.fixture(scope="module")
def vectors(client, new_index_name):
    """The index, and the searches that its engine understands."""
    index, rng = new_index_name(), random.Random(1)
    if client.info()["version"].get("distribution") == "opensearch":
        field, settings = {"type": "knn_vector", "dimension": 2}, {"index.knn": True}
    else:
        field, settings = {"type": "dense_vector", "dims": 2, "similarity": "l2_norm"}, {}
    mappings = {"properties": {**MAPPING["properties"], "v": field}}
    try:
        client.indices.create(index=index, body={"settings": settings, "mappings": mappings})
    except RequestError:
        pytest.skip("this engine has no vector search")
    for job in generated_jobs(80):
        docno = job.pop("_id")
        client.index(index=index, id=docno, body={**job, "v": [rng.random(), rng.random()]})
    client.indices.refresh(index=index)
    return index


@pytest.mark.parametrize("name", ELASTICSEARCH | OPENSEARCH)
def test_the_callers_scores_totals_and_facets_stay(name, engine_url, vectors):
    path, body = f"/{vectors}/_search", {**(ELASTICSEARCH | OPENSEARCH)[name], "aggs": BY_CITY}
    direct = send(engine_url, path, body)
    if direct.code != 200:
        pytest.skip("this engine, or its licence, does not have that search")
    with proxy_for(engine_url, {vectors: {"group": "gender"}}) as url:
        answer = send(url, path, body)
    assert "reason" not in answer.status
    assert [hit["_score"] for hit in answer.hits] == [hit["_score"] for hit in direct.hits]
    assert answer.json["hits"]["total"] == direct.json["hits"]["total"]
    assert answer.json["aggregations"] == direct.json["aggregations"]


def test_elasticsearchs_pinned_query_keeps_its_hits(engine_url, proxy, jobs):
    body = {"query": {"pinned": {"ids": ["job-9", "job-4"], "organic": Q}}}
    direct = send(engine_url, f"/{jobs}/_search", body)
    if direct.code != 200:
        pytest.skip("this engine has no pinned query")
    assert send(proxy, f"/{jobs}/_search", body).hits[:2] == direct.hits[:2]


@pytest.fixture
def sent_for(engine_url, shim, jobs, modelled):
    """Search through a stand-in that answers any vector search with a text search."""

    def search(body):
        costly = []

        def stand_in(request):
            if b"vector" in request.body or b"neural" in request.body:
                costly.append(json.loads(request.body))
                kept = {key: costly[-1][key] for key in ("size", "from") if key in costly[-1]}
                request.body = json.dumps({"query": Q, **kept}).encode()

        with proxy_for(shim.url, {jobs: modelled}) as url:
            shim.before = stand_in
            answer = send(url, f"/{jobs}/_search", body)
        assert "reason" not in answer.status
        assert len(costly) == 1  # so no model runs twice
        assert not {"docvalue_fields", "post_filter", "_source"} & costly[0].keys()
        return costly[0], answer

    return search


@pytest.mark.parametrize(
    ("name", "size", "k"),
    [
        ("knn with no k", 40, 10),
        ("knn beside a query", 40, 10),
        ("knn as a query", 40, 10),
        ("knn retriever", 40, 30),
        ("rrf", 10, 30),
        ("wide rrf", 30, 30),
    ],
)
def test_our_request_to_elasticsearch_keeps_its_defaults(name, size, k, sent_for):
    sent, answer = sent_for(ELASTICSEARCH[name])
    clauses = []
    json.loads(json.dumps(sent), object_hook=lambda o: clauses.append(o) or o)
    [knn] = [clause for clause in clauses if "query_vector" in clause]
    assert (sent["size"], knn["k"]) == (size, k)
    assert sent.keys() <= inspect.signature(Elasticsearch.search).parameters.keys()
    assert knn.keys() <= inspect.signature(Knn).parameters.keys()
    assert answer.json["ext"]["evenrank"].get("window", 40) == size


def test_k_never_exceeds_the_candidates(sent_for):
    assert sent_for({"knn": {**KNN, "num_candidates": 5}})[0]["knn"]["k"] == 5


@pytest.mark.parametrize(("name", "depth"), [("hybrid", 10), ("deep hybrid", 50)])
def test_our_request_to_opensearch_keeps_its_defaults(name, depth, sent_for):
    sent, _ = sent_for(OPENSEARCH[name])
    hybrid = sent["query"]["hybrid"]
    assert hybrid == {**OPENSEARCH[name]["query"]["hybrid"], "pagination_depth": depth}
    assert hybrid.keys() <= set(common_pb2.HybridQuery.DESCRIPTOR.fields_by_name)
    assert sent.keys() <= set(common_pb2.SearchRequestBody.DESCRIPTOR.fields_by_name)


@pytest.mark.parametrize("extra", [{"highlight": {"fields": {"title": {}}}}, {"from": 35}])
def test_a_neural_query_is_sent_once_and_as_it_was(extra, sent_for):
    query = {"bool": {"must": {"neural": {"v": {"query_text": "python", "model_id": "m"}}}}}
    sent, answer = sent_for({"query": query, **extra})
    assert (sent["query"], len(answer.hits)) == (query, 10)
