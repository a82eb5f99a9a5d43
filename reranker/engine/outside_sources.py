"""Stream ids and their attributes' values from what `groups_from` names: a table or an index.

This uses no pandas, which the serving image leaves out.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec

from indexer.basics import files
from indexer.basics.fields import ID_NAMES, id_text, name_key, usual_id_field, value_at
from indexer.errors import EvenrankError
from indexer.formats.delimited import read_rows, sniff
from indexer.formats.numbers import NO_NUMBER, to_plain
from indexer.formats.parquet import parquet_batches
from indexer.formats.readers import read_documents
from reranker.core.ranges import Derived
from reranker.engine.groups import RangeGroups
from reranker.engine.hits import Hit, WindowReader, every_hit, read_field
from reranker.engine.outside import ReadingJob
from reranker.engine.schema import read_schema

ROWS_AT_ONCE = 5000


@dataclass(frozen=True)
class GroupRows:
    """Some documents, and for each attribute their cells: numbers if it is derived."""

    ids: Sequence[str]
    cells: dict[str, Sequence[Any]]


class TableSource:
    """A file with a row for each document: its id, and a column for each attribute."""

    def __init__(self, path: Path, job: ReadingJob) -> None:
        self.name = str(path)
        self.fields: list[str] = []  # its columns, once reading has begun
        self.precisions: dict[str, str] = {}
        self._path, self._attributes = path, job.attributes
        self._wanted = list(job.fields.values())
        self._decimal_mark: str | None = None

    def batches(self) -> Iterator[GroupRows]:
        read = {"text": self._spreadsheet, "parquet": self._parquet, "json": self._json}
        for places, given_ids, *columns in read[files.stored_as(self._path)]():
            ids = [id_text(given) or "" for given in given_ids]
            if not all(ids):
                self._check_blank_ids(places, ids, columns)
            named = zip(self._attributes, columns, strict=True)
            yield GroupRows(ids, {name: self._typed(name, cells) for name, cells in named})

    # Each of the three readers yields batches of columns: places, ids, and the attributes' cells.

    def _spreadsheet(self) -> Iterator[list[Sequence[Any]]]:
        dialect = sniff(self._path, [*self._wanted, *ID_NAMES])
        self._decimal_mark = dialect.decimal_mark
        chosen = self._choose(dialect.names)
        rows = read_rows(self._path, dialect, files.refuse(self._path))
        rows = (row for row in rows if row[1] != dialect.names)  # joined files repeat their header
        while batch := list(islice(rows, ROWS_AT_ONCE)):
            lines, cells = zip(*batch, strict=True)
            columns = dict(zip(dialect.names, zip(*cells, strict=True), strict=True))
            yield [lines, *(columns.get(name) or [None] * len(lines) for name in chosen)]

    def _parquet(self) -> Iterator[list[Sequence[Any]]]:
        done = 0
        for batch in parquet_batches(self._path, ROWS_AT_ONCE):
            columns: list[Sequence[Any]] = [range(done + 1, done + 1 + len(batch))]
            for name in self._choose(batch.schema.names):
                if name in self.fields:
                    columns.append(batch[name].to_pylist())
                else:
                    outer = [field for field in self.fields if name.startswith(f"{field}.")]
                    columns.append([value_at(row, name) for row in batch.select(outer).to_pylist()])
            done += len(batch)
            yield columns

    def _json(self) -> Iterator[list[Sequence[Any]]]:
        records = read_documents(self._path, files.refuse(self._path))
        first = list(islice(records, ROWS_AT_ONCE))
        has_own_ids = all(record.given_id is not None for record in first)
        names = dict.fromkeys(name for record in first for name in record.document)
        id_field, *chosen = self._choose(["_id", *names] if has_own_ids else list(names))
        records = chain(first, records)
        while batch := list(islice(records, ROWS_AT_ONCE)):
            yield [
                [record.line for record in batch],
                [r.given_id if has_own_ids else r.document.get(id_field) for r in batch],
                *([value_at(record.document, name) for record in batch] for name in chosen),
            ]

    def _choose(self, names: Sequence[str]) -> list[str]:
        """The file's names for the id and for each attribute's field."""
        self.fields = list(filter(None, names))
        id_field = "_id" if "_id" in names else usual_id_field(dict.fromkeys(names))
        if id_field is None:
            raise EvenrankError(
                f"{self.name} has no column of document ids. Call it `id`; it has to hold each "
                f"document's `_id`. Columns: {', '.join(self.fields)}."
            )
        spelled = {name_key(name): name for name in names} | {name: name for name in names}
        found = [spelled.get(name) or spelled.get(name_key(name), name) for name in self._wanted]
        return [id_field, *found]

    def _check_blank_ids(
        self, places: Sequence[int], ids: list[str], columns: list[Sequence[Any]]
    ) -> None:
        for place, docno, *cells in zip(places, ids, *columns, strict=True):
            if not docno and any(cell is not None and str(cell).strip() for cell in cells):
                unit = "row" if files.named_format(self._path) == "parquet" else "line"
                raise EvenrankError(
                    f"{self.name}, {unit} {place}: the id is blank. Fill it in, or remove the row."
                )

    def _typed(self, attribute: str, cells: Sequence[Any]) -> Sequence[Any]:
        derived = self._attributes[attribute]
        try:
            if derived:
                return list(derived.numbers([self._plain(cell, derived) for cell in cells]))
            if {list, dict}.isdisjoint(map(type, cells)):
                return cells
            return [_hashable(cell, attribute) for cell in cells]
        except EvenrankError as error:
            raise EvenrankError(f"In {self.name}, {error}") from error

    def _plain(self, cell: Any, derived: Derived) -> Any:
        """Undo a spreadsheet's ways of writing a number, or none."""
        if not isinstance(cell, str):
            return cell
        if cell.strip().lower() in NO_NUMBER:
            return None
        if self._decimal_mark and not derived.of_dates:
            return cell.translate(to_plain(self._decimal_mark))
        return cell


class IndexSource:
    """An index whose documents have the same `_id`s as those that are searched."""

    def __init__(self, index: str, job: ReadingJob) -> None:
        self.name = f"the index {index!r}"
        self._client = job.cluster.connect()
        self._schema = read_schema(self._client, index)
        self.fields = self._schema.names
        present = [name for name, field in job.fields.items() if field in self._schema.fields]
        derived = {name: ranges for name, ranges in job.attributes.items() if ranges}
        self._reader = WindowReader(self._schema, present, {}, derived)
        self.precisions = {
            name: source.precision
            for name, source in self._reader.in_index.items()
            if isinstance(source, RangeGroups)
        }

    def batches(self) -> Iterator[GroupRows]:
        if not self._reader.attributes:
            return
        schema, body = self._schema, self._reader.request({}, "")
        found = every_hit(self._client, schema.index, body, ROWS_AT_ONCE, **schema.no_pipeline)
        while hits := msgspec.convert(list(islice(found, ROWS_AT_ONCE)), list[Hit]):
            cells: dict[str, Sequence[Any]] = {}
            for name, source in self._reader.in_index.items():
                values = read_field(hits, source.location)
                cells[name] = (
                    list(source.numbers(values)) if isinstance(source, RangeGroups) else values
                )
            yield GroupRows([hit.id for hit in hits], cells)


def _hashable(cell: Any, attribute: str) -> Hashable:
    if isinstance(cell, dict):
        raise EvenrankError(f"{attribute!r} is an object. Name a field inside it.")
    return tuple(_hashable(item, attribute) for item in cell) if isinstance(cell, list) else cell
