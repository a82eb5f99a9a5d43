"""Read a Parquet file, or a folder of its parts."""

import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import msgspec
import numpy as np
import pyarrow as pa
from pyarrow import parquet

from indexer.basics import files
from indexer.basics.fields import is_row_number
from indexer.basics.files import Reject
from indexer.errors import EvenrankError
from indexer.formats import source
from indexer.formats.json_files import as_record, to_json
from indexer.formats.source import ArrowBatch, DataFile, FileRecord

BATCH_CELLS = 2**21
DOCUMENTS_AT_ONCE = 1000


class ParquetFiles(DataFile):
    unit = "row"

    @property
    def names(self) -> list[str]:
        return list(next(self._batches(1)).table.schema.names)

    def records(self, reject: Reject | None = None) -> Iterator[FileRecord]:
        for table, rows in self._batches(DOCUMENTS_AT_ONCE):
            documents = table.to_pylist(maps_as_pydicts="lossy")
            for row, document in zip(rows.tolist(), documents, strict=True):
                try:
                    text = to_json(document)
                except TypeError as error:
                    self.refuse(row, f"{error}. Convert that column.")
                yield as_record(row, msgspec.json.decode(text), text.decode())

    def batches(self, reject: Reject | None = None) -> Iterator[ArrowBatch]:
        return self._batches(2 * source.BATCH_ROWS)  # these rows never become Python objects

    def _batches(self, rows: int) -> Iterator[ArrowBatch]:
        done = 0
        for part in _parts(self.path) if self.path.is_dir() else [self.path]:
            # A partitioned folder keeps a column in its names, as in day=2025-01-31/part.0.parquet.
            folders = (name.partition("=") for name in part.relative_to(self.path).parent.parts)
            partition = {name: unquote(value) for name, is_pair, value in folders if is_pair}
            for table in _tables(part, rows):
                names = table.schema.names
                table = table.select(
                    [at for at, n in enumerate(names) if not (is_row_number(n) or n in partition)]
                )
                for name, value in partition.items():
                    cell = None if value == "__HIVE_DEFAULT_PARTITION__" else value
                    column = pa.repeat(pa.scalar(cell, pa.large_string()), len(table))
                    table = table.append_column(name, column)
                yield ArrowBatch(table, done + 1 + np.arange(len(table)))
                done += len(table)


def _parts(folder: Path) -> list[Path]:
    parts = [part for part in files.files_in(folder) if files.named_format(part) == "parquet"]
    if not parts:
        raise EvenrankError(f"{folder} is a folder with no .parquet files. Give a file's name.")
    # part.10 follows part.9.
    return sorted(parts, key=lambda part: re.sub(r"\d+", lambda n: n[0].zfill(20), str(part)))


def _tables(path: Path, rows: int) -> Iterator[pa.RecordBatch]:
    with files.open_bytes(path) as stream:
        try:
            file = parquet.ParquetFile(stream, buffer_size=2**16, pre_buffer=False)
            if not file.metadata.num_rows:
                yield pa.RecordBatch.from_pylist([], file.schema_arrow)
            rows = min(rows, BATCH_CELLS // (file.metadata.num_columns or 1) + 1)
            yield from file.iter_batches(rows, use_threads=False)
        except (pa.ArrowException, OSError) as error:
            raise EvenrankError(
                f"{path} is not a readable Parquet file ({error}). Check its extension."
            ) from error
