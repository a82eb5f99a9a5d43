"""Searches that need a model, or a module that no test engine has. A stand-in answers them.

tests/engines/test_vectors.py has those that real engines run.
"""

import json

import pytest

from tests.proxy.shapes import Q
from tests.proxy.support import proxy_for, send

KNN = {"knn": {"field": "v", "query_vector": [0.5, 0.5]}}
HIGHLIGHTED = {"highlight": {"fields": {"title": {}}}}
SEMANTIC_TEXT = {
    name: {"inference_id": "model", "model_settings": {"task_type": task}}
    for name, task in (("dense", "text_embedding"), ("sparse", "sparse_embedding"))
}


@pytest.fixture
def sent_for(engine_url, shim, jobs, modelled):
    """The one costly request that reaches an Elasticsearch 9, and the caller's answer."""
    costly = []

    def stand_in(request):
        if request.path == "/":
            return 200, b'{"version": {"number": "9.2.4"}}'
        if "inference_id" in request.path:
            found = send(engine_url, request.path, method="GET").json
            found[jobs]["mappings"] = {"properties": SEMANTIC_TEXT}
            return 200, json.dumps(found).encode()
        if any(word in request.body for word in (b"vector", b"neural", b"dense", b"sparse")):
            costly.append(json.loads(request.body))
            kept = {key: costly[-1][key] for key in ("size", "from") if key in costly[-1]}
            request.body = json.dumps({"query": Q, **kept}).encode()
        return None

    def search(body):
        shim.before = stand_in
        with proxy_for(shim.url, {jobs: modelled}) as url:
            answer = send(url, f"/{jobs}/_search", body)
        [sent] = costly  # so no model runs twice
        return sent, answer

    return search


@pytest.mark.parametrize(("options", "size"), [({}, 10), ({"rank_window_size": 30}, 30)])
def test_a_fusion_is_widened_only_to_its_own_window(options, size, sent_for):
    parts = [{"standard": {"query": query}} for query in (Q, KNN)]
    body = {"retriever": {"rrf": {"retrievers": parts, **options}}}
    sent, answer = sent_for(body)
    assert sent == {**body, "size": size}
    assert (answer.is_ranked, answer.json["ext"]["evenrank"]["window"]) == (True, size)


@pytest.mark.parametrize(
    ("query", "size"),
    [
        ({"match": {"dense": "python"}}, 10),
        ({"bool": {"should": [Q, {"semantic": {"field": "dense", "query": "python"}}]}}, 10),
        ({"multi_match": {"query": "python", "fields": ["title", "dense^2"]}}, 10),
        ({"match": {"sparse": "python"}}, 40),
        ({"semantic": {"field": "sparse", "query": "python"}}, 40),
        ({"neural": {"v": {"query_text": "python", "model_id": "m"}}}, 40),
    ],
)
def test_a_model_runs_once_and_finds_the_callers_own_matches(query, size, sent_for):
    """Elasticsearch looks for max(size, 10) neighbours in a dense field."""
    sent, answer = sent_for({"query": query, "size": 5, **HIGHLIGHTED})
    assert sent == {"query": query, "size": size, **HIGHLIGHTED}
    assert (answer.is_ranked, len(answer.hits)) == (True, 5)


def test_a_page_past_the_neighbours_is_the_engines_own(sent_for):
    body = {"query": {"match": {"dense": "python"}}, "from": 10}
    sent, answer = sent_for(body)
    assert (sent, answer.status) == (body, "skipped; reason=beyond_window")


def test_a_language_model_gets_the_callers_own_search(sent_for):
    query = {"neural": {"v": {"query_text": "python", "model_id": "m"}}}
    body = {"query": query, "ext": {"generative_qa_parameters": {"llm_question": "Who?"}}}
    sent, answer = sent_for(body)
    assert (sent, answer.status) == (body, "skipped; reason=generative")


def test_elasticsearchs_pinned_query_keeps_its_hits(engine, engine_url, proxy, jobs):
    engine.needs("search-business-rules")
    body = {"query": {"pinned": {"ids": ["job-9", "job-4"], "organic": Q}}}
    direct = send(engine_url, f"/{jobs}/_search", body)
    assert send(proxy, f"/{jobs}/_search", body).hits[:2] == direct.hits[:2]
