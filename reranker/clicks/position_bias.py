"""Estimate how often each rank is seen, and correct clicks for it.

The position-based model says P(click) = attention[rank] * relevance[query, document]. Given a
document's total clicks, their split between ranks depends on attention alone, so that split is
what we fit. A joint fit (EM) must guess each relevance from a handful of clicks, which bends the
curve on sparse logs; this one has no relevance to guess.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from threadpoolctl import threadpool_limits

from reranker.core.measures import Floats, Ints, discounts
from reranker.core.policy import Attention, position_weights

MAX_FITTED_RANK = 200
SHORTEST_PAGE = 5  # most searches on a site may have just one or two results
# The largest standard error, of the log of a ratio of attention, that still counts as knowing it.
MAX_ERROR = 0.25
# How fast the curve's slope may drift on log-log axes: from a power law to almost no restraint.
_ROUGHNESS = np.geomspace(0.02, 20, 13)
_SLOPE_SPREAD = 10.0

DEFAULT_CLIP = 0.02
# One click on a document that was hardly seen is mostly luck, and under a softmax it would rule
# its query. Cutting at the typical rate itself would undo the correction on a sparse log.
LUCK = 2.0  # the most that one click is worth, in typical rates
MAX_LABEL = 10.0


@dataclass(frozen=True)
class PositionBias:
    """How often each rank is seen, and how well the log could tell."""

    attention: Floats  # from rank 1: starts at 1, and never rises within a page
    estimated: NDArray[np.bool_]  # whether the log told the fall to this rank from the one above
    error: Floats  # the relative standard error of the estimated falls down to this rank
    reason: str | None = None  # why the log could not tell

    @classmethod
    def stated(cls, attention: Floats, reason: str | None = None) -> "PositionBias":
        ranks = len(attention)
        return cls(attention / attention[0], np.zeros(ranks, bool), np.zeros(ranks), reason)

    def with_doubt(self) -> tuple[Floats, Floats]:
        """The attention that estimates of clicks use, and the standard error of its logarithm."""
        if not self.reason:
            return self.attention, self.error
        # The log cannot tell: halfway between the two usual curves, each one standard error away.
        gentle = discounts(len(self.attention))
        steep = 1 / np.arange(1, len(gentle) + 1)
        return np.sqrt(gentle * steep), np.log(gentle / steep) / 2


def fit_position_bias(
    pair: Ints,
    position: Ints,
    shown: Floats,
    clicks: Floats,
    attention: Attention = None,
) -> PositionBias:
    """How often each rank is seen. The arrays have one entry for each pair and position.

    Args:
        pair: a number, from 0, for each query and document.
        position: where it was shown, from 1.
        shown: how often it was shown there.
        clicks: how many of those showings drew a click.
        attention: a curve to take as it is, in place of an estimate.
    """
    curve = position_weights(attention, int(position.max()), None)
    # Ranks past the end of a list were shown too, so they keep its last weight.
    curve = np.maximum(curve, curve[curve > 0].min())
    if attention is not None:
        return PositionBias.stated(curve)
    ranks = min(len(curve), MAX_FITTED_RANK)
    kept = position <= ranks
    # Only a pair that moved and was clicked says something about attention.
    useful = (np.bincount(pair, kept) > 1) & (np.bincount(pair, clicks * kept) > 0)
    if not useful.any():
        return PositionBias.stated(curve, "no clicked document was shown at two ranks")
    kept &= useful[pair]
    where, shape = ((useful.cumsum() - 1)[pair[kept]], position[kept] - 1), (useful.sum(), ranks)
    shown_at, clicks_at = (sparse.csr_array((one[kept], where), shape) for one in (shown, clicks))
    return _estimate(shown_at, clicks_at, curve, first_page(position, shown))


def first_page(positions: Ints, shown: Floats) -> int:
    """A page ends where over half of the searches stop at once. Short lists end bit by bit."""
    reached = np.maximum.accumulate(np.bincount(positions, shown)[::-1])[::-1]  # past adverts too
    ends = np.flatnonzero(np.append(reached[1:], 0) < reached / 2)
    return int(ends[ends >= min(SHORTEST_PAGE, positions.max())][0])


def corrected_labels(counts: pd.DataFrame, attention: Floats, clip: float) -> Floats:
    """Each pair's gain for each time that it was seen, on the scale of graded judgments.

    One factor scales all labels, so ratios hold. It puts the typical clicked document at 1,
    however rare clicks are, unless that would lift another above `MAX_LABEL`.
    """
    seen = np.maximum(attention, clip)[counts["position"] - 1]
    shown = counts["shown"]
    looks, squares, clicks, gain = (
        np.bincount(counts["pair"], weights)
        for weights in (shown * seen, shown * seen**2, counts["clicks"], counts["gain"])
    )
    # How often a clicked document is clicked again, per further look. Unlike the mean rate of
    # clicked documents, this is not inflated by those that were shown only once or twice.
    again = (clicks * (clicks - 1) / looks).sum()
    chances = (clicks * (1 - squares / looks**2)).sum()
    typical = min(1.0, (again + 1) / (chances + 1))

    # Luck seldom repeats, so the limit rises fast with further clicks, up to what is possible.
    highest_rate = LUCK * np.minimum(1, typical * np.maximum(clicks, 1) ** 2)
    relevance = gain / np.maximum(looks, clicks / highest_rate)
    unit = max(typical * gain.sum() / clicks.sum(), relevance.max() / MAX_LABEL)
    # Rounding hides the order of summation, so that equal records give equal labels.
    return np.asarray(np.round(relevance / unit, 12), np.float64)


def _estimate(
    shown: sparse.csr_array, clicks: sparse.csr_array, stated: Floats, page: int
) -> PositionBias:
    """Fit counts by pair and rank. Where they cannot tell, attention falls as `stated` does."""
    ranks = shown.shape[1]
    with threadpool_limits(1, "blas"):  # threads slow down matrices this small
        slopes, covariance = _fit(shown, clicks)
    widths = _widths(ranks)
    # Whether a chain of documents that moved leads from each rank to the next.
    known = np.linalg.matrix_power((shown.T @ shown).toarray() > 0, ranks).diagonal(1).copy()
    known &= widths * np.sqrt(covariance.diagonal()) <= MAX_ERROR
    paths = np.tri(ranks, ranks - 1, -1) * (widths * known)
    error = np.sqrt(((paths @ covariance) * paths).sum(axis=1))
    if not known.any() or error[:10].max() > MAX_ERROR:
        return PositionBias.stated(
            stated, f"only {clicks.sum():,.0f} clicks fell on documents shown at several ranks"
        )

    falls = -np.diff(np.log(stated))
    falls[: ranks - 1][known] = (slopes * widths)[known]
    curve = np.r_[0, -falls.cumsum()]
    if (falls < 0).any():
        from scipy.optimize import isotonic_regression  # slow to import, and seldom needed

        weights = np.ones(len(stated))
        weights[:ranks] += clicks.sum(axis=0)
        # Whoever opens a page looks at its top, so only there may attention rise.
        for one in (slice(top, top + page) for top in range(0, len(curve), page)):
            curve[one] = isotonic_regression(curve[one], weights=weights[one], increasing=False).x
    deeper = len(stated) - ranks
    return PositionBias(
        np.exp(curve - curve[0]),
        np.pad(known, (1, deeper)),
        np.pad(error, (0, deeper), mode="edge"),
    )


def _widths(ranks: int) -> Floats:
    return np.log1p(1 / np.arange(1, ranks, dtype=np.float64))


def _fit(shown: sparse.csr_array, clicks: sparse.csr_array) -> tuple[Floats, Floats]:
    """The curve's downward slopes between ranks on log-log axes, and their covariance.

    Neighbouring slopes are drawn together, as strongly as the marginal likelihood supports. Thin
    ranks thus borrow from their neighbours, while a well-attested cliff stays.
    """
    likelihood = _Likelihood(shown, clicks)
    widths = _widths(shown.shape[1])
    drift = np.diff(np.eye(len(widths)), axis=0) / np.sqrt(widths[1:, None])
    level = np.diag(widths / widths.sum()) / _SLOPE_SPREAD**2
    priors = [drift.T @ drift / roughness**2 + level for roughness in _ROUGHNESS]

    rough = likelihood.maximise(priors[-1], np.zeros(len(widths)))
    gradient, information = likelihood.derivatives(rough)
    pull = gradient + information @ rough

    def evidence(prior: Floats) -> float:
        fit = pull @ np.linalg.solve(information + prior, pull)
        return float(fit + np.linalg.slogdet(prior)[1] - np.linalg.slogdet(information + prior)[1])

    prior = max(priors, key=evidence)
    slopes = likelihood.maximise(prior, rough)
    return slopes, np.linalg.inv(likelihood.derivatives(slopes)[1] + prior)


class _Likelihood:
    """Each click of a pair falls on a rank in proportion to showings there times attention."""

    def __init__(self, shown: sparse.csr_array, clicks: sparse.csr_array) -> None:
        ranks = shown.shape[1]
        self.shown = shown
        self.by_pair: Floats = clicks.sum(axis=1)
        self.by_rank: Floats = clicks.sum(axis=0)
        self.to_log_attention = -np.tri(ranks, ranks - 1, -1) * _widths(ranks)

    def value(self, slopes: Floats) -> float:
        logs = self.to_log_attention @ slopes
        logs -= logs.max()
        seen = self.shown @ np.exp(np.maximum(logs, -300))
        return float(self.by_rank @ logs - self.by_pair @ np.log(seen))

    def derivatives(self, slopes: Floats) -> tuple[Floats, Floats]:
        """The gradient, and the Hessian with its sign turned."""
        attention = np.exp(self.to_log_attention @ slopes)
        seen = self.shown @ attention
        expected = attention * (self.shown.T @ (self.by_pair / seen))
        scaled = sparse.diags_array(np.sqrt(self.by_pair) / seen) @ self.shown
        shared = (scaled.T @ scaled).toarray() * np.outer(attention, attention)
        basis = self.to_log_attention
        return basis.T @ (self.by_rank - expected), basis.T @ (np.diag(expected) - shared) @ basis

    def maximise(self, prior: Floats, slopes: Floats) -> Floats:
        """Newton's method with step halving; the objective is strictly concave."""

        def objective(at: Floats) -> float:
            return self.value(at) - float(at @ prior @ at) / 2

        for _ in range(100):
            gradient, information = self.derivatives(slopes)
            gradient -= prior @ slopes
            step = np.linalg.solve(information + prior, gradient)
            # A far step could leave the range of exp().
            step /= max(1.0, np.abs(self.to_log_attention @ step).max() / 3)
            if gradient @ step < 1e-6:
                return slopes + step
            floor = objective(slopes)
            while objective(slopes + step) < floor and gradient @ step > 1e-6:
                step /= 2
            slopes = slopes + step
        return slopes
