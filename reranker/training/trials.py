"""How relevant and how even the rankings of a model are, on rows that it was not trained on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from reranker.core.measures import Floats, ideal_dcg, ndcg, rank_order
from reranker.training.datasets.groups import Groups
from reranker.training.datasets.judgments import ENOUGH_QUERIES, Judgments
from reranker.training.exposure import Exposure
from reranker.training.learner import Fit, Learner, Scored

NDCG_DEPTH = 10


@dataclass(frozen=True)
class Trial:
    """A model with one γ and one lift for each group."""

    gammas: Floats
    lifts: Floats
    fit: Fit
    scores: Floats  # of the held-out rows, with their lifts
    held_out: Judgments
    exposure: Exposure

    @cached_property
    def ndcg(self) -> float:
        return mean_ndcg(self.scores, self.held_out, ndcg_depth(self.held_out))


@dataclass(frozen=True)
class Trials:
    learner: Learner
    groups: Groups
    attention: Floats

    def plain(self) -> Trial:
        """With no lift, and no penalty but that of a stated γ."""
        return self.penalised(np.zeros(len(self.groups.names)))

    def penalised(self, gammas: Floats) -> Trial:
        fit = self.learner.fit(self.groups.exposure_costs(gammas))
        return self._measured(fit, gammas, np.zeros(len(gammas)))

    def lifted(self, trial: Trial, lifts: Floats) -> Trial:
        return self._measured(trial.fit, trial.gammas, lifts)

    def random_ndcg(self) -> float:
        """What a random order gets on average, in which each row has its query's mean label."""
        rows = self.learner.held_out
        sizes, depth = np.diff(rows.offsets), ndcg_depth(rows)
        means = np.repeat(np.add.reduceat(rows.labels, rows.offsets[:-1]) / sizes, sizes)
        ideal = ideal_dcg(rows.labels, rows.offsets, depth)
        return _mean(ndcg(means, rows.offsets, depth, ideal), rows)

    def old_exposure(self, trial: Trial) -> Exposure | None:
        """That of the order that the table came with, on the same rows."""
        if trial.held_out.old_scores is None:
            return None
        old = trial.fit.measured.apply(_in_old_order)
        return Exposure.of(old, self.groups, self.attention, np.zeros(len(trial.lifts)))

    def _measured(self, fit: Fit, gammas: Floats, lifts: Floats) -> Trial:
        held_out = self.learner.held_out
        scores = fit.scores + held_out.by_row(self.groups.by_value(lifts))
        exposure = Exposure.of(fit.measured, self.groups, self.attention, lifts)
        return Trial(gammas, lifts, fit, scores, held_out, exposure)


def _in_old_order(part: Scored) -> Scored:
    assert part.judgments.old_scores is not None
    return Scored(part.judgments.old_scores, part.judgments)


def ndcg_depth(judgments: Judgments) -> int:
    """The first ten of a few long lists are too little to judge by, so their first tenth counts."""
    sizes = np.diff(judgments.offsets)
    return max(NDCG_DEPTH, int(sizes.mean()) // 10) if len(sizes) < ENOUGH_QUERIES else NDCG_DEPTH


def ndcg_by_query(scores: Floats, judgments: Judgments, depth: int) -> Floats:
    """Ties fall at random, since tables often come sorted by label or by group."""
    offsets = judgments.offsets
    shuffled = rank_order(np.random.default_rng(0).random(len(scores)), offsets)
    return ndcg(judgments.labels[shuffled[rank_order(scores[shuffled], offsets)]], offsets, depth)


def mean_ndcg(scores: Floats, judgments: Judgments, depth: int = NDCG_DEPTH) -> float:
    return _mean(ndcg_by_query(scores, judgments, depth), judgments)


def _mean(by_query: Floats, judgments: Judgments) -> float:
    """Over the queries that have a relevant document."""
    known = np.isfinite(by_query)
    weights = judgments.query_weights[known]
    return float(np.average(by_query[known], weights=weights)) if known.any() else np.nan
