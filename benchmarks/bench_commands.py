"""What every command pays before it starts its work."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import EVENRANK, Row, command

README = Path(__file__).parents[1] / "README.md"
FILL_CACHE = "from reranker.core.kernels import always_compile; always_compile()\n"


def run(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    def median(*arguments: str) -> tuple[float, float]:
        return sorted(command(arguments) for _ in range(9))[4]

    pandas, _ = median(sys.executable, "-c", "import pandas")
    for words in (["--help"], ["train", "--help"]):
        elapsed, peak = median(EVENRANK, *words)
        what = f"`evenrank {' '.join(words)}`"
        yield Row(what, "command", elapsed, "import pandas", pandas, at_most=0.5, peak_mb=peak)
    yield from first_use(rng, folder)


def first_use(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    """Each job with nothing in numba's cache, and again with all that it could want there."""
    rows = np.arange(50 * 100)
    quality, hype, luck = rng.normal(size=(3, len(rows)))
    group = rng.choice(["a", "b"], len(rows), p=[0.3, 0.7])
    table = {"qid": rows // 100, "docno": rows, "group": group, "quality": quality, "hype": hype}
    table |= {"score": 9 + quality - (group == "a"), "label": 1 * (quality + luck > 1)}
    pd.DataFrame(table).to_csv(folder / "small.csv", index=False)
    example = re.findall(r"```python\n(.*?)```", README.read_text(), re.DOTALL)[0]
    train = ["train", "small.csv", "--out", "model.json"]
    jobs = {
        "`rerank`, 5,000 rows": (_running("rerank", "small.csv", "--out", "fair.csv"), 2),
        "`audit`, 5,000 rows": (_running("audit", "small.csv", "--out", "audit.html"), 2),
        "README example": (example, 2),
        "`train`, 5,000 rows": (_running(*train), None),  # its loss is always compiled
    }
    for number, (what, (code, target)) in enumerate(jobs.items()):
        command([sys.executable, "-c", FILL_CACHE + code], folder)
        empty_cache = ["env", f"NUMBA_CACHE_DIR={folder / str(number)}"]
        first, peak = command([*empty_cache, sys.executable, "-c", code], folder)
        later, _ = command([sys.executable, "-c", code], folder)
        yield Row(f"The first {what}", "command", first, "a later one", later, target, peak_mb=peak)


def _running(*words: str) -> str:
    return f"import sys; from reranker.cli import main; sys.exit(main({list(words)!r}))"
