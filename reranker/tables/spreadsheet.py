"""Read CSV and TSV as batches of text cells, with Arrow wherever the file is regular."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from indexer.basics.files import is_gzipped, refuse
from indexer.formats.delimited import Dialect, read_rows
from indexer.formats.numbers import PLAIN
from reranker.tables.cells import from_arrow

BLOCK_BYTES = 2**20  # Arrow reads dozens of blocks ahead
BATCH_ROWS = 50_000
BATCH_BYTES = 2**24
# Text that a spreadsheet would run. It is saved behind an apostrophe, which reading removes.
_SIGNS = "-=+@\uff0d\uff1d\uff0b\uff20"  # also in their full-width forms
_FORMULA = rf"'*\s*[{_SIGNS}]"


def spreadsheet_batches(path: Path, dialect: Dialect) -> Iterator[pd.DataFrame]:
    """Each frame's index counts rows from the header; `line_of` turns that into a line."""
    done = 0
    for columns in _text_columns(path, dialect):
        named = {n: _unescaped(c) for n, c in zip(dialect.names, columns, strict=True) if n}
        index = pd.RangeIndex(done, done + len(columns[0]))
        done += len(index)
        frame = pd.DataFrame({n: from_arrow(c, index) for n, c in named.items()}, copy=False)
        # Files joined end to end repeat their header.
        if any(pc.equal(named[name], name).true_count for name in islice(named, 1)):
            frame = frame[(frame != frame.columns).any(axis=1)]
        yield frame


def line_of(path: Path, dialect: Dialect, row: int) -> int:
    return next(islice(read_rows(path, dialect, refuse(path)), row, None))[0]


def _text_columns(path: Path, dialect: Dialect) -> Iterator[list[Any]]:
    done = 0
    try:
        for batch in _joined(_regular_batches(path, dialect)):
            done += len(batch)
            yield batch.columns
        if done:
            return
    except (pa.ArrowInvalid, OSError):
        pass  # the careful reader goes on from here, or says what is wrong and where
    rows = (cells for _, cells in islice(read_rows(path, dialect, refuse(path)), done, None))
    while batch := list(islice(rows, BATCH_ROWS)):
        done += len(batch)
        arrays = [pa.array(column, pa.large_string()) for column in zip(*batch, strict=True)]
        yield [pc.if_else(pc.equal(array, ""), None, array) for array in arrays]
    if not done:  # a table with no rows still has its columns
        yield [pa.array([], pa.large_string()) for _ in dialect.names]


def _regular_batches(path: Path, dialect: Dialect) -> Iterator[Any]:
    """Raises ArrowInvalid at the first batch that Arrow cannot read, or might misread."""
    if dialect.spaced or len(dialect.names) == 1:
        return
    tabs = dialect.separator == "\t"
    numbered = [str(number) for number in range(len(dialect.names))]
    with pa.input_stream(path, compression="gzip" if is_gzipped(path) else None) as stream:
        for batch in csv.open_csv(
            stream,
            csv.ReadOptions(
                column_names=numbered, skip_rows=dialect.header_end, block_size=BLOCK_BYTES
            ),
            csv.ParseOptions(
                delimiter=dialect.separator,
                quote_char=False if tabs else '"',
                newlines_in_values=not tabs,
            ),
            csv.ConvertOptions(
                column_types=dict.fromkeys(numbered, pa.large_string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        ):
            # A stray quote makes Arrow take the following lines for one cell.
            if any(has_byte(column, '"' if tabs else "\n\r") for column in batch.columns):
                raise pa.ArrowInvalid("quotes need a closer look")
            yield batch


def has_byte(text: Any, characters: str) -> bool:
    """Whether any cell may hold one of these characters: one pass over the raw bytes."""
    data = np.frombuffer(text.buffers()[2] or b"", np.uint8)
    return any((data == code).any() for code in {character.encode()[0] for character in characters})


def escaped(text: Any) -> Any:
    """Put an apostrophe before formulas. A number such as -5 needs none, nor does a lone dash."""
    if not has_byte(text, _SIGNS):
        return text
    is_formula = pc.match_substring_regex(text, f"^{_FORMULA}")
    if not is_formula.true_count:
        return text
    is_harmless = pc.match_substring_regex(text, f"^(-|{PLAIN})$")
    quoted = pc.utf8_replace_slice(text, 0, 0, "'")
    return pc.if_else(pc.and_not(is_formula, is_harmless), quoted, text)


def _unescaped(text: Any) -> Any:
    if has_byte(text, "'"):
        return pc.replace_substring_regex(text, f"^'({_FORMULA})", r"\1")
    return text


def _joined(batches: Iterator[Any]) -> Iterator[Any]:
    """Join Arrow's small batches, since pandas takes a while over each column of each one."""
    waiting, rows, size = [], 0, 0
    for batch in batches:
        waiting.append(batch)
        rows, size = rows + len(batch), size + batch.get_total_buffer_size()
        if rows >= BATCH_ROWS or size >= BATCH_BYTES:
            yield pa.concat_batches(waiting)
            waiting, rows, size = [], 0, 0
    if waiting:
        yield pa.concat_batches(waiting)
