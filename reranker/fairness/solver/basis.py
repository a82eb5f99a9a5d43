"""The linear algebra of the revised simplex method, on a dense inverse."""

from typing import NamedTuple

import numpy as np

from reranker.core.distribution import Floats, Indices
from reranker.core.kernels import step

# The kinds of column. A GAP is a violation that must become 0, and then stay so.
RANKING, LEVEL, SLACK, VIOLATION, GAP = range(5)

LEAST_PIVOT = 1e-11
LEAST_WEIGHT = 1e-15  # a ranking with a smaller weight is rounding


class Basis(NamedTuple):
    """The columns in use, one in each slot. There are as many slots as rows."""

    columns: Floats  # (slots, rows)
    inverse: Floats  # (rows, slots), so that its loops add whole rows, which vectorises exactly
    kinds: Indices  # (slots,)
    values: Floats  # (slots,) for a ranking, its weight
    gains: Floats  # (slots,) for a ranking, its utility
    heads: Indices  # (slots, depth) for a ranking, the documents that are seen
    prices: Floats  # (rows,) the dual solution
    entering: Floats  # (rows,) the column that is about to enter
    direction: Floats  # (slots,) what one unit of that column takes from each value


@step()
def empty_basis(size: int, depth: int) -> Basis:
    return Basis(
        columns=np.zeros((size, size)),
        inverse=np.zeros((size, size)),
        kinds=np.zeros(size, np.int64),
        values=np.zeros(size),
        gains=np.zeros(size),
        heads=np.zeros((size, depth), np.int64),
        prices=np.zeros(size),
        entering=np.zeros(size),
        direction=np.zeros(size),
    )


@step(allocates=False, forceinline=True)
def find_direction(inverse: Floats, column: Floats, direction: Floats) -> None:
    for slot in range(len(direction)):
        direction[slot] = 0.0
    for row in range(len(direction)):
        entry, by_slot = column[row], inverse[row]
        if entry != 0:  # among many groups, a page holds few
            for slot in range(len(direction)):
                direction[slot] += by_slot[slot] * entry


@step(allocates=False, forceinline=True)
def choose_leaving(basis: Basis, gaps_closed: bool) -> int:
    """The first slot whose value the entering column drives to 0, or -1 if there is none.

    Of near ties, the largest pivot leaves (Harris's rule). A closed gap must not open again, so
    it blocks a step in either direction.
    """
    longest = np.inf
    for slot, change in enumerate(basis.direction):
        pivot = abs(change) if gaps_closed and basis.kinds[slot] == GAP else change
        if pivot > LEAST_PIVOT:
            longest = min(longest, (basis.values[slot] + 1e-13) / pivot)
    chosen, largest = -1, LEAST_PIVOT
    for slot, change in enumerate(basis.direction):
        pivot = abs(change) if gaps_closed and basis.kinds[slot] == GAP else change
        if pivot > largest and basis.values[slot] <= longest * pivot:
            chosen, largest = slot, pivot
    return chosen


@step(allocates=False, forceinline=True)
def reverse(basis: Basis, slot: int, cost: float) -> None:
    """Replace a slot's column by its negative. `cost` is the sum of the two columns' penalties."""
    for row in range(len(basis.prices)):
        basis.prices[row] += cost * basis.inverse[row, slot]
        basis.inverse[row, slot] *= -1
        basis.columns[slot, row] *= -1
    basis.values[slot] *= -1
    basis.direction[slot] *= -1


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
        basis.prices[row] += profit * basis.inverse[row, slot]
    basis.values[slot] = length


@step(allocates=False)
def refresh(basis: Basis) -> bool:
    """Compute the inverse and the values afresh, to shed rounding. False if it is singular."""
    inverse, direction, size = basis.inverse, basis.direction, len(basis.values)
    for slot in range(size):
        for row in range(size):
            inverse[row, slot] = 1.0 if slot == row else 0.0
    for slot in range(size):
        find_direction(inverse, basis.columns[slot], direction)
        largest = slot
        for other in range(slot + 1, size):
            if abs(direction[other]) > abs(direction[largest]):
                largest = other
        if direction[largest] == 0:
            return False
        direction[slot], direction[largest] = direction[largest], direction[slot]
        for row in range(size):
            inverse[row, slot], inverse[row, largest] = inverse[row, largest], inverse[row, slot]
        _eliminate(inverse, direction, slot)
    for slot in range(size):
        basis.values[slot] = max(0.0, inverse[size - 1, slot])
    return True


@step(allocates=False)
def _eliminate(inverse: Floats, direction: Floats, slot: int) -> None:
    """Update the inverse for a column that enters at `slot`."""
    scale = 1 / direction[slot]
    for row in range(len(direction)):
        by_slot = inverse[row]
        pivot = by_slot[slot] * scale
        if pivot != 0:
            for other in range(len(direction)):
                by_slot[other] -= direction[other] * pivot
        by_slot[slot] = pivot


@step(allocates=False)
def is_feasible(basis: Basis) -> bool:
    """False if rounding has made a value negative, which the updates would hide."""
    lowest = 0.0
    for slot in range(len(basis.values)):
        lowest = min(lowest, basis.inverse[-1, slot])
    return lowest > -1e-9


@step(allocates=False)
def gather_rankings(basis: Basis) -> int:
    """Move the rankings in use to the first slots, with weights that sum to 1, and count them."""
    count, total = 0, 0.0
    for slot in range(len(basis.values)):
        if basis.kinds[slot] == RANKING and basis.values[slot] > LEAST_WEIGHT:
            total += basis.values[slot]
            basis.values[count] = basis.values[slot]
            for rank in range(basis.heads.shape[1]):
                basis.heads[count, rank] = basis.heads[slot, rank]
            count += 1
    for slot in range(count):
        basis.values[slot] /= total
    return count
