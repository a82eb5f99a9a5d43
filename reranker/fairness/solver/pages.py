"""The best page for given scores, among those that tiers and `max_cost` allow.

Documents are numbered in sorted order, so the sorted page is 0, 1, 2 and so on.
"""

from typing import NamedTuple

import numpy as np

from reranker.core.distribution import Floats, Indices
from reranker.core.kernels import kernel, step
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


class Scratch(NamedTuple):
    """Room to work in, so that the search for a page makes no arrays."""

    scores: Floats  # (n,) each document's utility, less the prices of its groups
    head: Indices  # (depth,) the page: the documents that are seen
    numbers: Floats  # (n,)
    indices: Indices  # (2 n,)
    by_group: Floats  # (groups,)


@step()
def empty_scratch(n: int, depth: int, groups: int) -> Scratch:
    head, indices = np.zeros(depth, np.int64), np.zeros(2 * n, np.int64)
    return Scratch(np.zeros(n), head, np.zeros(n), indices, np.zeros(groups))


@kernel()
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


@step(allocates=False, forceinline=True)
def cost_of(pages: Pages, head: Indices) -> float:
    """The worth that a page gives up against the sorted one."""
    cost = 0.0
    for rank in range(len(head)):
        cost += (pages.worth[rank] - pages.worth[head[rank]]) * pages.attention[rank]
    return cost


@step(allocates=False, forceinline=True)
def find_page(pages: Pages, scratch: Scratch) -> None:
    """Fill `scratch.head` with the best page for `scratch.scores`, or a good one within budget.

    The very best within a budget is a knapsack problem. This weakens the prices until the sort
    fits, and then spends what is left on single swaps.
    """
    select_head(scratch.scores, pages.tier_end, scratch.head, scratch.indices)
    if pages.budget == np.inf or cost_of(pages, scratch.head) <= pages.budget:
        return
    too_strong, weak_enough = 0.0, WEAKEST
    for attempt in range(BISECTIONS + 1):
        halvings = (too_strong + weak_enough) / 2 if attempt < BISECTIONS else weak_enough
        strength, weakened = 0.5**halvings, scratch.numbers
        for document, utility in enumerate(pages.utilities):
            weakened[document] = utility + strength * (scratch.scores[document] - utility)
        select_head(weakened, pages.tier_end, scratch.head, scratch.indices)
        if cost_of(pages, scratch.head) > pages.budget:
            too_strong = halvings
        else:
            weak_enough = halvings
    if cost_of(pages, scratch.head) > pages.budget:  # by rounding, since the prices are all but 0
        for rank in range(len(scratch.head)):
            scratch.head[rank] = rank
    _swap_within_budget(pages, scratch)


@step(allocates=False)
def _swap_within_budget(pages: Pages, scratch: Scratch) -> None:
    """Give each rank in turn the affordable swap that gains most."""
    scores, head = scratch.scores, scratch.head
    attention, rank_of = scratch.numbers, scratch.indices  # by document
    for document in range(len(scores)):
        attention[document] = 0.0
    for rank, document in enumerate(head):
        attention[document], rank_of[document] = pages.attention[rank], rank
    left = pages.budget - cost_of(pages, head)
    tier_start = 0
    for rank in range(len(head)):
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
