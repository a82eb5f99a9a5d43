"""Estimate how often each rank is seen, and correct clicks for it.

The position-based model says P(click) = attention[rank] * relevance[query, document]. Given a
document's total clicks, their split between ranks depends on attention alone, so that split is
what we fit. A joint fit (EM) must guess each relevance from a handful of clicks, which bends the
curve on sparse logs; this one has no relevance to guess.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from threadpoolctl import threadpool_limits

from reranker.clicks.tally import PositionCounts
from reranker.core.policy import Attention, position_weights

Vector = NDArray[np.float64]

MAX_FITTED_RANK = 200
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

    attention: Vector  # from rank 1: starts at 1 and never rises
    estimated: NDArray[np.bool_]  # whether the log told the fall to this rank from the one above
    error: Vector  # the relative standard error of the estimated falls down to this rank
    reason: str | None = None  # why the log could not tell

    @classmethod
    def stated(cls, attention: Vector, reason: str | None = None) -> "PositionBias":
        ranks = len(attention)
        return cls(attention / attention[0], np.zeros(ranks, bool), np.zeros(ranks), reason)


def fit_position_bias(
    pair: NDArray[np.int64],
    position: NDArray[np.int64],
    shown: Vector,
    clicks: Vector,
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
    return _estimate(PositionCounts(pair, position, shown, clicks, clicks), curve)


def corrected_labels(
    counts: PositionCounts, attention: NDArray[np.float64], clip: float
) -> NDArray[np.float64]:
    """Each pair's gain for each time that it was seen, on the scale of graded judgments.

    One factor scales all labels, so ratios hold. It puts the typical clicked document at 1,
    however rare clicks are, unless that would lift another above `MAX_LABEL`.
    """
    seen = np.maximum(attention, clip)[counts.position - 1]
    looks, squares, clicks, gain = (
        np.bincount(counts.pair, weights)
        for weights in (counts.shown * seen, counts.shown * seen**2, counts.clicks, counts.gain)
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


def _estimate(counts: PositionCounts, stated: Vector) -> PositionBias:
    """Fit attention where the log identifies it; elsewhere it falls as `stated` does."""
    ranks = min(len(stated), MAX_FITTED_RANK)
    shown, clicks = _moved_and_clicked(counts, ranks)
    if not shown.shape[0]:
        return PositionBias.stated(stated, "no clicked document was shown at two ranks")

    with threadpool_limits(1, "blas"):  # threads slow down matrices this small
        slopes, covariance = _fit(shown, clicks)
    widths = _widths(ranks)
    _, component = connected_components(shown.T @ shown, directed=False)
    known = component[1:] == component[:-1]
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
        curve = isotonic_regression(curve, weights=weights, increasing=False).x
    deeper = len(stated) - ranks
    return PositionBias(
        np.exp(curve - curve[0]),
        np.pad(known, (1, deeper)),
        np.pad(error, (0, deeper), mode="edge"),
    )


def _moved_and_clicked(
    counts: PositionCounts, ranks: int
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Showings and clicks by pair and rank, for the pairs that say something about attention."""
    kept = counts.position <= ranks
    pairs = int(counts.pair.max()) + 1
    moved = np.bincount(counts.pair, kept, pairs) > 1
    useful = moved & (np.bincount(counts.pair, counts.clicks * kept, pairs) > 0)
    kept &= useful[counts.pair]
    where = ((np.cumsum(useful) - 1)[counts.pair[kept]], counts.position[kept] - 1)
    shape = (int(useful.sum()), ranks)
    return (
        sparse.csr_array((counts.shown[kept], where), shape=shape),
        sparse.csr_array((counts.clicks[kept], where), shape=shape),
    )


def _widths(ranks: int) -> Vector:
    return np.log1p(1 / np.arange(1, ranks, dtype=np.float64))


def _fit(shown: sparse.csr_array, clicks: sparse.csr_array) -> tuple[Vector, Vector]:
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

    def evidence(prior: Vector) -> float:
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
        self.by_pair: Vector = clicks.sum(axis=1)
        self.by_rank: Vector = clicks.sum(axis=0)
        self.to_log_attention = -np.tri(ranks, ranks - 1, -1) * _widths(ranks)

    def value(self, slopes: Vector) -> float:
        logs = self.to_log_attention @ slopes
        logs -= logs.max()
        seen = self.shown @ np.exp(np.maximum(logs, -300))
        return float(self.by_rank @ logs - self.by_pair @ np.log(seen))

    def derivatives(self, slopes: Vector) -> tuple[Vector, Vector]:
        """The gradient, and the Hessian with its sign turned."""
        attention = np.exp(self.to_log_attention @ slopes)
        seen = self.shown @ attention
        expected = attention * (self.shown.T @ (self.by_pair / seen))
        scaled = sparse.diags_array(np.sqrt(self.by_pair) / seen) @ self.shown
        shared = (scaled.T @ scaled).toarray() * np.outer(attention, attention)
        basis = self.to_log_attention
        return basis.T @ (self.by_rank - expected), basis.T @ (np.diag(expected) - shared) @ basis

    def maximise(self, prior: Vector, slopes: Vector) -> Vector:
        """Newton's method with step halving; the objective is strictly concave."""

        def objective(at: Vector) -> float:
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
