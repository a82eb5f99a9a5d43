"""Run each `bench_*` module's `run(rng, folder)` and print its rows as a Markdown table."""

import argparse
import compileall
import secrets
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np

from benchmarks.harness import Row
from reranker.core.kernels import always_compile


def amount(value: float, unit: str) -> str:
    if unit != "s":
        return f"{value:,.0f} {unit}"
    scale, name = (1, "s") if value >= 1 else (1e3, "ms") if value >= 1e-3 else (1e6, "µs")
    return f"{value * scale:.3g} {name}"


def line(row: Row) -> str:
    ratio = row.ours / row.peer
    result = f"{1 / ratio:,.1f}× faster" if row.faster_by else f"{ratio:#.3g}×"
    target = f"≤ {row.at_most:.3g}×" if row.at_most else ""
    target += f"≥ {row.faster_by:g}× faster" if row.faster_by else ""
    cells = [
        row.what,
        row.interface,
        amount(row.ours, row.unit),
        f"{row.peer_name}: {amount(row.peer, row.unit)}",
        result,
        target + ("" if row.met else " **missed**"),
        amount(row.peak_mb, "MB") if row.peak_mb else "",
    ]
    return f"| {' | '.join(cells)} |"


def print_suite(suite: str, seed: int) -> None:
    for package in ("reranker", "indexer"):  # as pip does, and has done for each peer
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    always_compile()  # calls in this process are timed as in a program that has run for a while
    print(f"\n### {suite.capitalize()}, seed {seed}\n")
    print("| What | Through | evenrank | Peer | Ratio | Target | Peak memory |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        rng = np.random.default_rng(seed)
        for row in import_module(f"benchmarks.bench_{suite}").run(rng, Path(folder)):
            print(line(row), flush=True)


def main() -> None:
    suites = sorted(p.stem.removeprefix("bench_") for p in Path(__file__).parent.glob("bench_*.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(suites)}; default: all")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(2**31))
    arguments = parser.parse_args()
    if len(arguments.suites) == 1:
        print_suite(arguments.suites[0], arguments.seed)
        return
    # A process for each, since peak memory would count what earlier suites had started.
    for suite in arguments.suites or suites:
        alone = [sys.executable, "-m", "benchmarks", suite, "--seed", str(arguments.seed)]
        subprocess.run(alone, check=True)


main()
