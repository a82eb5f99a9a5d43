"""Write the database that `OutsideGroups` reads. This runs as a child process."""

import gc
import logging
import sqlite3
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from indexer.basics.fields import find_name
from indexer.basics.groups import Spellings, check_categories, group_names, listed_twice
from indexer.errors import EvenrankError, did_you_mean
from reranker.engine.groups import GroupCounts
from reranker.engine.outside import (
    CONTENTS,
    DATABASE,
    Contents,
    ReadingJob,
    file_version,
    hash_ids,
    read_cells,
)
from reranker.engine.outside_sources import IndexSource, TableSource

MAX_IDS = 1_000_000_000
SLICE = 2**56  # of the hashes, whose groups are counted at once

_TABLES = """
    PRAGMA journal_mode = OFF;
    PRAGMA synchronous = OFF;
    CREATE TABLE documents (id INTEGER PRIMARY KEY, cells TEXT);
    CREATE TEMP TABLE listed (id INTEGER, cells TEXT);
"""
# In the order of their keys, rows go in many times faster.
_SORT = "INSERT OR IGNORE INTO documents SELECT * FROM listed ORDER BY id"
_CLASH = "SELECT id FROM listed JOIN documents USING (id) WHERE listed.cells != documents.cells"
_CELLS = "SELECT group_concat(cells, char(9)) FROM documents WHERE id BETWEEN ? AND ?"


class DatabaseWriter:
    """Reads a job's source, and writes its database and `Contents`."""

    def __init__(self, job: ReadingJob) -> None:
        self._job = job
        self._started, self._version = time.monotonic_ns(), file_version(job.source)
        self._source: TableSource | IndexSource
        if isinstance(job.source, str):
            self._source = TableSource(job.source, job)
        else:
            self._source = IndexSource(job.source.index, job)
        self._spellings = {name: Spellings(limit=None) for name in job.attributes}
        self._found: set[str] = set()  # the attributes that some row has

    def write(self, folder: Path) -> None:
        with closing(sqlite3.connect(folder / DATABASE)) as database, database:
            database.executescript(_TABLES)
            listed = self._list(database)
            self._check_found()
            repeats = listed - database.execute(_SORT).rowcount
            if repeats and (clash := database.execute(_CLASH).fetchone()):
                self._refuse_as_repeated(clash[0])
            counts = self._count(database)
        merges = [
            f"In {self._source.name}, {attribute!r}: {spellings.merges()}"
            for attribute, spellings in self._spellings.items()
            if spellings.merged
        ]
        notes = list(filter(None, [self._source.note, *merges]))
        contents = Contents(counts, self._source.precisions, notes, self._version, self._started)
        (folder / CONTENTS).write_bytes(msgspec.json.encode(contents))

    def _list(self, database: sqlite3.Connection) -> int:
        """Copy the source's rows that have a group, and return how many those are."""
        name, blank, listed = self._source.name, "\t" * (len(self._job.attributes) - 1), 0
        for ids, cells in self._source.batches():
            texts = [self._texts(a, cells.get(a, [None] * len(ids))) for a in self._job.attributes]
            joined = map("\t".join, zip(*texts, strict=True))
            rows = zip(hash_ids(ids, self._job.seed), joined, strict=True)
            filled = (row for row in rows if row[1] != blank)
            listed += database.executemany("INSERT INTO listed VALUES (?, ?)", filled).rowcount
            if listed > MAX_IDS:
                raise EvenrankError(f"{name} has over {MAX_IDS:,} rows, which is the limit.")
        if file_version(self._job.source) != self._version:
            raise EvenrankError(
                f"{name} changed while it was read. "
                "Write it under another name, and then rename it."
            )
        return listed

    def _texts(self, attribute: str, cells: Sequence[Any]) -> list[str]:
        """An attribute's cells as `read_cells` takes them."""
        if self._job.attributes[attribute]:
            texts = [repr(cell) if cell is not None and cell == cell else "" for cell in cells]
        elif dict in map(type, cells):
            raise EvenrankError(
                f"In {self._source.name}, {attribute!r} is an object. Name a field inside it."
            )
        else:
            texts = [text or "" for text in map(self._spellings[attribute].cell, cells)]
        if any(texts):
            self._found.add(attribute)
        return texts

    def _count(self, database: sqlite3.Connection) -> dict[str, GroupCounts]:
        values: dict[str, Counter[Any]] = {a: Counter() for a in self._job.attributes}
        for lowest in range(-(2**63), 2**63, SLICE):
            [text] = database.execute(_CELLS, (lowest, lowest + SLICE - 1)).fetchone()
            for attribute, groups in read_cells(text, self._job, self._source.precisions).items():
                values[attribute].update(groups)
        counts = {}
        for attribute in sorted(self._found):
            derived = self._job.attributes[attribute]
            sizes = Counter(dict.fromkeys(derived.ranges if derived else (), 0))
            # Sorted, so that groups of one size do not come in an order that the seed decides.
            for value, size in sorted(values.pop(attribute).items(), key=str):
                for name in group_names(value):
                    sizes[name] += size
            counts[attribute] = GroupCounts.of(sizes)
            if not derived:
                where = f"In {self._source.name}, {attribute!r}"
                check_categories(counts[attribute].documents, where)
        return counts

    def _check_found(self) -> None:
        """An attribute that the source does not name at all comes from the search index."""
        source = self._source
        absent = [field for name, field in self._job.fields.items() if name not in self._found]
        blank = [field for field in absent if find_name([field], source.fields)]
        if wanted := blank or ([] if self._found else absent):
            hint = "" if blank else did_you_mean(wanted[0], source.fields)
            raise EvenrankError(
                f"No document has {' or '.join(map(repr, wanted))} in {source.name}.{hint} "
                f"Its fields: {', '.join(source.fields[:40]) or 'none'}."
            )

    def _refuse_as_repeated(self, hashed: int) -> NoReturn:
        found = (
            ids[hashes.index(hashed)]
            for ids, _ in self._source.batches()
            if hashed in (hashes := hash_ids(ids, self._job.seed))
        )
        raise listed_twice(next(found, ""), self._source.name)


def decode_job(request: bytes) -> ReadingJob:
    return msgspec.json.decode(request, type=ReadingJob, dec_hook=lambda _, path: Path(path))


def main() -> None:
    """The job comes on standard input. What is wrong, if anything, goes to standard output."""
    logging.disable()
    gc.set_threshold(50_000)  # by default, walking each batch of rows takes a third of the time
    try:
        DatabaseWriter(decode_job(sys.stdin.buffer.read())).write(Path(sys.argv[1]))
    except (EvenrankError, OSError, sqlite3.Error) as error:
        sys.stdout.buffer.write(" ".join(str(error).split()).encode(errors="replace"))
        sys.exit(1)


if __name__ == "__main__":
    main()
