"""Both stores, against the ledger that keeps its books in memory."""

import asyncio
import gc
import json
import math
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import redis

from indexer.errors import EvenrankError
from reranker.core.candidates import Candidates
from reranker.ledger import ExposureLedger, bookkeeper
from reranker.ledger.bookkeeper import Bookkeeper, open_store
from reranker.ledger.pricing import Pricing
from reranker.ledger.shared import Numbering, Sheet
from reranker.ledger.standing import Reading, Standing
from reranker.ledger.stores import sqlite
from reranker.ledger.stores.contract import DAY, DRAW_SECONDS, Booking, Lookup

BOOK = "book:"
UNEVEN = Candidates(np.linspace(1, 0.9, 20), {"seller": ["a"] * 10 + ["b"] * 10})


@pytest.fixture(autouse=True)
def quick_recovery(monkeypatch):
    monkeypatch.setattr(bookkeeper, "MAINTAIN_SECONDS", 0.05)


def store_at(place):
    return open_store(Path(place.get("path", "")), place.get("url"), 7)


class Worker:
    def __init__(self, place, **terms):
        self.terms = ExposureLedger(**terms).terms
        self.numbering, self.keeper, self._place = Numbering(self.terms), None, place

    async def __aenter__(self):
        self.keeper = Bookkeeper(store_at(self._place))
        return self

    async def __aexit__(self, *_):
        await self.keeper.close()

    async def search(self, draw, window=UNEVEN, page=(0, 10), most=1, wait=5):
        claims, names = self.numbering.claims(window, None)
        sheet = Sheet(BOOK, str(draw), names, most)
        snapshot = await self.keeper.snapshot(sheet.lookup, wait)
        pricing = Pricing(self.terms, claims, sheet.balances(snapshot))
        self.keeper.book(sheet.page_booking(pricing, *page))
        return SimpleNamespace(plan=pricing.plan, has_books=snapshot is not None)

    async def balances(self):
        await self.keeper.flush()
        return await balances(self.keeper.store, time.time())

    async def recovered(self):
        async with asyncio.timeout(20):
            while self.keeper.problem:
                await asyncio.sleep(0.01)


async def balances(store, now):
    return {
        row.name: [row.due, row.received] async for chunk in store.scan(BOOK, now) for row in chunk
    }


def in_a_loop(test):
    def run(place):
        asyncio.run(test(place))

    return run


@in_a_loop
async def test_a_store_gives_the_orders_and_balances_of_a_ledger_in_memory(place):
    rng, in_memory = np.random.default_rng(0), ExposureLedger()
    names = ['quo"te', "é", "x" * 300, "nul\0", "half \ud83d", *"abc"]
    async with Worker(place) as worker:
        for draw in range(40):
            window = Candidates(
                rng.random(15), {"seller": [names[n] for n in rng.integers(8, size=15)]}
            )
            ticket = await worker.search(draw, window)
            assert (ticket.plan.order == in_memory.rank(window.scores, window.groups)).all()
    async with Worker(place) as after_a_restart:
        stored = [*(await after_a_restart.balances()).values()]
    expected = in_memory._balances[1:9, :2]
    assert np.sort(stored, axis=0) == pytest.approx(np.sort(expected, axis=0), rel=1e-3)


@in_a_loop
async def test_pages_agree_on_any_worker_while_prices_move_and_the_window_changes(place):
    async with Worker(place) as one, Worker(place) as other:
        await one.search("earlier")
        await one.keeper.flush()
        first, at_once = await asyncio.gather(one.search("mine"), other.search("mine"))
        assert first.plan.status == "fair" and (first.plan.order == at_once.plan.order).all()
        assert (await one.search("next")).plan.prices.tolist() != first.plan.prices.tolist()
        await one.keeper.flush()
        later = await other.search("mine", page=(10, 20))
        assert later.plan.prices.tolist() == first.plan.prices.tolist()
        sellers = [*UNEVEN.groups["seller"], "new"]
        grown = await other.search(
            "mine", Candidates(np.append(UNEVEN.scores, 0), {"seller": sellers})
        )
        assert grown.plan.prices.tolist() == [*first.plan.prices, 0]


