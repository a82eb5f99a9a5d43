"""Bring utilities into [0, 1] without losing the small differences among them."""

import numpy as np

from reranker.core.distribution import Floats, Indices
from reranker.core.kernels import step
from reranker.fairness.solver.sorting import best_first

# A gap this many times all the smaller ones together outweighs them, however much wider it is.
DECISIVE = 1e4
# However many gaps are decisive, the ordinary ones keep this share of the span.
RESOLUTION = 1e-6


@step()
def scale_utilities(falling: Floats, tier_end: Indices) -> Floats:
    """Utilities from 1 down to 0 that have the same best plan as the sorted ones given.

    Only the gaps between neighbours in a tier matter. A score of 1e38 beside ordinary ones would
    round their gaps away, so a decisive gap is narrowed until it is only just decisive.
    """
    n = len(falling)
    gaps, widest = np.zeros(n), 0.0
    for place in range(n - 1):
        if place + 1 < tier_end[place]:
            gaps[place] = falling[place] / 2 - falling[place + 1] / 2  # halves cannot overflow
            widest = max(widest, gaps[place])
    if widest == 0:
        return gaps

    positive, tiny = 0, 0
    for place in range(n):
        gaps[place] /= widest
        positive += gaps[place] > 0
        tiny += 0 < gaps[place] < 1 / DECISIVE
    if 2 * tiny >= positive:
        _narrow_decisive_gaps(gaps, positive)

    scaled = gaps
    for place in range(n - 2, -1, -1):
        scaled[place] += scaled[place + 1]
    per_span = 1 / scaled[0]
    for place in range(n):
        scaled[place] *= per_span
    return scaled


@step()
def _narrow_decisive_gaps(gaps: Floats, positive: int) -> None:
    """Shrink each decisive gap, and the wider ones with it.

    Only the wider half of the gaps can be decisive: the narrowest are often mere near-ties.
    """
    widest_first = best_first(gaps)
    decisive = np.zeros(len(gaps), np.int64)
    count, narrower = 0, 0.0
    for index in range(positive - 1, -1, -1):
        gap = gaps[widest_first[index]]
        decisive[index] = 2 * (index + 1) <= positive and gap > DECISIVE * narrower
        count += decisive[index]
        narrower += gap

    factor = min(DECISIVE, RESOLUTION ** (-1 / max(count, 1)))
    old_unit, new_unit, narrower = gaps[widest_first[positive - 1]], 1.0, 0.0
    for index in range(positive - 1, -1, -1):
        place = widest_first[index]
        if decisive[index]:
            old_unit, new_unit = gaps[place], factor * narrower
        gaps[place] = gaps[place] / old_unit * new_unit
        narrower += gaps[place]
