"""Fairness of exposure (Singh and Joachims, KDD 2018), as a policy."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from indexer.basics.groups import group_names
from indexer.errors import EvenrankError
from reranker.core.candidates import GroupValue
from reranker.core.distribution import Floats, Indices, RankingDistribution, Status, seed_point
from reranker.core.policy import Attention, Depth
from reranker.fairness.inputs import (
    Columns,
    Groups,
    check_constraint,
    check_utilities,
    read_fraction,
    read_groups,
)
from reranker.fairness.membership import Codebook, Membership
from reranker.fairness.policies.base import QueryPolicy
from reranker.fairness.shares import GivenShares, Shares, check_fixed, match_shares, read_shares
from reranker.fairness.solver import window
from reranker.fairness.solver.individual import solve_individual
from reranker.fairness.solver.mixing import GAVE_UP, OVER_BUDGET, step_work
from reranker.fairness.solver.rates import IMPACT, MAX_GROUPS, PARITY, TREATMENT

log = logging.getLogger(__name__)

INDIVIDUAL = -1
KINDS = {
    "demographic_parity": PARITY,
    "disparate_treatment": TREATMENT,
    "disparate_impact": IMPACT,
    "individual": INDIVIDUAL,
}
STATUSES: tuple[Status, ...] = ("fair", "already_fair", "closest", "single_group")
_NO_SHARES = np.zeros(0)
MANY_WINDOWS = 2000  # from which drawing them in one call is worth compiling
QUICK_WORK = 10**7  # arithmetic operations: a few milliseconds' worth


class FairExposure(QueryPolicy):
    """The most useful distribution of rankings in which groups get exposure at equal rates.

    Documents of unknown group get, together, the exposure that sorting gives them.

    Args:
        constraint: what is equal. "demographic_parity": exposure per document.
            "disparate_treatment": exposure per unit of utility. "disparate_impact": expected
            clicks per unit of utility. "individual": each document's exposure per unit of utility.
        depth: the ranks that count as seen; None for all. By default 10, or all of a list
            of `attention`.
        attention: "log" (the default), "geometric", or one weight per rank.
        tolerance: every rate must be at least 1 - tolerance times every other.
        protected: only these groups are bounded, from below, by each of the other groups.
        shares: for parity, target shares in place of the window's: {group: weight}, or
            {attribute: {group: weight}}.
        intersect: constrain the attributes' intersections, not each attribute on its own.
        max_cost: no ranking in a plan gives up more than this share of the sort's utility.
    """

    def __init__(
        self,
        constraint: str = "demographic_parity",
        *,
        depth: Depth = "auto",
        attention: Attention = None,
        tolerance: float = 0.0,
        protected: Iterable[Any] | None = None,
        shares: GivenShares | None = None,
        intersect: bool = False,
        max_cost: float | None = None,
    ) -> None:
        check_constraint(constraint, KINDS)
        super().__init__(attention, depth, protected)
        self.constraint = constraint
        self.tolerance = read_fraction("tolerance", tolerance, "0.2 is the four-fifths rule")
        self.intersect = intersect
        self.max_cost = np.inf
        if max_cost is not None:
            self.max_cost = read_fraction("max_cost", max_cost, "0.05 is 5% of the best utility")
        self._kind = KINDS[constraint]
        self.needs_relevance = self._kind != PARITY
        self.needs_groups = self._kind != INDIVIDUAL
        self._membership = Membership(self.protected, intersect)
        self._shares = self.read_shares(shares)
        check_fixed(self._shares)
        if self._kind == INDIVIDUAL and self.protected:
            raise EvenrankError("The individual constraint reads no groups; leave out protected.")

    def __repr__(self) -> str:
        return f"FairExposure({self.constraint!r}, tolerance={self.tolerance:g})"

    def is_quick(self, groups: Mapping[str, Sequence[GroupValue]], n: int) -> bool:
        has_budget = self.max_cost < np.inf
        if self._kind == INDIVIDUAL:
            return n <= (200 if has_budget else 2000)
        counts = [_count_groups(values) for values in groups.values()]
        rows = math.prod(counts) if self.intersect else sum(counts)
        rows *= 2 if self.tolerance else 1
        steps = 10 + rows * rows  # as measured on hard windows
        depth = len(self._attention[n][1])
        return steps * step_work(n, depth, rows, n * len(groups), has_budget) <= QUICK_WORK

    def draw_all(
        self, utilities: Floats, groups: Groups, offsets: Indices, seeds: NDArray[np.uint64]
    ) -> tuple[Indices, Floats, list[Status], int] | None:
        """`solve` and `draw` for the windows `offsets[i]:offsets[i + 1]`, without Python's cost.

        Returns the permutations one after another, the attention by rank, the statuses, and in
        how many `max_cost` is the reason; or None where the caller must go window by window.
        """
        if self._shares or self._kind == INDIVIDUAL or len(seeds) < MANY_WINDOWS:
            return None
        attention, seen = self._attention[int(np.diff(offsets).max())]
        codes = _joined(self._membership.encode(read_groups(groups, len(utilities))))
        terms = self._kind, 1 - self.tolerance, self.max_cost
        drawn, outcomes, endings = window.draw_windows(
            utilities, offsets, seed_point(seeds), seen, codes, *terms
        )
        if len(outcomes) < len(seeds):
            return None
        capped = np.count_nonzero((outcomes == window.CLOSEST) & (endings == OVER_BUDGET))
        return drawn, attention, [STATUSES[outcome] for outcome in outcomes.tolist()], int(capped)

    def read_shares(self, shares: GivenShares | None) -> dict[str | None, Shares]:
        """Check target shares against this constraint, and return them by attribute."""
        targets = read_shares(shares)
        if targets and self._kind != PARITY:
            raise EvenrankError(
                f"{self.constraint} takes its targets from utility. "
                "Leave out shares, or use demographic_parity."
            )
        return targets

    def _plan(
        self,
        utilities: Floats,
        columns: Columns,
        shares: GivenShares | None,
        attention: Floats,
        seen: Floats,
        tiers: Indices,
    ) -> RankingDistribution:
        targets = self._shares if shares is None else self.read_shares(shares)
        ratio = 1 - self.tolerance
        if self._kind == INDIVIDUAL:
            self._check(utilities)
            return solve_individual(utilities, attention, seen, tiers, ratio, self.max_cost)

        encoded = self._membership.encode(columns)
        claims, missing = self._claims(encoded, targets) if targets else (_NO_SHARES, None)
        outcome, ending, shortfall, table, weights = window.solve_window(
            utilities, seen, _joined(encoded), claims, tiers, self._kind, ratio, self.max_cost
        )
        if outcome == window.BAD_UTILITY:
            self._check(utilities)
        elif outcome == window.TOO_MANY_GROUPS:
            raise EvenrankError(
                f"These {len(utilities)} documents have more than {MAX_GROUPS} groups, which is "
                "the limit in one search. Use the traffic scope, which has none, or merge groups."
            )

        status = STATUSES[outcome]
        plan = RankingDistribution(table, weights, utilities, attention, status, shortfall)
        if ending == OVER_BUDGET:
            plan.note_max_cost()
        elif ending == GAVE_UP:
            plan.optimal = False
            log.warning(
                "The solver ran out of time or precision on a window of %d documents. Its plan is "
                "%s, but a better one may exist. Fewer groups or a smaller depth would help.",
                len(utilities),
                "not fair" if shortfall else "fair",
            )
        if missing and len(utilities):
            plan.status, plan.missing_groups = "closest", tuple(missing)
            plan.shortfall = max(shortfall, min(1.0, sum(missing.values())))
        return plan

    def _check(self, utilities: Floats) -> None:
        check_utilities(utilities, self.constraint if self.needs_relevance else None)

    def _claims(
        self, encoded: Mapping[str, tuple[Indices, Codebook]], targets: dict[str | None, Shares]
    ) -> tuple[Floats, dict[str, float]]:
        """The share of each code's group, and the groups with a share but no document."""
        matched = match_shares(targets, encoded, self.intersect)
        claims, missing = [], {}
        for attribute, (codes, book) in encoded.items():
            known = np.where(codes == book.unknown, 0, codes)
            claim, absent = matched.get(attribute, Shares({})).spread(known, book.keys)
            claims.append(claim)
            missing.update(absent)
        return np.concatenate(claims), missing


def _count_groups(values: Sequence[GroupValue]) -> int:
    distinct = set(values)
    if tuple in map(type, distinct):
        return len(set(group_names(list(distinct))))
    return len(distinct)


def _joined(encoded: Mapping[str, tuple[Indices, Codebook]]) -> Indices:
    if len(encoded) == 1:
        ((codes, _),) = encoded.values()
        return codes
    return np.concatenate([np.zeros(0, np.int64), *(codes for codes, _ in encoded.values())])
