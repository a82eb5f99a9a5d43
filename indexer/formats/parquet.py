"""Stream a Parquet file in batches."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from indexer.basics.files import open_bytes
from indexer.errors import EvenrankError

BATCH_CELLS = 2**20


def parquet_batches(path: Path, rows: int) -> Iterator[Any]:
    """Yield Arrow record batches of at most `rows`. A file with no rows gives an empty one."""
    # Imported here, since indexing text files should not wait for it.
    import pyarrow as pa
    from pyarrow import parquet

    with open_bytes(path) as stream:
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
