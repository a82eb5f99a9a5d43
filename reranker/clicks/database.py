"""The temporary DuckDB database in which a log is joined and counted.

Whatever comes from a log reaches it as Arrow data, and never as part of a statement.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

import pyarrow as pa

from indexer.errors import EvenrankError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

Database: TypeAlias = "DuckDBPyConnection"

# What does not fit goes to disk. More threads would need more memory.
THREADS, MEMORY = 2, "200MB"
ROWS_AT_ONCE = 20_000  # that pass between Python and the database

_TABLES = """
-- UBI records, in the order of reading.
CREATE TABLE pages (
    query_id TEXT,
    qid TEXT,  -- NULL if the search is left out
    time TEXT,
    ids TEXT[],
    above INTEGER,  -- how many results came before this page, if the record tells
    is_only_page BOOLEAN
);
CREATE TABLE events (
    query_id TEXT,
    qid TEXT,  -- for an impression that has the query's text
    time TEXT,
    action INTEGER,  -- its bit, or 0 for an impression
    object_id TEXT,
    ordinal INTEGER  -- for an impression
);
-- Several rows may count the same pair and position.
CREATE TABLE counts (pair UBIGINT, position INTEGER, shown BIGINT, clicks BIGINT, gain DOUBLE);
"""


@contextmanager
def temporary_database() -> Iterator[Database]:
    """A database in memory, which overflows into a private folder under TMPDIR."""
    import duckdb  # only here, so that audits and training do not wait for it

    with tempfile.TemporaryDirectory(prefix="evenrank-") as folder:
        settings: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "temp_directory": folder,
            "threads": THREADS,
            "memory_limit": MEMORY,
        }
        with duckdb.connect(config=settings) as database:
            database.execute("SET enable_external_access = false; SET enable_progress_bar = false")
            database.execute(_TABLES)
            try:
                yield database
            except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
                raise EvenrankError(
                    f"There is no room to count the log ({str(error).splitlines()[0]}). "
                    "Set TMPDIR to a folder on a disk with more space."
                ) from error


def insert(database: Database, table: str, rows: Any) -> None:
    """Add `rows`, anything that `pyarrow.table` takes, with the table's columns in order."""
    database.from_arrow(pa.table(rows)).insert_into(table)


def as_rows_of(database: Database, table: str) -> Callable[[Sequence[object]], pa.RecordBatch]:
    """Makes what `insert` takes from a tuple or a dict for each row."""
    columns = pa.struct(pa.table(database.table(table).limit(0)).schema)
    return lambda rows: pa.RecordBatch.from_struct_array(pa.array(rows, columns))


def batches(database: Database, query: str) -> Iterator[pa.RecordBatch]:
    """A query's rows, through a second connection, so that the first can insert meanwhile."""
    with database.cursor() as reading:
        yield from reading.sql(query).to_arrow_reader(ROWS_AT_ONCE)


def number(database: Database, query: str) -> int:
    """The one value that a query gives, or 0 for NULL."""
    return int(database.execute(query).fetchall()[0][0] or 0)
