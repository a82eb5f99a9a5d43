"""The books of `proportional`: groups that are too small for one search are evened over traffic.

A group has an account for each band of ranks, which counts places and not attention. It is booked
only where the group is small, so that women among engineers and men among nurses do not cancel.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from reranker.core.distribution import Drawn, Floats, Indices, RankingDistribution
from reranker.fairness import FairExposure
from reranker.fairness.policies.derived import DerivedPlan, PinnedPlan
from reranker.fairness.policies.proportional import BANDS, Prices, ProportionalPlan
from reranker.fairness.solver.rates import attribute_of
from reranker.ledger.accounts import Name
from reranker.ledger.learning import (
    COLUMNS,
    DUE,
    LOWEST,
    PRICE,
    RECEIVED,
    TAUGHT,
    after,
    furthest_behind,
    learn,
)

# A price of p lets a document compete as if its rank were e^p times nearer to the top.
MOST_LIFT = 6.0
# Enough to even a group that is three times ahead. A search that is repeated all day can then
# move a small group's best candidate from first place to second, and never off the page.
MOST_DROP = 1.2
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
        self._plan, self._groups = plan, [plan.name_of(group) for group in plan.small_groups]
        self.names: list[Name] = [
            (in_band, key, name)
            for attribute, key, name in self._groups
            for in_band in band_attributes([attribute])
        ]
        only_raises = bool(policy.tolerance or policy.protected)
        drops = [0.0 if only_raises or one.by_best_hit else MOST_DROP for one in plan.small_groups]
        self._lowest = np.repeat(drops, len(BANDS)) / -MOST_LIFT
        self._targets = np.full(len(self.names), 1 - policy.tolerance)

    def prices(self, balances: Floats) -> Prices:
        rows = (np.maximum(balances[:, PRICE], self._lowest) * MOST_LIFT).round(3)
        prices: dict[str, Any] = {}
        for (attribute, key, _), row in zip(
            self._groups, rows.reshape(-1, len(BANDS)), strict=True
        ):
            prices.setdefault(attribute, {})[key] = row.tolist()
        return prices

    def judged(self, drawn: Drawn, balances: Floats) -> Drawn:
        """A draw is not called fair while a small group is behind."""
        behind = furthest_behind(balances, self._targets, 1.0)
        if not behind or drawn.status == "closest":
            return drawn
        return drawn._replace(status="closest", reason="behind", shortfall=behind)

    def entries(self, balances: Floats, order: Indices) -> Floats:
        """For one order. It is booked whole, since its first page fixes the later ones."""
        plan, small = self._plan, self._plan.small_groups
        order = self._pins.without_pins(order) if self._pins else order
        ends = plan.band_ends
        holders = plan.groups_by_rank(order[: ends[-1]])
        in_band = np.eye(len(BANDS))[ends.searchsorted(np.arange(holders.shape[1]), "right")]
        holders = holders[[attribute_of(group.code) for group in small]]
        numbers, shares = np.array([[group.number, group.share] for group in small]).T[..., None]

        entries = np.zeros((len(self.names), LOWEST + 1))
        entries[:, DUE] = (shares * ((holders > 0) @ in_band)).ravel()
        entries[:, RECEIVED] = ((holders == numbers) @ in_band).ravel()
        entries[:, TAUGHT] = entries[:, DUE] * (plan.best_ranks()[:, None] < ends).ravel()
        entries[:, LOWEST] = self._lowest
        steps = STEP / MOST_LIFT / (HEAD_START + balances[:, TAUGHT]) ** POWER
        learn(entries, balances, self._targets, steps, 1.0)
        return entries


class SmallGroupBooks:
    """Those accounts in memory, for the searches of one table."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, str], Floats] = {}

    def balances(self, groups: SmallGroups) -> Floats:
        empty = np.zeros(COLUMNS)
        return np.array([self._rows.get(name[:2], empty) for name in groups.names])

    def book(self, groups: SmallGroups, balances: Floats, order: Indices) -> None:
        rows = after(balances, groups.entries(balances, order))
        self._rows.update(zip((name[:2] for name in groups.names), rows, strict=True))
