"""Put labels on a scale that a softmax, and so every trainer, can learn from."""

from dataclasses import dataclass

import numpy as np

from reranker.core.measures import Floats

# A softmax over labels further apart than this keeps only the best document.
WIDEST = 10.0
# Over mostly zeros and a few small labels it is nearly flat, and learns little about the top.
NARROWEST_SPARSE = 2.5


@dataclass(frozen=True)
class LabelScale:
    levels: Floats  # distinct labels, rising, with the lowest and the highest among them
    mostly_zero: bool

    def relevance(self, labels: Floats) -> Floats:
        """Labels as they are measured and calibrated: moved up to start at 0, if negative."""
        return labels - min(float(self.levels[0]), 0.0)

    def grades(self, labels: Floats) -> Floats:
        """Labels as trainers see them. Every rule keeps their order."""
        above, span = labels - float(self.levels[0]), float(self.levels[-1] - self.levels[0])
        if span > WIDEST:
            return np.log1p(above)
        return above * max(NARROWEST_SPARSE / span, 1) if self.mostly_zero else above

    def targets(self, labels: Floats) -> Floats:
        """The softmax of the grades, before it is divided by its sum within a query."""
        return np.exp(self.grades(labels) - self.grades(self.levels[-1:]))
