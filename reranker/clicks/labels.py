"""Turn counts into labels."""

import numpy as np
from numpy.typing import NDArray

from reranker.clicks.tally import Cells

DEFAULT_CLIP = 0.02
MAX_LABEL = 4.0


def corrected_labels(
    cells: Cells, attention: NDArray[np.float64], clip: float
) -> NDArray[np.float64]:
    seen = np.bincount(cells.pair, cells.shown * np.maximum(attention, clip)[cells.position - 1])
    gain = np.bincount(cells.pair, cells.gain)
    relevance = gain / seen
    return np.minimum(relevance / np.average(relevance, weights=gain), MAX_LABEL)
