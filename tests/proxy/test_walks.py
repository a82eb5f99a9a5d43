"""Sorts, cursors, top-ups, ties and pins: any paging gives one order, with every hit once."""

import random
from collections import Counter
from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reranker.core.distribution import seed_point
from tests.proxy.support import point_in_time, proxy_for, send

COUNT, WINDOW = 90, 20
KEYWORD = {"type": "keyword"}
MAPPING = {"properties": {"sku": KEYWORD, "g": KEYWORD, "in_stock": {"type": "boolean"}}}
SETUPS = {
    "window": {},
    "top-ups": {"shares": {"new": 0.3}},
    "top-ups by key": {"shares": "matches", "key": "sku"},
}
SORTS = {
    "tie-breaker": ["_score", {"sku": "asc"}],
    "newest next": ["_score", {"age": "asc"}, "sku"],
    "in stock first": [{"in_stock": "desc"}, "_score", "sku"],
    "the site's order": [{"coarse": "desc"}, "sku"],
}


def by(field):
    return {"function_score": {"field_value_factor": {"field": field}}}


QUERIES = {
    "distinct scores": by("points"),
    "a long tie": by("coarse"),
    "all tied": {"match_all": {}},
    "unknown to us": {"wrapper": {"query": "eyJtYXRjaF9hbGwiOnt9fQ=="}},  # match_all
}


@pytest.fixture(scope="module")
def shop(load):
    """New listings score lowest, so none reaches the window by its points."""
    rng = random.Random(3)
    documents = [
        {
            "_id": f"p{n:02}",
            "sku": f"p{n:02}",
            "g": rng.choice(["new", "New", "old", "old"]) if n > 40 else rng.choice(["old", "mid"]),
            "points": 200 - n,
            "coarse": 3 - (n > 3) - (n > 60),
            "age": rng.randrange(5),
            "in_stock": n % 7 != 0,
        }
        for n in range(COUNT)
    ]
    return load(documents, MAPPING, shards=2)


@pytest.fixture(scope="module")
def proxies(engine_url, shop):
    common = {"group": "g", "window": WINDOW, "depth": 6, "fair_sorts": ["coarse"]}
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(proxy_for(engine_url, {shop: common | setup}))
            for name, setup in SETUPS.items()
        }


def ours(draw, **options):
    return {"ext": {"evenrank": {"draw": draw, **options}}}


def walk(url, path, body, steps):
    """`steps` are (size, whether to go by cursor), repeated to the end of the hits."""
    hits = []
    for turn in range(COUNT + 1):
        size, by_cursor = steps[turn % len(steps)]
        where = {"search_after": hits[-1]["sort"]} if by_cursor and hits else {"from": len(hits)}
        answer = send(url, path, {**body, **where, "size": size})
        assert answer.is_ranked or answer.status.endswith("beyond_window")
        if not answer.hits:
            return hits
        hits += answer.hits
    raise AssertionError("the walk does not end")


@settings(max_examples=20)
@given(
    setup=st.sampled_from([*SETUPS]),
    query=st.sampled_from([*QUERIES]),
    sort=st.sampled_from([*SORTS]),
    pins=st.lists(st.sampled_from(["p00", "p02", "p08", "p19", "p45", "p70"]), max_size=3),
    draw=st.integers(0, 1000),
    steps=st.lists(st.tuples(st.integers(5, 30), st.booleans()), min_size=1, max_size=4),
)
def test_every_walk_gives_one_order(
    engine_url, proxies, shop, setup, query, sort, pins, draw, steps
):
    path, body = f"/{shop}/_search", {"query": QUERIES[query], "sort": SORTS[sort]}
    engine = send(engine_url, path, {**body, "size": COUNT}).hits
    body |= ours(draw, pin=pins)
    whole = send(proxies[setup], path, {**body, "size": COUNT}).hits
    assert walk(proxies[setup], path, body, steps) == whole
    assert sorted(hit["_id"] for hit in whole) == sorted(hit["_id"] for hit in engine)
    for hit, place in zip(whole, engine, strict=True):
        assert hit["_score"] == place["_score"]
        assert hit["sort"][-1] == hit["_source"]["sku"]
        if place["_id"] in pins:
            assert hit == place
        if sort == "in stock first":
            assert hit["_source"]["in_stock"] == place["_source"]["in_stock"]


@pytest.mark.parametrize("setup", SETUPS)
def test_a_point_in_time_walks_the_same_order(setup, engine, proxies, shop):
    opening = "_search/point_in_time" if engine.is_opensearch else "_pit"
    opened = send(proxies[setup], f"/{shop}/{opening}?keep_alive=1m").json
    body = {"query": by("points"), "sort": SORTS["tie-breaker"], **ours(7)}
    whole = send(proxies[setup], f"/{shop}/_search", {**body, "size": COUNT}).ids
    body["pit"] = {"id": opened.get("pit_id") or opened["id"], "keep_alive": "1m"}
    assert [hit["_id"] for hit in walk(proxies[setup], "/_search", body, [(7, True)])] == whole
    assert whole != sorted(whole)


