"""The exposure LP by column generation: a revised simplex whose columns are rankings.

The master program mixes rankings so that every row of `Rates` holds; a last row makes their
weights sum to 1. Given its dual prices, the best next ranking is a sort by utility less the
price of each document's groups.

Floors and caps may be violated at a penalty, so the sorted ranking is a feasible start. The
penalty grows until nothing is violated, or until it outweighs all utility: the result then has
the least total violation, and the best utility for it. Held groups are never violated. Where
ties leave one short at the start, a first stage with no penalty closes that gap.
"""

import numpy as np

from reranker.core.distribution import Floats, Indices
from reranker.core.kernels import step
from reranker.fairness.solver.basis import (
    GAP,
    LEVEL,
    RANKING,
    SLACK,
    VIOLATION,
    Basis,
    choose_leaving,
    exchange,
    find_direction,
    is_feasible,
    refresh,
    reverse,
)
from reranker.fairness.solver.pages import Pages, Scratch, find_page
from reranker.fairness.solver.rates import CAP, FLOOR, HELD, Rates

FIRST_PENALTY = 1.0
PENALTY_STEP = 32.0
LAST_PENALTY = 1e9
ROUNDING = 1e-13  # a smaller profit, relative to the largest price, is rounding
NOTHING = 1e-11  # so is a smaller violation or gap


@step(allocates=False)
def mix_rankings(
    pages: Pages, rates: Rates, basis: Basis, scratch: Scratch, max_steps: int
) -> bool:
    """Fill an empty basis with the best mix. False if steps or precision run out.

    Every step holds a valid mix, so there is one even then.
    """
    prices, column, head, by_group = basis.prices, basis.entering, scratch.head, scratch.by_group
    _start_from_sort(pages, rates, basis, by_group)
    penalty = 0.0 if _largest_of(basis, GAP) > NOTHING else FIRST_PENALTY
    _set_prices(basis, penalty)
    pivots = 0  # since the inverse was fresh
    for _ in range(max_steps):
        rounding = ROUNDING
        for price in prices:
            rounding = max(rounding, ROUNDING * abs(price))

        kind, chosen, profit = _best_simple_column(rates, prices, penalty)
        utility = 0.0
        if kind != LEVEL or profit <= rounding:  # a level that pays enters at once
            _score(pages, rates, prices, by_group, scratch.scores)
            find_page(pages, scratch)
            page_profit = page_utility = _describe(pages, rates, head, by_group, column)
            for row in range(len(prices)):
                page_profit -= prices[row] * column[row]
            if page_profit >= profit:
                kind, profit, utility = RANKING, page_profit, page_utility
        if kind != RANKING:
            _fill_simple_column(rates, prices, kind, chosen, column)

        # The inverse drifts, so it is renewed now and then, and before an optimum is believed.
        if pivots > (20 if profit <= rounding else 50 + 2 * len(prices)):
            if not refresh(basis):
                return False
            _set_prices(basis, penalty)
            pivots = 0
        elif profit > rounding:
            slot, profit = _long_step(rates, basis, penalty, profit, rounding)
            if slot < 0:
                return False
            exchange(basis, slot, profit)
            basis.kinds[slot], basis.gains[slot] = kind, utility
            for rank in range(len(head)):
                basis.heads[slot, rank] = head[rank]
            pivots += 1
            if 0 < penalty < np.inf and _largest_of(basis, VIOLATION) < NOTHING:
                penalty = np.inf  # a fair mix exists, so violations are of no more use
                for slot in range(len(prices)):
                    if basis.kinds[slot] == VIOLATION:
                        basis.kinds[slot] = GAP
                _set_prices(basis, penalty)
        elif penalty > LAST_PENALTY:
            return is_feasible(basis)
        else:
            penalty = max(FIRST_PENALTY, penalty * PENALTY_STEP)
            _set_prices(basis, penalty)
    return False


@step(allocates=False)
def _start_from_sort(pages: Pages, rates: Rates, basis: Basis, by_group: Floats) -> None:
    """Put the sorted ranking in the last slot, and each row's excess in a slot of its own."""
    last = len(rates.row_group)
    for rank in range(len(pages.attention)):
        basis.heads[last, rank] = rank
    column = basis.columns[last]
    basis.gains[last] = _describe(pages, rates, basis.heads[last], by_group, column)
    basis.kinds[last] = RANKING
    basis.inverse[last, last] = basis.values[last] = 1.0
    for row in range(last):
        basis.columns[row, row] = basis.inverse[row, row] = -1.0 if column[row] >= 0 else 1.0
        basis.inverse[last, row] = basis.values[row] = abs(column[row])
        if rates.row_bounds[row] == HELD:
            basis.kinds[row] = GAP
        else:
            basis.kinds[row] = VIOLATION if rates.row_bounds[row] & CAP else SLACK