@in_a_loop
async def test_only_the_positions_served_are_booked_and_repeats_have_a_limit(place):
    page = (1 / np.log2(np.arange(2, 12))).sum()
    async with Worker(place) as worker:
        await worker.search("visitor", page=(0, 1))
        assert await worker.balances() == {
            "seller\ta": pytest.approx([0.5, 1], rel=1e-3),
            "seller\tb": pytest.approx([0.5, 0], rel=1e-3),
        }
        for positions in [(1, 10), (10, 20), (0, 10), (0, 1)] * 3:
            await worker.search("visitor", page=positions)
        assert (await worker.balances())["seller\ta"][1] == pytest.approx(page, rel=1e-3)
        for _ in range(10):
            await worker.search("everyone", most=4)
        assert np.sum([*(await worker.balances()).values()]) == pytest.approx(10 * page, rel=1e-3)


@in_a_loop
async def test_balances_fade_and_what_has_faded_is_dropped(place):
    store, now = store_at(place), time.time()
    await store.exchange(
        [Booking(BOOK, "old", 1, False, 1, ["a"], [""], [[8, 4, 8, 0.25, 0]])], None, now
    )
    await store.exchange(
        [Booking(BOOK, "new", 1, False, 1, ["a"], [""], [[1, 0, 0, -0.5, 0.1]])],
        None,
        now + 7 * DAY,
    )
    assert await balances(store, now + 14 * DAY) == {"a": pytest.approx([2.5, 1])}
    snapshot = await store.exchange([], Lookup(BOOK, "d", ["b", "a"], b"b...a..."), now + 14 * DAY)
    assert np.frombuffer(snapshot[8:], "<f4") == pytest.approx([0, 0, 0, 0, 2.5, 1, 2, 0.1])
    await store.maintain(now + 100 * DAY)
    if "url" in place:
        with redis.from_url(place["url"]) as client:
            lives = sorted(map(client.ttl, client.keys(f"*{BOOK}*")))
        assert lives == pytest.approx([DRAW_SECONDS] * 3 + [7 * DAY * np.log2(700)], abs=60)
    else:
        with closing(sqlite3.connect(Path(place["path"], "books.sqlite"))) as database:
            rows = "SELECT name FROM accounts UNION SELECT name FROM draws"
            assert not database.execute(rows).fetchall()
    await store.close()


@in_a_loop
async def test_what_a_first_page_told_lasts_from_the_last_page_that_asked(place):
    store, now = store_at(place), time.time()
    await store.exchange([], Lookup(BOOK, "walk", [], b"first"), now)
    later = Lookup(BOOK, "walk", [], b"later")
    if "url" in place:  # Valkey has its own clock
        with redis.from_url(place["url"]) as client:
            [key] = client.keys(f"*{BOOK}walk")
            client.expire(key, 60)
            assert await store.exchange([], later, now) == b"first"
            assert client.ttl(key) == pytest.approx(DRAW_SECONDS, abs=60)
    else:
        for minutes in (20, 40, 60):
            await store.maintain(now + 60 * minutes)
            assert await store.exchange([], later, now + 60 * minutes) == b"first"
    await store.close()


@in_a_loop
async def test_books_of_a_newer_format_are_left_alone(place):
    async with Worker(place) as worker:
        await worker.search(0)
    if "url" in place:
        with redis.from_url(place["url"]) as client:
            assert client.incr("evenrank:format") == 3
    else:
        with closing(sqlite3.connect(Path(place["path"], "books.sqlite"))) as database:
            assert database.execute("PRAGMA user_version").fetchone() == (2,)
            database.execute("PRAGMA user_version = 3")
        with pytest.raises(EvenrankError, match="Upgrade evenrank"):
            store_at(place).check()
    async with Worker(place) as worker:
        assert not (await worker.search(1)).has_books
        assert "format 3" in worker.keeper.problem


def test_a_window_of_too_many_groups_is_refused(tmp_path):
    async def run():
        tags = [tuple(f"{at}-{tag}" for tag in range(60)) for at in range(40)]
        async with Worker({"path": tmp_path}) as worker:
            with pytest.raises(EvenrankError, match="more than 2,000 groups"):
                await worker.search(0, Candidates(np.ones(40), {"tag": tags}))

    asyncio.run(run())


def test_a_stuck_store_delays_one_search_and_then_catches_up(place, request):
    async def run():
        async with Worker(place) as worker:
            await worker.search(0)
            await worker.keeper.flush()
            if "url" in place:
                server = request.getfixturevalue("valkey")
                server.freeze()
                release = server.thaw
            else:
                holder = sqlite3.connect(Path(place["path"], "books.sqlite"))
                holder.execute("BEGIN IMMEDIATE")
                release = holder.close
            tickets = [await worker.search(1, wait=0.05), await worker.search(2, wait=3600)]
            assert not any(ticket.has_books for ticket in tickets)
            assert tickets[1].plan.order.tolist() == list(range(20))
            release()
            await worker.recovered()
            due, received = (await worker.balances())["seller\ta"]
            assert (due, received) == pytest.approx((1.5 * 4.5436, 3 * 4.5436), rel=1e-3)

    asyncio.run(run())


