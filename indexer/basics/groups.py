"""How group values are spelled and compared."""

import re
import unicodedata

# A dataframe saves the code 1 as 1.0 once its column has a blank.
_WHOLE_DECIMAL = re.compile(r"-?\d+\.0")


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
    parts = value.split("|") if isinstance(value, str) else [value]
    return [name for part in parts if (name := group_name(part))]
