"""Read an Arrow column as ids or as numbers, by the rules of `id_text` and `read_numbers`."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from indexer.basics.fields import id_text
from indexer.formats import numbers
from indexer.formats.json_files import to_json
from indexer.formats.numbers import DecimalMark, NotNumbers

TEXT = pa.large_string()
PROBE_ROWS = 200
_FLAT = ({str}, {bool}, {int, float})


def from_values(values: list[Any]) -> Any:
    """JSON values as a column. Objects and mixed types go as JSON, which `to_values` undoes."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds <= {str}:
        return pa.array(values, TEXT)
    if kinds == {list}:
        kinds = set(map(type, chain.from_iterable(filter(None, values)))) - {type(None)}
    if any(kinds <= flat for flat in _FLAT):
        with suppress(OverflowError, pa.ArrowInvalid):  # an integer that would be rounded
            return pa.array(values)
    return pa.array([None if value is None else to_json(value) for value in values], pa.json_())


def is_json(column: Any) -> bool:
    return isinstance(column.type, pa.JsonType)


def to_values(column: Any) -> list[Any]:
    values: list[Any] = column.to_pylist()
    return [text and msgspec.json.decode(text) for text in values] if is_json(column) else values


def cell_text(value: object) -> str | None:
    """A value as an id, or else as Python prints it; None if it is missing or blank."""
    return None if value is None or value != value else id_text(value) or str(value).strip() or None


def as_text(column: Any) -> Any:
    """Trimmed text, with blanks missing. The number 7.0 becomes "7"."""
    if pa.types.is_integer(column.type):
        return column.cast(TEXT)
    if column.type not in (TEXT, pa.string()):
        column = pa.array(list(map(cell_text, to_values(column))), TEXT)
    # Ids seldom have anything to trim: a signed byte over a space is printable ASCII.
    data = np.frombuffer(column.buffers()[2] or b"", np.int8)
    trimmed = column if data.min(initial=127) > ord(" ") else pc.utf8_trim_whitespace(column)
    text = column if trimmed.equals(column) else trimmed  # so that a clean table is not held twice
    blank = pc.equal(text, "")
    return (pc.if_else(blank, None, text) if blank.true_count else text).cast(TEXT)


def as_numbers(
    column: Any, file_mark: DecimalMark = None, words: Mapping[str, bool] = numbers.ANSWERS
) -> Any:
    """Integers, floats or booleans, with missing values null. Raises `NotNumbers`."""
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return column
    text = column if column.type == TEXT else as_text(column)
    if (plain := _cast(text, file_mark)) is not None:
        return plain
    head = text.slice(0, PROBE_ROWS)
    if is_number(head).false_count:  # a column of words is refused by its first rows
        _read_distinct(head, ".", words)
    if (plain := _cast(cleaned(text), file_mark)) is not None:
        return plain
    return _read_distinct(text, file_mark, words)


def cleaned(text: Any) -> Any:
    """`numbers.cleaned` for a whole column."""
    text = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(text)), numbers.MINUS, "-")
    return pc.if_else(pc.is_in(text, pa.array(numbers.NO_NUMBER, TEXT)), None, text)


def is_number(text: Any) -> Any:
    """For each cell, whether it is a number in some style, or a boolean; null if it is missing."""
    return matches(cleaned(text), "|".join([numbers.NUMBER, *numbers.BOOLEANS]))


def matches(text: Any, pattern: str) -> Any:
    return pc.match_substring_regex(text, f"^(?:{pattern})$")


def has_byte(text: Any, characters: str) -> bool:
    """Whether any cell may hold one of these characters: one pass over the raw bytes."""
    data = bytes(text.buffers()[2] or b"")
    return any(character.encode() in data for character in characters)


def _cast(text: Any, file_mark: DecimalMark) -> Any | None:
    """Arrow's own reading, where it is sure to be that of `read_numbers`."""
    has_points = has_byte(text, ".")
    if file_mark == "," or (has_points and file_mark != "."):
        may_have_decimal_commas = not matches(cleaned(text), numbers.STYLES[","]).false_count
        if may_have_decimal_commas and has_points:
            return None
        if may_have_decimal_commas:
            text = pc.replace_substring(text, ",", ".")
    for kind in [pa.float64()] if has_points else [pa.int64(), pa.float64()]:
        with suppress(pa.ArrowInvalid):
            text.slice(0, PROBE_ROWS).cast(kind)  # Arrow is slow to fail on many rows
            if kind == pa.float64() or not has_byte(text, "xX"):  # it takes 0x1F for an integer
                return text.cast(kind)
    return None


def _read_distinct(text: Any, file_mark: DecimalMark, words: Mapping[str, bool]) -> Any:
    cells = text.dictionary_encode()
    try:
        values = numbers.read_numbers(cells.dictionary.to_pylist(), file_mark, words)
    except NotNumbers as error:
        raise NotNumbers(pc.index(cells.indices, error.position).as_py(), str(error)) from None
    try:
        return pa.array(values).take(cells.indices)
    except (OverflowError, pa.ArrowInvalid):  # too long for an integer
        return pa.array([value and float(value) for value in values]).take(cells.indices)
