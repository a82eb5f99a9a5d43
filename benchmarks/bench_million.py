"""The headline: a fair search beside a direct one, on a million documents in two shards.

evenrank did not build the index, and the settings are the ones that `evenrank init` writes.
"""

import json
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from benchmarks.harness import EVENRANK, Row, command, engine
from benchmarks.load import both_requests, caller, free_port, listening, medians
from benchmarks.shop import load_shop, plain_search, shop_page, vocabulary
from indexer.connection import connect

DOCUMENTS = 1_000_000
DEAR = {"range": {"price": {"gte": 400}}}
FIELDS = ["seller_size", "sku"]
# Ways to the window and the page in one request.
WHOLE_WINDOW = {"size": 100, "docvalue_fields": FIELDS}
BOTH = {"size": 25, "aggs": {"window": {"top_hits": WHOLE_WINDOW | {"stored_fields": "_none_"}}}}
OPTED_OUT = {"ext": {"evenrank": {"policy": "none"}}}
TIE_BREAKER = {"sort": ["_score", {"sku": "asc"}]}
# No search finds enough of this group in its window, so each one is topped up.
TOP_UP = """
[indices.{name}.policies.top-up]
group = "price_band"
shares = {{ dear = 0.3 }}
[indices.{name}.derived.price_band]
field = "price"
ranges = {{ cheap = {{ lt = 400 }}, dear = {{ gte = 400 }} }}
"""


def run(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    words, name = vocabulary(rng), f"bench-{rng.integers(2**32):x}"
    with engine() as url:
        client = connect(url)
        try:
            load_shop(client, name, rng, words, DOCUMENTS)
            yield from measure(url, name, rng, words, folder)
        finally:
            client.indices.delete(index=name)


def measure(url, name, rng, words, folder) -> Iterator[Row]:
    engine_port, port, path = urlsplit(url).port, free_port(), f"/{name}/_search"
    init = [EVENRANK, "init", "--index", name, "--group", "seller_size", "--url", url]
    took, peak = command(init, folder)
    start_up = command([EVENRANK, "init", "--help"])[0]
    yield Row(
        "`init`, which finds the key", "command", took, "its `--help`", start_up, peak_mb=peak
    )
    settings = folder / "evenrank.toml"
    written = settings.read_text().replace("port = 9280", f"admin_port = 0\nport = {port}")
    settings.write_text(written + TOP_UP.format(name=name))

    with listening([EVENRANK, "serve", "--config", settings], port, folder):
        calls = {"direct": caller(engine_port, path), "fair": caller(port, path, True)}
        # Words are drawn by rank: the 20th is in a sixth of the documents, the 2,000th in 0.2%.
        for kind, pool in (("common", words[20:200]), ("rarer", words[200:2000])):
            texts = [" ".join(rng.choice(pool, 2, replace=False)) for _ in range(1000)]
            for what, build, bound, warm in (
                ("A text search", plain_search, 1.5, 3000),
                ("A shop's page", shop_page, 1.25, 500),
            ):
                took = medians(calls, list(map(build, texts)), warm, 1000)
                what = f"{what}, {kind} words"
                yield Row(what, "HTTP", took["fair"], "direct", took["direct"], bound)
            bodies = list(map(plain_search, texts[:300]))
            yield from floors(engine_port, port, name, bodies, f"{kind} words")
            if kind == "common":
                yield from variations(calls, texts)

        pages = [{"query": {"term": {"category": f"category-{number}"}}} for number in range(200)]
        draws = ({"ext": {"evenrank": {"draw": number}}} for number in count())
        calls["new"] = lambda body: calls["fair"](body | next(draws))
        for what, bodies in (
            ("A category of 5,000 tied hits", pages),
            ("The whole catalogue, tied", [{"query": {"match_all": {}}}]),
        ):
            took = medians(calls, bodies, 400, 400)
            yield Row(what, "HTTP", took["fair"], "direct", took["direct"], 2.5)
            yield Row(f"{what}, for a new draw", "HTTP", took["new"], "direct", took["direct"], 2.5)
        yield from floors(engine_port, port, name, pages, "a category")


def floors(engine_port, port, name, bodies, kind) -> Iterator[Row]:
    """The least that each design could take. Only the first goes through the proxy."""
    direct, proxied = (caller(at, f"/{name}/_search") for at in (engine_port, port))
    designs = {
        "A search that merely passes through": lambda body: proxied(body | OPTED_OUT),
        "No proxy: the window, then the page": both_requests(engine_port, name, bodies, FIELDS),
        "No proxy: 100 whole hits": lambda body: direct(body | WHOLE_WINDOW),
        "No proxy: 25 whole hits, and the window as `top_hits`": lambda body: direct(body | BOTH),
    }
    took = medians({"direct": direct, **designs}, bodies, 300, 300)
    for what in designs:
        yield Row(f"{what}, {kind}", "HTTP", took[what], "direct", took["direct"])


def variations(calls, texts) -> Iterator[Row]:
    """What a tie-breaker, a cursor, a top-up and the safe way each add."""
    direct, fair = calls["direct"], calls["fair"]
    bodies = list(map(plain_search, texts[:500]))
    cursors = {
        id(body): {
            "search_after": json.loads(direct(body | TIE_BREAKER))["hits"]["hits"][9]["sort"]
        }
        for body in bodies
    }
    unknown = {"derived": {}}  # a key that keeps a search from the quick way
    lit = {"highlight": {"fields": {"title": {}}}}
    took = medians(
        {
            "direct": direct,
            "fair": fair,
            "direct tie-breaker": lambda body: direct(body | TIE_BREAKER),
            "tie-breaker": lambda body: fair(body | TIE_BREAKER),
            "cursor": lambda body: fair(body | TIE_BREAKER | cursors[id(body)]),
            "top-up": lambda body: fair(body | {"ext": {"evenrank": {"policy": "top-up"}}}),
            "dear ones": lambda body: direct(
                {"query": {"bool": {"must": body["query"], "filter": DEAR}}}
            ),
            "widened": lambda body: fair(body | unknown),
            "direct lit": lambda body: direct(body | lit),
            "widened lit": lambda body: fair(body | unknown | lit),
        },
        bodies,
        500,
        500,
    )
    yield Row("With a tie-breaker", "HTTP", took["tie-breaker"], "without", took["fair"], 1.1)
    what = "The engine alone, with a tie-breaker"
    yield Row(what, "HTTP", took["direct tie-breaker"], "without", took["direct"])
    yield Row("With a cursor", "HTTP", took["cursor"], "a plain fair search", took["fair"], 1.1)
    both = took["fair"] + took["dear ones"]
    yield Row("With a top-up", "HTTP", took["top-up"], "without, plus that group's search", both)
    yield Row("The safe way", "HTTP", took["widened"], "direct", took["direct"], 2.5)
    what = "The safe way, with highlights"
    yield Row(what, "HTTP", took["widened lit"], "direct", took["direct lit"], 2.5)
