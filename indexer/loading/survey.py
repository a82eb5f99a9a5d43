"""Look at every value of every field, so that a type is never guessed from the first rows."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any

from indexer.errors import EvenrankError
from indexer.formats import numbers
from indexer.formats.delimited import SAMPLE_LINES

MAX_FIELDS = 1000
MAX_DEPTH = 19

_DAY = r"\d{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12]\d|3[01])"
_SHAPES = {
    "plain": re.compile(numbers.PLAIN),
    ".": re.compile(numbers.DECIMAL_POINT),
    ",": re.compile(numbers.DECIMAL_COMMA),
    "boolean": re.compile("true|false", re.IGNORECASE),
    "local date": re.compile(
        r"(\d{1,4}[-./ ]+(\d\d?|[A-Za-z]{3,9})|[A-Za-z]{3,9} \d\d?,)[-./ ]+(\d\d|\d{4})( \d.*)?"
    ),
    "date": re.compile(rf"{_DAY}(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{{1,9}})?)?(?:Z|[+-]\d\d:?\d\d)?)?"),
}
_STYLES = {"plain", ".", ","}  # how numbers can be written; the last two by decimal mark
_CODE = re.compile(numbers.CODE)
_AMOUNT = re.compile(r"-?[$€£¥]\s?[\d.,]+|-?[\d.,\s]+[$€£¥%]")


@dataclass
class Field:
    """What the values seen so far allow a field to be."""

    types: Counter[type] = field(default_factory=Counter)
    shapes: set[str] = field(default_factory=lambda: set(_SHAPES))  # that all its text has
    has_text: bool = False  # other than words for "no value"
    quoted: bool = False  # has JSON strings, which their writer meant as text
    codes: bool = False
    marks: bool = False  # has points or commas
    decimal_mark: str | None = None  # of its spreadsheet
    decimals: bool = False
    largest: float = 0
    stray: str | None = None  # the first text among numbers
    amount: str | None = None  # the first cell, if the first cells are all like $12 or 5%

    def add(self, values: list[Any], types: Counter[type], *, cells: bool) -> None:
        if int in types:
            whole = values if len(types) == 1 else [v for v in values if type(v) is int]
            self.largest = max(self.largest, max(whole), -min(whole))
        self.decimals |= float in types
        self.types += types
        if str in types and self.shapes:
            self.quoted |= not cells
            texts = list(dict.fromkeys([v.strip() for v in values if type(v) is str]))
            # Only a spreadsheet's cells are rewritten, so only they may have a typeset minus.
            self._add_text([t.replace(numbers.MINUS, "-") for t in texts] if cells else texts)

    def _add_text(self, distinct: list[str]) -> None:
        texts = [text for text in distinct if text.lower() not in numbers.NO_NUMBER]
        if not texts:
            return
        fitting = {shape for shape in self.shapes if all(map(_SHAPES[shape].fullmatch, texts))}
        if self.shapes & _STYLES and not fitting:
            words = [t for t in texts if not any(_SHAPES[s].fullmatch(t) for s in _STYLES)]
            numbers_before = self.has_text or int in self.types or float in self.types
            if numbers_before or 2 * len(words) <= len(texts):
                self.stray = (words or texts)[0]
        if not (self.has_text or self.quoted) and all(map(_AMOUNT.fullmatch, texts)):
            self.amount = texts[0]
        self.shapes, self.has_text = fitting, True
        if fitting & _STYLES:
            joined = "".join(texts)
            self.marks |= "." in joined or "," in joined
            self.decimals |= self.marks or "e" in joined.lower()
        if "plain" in fitting:
            self.codes |= any(map(_CODE.fullmatch, texts))
            if not self.decimals:
                self.largest = max(self.largest, *map(abs, map(float, texts)))

    @property
    def doubt(self) -> str | None:
        """Why a field that is indexed as text may have been meant as something else."""
        if self.amount:
            return f"its numbers have a unit, as in {self.amount[:40]!r}; save them without it"
        if self.stray is not None:
            return f"it holds numbers and also text, such as {self.stray[:40]!r}"
        if self.has_text and "local date" in self.shapes:
            return "its dates are not written like 2025-01-31"
        if self.has_text and self.shapes == {".", ","} and not self.quoted:
            return "a comma as in 1,234 may mark decimals or thousands; write 1.234 or 1234"
        return None

    @property
    def has_numbers(self) -> bool:
        return self.stray is not None or (self.has_text and "plain" in self.shapes)

    @property
    def kind(self) -> str | None:
        """One of object, boolean, date, code, long, double and text; None if never filled."""
        scalars = {kind: count for kind, count in self.types.items() if kind is not dict}
        if self.types[dict] > sum(scalars.values()):
            return "object"
        if not scalars:
            return None
        typed = scalars.keys() - {str}
        if not typed and not self.has_text:
            return "text"
        if typed <= {bool} and "boolean" in self.shapes and not self.quoted:
            return "boolean"
        if not typed and "date" in self.shapes:
            return "date"
        only_quoted_digits = self.quoted and not typed and not self.marks  # such as "12345"
        if bool in typed or only_quoted_digits or not self._number_style:
            return "text"
        if self.codes or (self.largest >= 2**63 and not self.decimals):
            return "code"
        return "long" if self.largest >= 2**53 and not self.decimals else "double"

    @property
    def _number_style(self) -> str | None:
        styles = self.shapes & ({"plain"} if self.quoted else _STYLES)
        if self.marks and self.decimal_mark in styles:
            return self.decimal_mark
        if "plain" in styles:
            return "plain"
        is_doubtful = len(styles) > 1 and self.marks  # as 1,234 is
        return min(styles) if styles and not is_doubtful else None

    def cell_reader(self) -> Callable[[str], Any] | None:
        """How to turn a spreadsheet's cell into this field's value, unless it stays text."""
        kind, style = self.kind, self._number_style
        marks = numbers.to_plain(style) if style in (".", ",") else None

        def read(cell: str) -> Any:
            text = cell.strip().lower().replace(numbers.MINUS, "-")
            if text in numbers.NO_NUMBER:
                return None
            if kind in ("boolean", "date"):
                return text == "true" if kind == "boolean" else cell.strip()
            text = text.translate(marks) if marks else text
            return int(text) if len(text) < 20 and text.lstrip("+-").isdigit() else float(text)

        return read if kind in ("boolean", "date", "long", "double") else None


class Survey:
    """The fields of all documents, by dotted path. It does not look inside `closed` paths."""

    def __init__(self, closed: Collection[str] = ()) -> None:
        self.fields: dict[str, Field] = {}
        self._closed = closed
        self._decimal_mark: str | None = None

    def add(self, documents: list[dict[str, Any]], *, cells: bool, prefix: str = "") -> None:
        """Take a batch, a field at a time. `cells` says that it came from a spreadsheet."""
        if cells and not self.fields:
            first = chain.from_iterable(map(dict.values, documents[:SAMPLE_LINES]))
            self._decimal_mark = numbers.decimal_mark(first)
        for name in dict.fromkeys(chain.from_iterable(documents)):
            path = prefix + name
            values, types = _flattened(list(map(dict.get, documents, repeat(name))))
            self._field(path).add(values, types, cells=cells)
            if dict in types and path not in self._closed:
                children = [value for value in values if type(value) is dict]
                self.add(children, cells=cells, prefix=f"{path}.")

    def _field(self, path: str) -> Field:
        if path not in self.fields and (
            len(self.fields) >= MAX_FIELDS or path.count(".") > MAX_DEPTH
        ):
            raise EvenrankError(
                f"At {path[:200]!r}, the documents pass the limit of {MAX_FIELDS:,} fields or "
                f"{MAX_DEPTH + 1} levels. To store an object without searching it, give it "
                '{"enabled": false} in a --mapping file.'
            )
        return self.fields.setdefault(path, Field(decimal_mark=self._decimal_mark))


def _flattened(values: list[Any]) -> tuple[list[Any], Counter[type]]:
    """The values with their lists opened, and how many there are of each type other than None."""
    types = Counter(map(type, values))
    while list in types:
        values = list(chain.from_iterable([v if type(v) is list else (v,) for v in values]))
        types = Counter(map(type, values))
    if types.pop(type(None), 0):
        values = [value for value in values if value is not None]
    return values, types
