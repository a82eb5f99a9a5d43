"""How far chance can move a ratio or a mean.

Totals such as exposure are taken for counts of events that come in lumps. A total's *lump* is its
variance over its mean: 1 for a count of independent events, and more where repeats of a query, or
of a document, bring the same luck again. Totals divided by their lump are compared as counts are,
so a total of 0, or of very little, needs no special rule.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from reranker.audit.arrays import part_of
from reranker.core.measures import Floats, ratio

Z_95 = 1.96
MIN_QUERIES = 10  # with fewer, the interval of a mean is far too narrow
# The chance of calling fair data a gap, over all of an audit's comparisons together.
FALSE_ALARMS = 0.02


class Ratios(NamedTuple):
    """Each group's rate over that of the reference. Where it is undefined, all are NaN."""

    value: Floats
    low: Floats  # the ends of a 95% interval
    high: Floats
    surprise: Floats  # by how many standard deviations it is under what was promised
    reference: int | None  # None: each group is compared with its own due
    has_interval: bool  # there is more than one query to learn the spread from
    is_repetitive: bool  # it is the few documents that widen the interval, not the few queries


def threshold(comparisons: float) -> float:
    """The surprise that chance does not explain in so many comparisons (Bonferroni)."""
    return -NormalDist().inv_cdf(FALSE_ALARMS / max(comparisons, 1))


def interval(got: Floats, other: Floats) -> tuple[Floats, Floats]:
    """Wilson's interval for the ratio of two counts."""
    product, spread = 2 * got * other, Z_95**2 * (got + other)
    root = product + spread + np.sqrt(spread * (2 * product + spread))
    return ratio(2 * got**2, root), np.where(other > 0, part_of(root, 2 * other**2), np.inf)


def surprise(got: Floats, other: Floats, odds: Floats) -> Floats:
    """How far `got` is under `odds` times `other`: the root of the binomial deviance."""
    expected = (got + other) * odds / (1 + odds)
    rest = got + other - expected
    missing = np.maximum(expected - got - 0.5, 0)  # half a count makes the tail that of a count
    got = np.maximum(expected - missing, 1e-300)
    deviance = got * np.log(got / np.maximum(expected, 1e-300))
    deviance += (rest + missing) * np.log1p(part_of(missing, rest))
    return np.asarray(np.sqrt(np.maximum(2 * deviance, 0)))


def excess_surprise(squares: Floats, expected: Floats, variance: Floats) -> Floats:
    """How far a sum of squares is over its mean, by Wilson and Hilferty's approximation."""
    spread = part_of(variance, 9 * expected**2)
    return part_of(np.cbrt(part_of(squares, expected)) - 1 + spread, np.sqrt(spread))


def mean_and_error(totals: Floats, counts: Floats) -> tuple[Floats, Floats]:
    """Along the last axis, whose entries are independent: the mean, and its standard error."""
    count, units = counts.sum(axis=-1), np.count_nonzero(counts, axis=-1)
    mean = ratio(totals.sum(axis=-1), count)
    squares = ((totals - np.nan_to_num(mean)[..., None] * counts) ** 2).sum(axis=-1)
    error = ratio(np.sqrt(squares * units / np.maximum(units - 3, 1)), count)  # as Student's is
    return mean, np.where(units >= MIN_QUERIES, error, np.nan)


def with_interval(name: str, value: Floats, error: Floats) -> dict[str, Floats]:
    return {name: value, f"{name}_low": value - Z_95 * error, f"{name}_high": value + Z_95 * error}
