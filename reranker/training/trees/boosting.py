"""Boosted trees, stopped early on held-out queries."""

from collections.abc import Collection, Mapping
from functools import partial
from itertools import islice

import numpy as np
from tqdm import tqdm

from indexer.errors import EvenrankError
from reranker.core.measures import Floats
from reranker.models.trees import Forest
from reranker.training.datasets.parts import ClusterParts, LocalParts
from reranker.training.datasets.prepare import TrainingData
from reranker.training.learner import Fit, Scored, Scorer
from reranker.training.trees.growing import Grown, LocalGrower, Rows
from reranker.training.trees.objectives import Objective
from reranker.training.trees.settings import default_settings

PATIENCE = 40


class TreeLearner:
    def __init__(
        self, data: TrainingData, objective: Objective, settings: Mapping[str, float], seed: int
    ) -> None:
        rows = data.parts.apply(Rows.of, data.encoding)
        defaults = default_settings(data.summary.rows, len(data.encoding.feature_names), seed)
        parameters = {**objective.parameters(), **defaults, **settings}
        self._most_trees = parameters.pop("n_estimators")
        if isinstance(rows, ClusterParts):
            from reranker.training.trees.cluster_growing import ClusterGrower

            self._boost = ClusterGrower(rows, objective, parameters).grow
        else:
            self._boost = LocalGrower(rows, objective, parameters).grow
        self._objective, self._rows = objective, data.summary.rows
        folds = range(data.encoding.folds.tried)
        held_out = Rows.join(rows.collect(Rows.within, folds))
        self.held_out, self._inputs = held_out.judgments, held_out.inputs.shape[1]
        by_fold = [np.flatnonzero(held_out.judgments.folds == fold) for fold in folds]
        self._by_fold = [(some, np.ascontiguousarray(held_out.inputs[some].T)) for some in by_fold]

    def fit(self, costs: Floats) -> Fit:
        scores, count = self.stop_early(costs)
        measured = LocalParts([Scored(scores, self.held_out)])
        return Fit(scores, measured, partial(self.finish, costs, count))

    def stop_early(self, costs: Floats) -> tuple[Floats, int]:
        """The best held-out scores, and their number of trees. The folds grow in step."""
        loss = self._objective.held_out_loss(self.held_out.with_costs(costs))
        forests = [self._boost(costs, [fold]) for fold in range(len(self._by_fold))]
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
        return best_scores, best_count

    def grow(self, costs: Floats, count: int, held_out: Collection[int] = ()) -> list[Grown]:
        trees = islice(self._boost(costs, held_out), count)
        grown = list(tqdm(trees, "Boosting", count, unit=" trees", leave=False, disable=None))
        if not grown:
            raise self._no_split()
        return grown

    def finish(self, costs: Floats, count: int) -> Scorer:
        grown, gains = self.grow(costs, count), np.zeros(self._inputs)
        for tree, by_split in grown:
            np.add.at(gains, list(tree.inputs), by_split)
        trees = tuple(tree for tree, _ in grown)
        return Scorer(None, trees, tuple((gains / gains.sum()).tolist()))

    def _no_split(self) -> EvenrankError:
        return EvenrankError(
            f"LightGBM found no split in {self._rows:,} rows, so the model would be constant: "
            "every document would get the same score. By default a leaf needs 20 rows, and a "
            "fifth are held out. Add judged rows, or use --method deltr without "
            "--feature-model."
        )
