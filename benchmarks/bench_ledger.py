"""The ledger's time and memory. ledger_quality and ledger_served measure what it delivers."""

import asyncio
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import numpy as np
import redis
from opensearchpy import OpenSearch

from benchmarks import shop
from benchmarks.harness import EVENRANK, Row, command, engine
from benchmarks.load import Call, caller, free_port, listening, medians
from reranker import ExposureLedger
from reranker.ledger.bookkeeper import open_store
from reranker.ledger.newcomers import LISTINGS
from reranker.ledger.shared import SEPARATOR, book_name
from reranker.ledger.stores.contract import Booking, Store
from tests.engines.servers.valkey import TemporaryValkey

INDEX = "bench-ledger"
SETTINGS = """
cluster.url = "{url}"
server = {{ port = {port}, admin_port = 0 }}
ledger = {{ {ledger} }}
indices.{index} = {{ key = "sku", {policy} }}
"""
PARITY, TRAFFIC = 'constraint = "demographic_parity"', 'scope = "traffic"'
SELLERS = f'{TRAFFIC}, due = "best_hit", max_cost = 0.02, tolerance = 0.5'
LIMITS = 'max_per_page = 3, newcomers = { field = "listed_at", within = "30d", impressions = 100 }'
# An attribute, a policy, the one that it is compared with, and the target on SQLite.
COMPARISONS = {
    "The default, two large groups": ("seller_size", 'scope = "query"', PARITY, 1.02),
    "The default, with a small group": ("origin", 'scope = "query"', PARITY, 1.1),
    "Traffic scope, two groups": ("seller_size", TRAFFIC, PARITY, 1.1),
    "Traffic scope, 500 brands": ("brand", SELLERS, PARITY, 1.1),
    "The same with a cap and newcomers": ("brand", f"{SELLERS}, {LIMITS}", SELLERS, 1.15),
}
FILL = """
import sys, numpy
from reranker import ExposureLedger
from reranker.core.kernels import always_compile
always_compile()  # or only the large run would load numba
ledger, utilities = ExposureLedger(), numpy.linspace(1, 0, 100)
for first in range(0, int(sys.argv[1]), 100):
    ledger.rank(utilities, [f"Seller {number}" for number in range(first, first + 100)])
"""


def rank_seconds(rng: np.random.Generator, sizes: tuple[int, ...]) -> list[float]:
    """Full books of each size take turns. Each window's names are new objects, as in a server."""
    ledgers, utilities = [ExposureLedger() for _ in sizes], np.sort(rng.random(100))[::-1]
    for ledger, size in zip(ledgers, sizes, strict=True):
        for first in range(0, size, 1000):
            ledger.rank(np.ones(1000), [f"Seller {n}" for n in range(first, first + 1000)])
    times: list[list[float]] = [[] for _ in sizes]
    for _ in range(20):
        for ledger, size, taken in zip(ledgers, sizes, times, strict=True):
            for numbers in rng.integers(size, size=(200, 100)).tolist():
                sellers = [f"Seller {number}" for number in numbers]
                start = time.perf_counter()
                ledger.rank(utilities, sellers)
                taken.append(time.perf_counter() - start)
    return [float(np.median(taken)) for taken in times]


def in_python(rng: np.random.Generator) -> Iterator[Row]:
    thousand, million = rank_seconds(rng, (1000, 1_000_000))
    yield Row("`rank`, a million groups", "Python", million, "a thousand", thousand, at_most=2)
    empty, full = (command([sys.executable, "-c", FILL, size])[1] for size in (100, 1_000_000))
    yield Row("Books of a million groups", "Python", full - empty, "limit", 300, 1, unit="MB")


def as_new_visitors(call: Call) -> Call:
    """Each search is a first page with a draw of its own, which costs the ledger most."""
    visitors = count()
    return lambda body: call({**body, "ext": {"evenrank": {"draw": next(visitors)}}})


def through_http(rng: np.random.Generator, url: str, folder: Path) -> Iterator[Row]:
    client, words = OpenSearch(url), shop.vocabulary(rng)
    with ExitStack() as stack:
        shop.load_shop(client, INDEX, rng, words, 20_000)
        stack.callback(client.indices.delete, index=INDEX)
        valkey = stack.enter_context(TemporaryValkey())
        bodies = [shop.plain_search(text) for text in shop.texts(rng, words, np.full(200, 2))]
        for what, (group, policy, other, target) in COMPARISONS.items():
            on_valkey = f'url = "{valkey.url}"'
            setups = {"other": (other, ""), "SQLite": (policy, ""), "Valkey": (policy, on_valkey)}
            with ExitStack() as proxies:
                calls = {}
                for name, (keys, ledger) in setups.items():
                    port, own = free_port(), Path(tempfile.mkdtemp(dir=folder))
                    values = {"url": url, "index": INDEX, "policy": f'group = "{group}", {keys}'}
                    file = own / "evenrank.toml"
                    file.write_text(SETTINGS.format(port=port, ledger=ledger, **values))
                    serve = [EVENRANK, "serve", "--config", file]
                    proxies.enter_context(listening(serve, port, own))
                    calls[name] = as_new_visitors(caller(port, f"/{INDEX}/_search"))
                taken = medians(calls, bodies, warm=400, count=800)
            peer = "parity in each search" if other == PARITY else "without", taken["other"]
            yield Row(f"{what}, SQLite", "HTTP", taken["SQLite"], *peer, target)
            yield Row(f"{what}, Valkey", "HTTP", taken["Valkey"], *peer)


async def count_listings(store: Store) -> None:
    """A million new listings, each with an id of 20 characters, have been shown once."""
    for first in range(0, 1_000_000, 1000):
        names = [f"{LISTINGS}{SEPARATOR}{number:020}" for number in range(first, first + 1000)]
        entries = [[1.0, 0.0, 0.0, 0.01, 0.0]] * len(names)
        page = Booking(book_name("shop"), str(first), 1.0, False, 1.0, names, [""] * 1000, entries)
        await store.exchange([page], None, time.time())
    await store.close()


def in_stores(folder: Path) -> Iterator[Row]:
    asyncio.run(count_listings(open_store(folder / "listings", None, 7)))
    sizes = {"SQLite": sum(file.stat().st_size for file in (folder / "listings").iterdir())}
    with TemporaryValkey() as valkey, redis.from_url(valkey.url) as client:
        asyncio.run(count_listings(open_store(None, valkey.url, 7)))
        sizes["Valkey"] = client.info("memory")["used_memory_rss"]
    for name, size in sizes.items():
        what = f"A million new listings' counts, {name}"
        yield Row(what, "Python", size / 2**20, "limit", 300, 1, unit="MB")


def run(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    yield from in_python(rng)
    yield from in_stores(folder)
    with engine() as url:
        yield from through_http(rng, url, folder)
