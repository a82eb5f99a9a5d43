"""Write a table in the format that its extension names."""

from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from indexer.basics.atomic import atomic_path
from indexer.basics.files import is_gzipped, named_format, suffix
from indexer.errors import EvenrankError
from indexer.formats.columns import has_byte, matches
from indexer.formats.json_files import to_json
from indexer.formats.numbers import PLAIN
from indexer.formats.source import BATCH_ROWS, FORMULA, FORMULA_SIGNS
from reranker.tables.headerless import run_columns
from reranker.tables.standard import AnyFrame, as_pandas

_WRITABLE = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".pq", ".run", ".trec")


def check_writable(path: str | Path) -> None:
    """Refuse a name that `write_table` would refuse, before any long work is done."""
    if suffix(Path(path)) not in _WRITABLE:
        raise EvenrankError(f"Cannot write {path}: end its name in one of {', '.join(_WRITABLE)}.")


def write_table(frame: AnyFrame, path: str | Path) -> None:
    """Write a pandas or polars DataFrame, without its index. A failed write leaves the old file.

    The extension chooses CSV, TSV, JSON Lines, Parquet or a TREC run; add .gz to compress it.
    """
    frame, path = as_pandas(frame), Path(path)
    check_writable(path)
    kind = named_format(path)
    table = _arrow_table(run_columns(frame, path) if kind == "run" else frame)
    compression = "gzip" if is_gzipped(path) else None
    with atomic_path(path) as scratch, pa.output_stream(scratch, compression) as stream:
        if kind == "parquet":
            parquet.write_table(table, stream)
        elif kind == "run":
            options = csv.WriteOptions(include_header=False, delimiter=" ", quoting_style="none")
            csv.write_csv(table, stream, options)
        elif kind == "jsonl":
            for batch in table.to_batches(BATCH_ROWS):
                stream.write(b"".join([to_json(row) + b"\n" for row in batch.to_pylist()]))
        else:
            _write_delimited(table, stream, "\t" if kind == "tsv" else ",")


def _arrow_table(frame: pd.DataFrame) -> Any:
    columns = {}
    for name, column in frame.items():
        try:
            columns[str(name)] = pa.array(column, from_pandas=True)
        except (pa.ArrowException, OverflowError):  # cells of mixed types
            columns[str(name)] = pa.array(column.astype("str"))
    return pa.table(columns)


def _write_delimited(table: Any, stream: Any, separator: str) -> None:
    header = pa.record_batch({name: [name] for name in table.column_names})
    for batch in [header, *table.to_batches(BATCH_ROWS)]:
        columns = [_as_cells(column) for column in batch.columns]
        texts = [column for column in columns if pa.types.is_large_string(column.type)]
        # Arrow quotes all text or none, so quotes appear only in the batches that need some.
        # Spreadsheets also split at tabs and semicolons, after which a formula could start.
        quoted = any(has_byte(text, separator + '"\r\n\t;') for text in texts)
        style = "needed" if quoted else "none"
        options = csv.WriteOptions(include_header=False, delimiter=separator, quoting_style=style)
        csv.write_csv(pa.record_batch(columns, batch.schema.names), stream, options)


def _as_cells(column: Any) -> Any:
    if pa.types.is_nested(column.type):
        values = column.to_pylist()
        column = pa.array([None if v is None else to_json(v).decode() for v in values])
    if pa.types.is_primitive(column.type):
        return column
    text = pa.concat_arrays([column.cast(pa.large_string())])  # a copy, without other rows' bytes
    if not has_byte(text, FORMULA_SIGNS):
        return text
    # A formula gets an apostrophe in front. A number such as -5 needs none, nor does a lone dash.
    is_formula = pc.match_substring_regex(text, f"^{FORMULA}")
    if not is_formula.true_count:
        return text
    needs_one = pc.and_not(is_formula, matches(text, f"-|{PLAIN}"))
    return pc.if_else(needs_one, pc.utf8_replace_slice(text, 0, 0, "'"), text)
