"""Tell a table's format, and read it whole or in batches."""

import mmap
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pandas.api.types import union_categoricals

from indexer.basics import files
from indexer.errors import EvenrankError
from indexer.formats.delimited import sniff
from indexer.formats.json_files import read_json
from indexer.formats.parquet import parquet_batches
from reranker.core.ranges import Derived
from reranker.tables import cells, headerless, spreadsheet
from reranker.tables.names import Naming, may_be_feature
from reranker.tables.spreadsheet import BATCH_ROWS
from reranker.tables.standard import Standardizer


def read_table(
    path: str | Path,
    *,
    columns: Mapping[str, str] | None = None,
    require: Sequence[str] = ("qid", "docno"),
    groups: Sequence[str] = (),
    features: Sequence[str] = (),
    derived: Mapping[str, Derived] | None = None,
) -> pd.DataFrame:
    """Read a file, or a folder of Parquet parts, as a table with the standard columns.

    Args:
        path: CSV, TSV, JSON, JSON Lines, Parquet, a TREC run or qrels, or RankLib or SVMlight.
        columns: Maps a standard name to the file's, as in `{"docno": "sku"}`.
        require: The standard columns that must exist.
        groups: The file's group columns, if not `group`.
        features: Columns that play no other part, such as a model's features: `rating` is then
            not taken for the label.
        derived: The ranges of those of `groups` that are made from a number or a date, as in
            the settings.

    Returns:
        One row per query and document. Ids and groups are text, and `label` and `score` floats.
    """
    naming = Naming(columns or {}, require, groups, features, derived or {})
    gathered: dict[str, _Column] = defaultdict(_Column)
    rows = 0
    for batch in standard_batches(Path(path), naming):
        for name, piece in batch.items():
            gathered[str(name)].add(piece, start=rows)
        rows += len(batch)
    whole = {name: gathered.pop(name).whole(name, rows) for name in list(gathered)}
    pa.default_memory_pool().release_unused()
    return pd.DataFrame(whole, index=pd.RangeIndex(rows), copy=False)


def read_batches(
    path: str | Path,
    *,
    columns: Mapping[str, str] | None = None,
    require: Sequence[str] = ("qid", "docno"),
    groups: Sequence[str] = (),
    features: Sequence[str] = (),
    derived: Mapping[str, Derived] | None = None,
) -> Iterator[pd.DataFrame]:
    """`read_table` in pieces, at least one. TREC and SVMlight files come as a single piece."""
    naming = Naming(columns or {}, require, groups, features, derived or {})
    return standard_batches(Path(path), naming)


def column_names(path: str | Path, expected: Iterable[str] = ()) -> list[str]:
    """The columns of a file's first rows. `expected` names help to find a header."""
    first = next(iter(_open(Path(path), Naming(require=list(expected))).frames), pd.DataFrame())
    return [str(name).strip() for name in first.columns]


def standard_batches(path: Path, naming: Naming) -> Iterator[pd.DataFrame]:
    raw = _open(path, naming)
    standardizer = Standardizer(naming, str(path), raw.where, raw.decimal_mark)
    done = 0
    for frame in raw.frames:
        batch = standardizer.convert(frame, drop_empty=True)
        yield batch.set_axis(pd.RangeIndex(done, done + len(batch)))
        done += len(batch)


