"""Which documents are in which groups of one attribute, for certain or with some probability."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from indexer.basics.groups import group_key, groups_in
from indexer.errors import EvenrankError
from reranker.audit.arrays import expand, offsets_of
from reranker.core.candidates import GroupValue
from reranker.core.dues import MANY_GROUPS
from reranker.core.groups import JOINER
from reranker.core.measures import Floats, Ints

GROUP_BITS = 20  # a key holds a group's number in its last bits
GROUP_LIMIT = 1_000_000
MANY_INTERSECTIONS = 250
REST = "other"  # the group that has what the stated probabilities leave


class Roster:
    """Numbers groups as they turn up, so that all batches agree.

    A *kind* is one distinct set of groups. Kind 0, the unknown one, has none.
    """

    def __init__(
        self, attribute: str, unknown: Collection[str] = (), is_intersection: bool = False
    ) -> None:
        self.attribute, self.is_intersection = attribute, is_intersection
        self.names: list[str] = []
        self.kinds = np.empty(0, np.int64)  # by document
        self.weights: Floats | None = None  # for probabilities: by document, and then group
        self._unknown = set(map(group_key, unknown))
        self._numbers: dict[str | None, int] = {}
        self._kind_of: dict[tuple[int, ...], int] = {(): 0}
        self._groups, self._offsets = np.empty(0, np.int64), np.zeros(2, np.int64)

    @classmethod
    def estimated(cls, probabilities: Mapping[str, Floats], counts: Floats) -> "Roster":
        """From each document's probabilities, and how many results it makes.

        The weights are those of least squares. With them, a group's total over its count is the
        slope of that total on the group's probability, which estimates the group's true rate.
        """
        names, chances = list(probabilities), np.column_stack(list(probabilities.values()))
        known = ~np.isnan(chances).any(axis=1)
        chances, counts = chances[known], counts[known]
        rest = 1 - chances.sum(axis=1)
        if not known.any() or chances.min() < 0 or rest.min() < -0.05:
            raise EvenrankError(
                "The columns of --probability must hold numbers from 0 to 1 that add up to at "
                "most 1 in each row. Divide percentages by 100."
            )
        if rest.max() > 0.05:  # less is rounding
            names.append(REST if REST not in map(group_key, names) else "the rest")
            chances = np.column_stack([chances, np.maximum(rest, 0)])
        chances /= chances.sum(axis=1, keepdims=True)
        products = chances.T @ (chances * counts[:, None])
        if np.linalg.cond(products) > 1e8:
            raise EvenrankError(
                "The probabilities do not tell the groups apart: they must differ between "
                "documents, and no column may be all 0 or follow from another."
            )
        members = cls("group")
        members._groups = np.tile([members.number(name) for name in names], len(chances))
        members._offsets = offsets_of([0, *[len(names)] * len(chances)])
        members.kinds = known.cumsum() * known
        members.weights = (chances @ np.linalg.inv(products) * (counts @ chances)).ravel()
        return members

    @property
    def is_crowded(self) -> bool:
        """Whether there are too many groups, as there are sellers, to compare them in pairs."""
        return len(self.names) > (MANY_INTERSECTIONS if self.is_intersection else MANY_GROUPS)

    def add(self, codes: Ints, cells: Sequence[object]) -> None:
        """Take in the next documents. Each has the cell of its code, and -1 is unknown."""
        kinds = np.array([*map(self._kind, cells), 0])
        if len(self.names) > GROUP_LIMIT:
            raise EvenrankError(
                f"Found over {GROUP_LIMIT:,} groups, such as {self.names[0]!r}, which is more than "
                "an audit compares. Choose a column of categories, or merge rare values."
            )
        self.kinds = np.append(self.kinds, kinds[codes])
        self._groups = np.array([group for kind in self._kind_of for group in kind], np.int64)
        self._offsets = offsets_of([len(kind) for kind in self._kind_of])

    def find(self, name: object) -> int | None:
        return self._numbers.get(group_key(name))

    def number(self, name: str) -> int:
        """A group's number, which is new if need be; -1 for a label that means unknown."""
        key = group_key(name)
        if key not in self._numbers:
            parts = [key, *str(key).split(JOINER)]
            if key is None or not self._unknown.isdisjoint(parts):
                return -1
            self._numbers[key] = len(self.names)
            self.names.append(name)
        return self._numbers[key]

    def mask(self, names: Iterable[object]) -> np.typing.NDArray[np.bool_]:
        """For each group, whether it is one of these."""
        found = [number for number in map(self.find, names) if number is not None]
        return np.isin(np.arange(len(self.names)), found)

    def of(self, documents: Ints) -> tuple[Ints, Ints, Floats]:
        """Each membership of `documents`: its position among them, its group, and its weight."""
        kinds = self.kinds[documents]
        if len(self._groups) == len(self._offsets) - 2:  # every kind is one group
            positions = np.flatnonzero(kinds)
            entries = kinds[positions] - 1
        else:
            positions, entries = expand(self._offsets, kinds)
        weights = np.ones(len(entries)) if self.weights is None else self.weights[entries]
        return positions, self._groups[entries], weights

    def values(self, documents: Ints) -> list[GroupValue]:
        """Each document's group as a policy takes it: None, a name, or a tuple of names."""
        kinds = [tuple(self.names[at] for at in kind) for kind in self._kind_of]
        values = [names[0] if len(names) == 1 else names or None for names in kinds]
        return [values[kind] for kind in (self.kinds[documents] * (self.weights is None)).tolist()]

    def _kind(self, cell: object) -> int:
        groups = tuple(sorted({*map(self.number, groups_in(cell).values())} - {-1}))
        return self._kind_of.setdefault(groups, len(self._kind_of))


def memberships(attributes: Sequence[str], unknown: Collection[str]) -> dict[str, Roster]:
    """One for each attribute and, last, for their intersection if there are several."""
    members = {name: Roster(name, unknown) for name in attributes}
    if len(attributes) > 1:
        members[JOINER.join(attributes)] = Roster(JOINER.join(attributes), unknown, True)
    return members
