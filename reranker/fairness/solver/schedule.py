"""Realise a given exposure for every document, with at most n rankings.

This is preemptive scheduling on machines of different speeds (Gonzalez and Sahni, 1978): ranks
are machines, attention is speed, and the time from 0 to 1 is probability. A document runs on one
lane until a cut, then on its neighbour; the unused halves join into a new lane. That takes n
cuts, so a plan is stored, and drawn from, without writing out its n rankings.
"""

from functools import cached_property

import numpy as np

from reranker.core.distribution import Floats, Indices, RankingDistribution, Status
from reranker.core.kernels import kernel


class Schedule(RankingDistribution):
    """Pieces (place, rank) over [start, end): the document `order[place]` holds that rank."""

    def __init__(
        self,
        order: Indices,
        pieces: Indices,
        spans: Floats,
        utilities: Floats,
        attention: Floats,
        status: Status,
        shortfall: float,
    ) -> None:
        self.utilities, self.attention = utilities, attention
        self.status, self.shortfall = status, shortfall
        self._order, self._pieces, self._spans = order, pieces, spans

    @cached_property
    def _table(self) -> Indices:  # type: ignore[override]
        return np.array([self._at(start)[0] for start in self._cuts[:-1]])

    @cached_property
    def _weights(self) -> Floats:  # type: ignore[override]
        return np.diff(self._cuts)

    @cached_property
    def exposure(self) -> Floats:
        places, ranks = self._pieces.T
        gained = self.attention[ranks] * np.diff(self._spans).ravel()
        return np.bincount(self._order[places], gained, len(self._order)).astype(np.float64)

    def _at(self, point: float) -> tuple[Indices, float]:
        return _ranking_at(self._order, self._pieces, self._spans, point)

    @cached_property
    def _cuts(self) -> Floats:
        return np.union1d(self._spans, [0.0, 1.0])


@kernel(error_model="numpy")
def build_schedule(exposure: Floats, attention: Floats) -> tuple[Indices, Floats]:
    """Return the pieces and their spans. `exposure` falls; `attention` has only the seen ranks."""
    n, k = len(exposure), len(attention)
    # A lane is a linked list of pieces in order of time. Ranks from k on have no attention.
    rank, holder = np.zeros(3 * n + 3, np.int64), np.zeros(3 * n + 3, np.int64)
    following, first = np.zeros(3 * n + 3, np.int64), np.zeros(n + 1, np.int64)
    start, end, speed = np.zeros(3 * n + 3), np.zeros(3 * n + 3), np.zeros(3 * n + 3)
    room = np.zeros(n + 1)
    for lane in range(n):
        first[lane] = rank[lane] = lane
        following[lane], end[lane] = -1, 1.0
        room[lane] = speed[lane] = attention[lane] if lane < k else 0.0

    # Lanes [0, stacked) have room for the current document; lanes from `fresh` on are untouched.
    pieces, stacked, fresh = n, 0, 0
    for place in range(n):
        wanted = exposure[place]
        while fresh < n and (
            stacked == 0 or (room[fresh] >= wanted and room[stacked - 1] > wanted)
        ):
            first[stacked], room[stacked] = first[fresh], room[fresh]
            stacked, fresh = stacked + 1, fresh + 1
        lane = stacked - 1
        taken = first[lane]
        if fresh == n or room[lane] - wanted <= 1e-14 * wanted:
            stacked -= 1  # the lane fits as it is
        else:
            # The document starts on the slow lane, and the cut is when it has given up enough.
            fast, slow, excess = first[lane], first[fresh], room[lane] - wanted
            cut = 0.0
            while True:
                until, gap = min(end[fast], end[slow]), speed[fast] - speed[slow]
                if gap * (until - cut) >= excess or until == 1:
                    cut = min(until, cut + excess / gap) if gap > 0 else until
                    break
                excess, cut = max(0.0, excess - gap * (until - cut)), until
                fast = following[fast] if end[fast] == until else fast
                slow = following[slow] if end[slow] == until else slow
            for source, target in ((fast, pieces), (slow, pieces + 1)):
                rank[target], speed[target] = rank[source], speed[source]
                start[target], end[target], following[target] = cut, end[source], following[source]
                end[source] = cut
            following[slow], following[fast] = pieces, pieces + 1
            taken, pieces = first[fresh], pieces + 2
            room[lane] += room[fresh] - wanted
            fresh += 1
            # The new lane may be too small for the next document; then it is that one's slow lane.
            if lane > 0 and place + 1 < n and room[lane] < exposure[place + 1]:
                stacked, fresh = stacked - 1, fresh - 1
                first[fresh], room[fresh] = first[lane], room[lane]
        while taken >= 0:
            holder[taken], taken = place, following[taken]

    held, spans, count = np.zeros(2 * pieces, np.int64), np.zeros(2 * pieces), 0
    for piece in range(pieces):
        if rank[piece] < k and end[piece] > start[piece]:
            held[2 * count], held[2 * count + 1] = holder[piece], rank[piece]
            spans[2 * count], spans[2 * count + 1] = start[piece], end[piece]
            count += 1
    return held[: 2 * count].reshape(count, 2), spans[: 2 * count].reshape(count, 2)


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
