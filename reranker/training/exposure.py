"""The exposure that scores give each group, and how much of a gap chance explains."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from reranker.core.dues import parts_due
from reranker.core.kernels import kernel
from reranker.core.measures import Floats, Ints, rank_order, ratio
from reranker.training.datasets.groups import Groups, Mask
from reranker.training.datasets.parts import Parts
from reranker.training.learner import Scored

# How often, at most, groups that are level may be taken to have one that is behind.
FALSE_ALARMS = 0.02
EVEN = 0.99

# The sums for each value, over its rows. Each row counts by its query's weight.
_SUMS = _ROWS, _SQUARED_WEIGHTS, _SEEN, _SQUARED_SEEN, _MIXED, _DUE = range(6)
_FEW_RANKS = 50


@dataclass(frozen=True)
class Exposure:
    """For each group, its exposure per row over the rest's; for a seller, over its due."""

    ratios: Floats  # NaN if no list sets the group beside another
    errors: Floats  # their standard errors, were ranks dealt without regard to groups

    @classmethod
    def of(
        cls, parts: Parts[Scored], groups: Groups, attention: Floats, lifts: Floats
    ) -> "Exposure":
        """`attention` is that of the ranks that are seen. Tied rows share their places."""
        is_known = groups.known.sum(axis=0) > 0
        sellers = np.unique(groups.attribute_of[groups.is_seller])
        sums = np.sum(parts.collect(_sums, attention, groups.by_value(lifts), is_known, sellers), 0)
        own, everyone = (groups.members @ sums).T, (groups.known @ sums)[groups.attribute_of].T
        rest = everyone - own
        rate, rest_rate, mean = (ratio(one[_SEEN], one[_ROWS]) for one in (own, rest, everyone))
        variance = (everyone[_SQUARED_SEEN] / everyone[_ROWS] - mean**2).clip(0)
        with np.errstate(all="ignore"):
            noise = sum(one[_SQUARED_WEIGHTS] / one[_ROWS] ** 2 for one in (own, rest))
            of_rest = np.array([rate, np.sqrt(variance * noise)]) / rest_rate
            of_due = np.array([own[_SEEN], np.sqrt(variance * own[_SQUARED_WEIGHTS])]) / own[_DUE]
        figures = np.where(groups.is_seller, of_due, of_rest)
        return cls(*np.where(own[_MIXED] > 0, figures, np.nan))

    @property
    def margins(self) -> Floats:
        """How far chance may move each ratio, allowing for the number of groups."""
        compared = max(int(np.isfinite(self.ratios).sum()), 2)
        return np.asarray(ndtri(1 - FALSE_ALARMS / compared) * self.errors)

    @property
    def floors(self) -> Floats:
        """How low another order may take each group. One that is ahead may lose its lead."""
        return np.minimum(self.ratios, EVEN)

    def clearly_under(self, levels: Floats | float) -> Mask:
        return self.ratios < levels - self.margins


def _sums(
    part: Scored, attention: Floats, lifts: Floats, is_known: NDArray[np.bool_], sellers: Ints
) -> Floats:
    """Shape (values, sums). Those of a table's parts add up."""
    judgments, offsets = part.judgments, part.judgments.offsets
    scores = part.scores + judgments.by_row(lifts) if lifts.any() else part.scores
    scores, seen = np.fmax(scores, -1e308), np.zeros(len(scores))
    if len(attention) > _FEW_RANKS:  # inserting many scores is quick only if they are sorted
        order = rank_order(scores, offsets)
        _share_attention(scores[order], offsets, attention, seen)
        seen[order] = seen.copy()
    else:
        _share_attention(scores, offsets, attention, seen)
    sums = np.zeros((len(is_known), len(_SUMS)))
    for codes in judgments.codes:
        _add_lists(seen, offsets, codes, judgments.query_weights, is_known, sums)
    for codes in judgments.codes[sellers]:
        sums[:, _DUE] += _dues(seen, offsets, codes, judgments.query_weights, is_known)
    return sums


def _dues(
    seen: Floats, offsets: Ints, codes: NDArray[np.int32], weights: Floats, is_known: Mask
) -> Floats:
    """What each value is due, as the ledger counts it for sellers."""
    known = is_known[codes]
    queries = np.repeat(np.arange(len(weights)), np.diff(offsets))[known]
    claims, claimants = np.unique(queries * len(is_known) + codes[known], return_inverse=True)
    parts = parts_due(claimants, queries, np.ones(len(queries)), "best_hit")
    given = np.bincount(queries, seen[known], len(weights)) * weights
    of_query, of_value = np.divmod(claims, len(is_known))
    return np.bincount(of_value, parts * given[of_query], len(is_known)).astype(np.float64)


@kernel()
def _share_attention(scores: Floats, offsets: Ints, attention: Floats, seen: Floats) -> None:
    best, best_rows = np.empty(len(attention)), np.empty(len(attention), np.int64)
    for query in range(len(offsets) - 1):
        first, end = offsets[query], offsets[query + 1]
        depth = min(len(attention), end - first)
        # An insertion sort that keeps only the rows that are seen.
        for row in range(first, end):
            if row - first >= depth and scores[row] <= best[depth - 1]:
                continue
            rank = min(row - first, depth - 1)
            while rank > 0 and best[rank - 1] < scores[row]:
                best[rank], best_rows[rank] = best[rank - 1], best_rows[rank - 1]
                rank -= 1
            best[rank], best_rows[rank] = scores[row], row
        start, total = 0, 0.0
        for rank in range(depth):
            total += attention[rank]
            if rank + 1 < depth and best[rank + 1] < best[rank]:
                for place in range(start, rank + 1):
                    seen[best_rows[place]] = total / (rank + 1 - start)
                start, total = rank + 1, 0.0
        # The last tie may reach beyond the ranks that are seen.
        tied = 0
        for row in range(first, end):
            tied += scores[row] == best[start]
        for row in range(first, end):
            if scores[row] == best[start]:
                seen[row] = total / tied


@kernel()
def _add_lists(
    seen: Floats,
    offsets: Ints,
    codes: NDArray[np.int32],
    weights: Floats,
    is_known: NDArray[np.bool_],
    sums: Floats,
) -> None:
    for query, weight in enumerate(weights):
        first, end, last, is_mixed = offsets[query], offsets[query + 1], -1, False
        for row in range(first, end):
            if is_known[codes[row]]:
                is_mixed |= last >= 0 and last != codes[row]
                last = codes[row]
        for row in range(first, end):
            sums[codes[row], _ROWS] += weight
            sums[codes[row], _SQUARED_WEIGHTS] += weight**2
            sums[codes[row], _SEEN] += weight * seen[row]
            sums[codes[row], _SQUARED_SEEN] += weight * seen[row] ** 2
            sums[codes[row], _MIXED] += is_mixed
