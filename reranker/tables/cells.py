"""The rules of `indexer.formats.columns` for pandas, and what a column of no known part holds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from indexer.formats import columns
from indexer.formats.columns import PROBE_ROWS
from indexer.formats.numbers import ANSWERS, BOOLEANS, CODE, DecimalMark, NotNumbers

_TEXT = pd.StringDtype(na_value=np.nan)  # "str", which pandas is slow to look up by name


def from_arrow(text: Any, index: pd.Index) -> pd.Series:
    return pd.Series(pd.array(text, dtype=_TEXT), index=index, copy=False)


def to_arrow(column: pd.Series) -> Any:
    """Any column as Arrow text, untrimmed."""
    if not isinstance(column.dtype, pd.StringDtype):
        column = column.map(columns.cell_text, na_action="ignore").astype(_TEXT)
    array = pa.array(column.array, columns.TEXT)
    if not isinstance(array, pa.ChunkedArray):
        return array
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()


def frame_from_arrow(table: Any, *, read_only: bool = False) -> pd.DataFrame:
    """An Arrow table or batch as a DataFrame. Long integers stay exact, even beside blanks."""
    # Python's integers are slow, so they are used only where a float would round one.
    with_blanks = [c for c in table.columns if pa.types.is_integer(c.type) and c.null_count]
    ends = [end or 0 for column in with_blanks for end in pc.min_max(column).as_py().values()]
    exact = any(abs(end) > 2**53 for end in ends)
    as_json = [at for at, column in enumerate(table.columns) if columns.is_json(column)]
    frame: pd.DataFrame = table.select(
        [at for at in range(table.num_columns) if at not in as_json]
    ).to_pandas(ignore_metadata=True, integer_object_nulls=exact, split_blocks=read_only)
    for at in as_json:
        values = pd.Series(columns.to_values(table[at]), dtype=object)
        frame.insert(at, table.schema.names[at], values)
    return frame


def as_text(column: pd.Series) -> pd.Series:
    """Trimmed text, with blanks missing. The number 7.0 becomes "7"."""
    cells = pa.array(column) if column.dtype.kind in "iu" else to_arrow(column)
    return from_arrow(columns.as_text(cells), column.index)


def read_numbers(
    column: pd.Series, decimal_mark: DecimalMark = None, words: Mapping[str, bool] = ANSWERS
) -> pd.Series:
    """The column as int64, bool, or float64 with NaN for blanks. Raises `NotNumbers`."""
    if column.dtype.kind in "iufb":
        return column if isinstance(column.dtype, np.dtype) else column.astype("float64")
    if column.dtype == object and len(column) > PROBE_ROWS and holds_words(column):
        read_numbers(column.iloc[:PROBE_ROWS], ".", words)  # before all of it is made text
    numbers = columns.as_numbers(to_arrow(column), decimal_mark, words)
    if numbers.null_count:
        numbers = numbers.cast(pa.float64(), safe=False)
    values = numbers.to_numpy(zero_copy_only=False, writable=True)
    return pd.Series(values, index=column.index, copy=False)


def inferred(column: pd.Series, decimal_mark: DecimalMark = None) -> pd.Series:
    """A column of no known part: numbers if that loses nothing, else as it is."""
    if column.dtype.kind not in "iufbO":
        return column
    try:
        numbers = read_numbers(column, decimal_mark, BOOLEANS)
    except NotNumbers:
        return column
    # With no number beside it, NA is as likely to be Namibia.
    is_words = column.dtype.kind == "O" and np.isnan(numbers.to_numpy()).all()
    return column if is_words or holds_codes(column) else numbers


def as_arrays(column: pd.Series) -> Any | None:
    """A column of arrays of numbers, or of text like "[0.5 2]", as Arrow lists; else None."""
    try:
        arrays = pa.array(column, from_pandas=True)
        arrays = arrays.combine_chunks() if isinstance(arrays, pa.ChunkedArray) else arrays
        if pa.types.is_string(arrays.type) or pa.types.is_large_string(arrays.type):
            if not pc.all(pc.starts_with(arrays, "[")).as_py():
                return None
            numbers = pc.replace_substring(pc.utf8_trim(arrays, "[] \n"), "null", "nan")
            arrays = pc.split_pattern_regex(numbers, r"[\s,]+")
        arrays = arrays.cast(pa.large_list(pa.float64()))
    except pa.ArrowException:
        return None
    return arrays if len(arrays.flatten()) else None


def is_categorical(column: pd.Series) -> bool:
    return isinstance(column.dtype, pd.CategoricalDtype)


def is_text(column: pd.Series) -> bool:
    """Whether a column holds text or mixed values, and was not declared to hold categories."""
    return column.dtype.kind == "O" and not is_categorical(column)


def is_blank(column: pd.Series) -> bool:
    """Whether no cell has a value, other than words such as N/A."""
    if is_text(column) and not holds_words(column):
        return bool(columns.cleaned(to_arrow(column)).null_count == len(column))
    return bool(column.isna().all())


def holds_words(column: pd.Series) -> bool:
    """Whether the first rows are mostly not numbers."""
    fits = columns.is_number(to_arrow(column.iloc[:PROBE_ROWS]))
    return bool(fits.false_count > fits.true_count)


def holds_codes(column: pd.Series) -> bool:
    """Whether a text column has cells such as 007, which must not become numbers."""
    if not isinstance(column.dtype, pd.StringDtype):
        return False
    text = to_arrow(column)
    has_decimals = pc.match_substring(text.slice(0, PROBE_ROWS), ".").true_count
    return not has_decimals and bool(columns.matches(text.unique(), CODE).true_count)


def stray_cell(column: pd.Series) -> NotNumbers | None:
    """What spoils a text column that is numbers but for a few cells, or signs such as % and $."""
    if not is_text(column):
        return None
    for rows in (column.iloc[:PROBE_ROWS], column):
        bare = pc.utf8_trim(columns.cleaned(to_arrow(rows)), "%$€£¥ \u00a0").drop_null()
        fits = columns.is_number(bare).fill_null(False)
        if len(bare) > 10 and fits.true_count < len(bare) / 2:
            return None
    words = bare.filter(pc.invert(fits))
    are_few = len(words) <= len(bare) / 10 or len(words.unique()) <= 2
    if fits.true_count > len(words) and are_few and not holds_codes(column):
        try:
            read_numbers(column)
        except NotNumbers as error:
            return error
    return None
