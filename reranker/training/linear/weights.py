"""The linear learner: standardise the inputs, then minimise the loss in each fold."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial, reduce
from itertools import chain
from operator import add

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from reranker.core.kernels import kernel
from reranker.core.measures import Floats
from reranker.models import Linear
from reranker.training.datasets.judgments import Judgments
from reranker.training.datasets.lists import Lists
from reranker.training.datasets.parts import Parts
from reranker.training.datasets.prepare import Encoding, GroupUse, TrainingData
from reranker.training.exposure import Exposure
from reranker.training.learner import Scorer
from reranker.training.linear.descent import Descent
from reranker.training.loss import NO_FOLD, TOP_ONE, Gamma, weight_loss

RIDGE = 0.001  # times the squared weights, for each query; it keeps nearly collinear features apart
# The error left in the scores, as a share of their spread.
TOLERANCE, HELD_OUT_TOLERANCE = 1e-5, 3e-3


@dataclass(frozen=True)
class Block:
    inputs: NDArray[np.float32]  # (inputs, rows), standardised; single precision halves each pass
    judgments: Judgments


class LinearLearner:
    def __init__(self, data: TrainingData, use: GroupUse) -> None:
        self._folds = data.encoding.folds
        self._use = use
        self._means, deviations = _moments(data, use)
        self._varies = deviations > 0
        self._scales = np.where(self._varies, deviations, 1)
        self._blocks = blocks = data.parts.apply(
            _block, data.encoding, use, self._means, self._scales
        )
        self._loss = partial(_mean_loss, blocks, len(data.summary.keys))
        self._held_out = blocks.apply(_held_out_rows, self._folds.tried)
        self.held_out = Judgments.join(self._held_out.collect(_judgments))
        with _one_blas_thread():
            self._curvatures = np.sum(self._held_out.collect(_curvatures), axis=0)
        self._curvatures /= len(self.held_out.offsets) - 1
        self._is_large = data.summary.rows > 5 * len(self.held_out.labels)
        self._descents: dict[Gamma, Descent] = {}
        self._by_fold: dict[Gamma, list[Floats]] = {}

    def evaluate(
        self, gamma: Gamma, attention: Floats, raises: Floats | None = None
    ) -> tuple[Floats, Exposure]:
        """Exposure is taken on every row: top ranks are noisy, and a few weights do not overfit."""
        if gamma not in self._by_fold:
            self._by_fold[gamma] = self._fit_folds(gamma)
        by_part = self._blocks.collect(
            _evaluate, self._by_fold[gamma], self._use, raises, attention
        )
        scores, exposures = zip(*by_part, strict=True)
        return np.concatenate(scores), reduce(add, exposures)

    def lifts(self, gamma: Gamma) -> Floats:
        slopes = np.mean(self._by_fold[gamma], axis=0) / self._scales
        return np.asarray(slopes[len(slopes) - len(self._use.groups) :])

    def _fit_folds(self, gamma: Gamma) -> list[Floats]:
        lifts = len(self._use.groups) if self._use.lift_only else 0
        nearest = min(self._descents, key=partial(_distance, gamma), default=None)
        start = np.zeros(len(self._means)) if nearest is None else self._descents[nearest].weights
        listnet = self._curvatures[0] + 2 * RIDGE * np.eye(len(start))
        penalty = (self._curvatures[1:].T * gamma).sum(axis=-1)
        with _one_blas_thread():
            descent = self._descents[gamma] = Descent(start, listnet, penalty, lifts)
            if self._is_large:  # a small sample finds the way at little cost
                sample = partial(_mean_loss, self._held_out, len(self.held_out.offsets) - 1)
                descent.run(partial(sample, gamma, NO_FOLD), HELD_OUT_TOLERANCE)
            return [
                descent.run(partial(self._loss, gamma, fold), HELD_OUT_TOLERANCE)
                for fold in range(self._folds.tried)
            ]

    def fit(self, gamma: Gamma) -> Scorer:
        return Scorer(self.weights(gamma))

    def weights(self, gamma: Gamma) -> Linear:
        with _one_blas_thread():
            weights = self._descents[gamma].run(partial(self._loss, gamma, NO_FOLD), TOLERANCE)
        weights = np.where(self._varies, weights, 0)  # rounding leaves a trace
        means, scales = self._means.tolist(), self._scales.tolist()
        return Linear(tuple(weights.tolist()), tuple(means), tuple(scales))


def _distance(one: Gamma, other: Gamma) -> float:
    return float(np.abs(np.subtract(one, other)).sum())


def _mean_loss(
    blocks: Parts[Block], queries: int, gamma: Gamma, held_out: int, weights: Floats
) -> tuple[float, Floats]:
    """Per query, ridge included."""
    losses, gradients = zip(*blocks.collect(_loss, weights, gamma, held_out), strict=True)
    loss = float(sum(losses) / queries + RIDGE * (weights @ weights))
    return loss, sum(gradients) / queries + 2 * RIDGE * weights


def _moments(data: TrainingData, use: GroupUse) -> tuple[Floats, Floats]:
    summary = data.summary
    means, variances = [summary.means], [summary.squares / np.maximum(summary.present, 1)]
    for inputs in data.encoding.group_inputs(use):
        counts = summary.groups[inputs.attribute]
        member, rows = inputs.encode(list(counts)), np.array(list(counts.values()))
        share = np.nan_to_num(member) @ rows / (np.isfinite(member) @ rows)
        # A missing input counts as the mean, and an unknown group must get no lift.
        means.append(np.zeros(len(share)) if use.lift_only else share)
        variances.append(share * (1 - share))
    return np.concatenate(means), np.sqrt(np.concatenate(variances).clip(0))


def _block(lists: Lists, encoding: Encoding, use: GroupUse, means: Floats, scales: Floats) -> Block:
    judgments = encoding.judgments(lists)
    inputs = np.empty((len(means), len(lists)), np.float32)
    for at, values in enumerate(chain(map(lists.input, encoding.inputs), use.inputs(judgments))):
        _standardize(values, means[at], scales[at], inputs[at])
    return Block(inputs, judgments)


@kernel()
def _standardize(values: Floats, mean: float, scale: float, out: NDArray[np.float32]) -> None:
    inverse = 1 / scale
    for row in range(len(values)):
        out[row] = (values[row] - mean) * inverse if values[row] == values[row] else 0.0


def _loss(block: Block, weights: Floats, gamma: Gamma, held_out: int) -> tuple[float, Floats]:
    return weight_loss(block.inputs, weights, block.judgments, gamma, held_out)


def _held_out_rows(block: Block, tried: int) -> Block:
    rows = np.flatnonzero(block.judgments.folds < tried)
    return Block(block.inputs.take(rows, axis=1), block.judgments.take(rows))


def _judgments(block: Block) -> Judgments:
    return block.judgments


def _evaluate(
    block: Block, by_fold: list[Floats], use: GroupUse, raises: Floats | None, attention: Floats
) -> tuple[Floats, Exposure]:
    """Rows that are never held out take the first fold's weights."""
    folds = block.judgments.folds
    scores = _scores(block.inputs, by_fold[0])
    for fold, weights in enumerate(by_fold[1:], 1):
        scores = np.where(folds == fold, _scores(block.inputs, weights), scores)
    scores = use.raised(scores, block.judgments, raises)
    return scores[folds < len(by_fold)], Exposure.of(scores, block.judgments, attention)


