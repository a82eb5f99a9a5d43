"""Turn counts into labels by inverse propensity."""

import numpy as np
from numpy.typing import NDArray

from reranker.clicks.tally import Cells

DEFAULT_CLIP = 0.02
# A result cannot be clicked more often than it is seen, so a higher rate is luck. Cutting at 1
# would undo the correction for documents shown once; a softmax lets anything far above 2 rule
# its query.
MAX_CLICKS_PER_LOOK = 2.0
MAX_LABEL = 4.0


def corrected_labels(
    cells: Cells, attention: NDArray[np.float64], clip: float
) -> NDArray[np.float64]:
    """Each pair's gain for each time that it was seen, on the scale of graded judgments.

    One factor scales all labels, so ratios hold. It puts the typical clicked document at 1,
    however rare clicks are, unless that would lift another above `MAX_LABEL`.
    """
    looks = np.bincount(cells.pair, cells.shown * np.maximum(attention, clip)[cells.position - 1])
    clicks = np.bincount(cells.pair, cells.clicks)
    relevance = np.bincount(cells.pair, cells.gain) / np.maximum(
        looks, clicks / MAX_CLICKS_PER_LOOK
    )
    unit = max(np.average(relevance, weights=clicks), relevance.max() / MAX_LABEL)
    # Rounding hides the order of summation, so that equal records give equal labels.
    return np.asarray(np.round(relevance / unit, 12), np.float64)
