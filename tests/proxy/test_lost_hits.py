"""Walks that have lost hits, and summaries that have differed from the engine's."""

import json
import random
from base64 import b64encode

import pytest
from opensearchpy import helpers

from tests.proxy.support import point_in_time, proxy_for, send
from tests.proxy.trouble import eventually

KEYWORD = {"type": "keyword"}
MAPPING = {"properties": {"sku": KEYWORD, "g": KEYWORD, "title": {"type": "text"}}}
BY_SOLD = {"function_score": {"field_value_factor": {"field": "sold"}}}
STEADY = {"keyed_slice_seconds": 10**12}  # no draw ends between two pages
SORTED = {"query": BY_SOLD, "sort": ["_score", "sku"]}


def listings(count, **fixed):
    rng = random.Random(count)
    for n in range(count):
        sku, sold = f"p{n:04}", rng.randrange(1, 30)
        own = {"g": "ab"[rng.random() < 1 - sold / 35], "sold": sold, "price": rng.randrange(1000)}
        yield {"_id": sku, "sku": sku, "title": "lamp", **own, **fixed}


def by_position(seen):
    return {"from": len(seen)}


def by_sort(seen):
    return {"search_after": seen[-1]["sort"]}


def walk(url, path, body, paging=by_position, after_first_page=None, key="visitor"):
    seen = []
    for _ in range(60):
        page = {"size": 50, **body, **(paging(seen) if seen else {})}
        hits = send(url, path, page, headers={"X-Evenrank-Key": key}).hits
        if not hits:
            return sorted(hit["_id"] for hit in seen)
        if after_first_page and not seen:
            after_first_page()
        seen += hits
    raise AssertionError("the walk does not end")


@pytest.fixture(scope="module")
def shop(load):
    return load(listings(300), MAPPING, shards=2)


@pytest.fixture(scope="module")
def served(engine_url, shop, tmp_path_factory):
    policies = {"matches": {"shares": "matches"}}
    settings = {"group": "g", "fair_sorts": ["sold"], "policies": policies}
    ledger = {"path": str(tmp_path_factory.mktemp("books"))}
    with proxy_for(engine_url, {shop: settings}, server=STEADY, ledger=ledger) as url:
        yield url


@pytest.fixture
def serve(engine_url, tmp_path):
    def proxy(index, url=engine_url, **settings):
        tables = {"server": STEADY, "ledger": {"path": str(tmp_path)}}
        return proxy_for(url, {index: {"group": "g", **settings}}, **tables)

    return proxy


def test_a_bare_range_which_the_engine_may_list_in_two_orders(engine_url, client, load, serve):
    index = load(listings(1500), MAPPING)
    client.indices.forcemerge(index=index, max_num_segments=1)
    client.indices.refresh(index=index)
    path, plain = f"/{index}/_search", {"query": {"range": {"price": {"gte": 200}}}, "size": 100}
    facets = {"aggs": {"g": {"terms": {"field": "g"}}}, "track_total_hits": False}
    for settings in ({}, {"shares": "matches"}):
        with serve(index, **settings) as url:
            for body in (plain, plain | facets):
                assert walk(url, path, body) == walk(engine_url, path, body)


@pytest.mark.parametrize("first", ["_score", "sold"])
def test_a_cursor_built_from_the_hits_own_fields(first, engine_url, served, shop):
    def by_fields(seen):
        hit = seen[-1]
        return {"search_after": [{**hit, **hit["_source"]}[first], hit["_id"]]}

    path, body = (
        f"/{shop}/_search",
        {"query": BY_SOLD, "sort": [{first: "desc"}, "sku"], "size": 13},
    )
    assert walk(served, path, body, by_fields) == walk(engine_url, path, body, by_fields)


@pytest.mark.parametrize("start", [10, 95, 200])
def test_the_previous_page(start, served, shop):
    def page(**body):
        return send(served, f"/{shop}/_search", SORTED | body, headers={"X-Evenrank-Key": "k"})

    earlier, later = page(**{"from": start - 10}), page(**{"from": start})
    back = page(sort=[{"_score": "asc"}, {"sku": "desc"}], search_after=later.hits[0]["sort"])
    assert (back.status, back.hits) == (earlier.status, earlier.hits[::-1])


def test_a_point_in_time_outlives_its_alias(client, load, serve, new_index_name):
    alias, old, new = new_index_name(), load(listings(150), MAPPING), load(listings(20), MAPPING)
    client.indices.put_alias(index=old, name=alias)
    with serve(alias) as url:

        def move():
            moved = [{"remove": {"index": old, "alias": alias}}]
            moved += [{"add": {"index": new, "alias": alias}}]
            client.indices.update_aliases(body={"actions": moved})
            eventually(lambda: send(url, f"/{new}/_search").is_ranked)

        body = {**SORTED, "size": 10, "pit": point_in_time(client, alias)}
        assert walk(url, "/_search", body, by_sort, move) == [f"p{n:04}" for n in range(150)]


