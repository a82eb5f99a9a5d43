"""A table from values to numbers that stays quick with millions of them.

A dictionary that large waits for memory about four times a lookup, one after another. This table
is read once a lookup, and a window's reads overlap. It holds only Python's keyed 64-bit hash of
each value, so among a million values two are confused with a chance of 1 in 30 million. Those
hashes mean nothing to another process.
"""

from collections.abc import Sequence

import numpy as np

from reranker.core.distribution import Indices
from reranker.core.kernels import kernel

ABSENT = -1
_HASH, _NUMBER = 0, 1  # the columns


class NumberTable:
    def __init__(self) -> None:
        self._slots, self._count = np.full((1, 2), ABSENT), 0

    def find(self, values: Sequence[object]) -> Indices:
        """Each value's number, or ABSENT."""
        return _find(self._slots, np.fromiter(map(hash, map(repr, values)), np.int64, len(values)))

    def number_of(self, value: object, if_new: int) -> int:
        """The value's number, which becomes `if_new` unless it has one."""
        if 4 * (self._count + 1) > 3 * len(self._slots):
            old, self._slots = self._slots, np.full((2 * len(self._slots), 2), ABSENT)
            _copy(old, self._slots)
        number, is_new = _add(self._slots, hash(repr(value)), if_new)
        self._count += is_new
        return number


@kernel()
def _slot(slots: Indices, hashed: int) -> int:
    slot = hashed & (len(slots) - 1)
    while slots[slot, _NUMBER] != ABSENT and slots[slot, _HASH] != hashed:
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@kernel()
def _find(slots: Indices, hashes: Indices) -> Indices:
    numbers = np.zeros(len(hashes), np.int64)
    for at in range(len(hashes)):  # with no branch, so that all of these reads start at once
        numbers[at] = slots[hashes[at] & (len(slots) - 1), _NUMBER]
    for at in range(len(hashes)):
        if numbers[at] != ABSENT:
            numbers[at] = slots[_slot(slots, hashes[at]), _NUMBER]
    return numbers


@kernel()
def _add(slots: Indices, hashed: int, number: int) -> tuple[int, bool]:
    slot = _slot(slots, hashed)
    is_new = slots[slot, _NUMBER] == ABSENT
    if is_new:
        slots[slot, _HASH], slots[slot, _NUMBER] = hashed, number
    return slots[slot, _NUMBER], is_new


@kernel()
def _copy(old: Indices, slots: Indices) -> None:
    for slot in range(len(old)):
        if old[slot, _NUMBER] != ABSENT:
            _add(slots, old[slot, _HASH], old[slot, _NUMBER])
