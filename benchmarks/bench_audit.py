"""An audit beside the time that pandas takes to read its input."""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import EVENRANK, Row, command
from tests.audit.data import biased, impressions, write_log

READ_CSV = "import sys, pandas; pandas.read_csv(sys.argv[1])"
READ_LINES = "import sys, json\nfor line in open(sys.argv[1]): json.loads(line)"


def best_command(*arguments: object) -> tuple[float, float]:
    return min(command(arguments) for _ in range(3))


def generated(rng: np.random.Generator, rows: int, size: int, groups: int) -> pd.DataFrame:
    names = [f"group {number}" for number in range(groups)]
    return biased(rows // size, size, names, seed=rng.integers(2**31))


def tables(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    path, report = folder / "table.csv", folder / "report.html"
    gap = generated(rng, 1_000_000, 100, 2)
    for what, table in {
        "with no gap": gap.assign(group=rng.permutation(gap["group"])),
        "with a gap to price": gap,
        "in 5,000 groups": generated(rng, 1_000_000, 100, 5_000),
    }.items():
        table.assign(docno="doc-" + table["docno"]).to_csv(path, index=False)
        ours, peak = best_command(EVENRANK, "audit", path, "--out", report)
        peer = ("pandas.read_csv", best_command(sys.executable, "-c", READ_CSV, path)[0])
        yield Row(f"Audit 1,000,000 rows {what}", "command", ours, *peer, 3, peak_mb=peak)


def logs(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    table, path = generated(rng, 50_000, 100, 2), folder / "impressions-1.jsonl"
    write_log(path, impressions(table, repeats=40))
    peer = ("json.loads", command([sys.executable, "-c", READ_LINES, path])[0])
    ours, peak = command([EVENRANK, "audit", path, "--out", folder / "report.html"])
    yield Row("Audit a log of 20,000 searches, window 100", "command", ours, *peer, peak_mb=peak)


def run(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    yield from tables(rng, folder)
    yield from logs(rng, folder)
