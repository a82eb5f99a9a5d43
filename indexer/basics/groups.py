"""How group values are spelled and compared, and which values cannot be groups."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import islice

from indexer.errors import EvenrankError

SEVERAL = "|"  # between the groups of one document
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
    if value is None or value != value:  # NaN differs from itself
        return None
    if isinstance(value, bool):
        return str(value).lower()
    name = " ".join(str(value).split())
    return name[:-2] if _WHOLE_DECIMAL.fullmatch(name) else name or None


def group_key(value: object) -> str | None:
    """What two spellings of one group share."""
    name = group_name(value)
    return name and unicodedata.normalize("NFKC", name).casefold()


def group_names(value: object) -> list[str]:
    """Every group that a value names: a list holds several, and so does text joined by "|"."""
    if isinstance(value, list | tuple):
        return [name for item in value for name in group_names(item)]
    parts = value.split(SEVERAL) if isinstance(value, str) else [value]
    return [name for part in parts if (name := group_name(part))]


def group_cell(value: object) -> str:
    """The text that `group_names` reads back: what a table's cell holds. Unknown is empty."""
    return SEVERAL.join(group_names(value))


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
