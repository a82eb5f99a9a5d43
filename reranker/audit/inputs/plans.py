"""Turn a reranker's plans into a stage that holds their whole distribution."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from reranker.audit.measures.batch import GroupMembers, Stage, ranks_needed
from reranker.core.measures import Floats, Ints, top_rows

if TYPE_CHECKING:
    from reranker.core.distribution import RankingDistribution
    from reranker.pipeline import Reranker

# Listing every rotation of a tie takes memory quadratic in the length of the list.
MAX_ROTATED = 1000


@dataclass(frozen=True)
class Planned:
    stage: Stage
    statuses: list[str]  # by list
    utilities: Floats  # by row


def planned(
    plans: "Iterable[tuple[Ints, RankingDistribution]]",
    attributes: Collection[GroupMembers],
    k: int | None,
) -> Planned:
    """`plans` has, for each list of a batch, its rows and the plan that orders them."""
    kinds = np.column_stack([members.kinds for members in attributes])
    tops, chances, statuses, kept, costs = [], [], [], [], []
    utilities, ties = np.full(len(kinds), np.nan), np.arange(len(kinds))
    for rows, plan in plans:
        rankings, weights, its_ties = plan.without_turns(ranks_needed(k) or np.inf)
        if its_ties is not None:
            # Averaging within ties is exact, except for NDKL where they mix groups at the top.
            ties[rows] = rows[its_ties]
            if len(rows) <= MAX_ROTATED and _mixes_groups(its_ties, kinds[rows], rankings[:, :k]):
                rankings, weights = plan.rankings, plan.weights
        tops.append(rows[rankings[:, : ranks_needed(k)]])
        chances.append(weights)
        utilities[rows] = plan.utilities
        kept.append(plan.utility)
        costs.append(plan.cost_of_fairness)
        statuses.append(str(plan.status))
    widths = np.repeat([top.shape[1] for top in tops], [len(top) for top in tops])
    offsets = np.append(0, np.cumsum(widths))
    stage = Stage(
        rows=np.concatenate(tops, axis=None),
        ranks=top_rows(offsets, None)[2],
        offsets=offsets,
        chances=np.repeat(np.concatenate(chances), widths),
        ties=None if (ties == np.arange(len(ties))).all() else ties,
        best_utility=np.add(kept, costs),
        cost=np.array(costs),
        signed=bool((utilities < 0).any()),
    )
    return Planned(stage, statuses, utilities)


def estimator(stages: "Mapping[str, Reranker | None]") -> str | None:
    """The last stage whose utilities are relevance, to stand in for labels."""
    for name, reranker in reversed(list(stages.items())):
        if reranker and (reranker.model or follows_merit(reranker)):
            return name
    return None


def reorders(reranker: "Reranker") -> bool:
    return bool(reranker.model) or reranker.policy is not None


def has_policy(stages: "Mapping[str, Reranker | None]") -> bool:
    return any(reranker and reranker.policy is not None for reranker in stages.values())


def follows_merit(reranker: "Reranker | None") -> bool:
    """Whether a reranker owes groups exposure for their relevance, and not for their number."""
    return bool(reranker and reranker.policy is not None and reranker.policy.needs_relevance)


def _mixes_groups(ties: Ints, kinds: Ints, top: Ints) -> bool:
    one_member = np.empty_like(ties)
    one_member[ties] = np.arange(len(ties))
    differs = (kinds != kinds[one_member[ties]]).any(axis=1)
    return bool(np.bincount(ties, differs)[ties[top]].any())
