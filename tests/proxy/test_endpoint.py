"""The rerank endpoint, for applications that retrieve for themselves."""

import pytest

from reranker.impressions import read_impressions
from tests.proxy.conftest import QUERY
from tests.proxy.support import proxy_for, send

TEXT = "python data"


@pytest.fixture(scope="module")
def candidates(engine_url, jobs):
    def hits(query):
        return send(engine_url, f"/{jobs}/_search?size=240", {"query": query}).hits

    scores = {
        f"secret_{field}": {hit["_id"]: hit["_score"] for hit in hits({"match": {field: TEXT}})}
        for field in ("title", "summary")
    }
    return [
        {
            "id": hit["_id"],
            "score": hit["_score"],
            "group": hit["_source"]["gender"],
            "features": {name: by_id.get(hit["_id"]) for name, by_id in scores.items()}
            | {"secret_votes": hit["_source"]["votes"]},
        }
        for hit in hits({"multi_match": {**QUERY["multi_match"], "query": TEXT}})[:50]
    ]


def test_it_gives_the_order_that_a_search_gives(proxy, jobs, candidates):
    query = {"multi_match": {**QUERY["multi_match"], "query": TEXT}}
    found = send(proxy, f"/{jobs}/_search?size=50", {"query": query})
    call = {"candidates": candidates, "draw": found.json["ext"]["evenrank"]["draw"]}
    answer = send(proxy, f"/_evenrank/rerank/{jobs}", call)
    assert (answer.status, answer.json["ids"]) == (found.status, found.ids)
    page = send(
        proxy, f"/_evenrank/rerank/{jobs}", {**call, "from": 38, "size": 4, "explain": True}
    )
    assert page.json == {**found.json["ext"]["evenrank"], "ids": found.ids[38:42]}
    assert send(proxy, f"/_evenrank/rerank/{jobs}", {"candidates": []}).json["ids"] == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": {}}, "lacks one of the configured"),
        ({"score": "high"}, "candidates[1].score"),
        ({"group": {"sex": "x"}}, "every configured attribute"),
        ({"id": "same"}, "same id"),
    ],
)
def test_a_mistake_is_explained_without_naming_a_feature(change, message, proxy, jobs, candidates):
    pair = [candidates[0] | {"id": "same"}, candidates[1] | change]
    answer = send(proxy, f"/_evenrank/rerank/{jobs}", {"candidates": pair})
    assert answer.code == 400
    assert message in answer.json["error"]["reason"]
    assert not any(word in answer.raw for word in (b"secret", b"gender"))


def listed(scores, groups):
    return [
        {"id": n, "score": s, "group": g}
        for n, (s, g) in enumerate(zip(scores, groups, strict=True))
    ]


def test_shares_of_the_matches_need_the_callers_counts(engine_url, jobs):
    path, call = (
        f"/_evenrank/rerank/{jobs}",
        {"candidates": listed(range(20, 0, -1), "a" * 10 + "b" * 10)},
    )
    with proxy_for(
        engine_url, {jobs: {"group": "gender", "shares": "matches", "explain": True}}
    ) as url:
        refused = send(url, path, call)
        answer = send(url, path, {**call, "matches": {"a": 700, "b": 300}, "explain": True})
    assert (refused.code, '"matches"' in refused.json["error"]["reason"]) == (400, True)
    exposure = [document["exposure"] for document in answer.json["explain"]["window"]]
    assert sum(exposure[10:]) / sum(exposure) == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("scores", "groups", "message"),
    [
        ([0.1, 0.2, 0.9], "aab", "distances"),
        ([3, 2, 1], [0.04, 0.5, 0.73], "derived"),
        ([3, 2, 1], ["2026-01-02", "2026-03-04", "2026-05-06"], "derived"),
    ],
)
def test_what_would_give_a_wrong_order_is_refused(scores, groups, message, engine_url, jobs):
    with proxy_for(engine_url, {jobs: {"group": "gender"}}) as url:
        answer = send(url, f"/_evenrank/rerank/{jobs}", {"candidates": listed(scores, groups)})
    assert (answer.code, message in answer.json["error"]["reason"]) == (400, True)


def test_pinned_candidates_keep_their_ranks(engine_url, jobs):
    call = {"candidates": listed([0, 9, 8, 7, 99, 5, 4, 3], "aaaaabbb"), "pin": [0, "4"]}
    with proxy_for(engine_url, {jobs: {"group": "gender", "depth": 5}}) as url:
        orders = [
            send(url, f"/_evenrank/rerank/{jobs}", {**call, "draw": draw}).json["ids"]
            for draw in range(10)
        ]
    assert {(order[0], order[4]) for order in orders} == {(0, 4)}
    assert any(order != sorted(order) for order in orders)


@pytest.mark.parametrize("allowed", [False, True])
def test_it_is_logged_only_if_the_operator_says_so(allowed, engine_url, jobs, candidates, tmp_path):
    log = {"path": str(tmp_path), "rerank_endpoint": allowed}
    with proxy_for(engine_url, {jobs: {"group": "gender"}}, log=log) as url:
        call = {"candidates": candidates, "query": TEXT, "from": 5, "size": 5}
        answer = send(url, f"/_evenrank/rerank/{jobs}", call).json
    records = list(read_impressions(list(tmp_path.iterdir())))
    found = [
        (r.query_id, r.user_query, r.evenrank.offset, r.query_response_hit_ids) for r in records
    ]
    assert found == [(answer.get("query_id"), TEXT, 5, answer["ids"])] * allowed
