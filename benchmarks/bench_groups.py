"""Groups from outside the index, ranges, and `init`, on generated data."""

import multiprocessing
import resource
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness import EVENRANK, Row, command, engine, seconds
from indexer.connection import connect
from reranker.config import Settings, load_settings, parse_settings
from reranker.engine.hits import Hit, WindowReader
from reranker.engine.outside import _folder, load_outside_groups
from reranker.engine.schema import Schema

IDS, SELLERS, WORKERS, WINDOW = 10_000_000, 500_000, 4, 100
DOCUMENTS, BATCH = 1_000_000, 20_000


def id_of(number: int) -> str:
    return f"listing-{number * 2654435761 % 2**32:010}-{number:017}"  # as long as a UUID


def write_owners(path: Path, rng: np.random.Generator) -> None:
    with path.open("w") as file:
        file.write("id,seller\n")
        for first in range(0, IDS, BATCH):
            sellers = enumerate(rng.integers(SELLERS, size=BATCH).tolist(), first)
            file.writelines(f"{id_of(number)},seller-{seller}\n" for number, seller in sellers)


def reader_for(settings: Settings) -> WindowReader:
    index = settings.index("shop")
    outside = load_outside_groups(index, settings.cluster)
    return WindowReader.for_index(Schema("shop"), index, {}, outside)


def window_seconds(reader: WindowReader, rng: np.random.Generator, searches: int) -> float:
    """The median time to read a window. Each has new ids, so little is in the processor's cache."""
    times = []
    for _ in range(searches):
        numbers = rng.integers(IDS, size=WINDOW).tolist()
        hits = [
            Hit(index="shop", id=id_of(n), score=1.0, fields={"g": ("ab"[n % 2],), "n": (n % 20,)})
            for n in numbers
        ]
        start = time.perf_counter()
        reader.candidates(hits)
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def megabytes_with_workers(settings: Settings, rng: np.random.Generator) -> float:
    """The memory of this process and its workers, once each has loaded and searched by itself."""
    forking = multiprocessing.get_context("fork")
    searched, measured = forking.Barrier(WORKERS + 1), forking.Barrier(WORKERS + 1)

    def work() -> None:
        reader = reader_for(settings)
        window_seconds(reader, rng, 2000)  # enough to touch nearly every page
        searched.wait()
        measured.wait()

    workers = [forking.Process(target=work) for _ in range(WORKERS)]
    for worker in workers:
        worker.start()
    searched.wait(timeout=600)
    processes = [psutil.Process(), *(psutil.Process(worker.pid) for worker in workers)]
    total = sum(process.memory_full_info().pss for process in processes)
    measured.wait()
    for worker in workers:
        worker.join()
    return total / 2**20


def outside_groups(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    owners = folder / "owners.csv"
    write_owners(owners, rng)
    size = {"field": "n", "ranges": {"small": {"lt": 10}, "large": {"gte": 10}}}
    by_field, by_range, by_table = (
        parse_settings({"indices": {"shop": index}})
        for index in (
            {"group": "g"},
            {"group": "size", "derived": {"size": size}},
            {"group": "seller", "groups_from": str(owners)},
        )
    )
    without = megabytes_with_workers(by_field, rng)
    start = time.perf_counter()
    reader = reader_for(by_table)
    loading = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**10
    lines = seconds(lambda: sum(1 for _ in owners.open()), 1)
    what = f"`groups_from`, {IDS:,} ids, {SELLERS:,} sellers"
    yield Row(f"{what}: reading", "Python", loading, "counting its lines", lines, peak_mb=peak)
    old_groups = sum(file.stat().st_size for file in _folder().rglob("*.npy")) / 2**20
    during = f"{what}: memory while a reload reads, with the old groups"
    yield Row(during, "Python", peak + old_groups, "the limit", 500, at_most=1, unit="MB")

    plain = window_seconds(reader_for(by_field), rng, 3000)
    for name, other in ((what, reader), ("`derived` ranges", reader_for(by_range))):
        added = window_seconds(other, rng, 3000) - plain
        yield Row(f"{name}: added to a search", "Python", added, "the limit", 1e-4, at_most=1)

    # The worst moment: the supervisor still has the old groups, and the workers the new ones.
    with owners.open("a") as file:
        file.write("one-more,seller-0\n")
    added = megabytes_with_workers(by_table, rng) - without
    what += f": memory of {WORKERS} workers after a reload"
    yield Row(what, "Python", added, "the limit", 500, at_most=1, unit="MB")


def finding_a_key(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    name = f"evenrank-bench-{secrets.token_hex(4)}"
    properties = {field: {"type": "keyword"} for field in ("sku", "seller")}
    settings = {"number_of_shards": 2, "number_of_replicas": 0, "refresh_interval": -1}
    with engine() as url:
        client = connect(url)
        body = {"settings": settings, "mappings": {"properties": properties}}
        client.indices.create(index=name, body=body)
        try:
            for first in range(0, DOCUMENTS, BATCH):
                sellers = enumerate(rng.integers(5000, size=BATCH).tolist(), first)
                lines = (
                    f'{{"index":{{"_id":"p{n}"}}}}\n{{"sku":"p{n}","seller":"s{seller}"}}\n'
                    for n, seller in sellers
                )
                client.bulk(index=name, body="".join(lines), filter_path="errors")
            client.indices.refresh(index=name)
            arguments = [EVENRANK, "init", "--index", name, "--group", "seller", "--url", url]
            elapsed, peak = command(arguments, folder)
        finally:
            client.indices.delete(index=name)
    assert load_settings(folder / "evenrank.toml").index(name).key == "sku"
    starting, _ = command([EVENRANK, "--help"])
    what = f"`init` with its search for a key, {DOCUMENTS:,} documents in two shards"
    yield Row(what, "command", elapsed, "`evenrank --help`", starting, peak_mb=peak)


def run(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    yield from outside_groups(rng, folder)
    yield from finding_a_key(rng, folder)
