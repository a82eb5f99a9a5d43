"""Turn counts into labels by inverse propensity."""

import numpy as np
from numpy.typing import NDArray

from reranker.clicks.tally import Cells

DEFAULT_CLIP = 0.02
# One click on a document that was hardly seen is mostly luck, and under a softmax it would rule
# its query. Cutting at the typical rate itself would undo the correction on a sparse log.
LUCK = 2.0  # the most that one click is worth, in typical rates
MAX_LABEL = 10.0


def corrected_labels(
    cells: Cells, attention: NDArray[np.float64], clip: float
) -> NDArray[np.float64]:
    """Each pair's gain for each time that it was seen, on the scale of graded judgments.

    One factor scales all labels, so ratios hold. It puts the typical clicked document at 1,
    however rare clicks are, unless that would lift another above `MAX_LABEL`.
    """
    seen = np.maximum(attention, clip)[cells.position - 1]
    looks, squares, clicks, gain = (
        np.bincount(cells.pair, weights)
        for weights in (cells.shown * seen, cells.shown * seen**2, cells.clicks, cells.gain)
    )
    # How often a clicked document is clicked again, per further look. Unlike the mean rate of
    # clicked documents, this is not inflated by those that were shown only once or twice.
    again = (clicks * (clicks - 1) / looks).sum()
    chances = (clicks * (1 - squares / looks**2)).sum()
    typical = min(1.0, (again + 1) / (chances + 1))

    # Luck seldom repeats, so the limit rises fast with further clicks, up to what is possible.
    highest_rate = LUCK * np.minimum(1, typical * np.maximum(clicks, 1) ** 2)
    relevance = gain / np.maximum(looks, clicks / highest_rate)
    unit = max(typical * gain.sum() / clicks.sum(), relevance.max() / MAX_LABEL)
    # Rounding hides the order of summation, so that equal records give equal labels.
    return np.asarray(np.round(relevance / unit, 12), np.float64)
