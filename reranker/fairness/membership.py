"""Group values to the integer codes that the kernels read."""

from collections.abc import Sequence
from itertools import count, zip_longest
from operator import itemgetter
from typing import Any

import numpy as np

from indexer.errors import EvenrankError
from reranker.core.distribution import Indices
from reranker.core.groups import JOINER, Group, groups_of
from reranker.fairness.inputs import Columns
from reranker.fairness.solver.rates import CAP, FLOOR, HELD, MAX_ATTRIBUTES, group_code

# A codebook starts again after this many values, or this much text.
REMEMBERED, REMEMBERED_CHARACTERS = 50_000, 5_000_000
_CODE = np.dtype(np.int64)


class Codebook:
    """The codes of one attribute's groups, remembered between windows because lookups are fast.

    The documents of unknown group have a code of their own, which is not in `keys`.
    """

    def __init__(self, attribute: int, protected: frozenset[str], intersect: bool) -> None:
        self.keys: dict[int, str] = {}
        self.names: dict[int, str] = {}  # as first written
        self._characters = 0
        self.unknown = group_code(1, attribute, HELD)
        self._attribute, self._protected, self._intersect = attribute, protected, intersect
        self._numbers = count(2)
        self._by_key: dict[str, int] = {}
        self._by_value: dict[Any, tuple[int, ...]] = {}
        self._as_bytes: dict[Any, bytes] = {}  # the code of each value that has only one

    @property
    def is_full(self) -> bool:
        return len(self._by_value) > REMEMBERED or self._characters > REMEMBERED_CHARACTERS

    def encode(self, values: Sequence[Any]) -> Indices:
        """Layers of len(values) codes, one after another; a document with fewer groups has 0."""
        try:
            # Joining bytes is several times faster than any other way to build the array.
            found = itemgetter(*values)(self._as_bytes)
            return np.frombuffer(bytearray().join(found), _CODE)
        except (KeyError, TypeError):  # a value is new, has several groups, or stands alone
            layers = list(zip_longest(*map(self._codes, values), fillvalue=0))
            return np.array(layers, _CODE).ravel()

    def _codes(self, value: Any) -> tuple[int, ...]:
        try:
            return self._by_value[value]
        except KeyError:
            codes = self._by_value[value] = self._read(value)
            if len(codes) == 1:
                self._as_bytes[value] = np.int64(codes[0]).tobytes()
            return codes
        except TypeError:  # a list
            return self._read(value)

    def _read(self, value: Any) -> tuple[int, ...]:
        self._characters += len(repr(value))
        groups = groups_of(value if self._intersect else [value])
        return tuple(map(self._code, groups)) or (self.unknown,)

    def _code(self, group: Group) -> int:
        bounds = FLOOR | CAP
        if self._protected:
            bounds = FLOOR if group.is_among(self._protected) else CAP
        fresh = group_code(next(self._numbers), self._attribute, bounds)
        code = self._by_key.setdefault(group.key, fresh)  # atomic, so threads agree
        self.keys[code] = group.key
        self.names.setdefault(code, group.name)
        return code


Encoded = dict[str, tuple[Indices, Codebook]]  # by attribute


class Membership:
    """Encodes windows for one policy."""

    def __init__(self, protected: frozenset[str], intersect: bool) -> None:
        self._protected, self._intersect = protected, intersect
        self._books: dict[int, Codebook] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Membership, (self._protected, self._intersect)

    def encode(self, columns: Columns) -> Encoded:
        """The codes of each constrained attribute. An intersection counts as one attribute."""
        if len(columns) > MAX_ATTRIBUTES:
            raise EvenrankError(
                f"Got {len(columns)} group attributes; the limit is {MAX_ATTRIBUTES}."
            )
        if self._intersect and columns:
            columns = {JOINER.join(columns): list(zip(*columns.values(), strict=True))}
        encoded: Encoded = {}
        for attribute, name in enumerate(columns):
            book = self._books.get(attribute)
            if book is None or book.is_full:
                book = Codebook(attribute, self._protected, self._intersect)
                self._books[attribute] = book
            encoded[name] = book.encode(columns[name]), book
        return encoded


def joined(encoded: Encoded) -> Indices:
    """The codes of all attributes, one layer after another."""
    if len(encoded) == 1:
        ((codes, _),) = encoded.values()
        return codes
    return np.concatenate([np.zeros(0, np.int64), *(codes for codes, _ in encoded.values())])
