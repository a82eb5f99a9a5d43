"""How group values are spelled and compared, and which values cannot be groups."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable
from itertools import islice

from indexer.errors import EvenrankError

SEVERAL = "|"  # between the groups of one document
MAX_REMEMBERED = 50_000  # groups, in a process that runs for long
MAX_MERGES_SHOWN = 10
SAMPLED_GROUPS = 100  # enough values to tell measurements from categories
# Digits among letters of both cases, as in aB3, make an id, in which case matters. Capitalised
# words with numbers do not: Tier1, iPhone15, Deals4U.
_WORDS = r"[0-9]*[a-z]?(?:[A-Z][a-z]{2,}[0-9]*)+[A-Z]?"
_START, _END = r"(?<![^\W_])", r"(?![^\W_])"
_MIXED = r"(?=[A-Za-z]*[0-9])(?=[0-9A-Z]*[a-z])(?=[0-9a-z]*[A-Z])"
_ID = re.compile(f"{_START}{_MIXED}(?!{_WORDS}{_END})([0-9A-Za-z]+){_END}")
# A dataframe saves the code 1 as 1.0 once its column has a blank.
_WHOLE_DECIMAL = re.compile(r"-?\d+\.0")
_NUMBER = re.compile(r"[-+]?(\d+|\d*[.,]\d+)(e-\d+)?", re.IGNORECASE)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?"  # 2024-01-31
    r"|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"  # 31.01.2024, 1/31/24
    rf"|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})"  # 31 Jan 2024, Jan 31, 2024
    r"([T ]\d.*)?",  # the time of day
    re.IGNORECASE,
)


def group_name(value: object) -> str | None:
    """The text of one value, without stray spaces; None if the group is unknown."""
    # NaN differs from itself, and pandas' NA refuses to be compared.
    if value is None or type(value).__name__ == "NAType" or value != value:
        return None
    if isinstance(value, bool):
        return str(value).lower()
    name = " ".join(str(value).split())
    return name[:-2] if _WHOLE_DECIMAL.fullmatch(name) else name or None


def folded(text: str) -> str:
    """What spellings share that differ in letter case, stray spaces or the form of a character."""
    return _caseless(" ".join(text.split()))


def _caseless(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def holds_id(name: str) -> bool:
    """Whether letter case matters in some part of a name."""
    return not name.islower() and bool(_ID.search(name))


def group_key(value: object) -> str | None:
    """What two spellings of one group share. It depends on the value alone, and is not for show."""
    name = group_name(value)
    if name and holds_id(name):
        parts = _ID.split(name)  # the ids are at the odd places
        return "".join(part if at % 2 else _caseless(part) for at, part in enumerate(parts))
    return name and _caseless(name)


def group_names(value: object) -> list[str]:
    """Every group that a value names: a list holds several, and so does text joined by "|"."""
    if isinstance(value, str):
        return [name for part in value.split(SEVERAL) if (name := group_name(part))]
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's arrays and scalars
    if isinstance(value, list | tuple | set | frozenset):
        return [name for item in value for name in group_names(item)]
    return [name] if (name := group_name(value)) else []


def groups_in(value: object) -> dict[str, str]:
    """The key of each group that a value names, with its name as it is written there."""
    groups: dict[str, str] = {}
    for name in group_names(value):
        groups.setdefault(str(group_key(name)), name)
    return groups


class Spellings:
    """Shows each group in the first of its spellings to be seen.

    `spellings[raw]` is None for unknown, a name, or a tuple of several names. Past `limit` groups,
    new ones stay as they are written, so a server must still compare groups by `group_key`.
    """

    def __init__(self, limit: int | None = MAX_REMEMBERED) -> None:
        self.merged: dict[str, str] = {}  # another spelling -> the one that is shown
        self._limit = math.inf if limit is None else limit
        self._first: dict[str | None, str] = {}
        self._values: dict[str, str | tuple[str, ...] | None] = {}

    def __getitem__(self, raw: object) -> str | tuple[str, ...] | None:
        if type(raw) is not str:
            return self._read(raw)
        try:
            return self._values[raw]
        except KeyError:
            value = self._read(raw)
            if len(self._values) < self._limit:
                self._values[raw] = value
            return value

    @property
    def names(self) -> Collection[str]:
        """Each group that is remembered, as it is shown."""
        return self._first.values()

    def cell(self, raw: object) -> str | None:
        """The same as a table's cell, in which several names are joined."""
        value = self[raw]
        return SEVERAL.join(value) if isinstance(value, tuple) else value

    def merges(self) -> str:
        """Sentences on the spellings that were taken for one group; empty if there were none."""
        shown = islice(self.merged.items(), MAX_MERGES_SHOWN)
        text = " ".join(f"{other!r} counts as {first!r}." for other, first in shown)
        rest = len(self.merged) - MAX_MERGES_SHOWN
        return f"{text} {rest:,} more spellings were merged." if rest > 0 else text

    def _read(self, raw: object) -> str | tuple[str, ...] | None:
        names = tuple(dict.fromkeys(map(self._spelling, group_names(raw))))
        return names[0] if len(names) == 1 else names or None

    def _spelling(self, name: str) -> str:
        key = group_key(name)
        first = self._first.get(key, name)
        if len(self._first) + len(self.merged) < self._limit:
            self._first[name if key == name else key] = first  # one string, where one will do
            if first != name:
                self.merged[name] = first
        return first


def check_categories(values: Iterable[object], where: str) -> None:
    """Refuse measurements as groups: fractions or dates would each become a group of their own.

    Whole numbers pass, since they are often codes. So do two values, whatever they look like.

    Args:
        values: the distinct values of one attribute. The first thousand decide.
        where: the subject of the message, as in "jobs.csv, column 'age'".
    """
    names = list(dict.fromkeys(group_names(list(islice(values, 1000)))))
    if len(names) <= 2:
        return
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    fractions = [name for name in numbers if not float(name.replace(",", ".")).is_integer()]
    dates = [name for name in names if _DATE.fullmatch(name)]
    if fractions and 2 * len(numbers) > len(names):
        raise not_categories(where, f"numbers such as {fractions[0]}")
    if 2 * len(dates) > len(names):
        raise not_categories(where, f"dates such as {dates[0]}")


def not_categories(where: str, holds: str) -> EvenrankError:
    """The refusal of `check_categories`, for a caller that knows the type without any values."""
    return EvenrankError(
        f"{where} holds {holds}, and each value would be a group of its own. Divide them into "
        "named ranges under [indices.NAME.derived.ATTRIBUTE] in the settings, as in "
        "ranges = { low = { lt = 10 }, high = { gte = 10 } }, and use that attribute as the group."
    )


def listed_twice(docno: object, source: object) -> EvenrankError:
    """The refusal of a source that gives one document different groups in two rows."""
    return EvenrankError(
        f"Document {docno!r} has different groups in {source}. "
        f'Keep one row for it; join its groups with "{SEVERAL}" if it has several.'
    )


def share_matched(source: object, matched: int, unmatched: Collection[object]) -> str:
    """A sentence on how many documents got a group from a source, given the ids that did not."""
    total = matched + len(unmatched)
    text = f"{source} gives a group to {matched:,} of {total:,} documents"
    text += f" ({100 * matched // max(total, 1)}%)."
    for docno in islice(unmatched, 1):
        text += (
            f" The others, such as {docno!r}, count as unknown. If they should be there, check "
            "its ids: a spreadsheet turns 000041 into 41."
        )
    return text
