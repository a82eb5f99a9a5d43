"""DELTR with a LambdaMART score as one more feature."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from reranker.models import Linear
from reranker.models.trees import Forest
from reranker.training.datasets.judgments import FOLDS
from reranker.training.datasets.lists import Lists
from reranker.training.datasets.prepare import Encoding, GroupUse, TrainingData
from reranker.training.datasets.summary import summarize
from reranker.training.learner import NewLearner, Scorer
from reranker.training.linear.weights import LinearLearner
from reranker.training.loss import Gamma
from reranker.training.trees.boosting import TreeLearner
from reranker.training.trees.objectives import LambdaRank

_TREE_SCORE = "\0tree score"  # no column can have this name


def stacked_learners(data: TrainingData, settings: Mapping[str, float], seed: int) -> NewLearner:
    """A row's tree score comes from trees that never saw it, or DELTR would trust it too much."""
    trees = TreeLearner(data, LambdaRank(data.encoding.labels), settings, seed, GroupUse())
    trees.held_out_scores(0.0)
    folds = data.encoding.folds.count
    forests = [
        Forest([tree for tree, _ in trees.grow(0.0, range(first, folds, FOLDS))])
        for first in range(FOLDS)
    ]
    parts = data.parts.apply(_with_tree_score, data.encoding, forests)
    encoding = replace(data.encoding, inputs=(_TREE_SCORE, *data.encoding.inputs))
    stacked = TrainingData(parts, summarize(parts, encoding.inputs), encoding, data.columns)
    return partial(StackedLearner, trees, stacked)


class StackedLearner(LinearLearner):
    def __init__(self, trees: TreeLearner, data: TrainingData, use: GroupUse) -> None:
        super().__init__(data, use)
        self._trees = trees

    def fit(self, gamma: Gamma) -> Scorer:
        stacked, forest = self.weights(gamma), self._trees.fit(0.0)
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
    inputs = np.array([lists.input(one) for one in encoding.inputs])
    scores = np.empty(len(lists))
    for fold, forest in enumerate(forests):
        scores[folds == fold] = forest.scores(inputs[:, folds == fold])
    return replace(lists, derived={_TREE_SCORE: scores})
