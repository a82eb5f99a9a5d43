"""The plan under `proportional`: the constraint of parity, on every rank."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import count
from math import ceil, gcd, sqrt
from typing import NamedTuple

import numpy as np

from reranker.core.distribution import (
    Drawn,
    Floats,
    Indices,
    RankingDistribution,
    Status,
    exposure_of,
    take_turns,
)
from reranker.fairness.membership import Encoded
from reranker.fairness.policies.division import Division, SmallGroup
from reranker.fairness.solver import dealing
from reranker.fairness.solver.rates import attribute_of

# By attribute and the key of a small group: a price for each band of ranks.
Prices = Mapping[str, Mapping[str, Sequence[float]]]

BANDS = ("rank 1", "ranks 2 to 3", "ranks 4 to 10", "later ranks")
LEAST_VARIANTS = 100
_BAND_ENDS = np.array([1, 3, 10, 20])
_NO_PRICES, _NO_TURNS = np.zeros((0, 0)), np.zeros((0, 0), np.int64)
_WORST_FIRST = ("closest", "fair", "already_fair", "single_group")
_PRIMES = (2, 3, 7, 13, 19, 29, 31, 43, 47, 53, 59, 61, 71, 73, 79, 89)  # one for each attribute


class Variant(NamedTuple):
    """A ranking before equal documents take turns, and the range of tickets that give it."""

    order: Indices
    first: int
    end: int
    status: Status
    reason: str | None
    shortfall: float


class ProportionalPlan(RankingDistribution):
    """A plan with about as many rankings as documents, so each is made only when it is needed.

    With one rota, the plan is that rota's lottery. Several rotas, or ties that take turns across
    groups, each need a draw of their own. The plan is then an even sample of their combinations.

    Args:
        surveyed: from `dealing.survey`: the kind of ties, the clear best match, and the table.
        prices: None if no ledger looks after the small groups.
        missing: the share of each large group that has no document.
    """

    def __init__(
        self,
        utilities: Floats,
        attention: Floats,
        seen: Floats,
        surveyed: tuple[int, bool, Indices],
        division: Division,
        encoded: Encoded,
        prices: Prices | None,
        max_cost: float,
        missing: Mapping[str, float],
    ) -> None:
        self.utilities, self.attention, self._seen = utilities, attention, seen
        self._tie_kind, self._has_lead, self._window = surveyed
        self._division, self._encoded, self._max_cost = division, encoded, max_cost
        self._is_priced, self._prices = prices is not None, _NO_PRICES
        self.missing_groups, self._missing_share = tuple(missing), min(1.0, sum(missing.values()))
        self.small_groups = division.small
        if division.small:
            self.left_to_traffic = tuple(self.name_of(group)[2] for group in division.small)
            self._prices = self._by_document(prices) if prices else _NO_PRICES
        rotas = division.rotas
        self._turns_ties = self._tie_kind == dealing.TIES_ACROSS_GROUPS and (
            division.holds_some or division.has_free_turns or len(rotas) > 1
        )
        self._is_sampled = self._turns_ties or len(rotas) > 1
        self._tickets = rotas[0].tickets if rotas else 1
        if self._is_sampled:
            self._tickets = len(utilities) * ceil(LEAST_VARIANTS / len(utilities))
        self.optimal = len(rotas) < 2 and max_cost == np.inf

    def at(self, point: float) -> Drawn:
        place = point * self._tickets
        order, first, end, status, reason, shortfall = self._variant(
            int(place), len(self.utilities)
        )
        probability = (end - first) / self._tickets
        if self._tie_kind != dealing.NO_TIES:
            turn = (place - first) / (end - first)
            order, part = take_turns(order, self._window[dealing.EQUALS], turn)
            probability *= part
        return Drawn(order, probability, status, reason, shortfall)

    def name_of(self, group: SmallGroup) -> tuple[str, str, str]:
        """A small group's attribute, its key, and its name as it is written."""
        attribute, (_, book) = [*self._encoded.items()][attribute_of(group.code)]
        return attribute, book.keys[group.code], book.names[group.code]

    @property
    def band_ends(self) -> Indices:
        """The rank at which each of `BANDS` ends. The last holds the second page, at least."""
        return np.append(_BAND_ENDS[:-1], max(_BAND_ENDS[-1], 2 * len(self._seen)))

    def groups_by_rank(self, order: Indices) -> Indices:
        """(attributes, ranks) the number of the group that holds each rank, or 0 if unknown."""
        by_document = np.empty_like(self._window[dealing.GROUP :])
        by_document[:, self._window[dealing.DOCUMENT]] = self._window[dealing.GROUP :]
        return by_document[:, order] * self._division.has_share[by_document[:, order]]

    def best_ranks(self) -> Indices:
        """For each small group, the best rank that tiers and a clear best match leave open."""
        tiers, groups = self._window[dealing.TIER], self._window[dealing.GROUP :]
        if not self._has_lead and tiers[0] == len(tiers):
            return np.zeros(len(self.small_groups), np.int64)
        best = [(groups[attribute_of(g.code)] == g.number).argmax() for g in self.small_groups]
        return np.asarray(np.maximum(tiers.searchsorted(tiers[best]), self._has_lead))

    @cached_property
    def status(self) -> Status:  # type: ignore[override]
        return min((variant.status for variant in self._pages), key=_WORST_FIRST.index)

    @cached_property
    def reason(self) -> str | None:  # type: ignore[override]
        return next((variant.reason for variant in self._pages if variant.reason), None)

    @cached_property
    def shortfall(self) -> float:  # type: ignore[override]
        return max(variant.shortfall for variant in self._pages)

    @cached_property
    def exposure(self) -> Floats:
        table, chances = self._table_of(self._pages), self._chances(self._pages)
        return exposure_of(table, chances, self.attention.copy())

    def without_turns(self, ranks: float = np.inf) -> tuple[Indices, Floats, Indices | None]:
        variants = self._right_down_to(max(ranks, len(self._seen)))
        ties = None if self._tie_kind == dealing.NO_TIES else self._window[dealing.EQUALS]
        return self._table_of(variants)[: len(variants)], self._chances(variants), ties

    def promise(self, order: Indices) -> Floats:
        if self._is_plain and len(self._seen) <= LEAST_VARIANTS:
            return self.exposure
        return exposure_of(order[None], np.ones(1), self.attention.copy())

    @property
    def cost_of_fairness(self) -> float:
        return self._cost_against_sorting()

    @property
    def _is_plain(self) -> bool:
        is_pair = all(rota.is_pair for rota in self._division.rotas)
        return is_pair and not self._is_sampled and self._max_cost == np.inf

    @cached_property
    def _variants(self) -> list[Variant]:
        return self._enumerate(len(self.utilities))

    @cached_property
    def _pages(self) -> list[Variant]:
        return self._right_down_to(len(self._seen))

    def _right_down_to(self, ranks: float) -> list[Variant]:
        # With two hands, the first ranks do not depend on the later ones, and have few variants.
        is_shorter = self._is_plain and ranks < len(self.utilities)
        return self._enumerate(int(ranks)) if is_shorter else self._variants

    @cached_property
    def _table(self) -> Indices:  # type: ignore[override]
        return self._table_of(self._variants)

    @cached_property
    def _weights(self) -> Floats:  # type: ignore[override]
        return self._chances(self._variants)

    def _table_of(self, variants: list[Variant]) -> Indices:
        ties = [] if self._tie_kind == dealing.NO_TIES else [self._window[dealing.EQUALS]]
        return np.array([*(variant.order for variant in variants), *ties])

    def _chances(self, variants: list[Variant]) -> Floats:
        return np.array([(variant.end - variant.first) / self._tickets for variant in variants])

    def _enumerate(self, ranks: int) -> list[Variant]:
        variants = [self._variant(0, ranks)]
        while variants[-1].end < self._tickets:
            variants.append(self._variant(variants[-1].end, ranks))
        return variants

    def _variant(self, ticket: int, ranks: int) -> Variant:
        """The ranking that this ticket gives. It follows the rotas for `ranks` turns."""
        division, first, end, tie_turn, turns = self._division, ticket, ticket + 1, -1.0, _NO_TURNS
        if self._is_sampled:
            points = [(ticket * step % self._tickets + 0.5) / self._tickets for step in self._steps]
            tie_turn = points[-1] if self._turns_ties else -1.0
            drawn = [
                rota.draw(int(point * rota.tickets), ranks)[0]
                for rota, point in zip(division.rotas, points, strict=False)
            ]
            turns = np.array(drawn) if drawn else turns
        elif division.rotas:
            sequence, first, end = division.rotas[0].draw(ticket, ranks)
            turns = sequence[None]
        order, has_moved, is_capped, shortfall = dealing.arrange(
            self._window,
            self.utilities,
            self._seen,
            self._has_lead,
            division.hands,
            division.shares,
            turns,
            tie_turn,
            self._prices,
            self.band_ends if len(self._prices) else _BAND_ENDS,
            self._max_cost,
        )
        shortfall = max(shortfall, self._missing_share)
        status: Status = "single_group"
        if is_capped or shortfall:
            status = "closest"
        elif has_moved or (division.rotas and not division.has_free_turns):
            status = "fair"
        elif division.rotas or (division.small and self._is_priced):
            status = "already_fair"
        return Variant(order, first, end, status, "max_cost" if is_capped else None, shortfall)

    @cached_property
    def _steps(self) -> list[int]:
        """How far each rota, and then the ties, move on from one ticket to the next.

        Each step visits all tickets. As parts of the circle they are unrelated, being near the
        square roots of primes, so the combinations are spread evenly.
        """
        steps = [1]
        for prime in _PRIMES[: len(self._division.rotas)]:
            nearest = round(self._tickets * (sqrt(prime) % 1))
            steps.append(next(step for step in count(nearest) if gcd(step, self._tickets) == 1))
        return steps

    def _by_document(self, prices: Prices) -> Floats:
        """(bands, n) the sum of the prices of each document's small groups."""
        groups, added = self._window[dealing.GROUP :], np.zeros((len(BANDS), len(self.utilities)))
        for group in self.small_groups:
            attribute, key, _ = self.name_of(group)
            if price := prices.get(attribute, {}).get(key):
                members = np.flatnonzero(groups[attribute_of(group.code)] == group.number)
                added[:, members[:1] if group.by_best_hit else members] += np.array(price)[:, None]
        return added if added.any() else _NO_PRICES
