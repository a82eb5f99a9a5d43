"""One window under group constraints, from utilities and codes to weighted rankings."""

import numpy as np

from reranker.distribution import Floats, Indices
from reranker.fairness.rates import MAX_GROUPS, PARITY, Rates, build_rates, shortfall_of
from reranker.fairness.simplex import mix_rankings
from reranker.fairness.sorting import best_first
from reranker.kernels import kernel

FAIR, ALREADY_FAIR, CLOSEST, SINGLE_GROUP, BAD_UTILITY, TOO_MANY_GROUPS, UNSOLVED = range(7)

# A ranking with a smaller weight is rounding.
LEAST_WEIGHT = 1e-15


@kernel(error_model="numpy")
def solve_window(
    utilities: Floats,
    attention: Floats,
    codes: Indices,
    shares: Floats,
    kind: int,
    ratio: float,
    work: int,
) -> tuple[int, float, Indices, Floats]:
    """Return the outcome, the shortfall, the rankings and their weights.

    `attention` covers only the ranks that have some, and sums to 1. If there are ties, one more
    row after the rankings labels them. `work` bounds the arithmetic operations, roughly.
    """
    n, k = len(utilities), len(attention)
    for utility in utilities:
        if not abs(utility) < np.inf or (utility < 0 and kind != PARITY):
            return BAD_UTILITY, 0.0, np.zeros(0, np.int64).reshape(0, n), np.zeros(0)
    order = best_first(utilities)
    rates = build_rates(utilities, order, codes, shares, kind, ratio)
    if rates.groups > MAX_GROUPS + 1:
        return TOO_MANY_GROUPS, 0.0, np.zeros(0, np.int64).reshape(0, n), np.zeros(0)

    # From here on, documents are numbered by falling utility.
    ties, exposure, scaled = np.zeros(n, np.int64), np.zeros(n), np.zeros(n)
    tied = False
    for place in range(n):
        utility, lowest = utilities[order[place]], utilities[order[n - 1]]
        same = place > 0 and utility == utilities[order[place - 1]]
        ties[place] = ties[place - 1] if same else place
        tied |= same
        exposure[place] = attention[place] if place < k else 0.0
        scaled[place] = (
            (utility - lowest) / (utilities[order[0]] - lowest) if utility > lowest else 0
        )

    outcome, solved, mixed = SINGLE_GROUP, True, 1
    heads, weights = np.zeros(0, np.int64), np.zeros(1)
    weights[0] = 1.0
    if len(rates.row_group):
        solved = shortfall_of(rates, exposure) == 0
        outcome = ALREADY_FAIR if solved else FAIR
        if tied:
            # Ties rotate across groups if that is fair, and otherwise only within them.
            _share_within_ties(exposure, ties)
            if shortfall_of(rates, exposure) == 0:
                solved = True
            else:
                tied = _split_ties(ties, rates)
    if not solved:
        size = len(rates.row_group) + 1
        cost = 2 * size * size + 4 * len(codes) + k * min(k, 200)
        heads, weights, steps = mix_rankings(
            scaled, attention, rates, min(work // cost, 2000 * size)
        )
        if steps < 0:
            return UNSOLVED, 0.0, np.zeros(0, np.int64).reshape(0, n), np.zeros(0)
        mixed = _gather(heads, weights, attention, exposure)

    table = np.zeros((mixed + tied) * n, np.int64).reshape(mixed + tied, n)
    _complete(table, heads, mixed, 0 if solved else k, order)
    if tied:
        for place in range(n):
            table[mixed, order[place]] = ties[place]
    shortfall = 0.0 if solved else shortfall_of(rates, exposure)
    return CLOSEST if shortfall > 0 else outcome, shortfall, table, weights[:mixed]


@kernel(error_model="numpy")
def _share_within_ties(exposure: Floats, ties: Indices) -> None:
    start, total = 0, 0.0
    for place in range(len(ties)):
        total += exposure[place]
        if place + 1 == len(ties) or ties[place + 1] != start:
            for member in range(start, place + 1):
                exposure[member] = total / (place + 1 - start)
            start, total = place + 1, 0.0


@kernel()
def _split_ties(ties: Indices, rates: Rates) -> bool:
    """Keep only documents with the same groups tied. True if any still are."""
    n = len(ties)
    leaders, count, tied = np.zeros(n, np.int64), 0, False
    for place in range(n):
        if ties[place] == place:
            count = 0
        ties[place] = place
        for leader in leaders[:count]:
            layer = 0
            while layer < len(rates.group) and (
                rates.group[layer + place] == rates.group[layer + leader]
            ):
                layer += n
            if layer == len(rates.group):
                ties[place], tied = leader, True
                break
        if ties[place] == place:
            leaders[count] = place
            count += 1
    return tied


@kernel(error_model="numpy")
def _gather(heads: Indices, weights: Floats, attention: Floats, exposure: Floats) -> int:
    """Move the rankings in use to the front, fill in their exposure, and count them."""
    k, total, count = len(attention), 0.0, 0
    for weight in weights:
        total += weight if weight > LEAST_WEIGHT else 0.0
    for document in range(len(exposure)):
        exposure[document] = 0.0
    for slot in range(len(weights)):
        if weights[slot] > LEAST_WEIGHT:
            weights[count] = weights[slot] / total
            for rank in range(k):
                document = heads[count * k + rank] = heads[slot * k + rank]
                exposure[document] += weights[count] * attention[rank]
            count += 1
    return count


@kernel()
def _complete(table: Indices, heads: Indices, count: int, k: int, order: Indices) -> None:
    """Write each head, then the other documents by utility, in the caller's numbering."""
    placed_by = np.zeros(len(order), np.int64)
    for row in range(count):
        for rank in range(k):
            table[row, rank] = order[heads[row * k + rank]]
            placed_by[heads[row * k + rank]] = row + 1
        rank = k
        for document in range(len(order)):
            if placed_by[document] != row + 1:
                table[row, rank] = order[document]
                rank += 1
