"""Turn a reranker's plans into a stage that holds their whole distribution."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from reranker.audit.measures.batch import Membership, Stage
from reranker.core.measures import Floats, Ints, top_rows

if TYPE_CHECKING:
    from reranker.pipeline import Reranker

# Listing every rotation of a tie takes memory quadratic in the length of the list.
MAX_ROTATED = 1000


def planned(
    frame: pd.DataFrame, reranker: "Reranker", attributes: Collection[Membership], k: int | None
) -> tuple[Stage, list[str], Floats]:
    """The reranker's rankings, its status for each query, and its utility for each row."""
    kinds = np.column_stack([members.kinds for members in attributes])
    tops, chances, statuses, kept, costs = [], [], [], [], []
    utilities, ties = np.empty(len(frame)), np.arange(len(frame))
    for rows, plan in reranker.plans(frame):
        rankings, weights, its_ties = plan.without_turns()
        if its_ties is not None:
            # Averaging within ties is exact, unless they change which group holds a top rank.
            ties[rows] = rows[its_ties]
            if len(rows) <= MAX_ROTATED and _mixes_groups(its_ties, kinds[rows], rankings[:, :k]):
                rankings, weights = plan.rankings, plan.weights
        tops.append(rows[rankings[:, :k]])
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
        ties=ties,
        best_utility=np.add(kept, costs),
        cost=np.array(costs),
        signed=bool(utilities.min() < 0),
    )
    return stage, statuses, utilities


def _mixes_groups(ties: Ints, kinds: Ints, top: Ints) -> bool:
    one_member = np.empty_like(ties)
    one_member[ties] = np.arange(len(ties))
    differs = (kinds != kinds[one_member[ties]]).any(axis=1)
    return bool(np.bincount(ties, differs)[ties[top]].any())
