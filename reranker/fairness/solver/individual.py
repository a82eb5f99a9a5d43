"""Individual fairness: each document's exposure in proportion to its utility.

With documents sorted by utility, an exposure vector can be realised exactly when none of its
prefix sums exceeds that of the attention. Everything here works on those prefix sums.
"""

import numpy as np

from reranker.core.distribution import Floats, RankingDistribution, Status
from reranker.core.kernels import kernel
from reranker.fairness.solver.rates import NEGLIGIBLE
from reranker.fairness.solver.schedule import Schedule, build_schedule
from reranker.fairness.solver.sorting import share_among_equals


def solve_individual(
    utilities: Floats, attention: Floats, seen: Floats, ratio: float
) -> RankingDistribution:
    """Documents without utility have no rate; they share the last ranks."""
    order = (-utilities).argsort(kind="stable")
    exposure, best_ratio, sorted_ratio = _targets(utilities[order], seen, ratio)
    status: Status = "fair"
    if best_ratio < ratio - NEGLIGIBLE:
        status = "closest"
    elif sorted_ratio >= ratio - NEGLIGIBLE:
        status = "already_fair"
    shortfall = ratio - best_ratio if status == "closest" else 0.0
    return Schedule(order, *build_schedule(exposure, seen), utilities, attention, status, shortfall)


@kernel(error_model="numpy")
def _targets(utilities: Floats, seen: Floats, ratio: float) -> tuple[Floats, float, float]:
    """The best exposure, and the ratio of lowest to highest rate: at best, and when sorted."""
    n, useful = len(utilities), 0
    attention, exposure, merit = np.zeros(n), np.zeros(n), np.zeros(n)
    lowest, highest = np.inf, 0.0
    for place in range(n):
        attention[place] = exposure[place] = seen[place] if place < len(seen) else 0.0
        if utilities[place] > 0:
            useful += 1
            merit[place] = max(utilities[place] / utilities[0], 1e-150)
            lowest = min(lowest, attention[place] / merit[place])
            highest = max(highest, attention[place] / merit[place])
    sorted_ratio = best_ratio = lowest / highest if useful else 1.0
    if sorted_ratio < ratio:
        merit, attention = merit[:useful], attention[:useful]
        lowest, highest = _most_even(merit, attention, exposure)
        best_ratio = lowest / highest
        if best_ratio > ratio:
            _most_useful(merit, attention, ratio, highest, lowest / ratio, exposure)
    share_among_equals(exposure, utilities)
    return exposure, best_ratio, sorted_ratio


@kernel(error_model="numpy")
def _most_even(merit: Floats, attention: Floats, exposure: Floats) -> tuple[float, float]:
    """Project proportional exposure onto what rankings can give; return the extreme rates.

    Adjacent documents pool their ranks while the better one has the higher rate. This minimises
    the sum of exposure² / utility, which makes the lowest rate as high as it can be, then the
    next lowest, and so on; and likewise the highest as low (Fujishige, 1980).
    """
    n, pools = len(merit), 0
    given, earned, ends = np.zeros(n), np.zeros(n), np.zeros(n + 1, np.int64)
    for place in range(n):
        given[pools], earned[pools] = attention[place], merit[place]
        while pools and given[pools - 1] / earned[pools - 1] >= given[pools] / earned[pools]:
            pools -= 1
            given[pools] += given[pools + 1]
            earned[pools] += earned[pools + 1]
        pools += 1
        ends[pools] = place + 1
    for pool in range(pools):
        for place in range(ends[pool], ends[pool + 1]):
            exposure[place] = merit[place] / earned[pool] * given[pool]
    return given[0] / earned[0], given[pools - 1] / earned[pools - 1]


@kernel(error_model="numpy")
def _most_useful(
    merit: Floats, attention: Floats, ratio: float, low: float, high: float, exposure: Floats
) -> None:
    """Find the level in [low, high] at which rates within [ratio * level, level] serve best.

    Utility is concave in the level, so bisection on its slope finds the top.
    """
    n = len(merit)
    spare, spare_slope = np.zeros(n + 1), np.zeros(n + 1)
    for _ in range(64):
        level = low + (high - low) / 2
        # What the first `place` documents must leave of their ranks, for the floors of the rest.
        for place in range(n - 1, -1, -1):
            needed = spare[place + 1] + ratio * level * merit[place] - attention[place]
            spare[place] = max(needed, 0.0)
            spare_slope[place] = spare_slope[place + 1] + ratio * merit[place] if needed > 0 else 0
        # Each document takes all that its cap and those floors allow.
        left = left_slope = slope = 0.0
        for place in range(n):
            exposure[place], change = level * merit[place], merit[place]
            if left + attention[place] - spare[place + 1] < exposure[place]:
                exposure[place] = left + attention[place] - spare[place + 1]
                change = left_slope - spare_slope[place + 1]
            left += attention[place] - exposure[place]
            left_slope -= change
            slope += merit[place] * change
        if level in (low, high):
            return
        low, high = (level, high) if slope > 0 else (low, level)
