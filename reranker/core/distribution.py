"""A distribution over rankings."""

from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reranker.core.kernels import kernel

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
Status = Literal["fair", "already_fair", "closest", "single_group"]

_64_BITS = 2**64 - 1


class Drawn(NamedTuple):
    """One ranking of a plan, and how it stands to the constraint."""

    order: Indices
    probability: float
    status: Status
    reason: str | None
    shortfall: float


class RankingDistribution:
    """A plan: weighted rankings of n documents, from which each search draws one.

    The rankings divide the interval [0, 1) among them, and a draw is a point in it. Whatever a
    draw does not need is computed on first use.

    Args:
        table: one ranking per weight. If it has one more row, that labels ties: documents with
            the same label are interchangeable, and take turns in each other's places.
        weights: the probability of each ranking.
        utilities: one per document.
        attention: one per rank.
        status: how the plan stands to its constraint.
        shortfall: from 0 to 1, how far a "closest" plan is from the constraint.
    """

    missing_groups: tuple[str, ...] = ()  # have a share, but no document
    left_to_traffic: tuple[str, ...] = ()  # too small for one search to even; a ledger must
    reason: str | None = None  # "max_cost" or "max_per_page", if that keeps it from being fair
    optimal = True  # False if a better plan may exist; status and shortfall are still true
    tiers: Indices | None = None  # a document never passes one of a lower tier

    def __init__(
        self,
        table: Indices,
        weights: Floats,
        utilities: Floats,
        attention: Floats,
        status: Status = "fair",
        shortfall: float = 0.0,
    ) -> None:
        self._table = table
        self._weights = weights
        self.utilities = utilities
        self.attention = attention
        self.status = status
        self.shortfall = shortfall

    def __repr__(self) -> str:
        return (
            f"RankingDistribution({len(self.utilities)} documents, status={self.status!r}, "
            f"utility={self.utility:.6g}, cost_of_fairness={self.cost_of_fairness:.6g})"
        )

    def sample(self, rng: np.random.Generator) -> Indices:
        """One permutation: document indices, best first."""
        return self.at(rng.random()).order

    def draw(self, seed: int) -> tuple[Indices, float]:
        """The permutation that a 64-bit seed always gives, and its probability."""
        return self.at(seed_point(int(seed)))[:2]

    def at(self, point: float) -> Drawn:
        """The ranking that owns this point of [0, 1)."""
        order, probability = _ranking_at(self._table, self._weights, point)
        return Drawn(order, probability, self.status, self.reason, self.shortfall)

    def promise(self, order: Indices) -> Floats:
        """`exposure` where it is quick to find, and otherwise that of the order that was drawn."""
        return self.exposure

    def cost_of(self, order: Indices) -> float:
        """The utility that one ranking gives up against sorting by utility."""
        lost = self.utilities[sort_order(self.utilities, self.tiers)] - self.utilities[order]
        return max(0.0, float(lost @ self.attention))

    @cached_property
    def rankings(self) -> Indices:
        """(m, n) document indices, best first: every permutation that a draw can give."""
        if self._ties is None:
            return self._table
        middles = (self._turns[:-1] + self._turns[1:]) / 2
        return np.array(
            [take_turns(base, self._ties, turn)[0] for base in self._table[:-1] for turn in middles]
        )

    @cached_property
    def weights(self) -> Floats:
        """(m,) the probability of each ranking."""
        if self._ties is None:
            return self._weights
        return np.outer(self._weights, np.diff(self._turns)).ravel()

    @cached_property
    def exposure(self) -> Floats:
        """(n,) the expected attention of each document."""
        return exposure_of(self._table, self._weights, self.attention.copy())

    @property
    def utility(self) -> float:
        return float(self.utilities @ self.exposure)

    @property
    def cost_of_fairness(self) -> float:
        """The utility given up against sorting by utility."""
        is_sorted = self.status in ("already_fair", "single_group")
        return 0.0 if is_sorted else self._cost_against_sorting()

    def _cost_against_sorting(self) -> float:
        order = sort_order(self.utilities, self.tiers)
        falling = self.utilities[order]
        # What the first j documents lose together, times the gap in utility to the next. A huge
        # utility that keeps its place then adds nothing, and cannot round the other losses away.
        lost = np.cumsum(self.attention - self.exposure[order])[:-1]
        lost[np.abs(lost) < 1e-13 * self.attention.sum()] = 0.0
        return max(0.0, float(lost @ (falling[:-1] - falling[1:])))

    def matrix(self) -> Floats:
        """The doubly stochastic P, where P[i, j] is the chance of document i at rank j."""
        n = len(self.utilities)
        matrix = np.zeros((n, n))
        np.add.at(matrix, (self.rankings, np.arange(n)), self.weights[:, None])
        return matrix

    def without_turns(self, ranks: float = np.inf) -> tuple[Indices, Floats, Indices | None]:
        """Rankings, weights and tie labels, before ties multiply the rankings by taking turns.

        Only the first `ranks` ranks need be right, which may take far fewer rankings.
        """
        return self._table[: len(self._weights)], self._weights, self._ties

    def note_max_cost(self) -> None:
        """Record that `max_cost` ruled out the best plan. The search for the next is not exact."""
        self.optimal = False
        if self.shortfall > 0:
            self.reason = "max_cost"

    @property
    def _ties(self) -> Indices | None:
        return self._table[-1] if len(self._table) > len(self._weights) else None

    @cached_property
    def _turns(self) -> Floats:
        """The points of [0, 1] at which some tie moves on by one place."""
        sizes = set(np.bincount(self._table[-1]).tolist()) - {0}
        return np.unique(np.concatenate([np.arange(size + 1) / size for size in sizes]))


