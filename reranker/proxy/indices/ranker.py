"""One policy of an index, ready to rank: its model, its constraint, and the features they need."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from indexer.errors import EvenrankError
from reranker.config import IndexSettings
from reranker.core.candidates import Candidates
from reranker.core.distribution import Floats, RankingDistribution, seed_point
from reranker.core.dues import settle_dues
from reranker.core.groups import JOINER
from reranker.fairness import FairExposure
from reranker.features import ENGINE_SCORE, Definition
from reranker.ledger import ExposureLedger
from reranker.ledger.memory import warm_up_ledger
from reranker.ledger.shared import Numbering
from reranker.ledger.small_groups import SmallGroupBooks, band_attributes
from reranker.ledger.standing import Reading
from reranker.ledger.stores.contract import Booking
from reranker.models import load_model
from reranker.pipeline import Reranker, build_policy
from reranker.proxy.protocol.outcomes import status_header
from reranker.proxy.protocol.visit import Visit

# Fields that are read as features are, under names that no feature can have.
RELEVANCE, LISTED = "label", "rank"
# Callers of the rerank endpoint show no credentials, so they cannot touch the books of searches.
SOURCES = ("search", "rerank")
CLOCKS_DIFFER = 86_400  # seconds by which a listing's date may lie ahead, and it is still new
ENGINE_RELEVANCE = ("score", "_score")
TRACE = 1e-8  # of the largest utility: more than the solver's rounding, and less than a score's
Result = TypeVar("Result")
# One thread, since a solve cannot be stopped. Those that wait for it past their deadline never run.
_SOLVER = ThreadPoolExecutor(1, "solver")


@dataclass(slots=True)
class Gathered:
    """One search's candidates, and what else was learned with them."""

    candidates: Candidates
    shares: Any = None  # counted for this search, if any were
    preference: Sequence[int] | None = None  # among equals, from the sort's tie-breakers; 0 is best
    worth_by_rank: Floats | None = None  # for a list whose order no score explains
    retrieved: int | None = None  # if it was topped up, how many came before that
    is_large: bool = False  # too large even to size up on the event loop
    is_narrowed: bool = False  # the search's own options gave fewer hits than the window


@dataclass(slots=True)
class Ranked:
    """The order drawn for one search."""

    gathered: Gathered
    plan: RankingDistribution
    order: NDArray[np.int64]
    probability: float
    status: str
    reason: str | None
    shortfall: float
    draw: str
    from_books: dict[str, Any] = field(default_factory=dict)  # what the log adds to the policy
    booking: Callable[[int, int], Booking] | None = None  # for the positions that are served

    @property
    def candidates(self) -> Candidates:
        return self.gathered.candidates

    @property
    def header(self) -> str:
        return status_header(self.status, self.reason)


