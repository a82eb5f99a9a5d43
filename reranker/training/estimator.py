"""What every estimator does: prepare the data, settle γ, train, calibrate and report."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any, ClassVar, Literal, Self

import pandas as pd
from msgspec.structs import replace

from indexer.errors import EvenrankError, did_you_mean
from reranker.core.measures import Floats
from reranker.features import Provenance
from reranker.models import Model
from reranker.training.calibrate import calibrate
from reranker.training.datasets.lists import Lists, judged_lists
from reranker.training.datasets.parts import LocalParts, Parts
from reranker.training.datasets.prepare import TrainingData, describe, labelled, with_features
from reranker.training.gamma.search import search_gamma
from reranker.training.gamma.trials import Trial, measure
from reranker.training.learner import Learner, Scorer
from reranker.training.loss import Gamma
from reranker.training.report import Report, gamma_text

log = logging.getLogger(__name__)

ROWS_PER_PART = 2**16
MAX_GAMMA = 1e15


@dataclass(kw_only=True, eq=False)
class Estimator(ABC):
    """Settings are keywords; `fit` leaves `model_`, `gamma_` and `report_`."""

    protected: Sequence[str] | None = None  # None protects every group against the rest
    gamma: float | Literal["auto"] = "auto"
    colorblind: bool = False  # groups shape the loss, but the score never reads them
    target: float = 0.99  # the exposure ratio that "auto" aims for
    depth: int | None = None  # ranks that count in that ratio; None is the whole list
    features: Sequence[str] | None = None  # None is every numeric column
    random_state: int = 0  # decides which queries are held out

    model_: Model = field(init=False, repr=False)
    gamma_: float = field(init=False, repr=False)  # the largest, if each group has its own
    report_: Report = field(init=False, repr=False)

    _method: ClassVar[str]
    _gamma_precision: ClassVar[float]

    @abstractmethod
    def _learner(self, data: TrainingData) -> Learner: ...

    def fit(
        self,
        frame: pd.DataFrame,
        qrels: pd.DataFrame | None = None,
        *,
        provenance: Provenance | None = None,
    ) -> Self:
        """Train on a table with a `label` column, or with labels from `qrels`.

        `provenance` holds the features' definitions, which the model then carries to the proxy.
        Tables from a `Retriever` or `click_table` bring their own.
        """
        self.check_settings()
        own = Provenance.of(frame)
        given = provenance or own
        provenance = replace(given, shown_only=given.shown_only or own.shown_only)
        frame = labelled(frame, qrels, self.features)
        if frame.empty:
            raise EvenrankError("The table has no rows. Give one for each query and document.")
        frame, features = with_features(frame, self.features)
        parts = judged_lists(frame, features, self.random_state).split(ROWS_PER_PART)
        return self.fit_parts(LocalParts(parts), features, provenance)

    def fit_parts(
        self, parts: Parts[Lists], features: Sequence[str], provenance: Provenance | None = None
    ) -> Self:
        """Train on data that is already in parts, here or on a cluster."""
        self.check_settings()
        needs_groups = not (self.colorblind and self.gamma == 0)
        data = describe(parts, features, self.protected, needs_groups)
        if self.gamma not in ("auto", 0) and not data.encoding.protected:
            raise EvenrankError(
                f"γ = {self.gamma:g} needs two or more groups, and the table has fewer. "
                "Name its group column with --group, or train with --gamma 0."
            )
        learner = self._learner(data)
        provenance = provenance or Provenance()
        gamma = self._gamma_for(provenance)
        trials, chosen, scores = self._try_gammas(learner, data, gamma)
        scorer = learner.fit(chosen.gamma)
        self.gamma_ = chosen.largest_gamma
        self.model_ = Model(
            training=self._record(data, chosen),
            feature_names=tuple(features),
            group_inputs=() if self.colorblind else data.encoding.protected,
            provenance=replace(
                provenance,
                definitions={n: d for n, d in provenance.definitions.items() if n in features},
            ),
            linear=scorer.linear,
            trees=scorer.trees,
            calibration=calibrate(scores, learner.held_out.labels),
        )
        self.report_ = self._report(data, scorer, trials, chosen, len(scores), gamma == "auto")
        return self

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self) if item.init}

    def set_params(self, **settings: Any) -> Self:
        for name, value in settings.items():
            if name not in (known := self.get_params()):
                raise EvenrankError(f"There is no setting {name!r}.{did_you_mean(name, known)}")
            setattr(self, name, value)
        return self

    def check_settings(self) -> None:
        if self.gamma != "auto" and not _between(self.gamma, 0, MAX_GAMMA):
            raise EvenrankError(
                f"gamma must be 'auto' or a number from 0 to {MAX_GAMMA:g}, not {self.gamma!r}."
            )
        if not _between(self.target, 0, 1):
            raise EvenrankError(f"target must be a ratio from 0 to 1, not {self.target!r}.")
        if self.depth is not None and not _between(self.depth, 1, math.inf):
            raise EvenrankError(f"depth must be 1 or more, or None, not {self.depth!r}.")

    def _gamma_for(self, provenance: Provenance) -> float | str:
        if self.gamma == "auto" and provenance.shown_only and not self.protected:
            # Of a group that was seldom shown, only the best got through, so it can look favoured.
            log.info(
                "A table of shown results cannot tell which group is behind, so γ is 0. "
                "To penalise a gap, name that group with --protected."
            )
            return 0.0
        return self.gamma

    def _try_gammas(
        self, learner: Learner, data: TrainingData, setting: float | str
    ) -> tuple[list[Trial], Trial, Floats]:
        """Every trial, the chosen one, and its held-out scores."""
        trials, scores, groups = [], {}, data.encoding.group_names

        def run(gamma: Gamma) -> Trial:
            scores[gamma] = learner.held_out_scores(gamma)
            trial = measure(gamma, scores[gamma], learner.held_out, groups, self.depth)
            if setting == "auto" and trial.ratios:
                log.info("Tried γ = %s: exposure ratio %.3f", gamma_text(gamma), trial.ratio)
            trials.append(trial)
            return trial

        if setting == "auto":
            list_length = data.summary.rows / len(data.summary.keys)
            chosen = search_gamma(run, groups, self.target, list_length, self._gamma_precision)
        else:
            chosen = run(float(setting))
        return trials, chosen, scores[chosen.gamma]

    def _record(self, data: TrainingData, chosen: Trial) -> dict[str, Any]:
        ndcg = None if math.isnan(chosen.ndcg) else round(chosen.ndcg, 4)
        return {
            "method": self._method,
            "gamma": list(chosen.gamma) if isinstance(chosen.gamma, tuple) else chosen.gamma,
            "protected": data.encoding.group_names,
            "rows": data.summary.rows,
            "queries": len(data.summary.keys),
            f"held_out_ndcg_at_{chosen.ndcg_depth}": ndcg,
            "held_out_exposure_ratios": {g: round(ratio, 4) for g, ratio in chosen.ratios.items()},
        }

    def _report(
        self,
        data: TrainingData,
        scorer: Scorer,
        trials: list[Trial],
        chosen: Trial,
        held_out: int,
        searched: bool,
    ) -> Report:
        names = self.model_.input_names
        weights = dict(zip(names, scorer.linear.weights, strict=True)) if scorer.linear else {}
        if scorer.tree_weight is not None:
            weights["(LambdaMART score)"] = scorer.tree_weight
        shared = [trial for trial in trials if not isinstance(trial.gamma, tuple)]
        separate = trials[len(shared) :]
        return Report(
            method=self._method,
            rows=data.summary.rows,
            queries=len(data.summary.keys),
            unjudged=data.summary.unjudged,
            held_out_rows=held_out,
            groups=tuple(data.encoding.group_names),
            trials=(*sorted(shared, key=lambda trial: trial.largest_gamma), *separate),
            chosen=chosen,
            target=self.target if searched else None,
            depth=self.depth,
            weights=weights,
            importances=dict(zip(names, scorer.importances, strict=False)),
            trees=len(scorer.trees),
        )


def _between(value: object, low: float, high: float) -> bool:
    return isinstance(value, Real) and low <= float(value) <= high
