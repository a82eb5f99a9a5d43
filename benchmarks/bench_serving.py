"""A fair search beside a direct one, at window 100 and page 10, on generated documents."""

import json
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import psutil

from benchmarks.harness import EVENRANK, Row, command, engine, seconds
from benchmarks.load import (
    both_requests,
    caller,
    free_port,
    listening,
    medians,
    stalled_seconds,
    under_load,
)
from indexer import index_documents
from indexer.connection import connect
from reranker import Retriever
from reranker.config import load_settings
from reranker.training import DELTR

QUERY = {"multi_match": {"query": "{{query}}", "fields": ["title", "tags", "body"]}}
SETTINGS = """
[indices.{name}]
group = "group"
query = {{ multi_match = {{ query = "{{{{query}}}}", fields = ["title", "tags", "body"] }} }}
{extra}
[indices.{name}.features]
title = {{ match = {{ title = "{{{{query}}}}" }} }}
tags = {{ match = {{ tags = "{{{{query}}}}" }} }}
body = {{ match = {{ body = "{{{{query}}}}" }} }}
votes = {{ field = "votes", transform = "log1p" }}
rating = {{ field = "rating" }}
year = {{ field = "year" }}
"""


def documents(
    rng: np.random.Generator, words: np.ndarray, count: int, length: int
) -> Iterator[dict]:
    zipf = np.cumsum(1 / np.arange(1, len(words) + 1))

    def text(size: int) -> str:
        return " ".join(words[np.searchsorted(zipf, rng.random(size) * zipf[-1])])

    for number in range(count):
        group = "b" if rng.random() < 0.4 else "a"
        yield {
            "id": f"d{number}",
            "group": group,
            "title": text(5 if group == "b" else 4),
            "tags": text(3),
            "body": text(length),
            "votes": int(rng.pareto(1.2) * 20),
            "rating": round(rng.uniform(1, 5), 1),
            "year": int(rng.integers(1990, 2027)),
        }


