"""One configured index, ready to rank: its model, its policy, and the features they need."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from indexer.errors import EvenrankError
from reranker.config import IndexSettings
from reranker.core.candidates import Candidates
from reranker.core.distribution import RankingDistribution
from reranker.fairness import make_policy
from reranker.features import ENGINE_SCORE, Definition
from reranker.models import load_model
from reranker.pipeline import Reranker

RELEVANCE = "label"  # no feature can have this name
ENGINE_RELEVANCE = ("score", "_score")


@dataclass(slots=True)
class Ranked:
    """One window and the order drawn for it."""

    candidates: Candidates
    plan: RankingDistribution
    order: NDArray[np.int64]
    probability: float
    draw: str
    status: str
    reason: str | None
    shares: Any  # counted for this search, if any were
    ids: list[str] | None = None  # fetched only for the log and for explanations

    @property
    def header(self) -> str:
        return f"{self.status}; reason={self.reason}" if self.reason else self.status


class FairIndex:
    def __init__(self, name: str, settings: IndexSettings, logged: bool) -> None:
        self.name, self.settings, self.logged = name, settings, logged
        self.policy_options = settings.options
        self.policy = make_policy(**self.policy_options)
        self.model = load_model(settings.model) if settings.model else None
        self.reranker = Reranker(self.model, self.policy)
        self.model_features = self._model_features()
        # The log holds every configured feature, so that the next model can learn from them.
        self.features = {**(settings.features if logged else {}), **self.model_features}
        self._check_relevance()
        if settings.relevance not in (None, *ENGINE_RELEVANCE):
            self.features[RELEVANCE] = {"field": settings.relevance}
        self._warm_up()

    @property
    def reorders(self) -> bool:
        return bool(self.model or self.policy or self.settings.relevance)

    def rank(self, candidates: Candidates, draw: str, shares: Any = None) -> Ranked:
        scored = candidates
        if RELEVANCE in candidates.features:
            features = dict(candidates.features)
            scored = replace(candidates, scores=np.nan_to_num(features.pop(RELEVANCE)))
            candidates = replace(candidates, features=features)
        plan = self.reranker.plan(scored, shares)
        order, probability = plan.draw(int(draw, 16))
        status, reason = (plan.status, None) if self.policy else ("skipped", "no_constraint")
        return Ranked(candidates, plan, order, probability, draw, status, reason, shares)

    def report(self, ranked: Ranked, explain: bool) -> dict[str, Any]:
        """`ext.evenrank`. Groups and features appear only in an explanation."""
        report: dict[str, Any] = {"status": ranked.status, "draw": ranked.draw}
        if ranked.reason:
            report["reason"] = ranked.reason
        if self.model:
            report["model"] = self.model.version
        if explain:
            report["explain"] = self._explanation(ranked)
        return report

    def _explanation(self, ranked: Ranked) -> dict[str, Any]:
        candidates, plan = ranked.candidates, ranked.plan
        scores, _ = self.reranker.utilities(candidates)
        return {
            "window": [
                {
                    "id": docno,
                    "groups": {name: values[at] for name, values in candidates.groups.items()},
                    "features": {name: float(v[at]) for name, v in candidates.features.items()},
                    "score": float(scores[at]),
                    "utility": float(plan.utilities[at]),
                    "exposure": float(plan.exposure[at]),
                }
                for at, docno in enumerate(ranked.ids or ())
            ],
            "rankings": plan.rankings.tolist(),
            "weights": plan.weights.tolist(),
            "drawn": ranked.order.tolist(),
            "cost_of_fairness": float(plan.cost_of_fairness),
            "shortfall": float(plan.shortfall),
            "missing_groups": list(plan.missing_groups),
        }

    def _model_features(self) -> dict[str, Definition]:
        if self.model is None:
            return {}
        features = {}
        for name in self.model.feature_names:
            trained = self.model.provenance.definitions.get(name)
            configured = self.settings.features.get(name)
            if trained and configured and trained != configured:
                raise EvenrankError(
                    f"The feature {name!r} has changed since {self.settings.model} was trained. "
                    "Give the new definition a new name, or build the table and train again."
                )
            if definition := trained or configured:
                features[name] = definition
            elif name != ENGINE_SCORE:
                raise EvenrankError(
                    f"{self.settings.model} needs the feature {name!r}, which has no definition. "
                    f"Add it under [indices.{self.name}.features]."
                )
        return features

    def _check_relevance(self) -> None:
        if self.model and self.settings.relevance:
            raise EvenrankError("`model` and `relevance` both say what is relevant. Keep one.")
        if (
            self.policy
            and self.policy.needs_relevance
            and not (self.model or self.settings.relevance)
        ):
            raise EvenrankError(
                f"{self.settings.constraint} shares exposure by relevance, and an engine's score "
                'is not proportional to it. Set `model`, or `relevance = "FIELD"`, or, if your '
                'scores are calibrated, `relevance = "score"`.'
            )

    def _warm_up(self) -> None:
        """Compile the kernels now, so that no search waits for them."""
        scores = np.linspace(2.0, 1.0, 12)
        features = dict.fromkeys([ENGINE_SCORE, *self.features], scores)
        shares = self.policy_options["shares"] or {}
        named = [*map(str, self.settings.protected or ()), *shares, "a", "b", "c"]
        for count in (1, 2, 3):
            labels = [named[at * count // len(scores)] for at in range(len(scores))]
            groups = dict.fromkeys(self.settings.groups, labels)
            for utilities in (scores, scores.round()):  # without ties and with them
                self.rank(Candidates(utilities, groups, features), "0").plan.exposure.sum()
