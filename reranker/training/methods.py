"""The estimators. LightGBM is imported only by those that use it."""

from dataclasses import dataclass, field
from typing import Literal

from reranker.training.datasets.prepare import TrainingData
from reranker.training.estimator import Estimator
from reranker.training.learner import Learner
from reranker.training.linear.weights import LinearLearner


@dataclass(kw_only=True, eq=False)
class DELTR(Estimator):
    """A linear score, trained on the listwise loss with a penalty for unequal exposure.

    With `gamma=0` it is ListNet. With `feature_model`, a LambdaMART score is one more feature.
    """

    feature_model: bool = False

    _method = "DELTR"
    _gamma_precision = 1.05

    def _learner(self, data: TrainingData) -> Learner:
        if self.feature_model:
            from reranker.training.trees.stacking import StackedLearner

            return StackedLearner(data, not self.colorblind, self.random_state)
        return LinearLearner(data, not self.colorblind)


@dataclass(kw_only=True, eq=False)
class BoostedDELTR(Estimator):
    """Trees boosted by LightGBM on the DELTR loss."""

    _method = "Boosted DELTR"
    _gamma_precision = 2.1  # each trial grows a forest

    def _learner(self, data: TrainingData) -> Learner:
        from reranker.training.trees.boosting import TreeLearner
        from reranker.training.trees.objectives import DeltrObjective

        return TreeLearner(data, DeltrObjective(), not self.colorblind, self.random_state)


@dataclass(kw_only=True, eq=False)
class LambdaMART(Estimator):
    """LightGBM's ranker. It never reads groups; `protected` only chooses what is reported."""

    gamma: float | Literal["auto"] = field(default=0.0, init=False, repr=False)
    colorblind: bool = field(default=True, init=False, repr=False)
    target: float = field(default=1.0, init=False, repr=False)

    _method = "LambdaMART"

    def _learner(self, data: TrainingData) -> Learner:
        from reranker.training.trees.boosting import TreeLearner
        from reranker.training.trees.objectives import LambdaRank

        return TreeLearner(data, LambdaRank(data.encoding.labels), False, self.random_state)
