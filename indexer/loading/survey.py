"""Look at every value of every field, so that a type is never guessed from the first rows."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any

from indexer.errors import EvenrankError
from indexer.formats import numbers
from indexer.formats.numbers import DecimalMark, Notation

MAX_FIELDS = 1000
MAX_DEPTH = 19

_DAY = r"\d{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12]\d|3[01])"
_SHAPES = {
    "boolean": re.compile("|".join(numbers.BOOLEANS), re.IGNORECASE),
    "local date": re.compile(
        r"(\d{1,4}[-./ ]+(\d\d?|[A-Za-z]{3,9})|[A-Za-z]{3,9} \d\d?,)[-./ ]+(\d\d|\d{4})( \d.*)?"
    ),
    "date": re.compile(rf"{_DAY}(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{{1,9}})?)?(?:Z|[+-]\d\d:?\d\d)?)?"),
}
_CODE = re.compile(numbers.CODE)
_AMOUNT = re.compile(r"-?[$€£¥]\s?[\d.,]+|-?[\d.,\s]+[$€£¥%]")


@dataclass
class Field:
    """What the values seen so far allow a field to be."""

    notation: Notation
    types: Counter[type] = field(default_factory=Counter)
    shapes: set[str] = field(default_factory=lambda: set(_SHAPES))  # that all its text has
    has_text: bool = False  # other than words for "no value"
    quoted: bool = False  # has JSON strings, which their writer meant as text
    codes: bool = False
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
        if str in types and (self.shapes or self.notation.styles):
            self.quoted |= not cells
            distinct = dict.fromkeys([value.strip() for value in values if type(value) is str])
            if texts := [text for text in distinct if numbers.cleaned(text)]:
                self._add_text(texts)

    def _add_text(self, texts: list[str]) -> None:
        self.shapes = {shape for shape in self.shapes if all(map(_SHAPES[shape].fullmatch, texts))}
        if self.notation.styles:
            self._add_numbers(texts)
        if not (self.has_text or self.quoted) and all(map(_AMOUNT.fullmatch, texts)):
            self.amount = texts[0]
        self.has_text = True

    def _add_numbers(self, texts: list[str]) -> None:
        # Only a spreadsheet's cells are rewritten, so only they may have a typeset minus.
        figures = [t.lower() if self.quoted else str(numbers.cleaned(t)) for t in texts]
        self.notation.add(figures)
        if "plain" in self.notation.styles:
            self.codes |= any(map(_CODE.fullmatch, texts))
            self.largest = max(self.largest, *map(abs, map(float, figures)))
        if self.largest == math.inf:  # which JSON cannot hold
            self.notation.styles.clear()
        if self.notation.styles:
            self.decimals |= bool(self.notation.marked) or "e" in "".join(figures)
        elif not self.shapes:
            words = [t for t, f in zip(texts, figures, strict=True) if not numbers.is_number(f)]
            numbers_before = self.has_text or int in self.types or float in self.types
            if numbers_before or 2 * len(words) <= len(texts):
                self.stray = (words or texts)[0]

    @property
    def doubt(self) -> str | None:
        """Why a field that is indexed as text may have been meant as something else."""
        if self.amount:
            return f"its numbers have a unit, as in {self.amount[:40]!r}; save them without it"
        if self.stray is not None:
            return f"it holds numbers and also text, such as {self.stray[:40]!r}"
        if self.has_text and "local date" in self.shapes:
            return "its dates are not written like 2025-01-31"
        if self.notation.doubt and not self.quoted:
            return f"{self.notation.marked!r} {self.notation.doubt}"
        return None

    @property
    def has_numbers(self) -> bool:
        return self.stray is not None or (self.has_text and self._number_style == "plain")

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
        only_quoted_digits = self.quoted and not typed and not self.notation.marked  # as "12345"
        if bool in typed or only_quoted_digits or not self._number_style:
            return "text"
        if self.codes or (self.largest >= 2**63 and not self.decimals):
            return "code"
        return "long" if self.largest >= 2**53 and not self.decimals else "double"

    @property
    def _number_style(self) -> str | None:
        if self.quoted:  # the engine reads such text itself
            return "plain" if "plain" in self.notation.styles else None
        return self.notation.style

    def cell_reader(self) -> Callable[[str], Any] | None:
        """How to turn a spreadsheet's cell into this field's value, unless it stays text."""
        kind, style = self.kind, self._number_style

        def read(cell: str) -> Any:
            text = numbers.cleaned(cell)
            if text is None:
                return None
            if kind in ("boolean", "date"):
                return numbers.BOOLEANS[text] if kind == "boolean" else cell.strip()
            return numbers.read_number(text, str(style))

        return read if kind in ("boolean", "date", "long", "double") else None


class Survey:
    """The fields of all documents, by dotted path. It does not look inside `closed` paths."""

    def __init__(self, closed: Collection[str] = (), decimal_mark: DecimalMark = None) -> None:
        self.fields: dict[str, Field] = {}
        self._closed, self._decimal_mark = closed, decimal_mark

    def add(self, documents: list[dict[str, Any]], *, cells: bool, prefix: str = "") -> None:
        """Take a batch, a field at a time. `cells` says that it came from a spreadsheet."""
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
        return self.fields.setdefault(path, Field(Notation(self._decimal_mark)))


def _flattened(values: list[Any]) -> tuple[list[Any], Counter[type]]:
    """The values with their lists opened, and how many there are of each type other than None."""
    types = Counter(map(type, values))
    while list in types:
        values = list(chain.from_iterable([v if type(v) is list else (v,) for v in values]))
        types = Counter(map(type, values))
    if types.pop(type(None), 0):
        values = [value for value in values if value is not None]
    return values, types
