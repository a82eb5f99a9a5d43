"""What an estimator asks of a method of training."""

from dataclasses import dataclass
from typing import Protocol

from reranker.core.measures import Floats
from reranker.models import Linear, Tree
from reranker.training.datasets.judgments import Judgments
from reranker.training.loss import Gamma


@dataclass(frozen=True)
class Scorer:
    linear: Linear | None = None
    trees: tuple[Tree, ...] = ()
    importances: tuple[float, ...] = ()  # each input's share of the trees' gain
    tree_weight: float | None = None  # where the trees' score is a feature; already in the leaves


class Learner(Protocol):
    held_out: Judgments

    def held_out_scores(self, gamma: Gamma) -> Floats:
        """Score each held-out row with a model that was trained without its fold."""

    def fit(self, gamma: Gamma) -> Scorer:
        """Train on every row, at a γ that `held_out_scores` has seen."""
