"""Fairness of exposure (Singh and Joachims, KDD 2018), as a policy."""

import copy
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from indexer.basics.groups import group_names
from indexer.errors import EvenrankError
from reranker.core.candidates import GroupValue
from reranker.core.distribution import Floats, Indices, RankingDistribution, Status
from reranker.core.dues import Dues, check_due, is_by_best_hit
from reranker.core.policy import DEFAULT_CONSTRAINT, Attention, Depth
from reranker.fairness.inputs import (
    Columns,
    check_constraint,
    check_utilities,
    read_fraction,
)
from reranker.fairness.membership import Encoded, Membership, joined
from reranker.fairness.policies.base import QueryPolicy
from reranker.fairness.policies.division import LARGE, divide
from reranker.fairness.policies.proportional import Prices, ProportionalPlan
from reranker.fairness.shares import GivenShares, Shares, check_fixed, match_shares, read_shares
from reranker.fairness.solver import dealing, window
from reranker.fairness.solver.individual import solve_individual
from reranker.fairness.solver.mixing import GAVE_UP, OVER_BUDGET, step_work
from reranker.fairness.solver.rates import (
    IMPACT,
    MAX_GROUPS_IN_A_SEARCH,
    PARITY,
    TREATMENT,
    attribute_of,
)

log = logging.getLogger(__name__)

INDIVIDUAL = -1
KINDS = {
    "proportional": PARITY,
    "demographic_parity": PARITY,
    "disparate_treatment": TREATMENT,
    "disparate_impact": IMPACT,
    "individual": INDIVIDUAL,
}
STATUSES: tuple[Status, ...] = ("fair", "already_fair", "closest", "single_group")
_NO_SHARES = np.zeros(0)
QUICK_WORK = 10**7  # arithmetic operations: a few milliseconds' worth


