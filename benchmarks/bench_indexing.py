"""The indexer against opensearch-py's bulk helper and ready-made bodies, and tables against pandas.

Every indexing contender gets the same generated documents and the same mapping, creates its index,
and ends with a refresh. Commands are timed whole, with their start-up. Each figure is the best of
its rounds, which alternate between the contenders.
"""

import json
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from opensearchpy import OpenSearch, helpers

from benchmarks.harness import EVENRANK, Row, command, engine, seconds
from indexer import index_files
from indexer.connection import connect
from reranker.tables import read_table, write_table

ROUNDS = 2
BODY_DOCUMENTS = 5000
HELPER_SCRIPT = """
import json, sys
from opensearchpy import OpenSearch, helpers
url, index, path, definition = sys.argv[1:]
client = OpenSearch(url, timeout=60)
client.indices.create(index=index, body=json.loads(definition))
actions = ({"_id": found["id"], "_source": found} for found in map(json.loads, open(path)))
helpers.bulk(client, actions, index=index)
client.indices.refresh(index=index)
"""


def run(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    with engine() as url:
        for size in (2_000, 60_000):
            yield from indexing(url, documents(rng, size), folder / "documents.jsonl")
    for size in (1_000, 1_000_000):
        yield from tables(rng, size, folder / "table.csv")
    yield from wide_tables(rng, folder)


def documents(rng: np.random.Generator, size: int) -> pd.DataFrame:
    words = np.array(["".join(w) for w in rng.choice(list("abcdeghilmnoprstu"), (20_000, 6))])
    text = words[rng.zipf(1.2, (size, 44)) % len(words)]
    return pd.DataFrame(
        {
            "id": rng.permutation(size).astype(str),
            "title": [" ".join(row) for row in text[:, :4]],
            "body": [" ".join(row) for row in text[:, 4:]],
            "gender": rng.choice(["female", "male"], size),
            "votes": rng.integers(0, 10_000, size),
            "rating": rng.uniform(0, 10, size).round(2),
        }
    )


def indexing(url: str, frame: pd.DataFrame, path: Path) -> Iterator[Row]:
    frame.to_json(path, orient="records", lines=True)
    client, name = connect(url), f"evenrank-bench-{secrets.token_hex(4)}"
    index_files(client, path, index=name, group="gender")  # also warms the engine
    definition = take_definition(client, name)
    pairs = [
        f'{{"index":{{"_id":"{id_}"}}}}\n{line}\n'
        for id_, line in zip(frame["id"], path.read_text().splitlines(), strict=True)
    ]
    starts = range(0, len(pairs), BODY_DOCUMENTS)
    bodies = ["".join(pairs[start : start + BODY_DOCUMENTS]).encode() for start in starts]
    peaks = []

    def with_own_index(load: Callable[[], object]) -> None:
        client.indices.create(index=name, body=definition)
        load()
        client.indices.refresh(index=name)

    def helper() -> None:
        with path.open() as lines:
            actions = ({"_id": found["id"], "_source": found} for found in map(json.loads, lines))
            helpers.bulk(client, actions, index=name)

    def post() -> None:
        for body in bodies:
            client.bulk(body=body, index=name, filter_path="errors")

    ours = [EVENRANK, "index", path, "--index", name, "--group", "gender", "--url", url]
    script = [sys.executable, "-c", HELPER_SCRIPT, url, name, path, json.dumps(definition)]
    contenders: dict[str, Callable[[], object]] = {
        "Python": lambda: index_files(client, path, index=name, group="gender"),
        "helper": lambda: with_own_index(helper),
        "command": lambda: peaks.append(command(ours)[1]),
        "script": lambda: command(script),
        "bodies": lambda: with_own_index(post),
    }
    best = dict.fromkeys(contenders, np.inf)
    for contender in list(contenders) * ROUNDS:
        start = time.perf_counter()
        contenders[contender]()
        best[contender] = min(best[contender], time.perf_counter() - start)
        assert client.count(index=name)["count"] == len(frame)
        take_definition(client, name)

    what, large = f"Index {len(frame):,} documents", len(frame) > 10_000
    level, near = (1, 1 / 0.85) if large else (None, None)  # start-up decides the small case
    yield Row(what, "Python", best["Python"], "helpers.bulk", best["helper"], level)
    yield Row(what, "Python", best["Python"], "ready-made bodies", best["bodies"], near)
    for peer, key, target in [
        ("a helpers.bulk script", "script", level),
        ("ready-made bodies", "bodies", near),
    ]:
        yield Row(what, "command", best["command"], peer, best[key], target, peak_mb=max(peaks))


def take_definition(client: OpenSearch, name: str) -> dict[str, object]:
    """Delete the index, and return the body that creates it again."""
    [(index, found)] = client.indices.get(index=name).items()
    client.indices.delete(index=index)
    return {"settings": {"number_of_replicas": 0}, "mappings": found["mappings"]}


def tables(rng: np.random.Generator, size: int, path: Path) -> Iterator[Row]:
    frame = pd.DataFrame(
        {
            "qid": (np.arange(size) // 100).astype(str),
            "docno": rng.permutation(size).astype(str),
            "group": rng.choice(["female", "male"], size),
            "label": rng.integers(0, 4, size),
            "score": rng.random(size),
            "bm25": rng.random(size).round(4),
        }
    )
    for what, ours, peer_name, peer in [
        (
            "Write",
            lambda: write_table(frame, path),
            "to_csv",
            lambda: frame.to_csv(path, index=False),
        ),
        ("Read", lambda: read_table(path), "read_csv", lambda: pd.read_csv(path)),
    ]:
        repeats = 1 if size > 10_000 else 20
        yield Row(
            f"{what} {size:,} rows of CSV",
            "Python",
            seconds(ours, repeats),
            f"pandas {peer_name}",
            seconds(peer, repeats),
        )


def wide_tables(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    """Whole processes that read a training table, so that their peak memory can be compared."""
    size = 500_000
    frame = pd.DataFrame(rng.normal(size=(size, 50)).round(5)).add_prefix("x")
    frame = frame.assign(qid=np.arange(size) // 100, docno=np.arange(size))
    for extension, peer in [("parquet", "read_parquet"), ("csv", "read_csv")]:
        path = folder / f"wide.{extension}"
        write_table(frame, path)
        ours = "import sys, reranker; reranker.read_table(sys.argv[1])"
        theirs = f"import sys, pandas; pandas.{peer}(sys.argv[1])"
        elapsed, peak = command([sys.executable, "-c", ours, path])
        peer_elapsed, peer_peak = command([sys.executable, "-c", theirs, path])
        what = f"Read {size:,} rows of 50 features from {extension}"
        yield Row(what, "Python", elapsed, f"pandas {peer}", peer_elapsed)
        yield Row(f"{what}: memory", "Python", peak, f"pandas {peer}", peer_peak, 1.1, unit="MB")
