"""The linear learner: standardise the inputs, then minimise the loss in each fold."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from reranker.core.kernels import kernel
from reranker.core.measures import Floats
from reranker.models import Linear
from reranker.training.datasets.judgments import Judgments
from reranker.training.datasets.lists import Lists
from reranker.training.datasets.parts import Parts
from reranker.training.datasets.prepare import Encoding, TrainingData
from reranker.training.learner import Fit, Scored, Scorer
from reranker.training.linear.descent import Descent
from reranker.training.loss import NO_FOLD, TOP_ONE, weight_loss

RIDGE = 0.001  # times the squared weights, for each query; it keeps nearly collinear features apart
# The error left in the scores, as a share of their spread.
TOLERANCE, HELD_OUT_TOLERANCE = 1e-5, 3e-3


@dataclass(frozen=True)
class Block:
    inputs: NDArray[np.float32]  # (inputs, rows), standardised; single precision halves each pass
    judgments: Judgments


class LinearLearner:
    def __init__(self, data: TrainingData, gamma: float) -> None:
        summary, self._gamma, self._folds = data.summary, gamma, data.encoding.folds.tried
        deviations = np.sqrt(summary.squares.clip(0) / np.maximum(summary.present, 1))
        self._means, self._varies = summary.means, deviations > 0
        self._scales = np.where(self._varies, deviations, 1)
        self._blocks = data.parts.apply(_block, data.encoding, self._means, self._scales)
        self._sample = self._blocks.apply(_held_out_rows, self._folds)
        self.held_out = Judgments.join(self._sample.collect(attrgetter("judgments")))
        self._queries, self._sample_queries = len(summary.keys), len(self.held_out.offsets) - 1
        # The latest weights, from which the next fit starts.
        self._weights = self._sample_weights = np.zeros(len(self._means))
        with _one_blas_thread():
            listnet, penalty = np.sum(self._sample.collect(_curvatures), 0) / self._sample_queries
            self._descent = Descent(listnet + 2 * RIDGE * np.eye(len(listnet)), gamma * penalty)

    def fit(self, costs: Floats) -> Fit:
        """Exposure is taken on every row: top ranks are noisy, and a few weights do not overfit."""
        blocks, by_fold = self._blocks.apply(_with_costs, costs), []
        if self._queries > 5 * self._sample_queries:
            # A sample shows at little cost how the new costs move the weights.
            sample, old = self._sample.apply(_with_costs, costs), self._sample_weights
            self._sample_weights = self._descend(sample, self._sample_queries, NO_FOLD, old)
            self._weights = self._weights + self._sample_weights - old
        for fold in range(self._folds):
            self._weights = self._descend(blocks, self._queries, fold, self._weights)
            by_fold.append(self._weights)
        scored = self._blocks.apply(_scored, by_fold)
        held_out = np.concatenate(scored.collect(_held_out_scores, self._folds))
        return Fit(held_out, scored, partial(self._finish, costs, by_fold[0]))

    def _finish(self, costs: Floats, start: Floats) -> Scorer:
        blocks = self._blocks.apply(_with_costs, costs)
        weights = self._descend(blocks, self._queries, NO_FOLD, start, TOLERANCE)
        weights = np.where(self._varies, weights, 0)  # rounding leaves a trace
        means, scales = self._means.tolist(), self._scales.tolist()
        return Scorer(Linear(tuple(weights.tolist()), tuple(means), tuple(scales)))

    def _descend(
        self,
        blocks: Parts[Block],
        queries: int,
        fold: int,
        start: Floats,
        tolerance: float = HELD_OUT_TOLERANCE,
    ) -> Floats:
        def mean_loss(weights: Floats) -> tuple[float, Floats]:
            losses, gradients = zip(*blocks.collect(_loss, weights, self._gamma, fold), strict=True)
            loss = float(sum(losses) / queries + RIDGE * (weights @ weights))
            return loss, sum(gradients) / queries + 2 * RIDGE * weights

        with _one_blas_thread():
            return self._descent.run(mean_loss, start, tolerance)


def _block(lists: Lists, encoding: Encoding, means: Floats, scales: Floats) -> Block:
    inputs = np.empty((len(means), len(lists)), np.float32)
    for at, one in enumerate(encoding.inputs):
        _standardize(lists.input(one), means[at], scales[at], inputs[at])
    return Block(inputs, encoding.judgments(lists))


def _with_costs(block: Block, costs: Floats) -> Block:
    return Block(block.inputs, block.judgments.with_costs(costs))


@kernel()
def _standardize(values: Floats, mean: float, scale: float, out: NDArray[np.float32]) -> None:
    inverse = 1 / scale
    for row in range(len(values)):
        out[row] = (values[row] - mean) * inverse if values[row] == values[row] else 0.0


def _loss(block: Block, weights: Floats, gamma: float, held_out: int) -> tuple[float, Floats]:
    return weight_loss(block.inputs, weights, block.judgments, gamma, held_out)


def _held_out_rows(block: Block, tried: int) -> Block:
    rows = np.flatnonzero(block.judgments.folds < tried)
    return Block(block.inputs.take(rows, axis=1), block.judgments.take(rows))


def _scored(block: Block, by_fold: list[Floats]) -> Scored:
    """Rows that are never held out take the first fold's weights."""
    scores = _scores(block.inputs, by_fold[0])
    for fold, weights in enumerate(by_fold[1:], 1):
        scores = np.where(block.judgments.folds == fold, _scores(block.inputs, weights), scores)
    return Scored(scores, block.judgments)


def _held_out_scores(part: Scored, tried: int) -> Floats:
    return part.scores[part.judgments.folds < tried]


# Not a matrix product, whose rounding would break ties between equal rows.
@kernel()
def _scores(inputs: NDArray[np.float32], weights: Floats) -> Floats:
    scores = np.zeros(inputs.shape[1])
    for column in range(len(weights)):
        for row in range(len(scores)):
            scores[row] += weights[column] * inputs[column, row]
    return scores


def _curvatures(block: Block) -> Floats:
    """The Hessians of the ListNet term and of the penalty at γ = 1, at zero weights."""
    inputs, offsets = block.inputs.astype(np.float64), block.judgments.offsets
    starts, sizes = offsets[:-1], np.diff(offsets)
    inputs -= np.repeat(np.add.reduceat(inputs, starts, axis=1) / sizes, sizes, axis=1)
    weighted = inputs / np.sqrt(np.repeat(sizes, sizes))
    penalty = np.zeros((len(inputs), len(inputs)))
    for sides in block.judgments.sides:
        counts = [np.add.reduceat(sides == side, starts, dtype=np.int64) for side in (-1, 1)]
        others, members = (np.repeat(np.maximum(count, 1), sizes) for count in counts)
        gaps = np.add.reduceat(inputs * ((sides < 0) / others - (sides > 0) / members), starts, 1)
        gaps *= TOP_ONE / sizes * np.all(counts, axis=0)
        # Not doubled, since the penalty is active about half the time.
        penalty += gaps @ gaps.T
    return np.array([weighted @ weighted.T, penalty])


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def _one_blas_thread() -> AbstractContextManager[object]:
    """BLAS threads make small products many times slower on a busy machine."""
    limit: AbstractContextManager[object] = _thread_pools().limit(limits=1, user_api="blas")
    return limit