def run(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    words = np.array(["".join(rng.choice(list("bcdfgklmnprtaiou"), 6)) for _ in range(20_000)])
    texts = [" ".join(rng.choice(words[20:200], 2, replace=False)) for _ in range(2000)]
    bodies = [{"query": {"multi_match": {**QUERY["multi_match"], "query": t}}} for t in texts]
    with engine() as url:
        client = connect(url)
        for label, count, length in (("0.3 KB", 50_000, 24), ("7 KB", 10_000, 1000)):
            name = f"bench-{rng.integers(2**32):x}"
            records = documents(rng, words, count, length)
            index_documents(client, records, index=name, group="group", id_field="id")
            try:
                yield from measure(url, name, label, texts, bodies, folder)
                if label == "0.3 KB":
                    yield from foreign(url, name, bodies, folder)
            finally:
                client.indices.delete(index=",".join(client.indices.get_alias(index=name)))


def measure(url, name, label, texts, bodies, folder) -> Iterator[Row]:
    path, engine_port, model = f"/{name}/_search", urlsplit(url).port, folder / "model.json"
    extras = {"plain": "", "model": f'model = "{model}"'}
    ports = {kind: free_port() for kind in (*extras, "logged", "simple")}
    for kind in (*extras, "logged"):
        (folder / f"{kind}.toml").write_text(
            f'[cluster]\nurl = "{url}"\n[server]\nport = {ports[kind]}\nadmin_port = 0\n'
            + ('[log]\npath = "log"\n' if kind == "logged" else "")
            + SETTINGS.format(name=name, extra=extras.get(kind, extras["model"]))
        )
    yield from features(name, label, texts[:500], caller(engine_port, path), bodies, folder, model)

    with ExitStack() as servers:
        processes = {}
        for kind, port in ports.items():
            serve = [EVENRANK, "serve", "--config", folder / f"{kind}.toml"]
            if kind == "simple":
                serve = [sys.executable, "-m", "benchmarks.simple_proxy", url, port]
            processes[kind] = servers.enter_context(listening(serve, port, folder))
        calls = {kind: caller(port, path, must_be_ranked=True) for kind, port in ports.items()}
        calls["direct"] = caller(engine_port, path)
        simple = calls.pop("simple")
        for kind, port in (("client", ports["plain"]), ("client direct", engine_port)):
            search = connect(f"http://127.0.0.1:{port}").search
            calls[kind] = lambda body, search=search: search(index=name, body=body)
        calls["floor"] = both_requests(engine_port, name, bodies, ["group", "id"])
        took = medians(calls, bodies, warm=3000, count=1500)

        def worker_mb(kind: str) -> float:
            return psutil.Process(processes[kind].pid).children()[0].memory_info().rss / 2**20

        for kind, what, bound in (
            ("plain", "no model", 2.5),
            ("model", "DELTR, six features", 3.5),
            ("logged", "DELTR and the impression log", None),
        ):
            what = f"Fair search, {what}, {label}"
            yield Row(
                what, "HTTP", took[kind], "direct", took["direct"], bound, None, worker_mb(kind)
            )
        what = f"Fair search, no model, {label}"
        yield Row(what, "opensearch-py", took["client"], "direct", took["client direct"], 2.5)
        what = f"Our two requests, sent straight to the engine, {label}"
        yield Row(what, "HTTP", took["floor"], "direct", took["direct"])

        if label == "7 KB":
            lit = [{**body, "highlight": {"fields": {"body": {}}}} for body in bodies]
            for what, sent, bound in (("", bodies, 2), (", highlighted", lit, 4)):
                took = medians({"ours": calls["plain"], "simple": simple}, sent, 200, 200)
                what = f"Fair search, 7 KB{what}"
                yield Row(
                    what, "HTTP", took["ours"], "100 whole hits", took["simple"], faster_by=bound
                )
        else:
            yield from loaded(ports["plain"], engine_port, name, bodies, lambda: worker_mb("plain"))


def foreign(url, name, bodies, folder) -> Iterator[Row]:
    """Copies of the index without the indexer's key, as an existing cluster would have them."""
    client, port = connect(url), free_port()
    # Shards, and how `id` is mapped. As a keyword it is a copy of `_id`, which the proxy finds.
    kinds = ((2, "keyword"), (1, "text"), (2, "text"))
    copies = {f"{name}-{shards}-{kind}": (shards, kind) for shards, kind in kinds}
    settings = f'[cluster]\nurl = "{url}"\n[server]\nport = {port}\nadmin_port = 0\n'
    with ExitStack() as stack:
        for copy, (shards, kind) in copies.items():
            mappings = {"properties": {"id": {"type": kind}}}
            body = {"settings": {"number_of_shards": shards}, "mappings": mappings}
            client.indices.create(index=copy, body=body)
            stack.callback(client.indices.delete, index=copy)
            client.reindex(body={"source": {"index": name}, "dest": {"index": copy}}, refresh=True)
            settings += f'[indices.{copy}]\ngroup = "group"\n'
        (folder / "foreign.toml").write_text(settings)
        stack.enter_context(
            listening([EVENRANK, "serve", "--config", folder / "foreign.toml"], port, folder)
        )
        for copy, (shards, kind) in copies.items():
            path = f"/{copy}/_search"
            calls = {"ours": caller(port, path, True), "direct": caller(urlsplit(url).port, path)}
            took = medians(calls, bodies, 1000, 1000)
            copied = "a field" if kind == "keyword" else "nothing"
            what = f"Your own index, no `key`, shards: {shards}, {copied} copies `_id`"
            yield Row(what, "HTTP", took["ours"], "direct", took["direct"], 2.5)


def features(name, label, texts, direct, bodies, folder, model) -> Iterator[Row]:
    """Time building a table, and train the model that is served."""
    retriever = Retriever.from_settings(load_settings(folder / "plain.toml"))
    topics = pd.DataFrame({"query": texts}).drop_duplicates()
    table = retriever.transform(topics)
    table["label"] = (table["title"] + table["rating"] + table["votes"] > 9).astype(float)
    DELTR(gamma=0).fit(table).model_.save(model)
    if label != "7 KB":
        table[["qid", "query", "docno", "label"]].to_csv(folder / "judged.csv", index=False)
        peer = seconds(lambda: [json.loads(direct({**b, "size": 100})) for b in bodies[:500]], 1)
        what, peer_name = "Features for 500 queries", "500 plain top-100 searches"
        yield Row(what, "Python", seconds(lambda: retriever.transform(topics), 1), peer_name, peer)
        arguments = ["features", "judged.csv", "--config", "plain.toml", "--out", "table.csv"]
        elapsed, peak = command([EVENRANK, *arguments], folder)
        yield Row(what, "command", elapsed, peer_name, peer, peak_mb=peak)


def collector_seconds(engine_port: int) -> float:
    [node] = connect(f"http://127.0.0.1:{engine_port}").nodes.stats(metric="jvm")["nodes"].values()
    return node["jvm"]["gc"]["collectors"]["young"]["collection_time_in_millis"] / 1000


def loaded(port, engine_port, name, bodies, worker_mb) -> Iterator[Row]:
    path = f"/{name}/_search"
    saturation, _ = under_load(port, path, bodies, 10_000)
    before = worker_mb()
    under_load(port, path, bodies, 100_000)
    what = "Worker memory after 100,000 more searches"
    yield Row(what, "HTTP", worker_mb(), "before", before, at_most=1.05, unit="MB")
    alone, _ = under_load(engine_port, path, bodies, 10_000)
    _, latencies = under_load(engine_port, path, bodies, 20_000, alone / 2)
    median, p99 = np.percentile(latencies, [50, 99])
    yield Row(
        f"The engine alone: p99 at half of {alone:,.0f} a second", "HTTP", p99, "median", median
    )
    paused = collector_seconds(engine_port)
    rate, latencies = under_load(port, path, bodies, 10_000, saturation / 2)
    paused = collector_seconds(engine_port) - paused
    median, p99 = np.percentile(latencies, [50, 99])
    yield Row(
        f"p99 at half of {saturation:,.0f} searches a second", "HTTP", p99, "median", median, 3
    )
    yield Row(
        "The engine's garbage collection in that run", "HTTP", paused, "the run", 10_000 / rate
    )
    with ProcessPoolExecutor(2) as pool:
        lost = sum(pool.map(stalled_seconds, [10, 10]))
    yield Row("Stalls over 1 ms that two idle loops meet", "Python", lost, "the run", 10)

    candidates = [{"id": n, "score": 100.0 - n, "group": "ab"[n > 40]} for n in range(100)]
    rerank, search = caller(port, f"/_evenrank/rerank/{name}"), caller(port, path)
    calls = {"ours": lambda _: rerank({"candidates": candidates}), "search": search}
    took = medians(calls, bodies, 200, 1000)
    yield Row(
        "Rerank endpoint, 100 candidates", "HTTP", took["ours"], "fair search", took["search"]
    )
