"""Boosted trees, stopped early on held-out queries."""

from collections.abc import Collection, Mapping
from itertools import islice

import numpy as np
from tqdm import tqdm

from indexer.errors import EvenrankError
from reranker.core.measures import Floats
from reranker.models import Linear
from reranker.models.trees import Forest
from reranker.training.datasets.parts import ClusterParts
from reranker.training.datasets.prepare import GroupUse, TrainingData
from reranker.training.exposure import Exposure
from reranker.training.learner import Scorer
from reranker.training.loss import Gamma
from reranker.training.trees.growing import Grower, Grown, LocalGrower, Rows
from reranker.training.trees.objectives import Objective
from reranker.training.trees.settings import default_settings

PATIENCE = 40


class TreeLearner:
    def __init__(
        self,
        data: TrainingData,
        objective: Objective,
        settings: Mapping[str, float],
        seed: int,
        use: GroupUse,
    ) -> None:
        # A split could turn a group against its members, so lifts are added to the trees' sum.
        self._lifted = use if use.lift_only else GroupUse()
        rows = data.parts.apply(Rows.of, data.encoding, GroupUse() if use.lift_only else use)
        defaults = default_settings(data.summary.rows, len(data.encoding.feature_names), seed)
        parameters = {**objective.parameters(), **defaults, **settings}
        self._most_trees = parameters.pop("n_estimators")
        self._grower: Grower
        if isinstance(rows, ClusterParts):
            from reranker.training.trees.cluster_growing import ClusterGrower

            self._grower = ClusterGrower(rows, objective, parameters)
        else:
            self._grower = LocalGrower(rows, objective, parameters)
        self._objective, self._rows = objective, data.summary.rows
        folds = range(data.encoding.folds.tried)
        held_out = Rows.join(rows.collect(Rows.within, folds))
        self.held_out, self._inputs = held_out.judgments, held_out.inputs.shape[1]
        by_fold = [np.flatnonzero(held_out.judgments.folds == fold) for fold in folds]
        self._by_fold = [(some, np.ascontiguousarray(held_out.inputs[some].T)) for some in by_fold]
        self._tree_counts: dict[Gamma, int] = {}
        self._scores: dict[Gamma, Floats] = {}

    def evaluate(
        self, gamma: Gamma, attention: Floats, raises: Floats | None = None
    ) -> tuple[Floats, Exposure]:
        if gamma not in self._scores:
            self._scores[gamma] = self.held_out_scores(gamma)
        scores = self._lifted.raised(self._scores[gamma], self.held_out, raises)
        return scores, Exposure.of(scores, self.held_out, attention)

    def lifts(self, gamma: Gamma) -> Floats:
        return np.zeros(len(self._lifted.groups))

    def held_out_scores(self, gamma: Gamma) -> Floats:
        """The folds grow in step, so that all held-out rows together decide when to stop."""
        loss = self._objective.held_out_loss(self.held_out, gamma)
        forests = [self._grower.grow(gamma, [fold]) for fold in range(len(self._by_fold))]
        scores = np.zeros(len(self.held_out.labels))
        best_loss, best_count, best_scores = np.inf, 0, scores
        rounds = islice(zip(*forests, strict=False), self._most_trees)
        with tqdm(rounds, "Early stopping", unit=" trees", leave=False, disable=None) as progress:
            for count, grown in enumerate(progress, 1):
                for (tree, _), (rows, inputs) in zip(grown, self._by_fold, strict=True):
                    scores[rows] += Forest([tree]).scores(inputs)
                now = loss(scores)
                if now < best_loss:
                    best_loss, best_count, best_scores = now, count, scores.copy()
                if count - best_count >= PATIENCE:
                    break
        if not best_count:
            raise self._no_split()
        self._tree_counts[gamma] = best_count
        return best_scores

    def grow(self, gamma: Gamma, held_out: Collection[int] = ()) -> list[Grown]:
        """As many trees as `held_out_scores` found best."""
        count = self._tree_counts[gamma]
        trees = islice(self._grower.grow(gamma, held_out), count)
        grown = list(tqdm(trees, "Boosting", count, unit=" trees", leave=False, disable=None))
        if not grown:
            raise self._no_split()
        return grown

    def fit(self, gamma: Gamma) -> Scorer:
        grown, gains = self.grow(gamma), np.zeros(self._inputs)
        for tree, by_split in grown:
            np.add.at(gains, list(tree.inputs), by_split)
        trees = tuple(tree for tree, _ in grown)
        zeros = (0.0,) * (self._inputs + len(self._lifted.groups))
        no_lifts = Linear(zeros, zeros, (1.0,) * len(zeros)) if self._lifted.groups else None
        return Scorer(no_lifts, trees, tuple((gains / gains.sum()).tolist()))

    def _no_split(self) -> EvenrankError:
        return EvenrankError(
            f"LightGBM found no split in {self._rows:,} rows, so the model would be constant: "
            "every document would get the same score. By default a leaf needs 20 rows, and a "
            "fifth are held out. Add judged rows, or use --method deltr without "
            "--feature-model."
        )
