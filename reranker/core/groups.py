"""Intersections of groups, and the refusal of a protected group that no document is in."""

from collections.abc import Iterable, Sequence, Set
from itertools import product
from math import prod
from typing import NamedTuple

from indexer.basics.groups import group_key, group_names, groups_in
from indexer.errors import EvenrankError, did_you_mean

# Between the parts of an intersection's name. Tables, policies and audits match on it.
JOINER = " & "
MAX_GROUPS_OF_A_DOCUMENT = 256


class Group(NamedTuple):
    key: str  # what every spelling of it shares
    name: str  # as it is written
    parts: tuple[str, ...]  # its key in each attribute

    def is_among(self, keys: Set[str]) -> bool:
        """Whether it is one of these groups, or an intersection with one of them."""
        return not keys.isdisjoint([self.key, *self.parts])


def groups_of(values: Sequence[object]) -> list[Group]:
    """A document's groups, from its value of one attribute, or of each that is intersected."""
    attributes = [sorted(groups_in(value).items()) for value in values]
    if prod(map(len, attributes)) > MAX_GROUPS_OF_A_DOCUMENT:
        raise EvenrankError(
            f"A document is in more than {MAX_GROUPS_OF_A_DOCUMENT} groups, which is the limit."
        )
    pairs = (zip(*parts, strict=True) for parts in product(*attributes))
    return [Group(JOINER.join(keys), JOINER.join(names), keys) for keys, names in pairs]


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