# Not a matrix product, whose rounding would break ties between equal rows.
@kernel()
def _scores(inputs: NDArray[np.float32], weights: Floats) -> Floats:
    scores = np.zeros(inputs.shape[1])
    for column in range(len(weights)):
        for row in range(len(scores)):
            scores[row] += weights[column] * inputs[column, row]
    return scores


def _curvatures(block: Block) -> Floats:
    """The Hessians of the ListNet term and of each group's penalty, at zero weights."""
    inputs, offsets = block.inputs.astype(np.float64), block.judgments.offsets
    starts, sizes = offsets[:-1], np.diff(offsets)
    inputs -= np.repeat(np.add.reduceat(inputs, starts, axis=1) / sizes, sizes, axis=1)
    weighted = inputs / np.sqrt(np.repeat(sizes, sizes))
    hessians = [weighted @ weighted.T]
    for sides in block.judgments.sides:
        counts = [np.add.reduceat(sides == side, starts, dtype=np.int64) for side in (-1, 1)]
        others, members = (np.repeat(np.maximum(count, 1), sizes) for count in counts)
        gaps = np.add.reduceat(inputs * ((sides < 0) / others - (sides > 0) / members), starts, 1)
        gaps *= TOP_ONE / sizes * np.all(counts, axis=0)
        # Not doubled, since the penalty is active about half the time.
        hessians.append(gaps @ gaps.T)
    return np.array(hessians)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def _one_blas_thread() -> AbstractContextManager[object]:
    """BLAS threads make small products many times slower on a busy machine."""
    limit: AbstractContextManager[object] = _thread_pools().limit(limits=1, user_api="blas")
    return limit
