"""Under `proportional`, which groups of a window are large, and which are left to traffic."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import gcd
from typing import NamedTuple

import numpy as np

from reranker.core.distribution import Floats, Indices
from reranker.fairness.solver.dealing import NO_HAND
from reranker.fairness.solver.rates import CAP, FLOOR, HELD, attribute_of, bounds_of
from reranker.fairness.solver.rota import Rota

LARGE = 0.2  # of the pool. Such a group is due two places in ten, so one search can be even.
TICKETS = 720_720_000  # every number up to 16 divides it, so the usual shares stay exact


class Entrant(NamedTuple):
    """A group in one window. Its number is its place in the window's list of them."""

    code: int
    size: int  # its documents
    weight: float  # what its share is in proportion to
    is_stated: bool  # the settings give its share


@dataclass(frozen=True)
class Division:
    """The arrays are those of `dealing.arrange`."""

    rotas: list[Rota]
    hands: Indices
    shares: Floats
    small: Indices
    small_shares: Floats  # of the ranks that their attribute's known groups hold
    has_share: Indices  # by group number: 1 if the group is known and has a share, else 0
    has_free_turns: bool  # under a tolerance or protection, some ranks go by utility alone
    holds_some: bool  # some documents have no hand


@lru_cache(maxsize=4096)
def divide(
    surveyed: bytes,
    shares_given: tuple[tuple[float, bool], ...],
    ratio: float,
    by_best_hit: tuple[bool, ...],
) -> Division:
    """Many windows are alike in all of this, so it is remembered.

    Args:
        surveyed: the bytes of the list of groups that `dealing.survey` made.
        shares_given: each group's weight, and whether that is stated. If empty, its size.
        ratio: 1 - tolerance.
        by_best_hit: an entry for each attribute.
    """
    listed = np.frombuffer(surveyed, np.int64).reshape(-1, 2).tolist()
    given = shares_given or [(size, False) for _, size in listed]
    entrants = [Entrant(code, size, *given[at]) for at, (code, size) in enumerate(listed)]
    small, small_shares, dealt, has_share = [], [], {}, np.zeros(len(entrants), np.int64)
    for attribute, has_many in enumerate(by_best_hit):
        groups = {
            number: group
            for number, group in enumerate(entrants)
            if group.size and group.weight and attribute_of(group.code) == attribute
            if bounds_of(group.code) != HELD
        }
        if len(groups) < 2:
            continue
        has_share[list(groups)] = 1
        large, rest = _large_and_small(groups, has_many)
        total = sum(group.weight for group in groups.values())
        # An unprotected small group gives way only to a protected large one.
        has_floor = any(bounds_of(groups[hand[0]].code) & FLOOR for hand in large)
        for number in rest:
            group = groups[number]
            hits = group.size if has_many else 1
            if has_floor or bounds_of(group.code) & FLOOR:
                small.append((attribute, number, group.code, group.size, has_many))
                small_shares.append(group.weight / hits / total)
        if floors := _floors([[groups[number] for number in hand] for hand in large], ratio):
            dealt[attribute] = large, floors

    width = max((len(large) for large, _ in dealt.values()), default=0)
    hands, shares = np.full((len(dealt), 1 + len(entrants)), NO_HAND), np.zeros((len(dealt), width))
    rotas, has_free_turns = [], False
    for row, (attribute, (large, floors)) in enumerate(dealt.items()):
        hands[row, 0], shares[row, : len(floors)] = attribute, floors
        for hand, numbers in enumerate(large):
            hands[row, 1:][numbers] = hand
        # A hand that no group has stands for the turns that are anyone's.
        weights = {hand: round(floor * TICKETS) for hand, floor in enumerate(floors)}
        weights[width] = round((1 - sum(floors)) * TICKETS)
        sizes = [sum(entrants[number].weight for number in hand) for hand in large]
        if not weights[width] and all(float(size).is_integer() for size in sizes):
            weights = dict(enumerate(map(int, sizes))) if sum(sizes) <= TICKETS else weights
        has_free_turns |= bool(weights.get(width))
        common = gcd(*weights.values())
        rotas.append(Rota({hand: weight // common for hand, weight in weights.items() if weight}))
    holds_some = len(dealt) != len(by_best_hit) or any(
        group.size and hands[0, 1 + number] == NO_HAND for number, group in enumerate(entrants)
    )
    left = np.array(small, np.int64).reshape(-1, 5), np.array(small_shares)
    return Division(rotas, hands, shares, *left, has_share, has_free_turns, holds_some)


def _large_and_small(
    groups: dict[int, Entrant], has_many: bool
) -> tuple[list[list[int]], list[int]]:
    """The group numbers of each hand, and those of the small groups."""
    has_stated = any(group.is_stated for group in groups.values())
    pool = {n: group.size if has_stated else group.weight for n, group in groups.items()}
    least = LARGE * sum(pool.values()) * (1 - 1e-12)
    large, small = [], []
    for number, group in groups.items():
        # Among sellers, size is a matter of posting copies, so it earns nothing.
        if group.is_stated or (pool[number] >= least and not has_many):
            large.append([number])
        else:
            small.append(number)
    # A stated share needs others to be a share of, so small groups may make up one hand together.
    if has_stated and small and (len(large) == 1 or sum(pool[n] for n in small) >= least):
        large.append(small)
    return large, small


def _floors(hands: Sequence[Sequence[Entrant]], ratio: float) -> list[float]:
    """The least share of each hand; empty if there is nothing to compare.

    At its floor, a hand has `ratio` times the rate of any other that takes all the free turns.
    """
    weights = [sum(group.weight for group in hand) for hand in hands]
    shares = [weight / sum(weights) for weight in weights]
    bounds = [bounds_of(max(hand, key=lambda group: group.size).code) for hand in hands]
    floors, raises_any = [], False
    for hand, share in enumerate(shares):
        rivals = [shares[at] for at in range(len(hands)) if at != hand and bounds[at] & CAP]
        is_raised = bool(rivals and bounds[hand] & FLOOR)
        floors.append(share * ratio / (ratio + (1 - ratio) * min(rivals)) if is_raised else 0.0)
        raises_any |= is_raised
    return floors if raises_any else []