class PolicyRanker:
    def __init__(self, index: str, name: str, settings: IndexSettings, logged: bool) -> None:
        self.index, self.name, self.settings = index, name, settings
        self.policy = build_policy(settings)
        self.terms = self.policy.terms if isinstance(self.policy, ExposureLedger) else None
        self.numberings = {source: Numbering(self.terms) for source in SOURCES if self.terms}
        self.reading = self._reading()
        self.model = load_model(settings.model) if settings.model else None
        self._reranker = Reranker(self.model, self.policy)
        self.model_features = self._model_features()
        # The log holds every configured feature, so that the next model can learn from them.
        self.features = {**(settings.features if logged else {}), **self.model_features}
        self._check_relevance()
        self.names_groups = bool(settings.protected or isinstance(settings.shares, dict))
        self.needs_ids = isinstance(self.policy, ExposureLedger) and self.policy.needs_ids
        if settings.relevance not in (None, *ENGINE_RELEVANCE):
            self.features[RELEVANCE] = {"field": settings.relevance}
        if settings.newcomers and self.terms:
            self.features[LISTED] = {"field": settings.newcomers.field}
        self._warm_up()

    def note_groups(self, counts: Mapping[str, int]) -> None:
        """How many groups each attribute has in the whole index, which settles `due`."""
        if self.terms:
            self.terms.group_counts = counts
        elif isinstance(self.policy, FairExposure) and self.reading:
            self.policy.due = settle_dues(self.settings.due, counts)

    @property
    def reorders(self) -> bool:
        return bool(self.model or self.policy or self.settings.relevance)

    def score(self, gathered: Gathered) -> Floats:
        """Each candidate's utility: its rank's, its `relevance` field, the model's or its score."""
        candidates = gathered.candidates
        needs_relevance = self.policy is not None and self.policy.needs_relevance
        has_field = RELEVANCE in candidates.features
        if gathered.worth_by_rank is not None and not (has_field and needs_relevance):
            utilities = gathered.worth_by_rank
        elif has_field:
            utilities = np.nan_to_num(candidates.features[RELEVANCE])
        else:
            utilities = self._reranker.utilities(candidates)[1]
        if gathered.preference is not None:
            ahead_by = gathered.preference[-1] - np.array(gathered.preference)
            largest = np.abs(np.delete(utilities, list(candidates.pinned))).max(initial=0.0)
            utilities = utilities + ahead_by * TRACE * (largest or 1.0)
        return utilities

    async def compute(self, gathered: Gathered, work: Callable[..., Result], *given: Any) -> Result:
        """Do some work on this window: at once if that is quick, or else on a thread."""
        is_quick = not gathered.is_large and self._reranker.is_quick(gathered.candidates)
        return work(*given) if is_quick else await off_the_loop(work, *given)

    def plan(self, gathered: Gathered, utilities: Floats) -> RankingDistribution:
        """By the policy for each search."""
        return self._reranker.plan(gathered.candidates, gathered.shares, utilities)

    def order(self, gathered: Gathered, plan: RankingDistribution, draw: str) -> Ranked:
        ranked = Ranked(gathered, plan, *plan.at(seed_point(int(draw, 16))), draw)
        if self.settings.constraint == "none":
            ranked.status, ranked.reason = "skipped", "no_constraint"
        elif isinstance(self.policy, FairExposure):
            ranked.from_books["due"] = self.policy.due or None
        return ranked

    def window(self, gathered: Gathered, utilities: Floats) -> Candidates:
        """The candidates as a ledger takes them."""
        candidates, new = gathered.candidates, []
        if self.settings.newcomers and LISTED in candidates.features:
            age = time.time() - candidates.features[LISTED] / 1000
            is_new = (age > -CLOCKS_DIFFER) & (age < self.settings.newcomers.seconds)
            new = is_new.nonzero()[0].tolist()
        return replace(candidates, scores=utilities, new=new)

    def explains(self, visit: Visit) -> bool:
        return self.settings.explain and visit.options.explain is True

    def report(self, ranked: Ranked, visit: Visit) -> dict[str, Any]:
        """This policy's part of `ext.evenrank`."""
        report: dict[str, Any] = {"draw": ranked.draw}
        if ranked.gathered.is_narrowed:
            report["window"] = len(ranked.order)
        if self.model:
            report["model"] = self.model.version
        if self.explains(visit):
            report["explain"] = self._explanation(ranked)
        return report

    def _explanation(self, ranked: Ranked) -> dict[str, Any]:
        candidates, plan = ranked.candidates, ranked.plan
        scores, _ = self._reranker.utilities(candidates)
        features = {name: values.tolist() for name, values in own_features(candidates).items()}
        return {
            "query": candidates.text,
            "window": [
                {
                    "id": docno,
                    "groups": {name: values[at] for name, values in candidates.groups.items()},
                    "features": {name: values[at] for name, values in features.items()},
                    "score": float(scores[at]),
                    "utility": float(plan.utilities[at]),
                    "exposure": float(plan.exposure[at]),
                }
                for at, docno in enumerate(candidates.ids or ())
            ],
            "rankings": plan.rankings.tolist(),
            "weights": plan.weights.tolist(),
            "drawn": ranked.order.tolist(),
            "cost_of_fairness": float(plan.cost_of_fairness),
            "shortfall": float(plan.shortfall),
            "missing_groups": list(plan.missing_groups),
            "left_to_traffic": list(plan.left_to_traffic),
        }

    def _reading(self) -> Reading | None:
        """How to read this policy's books, if it keeps any."""
        groups, terms = self.settings.groups, self.terms
        if terms:
            attributes = terms.attributes(groups)
            return Reading(terms.policy, attributes, terms.first_place, terms.impressions)
        if isinstance(self.policy, FairExposure) and self.policy.constraint == "proportional":
            attributes = [JOINER.join(groups)] if self.policy.intersect else groups
            return Reading(self.policy, band_attributes(attributes))
        return None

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
                    f"Add it under [indices.{self.index}.features]."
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
        shares = self.settings.options["shares"] or {}
        named = [*map(str, self.settings.protected or ()), *shares, *"abcdef"]
        if self.terms:
            warm_up_ledger()
        for count in (1, 2, 3, 6):  # with six, the groups are small
            labels = [named[at * count // len(scores)] for at in range(len(scores))]
            groups = dict.fromkeys(self.settings.groups, labels)
            gathered = Gathered(Candidates(scores, groups, features, ids=list(map(str, scores))))
            self._reranker.is_quick(gathered.candidates)
            for utilities in (self.score(gathered), scores, scores.round()):  # the last has ties
                plan = self.plan(gathered, utilities)
                if plan.left_to_traffic and isinstance(self.policy, FairExposure):
                    SmallGroupBooks().draw(self.policy, plan, 0.0)
                ranked = self.order(gathered, plan, "0")
                plan.cost_of(ranked.order), plan.promise(ranked.order)
                if self.settings.explain:
                    self._explanation(ranked)


async def off_the_loop(work: Callable[..., Result], *arguments: Any) -> Result:
    """For large windows, so that other searches go on meanwhile. The kernels release the GIL."""
    return await asyncio.get_running_loop().run_in_executor(_SOLVER, work, *arguments)


def own_features(candidates: Candidates) -> dict[str, Any]:
    """The features that the settings or the model name."""
    return {
        name: values
        for name, values in candidates.features.items()
        if name not in (RELEVANCE, LISTED)
    }
