"""From a window and the balances of its groups to an order, wherever the books are kept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from indexer.errors import EvenrankError
from reranker.core.distribution import Floats, Indices, RankingDistribution
from reranker.core.groups import JOINER
from reranker.fairness import FairExposure
from reranker.fairness.inputs import (
    AttentionBySize,
    Groups,
    check_utilities,
    read_groups,
    read_pins,
    read_tiers,
    read_utilities,
)
from reranker.fairness.shares import GivenShares, Shares, match_shares, read_shares
from reranker.fairness.solver.rates import IMPACT, MAX_ATTRIBUTES, PARITY, TREATMENT
from reranker.ledger import arithmetic
from reranker.ledger.accounts import UNKNOWN, Accounts
from reranker.ledger.arithmetic import Flags

KINDS = {
    "demographic_parity": PARITY,
    "disparate_treatment": TREATMENT,
    "disparate_impact": IMPACT,
    "individual": TREATMENT,  # with each document as a group
}
DOCUMENT = "document"  # the attribute under `individual`
_NO_SHARES, _ONE_RANKING = np.zeros(0), np.ones(1)


@dataclass(slots=True)
class Claims:
    """A window, and its groups' claims on it. It owes nothing to the books."""

    utilities: Floats
    pinned: Flags
    tiers: Indices  # empty if there are none
    by_utility: Indices  # the order without prices
    members: Indices  # (layers, n) each document's accounts, as indices into the next four
    numbers: Indices  # in `Accounts`
    attributes: Indices
    parts: Floats  # of their attribute's claims
    targets: Floats  # the part of its due that each must receive
    is_comparable: bool
    missing: dict[str, float]  # the share of each group that has one, but no document


class PricedOrder(RankingDistribution):
    """The one ranking that a ledger chose for a search.

    `order` holds document indices, best first. `prices` holds what was added to each document's
    utility, and NaN for those that kept their ranks.
    """

    order: Indices
    prices: Floats
    claims: Claims

    @property
    def cost_of_fairness(self) -> float:
        """The utility given up against sorting, with the same pins and tiers."""
        lost = self.utilities[self.claims.by_utility] - self.utilities[self.order]
        return max(0.0, float(lost @ self.attention))


