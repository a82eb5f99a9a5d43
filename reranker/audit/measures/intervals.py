"""Two kinds of doubt about a figure: chance, and labels that are missing.

A *sampled* array has one row for each sample: row 0 is the data, and the others are resamples.
All stages and arms share the resamples, so that differences between them are paired.
"""

from functools import cache
from typing import Any

import numpy as np

from reranker.audit.measures.batch import BLOCKS
from reranker.core.measures import Floats, ratio

RESAMPLES = 1000
MIN_QUERIES = 10  # with fewer, a bootstrap interval is far too narrow


@cache
def _weights() -> Floats:
    """How many times each sample holds each block: a Poisson bootstrap, with a fixed seed."""
    return np.vstack([np.ones(BLOCKS), np.random.default_rng(0).poisson(1, (RESAMPLES, BLOCKS))])


def resampled(by_block: Floats, lists: Floats) -> Floats:
    """The totals of (groups, blocks) in each sample, or in the data alone if they are too few.

    `lists` is the number of lists in each block.
    """
    if by_block.shape[1] == 1 or np.count_nonzero(lists) < MIN_QUERIES:
        return np.atleast_2d(by_block.sum(axis=1))
    return _weights() @ by_block.T


def padded(sampled: Floats) -> Floats:
    """One figure's samples, with NaN for the resamples that it lacks."""
    return np.pad(sampled, (0, 1 + RESAMPLES - len(sampled)), constant_values=np.nan)


def sampled_mean(totals: Floats | None) -> Floats:
    """The mean of a measure in each sample, from its total and its count in each block."""
    if totals is None:
        return padded(np.empty(0))
    return padded(ratio(*resampled(totals, totals[1]).T))


def standard_errors() -> Floats:
    """For each sample, by how many standard errors an estimated input is off."""
    return np.append(0, np.random.default_rng(1).normal(size=RESAMPLES))


def with_interval(name: str, sampled: Floats) -> dict[str, Any]:
    """The estimate and its 95% percentile interval, over the resamples that define it."""
    # Rounding keeps arithmetic's last digit from pushing an exact 0.8 under the line.
    point = sampled[0].round(12)
    ordered = np.sort(sampled[1:], axis=0)  # NaN sorts last
    defined = np.count_nonzero(~np.isnan(ordered), axis=0)
    bounds = [np.full_like(point, np.nan)] * 2
    if len(ordered):
        places = np.rint(np.multiply.outer([0.025, 0.975], np.maximum(defined - 1, 0)))
        bounds = list(np.take_along_axis(ordered, places.astype(int), axis=0).round(12))
    return {name: point, f"{name}_low": bounds[0], f"{name}_high": bounds[1]}


def against_highest(rates: Floats) -> Floats:
    """Each group's sampled rate over that of the group whose rate is highest in the data."""
    if np.count_nonzero(~np.isnan(rates[0])) < 2:  # a lone group is not at parity with anyone
        return np.full_like(rates, np.nan)
    # The reference stays fixed: each resample's own maximum would drag every interval down.
    return ratio(rates, rates[:, [np.nanargmax(rates[0])]])


def ratio_range(
    name: str, totals: Floats, counts: Floats, unknown_totals: Floats, unknown_counts: Floats
) -> dict[str, Floats]:
    """The least and the most that each group's ratio could be, whatever the missing labels are.

    A group's rate is `totals / counts`, and NaN leaves it out. The other two arrays have an entry
    for each document of unknown group, which may join any group.
    """
    used = (unknown_counts > 0) | (unknown_totals > 0)
    unknown_totals, unknown_counts = unknown_totals[used], unknown_counts[used]
    lowest = _lowest_rates(totals, counts, unknown_totals, unknown_counts)
    highest = -_lowest_rates(-totals, counts, -unknown_totals, unknown_counts)
    least = ratio(lowest, np.maximum(lowest, _best_of_others(highest)))
    most = ratio(highest, np.maximum(highest, _best_of_others(lowest)))
    return {f"{name}_min": least.round(12), f"{name}_max": most.round(12)}


def _lowest_rates(
    totals: Floats, counts: Floats, unknown_totals: Floats, unknown_counts: Floats
) -> Floats:
    """A rate is lowest once the group has taken in every document that lies below it."""
    own_rates = unknown_totals / np.maximum(unknown_counts, 1e-12)
    order = np.argsort(own_rates)
    own_rates = own_rates[order]
    more_total = np.append(0, unknown_totals[order].cumsum())
    more_count = np.append(0, unknown_counts[order].cumsum())
    rates = ratio(totals, counts)
    while True:  # Dinkelbach's method: it takes a few rounds
        taken = np.searchsorted(own_rates, rates)
        lower = ratio(totals + more_total[taken], counts + more_count[taken])
        if not (lower < rates).any():
            return rates
        rates = np.minimum(rates, lower)


def _best_of_others(rates: Floats) -> Floats:
    defined = np.sort(rates[~np.isnan(rates)])
    if len(defined) < 2:
        return np.full_like(rates, np.nan)
    best: Floats = np.where(rates == defined[-1], defined[-2], defined[-1])
    return best