def test_pages_do_not_depend_on_what_a_worker_has_seen(client, load, serve):
    index = load(listings(300, g="men"), MAPPING)
    with serve(index, shares={"women": 0.5}, explain=True) as url:
        groups = ["women"] * 10 + ["veteran| Women"] * 5
        late = [
            {"_id": f"z{n:02}", "sku": f"z{n:02}", "g": group, "sold": 1 + n // 10}
            for n, group in enumerate(groups)
        ]
        helpers.bulk(client, late, index=index, refresh=True)
        path = f"/{index}/_search"

        def show_it_the_value():
            send(url, path, {"query": {"ids": {"values": ["z14"]}}})

        seen = walk(url, path, {"query": BY_SOLD}, after_first_page=show_it_the_value)
        assert len(set(seen)) == len(seen) == 315
        report = send(url, path, {"query": BY_SOLD, "ext": {"evenrank": {"explain": True}}}).json
        assert "z14" in [hit["id"] for hit in report["ext"]["evenrank"]["explain"]["window"]]


def test_a_cluster_that_forbids_patterns_still_gets_its_top_ups(shim, load, serve):
    index = load([*listings(150, g="men"), {"_id": "z", "g": "Women", "sold": 1}], MAPPING)
    refusal = b"[regexp] queries cannot be executed when 'search.allow_expensive_queries' is set"
    with serve(index, shim.url, shares={"women": 0.5}) as url:
        shim.before = lambda request: b'"regexp"' in request.body and (400, refusal)
        assert "z" in send(url, f"/{index}/_search", {"query": BY_SOLD}).ids


def test_an_intersection_of_a_protected_group_is_topped_up(load, serve):
    late = [{"_id": f"z{n}", "g": "women", "age": "old", "sold": 1} for n in range(150)]
    index = load([*listings(150, g="men", age="old", sold=5), *late], MAPPING)
    policy = {"intersect": True, "protected": ["women"], "shares": "matches"}
    with serve(index, group=["g", "age"], **policy) as url:
        hits = send(url, f"/{index}/_search", {"query": BY_SOLD}).hits
    assert [hit["_source"]["g"] for hit in hits].count("women") == 5


@pytest.mark.parametrize("until", ["now", "2099-01-01T10:00:00"])
@pytest.mark.parametrize(
    ("key", "prefix", "shards"),
    [("sku", "", 2), (None, "id-", 2), (None, "id-", 1), ("sku", "id-", 2)],
    ids=["a copy of _id", "no key", "no key and one shard", "another key"],
)
def test_updates_that_move_no_hit_leave_a_walk_whole(
    key, prefix, shards, until, client, load, serve
):
    """As when views are counted. With a time of day in it, a search is named by its first hits."""
    documents = [one | {"_id": prefix + one["sku"]} for one in listings(300, day="2026-01-01")]
    index = load(documents, MAPPING, shards)
    listed = {"bool": {"filter": {"range": {"day": {"lt": until}}}}}
    body = {"query": listed, "sort": ["_score", "sku"]}

    def write_again():
        helpers.bulk(client, documents[:150], index=index, refresh=True)

    with serve(index, **({"key": key} if key else {})) as url:
        seen = walk(url, f"/{index}/_search", body, by_sort, write_again)
    assert seen == [one["_id"] for one in documents]


@pytest.mark.parametrize(
    "query",
    [BY_SOLD, {"wrapper": {"query": b64encode(json.dumps(BY_SOLD).encode()).decode()}}],
    ids=["quick", "safe"],
)
def test_new_matches_far_below_leave_the_shares_of_a_walk_alone(query, client, load, serve):
    index = load(listings(150), MAPPING)
    late = [{"_id": f"z{n}", "sku": f"z{n}", "g": "a", "sold": 0} for n in range(40)]

    def add():
        helpers.bulk(client, late, index=index, refresh=True)

    with serve(index, shares="matches") as url:
        seen = walk(url, f"/{index}/_search", SORTED | {"query": query}, by_sort, add)
    assert len(set(seen)) == len(seen) == 190


def test_only_the_first_page_of_a_draw_shuffles_a_tie(shim, client, load, serve):
    index = load(listings(400), MAPPING, shards=2)

    def page(**paging):
        shim.seen.clear()
        ids = send(url, f"/{index}/_search", paging, headers={"X-Evenrank-Key": "k"}).ids
        bodies = [request.body for request in shim.seen if b'"boost_mode"' in request.body]
        return ids, sum(b'"ids"' not in body for body in bodies)

    with serve(index, shim.url) as url:
        first, shuffles = page(size=100)
        assert shuffles == 1
        helpers.bulk(client, listings(400), index=index, refresh=True)
        assert page(size=100) == (first, 0)
        client.delete(index=index, id=first[0], refresh=True)
        later, shuffles = page(size=100)
    assert (len(set(later) - set(first)), len(set(later)), shuffles) == (1, 100, 1)


def test_documents_that_join_a_tie_in_the_middle_of_a_walk(client, load, serve):
    index, added = load(listings(400), MAPPING, shards=2), iter(range(1000))

    def add():
        skus = [f"z{next(added):04}" for _ in range(30)]
        late = [{"_id": sku, "sku": sku, "g": "a"} for sku in skus]
        helpers.bulk(client, late, index=index, refresh=True)

    with serve(index, policies={"so-that-there-is-a-store": {"scope": "traffic"}}) as url:
        for key in "abc":
            seen = walk(url, f"/{index}/_search", {"sort": ["_score", "sku"]}, by_sort, add, key)
            assert len(set(seen)) == len(seen) == client.count(index=index)["count"]


@pytest.mark.parametrize(
    "body",
    [
        {"suggest": {"s": {"text": "lamb", "term": {"field": "title"}}}},
        {**SORTED, "search_after": [20, "p0100"], "track_scores": True},
    ],
)
@pytest.mark.parametrize("unknown_to_us", [{}, {"verbose_pipeline": "false"}])
def test_the_summary_is_the_engines_own(body, unknown_to_us, engine_url, served, shop):
    path = f"/{shop}/_search?{'&'.join(map('='.join, unknown_to_us.items()))}"
    direct = send(engine_url, path, body)
    if direct.code != 200:
        pytest.skip("this engine does not know the parameter either")
    answer = send(served, path, body, headers={"X-Evenrank-Policy": "matches"})
    assert {**answer.json["hits"], "hits": len(answer.hits)} == {
        **direct.json["hits"],
        "hits": len(direct.hits),
    }
