"""Turn a reranker's plans into a stage that holds their whole distribution."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from reranker.audit.arrays import offsets_of
from reranker.audit.inputs.batch import Stage
from reranker.audit.rules import Standard
from reranker.core.measures import Floats, Ints, top_rows

if TYPE_CHECKING:
    from reranker.core.distribution import RankingDistribution
    from reranker.pipeline import Reranker


class Plan(NamedTuple):
    """What an audit keeps of one search's plan. Its documents count from 0."""

    tops: Ints  # (rankings, ranks)
    weights: Floats
    ties: Ints | None
    utilities: Floats
    status: str
    utility: float = np.nan
    cost: float = np.nan

    @classmethod
    def of(cls, plan: "RankingDistribution", depth: int) -> "Plan":
        rankings, weights, ties = plan.without_turns(depth)
        tops, cost = rankings[:, :depth].copy(), plan.cost_of_fairness
        return cls(tops, weights, ties, plan.utilities, str(plan.status), plan.utility, cost)


def what_if(
    reranker: "Reranker", plans: Sequence[tuple[Ints, Plan]], size: int
) -> tuple[Stage, Floats]:
    """The stage and each row's utility, from the rows and the plan of each list of a batch."""
    utilities, ties = np.full(size, np.nan), np.arange(size)
    for rows, plan in plans:
        utilities[rows] = plan.utilities
        if plan.ties is not None:
            ties[rows] = rows[plan.ties]
    widths = np.repeat([plan.tops.shape[1] for _, plan in plans], [len(p.tops) for _, p in plans])
    kept, cost = np.array([(plan.utility, plan.cost) for _, plan in plans]).T
    claims = np.nan_to_num(utilities, nan=1) if follows_merit(reranker) else None
    counts_clicks = getattr(reranker.policy, "constraint", "") == "disparate_impact"
    stage = Stage(
        rows=np.concatenate([rows[plan.tops] for rows, plan in plans], axis=None),
        ranks=top_rows(offsets_of(widths), None)[2],
        offsets=offsets_of(widths),
        chances=np.concatenate([plan.weights for _, plan in plans]).repeat(widths),
        ties=None if (ties == np.arange(size)).all() else ties,
        is_promised=~np.isnan(kept) & (reranker.policy is not None),
        best_utility=kept + cost + (np.nan if (utilities < 0).any() else 0),
        cost=cost,
        claims=claims,
        worth=claims if counts_clicks else None,
    )
    return stage, utilities


def standard_of(reranker: "Reranker | None") -> Standard:
    """A what-if is held to what its policy evens. Its tolerance excuses nothing."""
    if reranker is None or reranker.policy is None:
        return Standard()
    from reranker.ledger import ExposureLedger

    policy = reranker.policy
    rule = policy.terms.policy if isinstance(policy, ExposureLedger) else policy
    return Standard(
        protected=getattr(rule, "protected_names", ()),
        over_traffic=rule is not policy,
        by_merit=follows_merit(reranker),
        intersect=getattr(rule, "intersect", False),
        due=getattr(rule, "due", "all_hits"),
    )


def estimator(stages: "Mapping[str, Reranker | None]") -> str | None:
    """The last stage whose utilities are relevance, to stand in for labels."""
    for name, reranker in reversed(list(stages.items())):
        if reranker and (reranker.model or follows_merit(reranker)):
            return name
    return None


def reorders(reranker: "Reranker") -> bool:
    return bool(reranker.model) or reranker.policy is not None


def follows_merit(reranker: "Reranker") -> bool:
    return reranker.policy is not None and reranker.policy.needs_relevance
