"""One ranking under `proportional`: ties take turns, prices move small groups, and the large
groups are dealt their ranks.

Documents are numbered in sorted order. Each large group of an attribute has a *hand*, numbered
from 0, and a rota says whose turn each rank is.
"""

import math

import numpy as np

from reranker.core.distribution import Floats, Indices
from reranker.core.kernels import kernel, step
from reranker.fairness.solver.limits import Flags, is_clear_lead, refill, within_budget
from reranker.fairness.solver.pages import worth_and_budget
from reranker.fairness.solver.rates import HELD, attribute_of, bounds_of, number_groups
from reranker.fairness.solver.sorting import sort_in_tiers
from reranker.fairness.solver.ties import find_ties, interleave, split_ties

# The rows of a window's table. The last is followed by a row for each further attribute.
DOCUMENT, TIER, TIE, EQUALS, IS_UNKNOWN, GROUP = range(6)
CODE, SIZE = range(2)  # the columns of its list of groups
BAD_UTILITY, TOO_MANY_GROUPS, NO_TIES, TIES_IN_GROUPS, TIES_ACROSS_GROUPS = range(5)
# The columns of its list of small groups. The last is 1 if only a group's best hit is lifted.
ATTRIBUTE, NUMBER, SMALL_CODE, MEMBERS, BY_BEST_HIT = range(5)
NO_HAND = -1
BAND_STARTS = (0, 1, 3, 10)  # a small group has a price for each band of ranks
# With several attributes, a rank looks this far down for a document that suits them all. Any
# further, and the one member of a rare combination would be first in every other search.
REACH = 20


@kernel()
def survey(
    utilities: Floats, codes: Indices, tiers: Indices, attributes: int
) -> tuple[int, bool, Indices, Indices]:
    """What kind of window this is, whether it has a clear best match, its table and its groups."""
    n = len(utilities)
    table, lowest = np.zeros((GROUP + attributes, n), np.int64), 0.0
    for utility in utilities:
        if not abs(utility) < np.inf:
            return BAD_UTILITY, False, table, table
        lowest = min(lowest, utility)
    order, tier_end = sort_in_tiers(utilities, tiers)
    layers, code_of = number_groups(codes, order)
    if not len(code_of):
        return TOO_MANY_GROUPS, False, table, table

    groups = _one_group_each(layers, code_of, table[GROUP:])
    falling = np.zeros(n)
    for place in range(n):
        falling[place] = utilities[order[place]]
        table[DOCUMENT, place], table[TIER, place] = order[place], tier_end[place]
        table[IS_UNKNOWN, place] = 1
        for attribute in range(attributes):
            if bounds_of(code_of[table[GROUP + attribute, place]]) != HELD:
                table[IS_UNKNOWN, place] = 0

    ties, any_tied = find_ties(falling, tier_end)
    equals, kind = ties.copy(), NO_TIES
    if any_tied:
        split_ties(equals, table[GROUP:])
        kind = TIES_IN_GROUPS
    for place in range(n):
        table[TIE, place], table[EQUALS, order[place]] = ties[place], equals[place]
        kind = kind if equals[place] == ties[place] else TIES_ACROSS_GROUPS
    return kind, n > 1 and is_clear_lead(falling[0], falling[1], lowest), table, groups


@step()
def _one_group_each(layers: Indices, code_of: Indices, chosen: Indices) -> Indices:
    """A document in several groups of an attribute counts for the smallest. Returns the groups."""
    members, groups = np.zeros(len(code_of), np.int64), np.zeros((len(code_of), 2), np.int64)
    for layer in range(len(layers)):
        for place in range(layers.shape[1]):
            members[layers[layer, place]] += 1
    for layer in range(len(layers)):
        for place in range(layers.shape[1]):
            number = layers[layer, place]
            attribute = attribute_of(code_of[number])
            rival = chosen[attribute, place]
            if number and (not rival or members[number] < members[rival]):
                chosen[attribute, place] = number
                groups[number, CODE] = code_of[number]
                groups[number, SIZE] += 1
                groups[rival, SIZE] -= int(rival > 0)
    return groups


