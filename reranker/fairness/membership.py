"""Group values to the integer codes that the kernels read."""

from collections.abc import Mapping, Sequence
from itertools import count, product, zip_longest
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from indexer.basics.groups import group_key, group_names
from indexer.errors import EvenrankError
from reranker.core.distribution import Indices
from reranker.core.groups import JOINER
from reranker.core.kernels import kernel
from reranker.fairness.inputs import Column
from reranker.fairness.solver.rates import CAP, FLOOR, MAX_ATTRIBUTES

REMEMBERED = 50_000  # values; then a codebook starts again
FEW = 16  # distinct values of an array, up to which comparing with each is quick
_CODE = np.dtype(np.int64)
_NO_CODES = np.zeros(0, _CODE)


class Codebook:
    """The codes of one attribute's groups, remembered between windows because lookups are fast."""

    def __init__(self, attribute: int, protected: frozenset[str], intersect: bool) -> None:
        self.keys: dict[int, str] = {}
        self._attribute, self._protected, self._intersect = attribute, protected, intersect
        self._numbers = count(1)
        self._by_key: dict[str, int] = {}
        self._by_value: dict[Any, tuple[int, ...]] = {}
        self._arrays: dict[np.dtype[Any], tuple[bytes, Indices]] = {}
        self._packed: dict[Any, bytes] = {}  # only values with at most one group

    def encode(self, values: Column) -> Indices:
        """Layers of len(values) codes, one after another; a document with fewer groups has 0."""
        if isinstance(values, np.ndarray):
            return self._encode_array(values)
        try:
            try:
                return self._look_up(values)
            except KeyError:
                for value in set(values):
                    self._codes(value)
                return self._look_up(values)
        except (KeyError, TypeError):  # some value has several groups, or is a list
            layers = list(zip_longest(*map(self._codes, values), fillvalue=0))
            return np.array(layers, _CODE).ravel() if layers else np.zeros(len(values), _CODE)

    def _look_up(self, values: Sequence[Any]) -> Indices:
        packed = self._packed
        found = itemgetter(*values)(packed) if len(values) > 1 else [packed[v] for v in values]
        return np.frombuffer(bytearray().join(found), _CODE)

    def _encode_array(self, values: NDArray[Any]) -> Indices:
        """Compare the raw bytes with those of a few known values; making objects costs more."""
        known, codes = self._arrays.get(values.dtype, (b"", _NO_CODES))
        found, raw = np.empty(len(values), _CODE), values.tobytes()
        if known and _match(np.frombuffer(known + raw, np.uint32), codes, found):
            return found
        found = self.encode(values.tolist())
        if len(found) == len(values) and len(codes) < FEW and values.itemsize % 4 == 0:
            both = np.concatenate([np.frombuffer(known, values.dtype), values], dtype=values.dtype)
            distinct, first = np.unique(both, return_index=True)
            codes = np.concatenate([codes, found])[first]
            self._arrays[values.dtype] = distinct[:FEW].tobytes(), codes[:FEW]
        return found

    @property
    def full(self) -> bool:
        return len(self._by_value) > REMEMBERED

    def _codes(self, value: Any) -> tuple[int, ...]:
        try:
            return self._by_value[value]
        except KeyError:
            codes = self._by_value[value] = self._read(value)
            if len(codes) < 2:
                self._packed[value] = np.int64(sum(codes)).tobytes()
            return codes
        except TypeError:  # a list
            return self._read(value)

    def _read(self, value: Any) -> tuple[int, ...]:
        parts = map(keys_of, value if self._intersect else [value])
        return tuple(self._code(JOINER.join(keys), keys) for keys in product(*parts))

    def _code(self, key: str, parts: Sequence[str]) -> int:
        bounds = FLOOR | CAP
        if self._protected:
            bounds = CAP if self._protected.isdisjoint([key, *parts]) else FLOOR
        fresh = (next(self._numbers) * MAX_ATTRIBUTES + self._attribute) * 4 + bounds
        code = self._by_key.setdefault(key, fresh)  # atomic, so threads agree
        self.keys[code] = key
        return code


class Membership:
    """Encodes windows for one policy."""

    def __init__(self, protected: frozenset[str], intersect: bool) -> None:
        self._protected, self._intersect = protected, intersect
        self._books: dict[int, Codebook] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Membership, (self._protected, self._intersect)

    def encode(self, columns: Mapping[str, Column]) -> dict[str, tuple[Indices, Codebook]]:
        """The codes of each constrained attribute. An intersection counts as one attribute."""
        if len(columns) > MAX_ATTRIBUTES:
            raise EvenrankError(
                f"Got {len(columns)} group attributes; the limit is {MAX_ATTRIBUTES}."
            )
        if self._intersect and columns:
            columns = {JOINER.join(columns): list(zip(*columns.values(), strict=True))}
        encoded: dict[str, tuple[Indices, Codebook]] = {}
        for name, values in columns.items():
            book = self._books.get(attribute := len(encoded))
            if book is None or book.full:
                book = Codebook(attribute, self._protected, self._intersect)
                self._books[attribute] = book
            encoded[name] = book.encode(values), book
        return encoded


def keys_of(value: Any) -> list[str]:
    if type(value).__name__ == "NAType":  # pandas' missing value refuses every comparison
        return []
    plain = value.tolist() if hasattr(value, "tolist") else value
    names = group_names(list(plain) if isinstance(plain, set | frozenset) else plain)
    return sorted({key for name in names if (key := group_key(name))})


@kernel(error_model="numpy")
def _match(words: NDArray[np.uint32], codes: Indices, found: Indices) -> bool:
    """`words` holds one value per code, then the values to find. False if one of those is new."""
    width = len(words) // (len(codes) + len(found))
    for index in range(len(found)):
        value, code = words[(len(codes) + index) * width :], -1
        for candidate in range(len(codes)):
            known, differs = words[candidate * width :], 0
            for word in range(width):
                differs |= value[word] ^ known[word]
            code = code if differs else codes[candidate]
        if code < 0:
            return False
        found[index] = code
    return True
