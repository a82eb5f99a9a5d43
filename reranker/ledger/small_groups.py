"""The books of `proportional`: groups that are too small for one search are evened over traffic.

A group has an account for each band of ranks, which counts places and not attention. It is booked
only where the group is small, so that women among engineers and men among nurses do not cancel.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from reranker.core.distribution import Drawn, Floats, Indices, RankingDistribution
from reranker.core.kernels import kernel
from reranker.fairness import FairExposure
from reranker.fairness.policies.derived import DerivedPlan, PinnedPlan
from reranker.fairness.policies.proportional import BANDS, Prices, ProportionalPlan
from reranker.fairness.solver.dealing import BAND_STARTS, DOCUMENT, GROUP, TIER
from reranker.ledger.accounts import Name
from reranker.ledger.learning import (
    COLUMNS,
    DUE,
    LOWEST,
    PRICE,
    RECEIVED,
    TAUGHT,
    add_entries,
    furthest_behind,
    learn,
)

BOOKED_RANKS = 20  # or two pages, if that is more
# A price of p lets a document compete as if its rank were e^p times nearer to the top.
MAX_LIFT = 6.0
# Enough to even a group that is three times ahead. A search that is repeated all day can then
# move a small group's best candidate from first place to second, and never off the page.
MAX_DROP = 1.2
# A price moves by STEP / (HEAD_START + due) ** POWER for each place that a search left owing.
STEP, HEAD_START, POWER = 1.0, 10.0, 0.75


def band_attributes(attributes: Iterable[str]) -> list[str]:
    return [f"{attribute}, {band}" for attribute in attributes for band in BANDS]


class SmallGroups:
    """The accounts of the groups that a plan left to traffic, band by band."""

    def __init__(self, policy: FairExposure, plan: RankingDistribution) -> None:
        self._pins = None
        while isinstance(plan, DerivedPlan):
            self._pins, plan = plan if isinstance(plan, PinnedPlan) else self._pins, plan.inner
        assert isinstance(plan, ProportionalPlan), "no other plan leaves groups to traffic"
        self._plan, self._target = plan, 1 - policy.tolerance
        self._most_drop = 0.0 if policy.tolerance or policy.protected else MAX_DROP
        self.names: list[Name] = [
            (f"{attribute}, {band}", key, name)
            for attribute, key, name in plan.small_names
            for band in BANDS
        ]

    def set_balances(self, balances: Floats) -> None:
        """Price the plan, before anything is drawn from it."""
        self._balances, plan = balances, self._plan
        plan.prices = _prices(balances, plan.division.small, self._most_drop)
        plan.behind = furthest_behind(balances, np.full(len(balances), self._target), 1.0)

    def prices(self) -> Prices:
        prices: dict[str, Any] = {}
        rows = self._plan.prices.tolist()
        for (attribute, key, _), row in zip(self._plan.small_names, rows, strict=True):
            prices.setdefault(attribute, {})[key] = row
        return prices

    def entries(self, order: Indices) -> Floats:
        """For one order. It is booked whole, since its first page fixes the later ones."""
        plan, division = self._plan, self._plan.division
        order = self._pins.without_pins(order) if self._pins else order
        return _entries(
            plan.window,
            order[: max(BOOKED_RANKS, 2 * len(plan.seen))],
            plan.has_lead,
            division.has_share,
            division.small,
            division.small_shares,
            self._balances,
            self._target,
            self._most_drop,
        )


@kernel()
def _prices(balances: Floats, small: Indices, most_drop: float) -> Floats:
    """Rounded, since the log holds them."""
    prices = np.zeros((len(small), len(BAND_STARTS)))
    for account in range(len(balances)):
        group, band = divmod(account, len(BAND_STARTS))
        price = max(balances[account, PRICE] * MAX_LIFT, 0.0 if small[group, 3] else -most_drop)
        prices[group, band] = np.rint(price * 1000) / 1000
    return prices


@kernel()
def _entries(
    window: Indices,
    order: Indices,
    has_lead: bool,
    has_share: Indices,
    small: Indices,
    shares: Floats,
    balances: Floats,
    target: float,
    most_drop: float,
) -> Floats:
    entries, steps = np.zeros((len(balances), LOWEST + 1)), np.zeros(len(balances))
    place_of = np.zeros(window.shape[1], np.int64)
    for place, document in enumerate(window[DOCUMENT]):
        place_of[document] = place
    for account in range(len(balances)):
        group, band = divmod(account, len(BAND_STARTS))
        holders, number, entry = window[GROUP + small[group, 0]], small[group, 1], entries[account]
        end = BAND_STARTS[band + 1] if band + 1 < len(BAND_STARTS) else len(order)
        for document in order[BAND_STARTS[band] : end]:
            entry[DUE] += shares[group] * has_share[holders[place_of[document]]]
            entry[RECEIVED] += holders[place_of[document]] == number
        # A band that tiers or a clear best match close to the group teaches its price nothing.
        best = 0
        while holders[best] != number:
            best += 1
        while best and window[TIER, best - 1] == window[TIER, best]:
            best -= 1
        entry[TAUGHT] = entry[DUE] if max(best, int(has_lead)) < end else 0.0
        entry[LOWEST] = 0.0 if small[group, 3] else -most_drop / MAX_LIFT
        steps[account] = STEP / MAX_LIFT / math.pow(HEAD_START + balances[account, TAUGHT], POWER)
    learn(entries, balances, np.zeros(len(balances)) + target, steps, 1.0)
    return entries


class SmallGroupBooks:
    """Those accounts in memory, for the searches of one table."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[str, str], int] = {}
        self._balances = np.zeros((0, COLUMNS))

    def draw(self, policy: FairExposure, plan: RankingDistribution, point: float) -> Drawn:
        """Price a plan, draw from it, and book that."""
        groups, known = SmallGroups(policy, plan), self._numbers
        numbers = np.array([known.setdefault(name[:2], len(known)) for name in groups.names])
        if len(known) > len(self._balances):
            self._balances = np.concatenate([self._balances, np.zeros((len(known), COLUMNS))])
        groups.set_balances(self._balances.take(numbers, axis=0))
        drawn = plan.at(point)
        add_entries(self._balances, numbers, groups.entries(drawn.order))
        return drawn
