"""Read JSON Lines, `_bulk` lines, a JSON array, or objects written one after another."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice, starmap
from pathlib import Path
from typing import IO, Any

import msgspec

from indexer.basics.files import MAX_RECORD_CHARACTERS, Reject, open_text, read_lines
from indexer.errors import EvenrankError
from indexer.formats import source
from indexer.formats.source import ArrowBatch, DataFile, FileRecord

# (line, object, its text on one line)
JsonRecord = tuple[int, dict[str, Any], str]

SAMPLE_OBJECTS = 100
MAX_COLUMNS = 10_000
_CHUNK = 2**16
_ACTIONS = ("index", "create", "update", "delete")
_ACTION_KEY = re.compile(r"_.*|routing|pipeline|version.*|if_.*|retry_on_conflict|require_alias")
_BETWEEN_OBJECTS = re.compile(r"[\s,]*")
_UNFINISHED_FIRST_LINE = re.compile(r'\{(\s*\n|.*[,\[{] *\n\s*["\]}])')
_decode = msgspec.json.Decoder().decode
# Python and pandas write NaN for a missing number, though JSON has no such word.
_lenient = json.JSONDecoder(parse_constant=lambda word: None if word == "NaN" else float(word))


def _plain_value(value: Any) -> Any:
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    for method in ("isoformat", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"a value of type {type(value).__name__} cannot be written as JSON")


# It takes dates, decimals and NumPy or pandas values too. NaN becomes null.
to_json = msgspec.json.Encoder(decimal_format="number", enc_hook=_plain_value).encode


def as_record(line: int, document: dict[str, Any], text: str | None) -> FileRecord:
    """Engines refuse `_id` inside a document, where exports and search hits have it."""
    if "_id" not in document and "_source" not in document:
        return FileRecord(line, document, text)
    given_id = document.pop("_id", None)
    if isinstance(given_id, dict):  # as MongoDB exports it
        given_id = given_id.get("$oid", given_id)
    if isinstance(document.get("_source"), dict):
        document = document["_source"]
    return FileRecord(line, document, text and to_json(document).decode(), given_id)


class JsonFile(DataFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with open_text(path) as text:
            start = text.read(_CHUNK).lstrip()
            self._spans_lines = start.startswith("[") or bool(_UNFINISHED_FIRST_LINE.match(start))
            self.is_json_lines = not self._spans_lines and text.newlines != "\r"

    @property
    def names(self) -> list[str]:
        first = islice(self.records(lambda line, reason: None), SAMPLE_OBJECTS)
        return list(dict.fromkeys(name for record in first for name in record.document))

    def records(self, reject: Reject | None = None) -> Iterator[FileRecord]:
        reject = reject or self.refuse
        objects = self._objects(reject)
        first = list(islice(objects, 1))
        if first and _action(first[0][1]):
            return _bulk(chain(first, objects), reject)
        return starmap(as_record, chain(first, objects))

    def batches(self, reject: Reject | None = None) -> Iterator[ArrowBatch]:
        return self._batches(found[:2] for found in self._objects(reject or self.refuse))

    def document_batches(self) -> Iterator[ArrowBatch]:
        return self._batches(
            (r.line, r.document if r.given_id is None else {"_id": r.given_id} | r.document)
            for r in self.records()
        )

    def _batches(self, objects: Iterator[tuple[int, dict[str, Any]]]) -> Iterator[ArrowBatch]:
        import numpy as np
        import pyarrow as pa

        from indexer.formats.columns import from_values

        names: dict[str, None] = {}
        while batch := list(islice(objects, source.BATCH_ROWS)):
            lines, rows = zip(*batch, strict=True)
            names |= dict.fromkeys(chain.from_iterable(rows))
            if len(names) > MAX_COLUMNS:
                self.refuse(lines[-1], f"the objects up to here have over {MAX_COLUMNS:,} keys.")
            if names:
                table = {name: from_values([row.get(name) for row in rows]) for name in names}
                yield ArrowBatch(pa.record_batch(table), np.array(lines))
        if not names:
            raise EvenrankError(f"{self.path} is empty. It needs one JSON object per row.")

    def _objects(self, reject: Reject) -> Iterator[JsonRecord]:
        with open_text(self.path) as text:
            if self._spans_lines:
                values = _spanning_values(text, self.path)
            else:
                values = _line_values(text, self.path, reject)
            for line, value, raw in values:
                if type(value) is dict:
                    yield line, value, raw
                else:
                    reject(line, f"expected a JSON object, but found {raw.strip()[:40]}.")


def _line_values(text: IO[str], path: Path, reject: Reject) -> Iterator[tuple[int, Any, str]]:
    for number, line in enumerate(read_lines(text, path), 1):
        try:
            value = _decode(line)
        except (msgspec.DecodeError, RecursionError) as error:
            if line.isspace():
                continue
            try:
                value = _lenient.decode(line)
                line = to_json(value).decode()
            except UnicodeEncodeError:
                reject(number, r"a \ud... escape is half of a character. Remove or complete it.")
                continue
            except (ValueError, RecursionError):
                problem = "this is a Markdown fence" if line.startswith("```") else error
                reject(number, f"{problem}. Each line must be one JSON object.")
                continue
        yield number, value, line.rstrip()


def _spanning_values(text: IO[str], path: Path) -> Iterator[tuple[int, Any, str]]:
    buffer, at, line = "", 0, 1
    in_array = False
    while True:
        start = _BETWEEN_OBJECTS.match(buffer, at).end()  # type: ignore[union-attr]
        line += buffer.count("\n", at, start)
        at = start
        if buffer.startswith("]" if in_array else "[", at):
            in_array, at = not in_array, at + 1
            continue
        try:
            value, end = _lenient.raw_decode(buffer, at)
            raw = buffer[at:end].replace("\n", " ")
            if "NaN" in raw or "Infinity" in raw or "\\ud" in raw:  # perhaps half a character
                raw = to_json(value).decode()
        except json.JSONDecodeError as error:
            # The object may only be cut off by the buffer's end; doubling keeps this linear.
            pending = len(buffer) - at
            more = text.read(max(_CHUNK, pending)) if pending < MAX_RECORD_CHARACTERS else ""
            if more:
                buffer, at = buffer[at:] + more, 0
                continue
            if not pending and not in_array:
                return
            line += buffer.count("\n", at, error.pos)
            problem = error.msg if pending else "The array is never closed"
            if pending >= MAX_RECORD_CHARACTERS:
                problem += f", or an object has over {MAX_RECORD_CHARACTERS:,} characters"
            raise EvenrankError(
                f"{path}, line {line}: not valid JSON. {problem}. "
                "Give an array of objects, or one object per line."
            ) from error
        except (ValueError, RecursionError) as error:
            raise EvenrankError(f"{path}, line {line}: cannot read this JSON ({error}).") from error
        yield line, value, raw
        line += buffer.count("\n", at, end)
        at = end


def _action(value: dict[str, Any]) -> str | None:
    if len(value) != 1:
        return None
    [(name, details)] = value.items()
    fits = isinstance(details, dict) and all(map(_ACTION_KEY.fullmatch, details))
    return name if name in _ACTIONS and fits else None


def _bulk(objects: Iterator[JsonRecord], reject: Reject) -> Iterator[FileRecord]:
    """Pair actions with documents, so that one unreadable line does not shift the rest."""
    action, details = None, {}
    for line, value, text in objects:
        name = _action(value)
        if name:
            action, details = name, value[name]
            if name in ("update", "delete"):
                reject(line, f"the action {name!r} holds no whole document. Use 'index'.")
            continue
        if action in ("index", "create"):
            yield FileRecord(line, value, text, details.get("_id"))
        elif action != "update":
            reject(line, 'a document needs an action line before it, such as {"index": {}}.')
        action = None