class _Column:
    """Gathers one column from a table's batches, so that a table never takes twice its size."""

    def __init__(self) -> None:
        self._numbers: NDArray[Any] | None = None  # the first rows, while they have one type
        self._filled = 0  # of `_numbers`
        self._pieces: list[pd.Series[Any]] = []  # the other rows
        self._rows = 0

    def add(self, piece: "pd.Series[Any]", start: int) -> None:
        self._pad(start)
        self._rows += len(piece)
        if start == 0 and isinstance(piece.dtype, np.dtype) and piece.dtype.kind in "iufb":
            self._numbers = np.empty(len(piece), piece.dtype)
        if self._pieces or self._numbers is None or piece.dtype != self._numbers.dtype:
            self._pieces.append(piece.copy())  # a view would keep its whole batch alive
            return
        if self._rows > len(self._numbers):
            # Unlike the heap, a mapping takes memory only as it fills, and gives all of it back.
            room = mmap.mmap(-1, 4 * self._rows * self._numbers.itemsize, mmap.MAP_PRIVATE)
            grown = np.frombuffer(room, self._numbers.dtype)
            grown[: self._filled] = self._numbers[: self._filled]
            self._numbers = grown
        self._numbers[self._filled : self._rows] = piece.to_numpy()
        self._filled = self._rows

    def whole(self, name: str, rows: int) -> "pd.Series[Any]":
        self._pad(rows)
        pieces = self._pieces
        if self._numbers is not None:
            pieces = [pd.Series(self._numbers[: self._filled], copy=False), *pieces]
        if len(pieces) == 1:
            return pieces[0].reset_index(drop=True)
        if all(piece.dtype == "category" for piece in pieces):
            return pd.Series(union_categoricals(pieces, ignore_order=True))
        # A column can be numbers in one batch and text or blanks in another, so all rows decide.
        is_mixed = len({piece.dtype.kind.replace("i", "f") for piece in pieces}) > 1
        if is_mixed:
            pieces = [p if p.dtype.kind == "O" else cells.as_text(p) for p in pieces]
        column = pd.concat(pieces, ignore_index=True)
        if column.dtype == "str":  # in one piece, which frees the memory around its many small ones
            column = cells.from_arrow(cells.to_arrow(column), column.index)
        if may_be_feature(name) and (is_mixed or column.dtype == object):
            return cells.inferred(column.infer_objects())
        return column

    def _pad(self, rows: int) -> None:
        """Add blanks for the batches that lacked this column."""
        if rows > self._rows:
            self._pieces.append(pd.Series(np.nan, index=range(rows - self._rows)))
            self._rows = rows


@dataclass(frozen=True)
class _Raw:
    frames: Iterable[pd.DataFrame]
    where: Callable[[int], str] = "line {}".format  # names a row by its index
    decimal_mark: str | None = None


def _open(path: Path, naming: Naming) -> _Raw:
    stored_as = "parquet" if path.is_dir() else files.stored_as(path)
    if stored_as == "parquet":
        return _Raw(_parquet_frames(path), "row {}".format)
    if stored_as == "json":
        return _Raw(_json_frames(path))
    with files.open_text(path) as text:
        rows = map(str.strip, files.read_lines(text, path))
        sample = list(islice((row for row in rows if row and row[0] != "#"), 20))

    def mostly(pattern: str) -> bool:
        return sum(bool(re.fullmatch(pattern, row[:1000])) for row in sample) > len(sample) / 2

    if mostly(headerless.SVMLIGHT_START):
        return _Raw([headerless.read_svmlight(path, naming.features)])
    # A table with a header can have rows of the same shape as TREC's.
    if sample and re.search(r"\s[-+.]?\d", sample[0]):
        if mostly(headerless.QRELS_LINE):
            return _Raw([headerless.read_qrels(path)])
        if mostly(headerless.RUN_LINE):
            return _Raw([headerless.read_run(path)])
    dialect = sniff(path, naming.expected())
    return _Raw(
        spreadsheet.spreadsheet_batches(path, dialect),
        lambda row: f"line {spreadsheet.line_of(path, dialect, row)}",
        dialect.decimal_mark,
    )


def _json_frames(path: Path) -> Iterator[pd.DataFrame]:
    records = read_json(path, files.refuse(path))
    names: dict[str, None] = {}
    while batch := list(islice(records, BATCH_ROWS)):
        lines, rows, _ = zip(*batch, strict=True)
        names |= dict.fromkeys(chain.from_iterable(rows))
        columns = {name: cells.from_values([row.get(name) for row in rows]) for name in names}
        yield pd.DataFrame(columns, copy=False).set_axis(list(lines))
    if not names:
        raise EvenrankError(f"{path} is empty. It needs one JSON object per row.")


def _parquet_frames(path: Path) -> Iterator[pd.DataFrame]:
    done = 0
    for part in _parquet_parts(path) if path.is_dir() else [path]:
        # A partitioned folder keeps a column in its names, as in day=2025-01-31/part.0.parquet.
        folders = (name.partition("=") for name in part.relative_to(path).parent.parts)
        partition = {name: unquote(value) for name, is_pair, value in folders if is_pair}
        for batch in parquet_batches(part, BATCH_ROWS):
            frame = cells.frame_from_arrow(batch)
            for name, value in partition.items():
                frame[name] = None if value == "__HIVE_DEFAULT_PARTITION__" else value
            frame.index += done + 1
            done += len(frame)
            yield frame


def _parquet_parts(folder: Path) -> list[Path]:
    parts = [part for part in files.files_in(folder) if files.named_format(part) == "parquet"]
    if not parts:
        raise EvenrankError(f"{folder} is a folder with no .parquet files. Give a file's name.")
    # part.10 follows part.9.
    return sorted(parts, key=lambda part: re.sub(r"\d+", lambda n: n[0].zfill(20), str(part)))
