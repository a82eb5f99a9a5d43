"""Every group of every attribute, numbered, so that a figure for each is one array."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from indexer.basics.groups import group_key, groups_in
from indexer.errors import EvenrankError
from reranker.core.candidates import GroupValue
from reranker.core.dues import MANY_GROUPS
from reranker.core.groups import check_protected
from reranker.core.measures import Floats, Ints, ratio
from reranker.models import GroupInputs
from reranker.training.datasets.lists import Lists

Mask = NDArray[np.bool_]  # one entry for each group


@dataclass(frozen=True)
class Groups:
    """A *value* is what a row holds for one attribute: a group, several, or none."""

    attributes: list[str]
    names: list[str]  # by group, as written
    attribute_of: Ints  # by group
    named: Mask  # by the user
    codes: dict[tuple[str, GroupValue], int]  # of each attribute's values
    rows: Floats  # by value
    members: csr_array  # (groups, values): 1 where the value holds the group
    known: csr_array  # (attributes, values): 1 where it holds any group of the attribute

    @classmethod
    def of(cls, rows: Mapping[str, Counter[GroupValue]], named: Sequence[object]) -> "Groups":
        """From the count of rows by attribute and value. The rows' order plays no part."""
        values = [(one, value) for one in rows for value in sorted(rows[one], key=repr)]
        held = [
            (code, list(rows).index(attribute), key, name)
            for code, (attribute, value) in enumerate(values)
            for key, name in groups_in(value).items()
        ]
        names = dict(sorted(((at, key), name) for _, at, key, name in held))
        numbers = {group: number for number, group in enumerate(names)}
        members = [(numbers[at, key], code) for code, at, key, _ in held]
        known = list({(at, code) for code, at, _, _ in held})
        check_protected(named, (value for _, value in values), "judged row")
        wanted = {group_key(value): value for value in named}
        for key in wanted.keys() - {key for _, key in names}:
            raise EvenrankError(
                f"Training protects each attribute's groups, and {wanted[key]!r} is a combination. "
                "Name its parts, or make the combination a column of its own."
            )
        return cls(
            attributes=list(rows),
            names=list(names.values()),
            attribute_of=np.array([at for at, _ in names], np.int64),
            named=np.array([key in wanted for _, key in names], np.bool_),
            codes={value: code for code, value in enumerate(values)},
            rows=np.array([rows[attribute][value] for attribute, value in values], np.float64),
            members=_ones_at(members, (len(names), len(values))),
            known=_ones_at(known, (len(rows), len(values))),
        )

    @property
    def full_names(self) -> list[str]:
        """As a report shows them: with the attribute, if there are several."""
        if len(self.attributes) == 1:
            return self.names
        pairs = zip(self.attribute_of, self.names, strict=True)
        return [f"{self.attributes[at]}={name}" for at, name in pairs]

    @property
    def is_seller(self) -> Mask:
        """Whether each group is one of very many in its attribute, as sellers are."""
        return self._count_in_attribute(np.ones_like(self.named)) > MANY_GROUPS

    @property
    def protected(self) -> Mask:
        """The groups that were named, or else all that have another to be compared with."""
        return self.named if self.named.any() else self._count_in_attribute(~self.named) > 1

    @property
    def singles_out(self) -> bool:
        """Whether some groups were named, and others of each of their attributes were not."""
        return bool(self.named.any() and self._count_in_attribute(~self.named)[self.named].all())

    @property
    def known_share(self) -> Floats:
        """For each group, the share of rows that have some group of its attribute."""
        table_rows = self.rows.sum() / max(len(self.attributes), 1)
        return np.asarray(self.known @ self.rows / table_rows)[self.attribute_of]

    def encode(self, lists: Lists) -> NDArray[np.int32]:
        """The code of each row's value, shape (attributes, rows)."""
        codes = np.empty((len(self.attributes), len(lists)), np.int32)
        for row, attribute in zip(codes, self.attributes, strict=True):
            column = lists.attributes[attribute]
            own = [self.codes.get((attribute, value), 0) for value in column.values]
            row[:] = np.array(own, np.int32)[column.codes[lists.rows]]
        return codes

    def sides(self, groups: Mask, codes: NDArray[np.int32]) -> NDArray[np.int8]:
        """Shape (those groups, rows): 1 for a member, -1 for another, 0 if unknown."""
        attributes = self.attribute_of[groups]
        by_value = (2 * self.members[groups] - self.known[attributes]).toarray().astype(np.int8)
        return np.take_along_axis(by_value, codes[attributes], axis=1)

    def by_value(self, amounts: Floats) -> Floats:
        """For each value, the sum of the `amounts` of its groups."""
        return np.asarray(amounts @ self.members)

    def exposure_costs(self, gammas: Floats) -> Floats:
        """For each value, what the penalty charges for exposure: less for a penalised group's.

        Each attribute's costs average 0, so that rows of unknown group neither gain nor lose.
        """
        relief = self.by_value(gammas)
        means = ratio(self.known @ (relief * self.rows), self.known @ self.rows)
        return np.asarray(np.nan_to_num(means) @ self.known - relief)

    def model_inputs(self, groups: Mask, complete: bool = False) -> tuple[GroupInputs, ...]:
        """The inputs of a model that reads these groups, in the groups' order."""
        names = np.array(self.names, object)
        return tuple(
            GroupInputs(attribute, tuple(names[own]), complete)
            for at, attribute in enumerate(self.attributes)
            if (own := groups & (self.attribute_of == at)).any()
        )

    def _count_in_attribute(self, groups: Mask) -> Ints:
        """For each group, how many of `groups` are of its attribute."""
        counts = np.bincount(self.attribute_of[groups], minlength=len(self.attributes))
        return counts[self.attribute_of]


def _ones_at(places: Sequence[tuple[int, int]], shape: tuple[int, int]) -> csr_array:
    rows, columns = np.array(places, np.int64).reshape(-1, 2).T
    return csr_array((np.ones(len(places)), (rows, columns)), shape)
