"""How relevant and how even the rankings of held-out rows are."""

from dataclasses import dataclass

import numpy as np

from reranker.core.measures import Floats, discounts, ndcg, rank_order, ratio
from reranker.training.datasets.judgments import ENOUGH_QUERIES, Judgments
from reranker.training.loss import Gamma

NDCG_DEPTH = 10


@dataclass(frozen=True)
class Trial:
    gamma: Gamma
    ndcg_depth: int
    ndcg: float  # averaged over the queries that have a relevant document
    correlation: float  # of rank and label; 0 for a random order
    ratios: dict[str, float]  # each protected group's exposure over that of the rest

    @property
    def largest_gamma(self) -> float:
        return max(self.gamma) if isinstance(self.gamma, tuple) else self.gamma

    @property
    def ratio(self) -> float:
        """The ratio of the worst-off group; NaN if no list sets a group against the rest."""
        return min(self.ratios.values(), default=np.nan)


def measure(
    gamma: Gamma, scores: Floats, judgments: Judgments, groups: list[str], depth: int | None
) -> Trial:
    """Exposure is 1/log2(1 + rank), averaged over a group in each list, then over the lists."""
    starts, sizes = judgments.offsets[:-1], np.diff(judgments.offsets)
    # Ties fall at random, since tables often come sorted by label or by group.
    shuffled = rank_order(np.random.default_rng(0).random(len(scores)), judgments.offsets)
    order = shuffled[rank_order(scores[shuffled], judgments.offsets)]
    ranks = np.arange(len(order)) - np.repeat(starts, sizes)
    attention = discounts(sizes.max())[ranks] * (ranks < (depth or len(ranks)))
    ratios = {}
    for name, sides in zip(groups, judgments.sides[:, order], strict=True):
        members, rest = (
            ratio(np.add.reduceat(attention * side, starts), np.add.reduceat(side * 1.0, starts))
            for side in (sides > 0, sides < 0)
        )
        both = np.isfinite(members + rest)
        if rest[both].sum() > 0:
            ratios[name] = float(members[both].sum() / rest[both].sum())
    labels = judgments.labels[order]
    # The first ten of a few long lists are too little to judge by, so their first tenth counts.
    ndcg_depth = max(NDCG_DEPTH, int(sizes.mean()) // 10 if len(sizes) < ENOUGH_QUERIES else 0)
    by_query = ndcg(labels, judgments.offsets, ndcg_depth)
    by_query = by_query[np.isfinite(by_query)]
    height = 0.5 - (ranks + 0.5) / np.repeat(sizes, sizes)
    spread = float(height.std() * labels.std())
    return Trial(
        gamma,
        ndcg_depth,
        float(by_query.mean()) if len(by_query) else np.nan,
        float((height * labels).mean()) / spread if spread else 0.0,
        ratios,
    )
