"""Sums by key, which are all that an audit keeps of the searches that it has read."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from reranker.core.measures import Floats, Ints, top_rows

BATCH_ROWS = 2**17  # few enough that the arrays stay in the processor's cache


class Sums:
    """Named columns, summed by key. A column that nothing was added to holds zeros."""

    def __init__(self) -> None:
        self._parts: list[tuple[Ints, Mapping[str, Floats]]] = []
        self._waiting = self._summed = 0  # rows

    def add(self, keys: Ints, columns: Mapping[str, Floats]) -> None:
        self._parts.append((keys, columns))
        self._waiting += len(keys)
        if self._waiting > 2 * BATCH_ROWS + 8 * self._summed:
            self._sum()

    def merge(self, other: "Sums") -> None:
        for part in other._parts:
            self.add(*part)

    @property
    def keys(self) -> Ints:
        """The distinct keys, sorted."""
        return self._sum()[0]

    def __getitem__(self, name: str) -> Floats:
        keys, columns = self._sum()
        return columns[name] if name in columns else np.zeros(len(keys))

    def __contains__(self, name: str) -> bool:
        return name in self._sum()[1]

    def _sum(self) -> tuple[Ints, Mapping[str, Floats]]:
        if self._waiting or len(self._parts) != 1:
            keys = np.concatenate([np.empty(0, np.int64), *(keys for keys, _ in self._parts)])
            columns = {
                name: np.concatenate(
                    [
                        part[name] if name in part else np.zeros(len(its))
                        for its, part in self._parts
                    ]
                )
                for name in dict.fromkeys(name for _, part in self._parts for name in part)
            }
            if (keys[1:] <= keys[:-1]).any():
                positions, keys = numbered(keys)
                columns = {name: sums(positions, x, len(keys)) for name, x in columns.items()}
            self._parts, self._waiting, self._summed = [(keys, columns)], 0, len(keys)
        return self._parts[0]


def sums(index: Ints, values: Floats | None, size: int = 0) -> Floats:
    """The sum of the values (or their count) at each index."""
    return np.bincount(index, values, size).astype(np.float64, copy=False)


def part_of(top: Any, bottom: Any) -> Floats:
    """`top / bottom`, and 0 where there is nothing to divide by."""
    result = np.zeros(np.broadcast(top, bottom).shape)
    np.divide(top, bottom, out=result, where=bottom > 0)
    return result


def numbered(keys: Ints) -> tuple[Ints, Ints]:
    """Each key's position among the distinct keys, and those keys, sorted."""
    size = int(keys.max(initial=0)) + 1
    if size > 8 * len(keys):
        distinct, positions = np.unique(keys, return_inverse=True)
        return positions, distinct
    # A table with a slot for every possible key is several times faster than sorting.
    present = np.zeros(size, dtype=bool)
    present[keys] = True
    return (present.cumsum() - 1)[keys], np.flatnonzero(present)


def expand(offsets: Ints, owners: Ints) -> tuple[Ints, Ints]:
    """Every entry of each of `owners`, where owner i has `offsets[i]:offsets[i + 1]`.

    Returns the owner's position in `owners`, and the entry.
    """
    _, positions, nth = top_rows(offsets_of(offsets[owners + 1] - offsets[owners]), None)
    return positions, offsets[owners][positions] + nth


def offsets_of(sizes: Ints | list[int]) -> Ints:
    """Where each of some runs starts, and where the last one ends."""
    return np.append(0, np.cumsum(sizes)).astype(np.int64)
