"""What stands for `{{query}}`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reranker.proxy.protocol.visit import Visit

ASKED, OTHER = {"match": {"title": "asked"}}, {"match": {"city": {"query": "other"}}}


def text_of(params, body):
    return Visit("jobs", params, body, {}).with_extensions_read(logged=False).text


@pytest.mark.parametrize(
    "query",
    [
        {"match": {"query": {"operator": "and", "query": "asked"}}},
        {"multi_match": {"fields": ["title"], "query": "asked"}},
        {"intervals": {"title": {"match": {"max_gaps": 1, "query": "asked"}}}},
        {"bool": {"should": [ASKED, OTHER]}},
        {"bool": {"must_not": OTHER, "filter": ASKED}},
        {"bool": {"filter": OTHER, "must": ASKED}},
        {"bool": {"must": [{"bool": {"filter": [OTHER]}}, ASKED]}},
        {"function_score": {"functions": [{"filter": OTHER}], "query": ASKED}},
    ],
)
def test_the_first_full_text_clause_that_scores(query):
    assert text_of({}, {"query": query}) == "asked"


@pytest.mark.parametrize(
    ("kind", "text", "words"),
    [
        ("query_string", "title:(nurse) AND ward:icu", "nurse icu"),
        (
            "query_string",
            '+"night shift"~2^3 OR nurs* -agency NOT (temp OR locum)',
            "night shift nurs",
        ),
        ("query_string", "pay:[10 TO 20] age:>=3 _exists_:ward name:/a.*/ nurse", "nurse"),
        ("query_string", r"c\+\+ full-time ORACLE && !intern", "c++ full-time ORACLE"),
        ("query_string", "-ward:icu nurse -title:(a b) aide", "nurse aide"),
        (
            "simple_query_string",
            '"fried eggs" +(salt | ham~1) -spam AND 3:1',
            "fried eggs salt ham AND 3:1",
        ),
    ],
)
def test_a_query_string_gives_only_its_words(kind, text, words):
    assert text_of({}, {"query": {kind: {"query": text}}}) == words
    assert kind != "query_string" or text_of({"q": text}, {}) == words


@given(st.text(alphabet='ab "\\():[]{}/+-!~^*<>|&'), st.sampled_from(["", "simple_"]))
def test_any_text_can_be_read(text, prefix):
    words = text_of({}, {"query": {f"{prefix}query_string": {"query": text}}})
    assert words.count("a") <= text.count("a")


EMBEDDED = {"field": "v", "query_vector_builder": {"text_embedding": {"model_text": "asked"}}}


@pytest.mark.parametrize(
    "body",
    [
        {"query": {"neural": {"v": {"query_text": "asked", "model_id": "m", "filter": OTHER}}}},
        {"query": {"neural_sparse": {"v": {"query_text": "asked"}}}},
        {"query": {"semantic": {"field": "v", "query": "asked"}}},
        {"query": {"sparse_vector": {"field": "v", "inference_id": "m", "query": "asked"}}},
        {"query": {"hybrid": {"queries": [{"neural": {"v": {"query_text": "asked"}}}, OTHER]}}},
        {"knn": {"filter": OTHER, **EMBEDDED}},
        {"retriever": {"rrf": {"retrievers": [{"knn": EMBEDDED}]}}},
        {"retriever": {"linear": {"query": "asked", "fields": ["title"]}}},
    ],
)
def test_a_semantic_clause_gives_its_text(body):
    assert text_of({}, body) == "asked"


def test_what_the_caller_states_comes_first():
    ubi = {"ubi": {"user_query": "ubi"}}
    assert text_of({"q": "q"}, {"ext": {**ubi, "evenrank": {"query": "ours"}}}) == "ours"
    assert text_of({"q": "q"}, {"ext": ubi}) == "ubi"
    assert text_of({"q": "q"}, {"query": ASKED}) == "q"
    assert text_of({}, {"query": {"term": {"city": "north"}}}) == ""