@pytest.mark.parametrize("damage", [b"not a database" * 999, None], ids=["header", "pages"])
def test_a_damaged_file_is_set_aside_and_every_worker_moves_on(tmp_path, damage):
    place, file = {"path": tmp_path}, tmp_path / "books.sqlite"

    async def run():
        async with Worker(place) as worker:
            await worker.search(0)
        whole = file.read_bytes()
        file.write_bytes(damage or whole[:4096] + b"\xff" * (len(whole) - 4096))
        store_at(place).check()
        async with Worker(place) as one, Worker(place) as other:
            assert not (await one.search(1)).has_books
            await one.recovered()
            assert (await other.search(2)).has_books
            await one.keeper.flush()
            assert (await other.balances())["seller\ta"][0] == pytest.approx(4.5436, rel=1e-3)
        assert (tmp_path / "books.damaged").exists()

    asyncio.run(run())


def test_valkey_may_lose_or_garble_its_keys(valkey):
    async def run():
        valkey.restart()
        async with Worker({"url": valkey.url}) as worker:
            await worker.search(0)
            valkey.kill()
            assert not (await worker.search(1)).has_books
            valkey.restart()
            with redis.from_url(valkey.url) as client:
                client.set(f"evenrank:account:{BOOK}seller\ta", b"\xff" * 24)
                client.rpush(f"evenrank:account:{BOOK}seller\tb", "a list")
                client.set(f"evenrank:draw2:{BOOK}2", "short")
                client.hset("evenrank:format", "a", "hash")
            await worker.recovered()
            assert (await worker.search(2)).has_books
            assert (await worker.balances())["seller\tb"][0] == pytest.approx(4.5436, rel=1e-3)

    asyncio.run(run())


def test_a_place_that_can_never_work_is_refused_without_its_password(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(EvenrankError, match=r"Set \[ledger\] path"):
        open_store(tmp_path / "file/ledger", None, 7).check()
    with pytest.raises(EvenrankError, match="must look like") as error:
        open_store(None, "http://:secret@127.0.0.1", 7)
    assert "secret" not in str(error.value)


def test_books_are_private_even_in_a_folder_that_others_can_read(tmp_path):
    async def run():
        async with Worker({"path": tmp_path}) as worker:
            await worker.search(0)
            assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}

    tmp_path.chmod(0o755)
    asyncio.run(run())


def test_a_full_valkey_is_not_taken_to_have_recovered(valkey):
    async def run():
        valkey.restart()
        async with Worker({"url": valkey.url}) as worker:
            await worker.search(0)
            await worker.keeper.flush()
            with redis.from_url(valkey.url) as client:
                client.config_set("maxmemory", 1)
                assert not (await worker.search(1)).has_books
                await worker.keeper.probe()
                assert "maxmemory" in worker.keeper.problem
                client.config_set("maxmemory", 0)
            await worker.recovered()
            assert (await worker.balances())["seller\ta"][0] == pytest.approx(4.5436, rel=1e-3)

    asyncio.run(run())


@pytest.mark.parametrize(
    ("terms", "accounts"), [({}, 3), ({"intersect": True}, 2), ({"constraint": "individual"}, 4)]
)
def test_the_standing_leaves_out_attributes_of_earlier_settings(tmp_path, terms, accounts):
    groups = {"size": ["s", "s", "l", "l"], "land": ["x"] * 4}

    async def run():
        async with Worker({"path": tmp_path}) as worker:
            await worker.search(0)
        async with Worker({"path": tmp_path}, **terms) as worker:
            await worker.search(1, Candidates(np.ones(4), groups, ids=list("abcd")))
            await worker.keeper.flush()
            standing = Standing()
            async for chunk in worker.keeper.store.scan(BOOK, time.time()):
                Reading(worker.terms.policy, worker.terms.attributes([*groups])).add(
                    standing, chunk
                )
            return standing

    standing = asyncio.run(run())
    assert standing.accounts == accounts
    assert "seller" not in {debt.attribute for debt in standing.owed_most}


