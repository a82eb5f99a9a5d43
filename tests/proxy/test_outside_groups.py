"""Groups from `groups_from` and `derived`, through the proxy."""

import json
import subprocess
import sys
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from indexer.errors import EvenrankError
from reranker.impressions import read_impressions
from tests.proxy.support import ndjson, proxy_for, send
from tests.proxy.test_operations import eventually

COUNT = 200
LAMPS = {"query": {"match": {"title": "lamp"}}}
AGE = {"field": "listed", "ranges": {"new": {"gte": "now-30d"}, "old": {"lt": "now-30d"}}}
DISCOUNTS = [1, 0.6309, 0.5, 0.4307, 0.3869, 0.3562, 0.3333, 0.3155, 0.3010, 0.2891]


def owner(number):
    return "marker-low" if number % 40 >= 20 else "marker-high"


@pytest.fixture(scope="module")
def shop(load):
    """Listing n is the nth best match. The last tenth are new."""
    now = datetime.now(UTC)
    listings = [
        {
            "_id": str(number),
            "sku": str(number),
            "serial": 1000 + number,
            "title": "lamp" + " filler" * number,
            "listed": now - timedelta(days=3 if number >= 0.9 * COUNT else 300),
        }
        for number in range(COUNT)
    ]
    return load(listings, {"properties": {"sku": {"type": "keyword"}}})


@pytest.fixture
def owners(tmp_path):
    path = tmp_path / "owners.csv"
    path.write_text("id,owner\n" + "".join(f"{n},{owner(n)}\n" for n in range(COUNT)))
    return str(path)


def share(proxy, index, is_member, draws=100):
    seen = Counter()
    for draw in range(draws):
        answer = send(proxy, f"/{index}/_search", {**LAMPS, "ext": {"evenrank": {"draw": draw}}})
        assert answer.status == "fair"
        for docno, attention in zip(answer.ids, DISCOUNTS, strict=True):
            seen[is_member(int(docno))] += attention
    return seen[True] / seen.total()


@pytest.mark.parametrize(("source", "key"), [("table", "sku"), ("index", "serial")])
def test_outside_groups_are_fair_and_reach_neither_callers_nor_the_index(
    shim, load, shop, owners, tmp_path, source, key
):
    restricted = load({"_id": str(n), "owner": owner(n)} for n in range(COUNT))
    index = {"group": "owner", "window": 40, "key": key}
    index["groups_from"] = owners if source == "table" else {"index": restricted}
    index["shares"] = {"marker-low": 0.5, "marker-high": 0.5}
    index["policies"] = {"narrow": {"window": 10}}  # short of a group, so it would be topped up
    log = {"path": str(tmp_path / "log")}
    with proxy_for(shim.url, {shop: index}, log=log) as proxy:
        assert share(proxy, shop, lambda n: owner(n) == "marker-low") == pytest.approx(0.5, abs=0.1)
        asking = {**LAMPS, "profile": True, "explain": True, "fields": ["*"]}
        asking["ext"] = {"evenrank": {"explain": True}}
        candidates = [{"id": n, "score": 100 - n} for n in range(40)]
        answers = [
            send(proxy, f"/{shop}/_search", asking),
            send(proxy, f"/{shop}/_search", LAMPS, headers={"X-Evenrank-Policy": "narrow"}),
            send(proxy, f"/{shop}/_search", {**LAMPS, "sort": ["serial"]}),
            send(proxy, f"/{shop}/_search", {"query": {"no_such_query": {}}}),
            send(proxy, f"/{shop}/_msearch", ndjson({}, LAMPS, {}, {**LAMPS, "from": 10})),
            send(proxy, f"/_evenrank/rerank/{shop}", {"candidates": candidates, "size": 10}),
        ]
    assert [answer.code for answer in answers] == [200, 200, 200, 400, 200, 200]
    assert answers[-1].status == "fair"
    assert not any("marker" in f"{answer.headers}{answer.raw}" for answer in answers)
    to_the_shop = [f"{r.path}{r.headers}{r.body}" for r in shim.seen if restricted not in r.path]
    assert not any("marker" in request or "owner" in request for request in to_the_shop)
    window = next(read_impressions(log["path"])).evenrank.window
    assert window.groups == {"owner": [owner(int(docno)) for docno in window.ids]}


