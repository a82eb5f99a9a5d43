"""Timing, peak memory, and the row that every benchmark reports."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

EVENRANK = str(Path(sys.executable).with_name("evenrank"))

# A child's peak memory starts from its parent's, so a small parent runs the command.
MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)
"""


@dataclass(frozen=True)
class Row:
    """One measurement beside its peer. A target bounds `ours / peer`, or its inverse."""

    what: str
    interface: str  # Python, command or HTTP
    ours: float
    peer_name: str
    peer: float
    at_most: float | None = None  # times the peer
    faster_by: float | None = None  # at least this many times
    peak_mb: float | None = None
    unit: str = "s"  # or MB

    @property
    def met(self) -> bool:
        ratio = self.ours / self.peer
        return ratio <= (self.at_most or ratio) and ratio * (self.faster_by or 0) <= 1


@contextmanager
def engine() -> Iterator[str]:
    """The cluster that the environment names, or a temporary one."""
    from reranker.launcher import temporary_engine

    named = os.environ.get("EVENRANK_TEST_URL")
    with nullcontext(named) if named else temporary_engine() as url:
        yield url


def seconds(call: Callable[[], object], repeats: int = 5) -> float:
    """The median time of `call`, after one call to warm it."""
    call()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def command(arguments: Sequence[object], cwd: Path | None = None) -> tuple[float, float]:
    """Run a command once; return its wall time in seconds and its peak memory in MB."""
    with tempfile.TemporaryFile("w+") as output:
        done = subprocess.run(
            [sys.executable, "-S", "-c", MEASURE, *map(str, arguments)],
            cwd=cwd,
            stdout=subprocess.PIPE,
            stderr=output,
            text=True,
        )
        if done.returncode:
            output.seek(0)
            raise RuntimeError(f"{arguments} failed:\n{output.read()}")
    elapsed, peak = map(float, done.stdout.split())
    return elapsed, peak / (2**20 if sys.platform == "darwin" else 2**10)