@kernel()
def arrange(
    table: Indices,
    utilities: Floats,
    seen: Floats,
    has_lead: bool,
    hands: Indices,
    shares: Floats,
    turns: Indices,
    tie_turn: float,
    small: Indices,
    prices: Floats,
    max_cost: float,
) -> tuple[Indices, bool, bool, float]:
    """A ranking; whether its seen ranks differ from the sort's; whether `max_cost` changed it;
    and its shortfall.

    Args:
        table: from `survey`.
        utilities, seen: by document as the caller numbers them, and by rank.
        has_lead: the best document stays first.
        hands: (rotas, 1 + groups) an attribute, and then the hand of each group number.
        shares: (rotas, hands) the least share of each hand.
        turns: (rotas, ranks) the hand whose turn it is. One that no group has is anyone's turn,
            and so are those past the end.
        tie_turn: from 0 to 1, how far each tie has moved on; negative to leave ties alone.
        small: a row for each small group.
        prices: (small groups, bands); or empty.
    """
    n, tiers = table.shape[1], table[TIER]
    start = _turned(table, tie_turn)
    fixed = np.zeros(n, np.bool_)
    for place in range(n):
        fixed[place] = table[IS_UNKNOWN, place] or (has_lead and place == 0)
    order = _priced(table, start, fixed, small, prices) if len(prices) else start

    hand_of = np.zeros((len(hands), n), np.int64)
    for rota in range(len(hands)):
        for place in range(n):
            hand_of[rota, place] = hands[rota, 1 + table[GROUP + hands[rota, 0], place]]
    for rota in range(len(hands)):
        # One attribute at a time first, which also evens the documents that another holds still.
        order = _deal(order, hand_of[rota], turns[rota], shares.shape[1], tiers, has_lead)
    if len(hands) > 1:
        order = _deal_together(order, hand_of, turns, shares.shape[1], tiers, has_lead)

    wanted = order
    if max_cost < np.inf:
        falling = np.zeros(n)
        for place in range(n):
            falling[place] = utilities[table[DOCUMENT, place]]
        worth, budget = worth_and_budget(falling, seen, max_cost)
        order = within_budget(wanted, start, fixed, worth, seen, tiers, budget)

    ranking, has_moved, is_capped = np.zeros(n, np.int64), False, False
    for rank in range(n):
        ranking[rank] = table[DOCUMENT, order[rank]]
        has_moved |= rank < len(seen) and order[rank] != start[rank]
        is_capped |= rank < len(seen) and order[rank] != wanted[rank]
    return ranking, has_moved, is_capped, _shortfall(order[: len(seen)], hand_of, shares)


@step()
def _turned(table: Indices, turn: float) -> Indices:
    """The sorted order, after each tie has been mixed and has moved on by `turn` of a circle."""
    n, ties = table.shape[1], table[TIE]
    order = np.zeros(n, np.int64)
    for place in range(n):
        order[place] = place
    if turn < 0:
        return order
    mixed, end = interleave(order, ties, table[GROUP], table[GROUP].max() + 1), n
    for place in range(n - 1, -1, -1):
        first, size = ties[place], end - ties[place]
        order[place] = mixed[first + (place - first + int(turn * size)) % size]
        end = place if place == first else end
    return order


@step()
def _priced(
    table: Indices, start: Indices, fixed: Flags, small: Indices, prices: Floats
) -> Indices:
    """Fill each band of ranks by price, less the log of the document's sorted rank.

    Going by ranks makes a price mean the same on any scale of scores, and among ties. Lifts add
    up. Drops do not, or someone of a rare background would fall once for each attribute.
    """
    n, order = len(start), start
    by_rank, scores, drops = np.zeros(n), np.zeros(n), np.zeros(n)
    for rank in range(n):
        by_rank[start[rank]] = np.nan if fixed[start[rank]] else -math.log(rank + 0.5)
    for band in range(len(BAND_STARTS)):
        for place in range(n):
            scores[place], drops[place] = by_rank[place], 0.0
        for row, group in enumerate(small):
            for place in range(n):
                if table[GROUP + group[ATTRIBUTE], place] == group[NUMBER]:
                    scores[place] += max(prices[row, band], 0.0)
                    drops[place] = min(drops[place], prices[row, band])
                    if group[BY_BEST_HIT]:
                        break
        scores += drops
        end = BAND_STARTS[band + 1] if band + 1 < len(BAND_STARTS) else n
        order = refill(order, scores, table[TIER], min(BAND_STARTS[band], n), end)
    return order


