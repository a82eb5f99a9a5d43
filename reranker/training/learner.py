"""What an estimator asks of a method of training."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from reranker.core.measures import Floats
from reranker.models import Linear, Tree
from reranker.training.datasets.judgments import Judgments
from reranker.training.datasets.prepare import GroupUse
from reranker.training.exposure import Exposure
from reranker.training.loss import Gamma


@dataclass(frozen=True)
class Scorer:
    linear: Linear | None = None
    trees: tuple[Tree, ...] = ()
    importances: tuple[float, ...] = ()  # each input's share of the trees' gain
    tree_weight: float | None = None  # where the trees' score is a feature; already in the leaves

    def raised(self, raises: Floats) -> "Scorer":
        """With these amounts added to the lifts, which are the last inputs. None falls below 0."""
        assert self.linear is not None
        weights, count = np.array(self.linear.weights), len(raises)
        weights[-count:] = np.maximum(weights[-count:] + raises * self.linear.scales[-count:], 0)
        linear = Linear(tuple(weights.tolist()), self.linear.means, self.linear.scales)
        return replace(self, linear=linear)


class Learner(Protocol):
    held_out: Judgments

    def evaluate(
        self, gamma: Gamma, attention: Floats, raises: Floats | None = None
    ) -> tuple[Floats, Exposure]:
        """Each held-out row's score from a model trained without its fold, and the exposure.

        `raises` are added to the scores of the groups that the model reads.
        """

    def lifts(self, gamma: Gamma) -> Floats:
        """What each of those groups adds to a score, at a γ that `evaluate` has seen."""

    def fit(self, gamma: Gamma) -> Scorer:
        """Train on every row, at a γ that `evaluate` has seen."""


NewLearner = Callable[[GroupUse], Learner]
