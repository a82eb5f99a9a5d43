"""Groups made from a number or a date, such as small sellers or new listings."""

import calendar
import math
import re
import time
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from itertools import combinations
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from indexer.basics.groups import group_key, group_names
from indexer.errors import EvenrankError
from indexer.formats.numbers import cleaned
from reranker.core.candidates import GroupValue

MAX_RANGES = 100

_DATE_MATH = re.compile(r"now((?:[+-]\d{1,6}[yMwdhHms])*)(?:/([yMwdhHms]))?")
_SECONDS = {"w": 604_800, "d": 86_400, "h": 3600, "H": 3600, "m": 60, "s": 1}
_MONTHS = {"y": 12, "M": 1}
_A_MONDAY = datetime(2001, 1, 1, tzinfo=UTC)


class Range(Struct, frozen=True, forbid_unknown_fields=True):
    """Bounds as in the engine's `range` query: numbers, dates, or date math like "now-30d"."""

    gt: Any = None
    gte: Any = None
    lt: Any = None
    lte: Any = None

    @property
    def bounds(self) -> dict[str, Any]:
        named = {"gt": self.gt, "gte": self.gte, "lt": self.lt, "lte": self.lte}
        return {side: bound for side, bound in named.items() if bound is not None}


class Derived(Struct, forbid_unknown_fields=True):
    """An attribute whose groups are ranges of one field. A value in no range has no group."""

    field: str
    ranges: Annotated[dict[str, Range], Meta(min_length=1, max_length=MAX_RANGES)]

    def __post_init__(self) -> None:
        for name, span in self.ranges.items():
            _check_range(name, span)
        if len({_is_number(b) for span in self.ranges.values() for b in span.bounds.values()}) > 1:
            raise EvenrankError(f"the ranges of {self.field!r} mix numbers and dates.")
        for first, second in combinations(self.ranges, 2):
            if group_key(first) == group_key(second):
                raise EvenrankError(f"the ranges {first!r} and {second!r} have one name.")
        for (first, a), (second, b) in combinations(self.limits().items(), 2):
            if max(a[0], b[0]) <= min(a[1], b[1]):
                raise EvenrankError(
                    f"the ranges {first!r} and {second!r} overlap. "
                    "End one with `lt` where the other starts with `gte`."
                )

    @property
    def of_dates(self) -> bool:
        first_range = next(iter(self.ranges.values()))
        return not any(map(_is_number, first_range.bounds.values()))

    def limits(self, precision: str = "float64") -> dict[str, tuple[float, float]]:
        """Each range's lowest and highest value as of now. Dates are milliseconds since 1970.

        `precision` is the field's NumPy type. A `float` field holds 0.7 as 0.69999999, which has to
        count as at least 0.7.
        """
        now = int(time.time()) if self.of_dates else 0
        return {name: _limits(span, now, precision) for name, span in self.ranges.items()}

    def places(self, numbers: NDArray[np.float64], precision: str = "float64") -> NDArray[np.int8]:
        """For each number, the place of its range in `ranges`, or -1 if it is in none."""
        places = np.full(len(numbers), -1, np.int8)
        for place, (lowest, highest) in enumerate(self.limits(precision).values()):
            places[(lowest <= numbers) & (numbers <= highest)] = place
        return places

    def groups_of(
        self, numbers: NDArray[np.float64], precision: str = "float64"
    ) -> list[GroupValue]:
        """For each number, the name of its range, or None if it is in none."""
        names = [*self.ranges, None]
        return [names[place] for place in self.places(numbers, precision).tolist()]

    def numbers(self, values: Sequence[object]) -> NDArray[np.float64]:
        """Values from a table or from JSON, on the scale of `limits`. None becomes NaN."""
        return np.array([self._number(value) for value in values], np.float64)

    def _number(self, value: Any) -> float:
        if value is None or (isinstance(value, str) and cleaned(value) is None):
            return math.nan
        try:
            return _milliseconds(_moment(value)) if self.of_dates else float(value)
        except (TypeError, ValueError):
            wanted = "a date, written like 2025-01-31" if self.of_dates else "a number"
            raise EvenrankError(
                f"{self.field!r} holds {value!r}, but its ranges need {wanted}."
            ) from None


def _check_range(name: str, span: Range) -> None:
    if group_names(name) != [name]:
        raise EvenrankError(f'name the range {name!r} without "|" or stray spaces.')
    sides = span.bounds.keys()
    if not sides or {"gt", "gte"} <= sides or {"lt", "lte"} <= sides:
        raise EvenrankError(
            f"the range {name!r} needs `gt` or `gte`, `lt` or `lte`, or one of each."
        )
    try:
        lowest, highest = _limits(span, int(time.time()), "float64")
    except (TypeError, ValueError, OverflowError):
        raise EvenrankError(
            f"the range {name!r} has a bound that cannot be read. Write a number without quotes, "
            'a date like "2025-01-31", or date math like "now-30d" or "now-1y/d".'
        ) from None
    if not lowest <= highest:
        raise EvenrankError(f"the range {name!r} is empty. Put its lower bound in `gt` or `gte`.")


@lru_cache(1024)
def _limits(span: Range, now: int, precision: str) -> tuple[float, float]:
    lowest, highest = -math.inf, math.inf
    for side, bound in span.bounds.items():
        if _is_number(bound):
            with np.errstate(over="ignore"):
                first = last = np.dtype(precision).type(bound)
            before, after = np.nextafter(first, -math.inf), np.nextafter(last, math.inf)
        else:
            first, after = _period(bound, now)
            before, last = first - 1, after - 1
        if side in ("gt", "gte"):
            lowest = float(after if side == "gt" else first)
        else:
            highest = float(before if side == "lt" else last)
    return lowest, highest


def _period(bound: str | date, now: int) -> tuple[Any, Any]:
    """The first millisecond that a bound names, and the first after it. A day is named whole."""
    if date_math := _DATE_MATH.fullmatch(str(bound)):
        steps, unit = date_math.groups()
        moment = datetime.fromtimestamp(now, UTC)
        for count, step in re.findall(r"([+-]\d+)(.)", steps):
            moment = _moved(moment, int(count), step)
        unit = unit or "s"
    else:
        moment = _moment(bound)
        unit = "d" if len(str(bound)) <= len("2025-01-31") else "s"
    if unit in _MONTHS:
        start = datetime(moment.year, moment.month if unit == "M" else 1, 1, tzinfo=UTC)
    else:
        start = moment - (moment - _A_MONDAY) % timedelta(seconds=_SECONDS[unit])
    return _milliseconds(start), _milliseconds(_moved(start, 1, unit))


def _moved(moment: datetime, count: int, unit: str) -> datetime:
    if unit in _SECONDS:
        return moment + timedelta(seconds=count * _SECONDS[unit])
    year, month = divmod(12 * moment.year + moment.month - 1 + count * _MONTHS[unit], 12)
    last_day = calendar.monthrange(year, month + 1)[1]
    return moment.replace(year=year, month=month + 1, day=min(moment.day, last_day))


def _moment(value: str | date) -> datetime:
    """A date or its ISO 8601 text. One without a zone is in UTC."""
    moment = datetime.fromisoformat(str(value).strip().replace("/", "-"))
    return moment.replace(tzinfo=moment.tzinfo or UTC)


def _milliseconds(moment: datetime) -> int:
    return round(moment.timestamp() * 1000)


def _is_number(bound: Any) -> bool:
    return type(bound) in (int, float) and math.isfinite(bound)
