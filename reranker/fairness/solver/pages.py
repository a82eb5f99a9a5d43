"""The best page for given scores, among those that tiers and `max_cost` allow.

Documents are numbered in sorted order, so the sorted page is 0, 1, 2 and so on.
"""

from typing import NamedTuple

import numpy as np

from reranker.core.distribution import Floats, Indices
from reranker.core.kernels import kernel
from reranker.fairness.solver.sorting import select_head

# Prices are tried at strengths from 1 down to 2 ** -WEAKEST.
WEAKEST = 80.0
BISECTIONS = 14


class Pages(NamedTuple):
    """What a page is worth, and which pages are allowed."""

    utilities: Floats  # (n,) from `scale_utilities`
    attention: Floats  # (depth,) positive, with a sum of 1
    tier_end: Indices  # (n,)
    worth: Floats  # (n,) from `worth_and_budget`
    budget: float  # the worth that one page may give up


@kernel(error_model="numpy")
def worth_and_budget(falling: Floats, attention: Floats, max_cost: float) -> tuple[Floats, float]:
    """Utilities in [0, 1] in their true proportions, and `max_cost` of the sorted page's.

    A share needs a zero to count from. With negative utilities, that is the lowest of them.
    """
    zero, highest = 0.0, -np.inf
    for utility in falling:
        zero, highest = min(zero, utility), max(highest, utility)
    worth, best = np.zeros(len(falling)), 0.0
    if highest > zero:
        for place in range(len(falling)):
            worth[place] = (falling[place] / 2 - zero / 2) / (highest / 2 - zero / 2)
    for rank in range(len(attention)):
        best += worth[rank] * attention[rank]
    return worth, max_cost * best


@kernel()
def cost_of(pages: Pages, head: Indices) -> float:
    """The worth that a page gives up against the sorted one."""
    cost = 0.0
    for rank in range(len(head)):
        cost += (pages.worth[rank] - pages.worth[head[rank]]) * pages.attention[rank]
    return cost


@kernel(error_model="numpy")
def fit_budget(pages: Pages, scores: Floats, head: Indices) -> None:
    """Replace `head`, which costs too much, by a page within the budget that scores well.

    The very best is a knapsack problem. This weakens the prices, which are what sets `scores`
    apart from utilities, until the sort fits; then it spends what is left on single swaps.
    """
    n, depth = len(scores), len(head)
    weakened, trial = np.zeros(n), np.zeros(depth, np.int64)
    for rank in range(depth):
        head[rank] = rank
    too_strong, weak_enough = 0.0, WEAKEST
    for _ in range(BISECTIONS):
        halvings = (too_strong + weak_enough) / 2
        strength = 0.5**halvings
        for document in range(n):
            utility = pages.utilities[document]
            weakened[document] = utility + strength * (scores[document] - utility)
        select_head(weakened, pages.tier_end, trial)
        if cost_of(pages, trial) > pages.budget:
            too_strong = halvings
        else:
            weak_enough = halvings
            for rank in range(depth):
                head[rank] = trial[rank]
    _swap_within_budget(pages, scores, head)


@kernel()
def _swap_within_budget(pages: Pages, scores: Floats, head: Indices) -> None:
    """Give each rank in turn the affordable swap that gains most."""
    n, depth = len(scores), len(head)
    attention = np.zeros(n)  # that each document has now
    rank_of = np.zeros(n, np.int64)
    for rank in range(depth):
        attention[head[rank]], rank_of[head[rank]] = pages.attention[rank], rank
    left = pages.budget - cost_of(pages, head)
    tier_start = 0
    for rank in range(depth):
        if rank == pages.tier_end[tier_start]:
            tier_start = rank
        holder = head[rank]
        chosen, best_gain, its_cost = holder, 0.0, 0.0
        for other in range(tier_start, pages.tier_end[rank]):
            moved = attention[holder] - attention[other]
            gain = moved * (scores[other] - scores[holder])
            cost = moved * (pages.worth[holder] - pages.worth[other])
            if gain > best_gain and cost <= left:
                chosen, best_gain, its_cost = other, gain, cost
        if attention[chosen] > 0:
            head[rank_of[chosen]] = holder
        head[rank] = chosen
        attention[holder], attention[chosen] = attention[chosen], attention[holder]
        rank_of[holder], rank_of[chosen] = rank_of[chosen], rank
        left -= its_cost
