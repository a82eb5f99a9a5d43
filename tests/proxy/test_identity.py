"""Who is one visitor, and what is one search: for the draw, the split and the books."""

from collections import Counter
from threading import Event

import pytest

from reranker.impressions import read_impressions
from reranker.ledger.bookkeeper import Bookkeeper
from tests.proxy.support import proxy_for, send

CITIES = {"north": [4.9, 53.2], "south": [4.9, 51.4]}
CATEGORIES = {"north": 1234567890, "south": 1234567891}
HOURS = {"north": 12, "south": 18}
MAPPING = {"properties": {"seller": {"type": "keyword"}, "at": {"type": "geo_point"}}}
BY_POINTS = {"function_score": {"field_value_factor": {"field": "points"}}}
HALVES = {"default": 0.5, "none": 0.5}


def listings():
    for city, point in CITIES.items():
        for n in range(30):
            hour = f"2026-05-01T{HOURS[city]}:00:00"
            where = {"at": point, "category": CATEGORIES[city], "hour": hour}
            yield {"_id": f"{city}-{n}", "seller": f"{city}-{n // 10}", "points": 99 - n, **where}


@pytest.fixture(scope="module")
def shop(load):
    return load(listings(), MAPPING)


@pytest.fixture
def serve(engine_url, shop, tmp_path):
    """A proxy with books and a log. Its records can be read once it has stopped."""

    def proxy(*others, **settings):
        indices = {name: {"group": "seller", **settings} for name in (shop, *others)}
        tables = {"ledger": {"path": str(tmp_path)}, "log": {"path": str(tmp_path / "log")}}
        return proxy_for(engine_url, indices, server={"keyed_slice_seconds": 10**12}, **tables)

    proxy.served = lambda: [record.evenrank for record in read_impressions(tmp_path / "log")]
    return proxy


@pytest.fixture
def bookings(monkeypatch):
    """Each page that is sent to the books."""
    sent, book = [], Bookkeeper.book
    monkeypatch.setattr(Bookkeeper, "book", lambda self, one: (sent.append(one), book(self, one)))
    return sent


def search(url, index, only=None, params="", key=None, policy=None, **body):
    query = {"bool": {"must": BY_POINTS, "filter": only or []}}
    headers = {"X-Evenrank-Key": key, "X-Evenrank-Policy": policy}
    headers = {name: value for name, value in headers.items() if value}
    return send(url, f"/{index}/_search?{params}", {"query": query, **body}, headers=headers)


def test_a_preference_that_everyone_sends_is_no_visitor(serve, shop, bookings):
    with serve(scope="traffic", split=HALVES) as url:
        for n in range(80):
            search(url, shop, params="preference=Results", ext={"ubi": {"client_id": f"c{n}"}})
        for _ in range(2):
            search(url, shop, params="preference=Results", policy="default")
    *known, _, unknown = serve.served()
    arms = Counter(one.policy_name for one in known)
    assert 20 <= arms["none"] <= 60
    assert len({booking.draw for booking in bookings[:-2]}) == arms["default"]
    assert bookings[-1].most_showings > 100
    assert (len({one.visitor for one in known}), unknown.visitor) == (80, None)
    assert all(one.split == HALVES for one in known)


def test_a_visitor_who_sends_the_draw_back_is_still_booked_once(serve, shop, bookings):
    with serve(scope="traffic") as url:
        ours = search(url, shop, key="first").json["ext"]["evenrank"]
        for key in ("first", "another"):
            search(url, shop, key=key, ext={"evenrank": ours})
    assert [round(booking.most_showings) for booking in bookings] == [1, 1, 1000]


def test_each_index_has_a_split_of_its_own(serve, shop, load):
    other = load(listings(), MAPPING)
    with serve(other, split=HALVES) as url:
        pairs = Counter(
            tuple(
                search(url, index, key=str(n), size=1).headers["X-Evenrank-Policy"]
                for index in (shop, other)
            )
            for n in range(60)
        )
    assert len(pairs) == 4


