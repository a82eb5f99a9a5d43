"""Prepare a window for the simplex method, and run it within a limit on work."""

import numpy as np

from reranker.core.distribution import Floats, Indices
from reranker.core.kernels import kernel, step
from reranker.fairness.solver.basis import empty_basis, gather_rankings
from reranker.fairness.solver.pages import (
    BISECTIONS,
    Pages,
    cost_of,
    empty_scratch,
    worth_and_budget,
)
from reranker.fairness.solver.rates import Rates, shortfall_of
from reranker.fairness.solver.scaling import scale_utilities
from reranker.fairness.solver.simplex import mix_rankings
from reranker.fairness.solver.ties import favour_mixed_pages

SOLVED, OVER_BUDGET, GAVE_UP = range(3)  # how the search ended

# Arithmetic operations allowed per thousand documents: about a second's worth. A limit on work
# gives every worker the same plan, which a limit on time would not.
WORK = 2 * 10**9


@kernel(inline="always")  # each level of calls makes numba optimise all below it again
def best_mix(
    falling: Floats,
    attention: Floats,
    tier_end: Indices,
    ties: Indices,
    all_rates: Rates,
    members_count_alike: bool,
    max_cost: float,
) -> tuple[Indices, Floats, int, float]:
    """The best mix of any pages; or if one of those costs too much, of pages that do not.

    Returns the (pages, depth) documents, their weights, how the search ended, and the shortfall.
    """
    depth = len(attention)
    alike = members_count_alike and len(all_rates.group) == 1
    places = _contenders(all_rates, depth if alike else len(falling))
    rates, ends = _only(places, all_rates, tier_end)
    scaled = scale_utilities(_take(falling, places), ends)
    favour_mixed_pages(scaled, ties, places, depth)

    n, rows = len(places), len(rates.row_group) + 1
    work = WORK * max(1, n // 1000)
    pages = Pages(scaled, attention, ends, scaled, np.inf)
    scratch = empty_scratch(n, depth, len(rates.held_at))
    for has_budget in (False, True):
        steps = min(1000 * rows, work // step_work(n, depth, rows, rates.group.size, has_budget))
        basis = empty_basis(rows, depth)
        finished = mix_rankings(pages, rates, basis, scratch, steps)
        count = gather_rankings(basis)
        heads, weights = basis.heads[:count], basis.values[:count]
        ending = SOLVED if finished else GAVE_UP
        if has_budget:
            ending = OVER_BUDGET
        if max_cost == np.inf:
            break
        worth, budget = worth_and_budget(falling, attention, max_cost)
        pages = Pages(scaled, attention, ends, _take(worth, places), budget)
        if _all_affordable(pages, heads):
            break

    exposure = np.zeros(n)
    for row in range(len(heads)):
        for rank in range(depth):
            exposure[heads[row, rank]] += weights[row] * attention[rank]
            heads[row, rank] = places[heads[row, rank]]
    shortfall, holds = shortfall_of(rates, exposure)
    return heads, weights, ending if holds else GAVE_UP, shortfall


@step(allocates=False)
def step_work(n: int, depth: int, rows: int, memberships: int, has_budget: bool) -> int:
    """About how many arithmetic operations one step of the simplex method takes."""
    pivot, sort = 2 * rows * rows, 8 * memberships + 200 * depth
    return pivot + (BISECTIONS * sort + 8 * n * depth if has_budget else sort)


@step(allocates=False)
def _all_affordable(pages: Pages, heads: Indices) -> bool:
    highest = 0.0
    for row in range(len(heads)):
        highest = max(highest, cost_of(pages, heads[row]))
    return highest <= pages.budget


@step()
def _contenders(rates: Rates, most: int) -> Indices:
    """The first `most` documents of each group.

    Where a group's members count alike, no best page passes over one for a later one. So only
    as many as fit on a page can ever be seen.
    """
    n = rates.group.shape[1]
    places, members = np.zeros(n, np.int64), np.zeros(len(rates.held_at), np.int64)
    count = 0
    for place in range(n):
        members[rates.group[0, place]] += 1
        places[count] = place
        count += members[rates.group[0, place]] <= most
    return places[:count]


@step()
def _only(places: Indices, rates: Rates, tier_end: Indices) -> tuple[Rates, Indices]:
    """The rates and the tiers of these documents alone, numbered from 0."""
    layers, n = len(rates.group), len(places)
    group, coefficient = np.zeros((layers, n), np.int64), np.zeros((layers, n))
    ends, end = np.zeros(n, np.int64), n
    for index in range(n - 1, -1, -1):
        for layer in range(layers):
            group[layer, index] = rates.group[layer, places[index]]
            coefficient[layer, index] = rates.coefficient[layer, places[index]]
        ends[index] = end
        if tier_end[places[index - 1]] != tier_end[places[index]]:
            end = index
    _, _, row_group, row_attribute, row_bounds, held_at, ratio = rates
    return Rates(group, coefficient, row_group, row_attribute, row_bounds, held_at, ratio), ends


@step()
def _take(values: Floats, places: Indices) -> Floats:
    taken = np.zeros(len(places))
    for index, place in enumerate(places):
        taken[index] = values[place]
    return taken
