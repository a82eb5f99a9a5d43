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
from reranker.fairness.policies.division import Division
from reranker.fairness.solver import dealing

# By attribute and the key of a small group: a price for each band of ranks.
Prices = Mapping[str, Mapping[str, Sequence[float]]]

BANDS = ("rank 1", "ranks 2 to 3", "ranks 4 to 10", "later ranks")
LEAST_VARIANTS = 100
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
        missing: the share of each large group that has no document.
    """

    # A ledger sets these two, before anything is drawn.
    prices = _NO_PRICES  # (small groups, bands)
    behind = 0.0  # the largest part of its due that a small group lacks, if it lacks much
    small_names: Sequence[tuple[str, str, str]] = ()  # attribute, key, and name as it is written
    _missing_share, _turns_ties = 0.0, False

    def __init__(
        self,
        utilities: Floats,
        attention: Floats,
        seen: Floats,
        surveyed: tuple[int, bool, Indices],
        division: Division,
        encoded: Encoded,
        max_cost: float,
        missing: Mapping[str, float],
    ) -> None:
        self.utilities, self.attention, self.seen = utilities, attention, seen
        self._tie_kind, self.has_lead, self.window = surveyed
        self.division, self._max_cost, rotas = division, max_cost, division.rotas
        if missing:
            self.missing_groups = tuple(missing)
            self._missing_share = min(1.0, sum(missing.values()))
        if len(division.small):
            books = [(attribute, book) for attribute, (_, book) in encoded.items()]
            self.small_names = [
                (attribute, book.keys[code], book.names[code])
                for at, _, code, *_ in division.small.tolist()
                for attribute, book in [books[at]]
            ]
            self.left_to_traffic = tuple(name for _, _, name in self.small_names)
        if self._tie_kind == dealing.TIES_ACROSS_GROUPS:
            self._turns_ties = division.holds_some or division.has_free_turns or len(rotas) > 1
        self._is_sampled = self._turns_ties or len(rotas) > 1
        self._tickets = rotas[0].tickets if rotas else 1
        if self._is_sampled:
            self._tickets = len(utilities) * ceil(LEAST_VARIANTS / len(utilities))
        self.optimal = len(rotas) < 2 and max_cost == np.inf

    def take_prices(self, prices: Prices) -> None:
        """Those that a log recorded."""
        none = [0.0] * len(BANDS)
        rows = [prices.get(attribute, {}).get(key, none) for attribute, key, _ in self.small_names]
        self.prices = np.array(rows, np.float64).reshape(-1, len(BANDS))

    def at(self, point: float) -> Drawn:
        place = point * self._tickets
        order, first, end, status, reason, shortfall = self._variant(
            int(place), len(self.utilities)
        )
        probability = (end - first) / self._tickets
        if self._tie_kind != dealing.NO_TIES:
            turn = (place - first) / (end - first)
            order, part = take_turns(order, self.window[dealing.EQUALS], turn)
            probability *= part
        return Drawn(order, probability, status, reason, shortfall)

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
        variants = self._right_down_to(max(ranks, len(self.seen)))
        ties = None if self._tie_kind == dealing.NO_TIES else self.window[dealing.EQUALS]
        return self._table_of(variants)[: len(variants)], self._chances(variants), ties

    def promise(self, order: Indices) -> Floats:
        if self._is_plain and len(self.seen) <= LEAST_VARIANTS:
            return self.exposure
        return exposure_of(order[None], np.ones(1), self.attention.copy())

    @property
    def cost_of_fairness(self) -> float:
        return self._cost_against_sorting()

    @property
    def _is_plain(self) -> bool:
        is_pair = all(rota.is_pair for rota in self.division.rotas)
        return is_pair and not self._is_sampled and self._max_cost == np.inf

    @cached_property
    def _variants(self) -> list[Variant]:
        return self._enumerate(len(self.utilities))

    @cached_property
    def _pages(self) -> list[Variant]:
        return self._right_down_to(len(self.seen))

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
        ties = [] if self._tie_kind == dealing.NO_TIES else [self.window[dealing.EQUALS]]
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
        division, first, end, tie_turn, turns = self.division, ticket, ticket + 1, -1.0, _NO_TURNS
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
            self.window,
            self.utilities,
            self.seen,
            self.has_lead,
            division.hands,
            division.shares,
            turns,
            tie_turn,
            division.small,
            self.prices,
            self._max_cost,
        )
        shortfall = max(shortfall, self._missing_share, self.behind)
        status: Status = "single_group"
        reason = "max_cost" if is_capped else "behind" if self.behind else None
        if is_capped or shortfall:
            status = "closest"
        elif has_moved or (division.rotas and not division.has_free_turns):
            status = "fair"
        elif division.rotas or len(self.prices):
            status = "already_fair"
        return Variant(order, first, end, status, reason, shortfall)

    @cached_property
    def _steps(self) -> list[int]:
        """How far each rota, and then the ties, move on from one ticket to the next.

        Each step visits all tickets. As parts of the circle they are unrelated, being near the
        square roots of primes, so the combinations are spread evenly.
        """
        steps = [1]
        for prime in _PRIMES[: len(self.division.rotas)]:
            nearest = round(self._tickets * (sqrt(prime) % 1))
            steps.append(next(step for step in count(nearest) if gcd(step, self._tickets) == 1))
        return steps