@step()
def _deal(
    order: Indices, hand_of: Indices, turns: Indices, hands: int, tiers: Indices, has_lead: bool
) -> Indices:
    """Give each rank to the hand that is owed most turns. A document with none keeps its rank."""
    n, dealt, clock = len(order), order.copy(), 0
    owed, next_at = np.zeros(hands + 1, np.int64), np.zeros(hands, np.int64)
    for rank in range(n):
        if hand_of[order[rank]] == NO_HAND:
            continue
        owed[turns[clock] if clock < len(turns) else hands] += 1
        chosen, strongest, clock = 0, 0, clock + 1
        for hand in range(hands):
            at = next_at[hand]
            while at < n and hand_of[order[at]] != hand:
                at += 1
            next_at[hand] = at
            if at < n and tiers[order[at]] == tiers[order[rank]]:
                turns_owed = 0 if has_lead and rank == 0 else max(0, owed[hand])
                claim = turns_owed * n + n - at  # between equals, the better document wins
                if claim > strongest:
                    chosen, strongest = hand, claim
        dealt[rank] = order[next_at[chosen]]
        next_at[chosen] += 1
        owed[chosen] -= 1
    return dealt


@step()
def _deal_together(
    order: Indices, hand_of: Indices, turns: Indices, hands: int, tiers: Indices, has_lead: bool
) -> Indices:
    """Give each rank the first document, of the next `REACH`, that is owed the most turns in all.

    A document that lacks a hand in some attribute keeps its rank, and uses up turns in the others.
    """
    rotas, n = hand_of.shape
    waiting, is_dealt, count = np.zeros(n, np.int64), np.zeros(n, np.int64), 0
    for place in order:
        is_dealt[place] = 1
        for rota in range(rotas):
            is_dealt[place] &= int(hand_of[rota, place] != NO_HAND)
        if is_dealt[place]:
            waiting[count] = place
            count += 1

    owed, clock = np.zeros((rotas, hands + 1), np.int64), np.zeros(rotas, np.int64)
    dealt, first = order.copy(), 0
    for rank in range(n):
        place, most = order[rank], 0
        for rota in range(rotas):
            if hand_of[rota, place] != NO_HAND:
                owed[rota, turns[rota, clock[rota]] if clock[rota] < turns.shape[1] else hands] += 1
                clock[rota] += 1
                largest = 0
                for hand in range(hands):
                    largest = max(largest, owed[rota, hand])
                most += largest
        if is_dealt[place]:
            chosen, best = first, -1
            for at in range(first, min(first + (1 if has_lead and rank == 0 else REACH), count)):
                if best == most or tiers[waiting[at]] != tiers[place]:
                    break
                met = 0
                for rota in range(rotas):
                    met += max(0, owed[rota, hand_of[rota, waiting[at]]])
                if met > best:
                    chosen, best = at, met
            place = waiting[chosen]
            for at in range(chosen, first, -1):
                waiting[at] = waiting[at - 1]
            dealt[rank] = place
            first += 1
        for rota in range(rotas):
            if hand_of[rota, place] != NO_HAND:
                owed[rota, hand_of[rota, place]] -= 1
    return dealt


@step()
def _shortfall(page: Indices, hand_of: Indices, shares: Floats) -> float:
    """The largest part of its share that a hand lacks at any depth, beyond the place allowed."""
    shortfall = 0.0
    for rota in range(len(shares)):
        counts, depth = np.zeros(shares.shape[1]), 0
        for place in page:
            if hand_of[rota, place] == NO_HAND:
                continue
            counts[hand_of[rota, place]] += 1
            depth += 1
            for hand, share in enumerate(shares[rota]):
                if share * depth - counts[hand] > 1 + 1e-9:
                    shortfall = max(shortfall, 1 - (counts[hand] + 1) / (share * depth))
    return shortfall
