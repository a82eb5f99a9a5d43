"""How numbers are spelled in saved spreadsheets. The patterns suit both `re` and Arrow."""

import re
from collections.abc import Iterable

# How programs write "no value" among numbers, in lower case. Among text, they are just words.
NO_NUMBER = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "\\n")

MINUS = "\u2212"  # as typeset, and as some locales export it
SPACES = " '\u2019\u00a0\u202f"  # and other marks that only ever separate thousands
_EXPONENT = r"(?:[eE][+-]?[0-9]{1,3})?"


def _grouped(thousands: str, decimal: str) -> str:
    whole = rf"[1-9][0-9]{{0,2}}(?:[{thousands}{SPACES}][0-9]{{3}})+|[0-9]+"
    return rf"[+-]?(?:{whole})(?:[{decimal}][0-9]+)?{_EXPONENT}"


PLAIN = rf"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+){_EXPONENT}"
DECIMAL_POINT = _grouped(",", ".")  # 1,234.5
DECIMAL_COMMA = _grouped(".", ",")  # 1.234,5
# Zip codes, phone numbers and long ids, which would lose characters as numbers.
CODE = r"0[0-9]+|\+[0-9]{7,}|[0-9]{19,}"


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that these cells prove their file to use. It settles what 1.200 or 1,200 means."""
    marks = set()
    for cell in cells:
        point, comma = (
            re.fullmatch(style, cell.strip()) for style in (DECIMAL_POINT, DECIMAL_COMMA)
        )
        if bool(point) != bool(comma):
            marks.add("." if point else ",")
    return marks.pop() if len(marks) == 1 else None


def to_plain(mark: str) -> dict[int, int | None]:
    """A `str.translate` table that rewrites numbers with this decimal mark as 1234.5."""
    return str.maketrans(mark, ".", SPACES + ("," if mark == "." else "."))
