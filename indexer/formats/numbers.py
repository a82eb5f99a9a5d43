"""The one rule by which text is a number, a yes or no, or a missing value.

The patterns suit both `re` and Arrow.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

# How programs write "no value" among numbers, in lower case. Among text, they are just words.
NO_NUMBER = ("", "na", "n/a", "#n/a", "nan", "-nan", "null", "none", "-", "\\n")
BOOLEANS = {"true": True, "false": False}
# These count only where a number is asked for. In any other column, NO may be Norway.
ANSWERS = BOOLEANS | {"yes": True, "y": True, "no": False, "n": False}

MINUS = "\u2212"  # as typeset, and as some locales export it
_SPACES = " '\u2019\u00a0\u202f"  # and other marks that only ever separate thousands
_EXPONENT = r"(?:[eE][+-]?[0-9]{1,3})?"


def _grouped(thousands: str, decimal: str) -> str:
    whole = rf"[1-9][0-9]{{0,2}}(?:[{thousands}{_SPACES}][0-9]{{3}})+|[0-9]+"
    return rf"[+-]?(?:{whole})(?:[{decimal}][0-9]+)?{_EXPONENT}"


PLAIN = rf"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+){_EXPONENT}"
STYLES = {
    "plain": f"{PLAIN}|[+-]?(?:inf|infinity)",
    ".": _grouped(",", "."),  # 1,234.5
    ",": _grouped(".", ","),  # 1.234,5
}
NUMBER = "|".join(STYLES.values())
# Zip codes, phone numbers and long ids, which would lose characters as numbers.
CODE = r"0[0-9]+|\+[0-9]{7,}|[0-9]{19,}"

_FITS = {style: re.compile(pattern).fullmatch for style, pattern in STYLES.items()}
_TO_PLAIN = {".": str.maketrans("", "", f"{_SPACES},"), ",": str.maketrans(",", ".", f"{_SPACES}.")}
is_number = re.compile(NUMBER).fullmatch

# What a file shows of its decimal mark. With "either", it gives reason to doubt the point.
DecimalMark = Literal[".", ",", "either"] | None


class NotNumbers(ValueError):
    """A column cannot be read as numbers, because of the cell at `position`."""

    def __init__(self, position: int, problem: str) -> None:
        super().__init__(problem)
        self.position = position


def decimal_mark(cells: Iterable[str]) -> DecimalMark:
    """The mark that these cells prove their file to use. It settles what 1.200 or 1,200 means."""
    fits = {(bool(_FITS["."](cell)), bool(_FITS[","](cell))) for cell in map(str.strip, cells)}
    point, comma = (True, False) in fits, (False, True) in fits
    return None if point == comma else "." if point else ","


def cleaned(cell: str) -> str | None:
    """A cell as `Notation` takes it, or None if it stands for a missing number."""
    text = cell.strip().lower().replace(MINUS, "-")
    return None if text in NO_NUMBER else text


class Notation:
    """How one column writes its numbers, as far as the cells given to `add` show."""

    def __init__(self, file_mark: DecimalMark = None) -> None:
        self.styles = list(STYLES)  # that every cell fits
        self.marked: str | None = None  # the first cell with a point or a comma
        self._file_mark = file_mark
        self._has_whole = self._has_padded = False  # cells like 35, and like 1.200

    def add(self, texts: Sequence[str]) -> None:
        self.styles = [style for style in self.styles if all(map(_FITS[style], texts))]
        if self.styles and not self.marked:
            self.marked = next((text for text in texts if "." in text or "," in text), None)
        if "plain" in self.styles and "," in self.styles:
            self._has_whole |= any("." not in text for text in texts)
            self._has_padded |= any("." in text and text[-1] == "0" for text in texts)

    @property
    def style(self) -> str | None:
        """One of `STYLES`; None if the cells are not all numbers, or their mark is in doubt."""
        if self._file_mark in self.styles:
            return self._file_mark
        if not (self.marked and "." in self.styles and "," in self.styles):
            return next(iter(self.styles), None)
        # A program that writes decimals as 1.200 would write 35 as 35.000.
        doubts_point = self._file_mark == "either" or (self._has_whole and self._has_padded)
        return "plain" if "plain" in self.styles and not doubts_point else None

    @property
    def doubt(self) -> str | None:
        """What to say of `marked`, if it can be read in two ways."""
        if self.style or not self.styles:
            return None
        mark = "point" if "plain" in self.styles else "comma"
        return f"has a {mark} that may mark decimals or thousands. Write it like 1.2 or 1200"


def read_number(text: str, style: str) -> int | float:
    plain = text if style == "plain" else text.translate(_TO_PLAIN[style])
    return int(plain) if len(plain) < 20 and plain.lstrip("+-").isdigit() else float(plain)


def read_numbers(
    cells: Sequence[str], file_mark: DecimalMark, words: Mapping[str, bool]
) -> list[int | float | None]:
    """A column's cells as numbers, or as booleans if they are `words`, with or without 0 and 1."""
    texts = list(map(cleaned, cells))
    filled = list(filter(None, texts))
    truth = {**words, "0": False, "1": True}
    if not words.keys().isdisjoint(filled) and truth.keys() >= set(filled):
        return [truth[text] if text else None for text in texts]
    notation = Notation(file_mark)
    notation.add(filled)
    if style := notation.style:
        return [read_number(text, style) if text else None for text in texts]
    place = texts.index(notation.marked if notation.doubt else _misfit(filled, words))
    problem = notation.doubt or "is not a number. Write it like 1234.5, or leave the cell blank"
    raise NotNumbers(place, f"{cells[place][:60]!r} {problem}.")


def _misfit(texts: Sequence[str], words: Mapping[str, bool]) -> str:
    """The first word, or else the first cell that is not written as most of them are."""
    usual = max(_FITS.values(), key=lambda fits: sum(map(bool, map(fits, texts))))
    strangers = [text for text in texts if not usual(text)]
    return next((t for t in strangers if not (is_number(t) or t in words)), strangers[0])
