"""Read a table whole or in batches."""

import mmap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pandas.api.types import union_categoricals

from indexer.formats.reader import open_file
from reranker.core.ranges import Derived
from reranker.tables import cells
from reranker.tables.headerless import read_headerless
from reranker.tables.names import Naming, may_be_feature
from reranker.tables.pages import Paging, count_on, page_column
from reranker.tables.standard import Standardizer

T = TypeVar("T")

LARGE_CELLS = 4_000_000
HUGE_PAGE = 2**21  # bytes


def read_table(
    path: str | Path,
    *,
    columns: Mapping[str, str] | None = None,
    require: Sequence[str] = ("qid", "docno"),
    groups: Sequence[str] = (),
    features: Sequence[str] = (),
    derived: Mapping[str, Derived] | None = None,
    may_round: bool = False,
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
        may_round: Hold a large table's features in single precision, which halves its memory.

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
        if may_round and rows * len(gathered) > LARGE_CELLS:
            may_round = False
            for name in filter(may_be_feature, gathered):
                gathered[name].round_from_now_on()
    whole = {name: gathered.pop(name).whole(name, rows) for name in list(gathered)}
    pa.default_memory_pool().release_unused()
    table = pd.DataFrame(whole, index=pd.RangeIndex(rows), copy=False)
    return count_on(table, naming.rank, str(path))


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
    batches = standard_batches(Path(path), naming)
    first = next(batches)
    batches = chain([first], batches)
    if page := page_column(first, naming.rank):
        paging = Paging(batches, naming.rank, page, str(path))
        batches = map(paging.counted_on, standard_batches(Path(path), naming))
    yield from map(pd.DataFrame.copy, batches)


def column_names(path: str | Path, expected: Iterable[str] = ()) -> list[str]:
    """The columns of a file's first rows. `expected` names help to find a header."""
    if (frame := read_headerless(Path(path))) is not None:
        return list(frame.columns)
    source = open_file(path, Naming(require=list(expected)).expected())
    return [name.strip() for name in next(source.batches()).table.schema.names]


def standard_batches(path: Path, naming: Naming) -> Iterator[pd.DataFrame]:
    """Their numbers may still lie in Arrow's memory, which cannot be written to."""
    frames: Iterable[pd.DataFrame]  # indexed by line
    if (frame := read_headerless(path, naming.features)) is not None:
        frames, standardizer = [frame], Standardizer(naming, str(path), "line")
    else:
        source = open_file(path, naming.expected())
        batches = source.document_batches() if naming.of_documents else source.batches()
        frames = (
            cells.frame_from_arrow(table, read_only=True).set_axis(lines)
            for table, lines in read_ahead(batches)
        )
        standardizer = Standardizer(naming, str(path), source.unit, source.decimal_mark)
        source.floats = standardizer.floats
    done = 0
    for frame in frames:
        batch = standardizer.convert(frame, drop_empty=True)
        yield batch.set_axis(pd.RangeIndex(done, done + len(batch)))
        done += len(batch)
    standardizer.report()


def read_ahead(batches: Iterator[T]) -> Iterator[T]:
    """Another thread reads the next batch while this one is used."""
    # No `with`: the garbage collector may close this generator while `threading` holds a lock,
    # and to wait for a thread there hangs. The thread ends when its executor is dropped.
    thread = ThreadPoolExecutor(1)
    reading = thread.submit(next, batches, None)
    while (batch := reading.result()) is not None:
        reading = thread.submit(next, batches, None)
        yield batch


class _Column:
    """Gathers one column from a table's batches, so that a table never takes twice its size."""

    def __init__(self) -> None:
        self._numbers: NDArray[Any] | None = None  # the first rows, while they have one type
        self._filled = 0  # of `_numbers`
        self._type: object = None  # that they came in
        self._pieces: list[pd.Series] = []  # the other rows
        self._rows = 0

    def add(self, piece: pd.Series, start: int) -> None:
        self._pad(start)
        self._rows += len(piece)
        if start == 0 and isinstance(piece.dtype, np.dtype) and piece.dtype.kind in "iufb":
            self._numbers, self._type = np.empty(len(piece), piece.dtype), piece.dtype
        if self._pieces or self._numbers is None or piece.dtype != self._type:
            self._pieces.append(piece.copy())  # a view would keep its whole batch alive
            return
        if self._rows > len(self._numbers):
            self._move(self._numbers.dtype)
        with np.errstate(over="ignore"):  # what single precision cannot hold becomes infinite
            self._numbers[self._filled : self._rows] = piece.to_numpy()
        self._filled = self._rows

    def round_from_now_on(self) -> None:
        """Unless the numbers lie far from 0, as timestamps do, and would lose too much."""
        if self._numbers is not None and self._numbers.dtype == np.float64:
            some = pd.Series(self._numbers[: self._filled])
            if abs(some.mean()) < 10 * some.std() and 1e-20 < some.std() < 1e20:
                self._move(np.dtype(np.float32))

    def _move(self, dtype: np.dtype[Any]) -> None:
        """Into a mapping. Unlike the heap, it takes memory only as it fills, and gives all back."""
        assert self._numbers is not None
        size = min(32 * self._rows, 2 * self._rows + 2**24) * dtype.itemsize
        room = mmap.mmap(-1, size + -size % HUGE_PAGE, mmap.MAP_PRIVATE)  # aligned by its size
        if size > 4 * HUGE_PAGE:  # these fill five times faster, but would swell a short column
            with suppress(AttributeError, OSError):  # only Linux has them
                room.madvise(mmap.MADV_HUGEPAGE)
        old, self._numbers = self._numbers, np.frombuffer(room, dtype)
        self._numbers[: self._filled] = old[: self._filled]

    def whole(self, name: str, rows: int) -> pd.Series:
        self._pad(rows)
        pieces = self._pieces
        if self._numbers is not None:
            pieces = [pd.Series(self._numbers[: self._filled], copy=False), *pieces]
        if len(pieces) == 1:
            return pieces[0].reset_index(drop=True)
        if all(map(cells.is_categorical, pieces)):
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
