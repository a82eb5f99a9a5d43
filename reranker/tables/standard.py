"""Give a table its standard column names and types."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from indexer.basics.fields import other_ids, value_at
from indexer.basics.groups import Spellings
from indexer.errors import EvenrankError
from indexer.formats.columns import PROBE_ROWS
from indexer.formats.numbers import DecimalMark, NotNumbers, is_number
from reranker.core.ranges import Derived
from reranker.tables import cells, names
from reranker.tables.grouping import group_cells, intersection, range_names
from reranker.tables.names import Naming
from reranker.tables.pages import count_on

log = logging.getLogger(__name__)

# PyTerrier keeps a row's features as one array, in this column.
PACKED_FEATURES = "features"
LARGE_ROWS = 100_000  # after which Arrow holds on to enough spare memory to be worth returning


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
    # polars' stream has types of text that Arrow cannot hand to pandas; its own export has not.
    export = getattr(frame, "to_arrow", None)
    return cells.frame_from_arrow(export() if export else pa.table(frame))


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
    derived: Mapping[str, Derived] | None = None,
    source: str = "the table",
) -> pd.DataFrame:
    """Do for a pandas or polars DataFrame what `read_table` does for a file.

    The options are those of `read_table`, and `source` names the frame in messages. The result is
    a new pandas DataFrame, with the same rows and index.
    """
    naming = Naming(columns or {}, require, groups, features, derived or {})
    table = count_on(standard_frame(frame, naming, source), naming.rank, source)
    if len(table) > LARGE_ROWS:
        pa.default_memory_pool().release_unused()
    return table


def standard_frame(frame: AnyFrame, naming: Naming, source: str) -> pd.DataFrame:
    standardizer = Standardizer(naming, source)
    table = standardizer.convert(as_pandas(frame, source))
    standardizer.report()
    return table


def feature_names(frame: AnyFrame) -> list[str]:
    """The numeric columns that play no other part. One spoilt by stray text is an error."""
    frame = as_pandas(frame)
    features = []
    for name in filter(names.may_be_feature, map(str, frame.columns)):
        column = frame[name]
        if column.dtype.kind in "iufb":
            features.append(name)
        elif stray := cells.stray_cell(column):
            row = frame.iloc[stray.position]
            ids = [f"{id_} {row[id_]!r}" for id_ in ("qid", "docno") if id_ in frame]
            raise EvenrankError(
                f"Column {name!r} looks like a feature, but in the row with {' and '.join(ids)}, "
                f"{stray} If it is no feature, remove the column."
            )
    return features


class Standardizer:
    """Converts the batches of one table. `unit` is what their index counts, for messages."""

    def __init__(
        self, naming: Naming, source: str, unit: str = "row", decimal_mark: DecimalMark = None
    ) -> None:
        self._naming, self._source, self._unit = naming, source, unit
        self._decimal_mark = decimal_mark
        self._spellings: defaultdict[str, Spellings] = defaultdict(lambda: Spellings(limit=None))
        self._is_numeric: dict[str, bool] = {}  # for named features, once a batch has shown it
        self._choice_of_ids = ""
        self.floats: set[str] = set()  # the file's columns that held fractions, and nothing else

    def report(self) -> None:
        """After the last batch: log what was decided for the user."""
        if self._choice_of_ids:
            log.warning("%s", self._choice_of_ids)
        for name, spellings in self._spellings.items():
            if spellings.merged:
                log.warning("In %s, column %r: %s", self._source, name, spellings.merges())

    def convert(self, frame: pd.DataFrame, *, drop_empty: bool = False) -> pd.DataFrame:
        raw = self._raw_columns(frame)
        raw |= self._ranges(raw)
        try:
            kept = self._naming.resolve(
                list(raw), self._source, lambda name: cells.holds_words(raw[name])
            )
        except EvenrankError:
            _refuse_nested_rows(frame, self._source)
            raise
        if self._naming.of_documents and "docno" not in self._naming.columns:
            self._choice_of_ids = other_ids(kept["docno"], raw, self._source)
        table = {ours: self._typed(ours, raw[theirs], theirs) for ours, theirs in kept.items()}
        self._note_floats(table, kept)
        if "query" in table:
            # Text pasted from a web page would else count as another query.
            table["query"] = table["query"].str.replace("\u00a0", " ")
            if kept.get("qid") == kept["query"]:
                table["qid"] = table["query"]
        attributes = [table[name].array for name in table if name.startswith(names.ATTRIBUTE)]
        if attributes:
            table["group"] = pd.Series(intersection(attributes), index=frame.index)
        result = pd.DataFrame(table, index=frame.index, copy=False)
        if drop_empty:
            result = _without_empty_rows(result)
        for name in ("qid", "docno"):
            if name in self._naming.require and result[name].hasnans:
                row = result.index[result[name].isna()][0]
                self._refuse(row, kept[name], "the cell is blank. Fill it in, or remove the row.")
        return result

    def _note_floats(self, table: Mapping[str, pd.Series], kept: Mapping[str, str]) -> None:
        if self._naming.derived:  # which may read any column as dates
            return
        others = {theirs for ours, theirs in kept.items() if table[ours].dtype.kind != "f"}
        for ours, theirs in kept.items():
            # A repeated header would pass for a row under a name such as 0.
            if theirs not in others and theirs not in self.floats and not is_number(theirs):
                # Whole numbers with blanks are floats too, but a later one may be a code, as 007.
                some = table[ours].to_numpy()[:PROBE_ROWS]
                if (some > np.floor(some)).any():
                    self.floats.add(theirs)

    def _raw_columns(self, frame: pd.DataFrame) -> dict[str, pd.Series]:
        raw = {str(name).strip(): column for name, column in frame.items()}
        if len(raw) < frame.shape[1]:
            raise EvenrankError(f"{self._source} has two columns of one name. Rename one of them.")
        naming = self._naming
        for path in (*naming.groups, *naming.range_fields, *naming.columns.values()):
            head = path.partition(".")[0]
            if path not in raw and head in raw and raw[head].dtype == object:
                values = [value_at({head: cell}, path) for cell in raw[head]]
                if any(value is not None for value in values):
                    raw[path] = pd.Series(values, index=frame.index, dtype=object)
        if PACKED_FEATURES in raw and not naming.of_documents:
            raw = self._unpacked(raw)
        return raw

    def _ranges(self, raw: dict[str, pd.Series]) -> dict[str, pd.Series]:
        """A column for each derived attribute, which holds the names of its ranges."""
        columns = {}
        for name, theirs in self._naming.range_columns(list(raw), self._source).items():
            attribute = self._naming.derived[name]
            values = raw[theirs] if attribute.of_dates else self._numbers(name, raw[theirs], theirs)
            columns[name] = range_names(values, attribute)
        return columns

    def _unpacked(self, raw: dict[str, pd.Series]) -> dict[str, pd.Series]:
        """Replace PyTerrier's arrays of features by the columns f0, f1 and so on."""
        packed = raw[PACKED_FEATURES]
        arrays = cells.as_arrays(packed)
        if arrays is None:
            return raw
        lengths = pc.list_value_length(arrays).fill_null(0).to_numpy()
        width = lengths.max()
        uneven = np.flatnonzero((lengths != width) & (lengths > 0))
        if len(uneven):
            problem = f"it holds {lengths[uneven[0]]} features, and other rows hold {width}."
            self._refuse(packed.index[uneven[0]], PACKED_FEATURES, problem)
        values = np.full((width, len(packed)), np.nan)
        numbers = arrays.flatten().to_numpy(zero_copy_only=False)
        values[:, lengths > 0] = numbers.reshape(-1, width).T
        unpacked = {
            f"f{number}": pd.Series(column, index=packed.index, copy=False)
            for number, column in enumerate(values)
        }
        for name in unpacked.keys() & raw.keys():
            raise EvenrankError(
                f"{self._source} has the column {name!r}, and `features` would fill one of that "
                "name too. Rename or remove one of the two."
            )
        return {name: raw[name] for name in raw if name != PACKED_FEATURES} | unpacked

    def _typed(self, name: str, column: pd.Series, theirs: str) -> pd.Series:
        if names.is_group(name):
            where = f"{self._source}, column {theirs!r}"
            return pd.Series(group_cells(column, self._spellings[theirs], where), column.index)
        if name in names.NUMBER_COLUMNS or name == self._naming.rank:
            return self._numbers(name, column, theirs)
        if names.is_id_or_query(name) and name not in self._naming.features:
            return cells.as_text(column)
        if cells.is_categorical(column):
            return column
        if name in self._naming.features:
            return self._feature(name, column, theirs)
        return self._inferred(name, column, theirs)

    def _inferred(self, name: str, column: pd.Series, theirs: str) -> pd.Series:
        typed = cells.inferred(column, self._decimal_mark)
        if self._decimal_mark == "either" and cells.is_text(typed):
            # Left as text, a doubtful 1.200 would be 1.2 to whatever reads the table next.
            is_doubtful = not cells.is_text(cells.inferred(typed))
            return self._numbers(name, column, theirs) if is_doubtful else typed
        return typed

    def _feature(self, name: str, column: pd.Series, theirs: str) -> pd.Series:
        """A named feature holds numbers or categories. Numbers with a stray word are refused."""
        if name not in self._is_numeric:
            typed = self._inferred(name, column, theirs)
            if cells.is_blank(typed):
                return self._numbers(name, column, theirs)
            self._is_numeric[name] = typed.dtype.kind in "iufb" or bool(cells.stray_cell(typed))
            column = typed
        return self._numbers(name, column, theirs) if self._is_numeric[name] else column

    def _numbers(self, name: str, column: pd.Series, theirs: str) -> pd.Series:
        try:
            numbers = cells.read_numbers(column, self._decimal_mark)
        except NotNumbers as error:
            self._refuse(column.index[error.position], theirs, str(error))
        if name not in ("label", "score"):
            return numbers
        numbers = numbers.astype("float64")
        infinite = np.isinf(numbers.to_numpy())
        if infinite.any():
            row = column.index[infinite][0]
            self._refuse(row, theirs, "the number is infinite. Give a finite one.")
        return numbers

    def _refuse(self, row: object, column: str, problem: str) -> NoReturn:
        raise EvenrankError(f"{self._source}, {self._unit} {row}, column {column!r}: {problem}")


def _refuse_nested_rows(frame: pd.DataFrame, source: str) -> None:
    """Tools for judging export a tree of queries and documents, which no --column can reach."""
    for name, column in frame.head(1).items():
        text = str(column.tolist()) if column.dtype == object else ""
        lists_documents = "[{" in text[1:] and re.search(r"(?i)'doc(ument)?_?(id|no)'", text)
        if lists_documents or (len(frame) == 1 and "{" in text):
            raise EvenrankError(
                f"{source} has its rows nested inside {name!r}. Flatten it to one row for each "
                "query and document, with the columns query, docno and label: export it as CSV, "
                "or use jq or pandas.json_normalize."
            ) from None


def _without_empty_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Drop blank rows, and those with which an export lists a query that has no documents."""
    key = next((name for name in ("docno", "qid") if name in frame), None)
    if key is None or not frame[key].hasnans:
        return frame
    others = frame.drop(columns=["qid", "query"] if key == "docno" else [], errors="ignore")
    return frame[others.notna().any(axis=1)]
