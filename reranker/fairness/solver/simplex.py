"""The exposure LP by column generation: a revised simplex whose columns are rankings.

The master program mixes rankings so that every row of `Rates` holds. Given its dual prices,
the best next ranking is a sort by utility less the price of each document's groups.

Each row may be violated at a penalty, so the sorted ranking is a feasible start and no first
phase is needed. The penalty grows until nothing is violated, or until it outweighs all utility:
the result then has the least total violation, and the best utility for it.
"""

import numpy as np

from reranker.core.distribution import Floats, Indices
from reranker.core.kernels import kernel
from reranker.fairness.solver.rates import CAP, FLOOR, Rates
from reranker.fairness.solver.sorting import select_head

RANKING, LEVEL, SLACK, VIOLATION = range(4)  # kinds of column

FIRST_PENALTY = 1.0
PENALTY_STEP = 32.0
LAST_PENALTY = 1e9
ROUNDING = 1e-13  # a smaller profit, relative to the largest price, is rounding


@kernel(error_model="numpy")
def mix_rankings(
    utilities: Floats, attention: Floats, rates: Rates, max_steps: int
) -> tuple[Indices, Floats, bool]:
    """Return the rankings' heads, one after another, their weights, and whether that is optimal.

    Utilities fall from 1 to 0; `attention` is positive and sums to 1. Unused heads weigh 0.
    Every step holds a valid mix, so one comes back even if steps or precision run out.
    """
    n, k, rows = len(utilities), len(attention), len(rates.row_group)
    size = rows + 1  # the last row makes the weights sum to 1
    # The basis has `size` slots, each with a column, its kind, its value and its utility.
    basis = np.zeros(size * size).reshape(size, size)
    inverse = np.zeros(size * size).reshape(size, size)
    kinds, value, gain = np.zeros(size, np.int64), np.zeros(size), np.zeros(size)
    price, column, direction = np.zeros(size), np.zeros(size), np.zeros(size)
    heads, scratch = np.zeros((size + 1) * k, np.int64), np.zeros(n + rates.groups)
    head = heads[size * k :]

    # Start from the sorted ranking, with each row's excess in a slot of its own.
    gain[rows] = _best_ranking(
        utilities, attention, rates, price, scratch, heads[rows * k :][:k], column
    )
    for row in range(rows):
        basis[row, row] = inverse[row, row] = -1.0
        basis[rows, row] = inverse[row, rows] = value[row] = column[row]
        kinds[row] = VIOLATION if rates.row_bounds[row] & CAP else SLACK
    basis[rows, rows] = inverse[rows, rows] = value[rows] = 1.0

    penalty, pivots, optimal = FIRST_PENALTY, 0, False  # pivots since the inverse was fresh
    repriced = False
    for _ in range(max_steps):
        if not repriced:
            _set_prices(price, inverse, kinds, gain, penalty)
        rounding, repriced = ROUNDING, False
        for row in range(size):
            rounding = max(rounding, ROUNDING * abs(price[row]))

        utility = 0.0
        kind, profit = _best_simple_column(rates, price, penalty, column)
        if profit <= rounding:
            kind = RANKING
            profit = utility = _best_ranking(
                utilities, attention, rates, price, scratch, head, column
            )
            for row in range(size):
                profit -= price[row] * column[row]

        # The inverse drifts, so it is renewed now and then, and before an optimum is believed.
        if pivots > (12 if profit <= rounding else 50 + 2 * size):
            if not _invert(basis, inverse):
                break
            for slot in range(size):
                value[slot] = max(0.0, inverse[slot, rows])
            pivots = 0
        elif profit <= rounding:
            violation = 0.0
            for slot in range(size):
                violation += value[slot] if kinds[slot] == VIOLATION else 0.0
            optimal = violation < 1e-12 or penalty > LAST_PENALTY
            if optimal:
                break
            penalty *= PENALTY_STEP
        else:
            slot = _leaving(inverse, column, value, direction)
            if slot < 0:
                break
            length = value[slot] / direction[slot]
            _eliminate(inverse, direction, slot)
            for row in range(size):
                value[row] = max(0.0, value[row] - length * direction[row])
                price[row] += profit * inverse[slot, row]
                basis[slot, row] = column[row]
            for place in range(k):
                heads[slot * k + place] = head[place]
            value[slot], gain[slot], kinds[slot] = length, utility, kind
            pivots, repriced = pivots + 1, True

    for slot in range(size):
        value[slot] = value[slot] if kinds[slot] == RANKING else 0.0
        optimal &= inverse[slot, rows] > -1e-9  # else precision ran out
    return heads, value, optimal


