"""Individual fairness: each document's exposure in proportion to its utility.

With a tier's documents sorted by utility, an exposure vector can be realised exactly when none
of its prefix sums exceeds that of the attention. Everything here works on those prefix sums.
"""

import numpy as np

from reranker.core.distribution import Floats, Indices, RankingDistribution
from reranker.core.kernels import kernel, step
from reranker.fairness.solver.pages import worth_and_budget
from reranker.fairness.solver.rates import NEGLIGIBLE
from reranker.fairness.solver.schedule import Schedule, build_schedule
from reranker.fairness.solver.sorting import sort_in_tiers
from reranker.fairness.solver.ties import find_ties, share_among_equals

BAND_BISECTIONS = 12


def solve_individual(
    utilities: Floats,
    attention: Floats,
    seen: Floats,
    tiers: Indices,
    ratio: float,
    max_cost: float,
) -> RankingDistribution:
    """The most useful plan whose rates are within `ratio` of each other, else the most even one.

    Documents without utility have no rate, and share the last ranks of their tier. If a page
    would cost more than `max_cost`, documents only trade places within bands of similar utility,
    and bisection looks for the fairest bands that are cheap enough.
    """
    order, tier_end = sort_in_tiers(utilities, tiers)
    falling = utilities[order]

    def plan_within(ends: Indices) -> Schedule:
        exposure, best_ratio, sorted_ratio = _targets(falling, seen, ends, ratio)
        plan = Schedule(order, *build_schedule(exposure, seen, ends), utilities, attention)
        if best_ratio < ratio - NEGLIGIBLE:
            plan.status, plan.shortfall = "closest", ratio - best_ratio
        elif sorted_ratio >= ratio - NEGLIGIBLE:
            plan.status = "already_fair"
        return plan

    plan = plan_within(tier_end)
    if max_cost == np.inf or plan.status == "already_fair":
        return plan
    worth, budget = worth_and_budget(falling, seen, max_cost)
    if plan.highest_cost(worth) <= budget:
        return plan

    narrow_enough, too_wide = 0.0, 1.0
    affordable = [plan_within(_bands(worth, tier_end, narrow_enough))]
    for _ in range(BAND_BISECTIONS):
        width = (narrow_enough + too_wide) / 2
        trial = plan_within(_bands(worth, tier_end, width))
        if trial.highest_cost(worth) <= budget:
            narrow_enough = width
            affordable.append(trial)
        else:
            too_wide = width
    plan = min(affordable, key=_unevenness)  # not always the widest, which may cut elsewhere
    plan.note_max_cost()
    return plan


def _unevenness(plan: Schedule) -> tuple[float, float]:
    """The shortfall, and then the sum that `_most_even` minimises."""
    merit = plan.utilities / plan.utilities.max()
    useful = merit > 0
    return plan.shortfall, float((plan.exposure[useful] ** 2 / merit[useful].clip(1e-150)).sum())


@kernel()
def _bands(worth: Floats, tier_end: Indices, width: float) -> Indices:
    """Cut tiers wherever worth has fallen by more than `width` of what it was at the last cut."""
    band_end = np.zeros(len(worth), np.int64)
    start = 0
    while start < len(worth):
        end = start + 1
        while end < tier_end[start] and worth[end] >= (1 - width) * worth[start]:
            end += 1
        for place in range(start, end):
            band_end[place] = end
        start = end
    return band_end


