"""Read `groups_from` into the arrays that `OutsideGroups` maps. This runs as a child process.

It uses no pandas, which the serving image leaves out.
"""

import logging
import math
import sys
import time
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from indexer.basics import files
from indexer.basics.fields import name_key, value_at
from indexer.basics.groups import check_categories
from indexer.errors import EvenrankError, did_you_mean
from indexer.formats.delimited import sniff
from indexer.formats.numbers import NO_NUMBER, to_plain
from indexer.formats.readers import read_documents
from indexer.loading.corpus import id_text, usual_id_field
from reranker.config import ClusterSettings
from reranker.core.groups import Spellings
from reranker.core.ranges import Derived
from reranker.engine.groups import MOST_GROUPS, FieldGroups, GroupCounts, RangeGroups, names_in
from reranker.engine.hits import Hit, every_hit, read_field
from reranker.engine.outside import CONTENTS, Contents, ReadingJob, file_version, hash_ids
from reranker.engine.schema import read_schema

ROWS_AT_ONCE = 5000
MOST_IDS = 1_000_000_000
IDS_PER_BUCKET = 4  # on average, or up to twice as many

Batch = tuple[list[str], dict[str, Sequence[Any]]]  # ids, and each attribute's values


class NameColumn:
    """An attribute whose values are groups. Each distinct value gets a number; 0 is no group."""

    def __init__(self) -> None:
        self.values = array("I")
        self._numbers = {"": 0}
        self._spellings = Spellings()

    @property
    def is_blank(self) -> bool:
        return len(self._numbers) == 1

    def add(self, cells: Sequence[Any]) -> None:
        numbers = self._numbers
        for cell in cells:
            is_known = isinstance(cell, str) and cell in numbers
            name = cell if is_known else "|".join(names_in(self._spellings[cell]))
            self.values.append(numbers.setdefault(name, len(numbers)))

    def arrays(self, rows: NDArray[np.uint32]) -> dict[str, NDArray[Any]]:
        values = np.asarray(self.values).astype(np.min_scalar_type(len(self._numbers)))
        names = [name.encode() for name in self._numbers]
        return {
            "values": np.pad(values[rows], (0, 1)),
            "starts": np.cumsum([0, *map(len, names)]),
            "names": np.frombuffer(b"".join(names), np.uint8),
        }

    def count(self, values: NDArray[Any]) -> GroupCounts:
        sizes = np.bincount(values, minlength=len(self._numbers))
        names, counts = list(self._numbers), Counter[str]()
        largest = 1 + np.argsort(-sizes[1:], kind="stable")[: 2 * MOST_GROUPS]
        for number in largest.tolist():
            counts.update(dict.fromkeys(names[number].split("|"), int(sizes[number])))
        return GroupCounts.of(counts, is_complete=len(largest) == len(names) - 1)


class NumberColumn:
    """A derived attribute. Its numbers are kept, since ranges such as "now-30d" move."""

    def __init__(self, derived: Derived, precision: str) -> None:
        self.values = array("d")
        self._derived, self._precision = derived, precision

    @property
    def is_blank(self) -> bool:
        return bool(np.isnan(self.values).all())

    def add(self, cells: Sequence[Any]) -> None:
        self.values.frombytes(np.array(cells, np.float64).tobytes())

    def arrays(self, rows: NDArray[np.uint32]) -> dict[str, NDArray[Any]]:
        values = np.full(len(rows) + 1, math.nan)
        np.take(np.asarray(self.values), rows, out=values[:-1], mode="clip")
        return {"values": values}

    def count(self, values: NDArray[Any]) -> GroupCounts:
        places = self._derived.places(values, self._precision)
        sizes = {name: int((places == at).sum()) for at, name in enumerate(self._derived.ranges)}
        return GroupCounts.of(Counter(sizes))