def test_a_point_in_time_finds_its_index_among_several(engine_url, client, shop, jobs):
    with proxy_for(engine_url, {shop: {"group": "g"}, jobs: {"group": "gender"}}) as url:
        pit = point_in_time(client, jobs)["id"]
        answer = send(url, "/_search", {"query": {"match": {"title": "java"}}, "pit": {"id": pit}})
    assert (answer.status, answer.json["pit_id"]) == ("fair", pit)


def test_a_cursor_that_is_no_hits_own_goes_on_from_where_the_engine_would(proxies, shop):
    path, body = f"/{shop}/_search", {"query": by("points"), "sort": ["_score", "sku"], **ours(1)}
    whole = send(proxies["window"], path, {**body, "size": 15}).ids
    assert send(proxies["window"], path, {**body, "search_after": [195.5, ""]}).ids == whole[5:]


@pytest.mark.parametrize("sort", [["_score", "_doc"], [{"in_stock": "desc"}, "_score"]])
def test_other_relevance_orders_are_fair(sort, proxies, shop):
    body = {"query": by("points"), "sort": sort}
    assert send(proxies["window"], f"/{shop}/_search", body).status == "fair"


def test_a_sort_that_the_visitor_chose_stays(engine_url, proxies, shop):
    for sort, status in ((["points"], "skipped; reason=sort"), (["points", "_score"], None)):
        answer = send(proxies["top-ups"], f"/{shop}/_search", {"sort": sort})
        assert answer.hits == send(engine_url, f"/{shop}/_search", {"sort": sort}).hits
        assert status in (None, answer.status)


def test_a_tie_breaker_that_states_a_preference_still_orders_each_group(proxies, shop):
    for draw in range(5):
        body = {"query": by("coarse"), "sort": SORTS["newest next"], "size": WINDOW, **ours(draw)}
        shown = [hit["_source"] for hit in send(proxies["window"], f"/{shop}/_search", body).hits]
        for group in ("old", "mid"):
            keys = [(-hit["coarse"], hit["age"]) for hit in shown if hit["g"] == group]
            assert keys == sorted(keys)


@pytest.fixture(scope="module")
def rated(load):
    """Few documents have a rating, and many tie on `sold`."""
    documents = [
        {
            "_id": n,
            "id": n,
            "g": "ab"[n % 3 == 0],
            "points": 100 - n,
            "sold": int(n < 2),
            "brand": n % 30,
            "at": {"lat": 52, "lon": 4 + n / 1000},
            "rating": 5 - n / 20 if n % 8 == 7 else None,
        }
        for n in range(COUNT)
    ]
    types = {"g": KEYWORD, "rating": {"type": "float"}, "at": {"type": "geo_point"}}
    return load(documents, {"properties": types}, shards=2)


@pytest.fixture(scope="module")
def rated_proxy(engine_url, rated):
    settings = {"group": "g", "window": WINDOW, "depth": 15, "fair_sorts": ["sold:desc"]}
    with proxy_for(engine_url, {rated: settings}) as url:
        yield url


@pytest.mark.parametrize(
    "body",
    [
        {"sort": [{"rating": "desc"}, "_score", "id"]},
        {"sort": ["_score", {"rating": "desc"}, "id"]},
        {"query": by("points"), "min_score": 50, "sort": [{"sold": "desc"}, "id"]},
        {"query": by("points"), "sort": [{"sold": "desc"}, "_score", "id"]},
    ],
)
def test_missing_values_and_floors_lose_no_hit(body, engine_url, rated_proxy, rated):
    path = f"/{rated}/_search"
    engine = send(engine_url, path, {**body, "size": COUNT}).ids
    hits = [hit["_id"] for hit in walk(rated_proxy, path, body | ours(3), [(9, True)])]
    assert sorted(hits) == sorted(engine)
    if body["sort"][0] == "_score" or ("min_score" not in body and "query" in body):
        assert set(hits[:WINDOW]) == set(engine[:WINDOW])  # the tie-breaker chose the window


def test_only_the_named_direction_is_the_sites_order(rated_proxy, rated):
    answer = send(rated_proxy, f"/{rated}/_search", {"sort": [{"sold": "asc"}]})
    assert answer.status == "skipped; reason=sort"


@pytest.mark.parametrize("explain", [False, True])
def test_a_rescore_that_lowers_scores_keeps_its_hits_ahead(explain, engine_url, rated_proxy, rated):
    lowering = {"rescore_query": {"match_all": {"boost": 0.001}}, "score_mode": "multiply"}
    body = {"query": by("points"), "rescore": {"query": lowering}, "explain": explain}
    direct, answer = (send(url, f"/{rated}/_search", body) for url in (engine_url, rated_proxy))
    assert answer.is_ranked
    assert [hit["_score"] for hit in answer.hits] == [hit["_score"] for hit in direct.hits]
    assert len(set(answer.ids) & set(direct.ids)) >= 7


