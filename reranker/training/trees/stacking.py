"""DELTR with a LambdaMART score as one more feature."""

from dataclasses import replace

import numpy as np

from reranker.core.measures import Floats
from reranker.models import Linear
from reranker.models.trees import Forest
from reranker.training.datasets.judgments import FOLDS
from reranker.training.datasets.lists import Lists
from reranker.training.datasets.prepare import Encoding, TrainingData
from reranker.training.datasets.summary import summarize
from reranker.training.learner import Scorer
from reranker.training.linear.weights import LinearLearner
from reranker.training.loss import Gamma
from reranker.training.trees.boosting import TreeLearner
from reranker.training.trees.objectives import LambdaRank

_TREE_SCORE = "\0tree score"  # no column can have this name


class StackedLearner:
    """A row's tree score comes from trees that never saw it, or DELTR would trust it too much."""

    def __init__(self, data: TrainingData, reads_groups: bool, seed: int) -> None:
        self._trees = TreeLearner(data, LambdaRank(data.encoding.labels), False, seed)
        self._trees.held_out_scores(0.0)
        folds = data.encoding.folds.count
        forests = [
            Forest([tree for tree, _ in self._trees.grow(0.0, range(first, folds, FOLDS))])
            for first in range(FOLDS)
        ]
        parts = data.parts.apply(_with_tree_score, data.encoding, forests)
        encoding = replace(data.encoding, features=(_TREE_SCORE, *data.encoding.features))
        stacked = TrainingData(parts, summarize(parts, encoding.features), encoding)
        self._linear = LinearLearner(stacked, reads_groups)
        self.held_out = self._linear.held_out

    def held_out_scores(self, gamma: Gamma) -> Floats:
        return self._linear.held_out_scores(gamma)

    def fit(self, gamma: Gamma) -> Scorer:
        stacked, forest = self._linear.weights(gamma), self._trees.fit(0.0)
        slope, mean = float(stacked.slopes[0]), stacked.means[0]
        shift = -slope * mean / len(forest.trees)
        return Scorer(
            linear=Linear(stacked.weights[1:], stacked.means[1:], stacked.scales[1:]),
            trees=tuple(tree.scaled(slope, shift) for tree in forest.trees),
            importances=forest.importances,
            tree_weight=stacked.weights[0],
        )


def _with_tree_score(lists: Lists, encoding: Encoding, forests: list[Forest]) -> Lists:
    folds = encoding.judgments(lists).folds % FOLDS
    inputs = np.array([lists.feature(name) for name in encoding.features])
    scores = np.empty(len(lists))
    for fold, forest in enumerate(forests):
        scores[folds == fold] = forest.scores(inputs[:, folds == fold])
    return replace(lists, derived={_TREE_SCORE: scores})
