"""The one exception for mistakes that a user can fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class EvenrankError(ValueError):
    """Bad input or settings. The message says where, what, and what to do next."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the nearest known name, or nothing."""
    by_lowercase = {option.lower(): option for option in known}
    nearest = get_close_matches(name.lower(), by_lowercase, n=1)
    return f" Did you mean {by_lowercase[nearest[0]]!r}?" if nearest else ""
