"""`scope = "traffic"` through real proxies, in front of a real engine."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import redis
from opensearchpy import helpers

from reranker.impressions import read_impressions
from reranker.ledger import replay
from tests.proxy.support import proxy_for, send, shim_for

WORDS = ["lamp", "desk", "sofa", "rug", "vase"]
ATTENTION = 1 / np.log2(np.arange(2, 12))
PAGE = ATTENTION.sum()
WINDOW = 30
TRAFFIC = {"group": "size", "scope": "traffic", "window": WINDOW, "key": "sku"}
SETTINGS = """
cluster.url = "{url}"
server = {{ port = 0, admin_port = 0, workers = 2, deadline = 60, keyed_slice_seconds = 999999999 }}
[indices.{index}]
group = "size"
scope = "traffic"
window = 30
[indices.{index}.policies.other]
tolerance = 0.1
"""


@pytest.fixture(scope="module")
def shop(client, new_index_name):
    """Each word matches 15 listings of small sellers, whose titles are longer, and 15 others."""
    name, keyword = new_index_name(), {"type": "keyword"}
    mapping = {"properties": {"sku": keyword, "size": keyword, "title": {"type": "text"}}}
    client.indices.create(index=name, body={"mappings": mapping})
    listings = [
        {"_id": sku, "sku": sku, "size": size, "title": word + " x" * (number * step + extra)}
        for step, word in enumerate(WORDS, 1)
        for size, extra in (("large", 0), ("small", 8))
        for number in range(15)
        for sku in [f"{size}-{word}-{number}"]
    ]
    helpers.bulk(client, listings, index=name, refresh=True)
    return name


def search(url, index, word, start=0, size=10, key=None, **options):
    body = {"query": {"match": {"title": word}}, "from": start, "size": size, "_source": False}
    body["ext"] = {"evenrank": options}
    return send(url, f"/{index}/_search", body, headers={"X-Evenrank-Key": key} if key else {})


def small_share(pages):
    return np.mean([ATTENTION @ [hit.startswith("small") for hit in ids] for ids in pages]) / PAGE


def eventually(check):
    deadline = time.monotonic() + 60
    while not (result := check()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


@contextmanager
def served(folder):
    log = folder / "log"
    command = [sys.executable, "-m", "reranker.cli", "serve"]
    with log.open("w") as errors, subprocess.Popen(command, cwd=folder, stderr=errors) as process:
        try:
            eventually(lambda: '"admin"' in log.read_text() or process.poll())
            [line] = [line for line in log.read_text().splitlines() if '"admin"' in line]
            yield SimpleNamespace(**json.loads(line), workers=psutil.Process(process.pid).children)
        finally:
            process.terminate()


def pages_booked(proxy, policy="default", source="search"):
    books = send(proxy.admin, "/ledger", method="GET").json["books"]
    due = sum(b["due"] for b in books if (b["policy"], b["source"]) == (policy, source))
    return round(due / PAGE, 1)


def check_fair_and_whole(urls, shop):
    """Visitors read three pages while others' searches move the prices, on any of the proxies."""
    first_pages, turn = [], count()
    for has_key in (True, False):
        for visit in range(0, 50, 5):
            seen = {word: [] for word in WORDS}
            for start in (0, 10, 20):
                for at, word in enumerate(WORDS):
                    who = {"key": f"v{visit + at}"} if has_key else {"draw": visit}
                    answer = search(urls[next(turn) % len(urls)], shop, word, start, **who)
                    assert answer.status in ("fair", "already_fair")
                    seen[word] += answer.ids
            assert all(len(set(ids)) == WINDOW for ids in seen.values())
            first_pages += [ids[:10] for ids in seen.values()]
    assert small_share(first_pages) == pytest.approx(0.5, abs=0.03)
    assert len({tuple(page) for page in first_pages}) > 2 * len(WORDS)


def test_two_workers_share_books_that_outlast_them(engine_url, shop, tmp_path):
    (tmp_path / "evenrank.toml").write_text(SETTINGS.format(url=engine_url, index=shop))
    plain = [{"query": {"match": {"title": word}}} for word in WORDS]
    assert small_share(send(engine_url, f"/{shop}/_search", body).ids for body in plain) < 0.3
    with served(tmp_path) as proxy:
        check_fair_and_whole([proxy.url], shop)
        first = search(proxy.url, shop, "lamp", key="steady").ids
        for _ in range(20):
            assert search(proxy.url, shop, "lamp", key="steady").ids == first
        search(proxy.url, shop, "lamp", policy="other")
        candidates = [{"id": n, "score": -n, "group": f"g{n}"} for n in range(10)]
        assert send(proxy.url, f"/_evenrank/rerank/{shop}", {"candidates": candidates}).code == 200
        eventually(lambda: pages_booked(proxy) == 101)
        eventually(
            lambda: pages_booked(proxy, "other") == pages_booked(proxy, source="rerank") == 1
        )

        assert send(proxy.admin, "/reload").code == 200
        for worker in proxy.workers():
            worker.kill()
            worker.wait(60)
        assert search(proxy.url, shop, "lamp", key="steady").ids == first
        metrics = send(proxy.admin, "/metrics", method="GET").raw.decode()
        assert "evenrank_ledger_up 1.0" in metrics
        stranger = {"X-Forwarded-For": "192.0.2.1"}
        assert send(proxy.admin, "/ledger", method="GET", headers=stranger).code == 403
        search(proxy.url, shop, "desk", key="last")
    with served(tmp_path) as proxy:
        assert pages_booked(proxy) == 102
        [debt] = send(proxy.admin, "/ledger", method="GET").json["books"][0]["owed_most"]
        assert debt["owed"] == pytest.approx(debt["due"] - debt["received"])


