"""Whose turn each rank is: a lottery over sequences that gives every group its share of every rank.

In each sequence, a group's count among the first k ranks is its share of k, rounded down or up.
Utility is concave in those counts, so no other lottery with the same chances is more useful.
With more than two groups this is the cumulative rounding of Gölz, Peters and Procaccia, In This
Apportionment Lottery, the House Always Wins (EC 2022).

Shares are whole weights, and a draw is a whole ticket below their sum, so nothing is rounded.
"""

from functools import lru_cache

import numpy as np

from reranker.core.distribution import Indices
from reranker.core.kernels import kernel, step

# With three or more groups, chances are exact down to this rank. Later ones go by who is due next.
EXACT_RANKS = 200


class Rota:
    """`weights` maps each group's number to its weight, which is above 0."""

    def __init__(self, weights: dict[int, int]) -> None:
        largest_first = sorted(weights, key=lambda group: -weights[group])
        self._groups, self.tickets = np.array(largest_first), sum(weights.values())
        self._weights = np.array([weights[group] for group in largest_first])
        self.is_pair = len(weights) == 2

    def draw(self, ticket: int, ranks: int) -> tuple[Indices, int, int]:
        """Each rank's group, and the range of the tickets that give this same sequence."""
        if self.is_pair:
            return _two_groups(self._groups, self._weights, ticket, ranks)
        sequences, ends = _lottery(tuple(self._weights.tolist()), min(ranks, EXACT_RANKS))
        row = int(ends.searchsorted(ticket, "right"))
        turns = _continued(sequences[row].astype(np.int64), self._weights, ranks)
        return self._groups[turns], int(ends[row - 1]) if row else 0, int(ends[row])


@kernel()
def _two_groups(
    groups: Indices, weights: Indices, ticket: int, ranks: int
) -> tuple[Indices, int, int]:
    """The first group holds `(weights[0] * k + ticket) // tickets` of the top k."""
    turns, tickets = np.zeros(ranks, np.int64), weights[0] + weights[1]
    remainder = least = most = ticket
    for rank in range(ranks):
        remainder += weights[0]
        turns[rank] = groups[0] if remainder >= tickets else groups[1]
        remainder -= tickets if remainder >= tickets else 0
        least, most = min(least, remainder), max(most, remainder)
    return turns, ticket - least, ticket + tickets - most


@lru_cache(maxsize=256)
def _lottery(weights: tuple[int, ...], ranks: int) -> tuple[Indices, Indices]:
    sequences, ends = _peel(np.array(weights), ranks)
    return sequences.astype(np.int16), ends


@kernel()
def _peel(weights: Indices, ranks: int) -> tuple[Indices, Indices]:
    """Every sequence, and the ticket at which each ends (Birkhoff's decomposition).

    Each rank hands out all tickets by weight, and a group earns a seat each time that it has
    collected as many. A sequence matches every rank with a seat to which it gave tickets.
    """
    seats, given, group_of = _hand_out(weights, ranks)
    size, tickets = len(group_of), weights.sum()
    most = min(tickets, size + ranks * len(weights) + len(weights))  # each uses up an edge
    sequences, ends = np.zeros((most, ranks), np.int64), np.zeros(most, np.int64)
    edge_of, rank_of = np.zeros(size, np.int64) - 1, np.zeros(size, np.int64) - 1
    scratch = np.zeros((4, size), np.int64)
    count = end = searches = 0
    while end < tickets:
        for rank in range(size):
            if edge_of[rank] < 0:
                searches += 1
                _find_seat(rank, seats, given, edge_of, rank_of, scratch, searches)
        taken = tickets
        for rank in range(size):
            taken = min(taken, given[rank, edge_of[rank]])
        for rank in range(size):
            seat = seats[rank, edge_of[rank]]
            if rank < ranks:
                sequences[count, rank] = group_of[seat]
            given[rank, edge_of[rank]] -= taken
            if given[rank, edge_of[rank]] == 0:
                edge_of[rank] = rank_of[seat] = -1
        end += taken
        ends[count] = end
        count += 1
    return sequences[:count], ends[:count]


@step()
def _hand_out(weights: Indices, ranks: int) -> tuple[Indices, Indices, Indices]:
    """For each rank, its seats and the tickets that it gives each; and each seat's group.

    A few spare ranks at the end fill up the groups' last seats.
    """
    tickets, size = weights.sum(), 0
    for weight in weights:
        size += (weight * ranks + tickets - 1) // tickets
    seats = np.zeros((size, 2 * len(weights)), np.int64)
    given, group_of = np.zeros((size, 2 * len(weights)), np.int64), np.zeros(size, np.int64)
    first, spare = 0, ranks * tickets
    for group, weight in enumerate(weights):
        for rank in range(ranks):
            seat, collected = first + weight * rank // tickets, weight * rank % tickets
            fitting = min(weight, tickets - collected)
            seats[rank, 2 * group], given[rank, 2 * group] = seat, fitting
            seats[rank, 2 * group + 1], given[rank, 2 * group + 1] = seat + 1, weight - fitting
        end = first + (weight * ranks + tickets - 1) // tickets
        for seat in range(first, end):
            group_of[seat] = group
        lacking = -weight * ranks % tickets
        while lacking:
            rank, fitting = spare // tickets, min(lacking, tickets - spare % tickets)
            seats[rank, group], given[rank, group] = end - 1, fitting
            spare, lacking = spare + fitting, lacking - fitting
        first = end
    return seats, given, group_of


@step(allocates=False)
def _find_seat(
    start: int,
    seats: Indices,
    given: Indices,
    edge_of: Indices,
    rank_of: Indices,
    scratch: Indices,
    search: int,
) -> None:
    """Match one more rank, by a breadth-first search for a chain of moves to a free seat."""
    queue, visited_in, from_rank, by_edge = scratch[0], scratch[1], scratch[2], scratch[3]
    queue[0], waiting, at = start, 1, 0
    while at < waiting:
        rank = queue[at]
        at += 1
        for edge in range(seats.shape[1]):
            seat = seats[rank, edge]
            if given[rank, edge] == 0 or visited_in[seat] == search:
                continue
            visited_in[seat], from_rank[seat], by_edge[seat] = search, rank, edge
            if rank_of[seat] >= 0:
                queue[waiting] = rank_of[seat]
                waiting += 1
                continue
            while seat >= 0:
                mover = from_rank[seat]
                vacated = seats[mover, edge_of[mover]] if mover != start else -1
                edge_of[mover], rank_of[seat] = by_edge[seat], mover
                seat = vacated
            return


@kernel()
def _continued(turns: Indices, weights: Indices, ranks: int) -> Indices:
    """Each further rank goes to the group, among those under their share, that is due soonest."""
    result, counts, tickets = np.zeros(ranks, np.int64), np.zeros(len(weights)), weights.sum()
    for rank in range(ranks):
        if rank < len(turns):
            result[rank] = turns[rank]
        else:
            soonest = np.inf
            for group, weight in enumerate(weights):
                due_at = (counts[group] + 1) / weight
                if counts[group] * tickets < weight * (rank + 1) and due_at < soonest:
                    result[rank], soonest = group, due_at
        counts[result[rank]] += 1
    return result
