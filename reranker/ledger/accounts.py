"""Give each group an account number, however its documents spell it."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from reranker.core.distribution import Indices
from reranker.core.groups import JOINER, groups_of
from reranker.ledger.lookup import ABSENT, NumberTable

UNKNOWN = 0  # the number of a document without a group
REMEMBERED_LISTS = 20_000  # values that name several groups; later ones are read each time
_NO_KEY = ...  # stands for the account without a key, since no document has this value


# An account's attribute, the key that every spelling of its group shares, and its first spelling.
Name = tuple[str, str, str | int]


class Accounts:
    """Numbers accounts from 1, as their groups are first seen.

    There may be millions, so they are kept in columns, and not as an object each.
    """

    def __init__(self, protected: frozenset[str], intersect: bool) -> None:
        self._protected_keys, self._intersect = protected, intersect
        self.counts: Counter[str] = Counter()  # of the groups in each attribute
        self.characters = 0  # in all that is remembered
        self.attributes: list[str] = [""]
        self.keys: list[str] = [""]
        self.labels: list[str | int] = [""]
        self.is_protected = array("b", [False])
        # By attribute: the number of each key, and of each other spelling that has been seen.
        self._tables: defaultdict[str, NumberTable] = defaultdict(NumberTable)
        self._several: dict[tuple[str, str], list[int]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """The tables hold hashes that differ in each process, so a copy builds its own."""
        return {**vars(self), "_tables": defaultdict(NumberTable)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for number in range(1, len(self)):
            self._tables[self.attributes[number]].number_of(self.keys[number] or _NO_KEY, number)

    def __len__(self) -> int:
        return len(self.keys)

    def names(self, numbers: Iterable[int]) -> list[Name]:
        attributes, keys, labels = self.attributes, self.keys, self.labels
        return [(attributes[number], keys[number], labels[number]) for number in numbers]

    def only(self, numbers: Sequence[int]) -> "Accounts":
        """These accounts alone, numbered again from 1."""
        kept = Accounts(self._protected_keys, self._intersect)
        for old, name in zip(numbers, self.names(numbers), strict=True):
            kept._open(*name, bool(self.is_protected[old]))
        return kept

    def number(self, columns: Mapping[str, Sequence[Any]]) -> dict[str, Indices]:
        """For each constrained attribute, the documents' accounts, with shape (layers, n).

        A layer holds at most one group of each document. An intersection is one attribute.
        """
        if self._intersect:
            columns = {JOINER.join(columns): list(zip(*columns.values(), strict=True))}
        return {name: self._number_column(name, values) for name, values in columns.items()}

    def number_ids(self, attribute: str, ids: Sequence[Any]) -> Indices:
        """An account for each id, which is taken exactly as it is written."""
        numbers = self._tables[attribute].find(ids)
        for at in (numbers == ABSENT).nonzero()[0].tolist():
            numbers[at] = self._open(attribute, str(ids[at]), ids[at])
        return numbers

    def unknown_in(self, attribute: str) -> int:
        """The account of documents that have no group in this attribute, but do in another."""
        return self._open(attribute, "", "")

    def _number_column(self, attribute: str, values: Sequence[Any]) -> Indices:
        layers = [self._tables[attribute].find(values)]
        for document in (layers[0] == ABSENT).nonzero()[0].tolist():
            for layer, number in enumerate(self._number_value(attribute, values[document])):
                if layer == len(layers):
                    layers.append(np.full(len(values), UNKNOWN))
                layers[layer][document] = number
        return layers[0][None] if len(layers) == 1 else np.array(layers)

    def _number_value(self, attribute: str, value: Any) -> list[int]:
        """For a value that the table lacks: it is new, or it names several groups."""
        several = attribute, repr(value)
        if several in self._several:
            return self._several[several]
        numbers = [
            self._open(
                attribute,
                group.key,
                value if type(value) is int else group.name,
                group.is_among(self._protected_keys),
            )
            for group in groups_of(value if self._intersect else [value])
        ] or [UNKNOWN]
        if len(numbers) == 1:
            self._tables[attribute].number_of(value, numbers[0])
        elif len(self._several) < REMEMBERED_LISTS:
            self._several[several] = numbers
            self.characters += len(several[1])
        return numbers

    def _open(self, attribute: str, key: str, label: str | int, is_protected: bool = False) -> int:
        """The account's number, which is new unless its key has been seen."""
        number = self._tables[attribute].number_of(key or _NO_KEY, len(self.keys))
        if number == len(self.keys):
            self.counts[attribute] += bool(key)
            self.characters += len(key)
            self.attributes.append(attribute)
            self.keys.append(key)
            self.labels.append(key if key == label else label)  # one string, where one will do
            self.is_protected.append(is_protected)
        return number
