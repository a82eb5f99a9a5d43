"""The estimators. LightGBM is imported only by those that use it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, Self

import msgspec
import numpy as np
import pandas as pd

from indexer.errors import EvenrankError
from reranker.core.measures import Floats
from reranker.features import Provenance
from reranker.models import Linear
from reranker.training.datasets.columns import (
    Columns,
    old_order,
    other_columns,
    sample,
    suspect_features,
)
from reranker.training.datasets.judgments import Judgments
from reranker.training.datasets.lists import Lists, SampleWeight
from reranker.training.datasets.prepare import TrainingData, as_list
from reranker.training.estimator import Estimator, only_for
from reranker.training.exposure import Exposure
from reranker.training.learner import NewLearner, Scorer
from reranker.training.linear.weights import LinearLearner
from reranker.training.loss import Gamma
from reranker.training.trees.objectives import DeltrObjective, LambdaRank, Objective
from reranker.training.trees.settings import checked_settings

_BOOSTER_SCORE = "the booster's score"


@dataclass(kw_only=True, eq=False)
class DELTR(Estimator):
    """A linear score, trained on the listwise loss with a penalty for unequal exposure.

    With `gamma=0` it is ListNet. `Estimator` describes the other settings and the methods.

    Args:
        feature_model: make a LambdaMART score one more feature.
    """

    feature_model: bool = False

    _method = "DELTR"
    _gamma_precision = 1.05

    def check_settings(self) -> None:
        super().check_settings()
        if self.tree_settings and not self.feature_model:
            raise EvenrankError(
                "Linear DELTR has no trees to set. Use --method lightgbm, or --feature-model."
            )

    def _learners(self, data: TrainingData) -> NewLearner:
        if not self.feature_model:
            return partial(LinearLearner, data)
        from reranker.training.trees.stacking import stacked_learners

        return stacked_learners(data, checked_settings(self.tree_settings), self.random_state)


@dataclass(kw_only=True, eq=False)
class BoostedDELTR(Estimator):
    """Trees boosted by LightGBM on the DELTR loss. `Estimator` describes the settings."""

    _method = "Boosted DELTR"
    _gamma_precision = 2.1  # each trial grows a forest

    def _learners(self, data: TrainingData) -> NewLearner:
        return _tree_learners(self, data, DeltrObjective())


@dataclass(kw_only=True, eq=False)
class _WithoutPenalty(Estimator):
    gamma: float | Literal["auto"] = field(default=0.0, init=False, repr=False)
    colorblind: bool = field(default=True, init=False, repr=False)
    target: float = field(default=1.0, init=False, repr=False)


@dataclass(kw_only=True, eq=False)
class LambdaMART(_WithoutPenalty):
    """LightGBM's ranker. It never reads groups; `protected` only chooses what is reported.

    `Estimator` describes the settings. It has no `gamma`, `colorblind` or `target`.
    """

    _method = "LambdaMART"

    def _learners(self, data: TrainingData) -> NewLearner:
        return _tree_learners(self, data, LambdaRank(data.encoding.labels))


@dataclass(kw_only=True, eq=False)
class ImportedBooster(_WithoutPenalty):
    """A LightGBM booster that is already trained. `fit` keeps its scores and adds a calibration.

    Fit it on judged rows that the booster was not trained on.

    Args:
        booster: a file from `save_model`, a `lightgbm.Booster`, or a fitted `LGBMRanker`.
        features: the table's name for each of the booster's columns, in order, if they differ.
    """

    booster: Any
    tree_settings: Mapping[str, float] | None = field(default=None, init=False, repr=False)

    _method = "Imported LightGBM booster"

    def named_features(self) -> list[str]:
        from reranker.training.trees.importing import SavedBooster

        booster = SavedBooster(self.booster)
        return as_list(self.features) or (booster.names if booster.is_named else [])

    def _fit_table(
        self, table: pd.DataFrame, weights: SampleWeight, provenance: Provenance
    ) -> Self:
        from reranker.training.trees.importing import SavedBooster

        rows = sample(table)
        model, importances = SavedBooster(self.booster).translate(rows, as_list(self.features))
        names = model.feature_names
        columns = Columns(
            [_BOOSTER_SCORE],
            left_out=dict.fromkeys(other_columns(table, names), "the booster does not use it"),
            suspect=suspect_features(rows, names, provenance),
            old_order=old_order(rows),
        )
        scores = pd.Series(model.predict(model.features_of(table)), table.index)
        scored = pd.concat([table, scores.rename(_BOOSTER_SCORE)], axis=1)
        # A model of that one feature gets the calibration and the figures that the booster needs.
        self._fit_columns(scored, columns, weights, provenance)
        self.model_ = msgspec.structs.replace(
            model,
            training=self.model_.training,
            calibration=self.model_.calibration,
            provenance=only_for(provenance, names),
        )
        self.report_ = replace(
            self.report_, weights={}, importances=importances, trees=len(model.trees), imported=True
        )
        return self

    def _learners(self, data: TrainingData) -> NewLearner:
        return lambda use: _GivenScores(data)


class _GivenScores:
    """Learns nothing, so that every row counts as held out."""

    def __init__(self, data: TrainingData) -> None:
        self.held_out = Judgments.join(data.parts.collect(data.encoding.judgments))
        self._scores = np.concatenate(data.parts.collect(Lists.input, _BOOSTER_SCORE))

    def evaluate(
        self, gamma: Gamma, attention: Floats, raises: Floats | None = None
    ) -> tuple[Floats, Exposure]:
        return self._scores, Exposure.of(self._scores, self.held_out, attention)

    def lifts(self, gamma: Gamma) -> Floats:
        return np.zeros(0)

    def fit(self, gamma: Gamma) -> Scorer:
        return Scorer(Linear(weights=(1.0,), means=(0.0,), scales=(1.0,)))


def _tree_learners(estimator: Estimator, data: TrainingData, objective: Objective) -> NewLearner:
    from reranker.training.trees.boosting import TreeLearner

    settings = checked_settings(estimator.tree_settings)
    return partial(TreeLearner, data, objective, settings, estimator.random_state)
