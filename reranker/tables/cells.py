"""Turn a column's cells into text or numbers, a whole column at a time."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from indexer.formats.numbers import (
    CODE,
    DECIMAL_COMMA,
    DECIMAL_POINT,
    MINUS,
    NO_NUMBER,
    PLAIN,
    SPACES,
)

_PLAIN = f"^({PLAIN}|[+-]?(inf|infinity))$"
_DECIMAL_POINT, _DECIMAL_COMMA, _CODE = (f"^({p})$" for p in (DECIMAL_POINT, DECIMAL_COMMA, CODE))
PROBE_ROWS = 200


def from_arrow(text: Any, index: "pd.Index[Any]") -> "pd.Series[Any]":
    return pd.Series(pd.array(text, dtype="str"), index=index, copy=False)


def to_arrow(text: "pd.Series[Any]") -> Any:
    array = pa.array(text.array)
    if not isinstance(array, pa.ChunkedArray):
        return array
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()


def frame_from_arrow(table: Any) -> pd.DataFrame:
    """An Arrow table or batch as a DataFrame. Long integers stay exact, even beside blanks."""
    # Python's integers are slow, so they are used only where a float would round one.
    with_blanks = [c for c in table.columns if pa.types.is_integer(c.type) and c.null_count]
    ends = [end or 0 for column in with_blanks for end in pc.min_max(column).as_py().values()]
    exact = any(abs(end) > 2**53 for end in ends)
    frame: pd.DataFrame = table.to_pandas(ignore_metadata=True, integer_object_nulls=exact)
    return frame


def from_values(values: list[Any]) -> "pd.Series[Any]":
    """A column of JSON values. Long integers stay exact, even beside blanks."""
    kinds = set(map(type, values))
    if kinds <= {str, type(None)}:
        return pd.Series(values, dtype="str")
    if kinds == {int} or (float in kinds and kinds <= {int, float, type(None)}):
        return pd.Series(values)
    return pd.Series(values, dtype=object)


def as_text(column: "pd.Series[Any]") -> "pd.Series[Any]":
    """Trimmed text, with blanks missing. The number 7.0 becomes "7"."""
    if column.dtype.kind in "iu":
        return from_arrow(pa.array(column).cast(pa.large_string()), column.index)
    if column.dtype == "category":
        categories = as_text(pd.Series(column.cat.categories)).array
        codes = column.cat.codes.to_numpy()
        return pd.Series(categories.take(codes, allow_fill=True), index=column.index)
    if not isinstance(column.dtype, pd.StringDtype):
        column = column.astype(object).map(_cell_text, na_action="ignore")
    given = to_arrow(column.astype("str"))
    trimmed = pc.utf8_trim_whitespace(given)
    text = given if trimmed.equals(given) else trimmed  # so that a clean table is not held twice
    blank = pc.equal(text, "")
    if pc.any(blank).as_py():
        text = pc.if_else(blank, None, text)
    return from_arrow(text, column.index)


def as_numbers(
    column: "pd.Series[Any]", decimal_mark: str | None = None
) -> "pd.Series[Any] | None":
    """The column as int64, bool or float64 with NaN for blanks; None if any cell is no number."""
    if column.dtype.kind in "iufb":
        plain = isinstance(column.dtype, np.dtype)
        return column if plain else column.astype("float64")
    if column.dtype.kind != "O":
        return None
    # Arrow is slow to fail, so the first rows choose what to try on the rest.
    head = column.iloc[:PROBE_ROWS]
    if isinstance(column.dtype, pd.StringDtype):
        for kind in (pa.int64(),) if decimal_mark == "," else (pa.int64(), pa.float64()):
            numbers = _cast(to_arrow(head), kind) and _cast(to_arrow(column), kind)
            if numbers:
                return _series(numbers, column)
    if pc.any(pc.invert(_numberlike(_values(head)))).as_py():
        return None
    numbers = _parse(_values(column), decimal_mark)
    return None if numbers is None else _series(numbers, column)


def inferred(column: "pd.Series[Any]", decimal_mark: str | None = None) -> "pd.Series[Any]":
    """A column of no known part: numbers if that loses nothing, else as it is."""
    numbers = as_numbers(column, decimal_mark)
    if numbers is None or holds_codes(column):
        return column
    # With no number beside it, NA is as likely to be Namibia.
    return column if column.dtype.kind == "O" and numbers.isna().all() else numbers


def as_arrays(column: "pd.Series[Any]") -> Any | None:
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


def is_text(column: "pd.Series[Any]") -> bool:
    """Whether a column holds text or mixed values, and was not declared to hold categories."""
    return column.dtype.kind == "O" and column.dtype != "category"


def is_blank(column: "pd.Series[Any]") -> bool:
    """Whether no cell has a value, other than words such as N/A."""
    if is_text(column) and not holds_words(column):
        return bool(_values(column).null_count == len(column))
    return bool(column.isna().all())


def holds_words(column: "pd.Series[Any]") -> bool:
    """Whether the first rows are mostly not numbers."""
    fits = _numberlike(_values(column.iloc[:PROBE_ROWS]))
    return bool(fits.false_count > fits.true_count)


def holds_codes(column: "pd.Series[Any]") -> bool:
    """Whether a text column has cells such as 007, which must not become numbers."""
    if not isinstance(column.dtype, pd.StringDtype):
        return False
    text = to_arrow(column)
    if pc.any(pc.match_substring(text.slice(0, PROBE_ROWS), ".")).as_py():
        return False
    suspects = pc.or_(
        pc.and_(pc.starts_with(text, "0"), pc.greater(pc.binary_length(text), 1)),
        pc.or_(pc.starts_with(text, "+"), pc.greater(pc.binary_length(text), 18)),
    )
    return bool(pc.any(pc.match_substring_regex(text.filter(suspects), _CODE)).as_py())


def first_non_number(column: "pd.Series[Any]") -> tuple[int, str]:
    """The position of the cell that made `as_numbers` fail, and what is wrong with it."""
    values = _values(column)
    styles = [pc.match_substring_regex(values, style) for style in (_PLAIN, _DECIMAL_COMMA)]
    if pc.all(styles[1]).as_py():
        position = pc.index(pc.match_substring(values, ","), True).as_py()
        problem = "has a comma that may mark decimals or thousands. Write it as 1.234 or 1234"
    else:
        position = pc.index(_numberlike(values), False).as_py()
        if position < 0:
            position = pc.index(max(styles, key=lambda fits: fits.true_count), False).as_py()
        problem = "is not a number. Write it like 1234.5, or leave the cell blank"
    return position, f"{str(column.iloc[position])[:60]!r} {problem}."


def is_spoilt_numbers(column: "pd.Series[Any]") -> bool:
    """Whether a text column is numbers but for a few cells, or for signs such as % and $."""
    for rows in (column.iloc[:PROBE_ROWS], column):
        bare = pc.utf8_trim(_values(rows), "%$€£¥ \u00a0").drop_null()
        numbers = _numberlike(bare).true_count
        if len(bare) > 10 and numbers < len(bare) / 2:
            return False
    words = bare.filter(pc.invert(_numberlike(bare)))
    mostly = numbers > len(words) and (len(words) <= len(bare) / 10 or len(words.unique()) <= 2)
    return mostly and as_numbers(column) is None and not holds_codes(column)


def _cell_text(value: object) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _values(column: "pd.Series[Any]") -> Any:
    text = pc.replace_substring(pc.utf8_lower(to_arrow(as_text(column))), MINUS, "-")
    return pc.if_else(pc.is_in(text, pa.array(NO_NUMBER, text.type)), None, text)


def _numberlike(values: Any) -> Any:
    return pc.match_substring_regex(
        values, f"{_PLAIN}|{_DECIMAL_POINT}|{_DECIMAL_COMMA}|^(true|false)$"
    )


def _parse(values: Any, decimal_mark: str | None) -> Any | None:
    def all_match(pattern: str) -> bool:
        return bool(pc.all(pc.match_substring_regex(values, pattern), min_count=0).as_py())

    if all_match("^(true|false|0|1)$") and not all_match("^[01]$"):
        return values.cast(pa.bool_())
    is_plain = all_match(_PLAIN)
    if decimal_mark == "," or not is_plain:
        styles = {".": _DECIMAL_POINT, ",": _DECIMAL_COMMA}
        marks = [mark for mark, style in styles.items() if all_match(style)]
        if decimal_mark in marks:
            marks = [decimal_mark]
        elif all_match("^[^,]*$"):  # as in 1 200, where the mark does not matter
            marks = marks[:1]
        if len(marks) == 1:
            thousands = "." if marks == [","] else ","
            values = pc.replace_substring_regex(values, f"[{thousands}{SPACES}]", "")
            values = pc.replace_substring(values, ",", ".")
        elif not is_plain:
            return None
    return values.cast(pa.int64() if all_match(r"^-?\d{1,18}$") else pa.float64())


def _cast(text: Any, kind: Any) -> Any | None:
    try:
        return text.cast(kind)
    except pa.ArrowInvalid:
        return None


def _series(numbers: Any, like: "pd.Series[Any]") -> "pd.Series[Any]":
    if numbers.null_count:
        numbers = numbers.cast(pa.float64(), safe=False)
    values = numbers.to_numpy(zero_copy_only=False, writable=True)
    return pd.Series(values, index=like.index, copy=False)