@kernel()
def _targets(
    falling: Floats, seen: Floats, tier_end: Indices, ratio: float
) -> tuple[Floats, float, float]:
    """The best exposure, and the ratio of lowest to highest rate: at best, and when sorted."""
    n, best = len(falling), 0.0
    for utility in falling:
        best = max(best, utility)
    # Only documents with utility take part, so the arrays in `_most_even` leave out the others.
    merit, attention = np.zeros(n), np.zeros(n)
    opens_tier, places = np.zeros(n + 1, np.int64), np.zeros(n, np.int64)
    exposure, useful = np.zeros(n), 0
    lowest, highest = np.inf, 0.0
    for place in range(n):
        exposure[place] = seen[place] if place < len(seen) else 0.0
        if falling[place] > 0:
            merit[useful] = max(falling[place] / best, 1e-150)
            attention[useful], places[useful] = exposure[place], place
            opens_tier[useful] = place == 0 or tier_end[place - 1] == place
            lowest = min(lowest, attention[useful] / merit[useful])
            highest = max(highest, attention[useful] / merit[useful])
            useful += 1

    sorted_ratio = best_ratio = lowest / highest if highest > 0 else 1.0
    if sorted_ratio < ratio:
        merit, attention, given = merit[:useful], attention[:useful], np.zeros(useful)
        lowest, highest = _most_even(merit, attention, opens_tier, given)
        best_ratio = lowest / highest
        if best_ratio > ratio:
            _most_useful(merit, attention, opens_tier, ratio, highest, lowest / ratio, given)
        for index in range(useful):
            exposure[places[index]] = given[index]
    share_among_equals(exposure, find_ties(falling, tier_end)[0])
    return exposure, best_ratio, sorted_ratio


@step()
def _most_even(
    merit: Floats, attention: Floats, opens_tier: Indices, exposure: Floats
) -> tuple[float, float]:
    """Project proportional exposure onto what rankings can give; return the extreme rates.

    Adjacent documents of a tier pool their ranks while the better one has the higher rate. This
    minimises the sum of exposure² / utility, which makes the lowest rate as high as it can be,
    then the next lowest, and so on; and likewise the highest as low (Fujishige, 1980).
    """
    n = len(merit)
    given, earned, starts = np.zeros(n), np.zeros(n), np.zeros(n + 1, np.int64)
    pool = 0
    for place in range(n):
        given[pool], earned[pool] = attention[place], merit[place]
        while (
            not opens_tier[starts[pool]]
            and given[pool - 1] / earned[pool - 1] >= given[pool] / earned[pool]
        ):
            pool -= 1
            given[pool] += given[pool + 1]
            earned[pool] += earned[pool + 1]
        pool += 1
        starts[pool] = place + 1

    lowest, highest = np.inf, 0.0
    for index in range(pool):
        rate = given[index] / earned[index]
        lowest, highest = min(lowest, rate), max(highest, rate)
        for place in range(starts[index], starts[index + 1]):
            exposure[place] = merit[place] / earned[index] * given[index]
    return lowest, highest


@step()
def _most_useful(
    merit: Floats,
    attention: Floats,
    opens_tier: Indices,
    ratio: float,
    low: float,
    high: float,
    exposure: Floats,
) -> None:
    """Find the level in [low, high] at which rates within [ratio * level, level] serve best.

    Utility is concave in the level, so bisection on its slope finds the top. Each name that ends
    in `_slope` is the derivative of its namesake with respect to the level.
    """
    n = len(merit)
    # What the first `place` documents must leave of their ranks, for the floors of the rest.
    spare, spare_slope = np.zeros(n + 1), np.zeros(n + 1)
    for _ in range(64):
        level = low + (high - low) / 2
        for place in range(n - 1, -1, -1):
            needed = spare[place + 1] + ratio * level * merit[place] - attention[place]
            if needed > 0 and not opens_tier[place]:
                spare[place] = needed
                spare_slope[place] = spare_slope[place + 1] + ratio * merit[place]
            else:
                spare[place] = spare_slope[place] = 0.0

        # Each document takes all that its cap and those floors allow.
        left = left_slope = utility_slope = 0.0
        for place in range(n):
            if opens_tier[place]:
                left = left_slope = 0.0
            exposure[place], exposure_slope = level * merit[place], merit[place]
            available = left + attention[place] - spare[place + 1]
            if available < exposure[place]:
                exposure[place], exposure_slope = available, left_slope - spare_slope[place + 1]
            left += attention[place] - exposure[place]
            left_slope -= exposure_slope
            utility_slope += merit[place] * exposure_slope
        if level in (low, high):
            return
        low, high = (level, high) if utility_slope > 0 else (low, level)
