"""How relevant and how even held-out rankings are, for a model and for the order it replaces."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from reranker.core.measures import Floats, Ints, ndcg, rank_order, top_rows
from reranker.training.datasets.judgments import ENOUGH_QUERIES, Judgments
from reranker.training.exposure import Exposure
from reranker.training.loss import Gamma

NDCG_DEPTH = 10


@dataclass(frozen=True)
class Trial:
    """What one γ gave."""

    gamma: Gamma
    ndcg_depth: int
    ndcg: float  # averaged over the queries that have a relevant document
    correlation: float  # of rank and label; 0 for a random order
    ratios: dict[str, float]  # each protected group's exposure over that of the rest
    excused: frozenset[str] = frozenset()  # short of the target, but not found to trail
    levelled: bool = False  # the lifts were then set directly

    @property
    def largest_gamma(self) -> float:
        return max(self.gamma) if isinstance(self.gamma, tuple) else self.gamma

    @property
    def counted(self) -> dict[str, float]:
        """The ratios that must meet the target."""
        return {group: self.ratios[group] for group in self.ratios if group not in self.excused}

    @property
    def ratio(self) -> float:
        """The lowest ratio that counts; NaN if no list sets a group against the rest."""
        return min(self.counted.values(), default=np.nan)


@dataclass(frozen=True)
class Baseline:
    """The order that the table came with, on the same held-out rows as the model."""

    name: str  # such as "logged order"
    ndcg: float
    ratios: dict[str, float]
    change: float  # the model's nDCG less this order's
    low: float  # the ends of a 95% interval on `change`; NaN for a single query
    high: float


def measure(gamma: Gamma, scores: Floats, judgments: Judgments, ratios: dict[str, float]) -> Trial:
    labels = judgments.labels[_ranked(scores, judgments.offsets)]
    _, queries, ranks = top_rows(judgments.offsets, None)
    height = 0.5 - (ranks + 0.5) / np.diff(judgments.offsets)[queries]  # its mean is 0
    spread = float(height.std() * labels.std())
    correlation = float((height * labels).mean()) / spread if spread else 0.0
    depth = _ndcg_depth(judgments)
    relevance = _mean(ndcg(labels, judgments.offsets, depth), judgments)
    return Trial(gamma, depth, relevance, correlation, ratios)


def compare(
    name: str, scores: Floats, judgments: Judgments, groups: list[str], attention: Floats
) -> Baseline:
    """Set `scores` against the judgments' old order, with Student's interval paired by query."""
    assert judgments.old_scores is not None
    depth = _ndcg_depth(judgments)
    new = _ndcg_by_query(scores, judgments, depth)
    old = _ndcg_by_query(judgments.old_scores, judgments, depth)
    change = _mean(new - old, judgments)
    weights = judgments.query_weights[np.isfinite(old)]
    margin = np.nan
    if len(weights) > 1:
        deviations = ((new - old)[np.isfinite(old)] - change) * weights / weights.sum()
        variance = (deviations**2).sum() * len(weights) / (len(weights) - 1)
        margin = float(stdtrit(len(weights) - 1, 0.975) * np.sqrt(variance))
    ratios = named_ratios(Exposure.of(judgments.old_scores, judgments, attention), groups)
    return Baseline(name, _mean(old, judgments), ratios, change, change - margin, change + margin)


def named_ratios(exposure: Exposure, groups: list[str]) -> dict[str, float]:
    ratios = zip(groups, exposure.ratios.tolist(), strict=True)
    return {group: ratio for group, ratio in ratios if not np.isnan(ratio)}


def _ndcg_by_query(scores: Floats, judgments: Judgments, depth: int) -> Floats:
    return ndcg(judgments.labels[_ranked(scores, judgments.offsets)], judgments.offsets, depth)


def mean_ndcg(scores: Floats, judgments: Judgments) -> float:
    return _mean(_ndcg_by_query(scores, judgments, NDCG_DEPTH), judgments)


def _mean(by_query: Floats, judgments: Judgments) -> float:
    known = np.isfinite(by_query)
    weights = judgments.query_weights[known]
    return float(np.average(by_query[known], weights=weights)) if known.any() else np.nan


def _ranked(scores: Floats, offsets: Ints) -> Ints:
    """Ties fall at random, since tables often come sorted by label or by group."""
    shuffled = rank_order(np.random.default_rng(0).random(len(scores)), offsets)
    return shuffled[rank_order(scores[shuffled], offsets)]


def _ndcg_depth(judgments: Judgments) -> int:
    """The first ten of a few long lists are too little to judge by, so their first tenth counts."""
    sizes = np.diff(judgments.offsets)
    return max(NDCG_DEPTH, int(sizes.mean()) // 10) if len(sizes) < ENOUGH_QUERIES else NDCG_DEPTH
