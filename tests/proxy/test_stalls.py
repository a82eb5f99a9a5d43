"""Requests that once held up a worker, or made it grow. benchmarks/bench_strain.py times them."""

from fnmatch import fnmatchcase

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reranker.proxy.protocol import clauses, wire
from tests.proxy.support import ndjson, send


def test_no_more_query_syntax_is_read_than_one_text_may_hold(monkeypatch):
    read, words_of = [], clauses.words_of
    monkeypatch.setattr(
        clauses, "words_of", lambda text, kind: read.append(text) or words_of(text, kind)
    )
    for text, asked in (("a " * 5000, "a"), ("-a " * 3000, "")):
        read.clear()
        many = [{"simple_query_string": {"query": text}}] * 400
        assert clauses.asked_text({"bool": {"should": many}})[:1] == asked
        assert sum(map(len, read)) <= clauses.LONGEST_TEXT


@pytest.mark.parametrize(
    ("candidate", "rest", "message"),
    [
        ({"group": "a|" * 20_000}, {}, "length <= 1024"),
        ({"group": {"gender": ["x" * 150_000]}}, {}, "length <= 1024"),
        ({"group": ["a|" * 500] * 256}, {}, "50,000 times"),
        ({"id": "x" * 150_000}, {}, "length <= 1024"),
        ({}, {"matches": dict.fromkeys(map(str, range(20_000)), 1)}, "length <= 10000"),
    ],
)
def test_the_rerank_endpoint_refuses_what_is_past_its_limits(candidate, rest, message, proxy, jobs):
    features = dict.fromkeys(["secret_title", "secret_summary", "secret_votes"], 1)
    one = {"id": 1, "score": 1, "group": "a", "features": features, **candidate}
    answer = send(proxy, f"/_evenrank/rerank/{jobs}", {"candidates": [one], **rest})
    assert (answer.code, message in answer.json.get("error", {}).get("reason", "")) == (400, True)


@pytest.mark.parametrize(
    ("params", "body"),
    [("", {"sort": ["_score"] + ["sku"] * 40}), (f"filter_path=hits{',**.a' * 200}", {})],
)
def test_a_search_with_too_many_keys_or_filters_is_left_to_the_engine(params, body, proxy, jobs):
    answer = send(proxy, f"/{jobs}/_search?{params}", body)
    assert (answer.status, len(answer.hits)) == ("skipped; reason=too_complex", 10)


def test_so_is_a_batch_that_names_more_indices_than_a_url_can(proxy, jobs):
    named = [jobs, *(f"absent-{number}*" for number in range(500))]
    answer = send(proxy, "/_msearch", ndjson({"index": named}, {}))
    assert answer.status == "skipped; reason=too_complex"
    assert len(answer.json["responses"][0]["hits"]["hits"]) == 10


@given(st.text("ab", max_size=6), st.text("ab*", max_size=6))
def test_patterns_need_no_compiling(name, pattern):
    assert wire.fits(name, pattern) == fnmatchcase(name, pattern)
