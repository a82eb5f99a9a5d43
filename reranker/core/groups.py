"""Give each group one spelling, however its documents spell it."""

from typing import Any

from indexer.basics.groups import group_key, group_names

# Between the parts of an intersection's name. Tables, policies and audits match on it.
JOINER = " & "
# Past this many, values are still folded but no longer remembered.
MAX_REMEMBERED = 50_000


class Spellings:
    """`spellings[raw]` is None for unknown, a name, or a tuple of several names.

    Stray spaces are dropped, and spellings that differ in letter case become the first one seen.
    """

    def __init__(self) -> None:
        self._first: dict[str | None, str] = {}
        self._values: dict[str, str | tuple[str, ...] | None] = {}

    def __getitem__(self, raw: Any) -> str | tuple[str, ...] | None:
        if type(raw) is list and len(raw) == 1:  # as the engine returns a single value
            raw = raw[0]
        if type(raw) is not str:
            return self._fold(raw.tolist() if hasattr(raw, "tolist") else raw)
        try:
            return self._values[raw]
        except KeyError:
            value = self._fold(raw)
            if len(self._values) < MAX_REMEMBERED:
                self._values[raw] = value
            return value

    def _fold(self, raw: object) -> str | tuple[str, ...] | None:
        names = tuple(dict.fromkeys(map(self._spelling, group_names(raw))))
        return names if len(names) > 1 else names[0] if names else None

    def _spelling(self, name: str) -> str:
        key = group_key(name)
        if len(self._first) < MAX_REMEMBERED:
            return self._first.setdefault(key, name)
        return self._first.get(key) or str(key)
