"""What an estimator asks of a method of training."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from reranker.core.measures import Floats
from reranker.models import Linear, Tree
from reranker.training.datasets.judgments import Judgments
from reranker.training.datasets.parts import Parts


@dataclass(frozen=True)
class Scorer:
    linear: Linear | None = None
    trees: tuple[Tree, ...] = ()
    importances: tuple[float, ...] = ()  # each input's share of the trees' gain
    tree_weight: float | None = None  # where the trees' score is a feature; already in the leaves


@dataclass(frozen=True)
class Scored:
    scores: Floats
    judgments: Judgments


@dataclass(frozen=True)
class Fit:
    """Models that were each trained without one fold."""

    scores: Floats  # of the held-out rows
    measured: Parts[Scored]  # the rows on which exposure is measured
    finish: Callable[[], Scorer]  # trains the same model on every row


class Learner(Protocol):
    held_out: Judgments

    def fit(self, costs: Floats) -> Fit:
        """`costs` are from `Groups.exposure_costs`."""
