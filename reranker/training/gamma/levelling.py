"""Set groups' lifts by the ranks that they give, where the penalty alone misses the target."""

from collections.abc import Callable

import numpy as np

from reranker.core.measures import Floats
from reranker.training.gamma.search import OVERSHOOT

MAX_STEPS = 40


def level(
    ratios_at: Callable[[Floats], Floats], lowest: Floats, target: float, unit: float
) -> Floats:
    """What to add to each group's score, so that its exposure ratio just meets `target`.

    `ratios_at` measures the ratios under such additions. None goes below `lowest`, where its group
    may stay ahead. `unit` is the spread of the scores.
    """
    raises = np.zeros(len(lowest))
    strides, last = np.full(len(lowest), unit / 4), np.zeros(len(lowest))
    best, best_miss = raises, np.inf
    for _ in range(MAX_STEPS):
        ratios = ratios_at(raises)
        short = np.nan_to_num(target - ratios).clip(0)
        over = np.nan_to_num(ratios - target - OVERSHOOT).clip(0) * (raises > lowest)
        # Where ties make ratios jump, a little over is better than a little short.
        miss = max(2 * short.max(), over.max())
        if miss < best_miss:
            best, best_miss = raises, miss
        if miss == 0:
            break
        # As in a bisection, a group that has crossed the target turns back by half as far.
        direction = np.sign(short - over)
        strides = np.where(direction * last < 0, strides / 2, strides)
        strides = np.where(direction * last > 0, strides * 1.2, strides)
        raises = np.maximum(raises + direction * strides, lowest)
        last = np.where(direction, direction, last)
    return best
