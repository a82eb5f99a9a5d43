"""The books of `proportional`: groups that are too small for one search are evened over traffic.

A group has an account for each band of ranks, which counts places and not attention. It is booked
only where the group is small, so that women among engineers and men among nurses do not cancel.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from reranker.core.distribution import Drawn, Floats, Indices, RankingDistribution
from reranker.core.kernels import kernel, step
from reranker.fairness import FairExposure
from reranker.fairness.policies.derived import DerivedPlan, PinnedPlan
from reranker.fairness.policies.proportional import BANDS, Prices, ProportionalPlan
from reranker.fairness.solver.dealing import (
    ATTRIBUTE,
    BAND_STARTS,
    BY_BEST_HIT,
    DOCUMENT,
    GROUP,
    MEMBERS,
    NUMBER,
    SMALL_CODE,
    TIER,
)
from reranker.fairness.solver.rates import CAP, FLOOR, bounds_of
from reranker.ledger.accounts import Name
from reranker.ledger.learning import (
    COLUMNS,
    DUE,
    HIGHEST_PRICE,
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
# A group that is ahead gives way. Its best member falls from first place to second if she is the
# only one, since the account may then be hers alone. With many she falls further, but stays on
# the page.
LONE_DROP, MAX_DROP = 1.2, 2.7
# A price moves by STEP / (HEAD_START + due) ** POWER for each place that a search left owing.
STEP, HEAD_START, POWER = 2.0, 4.0, 0.75
TRACE = 1e-6  # of a price, which a store may round


def band_attributes(attributes: Iterable[str]) -> list[str]:
    return [f"{attribute}, {band}" for attribute in attributes for band in BANDS]


class SmallGroups:
    """The accounts of the groups that a plan left to traffic, band by band."""

    def __init__(self, policy: FairExposure, plan: RankingDistribution) -> None:
        self._pins = None
        while isinstance(plan, DerivedPlan):
            self._pins, plan = plan if isinstance(plan, PinnedPlan) else self._pins, plan.inner
        assert isinstance(plan, ProportionalPlan), "no other plan leaves groups to traffic"
        self._plan, self._ratio = plan, 1 - policy.tolerance
        self.names: list[Name] = [
            (in_band, key, name)
            for attribute, key, name in plan.small_names
            for in_band in band_attributes([attribute])
        ]

    def set_balances(self, balances: Floats) -> None:
        """Price the plan, before anything is drawn from it."""
        self._balances, plan = balances, self._plan
        plan.prices, plan.behind = _prices(balances, plan.division.small, self._ratio)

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
            self._ratio,
        )


@step(allocates=False)
def _deepest_drop(group: Indices) -> float:
    if group[BY_BEST_HIT] or not bounds_of(group[SMALL_CODE]) & CAP:
        return 0.0
    return min(LONE_DROP + math.log(group[MEMBERS]) / 2, MAX_DROP)


@kernel()
def _prices(balances: Floats, small: Indices, ratio: float) -> tuple[Floats, float]:
    """The prices, rounded since the log holds them; and how far any group is behind."""
    prices, floors = np.zeros((len(small), len(BAND_STARTS))), np.zeros(len(balances))
    for account in range(len(balances)):
        row, band = divmod(account, len(BAND_STARTS))
        price = max(balances[account, PRICE] * MAX_LIFT, -_deepest_drop(small[row]))
        if bounds_of(small[row, SMALL_CODE]) & FLOOR:
            floors[account] = ratio
        else:
            price = min(price, 0.0)
        prices[row, band] = np.rint(price * 1000) / 1000
    return prices, furthest_behind(balances, floors, 1.0)


@kernel()
def _entries(
    window: Indices,
    order: Indices,
    has_lead: bool,
    has_share: Indices,
    small: Indices,
    shares: Floats,
    balances: Floats,
    ratio: float,
) -> Floats:
    entries, steps = np.zeros((len(balances), LOWEST + 1)), np.zeros(len(balances))
    targets, highest = np.zeros(len(balances)), np.zeros(len(balances))
    place_of = np.zeros(window.shape[1], np.int64)
    for place, document in enumerate(window[DOCUMENT]):
        place_of[document] = place
    for account in range(len(balances)):
        row, band = divmod(account, len(BAND_STARTS))
        group, entry = small[row], entries[account]
        holders, number = window[GROUP + group[ATTRIBUTE]], group[NUMBER]
        end = BAND_STARTS[band + 1] if band + 1 < len(BAND_STARTS) else len(order)
        for document in order[BAND_STARTS[band] : end]:
            entry[DUE] += shares[row] * has_share[holders[place_of[document]]]
            entry[RECEIVED] += holders[place_of[document]] == number
        # A band that tiers or a clear best match close to the group teaches its price nothing.
        best = 0
        while holders[best] != number:
            best += 1
        while best and window[TIER, best - 1] == window[TIER, best]:
            best -= 1
        entry[TAUGHT] = entry[DUE] if max(best, int(has_lead)) < end else 0.0
        targets[account], entry[LOWEST], highest[account] = _aim(group, balances[account], ratio)
        steps[account] = STEP / MAX_LIFT / math.pow(HEAD_START + balances[account, TAUGHT], POWER)
    learn(entries, balances, targets, steps, 1.0)
    for account, entry in enumerate(entries):
        entry[PRICE] = min(entry[PRICE], highest[account] - balances[account, PRICE])
    return entries


@step(allocates=False)
def _aim(group: Indices, balance: Floats, ratio: float) -> tuple[float, float, float]:
    """The part of its due that an account aims at, and the range of its price.

    A tolerance leaves room between a floor and a ceiling, and a price serves one of them at a time.
    """
    has_floor = bounds_of(group[SMALL_CODE]) & FLOOR
    lowest = min(-_deepest_drop(group) / MAX_LIFT, balance[PRICE])
    if _deepest_drop(group) == 0 or ratio == 0:
        return ratio if has_floor else 0.0, 0.0, HIGHEST_PRICE
    if has_floor and ratio == 1:
        return 1.0, lowest, HIGHEST_PRICE
    is_ahead = balance[PRICE] < (TRACE if balance[RECEIVED] > balance[DUE] else -TRACE)
    if has_floor and not is_ahead:
        return ratio, 0.0, HIGHEST_PRICE
    return 1 / ratio, lowest, 0.0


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
