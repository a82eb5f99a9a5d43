"""Give each group an account number, however its documents spell it."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from indexer.basics.groups import group_key, group_names
from indexer.errors import EvenrankError
from reranker.core.distribution import Indices
from reranker.core.groups import JOINER
from reranker.fairness.membership import keys_of
from reranker.ledger.lookup import ABSENT, NumberTable

UNKNOWN = 0  # the number of a document without a group
MOST_GROUPS = 64  # of one document, in one attribute
REMEMBERED_LISTS = 20_000  # values that name several groups; later ones are read each time
_NO_KEY = ...  # stands for the account without a key, since no document has this value


class Account(NamedTuple):
    attribute: str
    key: str  # what every spelling of the group shares
    label: str | int  # its first spelling
    is_protected: bool


class Accounts:
    """Numbers accounts from 1, as their groups are first seen.

    There may be millions, so they are kept in columns, and not as an object each.
    """

    def __init__(self, protected: frozenset[str], intersect: bool, are_ids: bool) -> None:
        self._protected_keys, self._intersect, self._are_ids = protected, intersect, are_ids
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

    def only(self, numbers: Iterable[int]) -> "Accounts":
        """These accounts alone, numbered again from 1."""
        kept = Accounts(self._protected_keys, self._intersect, self._are_ids)
        for old in numbers:
            is_protected = bool(self.is_protected[old])
            kept._open(
                Account(self.attributes[old], self.keys[old], self.labels[old], is_protected)
            )
        return kept

    def number(self, columns: Mapping[str, Sequence[Any]]) -> dict[str, Indices]:
        """For each constrained attribute, the documents' accounts, with shape (layers, n).

        A layer holds at most one group of each document. An intersection is one attribute.
        """
        if self._intersect:
            columns = {JOINER.join(columns): list(zip(*columns.values(), strict=True))}
        return {name: self._number_column(name, values) for name, values in columns.items()}

    def unknown_in(self, attribute: str) -> int:
        """The account of documents that have no group in this attribute, but do in another."""
        return self._open(Account(attribute, "", "", False))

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
        numbers = [self._open(account) for account in self._read(attribute, value)] or [UNKNOWN]
        if len(numbers) == 1:
            self._tables[attribute].number_of(value, numbers[0])
        elif len(self._several) < REMEMBERED_LISTS:
            self._several[several] = numbers
        return numbers

    def _read(self, attribute: str, value: Any) -> list[Account]:
        if self._are_ids:
            return [Account(attribute, str(value), value, False)]
        spellings = [_spellings(part) for part in (value if self._intersect else [value])]
        if prod(map(len, spellings)) > MOST_GROUPS:
            raise EvenrankError(
                f"A document is in more than {MOST_GROUPS} groups, which is the limit."
            )
        accounts = []
        for parts in product(*spellings):
            keys, labels = zip(*parts, strict=True)
            key = JOINER.join(keys)
            label = labels[0] if len(parts) == 1 else JOINER.join(map(str, labels))
            is_protected = not self._protected_keys.isdisjoint([key, *keys])
            accounts.append(Account(attribute, key, label, is_protected))
        return accounts

    def _open(self, account: Account) -> int:
        """The account's number, which is new unless its key has been seen."""
        number = self._tables[account.attribute].number_of(account.key or _NO_KEY, len(self.keys))
        if number == len(self.keys):
            self.attributes.append(account.attribute)
            self.keys.append(account.key)
            # Where the two are equal, keeping one string saves memory.
            self.labels.append(account.key if account.key == account.label else account.label)
            self.is_protected.append(account.is_protected)
        return number


def _spellings(value: Any) -> list[tuple[str, str | int]]:
    """The key and the spelling of each group that a value names."""
    if type(value) is int:
        return [(str(value), value)]
    if not isinstance(value, str | tuple | list):
        return [(key, key) for key in keys_of(value)]
    names = {group_key(name) or "": name for name in group_names(value)}
    return [*names.items()]
