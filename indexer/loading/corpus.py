"""The files to index. They are read twice: to learn their fields, then to send them."""

import secrets
import sqlite3
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from indexer.basics.fields import id_column, id_text, value_at
from indexer.basics.groups import SAMPLED_GROUPS, check_categories, group_names
from indexer.errors import EvenrankError, did_you_mean
from indexer.formats.json_files import to_json
from indexer.formats.reader import open_file
from indexer.formats.source import DataFile, FileRecord
from indexer.loading.bulk import BATCH_BYTES, BulkItem, bulk_lines
from indexer.loading.mapping import TYPED, Json
from indexer.loading.survey import Survey

SURVEY_DOCUMENTS = 1000
MAX_ID_BYTES = 512  # a longer one makes the engine refuse the whole batch


class InputFiles:
    """`sources` pairs each file with its name in messages. `closed` is as for `Survey`."""

    def __init__(
        self,
        sources: Sequence[tuple[Path, str]],
        groups: Sequence[str],
        id_field: str | None,
        closed: Collection[str],
    ) -> None:
        self._groups = groups
        self._names = ", ".join(name for _, name in sources)
        # Columns take the mapping's spelling, or a header in capitals would add new fields.
        expected = [*closed, *groups, *filter(None, [id_field])]
        self._sources = [(open_file(path, expected), name) for path, name in sources]
        self._id_was_named = id_field is not None
        self.id_field = None if id_field == "_id" else id_field
        self.has_given_ids = False
        self.ids_are_verbatim = True  # every `_id` is exactly the text of its id field
        self.size = 0
        self.group_samples: dict[str, set[str]] = {group: set() for group in groups}
        marks = {source.decimal_mark for source, _ in self._sources} - {None}
        survey = Survey(closed, "either" if len(marks) > 1 else next(iter(marks), None))
        self.fields = survey.fields
        with tqdm(desc="Reading", unit=" documents", disable=None, leave=False) as progress:
            for source, name in self._sources:
                for batch in self._batches(source, name):
                    survey.add([record.document for record in batch], cells=batch[0].text is None)
                    self._note_ids(batch)
                    self._note_groups(batch)
                    progress.update(len(batch))
        for group, sample in self.group_samples.items():
            try:
                check_categories(sorted(sample), f"{self._names}: the group field {group!r}")
            except EvenrankError as error:
                raise EvenrankError(f"{error} To index the field, leave out --group.") from None

    def require(self, path: str, role: str) -> None:
        """Refuse a field that no document fills: it is far more often a slip than the truth."""
        field = self.fields.get(path)
        if field and field.kind not in (None, "object"):
            return
        if field and field.kind is None:
            raise EvenrankError(
                f"{self._names}: the {role} field {path!r} is empty in every document."
            )
        plain = [name for name, other in self.fields.items() if other.kind != "object"]
        hint = did_you_mean(path, plain)
        if self.size == 1 and any(name.endswith(f".{path}") for name in plain):
            hint = " It reads as one document; if it wraps a list of them, save only the list."
        raise EvenrankError(
            f"{self._names}: no document has a value in the {role} field {path!r}.{hint} "
            f"Fields: {', '.join(plain[:40])}."
        )

    def items(
        self, mapped: Mapping[str, Json], reject: Callable[[str, int, str], None]
    ) -> Iterator[BulkItem]:
        """Documents ready to send. JSON goes as it was written; cells take their field's type."""
        readers: dict[str, Callable[[str], Any]] = {}
        for field_path, field in self.fields.items():
            reader = field.cell_reader()
            if reader and (field_path not in mapped or mapped[field_path].get("type") in TYPED):
                readers[field_path] = reader
        if self.id_field:
            readers.setdefault(self.id_field, str.strip)
        with closing(Ids(self.id_field)) as ids:
            for source, name in self._sources:
                for record in source.records(partial(reject, name)):
                    groups = [value_at(record.document, group) for group in self._groups]
                    try:
                        lines = bulk_lines(ids.claim(record), _source(record, readers))
                    except ValueError as error:
                        reject(name, record.line, str(error))
                    else:
                        yield BulkItem(lines, record.line, name, groups)

    def _batches(self, source: DataFile, name: str) -> Iterator[list[FileRecord]]:
        first_problem: dict[str, str] = {}

        def remember(line: int, reason: str) -> None:
            first_problem.setdefault(name, f" Line {line}: {reason}")

        batch: list[FileRecord] = []
        size = 0
        for record in source.records(remember):
            if size >= BATCH_BYTES or len(batch) == SURVEY_DOCUMENTS:
                yield batch
                batch, size = [], 0
            batch.append(record)
            size += len(record.text) if record.text else sum(map(len, record.document.values()))
        if batch:
            yield batch
        elif first_problem or len(self._sources) == 1:
            raise EvenrankError(f"{name} holds no documents.{first_problem.get(name, '')}")

    def _note_groups(self, batch: list[FileRecord]) -> None:
        for group, sample in self.group_samples.items():
            if len(sample) < SAMPLED_GROUPS:
                values = (value_at(record.document, group) for record in batch)
                new = [value for value in values if type(value) is not str or value not in sample]
                sample.update(group_names(new))

    def _note_ids(self, batch: list[FileRecord]) -> None:
        self.has_given_ids |= any(record.given_id is not None for record in batch)
        if not (self._id_was_named or self.id_field or self.has_given_ids):
            self.id_field = next(filter(None, (id_column(r.document) for r in batch)), None)
        self.size += len(batch)
        if self.id_field and batch[0].text is not None:
            values = [value_at(record.document, self.id_field) for record in batch]
            self.ids_are_verbatim &= all(id_text(v) in (None, str(v)) for v in values)


def _source(record: FileRecord, readers: Mapping[str, Callable[[str], Any]]) -> bytes:
    if record.text is not None:
        return record.text.encode()
    for column, read in readers.items():
        if column in record.document:
            record.document[column] = read(record.document[column])
    return to_json(record.document)


class Ids:
    """Takes ids from `field`, else from each record's `_id`, else makes them up."""

    def __init__(self, field: str | None) -> None:
        self._field = field
        # Made here and not by the engine, so that a request sent twice adds nothing twice.
        self._prefix, self._made = secrets.token_hex(4), 0
        # A temporary database spills to disk, so memory does not grow with the number of ids.
        self._seen = sqlite3.connect("")
        self._seen.execute("CREATE TABLE seen (id TEXT PRIMARY KEY, line) WITHOUT ROWID")
        self._execute = self._seen.cursor().execute

    def claim(self, record: FileRecord) -> str:
        """The record's id. Raises if it has none that is usable, or an earlier record had it."""
        value = value_at(record.document, self._field) if self._field else record.given_id
        if value is None and not self._field:
            self._made += 1
            return f"{self._prefix}-{self._made}"
        text = id_text(value)
        if text is None:
            raise EvenrankError(f"no id: {self._field or '_id'!r} must hold text or a number.")
        if len(text.encode()) > MAX_ID_BYTES:
            raise EvenrankError(f"the id is longer than {MAX_ID_BYTES} bytes.")
        try:
            self._execute("INSERT INTO seen VALUES (?, ?)", (text, record.line))
        except sqlite3.IntegrityError:
            (line,) = self._execute("SELECT line FROM seen WHERE id = ?", (text,)).fetchone()
            raise EvenrankError(
                f"duplicate id {text!r}; the first document with it (line {line}) is kept."
            ) from None
        except sqlite3.OperationalError as error:
            raise OSError(f"Cannot keep track of ids in the temporary folder: {error}") from error
        return text

    def close(self) -> None:
        self._seen.close()
