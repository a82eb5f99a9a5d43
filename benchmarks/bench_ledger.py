"""The ledger's time and memory. ledger_quality and ledger_served measure what it delivers."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import numpy as np
from opensearchpy import OpenSearch

from benchmarks import shop
from benchmarks.harness import EVENRANK, Row, command, engine
from benchmarks.load import Call, caller, free_port, listening, medians
from reranker import ExposureLedger
from tests.engines.servers.valkey import TemporaryValkey

INDEX = "bench-ledger"
SETTINGS = """
cluster.url = "{url}"
server = {{ port = {port}, admin_port = 0 }}
ledger = {{ {ledger} }}
indices.{index} = {{ group = "{group}", key = "sku", scope = "{scope}" }}
"""
FILL = """
import sys, numpy
from reranker import ExposureLedger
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
        stores = {"query": "", "SQLite": "", "Valkey": f'url = "{valkey.url}"'}
        for group, title in (("seller_size", "two groups"), ("brand", "500 brands")):
            with ExitStack() as proxies:
                calls = {}
                for name, ledger in stores.items():
                    port, scope = free_port(), "query" if name == "query" else "traffic"
                    file = folder / f"{port}.toml"
                    values = {"url": url, "index": INDEX, "group": group, "scope": scope}
                    file.write_text(SETTINGS.format(port=port, ledger=ledger, **values))
                    proxies.enter_context(
                        listening([EVENRANK, "serve", "--config", file], port, folder)
                    )
                    calls[name] = as_new_visitors(caller(port, f"/{INDEX}/_search"))
                taken = medians(calls, bodies, warm=400, count=800)
            for name, target in (("SQLite", 1.1), ("Valkey", None)):
                what = f"A search in traffic scope, {title}, {name}"
                yield Row(what, "HTTP", taken[name], "query scope", taken["query"], target)


def run(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    yield from in_python(rng)
    with engine() as url:
        yield from through_http(rng, url, folder)
