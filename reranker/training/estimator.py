"""What every estimator does: prepare the data, settle γ, train, calibrate and report."""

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
from reranker.core.kernels import load_cached
from reranker.core.measures import Floats
from reranker.core.policy import position_weights, read_attention
from reranker.features import Provenance
from reranker.models import Linear, Model
from reranker.tables import AnyFrame, group_values, standardize
from reranker.training.calibrate import calibrate
from reranker.training.datasets.columns import Columns, choose_columns
from reranker.training.datasets.judgments import Judgments
from reranker.training.datasets.lists import Lists, SampleWeight, judged_lists
from reranker.training.datasets.parts import LocalParts, Parts
from reranker.training.datasets.prepare import TrainingData, as_list, describe, labelled
from reranker.training.learner import Learner, Scorer
from reranker.training.report import Report, make_report
from reranker.training.search import PenaltySearch
from reranker.training.trees.settings import checked_settings
from reranker.training.trials import Trial, Trials, mean_ndcg
from reranker.training.verdict import judge

ROWS_PER_PART = 2**16
MAX_GAMMA = 1e15


@dataclass(kw_only=True, eq=False)
class Estimator(ABC):
    """A way to train a ranking model, with scikit-learn's conventions.

    Args:
        protected: the groups to raise to `target`. None raises whichever trail.
        gamma: the weight of the exposure penalty. "auto" finds a penalty, and then lifts, that
            meet `target` and leave no group further behind than in the table's own order.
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
        gamma_: its γ. Under "auto", the largest of the groups', which is on a scale of its own.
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
    _how_to_guard: ClassVar[str] = "A number for γ guards no group. Leave out --gamma."

    @abstractmethod
    def _learner(self, data: TrainingData, gamma: float) -> Learner: ...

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
        shown_only, attention = given.shown_only or own.shown_only, given.attention or own.attention
        provenance = replace(given, shown_only=shown_only, attention=attention)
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
        judgments = Judgments.without_groups(lists.offsets, labels, lists.weights)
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
        load_cached()  # since the loss is always compiled
        stated = None if self.gamma == "auto" else float(self.gamma)
        data = describe(parts, columns, as_list(self.protected), stated, self.colorblind)
        provenance = replace(provenance, shown_only=provenance.shown_only or bool(columns.logged))
        attention = self._attention(data.summary.longest_list, data.summary.has_few_long_lists)
        trials = Trials(self._learner(data, stated or 0.0), data.encoding.groups, attention)
        if stated is None:
            search = PenaltySearch(trials, self.target, self.colorblind, provenance.shown_only)
            chosen = search.run()
            obstacles, how_to_guard = search.obstacles(chosen), ""
        else:
            chosen, obstacles, how_to_guard = trials.plain(), {}, self._how_to_guard
        old_name = "logged order" if columns.old_order == "logged_rank" else "engine's order"
        unjudged = data.summary.unjudged / (data.summary.unjudged + data.summary.rows)
        verdict = judge(chosen, trials, old_name, provenance, obstacles, how_to_guard, unjudged)
        scorer = chosen.fit.finish()
        model = _model(scorer, chosen, data, provenance)
        self.gamma_ = stated or float(chosen.gammas.max(initial=0))
        self.report_ = make_report(self._method, model, scorer, data, chosen, verdict, attention)
        self.model_ = replace(model, training=self._record(self.report_))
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

    def _record(self, report: Report) -> dict[str, Any]:
        ndcg, ratios = report.chosen.ndcg, report.chosen.ratios
        record = {
            "method": self._method,
            "gamma": "auto" if self.gamma == "auto" else self.gamma_,
            "protected": list(dict.fromkeys([*report.penalised, *report.favours])),
            "rows": report.rows,
            "queries": report.queries,
            f"held_out_ndcg_at_{report.ndcg_depth}": None if math.isnan(ndcg) else round(ndcg, 4),
            "held_out_exposure_ratios": {
                group: round(ratios[group], 4)
                for group in report.shown_groups
                if ratios.get(group, math.inf) < math.inf
            },
            "verdict": " ".join(report.verdict.sentences),
        }
        if self.tree_settings:
            record["tree_settings"] = checked_settings(self.tree_settings)
        return record


def _model(scorer: Scorer, chosen: Trial, data: TrainingData, provenance: Provenance) -> Model:
    encoding, linear, lifts = data.encoding, scorer.linear, chosen.lifts[chosen.lifts > 0].tolist()
    if lifts:  # added to the trees' sum, since a split could turn a group against its members
        zeros, ones = (0.0,) * len(encoding.inputs), (1.0,) * len(encoding.inputs)
        linear = linear or Linear(zeros, zeros, ones)
        means, scales = linear.means + (0.0,) * len(lifts), linear.scales + (1.0,) * len(lifts)
        linear = Linear((*linear.weights, *lifts), means, scales)
    return Model(
        feature_names=encoding.feature_names,
        category_inputs=encoding.category_inputs,
        group_inputs=encoding.group_inputs or encoding.groups.model_inputs(chosen.lifts > 0),
        provenance=only_for(provenance, encoding.feature_names),
        linear=linear,
        trees=scorer.trees,
        calibration=calibrate(chosen.scores, chosen.held_out.labels, chosen.held_out.weights),
    )


def only_for(provenance: Provenance, features: Sequence[str]) -> Provenance:
    """What `provenance` says of these features."""
    definitions = {name: one for name, one in provenance.definitions.items() if name in features}
    categories = [name for name in provenance.categories or () if name in features]
    return replace(
        provenance, definitions=definitions, categories=categories or UNSET, attention=UNSET
    )


def _between(value: object, low: float, high: float) -> bool:
    return isinstance(value, Real) and low <= float(value) <= high
