"""`init`'s settings and the marketplace's options, through real proxies and a real engine."""

import asyncio
import time
import tomllib
from collections import Counter
from pathlib import Path

import aiohttp
import pytest

from indexer import index_documents
from reranker.fairness import make_policy
from reranker.impressions import read_impressions
from tests.fairness import candidates
from tests.ledger.test_proxy import eventually, served
from tests.proxy.support import proxy_for, send

BY_WORTH = {"query": {"function_score": {"field_value_factor": {"field": "worth"}}}}
FOR_SELLERS = {"group": "seller", "scope": "traffic", "due": "best_hit", "tolerance": 1}


@pytest.fixture(scope="module")
def people(client, new_index_name):
    name = new_index_name()
    candidates.index_pools(client, name, share=0.1)
    return name


@pytest.fixture(scope="module")
def load_hits(client, new_index_name):
    """Index one listing for each of these sellers, best first. Those at `new` came yesterday."""

    def load(sellers, new=()):
        days_ago = [1 if at in new else 90 for at in range(len(sellers))]
        listings = [
            {"id": f"{at}", "seller": seller, "worth": 1000 - at, "listed_at": listed}
            for at, seller in enumerate(sellers)
            for listed in [time.strftime("%F", time.gmtime(time.time() - days_ago[at] * 86400))]
        ]
        name = new_index_name()
        index_documents(client, listings, index=name, group="seller", id_field="id")
        return name

    return load


def sellers_of(answer):
    return [hit["_source"]["seller"] for hit in answer.hits]


def test_inits_settings_even_a_small_group_and_the_log_replays(evenrank, engine_url, people):
    assert evenrank("init", "--index", people, "--group", "group", "--url", engine_url).code == 0
    indices = tomllib.loads(Path("evenrank.toml").read_text())["indices"]
    with proxy_for(engine_url, indices, log={"path": "log"}) as proxy:
        pages = candidates.served(
            lambda body: send(proxy, f"/{people}/_search", body).json, 1000, 0.1
        )
    assert candidates.ratios(pages) == pytest.approx(1, abs=0.1)

    for record in [*read_impressions("log")][-20:]:
        fair, window = record.evenrank, record.evenrank.window
        assert any(fair.policy["prices"]["group"]["minority"])
        plan = make_policy(**fair.policy).solve(window.utilities, window.groups)
        order, _ = plan.draw(int(fair.draw, 16))
        assert [window.ids[at] for at in order[:20]] == record.query_response_hit_ids


def test_the_default_starts_where_it_cannot_write(engine_url, load_hits, tmp_path):
    index = load_hits(["m"] * 20 + ["x"])
    (tmp_path / "file").touch()  # not even root can make a folder inside a file
    ledger = {"path": str(tmp_path / "file" / "ledger")}
    with proxy_for(engine_url, {index: {"group": "seller"}}, ledger=ledger) as proxy:
        assert "fair" in send(proxy, f"/{index}/_search", BY_WORTH).status


def test_large_groups_are_evened_while_the_store_is_down(engine_url, load_hits, valkey):
    index = load_hits(["m"] * 20 + ["f"] * 20 + ["x"])
    valkey.kill()
    with proxy_for(engine_url, {index: {"group": "seller"}}, ledger={"url": valkey.url}) as proxy:
        answer = send(proxy, f"/{index}/_search", BY_WORTH)
    assert answer.status == "degraded; reason=ledger_unavailable"
    assert sellers_of(answer).count("f") == 5


def test_the_first_hit_of_a_field_sort_is_no_clear_best_match(engine_url, load_hits):
    index, search = load_hits(["m"] * 20 + ["f"] * 20), {"sort": [{"worth": "desc"}]}
    with proxy_for(engine_url, {index: {"group": "seller", "fair_sorts": ["worth"]}}) as proxy:
        draws = [search | {"ext": {"evenrank": {"draw": draw}}} for draw in range(30)]
        first = {sellers_of(send(proxy, f"/{index}/_search", body))[0] for body in draws}
    assert first == {"m", "f"}


@pytest.mark.parametrize("policy", [{"group": "seller", "due": "best_hit"}, FOR_SELLERS])
def test_no_seller_fills_a_page_and_the_walk_stays_whole(engine_url, load_hits, policy):
    index = load_hits(["big"] * 20 + [f"seller {number}" for number in range(30)])
    with proxy_for(engine_url, {index: policy | {"max_per_page": 3}}) as proxy:
        search = BY_WORTH | {"ext": {"evenrank": {"draw": 1}}}
        pages = [send(proxy, f"/{index}/_search", search | {"from": at}) for at in range(0, 50, 10)]
    assert [sellers_of(page).count("big") for page in pages] == [3, 3, 3, 3, 8]
    assert len({hit for page in pages for hit in page.ids}) == 50


def test_newcomers_get_their_start_and_an_operator_can_ask_after_one_seller(
    engine_url, load_hits, tmp_path
):
    index = load_hits(["Insignia™", *(f"seller {number}" for number in range(39))], new=[20, 30])
    (tmp_path / "evenrank.toml").write_text(f"""
        cluster.url = "{engine_url}"
        server = {{ port = 0, admin_port = 0, deadline = 60 }}
        [indices.{index}]
        group = "seller"
        scope = "traffic"
        tolerance = 1
        newcomers = {{ field = "listed_at", within = "30d", impressions = 3 }}
    """)
    with served(tmp_path) as proxy:

        def last_place(visitor):
            key = {"X-Evenrank-Key": str(visitor)}
            return send(proxy.url, f"/{index}/_search", BY_WORTH, headers=key).ids[-1]

        def books(query=""):
            return send(proxy.admin, f"/ledger{query}", method="GET").json["books"]

        assert [last_place(visitor) for visitor in range(4)] == ["20", "20", "20", "30"]
        eventually(lambda: books()[0]["newcomers_waiting"] == 1)
        assert [last_place(visitor) for visitor in range(4, 8)] == ["30", "30", "9", "9"]
        [account] = books("?group=insignia%E2%84%A2")[0]["owed_most"]
        assert (account["group"], round(account["received"])) == ("Insignia™", 8)
        assert books("?group=nobody") == []


def test_a_healthy_valkey_never_fails_256_callers_of_one_worker(engine_url, people, valkey):
    async def caller(session, url, number):
        statuses = []
        for search in range(4):
            body = {"candidates": [{"id": n, "score": -n, "group": f"g{n}"} for n in range(100)]}
            key = {"X-Evenrank-Key": f"{number}-{search}"}
            async with session.post(url, json=body, headers=key) as response:
                statuses.append(response.headers["X-Evenrank-Status"])
        return statuses

    async def crowd(url):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            return await asyncio.gather(*(caller(session, url, number) for number in range(256)))

    valkey.restart()
    tables = {"ledger": {"url": valkey.url}, "server": {"deadline": 2}}
    with proxy_for(engine_url, {people: {"group": "group", "scope": "traffic"}}, **tables) as proxy:
        answers = asyncio.run(crowd(f"{proxy}/_evenrank/rerank/{people}"))
    statuses = Counter(status for caller in answers for status in caller)
    assert statuses["fair"] and "degraded; reason=ledger_unavailable" not in statuses