class TableSource:
    """A file with a row for each document: its id, and a column for each attribute."""

    def __init__(self, path: Path, attributes: dict[str, Derived | None]) -> None:
        self.name, self._path, self._attributes = str(path), path, attributes
        self.fields: list[str] = []  # those seen, for messages
        self.precisions: dict[str, str] = {}

    def batches(self) -> Iterator[Batch]:
        path = self._path
        fields = {name: d.field if d else name for name, d in self._attributes.items()}
        records = read_documents(path, files.refuse(path), list(fields.values()))
        first = list(islice(records, ROWS_AT_ONCE))
        self.fields = list(dict.fromkeys(name for record in first for name in record.document))
        has_own_ids = all(record.given_id is not None for record in first)  # from an `_id`
        id_field = usual_id_field(dict.fromkeys(self.fields)) or ""
        if not (has_own_ids or id_field):
            raise EvenrankError(
                f"{path} has no column of document ids. Call it `id`; it has to hold each "
                f"document's `_id`. Columns: {', '.join(self.fields)}."
            )
        spelled = {name_key(name): name for name in self.fields}
        for attribute, field in fields.items():
            if field not in self.fields:
                fields[attribute] = spelled.get(name_key(field), field)
        is_spreadsheet = bool(first) and first[0].text is None
        mark = sniff(path, fields.values()).decimal_mark if is_spreadsheet else None

        records = chain(first, records)
        while batch := list(islice(records, ROWS_AT_ONCE)):
            ids, rows = [], []
            for record in batch:
                row = [value_at(record.document, field) for field in fields.values()]
                if row.count(None) == len(row):
                    continue
                docno = id_text(record.given_id if has_own_ids else record.document.get(id_field))
                if docno is None:
                    raise EvenrankError(
                        f"{path}, line {record.line}: the id is blank. "
                        "Fill it in, or remove the row."
                    )
                ids.append(docno)
                rows.append(row)
            columns = dict(zip(fields, zip(*rows, strict=True), strict=False))
            yield ids, {name: self._typed(name, cells, mark) for name, cells in columns.items()}

    def _typed(self, attribute: str, cells: Sequence[Any], mark: str | None) -> Sequence[Any]:
        derived = self._attributes[attribute]
        if derived is None:
            if any(isinstance(cell, dict) for cell in cells):
                raise EvenrankError(
                    f"In {self.name}, {attribute!r} is an object. Name a field inside it."
                )
            return cells
        try:
            return list(derived.numbers([_plain(cell, derived, mark) for cell in cells]))
        except EvenrankError as error:
            raise EvenrankError(f"In {self.name}, {error}") from error


class IndexSource:
    """An index whose documents have the same `_id`s as those that are searched."""

    def __init__(
        self, index: str, cluster: ClusterSettings, attributes: dict[str, Derived | None]
    ) -> None:
        self.name, self._index, self._client = f"the index {index!r}", index, cluster.connect()
        schema = read_schema(self._client, index)
        self.fields = sorted(name for name in schema.fields if not name.startswith("_"))
        self._no_pipeline = schema.no_pipeline
        self._sources: dict[str, FieldGroups | RangeGroups] = {}
        self.precisions: dict[str, str] = {}
        for name, derived in attributes.items():
            if derived and derived.field in schema.fields:
                self._sources[name] = ranges = RangeGroups(schema, name, derived)
                self.precisions[name] = ranges.precision
            elif not derived and name in schema.fields:
                self._sources[name] = FieldGroups(schema, name)

    def batches(self) -> Iterator[Batch]:
        if not self._sources:
            return
        locations = dict.fromkeys(source.location for source in self._sources.values())
        body = {
            "_source": [at.path for at in locations if at.in_source] or False,
            "docvalue_fields": [at.doc_value for at in locations if not at.in_source],
        }
        found = every_hit(self._client, self._index, body, ROWS_AT_ONCE, **self._no_pipeline)
        while hits := msgspec.convert(list(islice(found, ROWS_AT_ONCE)), list[Hit]):
            columns: dict[str, Sequence[Any]] = {}
            for name, source in self._sources.items():
                values = read_field(hits, source.location)
                if isinstance(source, RangeGroups):
                    columns[name] = list(source.numbers(values))
                else:
                    columns[name] = [held and list(held) for held in values]
            yield [hit.id for hit in hits], columns


