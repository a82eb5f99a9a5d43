"""The DELTR loss, as a function of the scores.

    p = softmax(scores), t = softmax(labels), exposure(G) = mean of p over G / ln 2
    loss = weighted sum over queries of
        -t·log p + γ·sum over G of max(0, exposure(rest) - exposure(G))² + costs·p

The second term is for a stated γ. The third is for γ auto: summed over queries, it is
proportional to the gap between the rest and a penalised group in all of them together.

(Zehlike and Castillo, Reducing Disparate Exposure in Ranking, WWW 2020.)
"""

import math

import numpy as np
from numpy.typing import NDArray

from reranker.core.kernels import kernel, step
from reranker.core.measures import Floats, Ints
from reranker.training.datasets.judgments import Judgments

NO_FOLD = -1
TOP_ONE = 1 / math.log(2)
_CACHE_BYTES = 2**18


def score_loss(
    scores: Floats, judgments: Judgments, gamma: float, held_out: int = NO_FOLD
) -> tuple[float, Floats, Floats]:
    """The loss over the rows outside the fold `held_out`, and its slope and curvature by row."""
    slopes, curvature = np.empty(len(scores)), np.empty(len(scores))
    arrays = _arrays(judgments)
    loss = _listwise(scores, *arrays, np.int64(held_out), float(gamma), slopes, curvature)
    return loss, slopes, curvature


def weight_loss(
    inputs: NDArray[np.float32],
    weights: Floats,
    judgments: Judgments,
    gamma: float,
    held_out: int = NO_FOLD,
) -> tuple[float, Floats]:
    """The loss of the scores `weights @ inputs`, and its gradient."""
    # The kernel reads four inputs at a time, which keeps memory busy; spare ones weigh nothing.
    padded = np.concatenate([weights, np.zeros(-len(weights) % 4)])
    arrays, gradient = _arrays(judgments), np.zeros(len(weights))
    block = max(256, _CACHE_BYTES // (inputs.itemsize * len(weights)))
    loss = _linear(inputs, padded, *arrays, np.int64(held_out), float(gamma), block, gradient)
    return loss, gradient


def _arrays(
    lists: Judgments,
) -> tuple[Ints, Floats, Floats, Floats, NDArray[np.int8], NDArray[np.int32]]:
    return lists.offsets, lists.query_weights, lists.targets, lists.costs, lists.sides, lists.folds


@step(allocates=False, fastmath={"contract"})
def _exp(x: float) -> float:
    """exp(x) for x ≤ 0, within 1e-13. Unlike the C library's, it runs on several rows at once."""
    small, value = min(max(x, -256.0), 0.0) / 256, 1.0
    for power in range(9, 0, -1):
        value = 1 + value * (small * (1 / power))
    for _ in range(8):
        value *= value
    return value


@kernel(fastmath=True)
def _listwise(
    scores: Floats,
    offsets: Ints,
    query_weights: Floats,
    targets: Floats,
    costs: Floats,
    sides: NDArray[np.int8],
    folds: NDArray[np.int32],
    held_out: np.int64,
    gamma: float,
    slopes: Floats,
    curvature: Floats,
) -> float:
    loss = 0.0
    chances = np.empty(offsets[-1] - offsets[0])
    for query in range(len(offsets) - 1):
        # Unsigned indices cannot wrap around, which lets these loops run several rows at a time.
        first, end = np.uint64(offsets[query]), np.uint64(offsets[query + 1])
        used, top = 0.0, -1e300
        for row in range(first, end):
            used += folds[row] != held_out
            top = max(top, scores[row] if folds[row] != held_out else -1e300)
        total, mass, agreement, cost = 0.0, 0.0, 0.0, 0.0
        for row in range(first, end):
            chances[row - first] = _exp(scores[row] - top) * (folds[row] != held_out)
        for row in range(first, end):
            target = targets[row] if folds[row] != held_out else 0.0
            total += chances[row - first]
            mass += target
            agreement += target * (scores[row] - top)
            cost += chances[row - first] * costs[row]
        if not used:
            total = mass = 1.0
        weight, cost = query_weights[query], cost / total
        loss += weight * (math.log(total) - agreement / mass + cost)
        for row in range(first, end):
            chance = chances[row - first] = chances[row - first] / total
            target = targets[row] / mass if folds[row] != held_out else 0.0
            slopes[row] = weight * (chance * (1 + costs[row] - cost) - target)
            curvature[row] = weight * chance * (1 - chance) * (1 + abs(costs[row] - cost))
        # Holding rows out shortens a list and so raises its exposures; this keeps γ's meaning.
        unit = TOP_ONE * used / (end - first)
        for group in range(len(sides)):
            members, others, member_chance, other_chance = 0.0, 0.0, 0.0, 0.0
            for row in range(first, end):
                side = sides[group, row] if folds[row] != held_out else 0
                members += side > 0
                others += side < 0
                member_chance += chances[row - first] if side > 0 else 0.0
                other_chance += chances[row - first] if side < 0 else 0.0
            if not (members and others):
                continue
            per_member, per_other = unit / members, unit / others
            gap = per_other * other_chance - per_member * member_chance
            if gap <= 0:
                continue
            loss += weight * gamma * gap * gap
            both = per_other * other_chance + per_member * member_chance
            for row in range(first, end):
                side = sides[group, row]
                share = per_other if side < 0 else -per_member if side > 0 else 0.0
                pull = 2 * weight * gamma * chances[row - first] * (share - gap)
                slopes[row] += pull * gap
                # A bound, not the diagonal: a tree's leaf moves many rows of a group together.
                curvature[row] += abs(pull) * both
    return loss


@kernel(fastmath=True)
def _linear(
    inputs: NDArray[np.float32],
    weights: Floats,
    offsets: Ints,
    query_weights: Floats,
    targets: Floats,
    costs: Floats,
    sides: NDArray[np.int8],
    folds: NDArray[np.int32],
    held_out: np.int64,
    gamma: float,
    block: int,
    gradient: Floats,
) -> float:
    scores, slopes, curvature = np.empty(len(folds)), np.empty(len(folds)), np.empty(len(folds))
    loss, query, queries, final = 0.0, 0, len(offsets) - 1, len(inputs) - 1
    # A few queries at a time, so that their inputs are still in the cache for the gradient.
    while query < queries:
        last = query + 1
        while last < queries and offsets[last] - offsets[query] < block:
            last += 1
        first, end = np.uint64(offsets[query]), np.uint64(offsets[last])
        for row in range(first, end):
            scores[row] = 0.0
        for at in range(0, len(weights), 4):
            i, j, k, m = at, min(at + 1, final), min(at + 2, final), min(at + 3, final)
            a, b, c, d = weights[at], weights[at + 1], weights[at + 2], weights[at + 3]
            for row in range(first, end):
                pair = a * inputs[i, row] + b * inputs[j, row]
                scores[row] += pair + c * inputs[k, row] + d * inputs[m, row]
        some = (offsets[query : last + 1], query_weights[query:last], targets, costs, sides, folds)
        loss += _listwise(scores, *some, held_out, gamma, slopes, curvature)
        for column in range(len(inputs)):
            total = 0.0
            for row in range(first, end):
                total += slopes[row] * inputs[column, row]
            gradient[column] += total
        query = last
    return loss
