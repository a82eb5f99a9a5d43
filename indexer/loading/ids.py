"""Give each document its id, once."""

import secrets
import sqlite3
from typing import Any

from indexer.basics.fields import ID_NAMES, name_key, value_at
from indexer.errors import EvenrankError
from indexer.formats.readers import Record

MAX_ID_BYTES = 512  # a longer one makes the engine refuse the whole batch


def usual_id_field(document: dict[str, Any]) -> str | None:
    names = {name_key(name): name for name in document}
    # Beside a document's own `id`, a `doc_id` tends to name its parent.
    return next((names[key] for key in map(name_key, ("id", *ID_NAMES)) if key in names), None)


def id_text(value: object) -> str | None:
    if type(value) is str:
        return value.strip() or None
    if type(value) is int or (type(value) is float and value.is_integer()):
        return str(int(value))
    return str(value) if type(value) is float else None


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

    def claim(self, record: Record) -> str:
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
