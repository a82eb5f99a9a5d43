"""Give a table its standard column names and types."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa

from indexer.basics.fields import value_at
from indexer.errors import EvenrankError
from reranker.core.groups import Spellings
from reranker.tables import cells, names
from reranker.tables.grouping import group_text, intersection
from reranker.tables.names import Naming

log = logging.getLogger(__name__)


class ArrowStream(Protocol):
    """A table that hands its columns to Arrow, as those of polars, PyArrow and DuckDB do."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


AnyFrame = pd.DataFrame | ArrowStream


def as_pandas(frame: AnyFrame, source: str = "the table") -> pd.DataFrame:
    """A pandas DataFrame as it is, or a polars or Arrow table converted to one."""
    if isinstance(frame, pd.DataFrame):
        return frame
    if not is_frame(frame):
        kind = type(frame).__name__
        advice = " Call .collect() on it first." if kind == "LazyFrame" else ""
        raise EvenrankError(f"{source} must be a pandas or polars DataFrame, not {kind}.{advice}")
    return cells.frame_from_arrow(pa.table(frame))


def is_frame(value: object) -> bool:
    """Whether this is a table in memory, and not, say, a path or a single column."""
    return hasattr(value, "__arrow_c_stream__") and hasattr(value, "columns")


def standardize(
    frame: AnyFrame,
    *,
    columns: Mapping[str, str] | None = None,
    require: Sequence[str] = ("qid", "docno"),
    groups: Sequence[str] = (),
    features: Sequence[str] = (),
    source: str = "the table",
) -> pd.DataFrame:
    """Do for a DataFrame what `read_table` does for a file. Rows and their index are kept."""
    frame = as_pandas(frame, source)
    naming = Naming(columns or {}, require, groups, features)
    return Standardizer(naming, source, lambda row: f"row {row}").convert(frame)


def feature_names(frame: pd.DataFrame) -> list[str]:
    """The numeric columns that play no other part. One spoilt by stray text is an error."""
    features = []
    for name in filter(names.may_be_feature, map(str, frame.columns)):
        column = frame[name]
        if column.dtype.kind in "iufb":
            features.append(name)
        elif column.dtype.kind == "O" and cells.is_spoilt_numbers(column):
            position, problem = cells.first_non_number(column)
            ids = [
                f"{id_} {frame[id_].iloc[position]!r}" for id_ in ("qid", "docno") if id_ in frame
            ]
            raise EvenrankError(
                f"Column {name!r} looks like a feature, but in the row with {' and '.join(ids)}, "
                f"{problem} If it is no feature, remove the column."
            )
        elif cells.holds_codes(column) and not cells.holds_words(column):
            log.info("Column %r holds codes such as 007, so it is no feature.", name)
    return features


class Standardizer:
    """Converts the batches of one table. `where` turns a row's index into words for messages."""

    def __init__(
        self,
        naming: Naming,
        source: str,
        where: Callable[[Any], str],
        decimal_mark: str | None = None,
    ) -> None:
        self._decimal_mark = decimal_mark
        self._naming, self._source, self._where = naming, source, where
        self._spellings: defaultdict[str, Spellings] = defaultdict(Spellings)

    def convert(self, frame: pd.DataFrame, *, drop_empty: bool = False) -> pd.DataFrame:
        raw = self._raw_columns(frame)
        kept = self._naming.resolve(
            list(raw), self._source, lambda name: cells.holds_words(raw[name])
        )
        table = {ours: self._typed(ours, raw[theirs], theirs) for ours, theirs in kept.items()}
        if "query" in table:
            # Text pasted from a web page would else count as another query.
            table["query"] = table["query"].str.replace("\u00a0", " ")
            if kept.get("qid") == kept["query"]:
                table["qid"] = table["query"]
        if attributes := [table[name].array for name in table if name.startswith(names.ATTRIBUTE)]:
            table["group"] = pd.Series(intersection(attributes), index=frame.index)
        result = pd.DataFrame(table, index=frame.index, copy=False)
        if drop_empty:
            result = _without_empty_rows(result)
        for name in ("qid", "docno"):
            if name in self._naming.require and result[name].hasnans:
                row = result.index[result[name].isna()][0]
                self._refuse(row, kept[name], "the cell is blank. Fill it in, or remove the row.")
        return result

    def _raw_columns(self, frame: pd.DataFrame) -> dict[str, "pd.Series[Any]"]:
        raw = {str(name).strip(): column for name, column in frame.items()}
        if len(raw) < frame.shape[1]:
            raise EvenrankError(f"{self._source} has two columns of one name. Rename one of them.")
        for path in (*self._naming.groups, *self._naming.columns.values()):
            head = path.partition(".")[0]
            if path not in raw and head in raw and raw[head].dtype == object:
                values = [value_at({head: cell}, path) for cell in raw[head]]
                if any(value is not None for value in values):
                    raw[path] = pd.Series(values, index=frame.index, dtype=object)
        return raw

    def _typed(self, name: str, column: "pd.Series[Any]", theirs: str) -> "pd.Series[Any]":
        if names.is_group(name):
            return pd.Series(group_text(column, self._spellings[name]), index=column.index)
        if name in names.NUMBER_COLUMNS or name in self._naming.features:
            return self._numbers(name, column, theirs)
        if names.is_text(name):
            return cells.as_text(column)
        return cells.inferred(column, self._decimal_mark)

    def _numbers(self, name: str, column: "pd.Series[Any]", theirs: str) -> "pd.Series[Any]":
        numbers = cells.as_numbers(column, self._decimal_mark)
        if numbers is None:
            position, problem = cells.first_non_number(column)
            self._refuse(column.index[position], theirs, problem)
        if name not in ("label", "score"):
            return numbers
        numbers = numbers.astype("float64")
        if (infinite := np.isinf(numbers.to_numpy())).any():
            row = column.index[infinite][0]
            self._refuse(row, theirs, "the number is infinite. Give a finite one.")
        return numbers

    def _refuse(self, row: object, column: str, problem: str) -> NoReturn:
        raise EvenrankError(f"{self._source}, {self._where(row)}, column {column!r}: {problem}")


def _without_empty_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Drop blank rows, and those with which an export lists a query that has no documents."""
    key = next((name for name in ("docno", "qid") if name in frame), None)
    if key is None or not frame[key].hasnans:
        return frame
    others = frame.drop(columns=["qid", "query"] if key == "docno" else [], errors="ignore")
    return frame[others.notna().any(axis=1)]