def sort_order(utilities: Floats, tiers: Indices | None = None) -> Indices:
    """Document indices by rising tier, then by falling utility. Tied documents keep their order."""
    if tiers is None or not len(tiers):
        return (-utilities).argsort(kind="stable")
    return np.lexsort((-utilities, tiers))


def sorted_plan(
    utilities: Floats, attention: Floats, tiers: Indices | None = None
) -> RankingDistribution:
    """`sort_order` as a plan."""
    order = sort_order(utilities, tiers)
    return RankingDistribution(order[None], np.ones(1), utilities, attention, "already_fair")


def seed_point(seed: int) -> float:
    """The point of [0, 1) for a 64-bit seed.

    This is SplitMix64: consecutive seeds spread evenly, and no library's random stream matters.
    """
    bits = (seed + 0x9E3779B97F4A7C15) & _64_BITS
    bits = ((bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9) & _64_BITS
    bits = ((bits ^ (bits >> 27)) * 0x94D049BB133111EB) & _64_BITS
    return ((bits ^ (bits >> 31)) >> 11) / 2**53


@kernel()
def _ranking_at(table: Indices, weights: Floats, point: float) -> tuple[Indices, float]:
    """The draw at `point` from a `RankingDistribution`'s arrays, and its probability."""
    chosen = 0
    while chosen + 1 < len(weights) and point >= weights[chosen]:
        point -= weights[chosen]
        chosen += 1
    if len(table) == len(weights):
        return table[chosen].copy(), weights[chosen]
    ranking, share = take_turns(table[chosen], table[-1], point / weights[chosen])
    return ranking, weights[chosen] * share


@kernel()
def take_turns(ranking: Indices, ties: Indices, turn: float) -> tuple[Indices, float]:
    """Shift each tie by `turn` of a full circle. Also, the share of turns with this result."""
    n = len(ranking)
    size, start = np.zeros(n, np.int64), np.zeros(n, np.int64)
    for document in ranking:
        size[ties[document]] += 1
    for tie in range(1, n):
        start[tie] = start[tie - 1] + size[tie - 1]
    ranks = np.zeros(n, np.int64)  # those that each tie holds, one tie after another
    listed = np.zeros(n, np.int64)
    for rank in range(n):
        tie = ties[ranking[rank]]
        ranks[start[tie] + listed[tie]] = rank
        listed[tie] += 1

    rotated = np.zeros(n, np.int64)
    earliest, latest = 0.0, 1.0  # the turns that shift every tie as this one does
    for tie in range(n):
        count = size[tie]
        if count == 0:
            continue
        shift = min(int(turn * count), count - 1)
        earliest, latest = max(earliest, shift / count), min(latest, (shift + 1) / count)
        for member in range(count):
            source = member + shift if member + shift < count else member + shift - count
            rotated[ranks[start[tie] + member]] = ranking[ranks[start[tie] + source]]
    return rotated, latest - earliest


@kernel()
def exposure_of(table: Indices, weights: Floats, attention: Floats) -> Floats:
    """Each document's expected attention, from a `RankingDistribution`'s arrays."""
    n = len(attention)
    tied = len(table) > len(weights)
    total, size, exposure = np.zeros(n), np.zeros(n), np.zeros(n)
    for row in range(len(weights)):
        for rank in range(n):
            tie = table[-1, table[row, rank]] if tied else table[row, rank]
            total[tie] += weights[row] * attention[rank]
            if row == 0:
                size[tie] += 1
    for document in range(n):
        tie = table[-1, document] if tied else document
        exposure[document] = total[tie] / size[tie]
    return exposure
