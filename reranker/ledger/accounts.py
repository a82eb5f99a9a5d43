"""Give each group an account number, however its documents spell it."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from itertools import product, zip_longest
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from indexer.basics.groups import group_key, group_names
from indexer.errors import EvenrankError
from reranker.core.distribution import Indices
from reranker.core.groups import JOINER
from reranker.fairness.membership import keys_of

UNKNOWN = 0  # the number of a document without a group
MOST_GROUPS = 64  # of one document, in one attribute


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
        self._numbers: dict[str, dict[Any, int]] = {}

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
        known = self._known(attribute)
        try:
            return np.array(itemgetter(*values)(known), np.int64, ndmin=2)
        except (KeyError, TypeError):  # a value is new, or names several groups
            numbers = [self._number_value(attribute, value) for value in values]
        layers = list(zip_longest(*numbers, fillvalue=UNKNOWN)) or [(UNKNOWN,) * len(values)]
        return np.array(layers, np.int64)

    def _number_value(self, attribute: str, value: Any) -> Sequence[int]:
        known = self._known(attribute)
        # Other kinds of value cannot be hashed, or like NaN would add an entry each time.
        is_plain = type(value) in _PLAIN or (type(value) is tuple and {*map(type, value)} <= _PLAIN)
        if is_plain and value in known:
            return (known[value],)
        numbers = [self._open(account) for account in self._read(attribute, value)]
        if is_plain and len(numbers) < 2:
            known[value] = numbers[0] if numbers else UNKNOWN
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
        known = self._known(account.attribute)
        lookup = account.key or _UNKNOWN_ACCOUNT
        if lookup not in known:
            known[lookup] = len(self.keys)
            self.attributes.append(account.attribute)
            self.keys.append(account.key)
            self.labels.append(account.key if account.key == account.label else account.label)
            self.is_protected.append(account.is_protected)
        return known[lookup]

    def _known(self, attribute: str) -> dict[Any, int]:
        return self._numbers.setdefault(attribute, {})


_PLAIN = {str, int, bool, type(None)}
_UNKNOWN_ACCOUNT = ...  # a dictionary key that no document's value can equal


def _spellings(value: Any) -> list[tuple[str, str | int]]:
    """The key and the spelling of each group that a value names."""
    if type(value) is int:
        return [(str(value), value)]
    keys = keys_of(value)
    names = {group_key(name): name for name in group_names(value)} if keys else {}
    return [(key, names.get(key, key)) for key in keys]
