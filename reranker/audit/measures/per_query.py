"""Measures of one query at a time, in expectation over a stage's rankings."""

import numpy as np

from reranker.audit.arrays import numbered, sums
from reranker.audit.inputs.batch import Batch, Stage
from reranker.core.measures import Floats, Ints, discounts, gains, rank_order, ratio, top_rows


def relevance(batch: Batch, stage: Stage, selected: Floats, k: int | None) -> dict[str, Floats]:
    """nDCG@k and precision@k, where something is relevant; and the judged share of the top k."""
    if batch.labels is None or batch.ideal is None:
        return {}
    worth = gains(batch.labels)
    by_rank = discounts(stage.ranks.max(initial=0) + 1)
    by_rank[k or len(by_rank) :] = 0
    discount = stage.expected(by_rank[stage.ranks], len(worth))
    shown = batch.per_list(selected)
    precision = batch.per_list(selected * (worth > 0)) / (k or shown)
    return {
        "ndcg": ratio(batch.per_list(discount * worth), batch.ideal),
        "precision": np.where(batch.ideal > 0, precision, np.nan),
        "judged_share": ratio(batch.per_list(selected * ~np.isnan(batch.labels)), shown),
    }


def target_exposure(batch: Batch, labels: Floats, attention: Floats) -> Floats:
    """Each row's exposure under the ideal policy: best labels first, equal labels shuffled.

    NaN in a query with no relevant row. (Diaz and others, Evaluating Stochastic Rankings with
    Expected Exposure, CIKM 2020.)
    """
    worth = gains(labels)
    useful = np.flatnonzero(worth > 0)
    offsets = np.searchsorted(useful, batch.offsets)
    useful = useful[rank_order(worth[useful], offsets)]
    ranks = top_rows(offsets, None)[2]
    level = np.cumsum((ranks == 0) | (np.diff(worth[useful], prepend=0) != 0)) - 1
    running = np.append(0, np.cumsum(attention))
    sizes, relevant = np.diff(batch.offsets), np.diff(offsets)
    rest = ratio(running[sizes] - running[relevant], (sizes - relevant).astype(np.float64))
    target = np.where(relevant > 0, rest, np.nan)[batch.lists]
    target[useful] = (np.bincount(level, attention[ranks]) / np.bincount(level))[level]
    return target


def ndkl(batch: Batch, stage: Stage, kinds: Ints, k: int | None) -> Floats:
    """How far each prefix's mix of groups is from the query's own, averaged with nDCG's discount.

    `kinds` has each row's set of groups. Rows of unknown group are passed over. (Geyik, Ambler and
    Kenthapadi, Fairness-Aware Ranking in Search and Recommendation Systems, KDD 2019.)
    """
    count = len(batch.sizes)
    entries = np.flatnonzero((kinds[stage.rows] > 0) & (stage.ranks < (k or np.inf)))
    offsets = np.searchsorted(entries, stage.offsets)
    _, rankings, before = top_rows(offsets, None)
    rows = stage.rows[entries]
    pairs, _ = numbered(batch.lists * (kinds.max() + 1) + kinds)
    shares = np.bincount(pairs)[pairs[rows]] / batch.per_list(np.sign(kinds))[batch.lists[rows]]

    # With c_g of its i rows in group g, a prefix has i·KL = Σ c_g log(c_g / p_g) - i log i,
    # and each further row changes one term of that sum.
    numbers = np.arange(before.max(initial=0) + 2)
    x_log_x = numbers * np.log(np.maximum(numbers, 1))
    earlier = _earlier_of_same_kind(kinds[rows], rankings)
    running = np.append(0, np.cumsum(np.diff(x_log_x)[earlier] - np.log(shares)))
    divergence = (running[1:] - running[offsets[rankings]] - x_log_x[before + 1]) / (before + 1)

    weights = discounts(len(numbers))
    filled = np.flatnonzero(np.diff(offsets))
    each = sums(rankings, weights[before] * divergence, len(offsets) - 1)[filled]
    each /= np.cumsum(weights)[np.diff(offsets)[filled] - 1]
    first = entries[offsets[filled]]
    queries = batch.lists[stage.rows[first]]
    chances = np.broadcast_to(stage.chances, len(stage.rows))[first]
    return np.maximum(ratio(sums(queries, chances * each, count), sums(queries, chances, count)), 0)


def _earlier_of_same_kind(kinds: Ints, rankings: Ints) -> Ints:
    # A stable sort of small integers is a radix sort, which takes linear time.
    order = np.argsort(kinds.astype(np.min_scalar_type(kinds.max(initial=0))), kind="stable")
    new = (np.diff(kinds[order], prepend=-1) != 0) | (np.diff(rankings[order], prepend=-1) != 0)
    positions = np.arange(len(order))
    earlier = np.empty_like(positions)
    earlier[order] = positions - np.maximum.accumulate(positions * new)
    return earlier
