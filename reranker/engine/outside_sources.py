"""Stream ids and their attributes' values from what `groups_from` names: a table or an index.

This needs no pandas, which the serving image leaves out.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec

from indexer.basics.fields import find_name, id_column, other_ids, value_at
from indexer.basics.groups import group_names
from indexer.errors import EvenrankError
from indexer.formats import columns
from indexer.formats.numbers import NotNumbers
from indexer.formats.reader import open_file
from indexer.formats.source import ArrowBatch
from reranker.engine.groups import RangeGroups
from reranker.engine.hits import Hit, WindowReader, every_hit, read_field
from reranker.engine.outside import ReadingJob
from reranker.engine.schema import read_schema

HITS_AT_ONCE = 5000

# Some documents' ids, and their cells for each attribute: numbers if it is derived.
GroupRows = tuple[Sequence[str], dict[str, Sequence[Any]]]


class TableSource:
    """A file with a row for each document: its id, and a column for each attribute."""

    def __init__(self, path: str, job: ReadingJob) -> None:
        self.name = path
        self.fields: list[str] = []  # its columns, once reading has begun
        self.precisions: dict[str, str] = {}
        self.note = ""
        self._file, self._job = open_file(path, list(job.fields.values())), job

    def batches(self) -> Iterator[GroupRows]:
        for batch in self._file.document_batches():
            self.fields = batch.table.schema.names
            id_name = id_column(self.fields)
            if id_name is None:
                raise EvenrankError(
                    f"{self.name} has no column of document ids. Call it `id`; it has to hold each "
                    f"document's `_id`. Columns: {', '.join(self.fields)}."
                )
            self.note = other_ids(id_name, self.fields, self.name)
            ids = columns.as_text(batch.table[id_name])
            cells = {attribute: self._cells(batch, attribute) for attribute in self._job.fields}
            for row in ids.is_null().to_numpy(zero_copy_only=False).nonzero()[0]:
                if any(group_names(column[row]) for column in cells.values()):
                    problem = "the id is blank. Fill it in, or remove the row."
                    self._file.refuse(batch.lines[row], problem)
            yield ids.fill_null("").to_pylist(), cells

    def _cells(self, batch: ArrowBatch, attribute: str) -> Sequence[Any]:
        field, derived = self._job.fields[attribute], self._job.attributes[attribute]
        if name := find_name([field], self.fields):
            column = batch.table[name]
        else:  # it may lie inside an object
            head = field.partition(".")[0]
            outer = columns.to_values(batch.table[head]) if head in self.fields else None
            values = [value_at({head: cell}, field) for cell in outer or [None] * len(batch.lines)]
            column = columns.from_values(values)
        if derived and not derived.of_dates:
            try:
                column = columns.as_numbers(column, self._file.decimal_mark)
            except NotNumbers as error:
                self._file.refuse(batch.lines[error.position], f"in {field!r}, {error}")
        try:
            values = columns.to_values(column)
            if derived:
                return list(derived.numbers(values))
            return [_hashable(v, field) for v in values] if column.type != columns.TEXT else values
        except EvenrankError as error:
            raise EvenrankError(f"In {self.name}, {error}") from error


class IndexSource:
    """An index whose documents have the same `_id`s as those that are searched."""

    def __init__(self, index: str, job: ReadingJob) -> None:
        self.name = f"the index {index!r}"
        self._client = job.cluster.connect()
        self._schema = read_schema(self._client, index)
        self.fields = self._schema.names
        self.note = ""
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
        found = every_hit(self._client, schema.index, body, HITS_AT_ONCE, **schema.no_pipeline)
        while hits := msgspec.convert(list(islice(found, HITS_AT_ONCE)), list[Hit]):
            cells: dict[str, Sequence[Any]] = {}
            for name, source in self._reader.in_index.items():
                values = read_field(hits, source.location)
                cells[name] = (
                    list(source.numbers(values)) if isinstance(source, RangeGroups) else values
                )
            yield [hit.id for hit in hits], cells


def _hashable(cell: Any, field: str) -> Any:
    if isinstance(cell, dict):
        raise EvenrankError(f"{field!r} is an object. Name a field inside it.")
    return tuple(_hashable(item, field) for item in cell) if isinstance(cell, list) else cell
