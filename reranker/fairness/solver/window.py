"""One window under group constraints, from utilities and codes to weighted rankings."""

import numpy as np

from reranker.core.distribution import Floats, Indices
from reranker.core.kernels import kernel, step
from reranker.fairness.solver.mixing import GAVE_UP, SOLVED, best_mix
from reranker.fairness.solver.rates import (
    IMPACT,
    PARITY,
    build_rates,
    number_groups,
    shortfall_of,
)
from reranker.fairness.solver.sorting import sort_in_tiers
from reranker.fairness.solver.ties import (
    find_ties,
    interleave,
    share_among_equals,
    split_ties,
)

FAIR, ALREADY_FAIR, CLOSEST, SINGLE_GROUP, BAD_UTILITY, TOO_MANY_GROUPS = range(6)  # outcomes


@kernel()
def solve_window(
    utilities: Floats,
    seen: Floats,
    codes: Indices,
    shares: Floats,
    tiers: Indices,
    kind: int,
    ratio: float,
    max_cost: float,
) -> tuple[int, int, float, Indices, Floats]:
    """Return the outcome, how the search ended, the shortfall, the rankings and their weights.

    `seen` is the attention of the ranks that have some. `shares` has one entry per code, and
    `tiers` one per document; either may be empty. If there are ties, one more row after the
    rankings labels them.
    """
    n = len(utilities)
    for utility in utilities:
        if not abs(utility) < np.inf or (utility < 0 and kind != PARITY):
            return BAD_UTILITY, GAVE_UP, 0.0, np.zeros((0, n), np.int64), np.zeros(0)

    # From here on, documents are numbered in sorted order.
    order, tier_end = sort_in_tiers(utilities, tiers)
    group, code_of = number_groups(codes, order)
    if not len(code_of):
        return TOO_MANY_GROUPS, GAVE_UP, 0.0, np.zeros((0, n), np.int64), np.zeros(0)
    falling = np.zeros(n)
    for place in range(n):
        falling[place] = utilities[order[place]]
    attention = _with_sum_of_one(seen[:n])
    ties, any_tied = find_ties(falling, tier_end)
    exposure = attention if not any_tied else _taking_turns(attention, ties)
    share_of = _shares_by_group(shares, order, group, len(code_of))
    rates = build_rates(falling, group, code_of, share_of, exposure, kind, ratio)

    shortfall, holds = shortfall_of(rates, attention)
    needs_mixing = shortfall > 0 or not holds
    outcome = FAIR if needs_mixing else ALREADY_FAIR
    if not len(rates.row_group):
        outcome = SINGLE_GROUP
    elif any_tied:
        # Ties take turns across groups if that is fair, and otherwise only within them.
        if shortfall_of(rates, exposure)[0] == 0:
            outcome = FAIR if shortfall > 0 else ALREADY_FAIR
            order, needs_mixing = interleave(order, ties, group[0], len(code_of)), False
        else:
            any_tied = split_ties(ties, group)

    if needs_mixing:
        heads, weights, ending, shortfall = best_mix(
            falling, attention, tier_end, ties, rates, kind != IMPACT, max_cost
        )
        outcome = CLOSEST if shortfall > 0 else FAIR
    else:
        heads, weights, ending, shortfall = np.zeros((1, 0), np.int64), np.zeros(1), SOLVED, 0.0
        weights[0] = 1.0
    return outcome, ending, shortfall, _table(heads, order, ties, any_tied), weights


@step()
def _with_sum_of_one(weights: Floats) -> Floats:
    result, total = np.zeros(len(weights)), 0.0
    for weight in weights:
        total += weight
    for index in range(len(weights)):
        result[index] = weights[index] / total
    return result


@step()
def _taking_turns(attention: Floats, ties: Indices) -> Floats:
    """Each document's exposure under the sort, if ties take turns."""
    exposure = np.zeros(len(ties))
    for rank in range(len(attention)):
        exposure[rank] = attention[rank]
    share_among_equals(exposure, ties)
    return exposure


@step()
def _shares_by_group(shares: Floats, order: Indices, group: Indices, groups: int) -> Floats:
    if not len(shares):
        return shares
    layers, n = group.shape
    share_of = np.zeros(groups)
    for layer in range(layers):
        for place in range(n):
            share_of[group[layer, place]] = shares[layer * n + order[place]]
    return share_of


@step()
def _table(heads: Indices, order: Indices, ties: Indices, any_tied: bool) -> Indices:
    """Each head followed by the other documents in order, then the ties, as the caller numbers."""
    count, depth = heads.shape
    n = len(order)
    table = np.zeros((count + any_tied, n), np.int64)
    placed_in = np.zeros(n, np.int64)  # the last row whose head had the document, from 1
    for row in range(count):
        for rank in range(depth):
            table[row, rank] = order[heads[row, rank]]
            placed_in[heads[row, rank]] = row + 1
        rank = depth
        for place in range(n):
            if placed_in[place] != row + 1:
                table[row, rank] = order[place]
                rank += 1
    if any_tied:
        for place in range(n):
            table[count, order[place]] = ties[place]
    return table