@in_a_loop
async def test_a_page_that_skips_the_top_runs_up_no_debt(place):
    pair = Candidates(np.array([2.0, 1.9]), {"seller": ["first", "second"]})
    async with Worker(place) as worker:
        for visitor in range(20):
            await worker.search(visitor, pair, page=(1, 10))
        assert await worker.balances() == {}
        await worker.search("shared", pair, page=(0, 1), most=1000)
        for _ in range(20):
            await worker.search("shared", pair, page=(1, 10), most=1000)
        assert (await worker.balances())["seller\tfirst"] == pytest.approx([0.815, 1], rel=1e-3)


@pytest.mark.parametrize("while_shown", [True, False])
def test_a_scraper_moves_no_price(place, while_shown):
    sellers = [f"large {at}" for at in range(10)] * 3 + ["small"]
    window = Candidates(np.linspace(1, 0.9, 31), {"seller": sellers})

    async def run():
        async with Worker(place, tolerance=0.5, due="best_hit") as worker:

            async def shows(draw, most=1):
                return 30 in (await worker.search(draw, window, most=most)).plan.order[:10]

            before = [await shows(visitor) for visitor in range(100)]
            scraper = 100
            while await shows(scraper, 1000) != while_shown:
                scraper += 1
            for _ in range(500):
                await shows(scraper, 1000)
            return before, [await shows(f"later {visitor}") for visitor in range(100)]

    before, after = asyncio.run(run())
    assert any(after[:8])
    assert 0.7 * sum(before[50:]) * 2 <= sum(after) <= 2.3 * sum(before[50:]) * 2


@in_a_loop
async def test_a_busy_worker_does_not_take_its_store_for_slow(place):
    async def caller(worker, number):
        tickets = []
        for search in range(2):
            time.sleep(0.002)  # the worker's own work, which holds up the event loop
            tickets.append(await worker.search((number, search), wait=0.5))
        return tickets

    async with Worker(place) as worker:
        await worker.search("connects")
        found = await asyncio.gather(*(caller(worker, number) for number in range(512)))
    assert all(ticket.has_books for tickets in found for ticket in tickets)


def test_waiting_for_the_store_leaves_nothing_for_the_collector(tmp_path):
    async def run():
        async with Worker({"path": tmp_path}) as worker:
            await worker.search("connects")
            gc.collect()
            for draw in range(50):
                await worker.keeper.snapshot(Lookup(BOOK, str(draw), [], b"x"), 5)
            return gc.collect()

    assert asyncio.run(run()) < 50


def test_draws_expire_after_a_clock_was_ahead(tmp_path):
    async def run():
        store, now = store_at({"path": tmp_path}), time.time()
        for draw in range(300):
            moment = now + DAY * (draw < 100)
            await store.exchange([], Lookup(BOOK, str(draw), [], b"x"), moment)
        await store.maintain(now + DRAW_SECONDS + 1)
        await store.close()

    asyncio.run(run())
    with closing(sqlite3.connect(tmp_path / "books.sqlite")) as database:
        assert database.execute("SELECT count(*) FROM draws").fetchone() == (0,)


def test_nothing_needs_sqlite_3_35(tmp_path):
    """It brought `pow`, which passes NULL on as Python's cannot, and upserts with no column."""

    async def run():
        async with Worker({"path": tmp_path}) as worker:
            await worker.keeper.probe()
            worker.keeper.store._connection.create_function("pow", 2, math.pow)
            return [(await worker.search(draw)).has_books for draw in range(3)]

    assert all(asyncio.run(run())) and "ON CONFLICT (name)" in sqlite._ADD


@in_a_loop
async def test_books_of_format_1_open_whole(place):
    stored = json.loads((Path(__file__).parents[1] / "stored/format-2/books.json").read_text())
    if "url" in place:
        with redis.from_url(place["url"]) as client:
            client.mset({key: bytes.fromhex(value) for key, value in stored["valkey"].items()})
    else:
        Path(place["path"]).mkdir()
        with closing(sqlite3.connect(Path(place["path"], "books.sqlite"))) as database:
            database.executescript("\n".join(stored["sqlite"]))
    store = store_at(place)
    found = await balances(store, stored["time"])
    assert found == {name: pytest.approx(sums) for name, sums in stored["balances"].items()}
    entry = Booking(BOOK, "0", 1, False, 1, ["seller\tb"], ["B"], [[1, 2, 1, 0.5, 0]])
    await store.exchange([entry], None, stored["time"])
    [account] = await store.read(BOOK, ["seller\tb", "nobody"], stored["time"])
    due, received = stored["balances"]["seller\tb"]
    assert account == ("seller\tb", "B", pytest.approx(due + 1), pytest.approx(received + 2), 0.5)
    await store.close()
