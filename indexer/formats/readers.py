"""Stream documents from CSV, TSV, JSON, JSON Lines, `_bulk` and Parquet files."""

import re
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from indexer.basics import files
from indexer.basics.fields import ID_NAMES, is_row_number, name_key
from indexer.basics.files import Reject
from indexer.errors import EvenrankError
from indexer.formats.delimited import read_rows, sniff
from indexer.formats.json_files import JsonRecord, read_json, to_json
from indexer.formats.numbers import NO_NUMBER
from indexer.formats.parquet import parquet_batches

_ACTIONS = ("index", "create", "update", "delete")
_ACTION_KEY = re.compile(r"_.*|routing|pipeline|version.*|if_.*|retry_on_conflict|require_alias")

_NO_DOCUMENT = re.compile(
    r"\s*(```|~~~|\(?\d+ (rows?|records?)\)?\s*$"
    r"|((grand|sub)[ -]?)?(totals?|sum|average|mean|count|gesamt|summe)\s*([:(].*)?$)",
    re.IGNORECASE,
)
_FIGURE = re.compile(r"[-+(]?[$€£¥]?[\d\s.,']+[$€£¥%)]?")


class FileRecord(msgspec.Struct, gc=False):
    line: int
    document: dict[str, Any]
    text: str | None  # the document as JSON; None for a spreadsheet's row, whose cells are all text
    given_id: Any = None  # an `_id` that came with the document


def read_documents(
    path: Path, reject: Reject, expected: Collection[str] = ()
) -> Iterator[FileRecord]:
    """Yield a file's documents, and tell `reject` of each record that cannot be read.

    A spreadsheet's cells are text, and blank ones are left out. `expected` names help to find its
    header, and set its letter case.
    """
    stored_as = files.stored_as(path)
    if stored_as == "parquet":
        return _parquet(path)
    if stored_as == "json":
        return _json(path, reject)
    return _spreadsheet(path, reject, expected)


def _record(line: int, document: dict[str, Any], text: str | None) -> FileRecord:
    """Engines refuse `_id` inside a document, where exports and search hits have it."""
    if "_id" not in document and "_source" not in document:
        return FileRecord(line, document, text)
    given_id = document.pop("_id", None)
    if isinstance(given_id, dict):  # as MongoDB exports it
        given_id = given_id.get("$oid", given_id)
    if isinstance(document.get("_source"), dict):
        document = document["_source"]
    return FileRecord(line, document, text and to_json(document).decode(), given_id)


def _spreadsheet(path: Path, reject: Reject, expected: Collection[str]) -> Iterator[FileRecord]:
    dialect = sniff(path, [*expected, *ID_NAMES])
    asked = {name_key(name): name for name in expected if name not in dialect.names}
    names = [
        name if name in expected else asked.pop(name_key(name), name) for name in dialect.names
    ]
    names = ["" if is_row_number(name) else name for name in names]
    for line, cells in read_rows(path, dialect, reject):
        document = {n: cell for n, cell in zip(names, cells, strict=True) if n and cell.strip()}
        if not document or cells == dialect.names:  # files joined end to end repeat their header
            continue
        first = next(iter(document.values()))
        what = _NO_DOCUMENT.match(first) and _other_kind_of_row(first.strip(), cells)
        if what:
            reject(line, f"{first.strip()[:40]!r} starts {what}, not a document. Remove the row.")
        else:
            yield _record(line, document, None)


def _other_kind_of_row(first: str, cells: list[str]) -> str | None:
    """What a row is that starts like `_NO_DOCUMENT`. A firm called Total is still a document."""
    others = [cell.strip().lower() for cell in cells if cell.strip() != first]
    if first.startswith(("```", "~~~")):
        return None if any(others) else "a Markdown fence"
    figures = [cell for cell in others if cell not in (*NO_NUMBER, "all")]
    if len(figures) < len(others) and all(map(_FIGURE.fullmatch, figures)):
        return "a summary of other rows"
    return None


def _parquet(path: Path) -> Iterator[FileRecord]:
    row = 0
    for batch in parquet_batches(path, rows=1000):
        named = batch.select([name for name in batch.schema.names if not is_row_number(name)])
        for document in named.to_pylist(maps_as_pydicts="lossy"):
            row += 1
            try:
                text = to_json(document)
            except TypeError as error:
                raise EvenrankError(f"{path}, row {row}: {error}. Convert that column.") from error
            yield _record(row, msgspec.json.decode(text), text.decode())


def _json(path: Path, reject: Reject) -> Iterator[FileRecord]:
    objects = read_json(path, reject)
    first = next(objects, None)
    if first is None:
        return
    if _action(first[1]):
        yield from _bulk(chain([first], objects), reject)
    else:
        for line, document, text in chain([first], objects):
            yield _record(line, document, text)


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