@step(allocates=False, forceinline=True)
def _long_step(
    rates: Rates, basis: Basis, penalty: float, profit: float, rounding: float
) -> tuple[int, float]:
    """The slot that leaves for the entering column, and that column's profit by then.

    A slack or violation that falls to 0 need not end the step: while that still pays, it goes on
    with the other sign (Barrodale and Roberts, 1973). With many groups, this saves most pivots.
    """
    find_direction(basis.inverse, basis.entering, basis.direction)
    left = profit
    slot = choose_leaving(basis, penalty > 0)
    while slot >= 0 and (basis.kinds[slot] == SLACK or basis.kinds[slot] == VIOLATION):
        row = 0
        while basis.columns[slot, row] == 0:
            row += 1
        will_violate = rates.row_bounds[row] & (CAP if basis.columns[slot, row] > 0 else FLOOR) > 0
        cost = penalty * (int(basis.kinds[slot] == VIOLATION) + int(will_violate))
        if left - cost * basis.direction[slot] <= rounding:
            break
        left -= cost * basis.direction[slot]
        reverse(basis, slot, cost)
        basis.kinds[slot] = VIOLATION if will_violate else SLACK
        slot = choose_leaving(basis, penalty > 0)
    return slot, left


@step(allocates=False, forceinline=True)
def _largest_of(basis: Basis, kind: int) -> float:
    largest = 0.0
    for slot in range(len(basis.values)):
        if basis.kinds[slot] == kind:
            largest = max(largest, basis.values[slot])
    return largest


@step(allocates=False)
def _set_prices(basis: Basis, penalty: float) -> None:
    prices = basis.prices
    for row in range(len(prices)):
        prices[row] = 0.0
    for slot in range(len(prices)):
        gain = basis.gains[slot]
        if basis.kinds[slot] == VIOLATION:
            gain = -penalty
        elif basis.kinds[slot] == GAP and penalty == 0:
            gain = -1.0
        for row in range(len(prices)):
            prices[row] += gain * basis.inverse[row, slot]


@step(allocates=False, forceinline=True)
def _score(pages: Pages, rates: Rates, prices: Floats, by_group: Floats, scores: Floats) -> None:
    """Fill `scores` with each document's utility, less the prices of its groups."""
    for number in range(len(by_group)):
        by_group[number] = 0.0
    for row, number in enumerate(rates.row_group):
        by_group[number] += prices[row]
    layers, n = rates.group.shape
    for document in range(n):
        scores[document] = pages.utilities[document]
    for layer in range(layers):
        for document in range(n):
            # An unsigned index spares the check for counting from the end.
            price = by_group[np.uint64(rates.group[layer, document])]
            scores[document] -= price * rates.coefficient[layer, document]


@step(allocates=False, forceinline=True)
def _describe(pages: Pages, rates: Rates, head: Indices, by_group: Floats, column: Floats) -> float:
    """Fill `column` with a page's rates, less what each is held at, and return its utility."""
    for number in range(len(by_group)):
        by_group[number] = -rates.held_at[number]
    utility = 0.0
    for rank, document in enumerate(head):
        attention = pages.attention[rank]
        utility += pages.utilities[document] * attention
        for layer in range(len(rates.group)):
            by_group[rates.group[layer, document]] += rates.coefficient[layer, document] * attention
    for row, number in enumerate(rates.row_group):
        column[row] = by_group[number]
    column[-1] = 1.0
    return utility


@step(allocates=False, forceinline=True)
def _best_simple_column(rates: Rates, prices: Floats, penalty: float) -> tuple[int, int, float]:
    """The best level, slack or violation: its kind, its attribute or row, and its profit."""
    rows = len(rates.row_group)
    kind, best, chosen = LEVEL, 0.0, 0
    attributes = 0
    for row in range(rows):
        attributes = max(attributes, rates.row_attribute[row] + 1)
        violates = rates.row_bounds[row] & (CAP if prices[row] > 0 else FLOOR)
        profit = abs(prices[row]) - (penalty if violates else 0.0)
        if profit > best and rates.row_bounds[row] != HELD:
            kind, best, chosen = VIOLATION if violates else SLACK, profit, row
    for attribute in range(attributes):
        profit = 0.0
        for row in range(rows):
            if rates.row_attribute[row] == attribute:
                profit += prices[row] * _part_of_level(rates.row_bounds[row], rates.ratio)
        if profit > best:
            kind, best, chosen = LEVEL, profit, attribute
    return kind, chosen, best


@step(allocates=False, forceinline=True)
def _fill_simple_column(
    rates: Rates, prices: Floats, kind: int, chosen: int, column: Floats
) -> None:
    for row in range(len(column)):
        column[row] = 0.0
    if kind == LEVEL:
        for row in range(len(rates.row_group)):
            if rates.row_attribute[row] == chosen:
                column[row] = -_part_of_level(rates.row_bounds[row], rates.ratio)
    else:
        column[chosen] = -1.0 if prices[chosen] > 0 else 1.0


@step(allocates=False)
def _part_of_level(bounds: int, ratio: float) -> float:
    """How much of its attribute's level a row's rate is compared with."""
    if bounds == HELD:
        return 0.0
    return ratio if bounds == FLOOR else 1.0
