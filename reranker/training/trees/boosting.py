"""Boosted trees, stopped early on held-out queries."""

from collections.abc import Collection
from itertools import islice

import numpy as np
from tqdm import tqdm

from indexer.errors import EvenrankError
from reranker.core.measures import Floats
from reranker.models.trees import Forest
from reranker.training.datasets.parts import ClusterParts
from reranker.training.datasets.prepare import TrainingData
from reranker.training.learner import Scorer
from reranker.training.loss import Gamma
from reranker.training.trees.growing import Grower, Grown, LocalGrower, Rows, tree_parameters
from reranker.training.trees.objectives import Objective

MAX_TREES = 1000
PATIENCE = 40


class TreeLearner:
    def __init__(
        self, data: TrainingData, objective: Objective, reads_groups: bool, seed: int
    ) -> None:
        rows = data.parts.apply(Rows.of, data.encoding, reads_groups)
        parameters = tree_parameters(
            objective, data.summary.rows, len(data.encoding.features), seed
        )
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

    def held_out_scores(self, gamma: Gamma) -> Floats:
        """The folds grow in step, so that all held-out rows together decide when to stop."""
        loss = self._objective.held_out_loss(self.held_out, gamma)
        forests = [self._grower.grow(gamma, [fold]) for fold in range(len(self._by_fold))]
        scores = np.zeros(len(self.held_out.labels))
        best_loss, best_count, best_scores = np.inf, 0, scores
        rounds = islice(zip(*forests, strict=False), MAX_TREES)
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
        return Scorer(trees=trees, importances=tuple((gains / gains.sum()).tolist()))

    def _no_split(self) -> EvenrankError:
        return EvenrankError(
            f"LightGBM found no split in {self._rows:,} rows, so the model would be constant: "
            "every document would get the same score. A leaf needs 20 rows, and a fifth are held "
            "out. Add judged rows, or use --method deltr without --feature-model."
        )
