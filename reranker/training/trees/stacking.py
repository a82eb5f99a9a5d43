"""DELTR with a LambdaMART score as one more feature."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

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
from reranker.training.trees.boosting import TreeLearner
from reranker.training.trees.objectives import LambdaRank

_TREE_SCORE = "\0tree score"  # no column can have this name


class StackedLearner(LinearLearner):
    """A row's tree score comes from trees that never saw it, or DELTR would trust it too much."""

    def __init__(
        self, data: TrainingData, gamma: float, settings: Mapping[str, float], seed: int
    ) -> None:
        blind = replace(data, encoding=replace(data.encoding, group_inputs=()))
        trees = TreeLearner(blind, LambdaRank(data.encoding.labels), settings, seed)
        no_costs = np.zeros(len(data.encoding.groups.rows))
        _, count = trees.stop_early(no_costs)
        self._whole_forest = partial(trees.finish, no_costs, count)
        folds = data.encoding.folds.count
        forests = [
            Forest([tree for tree, _ in trees.grow(no_costs, count, range(first, folds, FOLDS))])
            for first in range(FOLDS)
        ]
        parts = data.parts.apply(_with_tree_score, blind.encoding, forests)
        encoding = replace(data.encoding, features=(_TREE_SCORE, *data.encoding.features))
        summary = summarize(parts, encoding.inputs)
        super().__init__(TrainingData(parts, summary, encoding, data.columns), gamma)

    def _finish(self, costs: Floats, start: Floats) -> Scorer:
        stacked, forest = super()._finish(costs, start).linear, self._whole_forest()
        assert stacked is not None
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