class FairExposure(QueryPolicy):
    """The most useful distribution of rankings in which groups get exposure at equal rates.

    Documents of unknown group get, together, the exposure that sorting gives them.

    Args:
        constraint: what is equal. "proportional": each document's chance of each rank, among
            the groups with a fifth of the window or a stated share. Smaller groups keep their
            sorted ranks, and a ledger evens them over traffic, as in `Reranker`. A clear best
            match stays first. "demographic_parity": exposure per document.
            "disparate_treatment": exposure per unit of utility. "disparate_impact": expected
            clicks per unit of utility. "individual": each document's exposure per unit of utility.
        depth: the ranks that count as seen; None for all. By default 10, or all of a list
            of `attention`.
        attention: "log" (the default), "geometric", or one weight per rank.
        tolerance: every rate must be at least 1 - tolerance times every other.
        protected: only these groups are bounded, from below, by each of the other groups.
        shares: for the first two constraints, target shares in place of the window's:
            {group: weight}, or {attribute: {group: weight}}.
        intersect: constrain the attributes' intersections, not each attribute on its own.
        max_cost: no ranking in a plan gives up more than this share of the sort's utility.
        max_per_page: the most documents of a group in each run of `depth` ranks, while the window
            has others. It counts the first attribute, and outranks the constraint.
        due: for "proportional", as in `ExposureLedger`.
        shares_are_counts: the shares count each group's matches, so they make no group large.
    """

    def __init__(
        self,
        constraint: str = DEFAULT_CONSTRAINT,
        *,
        depth: Depth = "auto",
        attention: Attention = None,
        tolerance: float = 0.0,
        protected: Iterable[Any] | None = None,
        shares: GivenShares | None = None,
        intersect: bool = False,
        max_cost: float | None = None,
        max_per_page: int | None = None,
        due: Dues = None,
        shares_are_counts: bool = False,
    ) -> None:
        check_constraint(constraint, KINDS)
        super().__init__(attention, depth, protected, max_per_page)
        self.constraint, self.due = constraint, check_due(due)
        if due == "best_hit" and constraint != "proportional":
            raise EvenrankError(
                f'In each search, {constraint} counts every hit. For due = "best_hit", '
                'use proportional, or scope = "traffic".'
            )
        self.shares_are_counts = shares_are_counts
        self._prices: Prices | None = None
        self.tolerance = read_fraction("tolerance", tolerance, "0.2 is the four-fifths rule")
        self.intersect = intersect
        self.max_cost = np.inf
        if max_cost is not None:
            self.max_cost = read_fraction("max_cost", max_cost, "0.05 is 5% of the best utility")
        self._kind = KINDS[constraint]
        self.needs_relevance = self._kind != PARITY
        self.needs_groups = self._kind != INDIVIDUAL
        self._membership = Membership(self.protected, intersect)
        self._shares = self._read_shares(shares)
        if not shares_are_counts:
            check_fixed(self._shares)
        if self._kind == INDIVIDUAL and self.protected:
            raise EvenrankError("The individual constraint reads no groups; leave out protected.")

    def __repr__(self) -> str:
        return f"FairExposure({self.constraint!r}, tolerance={self.tolerance:g})"

    def is_quick(self, groups: Mapping[str, Sequence[GroupValue]], n: int) -> bool:
        has_budget = self.max_cost < np.inf
        if self._kind == INDIVIDUAL:
            return n <= (200 if has_budget else 2000)
        if self.constraint == "proportional" and not (self._shares or self.shares_are_counts):
            return n * len(groups) <= 1000
        counts = [_count_groups(values) for values in groups.values()]
        rows = math.prod(counts) if self.intersect else sum(counts)
        rows *= 2 if self.tolerance else 1
        steps = 10 + rows * rows  # as measured on hard windows
        depth = len(self._attention[n][1])
        return steps * step_work(n, depth, rows, n * len(groups), has_budget) <= QUICK_WORK

    def with_books(self, *, due: Dues = None, prices: Prices | None = None) -> "FairExposure":
        """A copy that knows what traffic has taught: each attribute's `due`, or small groups'
        `prices`. Only `proportional` reads them."""
        policy = copy.copy(self)
        policy.due, policy._prices = due or self.due, prices
        return policy

    def shares_for(self, given: GivenShares | None) -> dict[str | None, Shares]:
        """The target shares by attribute: those given with a window, or else the policy's own."""
        return self._shares if given is None else self._read_shares(given)

    def _read_shares(self, shares: GivenShares | None) -> dict[str | None, Shares]:
        targets = read_shares(shares)
        if targets and self._kind != PARITY:
            raise EvenrankError(
                f"{self.constraint} takes its targets from utility. "
                "Leave out shares, or use proportional."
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
        targets = self.shares_for(shares)
        ratio = 1 - self.tolerance
        if self._kind == INDIVIDUAL:
            self._check(utilities)
            return solve_individual(utilities, attention, seen, tiers, ratio, self.max_cost)

        encoded = self._membership.encode(columns)
        claims, missing = self._claims(encoded, targets) if targets else (_NO_SHARES, {})
        if self.constraint == "proportional":
            kind, has_lead, table, groups = dealing.survey(
                utilities, joined(encoded), tiers, len(encoded)
            )
            if kind == dealing.BAD_UTILITY:
                self._check(utilities)
            elif kind == dealing.TOO_MANY_GROUPS:
                raise _too_many_groups(len(utilities))
            given = self._shares_given(groups, encoded, claims, targets) if targets else ()
            by_best_hit = (False,) * len(encoded)
            if self.due:
                by_best_hit = tuple(is_by_best_hit(self.due, attribute) for attribute in encoded)
            division = divide(groups.tobytes(), given, ratio, by_best_hit)
            if missing:
                least = LARGE if self.shares_are_counts else 0.0
                missing = {name: one for name, one in missing.items() if one >= least and len(seen)}
            surveyed, max_cost = (kind, has_lead, table), self.max_cost
            dealt = ProportionalPlan(
                utilities, attention, seen, surveyed, division, encoded, max_cost, missing
            )
            if self._prices:
                dealt.take_prices(self._prices)
            return dealt

        outcome, ending, shortfall, table, weights = window.solve_window(
            utilities, seen, joined(encoded), claims, tiers, self._kind, ratio, self.max_cost
        )
        if outcome == window.BAD_UTILITY:
            self._check(utilities)
        elif outcome == window.TOO_MANY_GROUPS:
            raise _too_many_groups(len(utilities))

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

    def _shares_given(
        self, groups: Indices, encoded: Encoded, claims: Floats, targets: dict[str | None, Shares]
    ) -> tuple[tuple[float, bool], ...]:
        """For `divide`: the weight of each of `dealing.survey`'s groups, and if it is stated."""
        given, attributes = [], list(encoded.items())
        matched = match_shares(targets, encoded, self.intersect)
        weights = dict(zip(joined(encoded).tolist(), claims.tolist(), strict=True))
        for code, size in groups.tolist():
            attribute, (_, book) = attributes[attribute_of(code)]
            is_named = attribute in matched and book.keys.get(code) in matched[attribute].weights
            weight = weights[code] if size else 0.0
            if self.shares_are_counts and is_by_best_hit(self.due, attribute):
                weight = size  # copies raise a count of matches too
            given.append((weight, is_named and not self.shares_are_counts))
        return tuple(given)

    def _check(self, utilities: Floats) -> None:
        check_utilities(utilities, self.constraint if self.needs_relevance else None)

    def _claims(
        self, encoded: Encoded, targets: dict[str | None, Shares]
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


def _too_many_groups(documents: int) -> EvenrankError:
    return EvenrankError(
        f"These {documents} documents have more than {MAX_GROUPS_IN_A_SEARCH} groups, which is "
        "the limit in one search. Use the traffic scope, which has none, or merge groups."
    )