@pytest.mark.parametrize(
    "extra",
    [
        {"collapse": {"field": "brand"}, "min_score": 60, "sort": [{"rating": "desc"}, "_score"]},
        {"sort": ["_score", "id"], "search_after": [95, 5]},
    ],
)
def test_the_summary_is_that_of_the_callers_own_page(extra, engine_url, rated_proxy, rated):
    body = {"query": by("points"), **extra}
    direct, answer = (send(url, f"/{rated}/_search", body) for url in (engine_url, rated_proxy))
    assert answer.is_ranked
    assert {**answer.json["hits"], "hits": 0} == {**direct.json["hits"], "hits": 0}


def test_a_visitor_who_moves_keeps_the_draw(rated_proxy, rated):
    def draw(point):
        body = {"query": {"geo_distance": {"distance": "50km", "at": point}}}
        return send(rated_proxy, f"/{rated}/_search?preference=v", body).json["ext"]["evenrank"]

    assert draw([4.1, 52]) == draw([4.1001, 52]) == draw("52,4.1002")


def test_a_pinned_score_stays_with_its_hit(engine_url, proxies, shop):
    pinned = {"constant_score": {"filter": {"ids": {"values": ["p33"]}}, "boost": 1.7e38}}
    query = {"dis_max": {"queries": [pinned, by("points")]}}
    [first] = send(engine_url, f"/{shop}/_search", {"query": query, "size": 1}).hits
    for draw in range(8):
        answer = send(proxies["top-ups"], f"/{shop}/_search", {"query": query, **ours(draw)})
        assert answer.hits[0] == first
        assert max(hit["_score"] for hit in answer.hits[1:]) <= 200


@pytest.mark.parametrize(
    "policy",
    [{"shares": {"new": 0.1}}, {"shares": "matches", "constraint": "demographic_parity"}],
)
def test_a_group_below_the_window_gets_its_share(policy, shim, load):
    documents = [
        {"g": "new" if n >= 300 and n % 7 == 0 else "old", "points": 2000 - n} for n in range(1000)
    ]
    index, seen = load(documents, MAPPING, shards=2), Counter()
    with proxy_for(shim.url, {index: {"group": "g", **policy}}) as url:
        for seed in sorted(range(100_000), key=seed_point)[500::1000]:  # evenly spaced draws
            answer = send(url, f"/{index}/_search", {"query": by("points"), **ours(f"{seed:016x}")})
            assert answer.status == "fair"
            for rank, hit in enumerate(answer.hits):
                seen[hit["_source"]["g"]] += 1 / np.log2(rank + 2)
        shim.seen.clear()
        mixed = {"bool": {"must": by("points"), "filter": {"range": {"points": {"lt": 1700}}}}}
        send(url, f"/{index}/_search", {"query": mixed})
    assert 0.09 <= seen["new"] / seen.total() <= 0.11
    assert sum(request.is_window for request in shim.seen) == 1  # no group was short


@pytest.mark.parametrize("sort", [[], ["_score", "sku"]])
def test_ties_that_overflow_the_window_all_take_turns(sort, engine_url, load):
    documents = [{"_id": n, "sku": f"{n:04}", "g": "ab"[n % 3 == 0]} for n in range(1036)]
    index, seen = load(documents, MAPPING, shards=2), Counter()
    with proxy_for(engine_url, {index: {"group": "g"}}) as url:
        for draw in range(100):
            body = {"size": 100, "_source": False, "sort": sort, **ours(draw)}
            seen.update(send(url, f"/{index}/_search", body).ids)
    # Each is expected ten times, and by chance one or two may be missed.
    assert len(seen) > 1030
    assert max(seen.values()) < 35


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ({"origin": "2026-12-01T10:00:00Z"}, {"origin": "2026-12-01T10:00:07Z"}),
        ({"origin": 1796119200000}, {"origin": 1796119207000}),
        ({"origin": "now-7s"}, {"origin": "now"}),
    ],
)
def test_a_moving_origin_does_not_change_the_draw(first, later, proxy, jobs):
    def draw(origin, words="python", until="2027-01-01 10:00:00.123"):
        recent = {"range": {"posted": {"lte": until.replace(" ", "T")}}}
        query = {"bool": {"must": {"match": {"title": words}}, "filter": recent}}
        decay = {
            "function_score": {"query": query, "gauss": {"posted": {**origin, "scale": "90d"}}}
        }
        answer = send(proxy, f"/{jobs}/_search?preference=visitor", {"query": decay})
        return answer.json["ext"]["evenrank"]["draw"]

    assert draw(first) == draw(later, until="2027-01-01 10:00:07.456") != draw(first, "java")