def test_only_an_operator_may_rerank_ids_whose_groups_are_looked_up(
    engine_url, shop, owners, monkeypatch
):
    monkeypatch.setenv("EVENRANK_ADMIN_TOKEN", "the-token")
    call = {"candidates": [{"id": n, "score": 100 - n} for n in range(2)]}
    path, stranger = f"/_evenrank/rerank/{shop}", {"X-Forwarded-For": "192.0.2.1"}
    with proxy_for(engine_url, {shop: {"group": "owner", "groups_from": owners}}) as proxy:
        for token, code in (("", 403), ("another", 403), ("the-token", 200)):
            answer = send(
                proxy, path, call, headers=stranger | {"Authorization": f"Bearer {token}"}
            )
            assert answer.code == code
            assert (b"EVENRANK_ADMIN_TOKEN" in answer.raw) == (code == 403)
        assert send(proxy, path, call).code == 200
        assert send(proxy, f"/{shop}/_search", LAMPS, headers=stranger).status == "fair"


@pytest.mark.parametrize(
    ("keys", "problem"),
    [({"protected": ["marker-lwo"]}, "Did you mean"), ({"shares": "matches"}, "groups_from")],
)
def test_what_outside_groups_cannot_do_is_refused_at_the_start(
    engine_url, shop, owners, keys, problem
):
    index = {"group": "owner", "groups_from": owners, **keys}
    with pytest.raises(EvenrankError, match=problem), proxy_for(engine_url, {shop: index}):
        pass


@pytest.mark.parametrize("shares", ["matches", {"new": 0.1, "old": 0.9}])
def test_new_listings_below_the_window_get_their_share(engine_url, shop, shares):
    index = {"group": "age", "derived": {"age": AGE}, "window": 40, "shares": shares}
    if shares == "matches":  # or so small a group is evened only over many searches
        index["constraint"] = "demographic_parity"
    with proxy_for(engine_url, {shop: index}) as proxy:
        assert share(proxy, shop, lambda n: n >= 0.9 * COUNT) == pytest.approx(0.1, abs=0.03)


def test_every_worker_takes_new_groups_and_keeps_them_if_the_next_are_bad(
    engine_url, shop, owners, tmp_path
):
    (tmp_path / "evenrank.toml").write_text(
        f'[cluster]\nurl = "{engine_url}"\n[server]\nport = 0\nworkers = 2\ndeadline = 20\n'
        f'[indices.{shop}]\ngroup = "owner"\ngroups_from = "owners.csv"\nexplain = true\n'
    )
    (tmp_path / "scratch").mkdir()
    command = [
        "env",
        f"TMPDIR={tmp_path / 'scratch'}",
        sys.executable,
        "-m",
        "reranker.cli",
        "serve",
    ]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE) as process:
        try:
            started = json.loads(next(line for line in process.stderr if b'"url"' in line))

            def owners_of_the_best():
                body = {**LAMPS, "ext": {"evenrank": {"explain": True}}}
                answers = [send(started["url"], f"/{shop}/_search", body) for _ in range(12)]
                windows = [
                    answer.json["ext"]["evenrank"]["explain"]["window"] for answer in answers
                ]
                return {window[0]["groups"]["owner"] for window in windows}

            assert owners_of_the_best() == {"marker-high"}
            Path(owners).write_text("id,owner\n0,sold\n1,kept\n")
            assert send(started["admin"], "/reload").code == 200
            eventually(lambda: owners_of_the_best() == {"sold"})
            Path(owners).write_text("id,owner\n0,a\n0,b\n")
            refused = send(started["admin"], "/reload")
            assert (refused.code >= 400, b"different groups" in refused.raw) == (True, True)
            assert owners_of_the_best() == {"sold"}
        finally:
            process.terminate()
    assert not list((tmp_path / "scratch").glob("evenrank-groups-*"))
