"""Find the relevance order in a search's sort."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from reranker.proxy.protocol.outcomes import Skipped

SCORE = "_score"
MAX_SORT_KEYS = 32
_IDENTIFIER = re.compile(r"(^|[._])(id|uuid|key|sku|doc|seq_no)$|[a-z]Id$")
_MISSING_NUMBERS = ("Infinity", "-Infinity", "NaN")

SortKey = dict[str, Any]  # one field, with its direction or options


@dataclass(frozen=True, slots=True)
class Sort:
    """Keys that still hold, then the key that stands for relevance, then tie-breakers."""

    keys: Sequence[SortKey] = ()
    leading: int = 0  # how many come before the relevance
    is_by_score: bool = True  # or else by a field from `fair_sorts`
    is_backward: bool = False  # the caller sent each key reversed, to get the previous page

    @property
    def fields(self) -> list[str]:
        return [field for key in self.keys for field in key]

    def deciding(self, rows: Sequence[Sequence[Any]]) -> int:
        """How many keys state a preference, given each hit's sort values.

        "Newest first" does. An id or a name only keeps pages steady, so hits that differ in no
        more than that are tied, and take turns.
        """
        for place in range(self.leading + 1, len(self.keys)):
            [(field, options)] = self.keys[place].items()
            if _IDENTIFIER.search(field):
                return place
            is_date = isinstance(options, dict) and "format" in options
            if not is_date and any(_is_name(row[place]) for row in rows):
                return place
        return len(self.keys)


def sort_keys(in_body: object, in_url: str | None) -> list[SortKey]:
    """The body's keys and then the URL's, as the engine joins them, each spelled as an object."""
    keys: list[SortKey] = []
    for entry in in_body if isinstance(in_body, list) else [in_body]:
        if isinstance(entry, str):
            keys.append({entry: {}})
        elif isinstance(entry, dict):
            keys += [{field: options} for field, options in entry.items()]
        else:
            raise Skipped("unreadable_body")
    for entry in in_url.split(",") if in_url else ():
        field, has_direction, direction = entry.partition(":")
        if has_direction and direction not in ("asc", "desc"):
            raise Skipped("unreadable_body")
        keys.append({field: direction or {}})
    if len(keys) > MAX_SORT_KEYS:
        raise Skipped("too_complex")
    return keys


def relevance_order(keys: list[SortKey], fair_sorts: Collection[str]) -> Sort | None:
    """None if the visitor chose the order, as with a sort by price."""
    if not keys:
        return Sort()
    for place, key in enumerate(keys):
        [field], direction = key, _direction(key)
        if field == SCORE and direction == "desc":
            return Sort(keys, place)
        if field == SCORE:  # nobody wants the worst first, but with a cursor it leads back
            return Sort([*map(_reversed, keys)], place, is_backward=True) if keys[1:] else None
        if field in fair_sorts or f"{field}:{direction}" in fair_sorts:
            return Sort(keys, place, is_by_score=False)
    return None


def _direction(key: SortKey) -> str:
    [(field, options)] = key.items()
    stated = options.get("order") if isinstance(options, dict) else options
    return str(stated or ("desc" if field == SCORE else "asc")).lower()


def _reversed(key: SortKey) -> SortKey:
    [(field, options)] = key.items()
    options = dict(options) if isinstance(options, dict) else {}
    if options.get("missing") == "_first":  # as they must be, for a list that had them last
        del options["missing"]
    return {field: options | {"order": "asc" if _direction(key) == "desc" else "desc"}}


def _is_name(value: object) -> bool:
    return isinstance(value, str) and value not in _MISSING_NUMBERS