@kernel()
def _set_prices(
    price: Floats, inverse: Floats, kinds: Indices, gain: Floats, penalty: float
) -> None:
    for row in range(len(price)):
        price[row] = 0.0
    for slot in range(len(price)):
        worth = -penalty if kinds[slot] == VIOLATION else gain[slot]
        for row in range(len(price)):
            price[row] += worth * inverse[slot, row]


@kernel(error_model="numpy")
def _best_ranking(
    utilities: Floats,
    attention: Floats,
    rates: Rates,
    price: Floats,
    scratch: Floats,
    head: Indices,
    column: Floats,
) -> float:
    """Fill `head` with the best ranking at these prices and `column` with its rates."""
    n, rows = len(utilities), len(rates.row_group)
    scores, by_group = scratch[:n], scratch[n:]
    for number in range(rates.groups):
        by_group[number] = 0.0
    for row in range(rows):
        by_group[rates.row_group[row]] += price[row]
    for document in range(n):
        scores[document] = utilities[document]
    for layer in range(0, len(rates.group), n):
        group, coefficient = rates.group[layer:], rates.coefficient[layer:]
        for document in range(n):
            scores[document] -= by_group[group[document]] * coefficient[document]
    select_head(scores, head)

    for number in range(rates.groups):
        by_group[number] = 0.0
    utility = 0.0
    for place in range(len(head)):
        utility += utilities[head[place]] * attention[place]
        entry = head[place]
        while entry < len(rates.group):
            by_group[rates.group[entry]] += rates.coefficient[entry] * attention[place]
            entry += n
    for row in range(rows):
        column[row] = by_group[rates.row_group[row]]
    column[rows] = 1.0
    return utility


@kernel(error_model="numpy")
def _best_simple_column(
    rates: Rates, price: Floats, penalty: float, column: Floats
) -> tuple[int, float]:
    """Fill `column` with the best level, slack or violation; return its kind and profit."""
    rows = len(rates.row_group)
    kind, best, chosen, attributes = LEVEL, 0.0, 0, 0
    for row in range(rows):
        attributes = max(attributes, rates.row_attribute[row] + 1)
        violates = rates.row_bounds[row] & (CAP if price[row] > 0 else FLOOR)
        profit = abs(price[row]) - (penalty if violates else 0.0)
        if profit > best:
            kind, best, chosen = VIOLATION if violates else SLACK, profit, row
    for attribute in range(attributes):
        profit = 0.0
        for row in range(rows):
            if rates.row_attribute[row] == attribute:
                profit += price[row] * (rates.ratio if rates.row_bounds[row] == FLOOR else 1.0)
        if profit > best:
            kind, best, chosen = LEVEL, profit, attribute
    for row in range(rows):
        column[row] = 0.0
        if kind == LEVEL and rates.row_attribute[row] == chosen:
            column[row] = -rates.ratio if rates.row_bounds[row] == FLOOR else -1.0
    if kind != LEVEL:
        column[chosen] = -1.0 if price[chosen] > 0 else 1.0
    column[rows] = 0.0
    return kind, best


@kernel(error_model="numpy", fastmath={"reassoc", "contract"})
def _leaving(inverse: Floats, column: Floats, value: Floats, direction: Floats) -> int:
    """Fill `direction` and choose the slot to leave: of near ties, the largest pivot (Harris)."""
    size = len(value)
    longest = np.inf
    for slot in range(size):
        total = 0.0
        for row in range(size):
            total += inverse[slot, row] * column[row]
        direction[slot] = total
        if total > 1e-11:
            longest = min(longest, (value[slot] + 1e-13) / total)
    chosen, pivot = -1, 1e-11
    for slot in range(size):
        if direction[slot] > pivot and value[slot] <= longest * direction[slot]:
            chosen, pivot = slot, direction[slot]
    return chosen


@kernel(error_model="numpy")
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


@kernel(error_model="numpy", fastmath={"reassoc", "contract"})
def _invert(basis: Floats, inverse: Floats) -> bool:
    """Compute the inverse afresh, to shed rounding errors. False if the basis is singular."""
    size = len(basis)
    direction = np.zeros(size)
    for slot in range(size):
        for row in range(size):
            inverse[slot, row] = 1.0 if slot == row else 0.0
    for slot in range(size):
        largest = slot
        for other in range(size):
            total = 0.0
            for row in range(size):
                total += inverse[other, row] * basis[slot, row]
            direction[other] = total
            if other > slot and abs(total) > abs(direction[largest]):
                largest = other
        if direction[largest] == 0:
            return False
        direction[slot], direction[largest] = direction[largest], direction[slot]
        for row in range(size):
            inverse[slot, row], inverse[largest, row] = inverse[largest, row], inverse[slot, row]
        _eliminate(inverse, direction, slot)
    return True
