"""Realise a given exposure for every document, with at most n rankings.

This is preemptive scheduling on machines of different speeds (Gonzalez and Sahni, 1978): ranks
are machines, attention is speed, and the time from 0 to 1 is probability. A document runs on one
lane until a cut, then on its neighbour; the unused halves join into a new lane. That takes n
cuts, so a plan is stored, and drawn from, without writing out its n rankings.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from reranker.core.distribution import Drawn, Floats, Indices, RankingDistribution
from reranker.core.kernels import kernel, step


class Schedule(RankingDistribution):
    """Pieces (place, rank) over [start, end): the document `order[place]` holds that rank."""

    def __init__(
        self,
        order: Indices,
        pieces: Indices,
        spans: Floats,
        utilities: Floats,
        attention: Floats,
    ) -> None:
        self.utilities, self.attention = utilities, attention
        self.status, self.shortfall = "fair", 0.0
        self._order, self._pieces, self._spans = order, pieces, spans

    @cached_property
    def _table(self) -> Indices:  # type: ignore[override]
        return np.array([self.at(start).order for start in self._cuts[:-1]])

    @cached_property
    def _weights(self) -> Floats:  # type: ignore[override]
        return np.diff(self._cuts)

    @cached_property
    def exposure(self) -> Floats:
        places, ranks = self._pieces.T
        gained = self.attention[ranks] * np.diff(self._spans).ravel()
        return np.bincount(self._order[places], gained, len(self._order)).astype(np.float64)

    def highest_cost(self, worth: Floats) -> float:
        """The most that any one page gives up against the sort, given each place's worth."""
        places, ranks = self._pieces.T
        costs = (worth[ranks] - worth[places]) * self.attention[ranks]
        starts, ends = np.searchsorted(self._cuts, self._spans).T
        count = len(self._cuts)
        changes = np.bincount(starts, costs, count) - np.bincount(ends, costs, count)
        return float(changes.cumsum()[:-1].max())

    def at(self, point: float) -> Drawn:
        order, probability = _ranking_at(self._order, self._pieces, self._spans, point)
        return Drawn(order, probability, self.status, self.reason, self.shortfall)

    @cached_property
    def _cuts(self) -> Floats:
        return np.union1d(self._spans, [0.0, 1.0])


class Pieces(NamedTuple):
    """Stretches of time at one rank. A lane is a linked list of them, in order of time."""

    rank: Indices
    speed: Floats  # the rank's attention
    start: Floats
    end: Floats
    following: Indices  # the lane's next piece, or -1


@kernel()
def build_schedule(exposure: Floats, seen: Floats, tier_end: Indices) -> tuple[Indices, Floats]:
    """Return each seen piece's (place, rank) and (start, end). `exposure` falls in each tier."""
    n = len(exposure)
    most = 3 * n
    pieces = Pieces(
        np.zeros(most, np.int64),
        np.zeros(most),
        np.zeros(most),
        np.zeros(most),
        np.zeros(most, np.int64),
    )
    holder = np.zeros(most, np.int64)
    first, room = np.zeros(n, np.int64), np.zeros(n)  # each lane's first piece, and its attention
    for lane in range(n):
        first[lane] = pieces.rank[lane] = lane
        pieces.following[lane], pieces.end[lane] = -1, 1.0
        room[lane] = pieces.speed[lane] = seen[lane] if lane < len(seen) else 0.0

    # Lanes [0, stacked) have room for the current document; lanes from `fresh` on are untouched.
    count, stacked, fresh = n, 0, 0
    for place in range(n):
        wanted, end = exposure[place], tier_end[place]
        while fresh < end and (
            stacked == 0 or (room[fresh] >= wanted and room[stacked - 1] > wanted)
        ):
            first[stacked], room[stacked] = first[fresh], room[fresh]
            stacked, fresh = stacked + 1, fresh + 1
        lane = stacked - 1
        if fresh == end or room[lane] - wanted <= 1e-14 * wanted:
            taken = first[lane]  # the lane fits as it is
            stacked -= 1
        else:
            taken = first[fresh]
            _cross_lanes(pieces, first[lane], first[fresh], room[lane] - wanted, count)
            count += 2
            room[lane] += room[fresh] - wanted
            fresh += 1
            # The new lane may be too small for the next document; then it is that one's slow lane.
            if lane > 0 and place + 1 < end and room[lane] < exposure[place + 1]:
                stacked, fresh = stacked - 1, fresh - 1
                first[fresh], room[fresh] = first[lane], room[lane]
        while taken >= 0:
            holder[taken] = place
            taken = pieces.following[taken]

    held, spans, kept = np.zeros((count, 2), np.int64), np.zeros((count, 2)), 0
    for piece in range(count):
        if pieces.rank[piece] < len(seen) and pieces.end[piece] > pieces.start[piece]:
            held[kept, 0], held[kept, 1] = holder[piece], pieces.rank[piece]
            spans[kept, 0], spans[kept, 1] = pieces.start[piece], pieces.end[piece]
            kept += 1
    return held[:kept], spans[:kept]


@step(allocates=False)
def _cross_lanes(
    pieces: Pieces, fast_lane: int, slow_lane: int, excess: float, unused: int
) -> None:
    """Swap two lanes' tails, at the time by which the slow one has fallen `excess` behind.

    The two pieces that this cuts in half go on in the pieces `unused` and `unused + 1`.
    """
    fast, slow, cut, left = fast_lane, slow_lane, 0.0, excess
    until = min(pieces.end[fast], pieces.end[slow])
    gap = pieces.speed[fast] - pieces.speed[slow]
    while gap * (until - cut) < left and until < 1:
        left -= gap * (until - cut)
        cut = until
        if pieces.end[fast] == until:
            fast = pieces.following[fast]
        if pieces.end[slow] == until:
            slow = pieces.following[slow]
        until = min(pieces.end[fast], pieces.end[slow])
        gap = pieces.speed[fast] - pieces.speed[slow]
    cut = min(until, cut + left / gap) if gap > 0 else until
    for piece, tail in ((fast, unused), (slow, unused + 1)):
        pieces.rank[tail], pieces.speed[tail] = pieces.rank[piece], pieces.speed[piece]
        pieces.start[tail], pieces.end[tail] = cut, pieces.end[piece]
        pieces.following[tail] = pieces.following[piece]
        pieces.end[piece] = cut
    pieces.following[slow], pieces.following[fast] = unused, unused + 1


@kernel()
def _ranking_at(
    order: Indices, pieces: Indices, spans: Floats, point: float
) -> tuple[Indices, float]:
    n, filled, since, until = len(order), 0, 0.0, 1.0
    ranking, placed = np.zeros(n, np.int64), np.zeros(n, np.int64)
    for piece in range(len(pieces)):
        if spans[piece, 0] <= point < spans[piece, 1]:
            ranking[pieces[piece, 1]] = order[pieces[piece, 0]]
            placed[pieces[piece, 0]] = 1
            since, until = max(since, spans[piece, 0]), min(until, spans[piece, 1])
            filled += 1
    for place in range(n):
        if not placed[place]:
            ranking[filled] = order[place]
            filled += 1
    return ranking, until - since