class Pricing:
    """The terms of a ledger: what each group is due, and what a debt does to a ranking."""

    def __init__(
        self, terms: FairExposure, attention: AttentionBySize, shares: GivenShares | None
    ) -> None:
        self.terms, self._attention, self._shares = terms, attention, read_shares(shares)
        self.needs_ids = not terms.needs_groups
        self._kind = KINDS[terms.constraint]
        _, seen = attention[1]
        self.first_place = float(seen[0])  # its attention

    def new_accounts(self) -> Accounts:
        intersect = self.terms.intersect and not self.needs_ids
        return Accounts(self.terms.protected, intersect, self.needs_ids)

    def attributes(self, groups: Sequence[str]) -> Sequence[str]:
        """The attributes that have accounts, given those that documents have."""
        if self.needs_ids:
            return [DOCUMENT]
        return [JOINER.join(groups)] if self.terms.intersect else groups

    def claims(
        self,
        accounts: Accounts,
        utilities: ArrayLike,
        groups: Groups,
        shares: GivenShares | None,
        pinned: Sequence[int],
        tiers: Sequence[int] | None,
        ids: Sequence[Any] | None,
    ) -> Claims:
        """Check a window, as `ExposureLedger.solve` takes it, and find its accounts."""
        values = read_utilities(utilities)
        n = len(values)
        check_utilities(values, self.terms.constraint if self.terms.needs_relevance else None)
        is_pinned, tier_numbers = read_pins(pinned, n), read_tiers(tiers, n)

        by_attribute = accounts.number(self._columns(groups, ids, n))
        if len(pinned):  # a place that was bought or curated is neither due nor received
            for layers in by_attribute.values():
                layers[:, is_pinned] = UNKNOWN
        stated, missing = self._stated_shares(accounts, by_attribute, shares)
        members, numbers, attributes, parts, is_comparable = arithmetic.find_claims(
            values, *_stacked([*by_attribute.values()]), stated, self._kind
        )
        if len(by_attribute) > 1:
            numbers[-len(by_attribute) :] = [accounts.unknown_in(name) for name in by_attribute]
        return Claims(
            values,
            is_pinned,
            tier_numbers,
            arithmetic.sort_window(values, is_pinned, tier_numbers),
            members,
            numbers,
            attributes,
            parts,
            self._targets(accounts, numbers),
            is_comparable,
            missing,
        )

    def order(self, claims: Claims, balances: Floats) -> PricedOrder:
        """Rank a window. `balances` has a row of (due, received) for each of its accounts."""
        attention, seen = self._attention[len(claims.utilities)]
        if claims.is_comparable:
            order, prices, has_moved, is_capped, behind = arithmetic.price_window(
                claims.utilities,
                claims.pinned,
                claims.tiers,
                claims.by_utility,
                seen,
                claims.members,
                claims.parts,
                balances,
                claims.targets,
                bool(self.terms.tolerance or self.terms.protected),
                self._kind,
                self.terms.max_cost,
            )
        else:
            order, prices = claims.by_utility, np.full(len(attention), np.nan)
            has_moved, is_capped, behind = False, False, 0.0

        shortfall = max(behind, min(1.0, sum(claims.missing.values())))
        plan = PricedOrder(
            order[None], _ONE_RANKING, claims.utilities, attention, "fair", shortfall
        )
        plan.order, plan.prices, plan.claims = order, prices, claims
        plan.missing_groups = tuple(claims.missing)
        if is_capped:
            plan.status, plan.reason = "closest", "max_cost"
        elif shortfall:
            plan.status, plan.reason = "closest", "behind" if behind else None
        elif not has_moved:
            plan.status = "already_fair" if claims.is_comparable else "single_group"
        return plan

    def entries(self, plan: PricedOrder, start: int, end: int) -> Floats:
        """What showing `plan.order[start:end]` adds to the balances of the window's accounts."""
        claims = plan.claims
        _, seen = self._attention[len(plan.order)]
        return arithmetic.page_entries(
            claims.utilities,
            claims.pinned,
            claims.by_utility,
            plan.order,
            seen,
            claims.members,
            claims.attributes,
            claims.parts,
            self._kind,
            start,
            end,
        )

    def _columns(self, groups: Groups, ids: Sequence[Any] | None, n: int) -> Mapping[str, Any]:
        if not self.needs_ids:
            columns = read_groups(groups, n)
            if not 1 <= len(columns) <= MAX_ATTRIBUTES:
                raise EvenrankError(
                    f"Got {len(columns)} group attributes; give from 1 to {MAX_ATTRIBUTES}."
                )
            return columns
        given = groups if ids is None else ids  # groups that all differ can serve as ids
        if given is not None and not isinstance(given, Mapping):
            [column] = read_groups(given, n).values()
            if ids is not None or len(set(column)) == n:
                return {DOCUMENT: column}
        raise EvenrankError(
            "The individual constraint keeps an account for each document. "
            "Pass ids=, with an id for each that stays the same from search to search."
        )

    def _stated_shares(
        self, accounts: Accounts, by_attribute: Mapping[str, Indices], given: GivenShares | None
    ) -> tuple[Floats, dict[str, float]]:
        """The share of each document's groups, and the groups with a share but no document."""
        targets = self._shares if given is None else self.terms.read_shares(given)
        if not targets:
            return _NO_SHARES, {}
        matched = match_shares(targets, by_attribute, self.terms.intersect)
        keys = cast(Mapping[int, str], accounts.keys)
        shares, missing = [], {}
        for attribute, layers in by_attribute.items():
            spread, absent = matched.get(attribute, Shares({})).spread(layers.ravel(), keys)
            shares.append(spread)
            missing.update(absent)
        return np.concatenate(shares), missing

    def _targets(self, accounts: Accounts, numbers: Indices) -> Floats:
        """The part of its due that each account must receive."""
        target = 1 - self.terms.tolerance
        if not self.terms.protected:
            return np.array([target] * len(numbers))
        return np.array([target * accounts.is_protected[number] for number in numbers.tolist()])


def _stacked(by_attribute: list[Indices]) -> tuple[Indices, Indices]:
    """Every attribute's layers in one table, and the attribute of each layer."""
    if len(by_attribute) == 1:
        return by_attribute[0], np.zeros(len(by_attribute[0]), np.int64)
    attributes = np.repeat(np.arange(len(by_attribute)), [*map(len, by_attribute)])
    return np.concatenate(by_attribute), attributes


def replay(
    utilities: ArrayLike,
    prices: Sequence[float | None] | Floats,
    depth: int | None = 10,
    *,
    pinned: Sequence[int] = (),
    tiers: Sequence[int] | None = None,
) -> Indices:
    """The order that a ledger gave, from the window that the impression log holds.

    Args:
        utilities: one for each document.
        prices: one for each document; None or NaN for those that kept their ranks.
        depth: the ranks that counted as seen; None for all.
        pinned, tiers: as they were given to the ledger.

    Returns:
        Document indices, best first.
    """
    values, added = read_utilities(utilities), read_utilities(cast(ArrayLike, prices))
    n = len(values)
    if len(added) != n:
        raise EvenrankError(f"Got {n} utilities but {len(added)} prices; pass one of each.")
    is_pinned, tier_numbers = read_pins(pinned, n), read_tiers(tiers, n)
    by_utility = arithmetic.sort_window(values, is_pinned, tier_numbers)
    return arithmetic.order_at_prices(values, added, by_utility, tier_numbers, depth or n)
