"""One window under group constraints, from utilities and codes to weighted rankings."""

import numpy as np

from reranker.core.distribution import Floats, Indices, ranking_at
from reranker.core.kernels import kernel
from reranker.fairness.solver.rates import MAX_GROUPS, PARITY, Rates, build_rates, shortfall_of
from reranker.fairness.solver.simplex import mix_rankings
from reranker.fairness.solver.sorting import best_first, share_among_equals

FAIR, ALREADY_FAIR, CLOSEST, SINGLE_GROUP, BAD_UTILITY, TOO_MANY_GROUPS = range(6)

# A ranking with a smaller weight is rounding.
LEAST_WEIGHT = 1e-15
# Of the span of utilities: above the solver's rounding, and far below any real difference.
TRACE = 1e-9
# Arithmetic operations allowed per thousand documents: a few seconds' worth at most.
WORK = 10**10


@kernel(error_model="numpy")
def solve_window(
    utilities: Floats,
    seen: Floats,
    codes: Indices,
    shares: Floats,
    kind: int,
    ratio: float,
) -> tuple[int, bool, float, Indices, Floats]:
    """Return the outcome, whether it is optimal, the shortfall, the rankings and their weights.

    `seen` is the attention of the ranks that have some. If there are ties, one more row after
    the rankings labels them.
    """
    n, k = len(utilities), min(len(utilities), len(seen))
    for utility in utilities:
        if not abs(utility) < np.inf or (utility < 0 and kind != PARITY):
            return BAD_UTILITY, False, 0.0, np.zeros(0, np.int64).reshape(0, n), np.zeros(0)
    order = best_first(utilities)
    rates = build_rates(utilities, order, codes, shares, kind, ratio)
    if rates.groups > MAX_GROUPS + 1:
        return TOO_MANY_GROUPS, False, 0.0, np.zeros(0, np.int64).reshape(0, n), np.zeros(0)

    attention, total = np.zeros(k), 0.0
    for rank in range(k):
        total += seen[rank]
    for rank in range(k):
        attention[rank] = seen[rank] / total

    # From here on, documents are numbered by falling utility.
    falling, scaled, exposure = np.zeros(n), np.zeros(n), np.zeros(n)
    ties, tied, span = np.zeros(n, np.int64), False, 0.0
    for place in range(n):
        above_lowest = utilities[order[place]] / 2 - utilities[order[n - 1]] / 2  # cannot overflow
        span = above_lowest if place == 0 else span
        scaled[place] = above_lowest / span if span > 0 else 0.0
        falling[place] = utilities[order[place]]
        same = place > 0 and falling[place] == falling[place - 1]
        ties[place] = ties[place - 1] if same else place
        tied |= same
        exposure[place] = attention[place] if place < k else 0.0

    outcome, solved, optimal, mixed = SINGLE_GROUP, True, True, 1
    heads, weights = np.zeros(0, np.int64), np.zeros(1)
    weights[0] = 1.0
    if len(rates.row_group):
        solved = shortfall_of(rates, exposure) == 0
        outcome = ALREADY_FAIR if solved else FAIR
        if tied:
            # Ties rotate across groups if that is fair, and otherwise only within them.
            share_among_equals(exposure, falling)
            if shortfall_of(rates, exposure) == 0:
                solved = True
                _interleave(order, ties, rates)
            else:
                tied = _split_ties(ties, rates)
    if not solved:
        if tied:
            _favour_mixed_pages(scaled, ties, k)
        size = len(rates.row_group) + 1
        work = WORK * max(1, n // 1000)
        steps = min(1000 * size, work // (2 * size * size + 8 * len(codes) + 200 * k))
        heads, weights, optimal = mix_rankings(scaled, attention, rates, steps)
        mixed = _gather(heads, weights, attention, exposure)

    table = np.zeros((mixed + tied) * n, np.int64).reshape(mixed + tied, n)
    _complete(table, heads, mixed, 0 if solved else k, order)
    if tied:
        for place in range(n):
            table[mixed, order[place]] = ties[place]
    shortfall = 0.0 if solved else shortfall_of(rates, exposure)
    return CLOSEST if shortfall > 0 else outcome, optimal, shortfall, table, weights[:mixed]


@kernel(error_model="numpy")
def draw_windows(
    utilities: Floats,
    offsets: Indices,
    points: Floats,
    seen: Floats,
    codes: Indices,
    kind: int,
    ratio: float,
) -> tuple[Indices, Indices]:
    """Solve and draw many windows. Stops at the first that needs an error or a warning."""
    total = len(utilities)
    drawn, outcomes = np.zeros(total, np.int64), np.zeros(len(points), np.int64)
    for query in range(len(points)):
        start, n = offsets[query], offsets[query + 1] - offsets[query]
        own = np.zeros(len(codes) // total * n, np.int64)
        for layer in range(len(codes) // total):
            for place in range(n):
                own[layer * n + place] = codes[layer * total + start + place]
        outcomes[query], optimal, _, table, weights = solve_window(
            utilities[start : start + n], seen, own, seen[:0], kind, ratio
        )
        if not optimal:
            return drawn, outcomes[:query]
        ranking = ranking_at(table, weights, points[query])[0]
        for place in range(n):
            drawn[start + place] = ranking[place]
    return drawn, outcomes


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
def _interleave(order: Indices, ties: Indices, rates: Rates) -> None:
    """Spread each group evenly through each tie, so that every turn of it is a mixed page."""
    n = len(order)
    keys, given = np.zeros(n), np.zeros(n, np.int64)
    last_tie, members = np.zeros(rates.groups, np.int64), np.zeros(rates.groups, np.int64)
    for place in range(n):
        group = rates.group[place]
        members[group] = members[group] + 1 if last_tie[group] == ties[place] + 1 else 1
        last_tie[group], keys[place], given[place] = ties[place] + 1, members[group], order[place]
    for place in range(n - 1, -1, -1):  # a group's last member in a tie knows their number
        group = rates.group[place]
        if last_tie[group] != -ties[place] - 1:
            last_tie[group], members[group] = -ties[place] - 1, keys[place]
        keys[place] = -ties[place] - (keys[place] - 0.5) / members[group]
    spread = best_first(keys)
    for place in range(n):
        order[place] = given[spread[place]]


@kernel(error_model="numpy")
def _favour_mixed_pages(scaled: Floats, ties: Indices, k: int) -> None:
    """Make each further member of a tie worth a trace less than the one before.

    Among ties, pages that each hold a single group can be as good on average as mixed pages.
    A visitor sees one page, so the mixed ones should win.
    """
    before = np.zeros(len(ties), np.int64)
    for place in range(len(ties)):
        scaled[place] -= TRACE * min(before[ties[place]], k) / k
        before[ties[place]] += 1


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
