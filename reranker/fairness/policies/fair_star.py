"""FA*IR (Zehlike and others, CIKM 2017): a least number of protected documents in every prefix."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from indexer.errors import EvenrankError
from reranker.core.distribution import Floats, Indices, RankingDistribution
from reranker.core.kernels import kernel
from reranker.core.policy import Attention, Depth
from reranker.fairness.inputs import Columns, check_utilities, read_fraction
from reranker.fairness.membership import Membership
from reranker.fairness.policies.base import QueryPolicy
from reranker.fairness.shares import GivenShares, Shares, check_fixed, read_shares
from reranker.fairness.solver.rates import FLOOR
from reranker.fairness.solver.sorting import sort_in_tiers


class FairStar(QueryPolicy):
    """The best single ranking whose every prefix passes a binomial test on protected documents.

    Args:
        protected: the groups that together form the protected side. Every other document,
            of unknown group too, is on the other side.
        p: the protected side's target share. By default its part of `shares`, else of the window.
        alpha: how often a ranking drawn at random with that share may fail the test.
        adjust: correct alpha for testing every prefix. Without it, each prefix is tested at alpha.
        depth: the prefixes tested; None for all.
        attention: used only to report exposure and utility.
        shares, intersect, max_per_page: as in `FairExposure`.
    """

    needs_groups = True

    def __init__(
        self,
        protected: Iterable[Any] | None,
        p: float | None = None,
        *,
        alpha: float = 0.1,
        adjust: bool = True,
        depth: Depth = "auto",
        attention: Attention = None,
        shares: GivenShares | None = None,
        intersect: bool = False,
        max_per_page: int | None = None,
    ) -> None:
        super().__init__(attention, depth, protected, max_per_page)
        if not self.protected:
            raise EvenrankError(
                "fa_ir needs a protected group. Name one, as in protected=['female']."
            )
        self.p = None if p is None else read_fraction("p", p, "the protected side's share")
        self.alpha = read_fraction("alpha", alpha, "0.1 is usual")
        self.adjust = adjust
        self._membership = Membership(self.protected, intersect)
        self._shares = read_shares(shares)
        check_fixed(self._shares)

    def __repr__(self) -> str:
        return f"FairStar({sorted(self.protected)}, p={self.p}, alpha={self.alpha:g})"

    def _plan(
        self,
        utilities: Floats,
        columns: Columns,
        shares: GivenShares | None,
        attention: Floats,
        seen: Floats,
        tiers: Indices,
    ) -> RankingDistribution:
        self._check(utilities)
        n = len(utilities)
        protected = np.zeros(n, np.bool_)
        for codes, _ in self._membership.encode(columns).values():
            # Only protected groups have a floor. Each layer of codes covers all n documents.
            protected[np.flatnonzero(codes & FLOOR) % max(n, 1)] = True
        count = int(np.count_nonzero(protected))
        stated = self._target(self._shares if shares is None else read_shares(shares))
        p = count / max(n, 1) if stated is None else stated
        table = minimum_counts(len(seen), p, self.alpha, self.adjust)
        order, tier_end = sort_in_tiers(utilities, tiers)
        ranking, moved, shortfall = _merge(order, tier_end, protected, table)

        plan = RankingDistribution(ranking[None], np.ones(1), utilities, attention)
        if p and n and not count:
            plan.missing_groups, shortfall = tuple(sorted(self.protected)), max(shortfall, p)
        if shortfall:
            plan.status, plan.shortfall = "closest", shortfall
        elif count in (0, n):
            plan.status = "single_group"
        elif not moved:
            plan.status = "already_fair"
        return plan

    def _check(self, utilities: Floats) -> None:
        check_utilities(utilities)

    def _target(self, shares: dict[str | None, Shares]) -> float | None:
        if self.p is not None or not shares:
            return self.p
        named = [
            sum(given.weights.get(key, 0.0) for key in self.protected) / given.total
            for given in shares.values()
            if not self.protected.isdisjoint(given.weights)
        ]
        if named:
            return min(1.0, max(named))
        return max(given.rest for given in shares.values())  # what the shares leave to others


@lru_cache(maxsize=1024)
def minimum_counts(k: int, p: float, alpha: float = 0.1, adjust: bool = True) -> Indices:
    """The least number of protected documents among the first 1, 2, ... k. Do not modify it.

    Entry i is the alpha quantile of Binomial(i + 1, p). With `adjust`, alpha is first lowered
    just until `failure_rate` is at most the alpha given.
    """
    table = _quantiles(k, p, alpha)
    if adjust and failure_rate(table, p) > alpha:
        low, high = alpha / k, alpha  # the first is Bonferroni's, which always suffices
        strict, table = table, _quantiles(k, p, low)
        while strict.sum() - table.sum() > 1 and high - low > 1e-12 * high:
            middle = (low + high) / 2
            trial = _quantiles(k, p, middle)
            if failure_rate(trial, p) > alpha:
                high, strict = middle, trial
            else:
                low, table = middle, trial
    return table


@kernel()
def failure_rate(table: Indices, p: float) -> float:
    """The chance that a ranking, protected at each rank with chance p, falls below the table."""
    passing = np.zeros(len(table) + 2)  # by the count of protected documents so far
    passing[0], least, most, failed = 1.0, 0, 0, 0.0
    for required in table:
        most += int(passing[most] > 1e-30)
        for count in range(most, least, -1):
            passing[count] += p * (passing[count - 1] - passing[count])
        passing[least] *= 1 - p
        while least < required:
            failed += passing[least]
            least += 1
        most = max(most, least)
    return failed


@kernel()
def _quantiles(k: int, p: float, alpha: float) -> Indices:
    """Walk along the boundary, updating P(X = count) and P(X <= count) as either index grows."""
    table = np.zeros(k, np.int64)
    count, exactly, at_most = 0, 1.0, 1.0
    for trials in range(1, k + 1):
        if p == 1:
            count = trials
        else:
            at_most -= p * exactly
            exactly *= (1 - p) * trials / (trials - count)
            if at_most < alpha * (1 - 1e-12):
                count += 1
                exactly *= (trials - count + 1) / count * p / (1 - p)
                at_most += exactly
        table[trials - 1] = count
    return table


@kernel()
def _merge(
    order: Indices, tier_end: Indices, protected: NDArray[np.bool_], table: Indices
) -> tuple[Indices, bool, float]:
    """Take documents in `order`, but the tier's next protected one whenever the table demands it.

    Returns the ranking, whether any document moved, and the largest fraction of the required
    documents that a prefix lacks.
    """
    n = len(order)
    ranking = np.zeros(n, np.int64)
    next_protected = next_other = count = 0
    moved, shortfall = False, 0.0
    for rank in range(n):
        while next_protected < n and not protected[order[next_protected]]:
            next_protected += 1
        while next_other < n and protected[order[next_other]]:
            next_other += 1
        required = table[rank] if rank < len(table) else 0
        demanded = count < required and next_protected < tier_end[rank]
        if demanded or next_protected < next_other:
            moved |= next_other < next_protected
            ranking[rank] = order[next_protected]
            next_protected, count = next_protected + 1, count + 1
        else:
            ranking[rank] = order[next_other]
            next_other += 1
        if count < required:
            shortfall = max(shortfall, 1 - count / required)
    return ranking, moved, shortfall
