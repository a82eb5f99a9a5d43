"""What stands for `{{query}}`."""

import pytest

from reranker.proxy.protocol.visit import Visit

ASKED, OTHER = {"match": {"title": "asked"}}, {"match": {"city": {"query": "other"}}}


def text_of(params, body):
    visit = Visit("jobs", params, body, {})
    visit.take_extensions(logged=False)
    return visit.text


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


def test_what_the_caller_states_comes_first():
    ubi = {"ubi": {"user_query": "ubi"}}
    assert text_of({"q": "q"}, {"ext": {**ubi, "evenrank": {"query": "ours"}}}) == "ours"
    assert text_of({"q": "q"}, {"ext": ubi}) == "ubi"
    assert text_of({"q": "q"}, {"query": ASKED}) == "q"
    assert text_of({}, {"query": {"term": {"city": "north"}}}) == ""
