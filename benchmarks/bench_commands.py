"""What every command pays before it starts its work."""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import EVENRANK, Row, command


def run(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    def median(*arguments: str) -> tuple[float, float]:
        return sorted(command(arguments) for _ in range(9))[4]

    pandas, _ = median(sys.executable, "-c", "import pandas")
    for words in (["--help"], ["train", "--help"]):
        elapsed, peak = median(EVENRANK, *words)
        what = f"`evenrank {' '.join(words)}`"
        yield Row(what, "command", elapsed, "import pandas", pandas, at_most=0.5, peak_mb=peak)
