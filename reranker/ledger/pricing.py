"""From a window and the balances of its groups to an order, wherever the books are kept."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from indexer.errors import EvenrankError
from reranker.core.distribution import Floats, Indices, RankingDistribution
from reranker.fairness.inputs import (
    Groups,
    read_groups,
    read_pins,
    read_tiers,
    read_utilities,
    tier_of_each,
)
from reranker.fairness.policies.derived import PageLimit
from reranker.fairness.solver.limits import Flags, refill, sort_window, spread
from reranker.ledger import arithmetic, filling
from reranker.ledger.arithmetic import PART, TARGET
from reranker.ledger.claims import Claims, Terms
from reranker.ledger.learning import LOWEST, furthest_behind

_ONE_RANKING = np.ones(1)


class PricedOrder(RankingDistribution):
    """The one ranking that a ledger chose for a search.

    `order` holds document indices, best first. `prices` holds what was added to each document's
    utility, and NaN for those that kept their ranks. `newcomer` is the one that was given a place.
    """

    order: Indices
    prices: Floats
    newcomer: int | None
    start: Indices  # the order without prices

    @property
    def cost_of_fairness(self) -> float:
        """The utility given up against sorting, with the same pins, tiers and `max_per_page`."""
        return self.cost_of(self.order)

    def cost_of(self, order: Indices) -> float:
        return max(0.0, filling.cost_of(order, self.start, self.utilities, self.attention.copy()))


class Pricing:
    """One window at one state of the books. `balances` has a row for each of `claims.numbers`."""

    def __init__(self, terms: Terms, claims: Claims, balances: Floats) -> None:
        self._claims, self._kind, self._most = claims, terms.kind, terms.policy.page_limit.most
        self._attention, self._seen = terms.attention[len(claims.utilities)]
        groups = len(claims.attributes)
        self._balances, self._newcomers_balances = balances[:groups], balances[groups:]
        if not claims.is_comparable:
            self._balances = np.zeros_like(self._balances)
        self._prices, self._budget = np.zeros(0), np.inf
        if len(self._seen):
            self._prices, best = arithmetic.price_documents(
                claims.utilities,
                claims.pinned,
                claims.start,
                self._seen,
                claims.members,
                claims.terms,
                self._balances,
                self._kind,
            )
            self._budget = terms.policy.max_cost * best if terms.policy.max_cost < 1 else np.inf
        self.plan = self._order(terms.first_place)

    def entries(self, first: int, end: int) -> Floats:
        """What showing the positions from `first` to `end` adds to the window's accounts."""
        claims, plan, shown = self._claims, self.plan, self._seen[:end]
        if not len(shown):
            return np.zeros((len(claims.numbers), LOWEST + 1))
        in_reach = self._within_reach(shown)
        if not claims.is_comparable:
            in_reach[:] = False
        entries = arithmetic.page_entries(
            claims.utilities,
            claims.pinned,
            claims.start,
            plan.order,
            shown,
            first,
            claims.members,
            claims.attributes,
            claims.terms,
            self._balances,
            in_reach,
            self._kind,
        )
        if not claims.newcomers:
            return entries
        page = plan.order[first : len(shown)]
        starts = claims.newcomers.entries(self._newcomers_balances, page, plan.newcomer)
        return np.concatenate([entries, starts])

    def _order(self, first_place: float) -> PricedOrder:
        claims, depth = self._claims, len(self._seen)
        order, prices, newcomer, is_capped = claims.start, self._prices, None, False
        if depth:
            start, kept, newcomer = self._place_newcomer()
            budget, limit = self._budget, (claims.tiers, claims.limited, self._most)
            if newcomer is not None:
                budget -= filling.cost_of(start, order, claims.utilities, self._seen)
                prices = np.where(np.arange(len(prices)) == newcomer, np.nan, prices)
            order, prices, is_capped = filling.fill_page(
                claims.utilities, prices, start, self._seen, kept, *limit, budget
            )
            order, prices = filling.as_replayed(
                order[:depth], prices, claims.utilities, claims.by_utility, claims.pinned, *limit
            )

        targets = claims.terms[TARGET] * (claims.terms[PART] > 0)
        behind = furthest_behind(self._balances, targets, first_place)
        plan = PricedOrder(order[None], _ONE_RANKING, claims.utilities, self._attention)
        plan.order, plan.prices, plan.newcomer, plan.start = order, prices, newcomer, claims.start
        plan.missing_groups = tuple(claims.missing)
        plan.shortfall = max(behind, min(1.0, sum(claims.missing.values())))
        if is_capped:
            plan.status, plan.reason = "closest", "max_cost"
        elif plan.shortfall:
            plan.status, plan.reason = "closest", "behind" if behind else None
        elif order[:depth].tolist() == claims.start[:depth].tolist():
            plan.status = "already_fair" if claims.is_comparable else "single_group"
        return plan

    def _place_newcomer(self) -> tuple[Indices, Flags, int | None]:
        """The order with a new listing in the last seen rank, and the documents that stay put.

        It goes first, since debts would otherwise use up `max_cost` in every search.
        """
        claims, seen = self._claims, self._seen
        if claims.newcomers:
            place = filling.last_free_rank(claims.start, self._prices, len(seen))
            queue = claims.newcomers.queue(self._newcomers_balances, claims.start, len(seen))
            ranks = np.argsort(claims.start)
            for document in queue[self._within_reach(seen)[queue]].tolist():
                scores, kept = (
                    np.where(np.isnan(self._prices), np.nan, -ranks),
                    claims.pinned.copy(),
                )
                scores[document], kept[document] = 0.5 - place, True
                start = refill(claims.start, scores, claims.tiers, 0, len(scores))
                start = spread(start, claims.limited, kept, claims.tiers, len(seen), self._most)
                if filling.cost_of(start, claims.start, claims.utilities, seen) <= self._budget:
                    return start, kept, document
        return claims.start, claims.pinned, None

    def _within_reach(self, seen: Floats) -> Flags:
        claims = self._claims
        return filling.within_reach(
            claims.utilities, self._prices, claims.start, seen, claims.tiers, self._budget
        )


def replay(
    utilities: ArrayLike,
    prices: Sequence[float | None] | Floats,
    depth: int | None = 10,
    *,
    pinned: Sequence[int] = (),
    tiers: Sequence[int] | None = None,
    groups: Groups = None,
    max_per_page: int | None = None,
) -> Indices:
    """The order that a ledger gave, from the window that the impression log holds.

    Args:
        utilities: one for each document.
        prices: one for each document; None or NaN for those that kept their ranks.
        depth: the ranks that counted as seen; None for all.
        pinned, tiers: as they were given to the ledger.
        groups, max_per_page: likewise, if it had that limit. Only later pages need them.

    Returns:
        Document indices, best first.
    """
    values, added = read_utilities(utilities), read_utilities(cast(ArrayLike, prices))
    n, limit = len(values), PageLimit(max_per_page)
    if len(added) != n:
        raise EvenrankError(f"Got {n} utilities but {len(added)} prices; pass one of each.")
    is_pinned, tier_numbers = read_pins(pinned, n), read_tiers(tiers, n)
    by_utility, each = sort_window(values, is_pinned, tier_numbers), tier_of_each(tier_numbers, n)
    order = refill(by_utility, values + added, each, 0, depth or n)
    limited = limit.groups(read_groups(groups, n) if limit.most else {})
    return spread(order, limited, is_pinned, each, depth or n, limit.most)
