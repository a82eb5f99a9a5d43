"""From documents' prices to an order that keeps to `max_cost` and `max_per_page`, as kernels.

`start` is the order without prices. A document whose price is NaN keeps its rank in it.
`limited` and `most` are as in `limits.spread`.
"""

import numpy as np

from reranker.core.distribution import Floats, Indices
from reranker.core.kernels import kernel, step
from reranker.fairness.solver.limits import Flags, refill, spread, within_budget

HALVINGS = 12  # in the search for prices that keep within max_cost


@kernel()
def cost_of(order: Indices, start: Indices, utilities: Floats, seen: Floats) -> float:
    cost = 0.0
    for rank in range(len(seen)):
        cost += seen[rank] * (utilities[start[rank]] - utilities[order[rank]])
    return cost


@kernel()
def last_free_rank(start: Indices, prices: Floats, ranks: int) -> int:
    """The last of the first `ranks` ranks that may change hands, or -1."""
    rank = ranks - 1
    while rank >= 0 and np.isnan(prices[start[rank]]):
        rank -= 1
    return rank


@kernel()
def within_reach(
    utilities: Floats, prices: Floats, start: Indices, seen: Floats, tiers: Indices, budget: float
) -> Flags:
    """The documents that hold one of the ranks `seen`, or that could afford to take one."""
    in_reach, last = np.zeros(len(start), np.bool_), last_free_rank(start, prices, len(seen))
    for rank, document in enumerate(start):
        in_reach[document] = rank < len(seen) or (
            last >= 0
            and tiers[document] == tiers[start[last]]
            and seen[last] * (utilities[start[last]] - utilities[document]) <= budget
        )
    return in_reach


@kernel()
def fill_page(
    utilities: Floats,
    prices: Floats,
    start: Indices,
    seen: Floats,
    pinned: Flags,
    tiers: Indices,
    limited: Indices,
    most: int,
    budget: float,
) -> tuple[Indices, Floats, bool]:
    """The order, the prices that were affordable, and whether those are lower than `prices`."""
    depth = len(seen)
    full = spread(
        refill(start, utilities + prices, tiers, 0, depth), limited, pinned, tiers, depth, most
    )
    if cost_of(full, start, utilities, seen) <= budget:
        return _equals_by_utility(full, start, prices, seen), prices, False

    # A hit that no rank can afford would otherwise stand in the way of all the cheaper ones.
    wanted, in_reach = prices.copy(), within_reach(utilities, prices, start, seen, tiers, budget)
    for document in range(len(prices)):
        if not in_reach[document] and prices[document] > 0:
            wanted[document] = 0.0
    # Cost rises with the prices, so halving finds the highest that the search can afford.
    order, over_budget, part, change = start, full, 0.0, 1.0
    for _ in range(HALVINGS):
        tried = refill(start, utilities + (part + change) * wanted, tiers, 0, depth)
        tried = spread(tried, limited, pinned, tiers, depth, most)
        if cost_of(tried, start, utilities, seen) > budget:
            over_budget = tried
        else:
            order, part = tried, part + change
            if part == 1:
                break
        change /= 2

    # Among ties a hit jumps from nowhere to the top, so see how far down the next one would fit.
    trimmed = within_budget(over_budget, start, np.isnan(prices), utilities, seen, tiers, budget)
    trimmed = spread(trimmed, limited, pinned, tiers, depth, most)
    pays_more = cost_of(trimmed, order, utilities + np.nan_to_num(prices), seen) < 0
    if pays_more and cost_of(trimmed, start, utilities, seen) <= budget:
        order = trimmed
    return _equals_by_utility(order, start, prices, seen), part * wanted, True


@step()
def _equals_by_utility(order: Indices, start: Indices, prices: Floats, seen: Floats) -> Indices:
    """Among ranks of equal attention a price buys nothing, so they go in order of utility."""
    result, sorted_rank = order.copy(), np.zeros(len(start), np.int64)
    for rank, document in enumerate(start):
        sorted_rank[document] = rank
    for rank in range(1, len(seen)):
        at = rank
        for above in range(rank - 1, -1, -1):
            if seen[above] != seen[rank] or np.isnan(prices[result[at]]):
                break
            if np.isnan(prices[result[above]]):
                continue
            if sorted_rank[result[above]] < sorted_rank[result[at]]:
                break
            result[above], result[at], at = result[at], result[above], above
    return result


@kernel()
def as_replayed(
    page: Indices,
    prices: Floats,
    utilities: Floats,
    by_utility: Indices,
    pinned: Flags,
    tiers: Indices,
    limited: Indices,
    most: int,
) -> tuple[Indices, Floats]:
    """The whole order that `replay` gives, and prices at which it starts with `page`."""
    order = refill(by_utility, utilities + prices, tiers, 0, len(page))
    if (order[: len(page)] != page).any():
        prices = _prices_that_give(page, prices, utilities, by_utility, tiers)
        order = refill(by_utility, utilities + prices, tiers, 0, len(page))
    return spread(order, limited, pinned, tiers, len(page), most), prices


@step()
def _prices_that_give(
    page: Indices, prices: Floats, utilities: Floats, by_utility: Indices, tiers: Indices
) -> Floats:
    """`prices`, raised until sorting by utility plus price gives this page, so that a log can
    replay it without knowing how it came about."""
    raised, is_shown = prices.copy(), np.zeros(len(prices), np.bool_)
    for rank, document in enumerate(page):
        is_shown[document] = True
        for moved in (document, by_utility[rank]):
            if document != by_utility[rank] and np.isnan(raised[moved]):
                raised[moved] = 0.0
    to_beat = np.zeros(tiers.max() + 1) - np.inf  # by tier
    for document in range(len(prices)):
        if not (is_shown[document] or np.isnan(raised[document])):
            score = utilities[document] + raised[document]
            to_beat[tiers[document]] = max(to_beat[tiers[document]], score)
    for document in page[::-1]:
        bar, utility = to_beat[tiers[document]], utilities[document]
        if utility + raised[document] <= bar:
            raised[document] = bar - utility + 1e-14 * (abs(bar) + abs(utility)) + 1e-300
        if not np.isnan(raised[document]):
            to_beat[tiers[document]] = utility + raised[document]
    return raised
