"""The linear algebra of the revised simplex method, on a dense inverse."""

from typing import NamedTuple

import numpy as np

from reranker.core.distribution import Floats, Indices
from reranker.core.kernels import step

# The kinds of column. A GAP is what a held group lacks at the start, or has too much of.
RANKING, LEVEL, SLACK, VIOLATION, GAP = range(5)

LEAST_PIVOT = 1e-11


class Basis(NamedTuple):
    """The columns in use, one in each slot. There are as many slots as rows."""

    columns: Floats  # (slots, rows)
    inverse: Floats  # (slots, rows)
    kinds: Indices  # (slots,)
    values: Floats  # (slots,) for a ranking, its weight
    gains: Floats  # (slots,) for a ranking, its utility
    heads: Indices  # (slots, depth) for a ranking, the documents that are seen
    prices: Floats  # (rows,) the dual solution
    entering: Floats  # (rows,) the column that is about to enter
    direction: Floats  # (slots,) what one unit of that column takes from each value


@step(allocates=False, fastmath={"reassoc", "contract"}, forceinline=True)
def choose_leaving(basis: Basis, gaps_closed: bool) -> int:
    """Find the direction of the entering column, and return the slot that leaves, or -1.

    Of near ties, the largest pivot leaves (Harris's rule). A closed gap must not open again, so
    it blocks a step in either direction.
    """
    column, direction, size = basis.entering, basis.direction, len(basis.values)
    longest = np.inf
    for slot in range(size):
        total = 0.0
        for row in range(size):
            total += basis.inverse[slot, row] * column[row]
        direction[slot] = total
        pivot = abs(total) if gaps_closed and basis.kinds[slot] == GAP else total
        if pivot > LEAST_PIVOT:
            longest = min(longest, (basis.values[slot] + 1e-13) / pivot)
    chosen, largest = -1, LEAST_PIVOT
    for slot in range(size):
        total = direction[slot]
        pivot = abs(total) if gaps_closed and basis.kinds[slot] == GAP else total
        if pivot > largest and basis.values[slot] <= longest * pivot:
            chosen, largest = slot, pivot
    return chosen


@step(allocates=False, forceinline=True)
def exchange(basis: Basis, slot: int, profit: float) -> None:
    """Put the entering column into `slot`, and update the inverse, the values and the prices."""
    direction = basis.direction
    length = max(0.0, basis.values[slot] / direction[slot])
    _eliminate(basis.inverse, direction, slot)
    for other in range(len(direction)):
        basis.values[other] = max(0.0, basis.values[other] - length * direction[other])
    for row in range(len(direction)):
        basis.columns[slot, row] = basis.entering[row]
        basis.prices[row] += profit * basis.inverse[slot, row]
    basis.values[slot] = length


@step(allocates=False, fastmath={"reassoc", "contract"})
def refresh(basis: Basis) -> bool:
    """Compute the inverse and the values afresh, to shed rounding. False if it is singular."""
    inverse, direction, size = basis.inverse, basis.direction, len(basis.values)
    for slot in range(size):
        for row in range(size):
            inverse[slot, row] = 1.0 if slot == row else 0.0
    for slot in range(size):
        largest = slot
        for other in range(size):
            total = 0.0
            for row in range(size):
                total += inverse[other, row] * basis.columns[slot, row]
            direction[other] = total
            if other > slot and abs(total) > abs(direction[largest]):
                largest = other
        if direction[largest] == 0:
            return False
        direction[slot], direction[largest] = direction[largest], direction[slot]
        for row in range(size):
            inverse[slot, row], inverse[largest, row] = inverse[largest, row], inverse[slot, row]
        _eliminate(inverse, direction, slot)
    for slot in range(size):
        basis.values[slot] = max(0.0, inverse[slot, size - 1])
    return True


@step(allocates=False, fastmath={"contract"})
def _eliminate(inverse: Floats, direction: Floats, slot: int) -> None:
    """Update the inverse for a column that enters at `slot`."""
    pivot_row, scale = inverse[slot], 1 / direction[slot]
    for row in range(len(direction)):
        pivot_row[row] *= scale
    for other in range(len(direction)):
        factor, other_row = direction[other], inverse[other]
        if other != slot and factor != 0:
            for row in range(len(direction)):
                other_row[row] -= factor * pivot_row[row]
