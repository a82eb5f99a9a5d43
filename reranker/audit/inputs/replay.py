"""Order a log's windows again, as a proxy with another model or policy would have."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from indexer.errors import EvenrankError
from reranker.core.candidates import Candidates, GroupValue
from reranker.core.distribution import RankingDistribution
from reranker.core.dues import settle_dues
from reranker.fairness import FairExposure
from reranker.impressions import Impression, Window
from reranker.ledger.small_groups import SmallGroupBooks
from reranker.pipeline import Reranker


class Replay:
    """One what-if, with the books that `proportional` keeps for small groups."""

    def __init__(self, reranker: Reranker) -> None:
        self.reranker, self._books = reranker, SmallGroupBooks()
        self._random = np.random.default_rng(0)

    def plan(
        self,
        record: Impression,
        window: Window,
        groups: Mapping[str, Sequence[GroupValue]],
        group_counts: Mapping[str, int],
    ) -> RankingDistribution:
        """A constraint alone is tried on the utilities that were served, or on points for ranks."""
        model, policy, size = self.reranker.model, self.reranker.policy, len(window.ids)
        scores = (window.engine_scores if model else window.utilities) or range(2 * size, size, -1)
        features = {
            name: np.array(values, object if any(isinstance(v, str) for v in values) else float)
            for name, values in window.features.items()
        }
        logged: dict[str, Any] = {"ids": window.ids, "pinned": window.pinned}
        logged["tiers"] = window.tiers or None
        candidates = Candidates(np.array(scores, float), groups, features, **logged)
        if isinstance(policy, FairExposure):
            policy = policy.with_books(due=settle_dues(policy.due, group_counts))
        try:
            plan = Reranker(model, policy).plan(candidates)
        except EvenrankError as error:
            raise EvenrankError(f"Search {record.query_id!r}: {error}") from error
        if plan.left_to_traffic and isinstance(policy, FairExposure):
            self._books.draw(policy, plan, self._random.random())  # which prices the plan
        return plan
