"""What every estimator does: prepare the data, settle γ, train, calibrate and report."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
from msgspec import UNSET
from msgspec.structs import replace
from numpy.typing import ArrayLike

from indexer.errors import EvenrankError, did_you_mean
from reranker.core.measures import Floats
from reranker.core.policy import position_weights, read_attention
from reranker.features import Provenance
from reranker.models import Model
from reranker.tables import AnyFrame, group_values, standardize
from reranker.training.calibrate import calibrate
from reranker.training.datasets.columns import Columns, choose_columns
from reranker.training.datasets.judgments import Judgments
from reranker.training.datasets.lists import Lists, SampleWeight, judged_lists
from reranker.training.datasets.parts import LocalParts, Parts
from reranker.training.datasets.prepare import TrainingData, as_list, describe, labelled
from reranker.training.gamma.choice import Choice, GammaChooser
from reranker.training.gamma.trials import mean_ndcg
from reranker.training.learner import NewLearner
from reranker.training.report import Report, make_report
from reranker.training.trees.settings import checked_settings

log = logging.getLogger(__name__)

ROWS_PER_PART = 2**16
MAX_GAMMA = 1e15


@dataclass(kw_only=True, eq=False)
class Estimator(ABC):
    """A way to train a ranking model, with scikit-learn's conventions.

    Args:
        protected: the groups to protect. None protects whichever trail.
        gamma: the weight of the exposure penalty, or "auto" for the smallest that meets `target`.
        colorblind: groups shape the loss, but the score never reads them.
        target: the exposure ratio that "auto" aims for.
        depth: the ranks that count in that ratio. "auto" is the depth that is served by default,
            or the whole list for a few long lists. None is the whole list.
        attention: the attention of each rank, as `FairExposure` takes it, or the name of a file
            from `evenrank clicks --propensities`.
        features: the columns to learn from. None is every one that is safe to use.
        tree_settings: settings of LightGBM, such as {"num_leaves": 31}.
        random_state: decides which queries are held out, and how trees sample.

    Attributes:
        model_: the trained `Model`.
        gamma_: its γ; the largest, if each group has its own.
        report_: what training saw. Print it.
    """

    protected: Sequence[str] | None = None
    gamma: float | Literal["auto"] = "auto"
    colorblind: bool = False
    target: float = 0.99
    depth: int | Literal["auto", "all"] | None = "auto"
    attention: str | Sequence[float] | None = None
    features: Sequence[str] | None = None
    tree_settings: Mapping[str, float] | None = None
    random_state: int = 0

    model_: Model = field(init=False, repr=False)
    gamma_: float = field(init=False, repr=False)
    report_: Report = field(init=False, repr=False)

    _method: ClassVar[str]
    _gamma_precision: ClassVar[float]

    @abstractmethod
    def _learners(self, data: TrainingData) -> NewLearner: ...

    def fit(
        self,
        frame: AnyFrame,
        y: AnyFrame | ArrayLike | None = None,
        *,
        qrels: AnyFrame | None = None,
        sample_weight: SampleWeight = None,
        provenance: Provenance | None = None,
    ) -> Self:
        """Train, and set `model_`, `gamma_` and `report_`.

        Args:
            frame: a pandas or polars table with `qid`, `docno`, features and any groups.
            y: one label per row, or `qrels`. None takes the table's `label` column.
            qrels: a table of `qid`, `docno` and `label`.
            sample_weight: how much each query counts: a dict by `qid`, or one number per row
                that is the same throughout a query.
            provenance: the features' definitions, which the model carries to the proxy. Tables
                from a `Retriever` or `click_table` bring their own.

        Returns:
            This estimator.
        """
        self.check_settings()
        own = Provenance.of(frame)  # type: ignore[arg-type]
        given = provenance or own
        provenance = replace(given, shown_only=given.shown_only or own.shown_only)
        table = labelled(frame, y if qrels is None else qrels, self.named_features())
        return self._fit_table(table, sample_weight, provenance)

    def predict(self, frame: AnyFrame) -> Floats:
        """Score a table's rows.

        Args:
            frame: a table with the model's features, and groups if it reads them.

        Returns:
            One score per row, in the rows' order. Higher is better.
        """
        model = self._fitted()
        table = standardize(frame, require=(), features=model.feature_names)
        groups: Any = group_values(table)
        return model.predict(model.features_of(table), groups)

    def score(
        self,
        frame: AnyFrame,
        y: AnyFrame | ArrayLike | None = None,
        *,
        sample_weight: SampleWeight = None,
    ) -> float:
        """How well the model ranks a judged table, whose arguments are those of `fit`.

        Returns:
            The mean nDCG@10 over the queries that have a relevant row.
        """
        table = labelled(frame, y, self._fitted().feature_names)
        lists = judged_lists(table, Columns([]), self.random_state, sample_weight)
        labels = lists.labels - lists.labels.min(initial=0)
        no_groups, no_folds = np.empty((0, len(lists)), np.int8), np.zeros(len(lists), np.int32)
        judgments = Judgments(lists.offsets, labels, labels, no_groups, no_folds, lists.weights)
        return mean_ndcg(self.predict(table)[lists.rows], judgments)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The settings, by name."""
        return {item.name: getattr(self, item.name) for item in fields(self) if item.init}

    def set_params(self, **settings: Any) -> Self:
        """Change settings by name, and return this estimator."""
        known = self.get_params()
        for name, value in settings.items():
            if name not in known:
                raise EvenrankError(f"There is no setting {name!r}.{did_you_mean(name, known)}")
            setattr(self, name, value)
        return self

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, Tags, TargetTags  # only scikit-learn calls this

        inputs = InputTags(allow_nan=True, categorical=True, string=True)
        return Tags(estimator_type=None, target_tags=TargetTags(required=False), input_tags=inputs)

    def named_features(self) -> list[str]:
        """The columns that must be read as features, even if one is called `rating`."""
        return as_list(self.features)

    def check_settings(self) -> None:
        if self.gamma != "auto" and not _between(self.gamma, 0, MAX_GAMMA):
            raise EvenrankError(
                f"gamma must be 'auto' or a number from 0 to {MAX_GAMMA:g}, not {self.gamma!r}."
            )
        if not _between(self.target, 0, 1):
            raise EvenrankError(f"target must be a ratio from 0 to 1, not {self.target!r}.")
        self._attention(1, whole_lists=False)
        checked_settings(self.tree_settings)

    def fit_parts(self, parts: Parts[Lists], columns: Columns, provenance: Provenance) -> Self:
        """Train on data that is already in parts, here or on a cluster."""
        needs_groups = not (self.gamma == 0 and (self.colorblind or not self.protected))
        data = describe(parts, columns, as_list(self.protected), needs_groups)
        attention = self._attention(data.summary.longest_list, data.summary.has_few_long_lists)
        choice, target = self._choose_gamma(data, attention, provenance)
        held_out, features = choice.learner.held_out, data.encoding.feature_names
        self.gamma_ = choice.chosen.largest_gamma
        self.model_ = Model(
            training=self._record(data, choice),
            feature_names=features,
            category_inputs=data.encoding.category_inputs,
            group_inputs=data.encoding.group_inputs(choice.use),
            provenance=only_for(provenance, features),
            linear=choice.scorer.linear,
            trees=choice.scorer.trees,
            calibration=calibrate(choice.scores, held_out.labels, held_out.weights),
        )
        self.report_ = make_report(self._method, self.model_, data, choice, target, attention)
        return self

    def _fit_table(
        self, table: pd.DataFrame, weights: SampleWeight, provenance: Provenance
    ) -> Self:
        columns = choose_columns(table, self.named_features(), provenance)
        return self._fit_columns(table, columns, weights, provenance)

    def _fit_columns(
        self, table: pd.DataFrame, columns: Columns, weights: SampleWeight, provenance: Provenance
    ) -> Self:
        parts = judged_lists(table, columns, self.random_state, weights).split(ROWS_PER_PART)
        return self.fit_parts(LocalParts(parts), columns, provenance)

    def _fitted(self) -> Model:
        if not hasattr(self, "model_"):
            raise EvenrankError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        return self.model_

    def _attention(self, ranks: int, whole_lists: bool) -> Floats:
        """The attention of those of the first `ranks` ranks that count as seen."""
        whole = self.depth == "all" or (whole_lists and self.depth == "auto")
        depth: Any = None if whole else self.depth
        given: Any = self.attention
        return np.trim_zeros(position_weights(read_attention(given), ranks, depth), "b")

    def _choose_gamma(
        self, data: TrainingData, attention: Floats, provenance: Provenance
    ) -> tuple[Choice, float | None]:
        """The choice, and the target that it aimed for, if any."""
        if self.gamma not in ("auto", 0) and not data.encoding.protected:
            raise EvenrankError(
                f"γ = {self.gamma:g} needs two or more groups, and the table has fewer. "
                "Name its group column with --group, or train with --gamma 0."
            )
        chooser = GammaChooser(self._learners(data), data, attention, self.colorblind)
        if self.gamma != "auto":
            return chooser.stated(float(self.gamma)), None
        if provenance.shown_only and not data.encoding.singles_out:
            # Of a group that was seldom shown, only the best got through, so it can look favoured.
            log.info(
                "A table of shown results cannot tell which group is behind, so γ is 0 and the "
                "model reads no group. To lift one, name it with --protected."
            )
            return chooser.stated(0.0), None
        return chooser.auto(self.target, self._gamma_precision), self.target

    def _record(self, data: TrainingData, choice: Choice) -> dict[str, Any]:
        chosen = choice.chosen
        ndcg = None if math.isnan(chosen.ndcg) else round(chosen.ndcg, 4)
        ratios = {g: round(ratio, 4) for g, ratio in chosen.ratios.items() if ratio < math.inf}
        record = {
            "method": self._method,
            "gamma": list(chosen.gamma) if isinstance(chosen.gamma, tuple) else chosen.gamma,
            "protected": data.encoding.group_names,
            "rows": data.summary.rows,
            "queries": len(data.summary.keys),
            f"held_out_ndcg_at_{chosen.ndcg_depth}": ndcg,
            "held_out_exposure_ratios": ratios,
        }
        if self.tree_settings:
            record["tree_settings"] = checked_settings(self.tree_settings)
        return record


def only_for(provenance: Provenance, features: Sequence[str]) -> Provenance:
    """What `provenance` says of these features."""
    definitions = {name: one for name, one in provenance.definitions.items() if name in features}
    categories = [name for name in provenance.categories or () if name in features]
    return replace(
        provenance, definitions=definitions, categories=categories or UNSET, attention=UNSET
    )


def _between(value: object, low: float, high: float) -> bool:
    return isinstance(value, Real) and low <= float(value) <= high