def test_a_reload_answers_once_every_worker_has_the_new_settings(engine_url, shop, tmp_path):
    settings = tmp_path / "evenrank.toml"
    settings.write_text(SETTINGS.format(url=engine_url, index=shop))
    with served(tmp_path) as proxy:
        settings.write_text(settings.read_text().replace("window = 30", "shadow = true"))
        assert send(proxy.admin, "/reload").code == 200
        events = map(json.loads, (tmp_path / "log").read_text().splitlines())
        reloaded = {event["pid"] for event in events if event["message"] == "Reloaded."}
        assert reloaded == {worker.pid for worker in proxy.workers()}
        assert all("shadow" in search(proxy.url, shop, "lamp").status for _ in range(10))


def test_operators_learn_of_a_failed_store_before_any_search(
    evenrank, engine_url, shop, valkey, tmp_path
):
    valkey.restart()
    settings = f'ledger.url = "{valkey.url}"' + SETTINGS.format(url=engine_url, index=shop)
    (tmp_path / "evenrank.toml").write_text(settings)
    assert evenrank("serve", "--check").code == 0
    with served(tmp_path) as proxy:
        valkey.freeze()
        try:
            assert send(proxy.admin, "/ledger", method="GET").json["problem"] == "It is too slow."
        finally:
            valkey.thaw()
    valkey.kill()
    checked = evenrank("serve", "--check")
    assert checked.code == 1
    assert "[ledger]: The store does not work." in checked.out


def test_two_replicas_share_valkey_and_carry_on_without_it(engine_url, shop, valkey):
    valkey.restart()
    tables = {"indices": {shop: TRAFFIC}, "ledger": {"url": valkey.url}}
    tables["server"] = {"keyed_slice_seconds": 999_999_999}  # no draw ends between two pages
    with proxy_for(engine_url, **tables) as one, proxy_for(engine_url, **tables) as other:
        check_fair_and_whole([one, other], shop)
        valkey.kill()
        answer = search(one, shop, "lamp")
        assert (answer.status, len(answer.ids)) == ("degraded; reason=ledger_unavailable", 10)
        valkey.restart()
        eventually(lambda: "degraded" not in search(one, shop, "lamp").status)


def test_a_search_makes_one_call_to_valkey(engine_url, shop, valkey, monkeypatch):
    monkeypatch.setattr("reranker.ledger.bookkeeper.FLUSH_SECONDS", 1.0)
    valkey.restart()
    with (
        proxy_for(engine_url, {shop: TRAFFIC}, ledger={"url": valkey.url}) as proxy,
        redis.from_url(valkey.url) as client,
    ):
        search(proxy, shop, "lamp", key="connects")
        before = client.info("stats")["total_reads_processed"]
        for visitor in range(20):
            search(proxy, shop, "lamp", key=str(visitor))
        assert client.info("stats")["total_reads_processed"] - before == 20 + 1  # and this one


def test_neither_shadow_mode_nor_a_failed_page_is_booked(engine_url, shop, tmp_path):
    ledger = {"path": str(tmp_path)}
    with proxy_for(
        engine_url,
        {shop: {**TRAFFIC, "shadow": True}},
        ledger=ledger,
        log={"path": str(tmp_path / "log")},
    ) as proxy:
        for visitor in range(5):
            assert "shadow" in search(proxy, shop, "lamp", key=str(visitor)).status
    assert "fair" in {record.evenrank.status for record in read_impressions(tmp_path / "log")}
    with shim_for(engine_url) as shim, proxy_for(shim.url, {shop: TRAFFIC}, ledger=ledger) as proxy:
        shim.before = lambda request: request.is_page and (400, b"{}")
        assert "degraded" in search(proxy, shop, "lamp", key="failed").status
        shim.before = None
        assert search(proxy, shop, "lamp", key="first").status == "already_fair"
        assert search(proxy, shop, "lamp", key="second").status == "fair"


@pytest.mark.parametrize(
    "terms", [{"max_cost": 0.001}, {"constraint": "individual", "relevance": "score"}]
)
def test_the_log_replays_each_order(engine_url, shop, tmp_path, terms):
    tables = {"ledger": {"path": str(tmp_path)}, "log": {"path": str(tmp_path / "log")}}
    with proxy_for(engine_url, {shop: TRAFFIC | terms}, **tables) as proxy:
        answers = [
            search(proxy, shop, "lamp", key=str(visitor), pin=["large-lamp-2"])
            for visitor in range(8)
        ]
    assert answers[-1].status == ("closest; reason=max_cost" if "max_cost" in terms else "fair")
    for answer, record in zip(answers, read_impressions(tmp_path / "log"), strict=True):
        window = record.evenrank.window
        order = replay(window.utilities, window.prices, pinned=window.pinned)
        assert [window.ids[at] for at in order[:10]] == answer.ids
        assert answer.ids[2] == "large-lamp-2"
