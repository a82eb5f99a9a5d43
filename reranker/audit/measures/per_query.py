"""Measures of one query at a time, in expectation over a stage's rankings."""

import numpy as np

from reranker.audit.measures.batch import Batch, ClickRates, GroupMembers, Stage, sums
from reranker.core.measures import Floats, Ints, discounts, gains, rank_order, ratio, top_rows


def relevance(batch: Batch, stage: Stage, selected: Floats, k: int | None) -> dict[str, Floats]:
    """nDCG@k and precision@k, where something is relevant; and the judged share of the top k."""
    if batch.labels is None or batch.ideal is None:
        return {}
    worth = gains(batch.labels)
    discount = stage.expected(discounts(stage.ranks.max(initial=0) + 1)[stage.ranks], len(worth))
    shown = batch.per_list(selected)
    precision = batch.per_list(selected * (worth > 0)) / (k or shown)
    return {
        "ndcg": ratio(batch.per_list(discount * worth), batch.ideal),
        "precision": np.where(batch.ideal > 0, precision, np.nan),
        "judged_share": ratio(batch.per_list(selected * ~np.isnan(batch.labels)), shown),
    }


def clicks(batch: Batch, log: ClickRates, stage: Stage) -> dict[str, Floats]:
    """The clicks that a stage can expect: each document's attention times its clicks per look.

    (Oosterhuis and de Rijke, Policy-Aware Unbiased Learning to Rank for Top-k Rankings,
    SIGIR 2020, with the attention that a document really got in place of the planned one.)
    """
    size = int(batch.offsets[-1])
    on_page = stage.ranks < log.page_sizes[batch.lists[stage.rows]]
    ranks = np.minimum(stage.ranks, log.attention.shape[1] - 1)
    looks, tilted_looks = (stage.expected(curve[ranks] * on_page, size) for curve in log.attention)
    rates, tilted_rates = np.nan_to_num(log.rates)
    measures = {
        "clicks": looks * rates,
        "tilted_clicks": tilted_looks * tilted_rates,
        "looks": looks,
        "unsupported_looks": looks * np.isnan(log.rates[0]),
    }
    return {
        name: np.where(log.page_sizes > 0, batch.per_list(values), np.nan)
        for name, values in measures.items()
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


def ndkl(batch: Batch, stage: Stage, members: GroupMembers, window_shares: Floats) -> Floats:
    """How far each prefix's mix of groups is from the query's own, averaged with nDCG's discount.

    `window_shares` holds, for each row, its kind's share of the query's rows of known group.
    Rows of unknown group are passed over. (Geyik, Ambler and Kenthapadi, Fairness-Aware Ranking
    in Search and Recommendation Systems, KDD 2019.)
    """
    count = len(batch.blocks)
    entries = np.flatnonzero(members.known[stage.rows])
    offsets = np.searchsorted(entries, stage.offsets)
    _, rankings, before = top_rows(offsets, None)
    rows = stage.rows[entries]

    # With c_g of its i rows in group g, a prefix has i·KL = Σ c_g log(c_g / p_g) - i log i,
    # and each further row changes one term of that sum.
    numbers = np.arange(before.max(initial=0) + 2)
    x_log_x = numbers * np.log(np.maximum(numbers, 1))
    earlier = _earlier_of_same_kind(members.kinds[rows], rankings)
    running = np.append(0, np.cumsum(np.diff(x_log_x)[earlier] - np.log(window_shares[rows])))
    divergence = (running[1:] - running[offsets[rankings]] - x_log_x[before + 1]) / (before + 1)

    weights = discounts(len(numbers))
    filled = np.flatnonzero(np.diff(offsets))
    each = sums(rankings, weights[before] * divergence, len(offsets) - 1)[filled]
    each /= np.cumsum(weights)[np.diff(offsets)[filled] - 1]
    first = entries[offsets[filled]]
    queries, chances = batch.lists[stage.rows[first]], stage.chances[first]
    return np.maximum(ratio(sums(queries, chances * each, count), sums(queries, chances, count)), 0)


def _earlier_of_same_kind(kinds: Ints, rankings: Ints) -> Ints:
    # A stable sort of small integers is a radix sort, which takes linear time.
    order = np.argsort(kinds.astype(np.min_scalar_type(kinds.max(initial=0))), kind="stable")
    new = (np.diff(kinds[order], prepend=-1) != 0) | (np.diff(rankings[order], prepend=-1) != 0)
    positions = np.arange(len(order))
    earlier = np.empty_like(positions)
    earlier[order] = positions - np.maximum.accumulate(positions * new)
    return earlier
