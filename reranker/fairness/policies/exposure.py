"""Fairness of exposure (Singh and Joachims, KDD 2018), as a policy."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from indexer.errors import EvenrankError, did_you_mean
from reranker.core.distribution import Floats, Indices, RankingDistribution, Status, seed_point
from reranker.core.policy import Attention, Depth
from reranker.fairness.inputs import (
    AttentionBySize,
    Groups,
    check_utilities,
    read_fraction,
    read_groups,
    read_protected,
    read_utilities,
)
from reranker.fairness.membership import Codebook, Membership
from reranker.fairness.shares import GivenShares, Shares, check_fixed, match_shares, read_shares
from reranker.fairness.solver import window
from reranker.fairness.solver.individual import solve_individual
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


class FairExposure:
    """The most useful distribution of rankings in which groups get exposure at equal rates.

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
    ) -> None:
        if not isinstance(constraint, str) or constraint not in KINDS:
            raise EvenrankError(
                f"Unknown constraint {constraint!r}.{did_you_mean(str(constraint), KINDS)} "
                f"Constraints: {', '.join(KINDS)}."
            )
        self.constraint = constraint
        self.tolerance = read_fraction("tolerance", tolerance, "0.2 is the four-fifths rule")
        self.protected = read_protected(protected)
        self.intersect = intersect
        self._kind = KINDS[constraint]
        self._attention = AttentionBySize(attention, depth)
        self._membership = Membership(self.protected, intersect)
        self._shares = self._read_shares(shares)
        check_fixed(self._shares)
        if self._kind == INDIVIDUAL and self.protected:
            raise EvenrankError("The individual constraint reads no groups; leave out protected.")

    def __repr__(self) -> str:
        return f"FairExposure({self.constraint!r}, tolerance={self.tolerance:g})"

    @property
    def needs_relevance(self) -> bool:
        """Whether utilities must be proportional to relevance, and not only in its order."""
        return self._kind != PARITY

    @property
    def needs_groups(self) -> bool:
        return self._kind != INDIVIDUAL

    def solve(
        self, utilities: ArrayLike, groups: Groups = None, shares: GivenShares | None = None
    ) -> RankingDistribution:
        """Plan one window.

        Args:
            utilities: shape (n,).
            groups: n values, or a mapping from each attribute to n values. None is unknown;
                a tuple or list makes the document a member of several groups.
            shares: replaces the policy's own, for this window.
        """
        values = read_utilities(utilities)
        n = len(values)
        attention, seen = self._attention[n]
        targets = self._shares if shares is None else self._read_shares(shares)
        if self._kind == INDIVIDUAL:
            if groups is not None:
                read_groups(groups, n)
            check_utilities(values, self.constraint)
            return solve_individual(values, attention, seen, 1 - self.tolerance)

        encoded = self._membership.encode(read_groups(groups, n))
        codes = _joined(encoded)
        claims, missing = self._claims(encoded, targets) if targets else (_NO_SHARES, None)
        outcome, optimal, shortfall, table, weights = window.solve_window(
            values, seen, codes, claims, self._kind, 1 - self.tolerance
        )
        if outcome == window.BAD_UTILITY:
            check_utilities(values, self.constraint if self.needs_relevance else None)
        elif outcome == window.TOO_MANY_GROUPS:
            raise EvenrankError(
                f"These {n} documents have more than {MAX_GROUPS} groups, which is the limit. "
                "Merge rare groups, or use the individual constraint."
            )

        plan = RankingDistribution(table, weights, values, attention, STATUSES[outcome], shortfall)
        if not optimal:
            plan.optimal = False
            log.warning(
                "The solver ran out of time or precision on a window of %d documents. Its plan is "
                "%s, but a better one may exist. Fewer groups or a smaller depth would help.",
                n,
                "not fair" if shortfall else "fair",
            )
        if missing:
            plan.missing_groups = tuple(missing)
            plan.shortfall = max(shortfall, min(1.0, sum(missing.values())))
            plan.status = "single_group" if outcome == window.SINGLE_GROUP else "closest"
        return plan

    def draw_all(
        self, utilities: Floats, groups: Groups, offsets: Indices, seeds: NDArray[np.uint64]
    ) -> tuple[Indices, Floats, list[Status]] | None:
        """`solve` and `draw` for the windows `offsets[i]:offsets[i + 1]`, without Python's cost.

        Returns the permutations one after another, the attention by rank, and the statuses; or
        None where the caller must go window by window.
        """
        if self._shares or self._kind == INDIVIDUAL or not len(utilities):
            return None
        attention, seen = self._attention[int(np.diff(offsets).max())]
        codes = _joined(self._membership.encode(read_groups(groups, len(utilities))))
        drawn, outcomes = window.draw_windows(
            utilities, offsets, seed_point(seeds), seen, codes, self._kind, 1 - self.tolerance
        )
        if len(outcomes) < len(seeds):
            return None
        return drawn, attention, [STATUSES[outcome] for outcome in outcomes.tolist()]

    def _read_shares(self, shares: GivenShares | None) -> dict[str | None, Shares]:
        targets = read_shares(shares)
        if targets and self._kind != PARITY:
            raise EvenrankError(
                f"{self.constraint} takes its targets from utility. "
                "Leave out shares, or use demographic_parity."
            )
        return targets

    def _claims(
        self, encoded: Mapping[str, tuple[Indices, Codebook]], targets: dict[str | None, Shares]
    ) -> tuple[Floats, dict[str, float]]:
        """The share of each code's group, and the groups with a share but no document."""
        matched = match_shares(targets, encoded, self.intersect)
        claims, missing = [], {}
        for attribute, (codes, book) in encoded.items():
            claim, absent = matched.get(attribute, Shares({})).spread(codes, book.keys)
            claims.append(claim)
            missing.update(absent)
        return np.concatenate(claims), missing


def _joined(encoded: Mapping[str, tuple[Indices, Codebook]]) -> Indices:
    if len(encoded) == 1:
        ((codes, _),) = encoded.values()
        return codes
    return np.concatenate([np.zeros(0, np.int64), *(codes for codes, _ in encoded.values())])