def write_arrays(job: ReadingJob, folder: Path) -> None:
    """Read the job's source, and write the arrays and their `Contents` into `folder`."""
    started, version = time.monotonic_ns(), file_version(job.source)
    source: TableSource | IndexSource
    if isinstance(job.source, str):
        source = TableSource(Path(job.source), job.attributes)
    else:
        source = IndexSource(job.source.index, job.cluster, job.attributes)
    hashes, columns = _collect(source, job)
    if file_version(job.source) != version:
        raise EvenrankError(
            f"{source.name} changed while it was read. Write it under another name, then rename it."
        )

    rows = np.argsort(hashes).astype(np.uint32)
    hashes.sort()
    is_repeat = np.r_[False, hashes[1:] == hashes[:-1]]
    if is_repeat.any():
        _check_repeats(source, columns.values(), rows, np.flatnonzero(is_repeat))
        hashes, rows = hashes[~is_repeat], rows[~is_repeat]
    bits = max(1, (len(hashes) // IDS_PER_BUCKET).bit_length() - 1)
    lowest_hashes = np.arange(1 << bits, dtype=np.uint64) << np.uint64(64 - bits)
    buckets = np.searchsorted(hashes, lowest_hashes)
    np.save(folder / "hashes.npy", hashes)
    np.save(folder / "buckets.npy", buckets)

    counts = {}
    for number, (attribute, column) in enumerate(columns.items()):
        arrays = column.arrays(rows)
        for name, values in arrays.items():
            np.save(folder / f"{number}.{name}.npy", values)
        counts[attribute] = column.count(arrays["values"])
        if isinstance(column, NameColumn):
            check_categories(counts[attribute].documents, f"In {source.name}, {attribute!r}")
    fullest = int(np.diff(buckets, append=len(hashes)).max())
    contents = Contents(counts, source.precisions, fullest, version, started)
    (folder / CONTENTS).write_bytes(msgspec.json.encode(contents))


def _collect(
    source: TableSource | IndexSource, job: ReadingJob
) -> tuple[NDArray[np.uint64], dict[str, NameColumn | NumberColumn]]:
    """The hash of each row's id, and the attributes for which some row has a value."""
    hashes = array("Q")
    columns: dict[str, NameColumn | NumberColumn] = {
        name: NumberColumn(derived, source.precisions.get(name, "float64"))
        if derived
        else NameColumn()
        for name, derived in job.attributes.items()
    }
    for ids, values in source.batches():
        hashes.frombytes(hash_ids(ids, job.seed).tobytes())
        for name, cells in values.items():
            columns[name].add(cells)
        if len(hashes) > MOST_IDS:
            raise EvenrankError(f"{source.name} has over {MOST_IDS:,} rows, which is the limit.")
    filled = {name: column for name, column in columns.items() if not column.is_blank}
    if not filled:
        wanted = [derived.field if derived else name for name, derived in job.attributes.items()]
        hint = "" if wanted[0] in source.fields else did_you_mean(wanted[0], source.fields)
        raise EvenrankError(
            f"No document has {' or '.join(map(repr, wanted))} in {source.name}.{hint} "
            f"It has: {', '.join(source.fields[:40]) or 'nothing'}."
        )
    return np.asarray(hashes), filled


def _check_repeats(
    source: TableSource | IndexSource,
    columns: Iterable[NameColumn | NumberColumn],
    rows: NDArray[np.uint32],
    repeats: NDArray[np.intp],
) -> None:
    """An id may come twice only with the same values. `repeats` are places in the sorted rows."""
    for column in columns:
        values = np.asarray(column.values).view(f"u{column.values.itemsize}")  # NaN equals NaN
        clashes = repeats[values[rows[repeats]] != values[rows[repeats - 1]]]
        if len(clashes):
            ids = chain.from_iterable(ids for ids, _ in source.batches())
            docno = next(islice(ids, int(rows[clashes[0]]), None), "")
            raise EvenrankError(
                f"Document {docno!r} has different groups in {source.name}. "
                'Keep one row for it; join its groups with "|" if it has several.'
            )


def _plain(cell: Any, derived: Derived, decimal_mark: str | None) -> Any:
    """Undo a spreadsheet's ways of writing a number, or none."""
    if not isinstance(cell, str):
        return cell
    if cell.strip().lower() in NO_NUMBER:
        return None
    return cell.translate(to_plain(decimal_mark)) if decimal_mark and not derived.of_dates else cell


def decode_job(request: bytes) -> ReadingJob:
    return msgspec.json.decode(request, type=ReadingJob, dec_hook=lambda _, path: Path(path))


def main() -> None:
    """The job comes on standard input. What is wrong, if anything, goes to standard output."""
    logging.disable()
    try:
        write_arrays(decode_job(sys.stdin.buffer.read()), Path(sys.argv[1]))
    except (EvenrankError, OSError) as error:
        sys.stdout.buffer.write(" ".join(str(error).split()).encode(errors="replace"))
        sys.exit(1)


if __name__ == "__main__":
    main()
