"""The estimators. LightGBM is imported only by those that use it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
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
    logged_columns,
    old_order,
    other_columns,
    sample,
    suspect_features,
)
from reranker.training.datasets.judgments import Judgments
from reranker.training.datasets.lists import Lists, SampleWeight
from reranker.training.datasets.parts import LocalParts
from reranker.training.datasets.prepare import TrainingData, as_list
from reranker.training.estimator import Estimator, only_for
from reranker.training.learner import Fit, Learner, Scored, Scorer
from reranker.training.linear.weights import LinearLearner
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

    def check_settings(self) -> None:
        super().check_settings()
        if self.tree_settings and not self.feature_model:
            raise EvenrankError(
                "Linear DELTR has no trees to set. Use --method lightgbm, or --feature-model."
            )

    def _learner(self, data: TrainingData, gamma: float) -> Learner:
        if not self.feature_model:
            return LinearLearner(data, gamma)
        from reranker.training.trees.stacking import StackedLearner

        return StackedLearner(data, gamma, checked_settings(self.tree_settings), self.random_state)


@dataclass(kw_only=True, eq=False)
class BoostedDELTR(Estimator):
    """Trees boosted by LightGBM on the DELTR loss. `Estimator` describes the settings."""

    _method = "Boosted DELTR"

    def _learner(self, data: TrainingData, gamma: float) -> Learner:
        return _tree_learner(self, data, DeltrObjective(gamma))


@dataclass(kw_only=True, eq=False)
class _WithoutPenalty(Estimator):
    gamma: float | Literal["auto"] = field(default=0.0, init=False, repr=False)
    colorblind: bool = field(default=True, init=False, repr=False)
    target: float = field(default=1.0, init=False, repr=False)

    _how_to_guard = (
        "This method learns from labels alone, and cannot guard groups. Trees that can are "
        "--method deltr-lightgbm (BoostedDELTR)."
    )


@dataclass(kw_only=True, eq=False)
class LambdaMART(_WithoutPenalty):
    """LightGBM's ranker. It never reads groups, and cannot guard them.

    `Estimator` describes the settings. It has no `gamma`, `colorblind` or `target`.
    """

    _method = "LambdaMART"

    def _learner(self, data: TrainingData, gamma: float) -> Learner:
        return _tree_learner(self, data, LambdaRank(data.encoding.labels))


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
            logged=logged_columns(rows),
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

    def _learner(self, data: TrainingData, gamma: float) -> Learner:
        return _GivenScores(data)


class _GivenScores:
    """Learns nothing, so that every row counts as held out."""

    def __init__(self, data: TrainingData) -> None:
        self.held_out = Judgments.join(data.parts.collect(data.encoding.judgments))
        self._scores = np.concatenate(data.parts.collect(Lists.input, _BOOSTER_SCORE))

    def fit(self, costs: Floats) -> Fit:
        unchanged = Scorer(Linear(weights=(1.0,), means=(0.0,), scales=(1.0,)))
        measured = LocalParts([Scored(self._scores, self.held_out)])
        return Fit(self._scores, measured, lambda: unchanged)


def _tree_learner(estimator: Estimator, data: TrainingData, objective: Objective) -> Learner:
    from reranker.training.trees.boosting import TreeLearner

    settings = checked_settings(estimator.tree_settings)
    return TreeLearner(data, objective, settings, estimator.random_state)