def test_visitors_of_a_named_policy_take_part_in_an_experiment(serve, shop):
    policies = {"germany": {"depth": 5}, "lift": {}}
    with serve(policies=policies, split={"none": 0.5, "lift": 0.25}) as url:
        for n in range(40):
            for policy in ("germany", None, "lift"):
                search(url, shop, key=str(n), policy=policy, size=1)
    served = serve.served()
    named, unnamed, chosen = served[::3], served[1::3], served[2::3]
    assert {one.policy_name for one in named} == {"germany", "none"}
    assert all(one.assigned and one.split == {"germany": 0.5, "none": 0.5} for one in named)
    assert {one.policy["depth"] for one in named} == {5}
    for one, other in zip(named, unnamed, strict=True):
        assert (one.policy_name == "none") == (other.policy_name == "none")
    assert {(one.policy_name, one.assigned) for one in chosen} == {("lift", False)}


def near(city, metres=0):
    lon, lat = CITIES[city]
    return {"geo_distance": {"distance": "20km", "at": [lon, lat + metres / 111_000]}}


def in_category(city, _=0):
    return {"term": {"category": CATEGORIES[city]}}


def at_hour(city, seconds=0):
    hour = HOURS[city]
    bounds = {
        "gt": f"2026-05-01T{hour - 1:02}:30:{seconds:02}",
        "lt": f"2026-05-01T{hour:02}:30:00",
    }
    return {"range": {"hour": bounds}}


@pytest.mark.parametrize("only", [near, in_category, at_hour])
def test_two_searches_are_booked_apart_and_two_pages_together(only, serve, shop, bookings):
    with serve(scope="traffic", depth=20) as url:
        for city in CITIES:
            first = search(url, shop, only(city), key="one")
            for other in "abcde":  # who move the prices
                search(url, shop, only(city), key=other, size=20)
            rest = search(url, shop, only(city, 40), key="one", **{"from": 10, "size": 20})
            assert len(set(first.ids + rest.ids)) == 30
    north, north_later, south, south_later = (bookings[at].draw for at in (0, 6, 7, 13))
    assert north == north_later != south == south_later


def test_calls_with_one_query_and_other_candidates_are_booked_apart(serve, shop, bookings):
    with serve(scope="traffic") as url:
        for city in (*CITIES, "south"):
            candidates = [
                {"id": f"{city}{n}", "score": -n, "group": f"{city}{n}"} for n in range(9)
            ]
            call = {"query": "lamp", "candidates": candidates}
            send(url, f"/_evenrank/rerank/{shop}", call, headers={"X-Evenrank-Key": "one"})
    assert bookings[0].draw != bookings[1].draw == bookings[2].draw


@pytest.mark.parametrize("settings", [{}, {"shares": "matches"}, {"shadow": True}])
@pytest.mark.parametrize("order", [{}, {"sort": ["points"]}])
def test_the_log_counts_the_matches_as_the_caller(settings, order, shim, shop, tmp_path):
    indices = {shop: {"group": "seller", "window": 5, **settings}}
    tables = {"ledger": {"path": str(tmp_path)}, "log": {"path": str(tmp_path / "log")}}
    body = {
        "query": in_category("north"),
        "post_filter": {"range": {"points": {"gt": 74}}},
        **order,
    }
    with proxy_for(shim.url, indices, **tables) as url:
        shim.seen.clear()
        answer = send(url, f"/{shop}/_search", body, headers={"Authorization": "Basic Y2FsbGVy"})
    [record] = read_impressions(tmp_path / "log")
    matches = record.evenrank.matches
    assert matches.total == answer.json["hits"]["total"]["value"] == 25
    assert matches.groups == {"seller": {"north-0": 10, "north-1": 10, "north-2": 5}}
    counts = [request for request in shim.seen if b"evenrank:matches" in request.body]
    assert {request.headers["authorization"] for request in counts} == {"Basic Y2FsbGVy"}
    assert "aggregations" not in answer.json


def test_a_slow_count_holds_up_no_search_and_the_log_keeps_its_order(shim, shop, tmp_path):
    release = Event()
    tables = {"ledger": {"path": str(tmp_path)}, "log": {"path": str(tmp_path / "log")}}
    with proxy_for(shim.url, {shop: {"group": "seller"}}, **tables) as url:
        shim.before = lambda request: b"evenrank:matches" in request.body and not release.wait(20)
        ids = [search(url, shop).json["ext"]["ubi"]["query_id"] for _ in range(5)]
        release.set()
    records = list(read_impressions(tmp_path / "log"))
    assert [record.query_id for record in records] == ids
    assert [bool(record.evenrank.matches) for record in records] == [True] + [False] * 4
