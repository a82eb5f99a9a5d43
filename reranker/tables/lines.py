"""Split the lines of a header-less text format into Arrow arrays, keeping their line numbers."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from indexer.basics.files import open_text
from indexer.errors import EvenrankError

BLOCK_CHARACTERS = 2**22


@dataclass(frozen=True)
class Lines:
    """A block of a file's lines that are neither blank nor comments, trimmed."""

    path: Path
    text: Any
    numbers: NDArray[np.int64]
    comments: list[str]

    def fields(self, pattern: str, form: str) -> dict[str, Any]:
        """The pattern's named groups. A line that does not match is refused, citing `form`."""
        found = pc.extract_regex(self.text, f"^{pattern}$")
        if found.null_count:
            self.refuse(pc.index(found.is_null(), True).as_py(), f"expected {form}")
        return {field.name: found.field(field.name) for field in found.type}

    def refuse(self, row: int, problem: str) -> NoReturn:
        raise EvenrankError(
            f"{self.path}, line {self.numbers[row]}: {problem}, "
            f"but the line reads {self.text[row].as_py()[:80]!r}."
        )


def read_blocks(path: Path) -> Iterator[Lines]:
    done = 0
    with open_text(path) as file:
        while block := file.readlines(BLOCK_CHARACTERS):
            text = pc.utf8_trim_whitespace(pa.array(block, pa.large_string()))
            comments = pc.starts_with(text, "#")
            rows = np.flatnonzero(pc.and_not(pc.not_equal(text, ""), comments))
            yield Lines(path, text.take(rows), rows + done + 1, text.filter(comments).to_pylist())
            done += len(block)
