"""Ranking measures on flat arrays. Query i owns the rows `offsets[i]:offsets[i + 1]`."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


def rank_order(scores: Floats, offsets: Ints) -> Ints:
    """Row indices that put each query's rows best first. Ties keep their order; NaN goes last."""
    keys = -np.asarray(scores, dtype=np.float64)
    order = np.arange(len(keys))
    starts, sizes = offsets[:-1], np.diff(offsets)
    in_order = np.ones(len(keys) + 1, dtype=bool)
    in_order[1:-1] = keys[1:] >= keys[:-1]
    in_order[offsets] = True
    if in_order.all():
        return order
    # Queries of one size sort as one matrix, several times faster than a sort on two keys.
    for size in np.flatnonzero(np.bincount(sizes)[2:]) + 2:
        first = starts[sizes == size][:, None]
        rows = first + np.arange(size)
        order[rows] = first + np.argsort(keys[rows], axis=1, kind="stable")
    return order


def top_rows(offsets: Ints, k: int | None) -> tuple[Ints, Ints, Ints]:
    """The row, the query and the rank (from 0) of each query's first k rows."""
    sizes = np.diff(offsets) if k is None else np.minimum(np.diff(offsets), k)
    queries = np.repeat(np.arange(len(sizes)), sizes)
    ranks = np.arange(len(queries)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return offsets[queries] + ranks, queries, ranks


def discounts(count: int) -> Floats:
    """nDCG's weight for each of the first `count` ranks: 1 / log2(1 + rank)."""
    return 1 / np.log2(np.arange(2, count + 2, dtype=np.float64))


def gains(labels: Floats) -> Floats:
    """The labels as trec_eval reads them: unjudged (NaN) and negative ones are worth nothing."""
    return np.fmax(np.asarray(labels, dtype=np.float64), 0.0)


def dcg(labels: Floats, offsets: Ints, k: int | None) -> Floats:
    """Each query's discounted gain over its first k labels, which are in ranked order."""
    rows, queries, ranks = top_rows(offsets, k)
    worth = gains(np.asarray(labels)[rows]) * discounts(ranks.max(initial=0) + 1)[ranks]
    return np.bincount(queries, worth, len(offsets) - 1).astype(np.float64, copy=False)


def ideal_dcg(labels: Floats, offsets: Ints, k: int | None) -> Floats:
    """Each query's `dcg` under the best order of its labels."""
    worth = gains(labels)
    useful = np.flatnonzero(worth > 0)  # usually a small part, and the rest need no sorting
    offsets = np.searchsorted(useful, offsets)
    return dcg(worth[useful][rank_order(worth[useful], offsets)], offsets, k)


def ndcg(labels: Floats, offsets: Ints, k: int | None, ideal: Floats | None = None) -> Floats:
    """Each query's nDCG@k, with trec_eval's linear gain; NaN where nothing is relevant.

    `labels` are in ranked order. `ideal` is each query's `ideal_dcg`: pass it to count relevant
    documents that were not retrieved, or to save computing it again.
    (Järvelin and Kekäläinen, Cumulated Gain-Based Evaluation of IR Techniques, TOIS 2002.)
    """
    return ratio(dcg(labels, offsets, k), ideal_dcg(labels, offsets, k) if ideal is None else ideal)


def ratio(top: Floats, bottom: Floats) -> Floats:
    """`top / bottom`, and NaN where there is nothing to divide by."""
    result = np.full(np.broadcast(top, bottom).shape, np.nan)
    np.divide(top, bottom, out=result, where=bottom > 0)
    return result
