"""How long the costliest requests delay a cheap one, and the memory of the largest `_msearch`."""

import gzip
import http.client
import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness import EVENRANK, Row
from benchmarks.load import caller, free_port, listening
from indexer import index_documents
from indexer.connection import connect
from reranker.config import MAX_WINDOW
from reranker.launcher import temporary_engine
from reranker.proxy.protocol import wire
from reranker.proxy.routes.batch import MAX_ITEMS
from reranker.proxy.routes.endpoint import MAX_VALUES

LONGEST_DELAY = 0.1
MAX_ADDED_MB = 200
TRIES = 3
PAST_A_LIMIT = (b'{"wrong"', b"a|a|", b"[0,1,2,")  # how those bodies start
POLICIES = """
traffic = { scope = "traffic" }
wide = { window = 10000 }
wide-traffic = { window = 10000, scope = "traffic" }
"""


def run(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    name, port = "strain", free_port()
    documents = (
        {"id": f"d{n}", "group": "ab"[n % 2], "title": "word " * (1 + n % 7), "body": "x" * 700}
        for n in range(MAX_WINDOW)
    )
    with temporary_engine() as url:  # never a shared one: these requests can fill its heap
        index_documents(connect(url), documents, index=name, group="group", id_field="id")
        settings = folder / "evenrank.toml"
        settings.write_text(
            f'cluster.url = "{url}"\nserver.port = {port}\nindices.{name}.group = "group"\n'
            f'log.path = "log"\n[indices.{name}.policies]\n{POLICIES}'
        )
        with listening([EVENRANK, "serve", "--config", settings], port, folder) as proxy:
            yield from measure(rng, name, port, psutil.Process(proxy.pid))


def measure(rng: np.random.Generator, name: str, port: int, proxy: psutil.Process) -> Iterator[Row]:
    # The cheap request asks nothing of the cluster, so that only the proxy can delay it.
    rerank = caller(port, f"/_evenrank/rerank/{name}", must_be_ranked=True)
    few = {"candidates": [{"id": n, "score": 9 - n, "group": "ab"[n // 4]} for n in range(8)]}
    rerank(few)
    [worker] = proxy.children()

    before = worker.memory_info().rss
    batch = b'{}\n{"size":100,"query":{"match":{"title":"word"}}}\n' * 2000
    peak = max(meanwhile(lambda: worker.memory_info().rss, port, f"/{name}/_msearch", batch))
    what = "Memory added by an `_msearch` of 2,000 searches of size 100"
    yield Row(what, "HTTP", (peak - before) / 2**20, "limit", MAX_ADDED_MB, at_most=1, unit="MB")

    before = worker.memory_info().rss
    for policy in ("default", "traffic") * 750:
        named = [{"id": n, "score": -n, "group": rng.bytes(500).hex()} for n in range(100)]
        caller(port, f"/_evenrank/rerank/{name}")({"candidates": named, "policy": policy})
    added, what = worker.memory_info().rss - before, "Memory added by 150,000 names of 1 kB"
    yield Row(what, "HTTP", added / 2**20, "limit", MAX_ADDED_MB, at_most=1, unit="MB")

    def cheap() -> float:
        start = time.perf_counter()
        rerank(few)
        return time.perf_counter() - start

    for what, path, body in costly_requests(rng, name):
        # The machine's own stalls only ever add to ours, so a miss is measured again.
        for _ in range(TRIES):
            delay = max(meanwhile(cheap, port, path, body))
            if delay < LONGEST_DELAY:
                break
        yield Row(f"A cheap call beside {what}", "HTTP", delay, "limit", LONGEST_DELAY, at_most=1)


def costly_requests(rng: np.random.Generator, name: str) -> Iterator[tuple[str, str, bytes]]:
    def text(value: object) -> bytes:
        return json.dumps(value, separators=(",", ":")).encode()

    def candidates(count: int, groups_each: int, features: int = 0) -> bytes:
        listed = [
            {
                "id": number,
                "score": count - number,
                "group": [f"g{group}" for group in rng.choice(250, groups_each, replace=False)],
                "features": {f"f{at}": round(rng.random(), 3) for at in range(features)},
            }
            for number in range(count)
        ]
        return text({"candidates": listed})

    def search(query: object) -> bytes:
        return text({"query": {"bool": {"should": [{"match_all": {}}, query]}}})

    rerank, find = f"/_evenrank/rerank/{name}", f"/{name}/_search"
    yield "100 candidates, each in 5 of 250 groups", rerank, candidates(100, 5)
    yield "100 candidates, each in 200 groups", rerank, candidates(100, 200)
    crowded = [
        {"id": n, "score": -n, "group": [*range(250 * n, 250 * n + 250)]} for n in range(100)
    ]
    yield (
        "25,000 new groups in a window",
        rerank,
        text({"candidates": crowded, "policy": "traffic"}),
    )
    sellers = [{"id": n, "score": MAX_WINDOW - n, "group": f"s{n}"} for n in range(MAX_WINDOW)]
    call = text({"candidates": sellers, "policy": "wide-traffic"})
    yield "10,000 candidates in as many groups, all in the window", rerank, call
    for policy in ("wide", "wide-traffic"):
        yield (
            f"a window of 10,000 hits, under {policy}",
            find,
            text({"ext": {"evenrank": {"policy": policy}}}),
        )
    features = MAX_VALUES // MAX_WINDOW - 4
    yield f"10,000 candidates of {features} features", rerank, candidates(MAX_WINDOW, 1, features)
    yield "15 MB of `{}` in gzip", find, b'{"wrong":[%s{}]}' % (b"{}," * 5_000_000)
    terms = [rng.bytes(28).hex() for _ in range(65_536)]
    yield "65,536 terms, 4 MB in all", find, search({"terms": {"id": terms}})
    points = rng.random((wire.MAX_CONTAINERS - 20, 9)).round(4).tolist()
    script = {"script": {"source": "true", "params": {"points": points}}}
    yield "10,000 arrays of 90,000 decimals", find, search({"script": script})
    words = "a " * (wire.MAX_PARSED_BYTES // 2 - 100)
    yield "4 MB of words", find, search({"match": {"id": words}})
    syntax = {"simple_query_string": {"query": "a " + "()" * 4999, "fields": ["id"]}}
    yield (
        "400 query strings of 10,000 characters",
        find,
        search({"bool": {"should": [syntax] * 400}}),
    )
    one = {"id": 1, "score": 1, "group": "a|" * 2_000_000}
    yield "a group of 4 MB", rerank, text({"candidates": [one]})
    page = text({"size": MAX_WINDOW})
    yield "a filtered page of 10,000 hits", f"{find}?pretty&filter_path=**._id,**.body", page
    patterns = text({"index": [name, *(f"{n}*" for n in range(800))]})
    yield "an `_msearch` with 800 patterns", "/_msearch", patterns + b'\n{"size":0}\n'
    yield "an `_msearch` of 10,000 searches", f"/{name}/_msearch", b'{}\n{"size":0}\n' * MAX_ITEMS


def meanwhile(sample: Callable[[], float], port: int, path: str, body: bytes) -> list[float]:
    """Send one request, gzipped, and take samples until its answer has been read."""
    headers = {"Content-Type": "application/json", "Content-Encoding": "gzip"}
    zipped = gzip.compress(body, compresslevel=1)

    def send() -> None:
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", path, zipped, headers)
            answer = connection.getresponse()
            while answer.read(1 << 16):
                pass
            status = answer.headers["X-Evenrank-Status"]
            is_as_meant = answer.status == 200 and "too_complex" not in status
            if not (is_as_meant or any(sign in body[:100] for sign in PAST_A_LIMIT)):
                raise RuntimeError(f"{path}: {answer.status} {status}")

    samples = []
    with ThreadPoolExecutor(1) as sender:
        sending, ended = sender.submit(send), None
        while ended is None or time.perf_counter() < ended + 0.05:  # its records come later
            samples.append(sample())
            time.sleep(0.002)
            ended = ended or (time.perf_counter() if sending.done() else None)
        sending.result()
    return samples
