"""An audit beside the time that pandas takes to read its input."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import EVENRANK, Row, command, seconds
from reranker import FairExposure, Reranker, read_table
from reranker.audit import audit_log, compare
from reranker.clicks import simulate_clicks
from tests.audit.data import biased, impressions, write_log

# Rows, rows for each query, and groups.
SHAPES = [(1_000, 100, 2), (1_000_000, 10, 2), (1_000_000, 100, 2), (1_000_000, 1_000, 12)]
READ_CSV = "import sys, pandas; pandas.read_csv(sys.argv[1])"
READ_LINES = "import sys, json\nfor line in open(sys.argv[1]): json.loads(line)"


def best_command(*arguments: object) -> tuple[float, float]:
    return min(command(arguments) for _ in range(3))


def generated(rng: np.random.Generator, rows: int, size: int, groups: int) -> pd.DataFrame:
    names = [f"group {number}" for number in range(groups)]
    return biased(rows // size, size, names, seed=rng.integers(2**31))


def audit_file(path: Path) -> str:
    return compare(read_table(path)).to_html()


def tables(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    path, report = folder / "table.csv", folder / "report.html"
    for rows, size, groups in SHAPES:
        table = generated(rng, rows, size, groups)
        table.assign(docno="doc-" + table["docno"]).to_csv(path, index=False)
        what = f"{rows:,} rows, {size:,} a query, {groups} groups"
        target = 3 if rows > 1_000 else None
        if target:
            peer = ("pandas.read_csv", seconds(partial(pd.read_csv, path), 3))
            in_memory = seconds(partial(compare, read_table(path)), 3)
            yield Row(f"Audit {what}", "Python", in_memory, *peer, at_most=target)
            whole = seconds(partial(audit_file, path), 3)
            yield Row(f"Read, audit and report {what}", "Python", whole, *peer)
        ours, peak = best_command(EVENRANK, "audit", path, "--out", report)
        peer = ("pandas.read_csv", best_command(sys.executable, "-c", READ_CSV, path)[0])
        yield Row(f"Read, audit and report {what}", "command", ours, *peer, target, peak_mb=peak)


def without_a_gap(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    """The other tables have a gap, so their audits also load the solver to price it."""
    path, table = folder / "even.csv", generated(rng, 1_000_000, 100, 2)
    table["group"] = rng.permutation(table["group"])
    table.assign(docno="doc-" + table["docno"]).to_csv(path, index=False)
    ours, peak = best_command(EVENRANK, "audit", path, "--out", folder / "report.html")
    peer = ("pandas.read_csv", best_command(sys.executable, "-c", READ_CSV, path)[0])
    what = "Read, audit and report 1,000,000 rows with no gap to price"
    yield Row(what, "command", ours, *peer, at_most=3, peak_mb=peak)


def sellers(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    """Thousands of groups may take twice the time of two, and their report 1 MB."""
    report, python, commands = folder / "report.html", [], []
    for groups in (2, 5_000):
        path = folder / f"{groups}.csv"
        generated(rng, 1_000_000, 100, groups).to_csv(path, index=False)
        python.append(seconds(partial(audit_file, path), 3))
        commands.append(best_command(EVENRANK, "audit", path, "--out", report))
    what = "Read, audit and report 1,000,000 rows, 5,000 groups"
    yield Row(what, "Python", python[1], "2 groups", python[0], at_most=2)
    (two, _), (many, peak) = commands
    yield Row(what, "command", many, "2 groups", two, at_most=2, peak_mb=peak)
    size = report.stat().st_size / 1e6
    yield Row("The report on 5,000 groups", "command", size, "the limit", 1, at_most=1, unit="MB")


def clicks(rng: np.random.Generator) -> Iterator[Row]:
    judged = generated(rng, 20_000, 20, 2)
    log = simulate_clicks(judged, searches=100_000, random_state=rng)
    ours = seconds(partial(compare, log), 1)
    peer = seconds(partial(compare, log.drop(columns="click")), 1)
    yield Row("Audit a click log of 1,000,000 rows", "Python", ours, "without its clicks", peer)


def policy(rng: np.random.Generator) -> Iterator[Row]:
    table = generated(rng, 100_000, 100, 2)
    fair = Reranker(policy=FairExposure("demographic_parity"))
    ours = seconds(lambda: compare(table, None, {"fair": fair}), 3)
    peer = seconds(lambda: fair.transform(table), 3)
    yield Row("Audit a policy's distribution, 100,000 rows", "Python", ours, "one draw", peer)


def logs(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    table, path = generated(rng, 50_000, 100, 2), folder / "impressions-1.jsonl"
    for repeats in (4, 40):
        write_log(path, impressions(table, repeats=repeats))
        what = f"Audit a log of {500 * repeats:,} searches, window 100"
        peer = ("json.loads", command([sys.executable, "-c", READ_LINES, path])[0])
        yield Row(what, "Python", seconds(partial(audit_log, path), 1), *peer)
        ours, peak = command([EVENRANK, "audit", path, "--out", folder / "report.html"])
        yield Row(what, "command", ours, *peer, peak_mb=peak)


def run(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    yield from tables(rng, folder)
    yield from without_a_gap(rng, folder)
    yield from sellers(rng, folder)
    yield from clicks(rng)
    yield from policy(rng)
    yield from logs(rng, folder)
