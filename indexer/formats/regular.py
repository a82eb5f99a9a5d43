"""A CSV file's regular lines, read by Arrow: the rows that the csv module would give, faster."""

from codecs import BOM_UTF8
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from indexer.formats.columns import TEXT, has_byte, matches
from indexer.formats.source import ESCAPED, ArrowBatch


def parse_regular(
    block: bytes, separator: str, header: list[str], after: int, floats: Collection[str] = ()
) -> ArrowBatch | None:
    """A row for each line; None unless each is a whole row, with its quotes where they belong.

    The columns in `floats` come as numbers if all their cells are plain ones, and else as text.
    """
    if BOM_UTF8[0] in block:  # as in `read_lines`; one byte is far quicker to look for
        block = block.removeprefix(BOM_UTF8).replace(b"\n" + BOM_UTF8, b"\n")
    ends = rf"{separator}\r\n"
    cell = rf'''(?:"(?:[^"\r\n]|"")*"|[^"{ends}][^{ends}]*|)'''
    if b'"' in block and not matches(pa.scalar(block), f"(?:{cell}[{ends}])*{cell}").as_py():
        return None
    types = {str(at): pa.float64() if name in floats else TEXT for at, name in enumerate(header)}
    # A thread of Arrow's that lets go of Python's bytes as the program ends would abort it.
    copy = pa.allocate_buffer(len(block))
    pa.FixedSizeBufferWriter(copy).write(block)
    try:
        table = csv.read_csv(
            copy,
            csv.ReadOptions(column_names=list(types)),
            csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            csv.ConvertOptions(
                column_types=types,
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=not block.isascii(),
            ),
        )
    except pa.ArrowInvalid:
        return parse_regular(block, separator, header, after) if floats else None
    columns = [column.combine_chunks() for column in table.columns]
    for at, text in enumerate(columns if b"'" in block else ()):
        if text.type == TEXT and has_byte(text, "'"):
            columns[at] = pc.replace_substring_regex(text, ESCAPED.pattern, r"\1")
    return ArrowBatch(pa.record_batch(columns, header), after + 1 + np.arange(len(table)))


def without_rows(batch: ArrowBatch, cells: list[str]) -> ArrowBatch:
    """Leave out the rows that have just these cells."""
    found = np.ones(len(batch.lines), bool)
    for text, cell in zip(batch.table.columns, cells, strict=True):
        if cell and text.type != TEXT:
            return batch
        found &= np.asarray(pc.equal(text, cell).fill_null(False) if cell else text.is_null())
        if not found.any():
            return batch
    return ArrowBatch(batch.table.filter(~found), batch.lines[~found])


def from_rows(rows: list[tuple[int, list[str]]], named: dict[str, int]) -> ArrowBatch:
    table = {
        name: pa.array([row[at] or None for _, row in rows], TEXT) for name, at in named.items()
    }
    return ArrowBatch(pa.record_batch(table), np.array([line for line, _ in rows], np.int64))
