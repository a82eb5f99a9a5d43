"""Find a log's parts, tell flat tables from UBI records, and stream either."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import msgspec
import pandas as pd

from indexer.basics import files
from indexer.basics.fields import name_key
from indexer.errors import EvenrankError
from indexer.formats.json_files import to_json
from indexer.formats.reader import open_file
from reranker.clicks.database import Database
from reranker.clicks.flat import REQUIRED, count_flat
from reranker.clicks.tally import ClickTally, ReadOptions
from reranker.clicks.ubi_reader import UbiReader
from reranker.config import ClusterSettings
from reranker.impressions import read_lines
from reranker.tables import AnyFrame, as_pandas, is_frame, read_batches, standardize
from reranker.tables.names import SPELLINGS, is_group
from reranker.tables.reading import read_ahead

Lines = Iterator[tuple[int, bytes]]

_ROWS_AT_ONCE = 50_000
_LOG_SUFFIXES = [end for end, kind in files.FORMATS.items() if kind not in ("run", "workbook")]
_HIT_LISTS = ("query_response_hit_ids", "query_response_object_ids", "query_response_objects_ids")
_ONLY_IN_UBI = {"action_name", "evenrank", "_source", *_HIT_LISTS}
_HEADER_NAMES = (*REQUIRED, "action_name", "query_id", "user_query")
_NESTED = {"event_attributes", "evenrank", *_HIT_LISTS}


@dataclass(frozen=True)
class LogIndex:
    """An index of UBI queries, UBI events or the proxy's log."""

    name: str
    cluster: ClusterSettings


Log = str | Path | AnyFrame | LogIndex
Part = Path | pd.DataFrame | LogIndex


def find_parts(logs: Log | Iterable[Log], options: ReadOptions) -> list[Part]:
    """Each file once, in a fixed order."""
    parts: dict[object, Part] = {}
    is_one = is_frame(logs) or isinstance(logs, str) or not isinstance(logs, Iterable)
    for log in list(cast(Iterable[Log], [logs] if is_one else logs)):
        if isinstance(log, str | Path):
            parts |= {path.resolve(): path for path in _files(Path(log), options)}
        else:
            parts[id(log)] = log if isinstance(log, LogIndex) else as_pandas(log, "the log")
    return list(parts.values())


def read_parts(parts: Iterable[Part], database: Database, options: ReadOptions) -> ClickTally:
    """Count the flat tables, and store the UBI records for `join`."""
    tally = ClickTally()
    reader = UbiReader(database, tally, options)
    database.begin()  # a commit for each batch would take as long as its insertion
    for part in parts:
        if isinstance(part, LogIndex):
            reader.read(_index_lines(part), f"the index {part.name}")
        elif isinstance(part, Path) and (lines := _ubi_lines(part, options)) is not None:
            reader.read(lines, str(part))
        else:
            source = str(part) if isinstance(part, Path) else "the log"
            count_flat(_flat_batches(part, source, options), source, database, tally, options)
    database.commit()
    return tally


def _flat_batches(part: Part, source: str, options: ReadOptions) -> Iterator[pd.DataFrame]:
    kept_fields = [one.field for one in options.derived.values() if one.field in options.keep]
    naming: dict[str, Any] = {
        "require": REQUIRED,
        "columns": options.columns,
        "groups": options.groups,
        "derived": options.derived,
        "features": ["rating", *kept_fields],  # with no judgments, a rating is the document's own
    }
    if not isinstance(part, pd.DataFrame):
        return read_ahead(read_batches(source, **naming))
    table = standardize(part, source=source, **naming)
    return (table.iloc[at : at + _ROWS_AT_ONCE] for at in range(0, len(table), _ROWS_AT_ONCE))


def _files(path: Path, options: ReadOptions) -> list[Path]:
    if not path.is_dir():
        files.check_readable(path)
        return [path]
    found = [
        file
        for file in files.files_in(path)
        if files.suffix(file) in _LOG_SUFFIXES and not file.name.endswith(".features.json")
    ]
    if not found:
        raise EvenrankError(f"{path} holds no log: no file ends in {', '.join(_LOG_SUFFIXES)}.")
    # Folders such as group=low/ hold a column that their files lack, so they are read as one.
    folders = {name for file in found for name in file.relative_to(path).parent.parts}
    partitions = {name.partition("=")[0] for name in folders if "=" in name}
    needed = {*REQUIRED, "search_id", *SPELLINGS["qid"], *SPELLINGS["query"], *options.actions}
    needed |= {*options.columns.values(), *options.groups, *filter(is_group, partitions)}
    needed |= {attribute.field for attribute in options.derived.values()}
    return [path] if partitions & needed else found


def _ubi_lines(path: Path, options: ReadOptions) -> Lines | None:
    """A file's UBI records as numbered lines of JSON, or None if it is a flat table."""
    source = open_file(path, _HEADER_NAMES)
    names = set(source.names)
    position = name_key(options.columns.get("position", "position"))
    is_query = "user_query" in names and position not in map(name_key, names)
    if names and not (is_query or names & _ONLY_IN_UBI):
        return None
    if source.is_json_lines:  # these need no second parse, and a damaged line spoils only itself
        return read_lines(path)
    return ((record.line, to_json(_nested(record.document))) for record in source.records())


def _nested(row: dict[str, Any]) -> dict[str, Any]:
    """Undo what tabular exports do to a record: dotted names, JSON in cells, and added nulls."""
    record: dict[str, Any] = {}
    for name, value in row.items():
        if name in _NESTED and isinstance(value, str):
            with suppress(msgspec.DecodeError, RecursionError):
                value = msgspec.json.decode(value)
        if value is None or (isinstance(value, str) and not value):
            continue
        *parents, last = name.split(".") if name.startswith("event_attributes.") else [name]
        target = record
        for parent in parents:
            if not isinstance(target.get(parent), dict):
                target[parent] = {}
            target = target[parent]
        target[last] = _nested(value) if isinstance(value, dict) else value
    return record


def _index_lines(log: LogIndex) -> Lines:
    from reranker.engine.hits import every_hit  # a log in files needs no client

    for number, hit in enumerate(every_hit(log.cluster.connect(), log.name, {}, 500), 1):
        yield number, to_json(hit.get("_source"))
