"""Give each group one spelling, and refuse a protected group that no document is in."""

from collections.abc import Iterable
from typing import Any

from indexer.basics.groups import group_key, group_names
from indexer.errors import EvenrankError, did_you_mean
from reranker.core.candidates import GroupValue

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
        self._values: dict[str, GroupValue] = {}

    def __getitem__(self, raw: Any) -> GroupValue:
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

    def _fold(self, raw: object) -> GroupValue:
        names = tuple(dict.fromkeys(map(self._spelling, group_names(raw))))
        if len(names) == 1:
            return names[0]
        return names or None

    def _spelling(self, name: str) -> str:
        key = group_key(name)
        if len(self._first) < MAX_REMEMBERED:
            return self._first.setdefault(key, name)
        return self._first.get(key) or str(key)


def unknown_groups(named: Iterable[object], values: Iterable[object]) -> list[str]:
    """Those of the `named` groups that none of the group `values` holds.

    An intersection such as "female & young" is known if each of its parts is.
    """
    known: set[str | None] = set()
    for name in group_names(list(values)):
        known.update(map(group_key, [name, *name.split(JOINER)]))
    return [
        name
        for name in map(str, named)
        if group_key(name) not in known and not known.issuperset(map(group_key, name.split(JOINER)))
    ]


def check_protected(
    protected: Iterable[object] | None, values: Iterable[object], holder: str = "document"
) -> None:
    """Refuse a misspelt protected group, which would quietly leave everything unconstrained.

    Args:
        protected: the groups that the user named.
        values: the distinct group values of all attributes: names, tuples of names, or None.
        holder: what has the groups, to complete "No ... is in the protected group".
    """
    if not protected:
        return
    names = sorted(set(group_names(list(values))))
    for name in unknown_groups(protected, names):
        listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
        raise EvenrankError(
            f"No {holder} is in the protected group {name!r}.{did_you_mean(name, names)} "
            + (f"Groups: {listed}." if names else "There are no groups at all; see --group.")
        )
