"""The ledger's arithmetic on one window, as kernels.

`members[layer, document]` is one of the document's accounts, numbered within the window, or NONE.
A document with no account is not priced: it keeps the rank that sorting gives it.
"""

import numpy as np
from numpy.typing import NDArray

from reranker.core.distribution import Floats, Indices
from reranker.core.kernels import kernel
from reranker.fairness.solver.rates import IMPACT, NO_UTILITY, PARITY, TREATMENT
from reranker.fairness.solver.sorting import best_first

Flags = NDArray[np.bool_]

NONE = -1
DUE, RECEIVED = 0, 1  # the columns of a table of balances
# In place of a part of the claims: this account is due what sorting would give it.
AS_SORTED = -1.0

# Pressure is GAIN * debt / (HEAD_START + due) ** POWER, counting exposure in first places. The
# power lets one gain serve a group seen in every search and a seller seen ten times.
GAIN, HEAD_START, POWER = 0.4, 10.0, 0.75
# Below this pressure the price equals it, so that cheap debts are paid without overshooting.
# Above, the price grows with its square, so that a costly debt stays small too.
GENTLE = 0.02
HIGHEST_PRICE = 4.0  # of the best page's utility; 1 already outweighs any document
# Under treatment, a group with this part of a search's claims may be lifted to its very top.
STRONG_CLAIM = 0.1
# A group is behind when its debt is over this many first places, and over this part of its due.
BEHIND_PLACES, BEHIND_PART = 10.0, 0.1
HALVINGS = 16  # in the search for prices that keep within max_cost


@kernel(error_model="numpy")
def find_claims(
    utilities: Floats, numbers: Indices, layer_attribute: Indices, shares: Floats, kind: int
) -> tuple[Indices, Indices, Indices, Floats, bool]:
    """Find a window's accounts, and each one's part of its attribute's claims.

    `numbers` holds account numbers by layer and document, and so does `shares` unless it is
    empty. Returns `members`; each account's number, attribute and part; and whether any attribute
    has two groups to compare. With several attributes, the last accounts are those of each
    attribute's unknown group, and their numbers are left for the caller.
    """
    layers, n = numbers.shape
    attributes = layer_attribute[layers - 1] + 1
    most = layers * n + attributes
    members = np.zeros((layers, n), np.int64)
    account_number, account_attribute = np.zeros(most, np.int64), np.zeros(most, np.int64)
    claim, count, best = np.zeros(most), 0, 0.0
    slots = np.zeros(2 * most, np.int64)  # a hash table from number to account + 1
    for layer in range(layers):
        for document in range(n):
            number, utility = numbers[layer, document], utilities[document]
            members[layer, document] = NONE
            if number == 0:
                continue
            hashed = (number * 2654435761) & 0xFFFFFFFF  # Knuth's multiplicative hash, of 32 bits
            slot = (hashed * len(slots)) >> 32
            while slots[slot] and account_number[slots[slot] - 1] != number:
                slot = slot + 1 if slot + 1 < len(slots) else 0
            if not slots[slot]:
                account_number[count], account_attribute[count] = number, layer_attribute[layer]
                count += 1
                slots[slot] = count
            account = members[layer, document] = slots[slot] - 1
            claim[account] += 1.0 if kind == PARITY else utility
            best = max(best, utility)
            if len(shares):
                claim[account] = shares[layer * n + document]

    total, claimants, comparable = np.zeros(attributes), np.zeros(attributes, np.int64), False
    for account in range(count):
        if kind == TREATMENT and claim[account] < NO_UTILITY * best:
            claim[account] = 0.0
        total[account_attribute[account]] += claim[account]
        claimants[account_attribute[account]] += claim[account] > 0
        comparable |= claimants[account_attribute[account]] > 1
    for account in range(count):
        if claim[account] > 0:
            claim[account] /= total[account_attribute[account]]
    for layer in range(layers):
        for document in range(n):
            if members[layer, document] != NONE and claim[members[layer, document]] == 0:
                members[layer, document] = NONE

    if attributes > 1:
        _enrol_partly_unknown(members, layer_attribute, count)
        for attribute in range(attributes):
            account_attribute[count], claim[count] = attribute, AS_SORTED
            count += 1
    return members, account_number[:count], account_attribute[:count], claim[:count], comparable


@kernel()
def _enrol_partly_unknown(members: Indices, layer_attribute: Indices, first_account: int) -> None:
    """A document that one attribute may move must not become another attribute's slack."""
    layers, n = members.shape
    known_in = np.zeros(layer_attribute[layers - 1] + 1, np.int64)  # the last such document + 1
    for document in range(n):
        is_priced = False
        for layer in range(layers):
            if members[layer, document] != NONE:
                known_in[layer_attribute[layer]], is_priced = document + 1, True
        for layer in range(layers):
            attribute = layer_attribute[layer]
            if is_priced and known_in[attribute] != document + 1:
                members[layer, document] = first_account + attribute
                known_in[attribute] = document + 1


@kernel()
def sort_window(scores: Floats, pinned: Flags, tiers: Indices) -> Indices:
    """Documents by tier and then by falling score, around those that are pinned."""
    by_score = _within_tiers(best_first(scores), tiers)
    order, taken = np.zeros(len(scores), np.int64), 0
    for rank in range(len(scores)):
        order[rank] = rank
        if not pinned[rank]:
            while pinned[by_score[taken]]:
                taken += 1
            order[rank] = by_score[taken]
            taken += 1
    return order


@kernel()
def _within_tiers(order: Indices, tiers: Indices) -> Indices:
    """Put the documents of lower tiers first, and keep their order otherwise."""
    if not len(tiers):
        return order
    keys = np.zeros(len(order))
    for place in range(len(order)):
        keys[place] = -tiers[order[place]]
    tiered = best_first(keys)
    for place in range(len(order)):
        tiered[place] = order[tiered[place]]
    return tiered


@kernel()
def order_at_prices(
    utilities: Floats, prices: Floats, by_utility: Indices, tiers: Indices, depth: int
) -> Indices:
    """Fill the seen ranks by utility plus price, and the later ones by utility.

    A document whose price is NaN keeps its rank in `by_utility`.
    """
    n, count = len(utilities), 0
    priced, scores = np.zeros(n, np.int64), np.zeros(n)
    for document in by_utility:
        if not np.isnan(prices[document]):
            priced[count], scores[count] = document, utilities[document] + prices[document]
            count += 1
    by_score = best_first(scores[:count])
    for place in range(count):
        by_score[place] = priced[by_score[place]]
    by_score = _within_tiers(by_score, tiers)
    order, is_placed = np.zeros(n, np.int64), np.zeros(n, np.int64)
    chosen = later = 0
    for rank in range(n):
        order[rank] = by_utility[rank]
        if np.isnan(prices[by_utility[rank]]):
            continue
        if rank < depth:
            order[rank] = by_score[chosen]
            chosen += 1
        else:
            while is_placed[priced[later]]:
                later += 1
            order[rank] = priced[later]
        is_placed[order[rank]] = 1
    return order


@kernel(error_model="numpy")
def price_window(
    utilities: Floats,
    pinned: Flags,
    tiers: Indices,
    by_utility: Indices,
    seen: Floats,
    members: Indices,
    parts: Floats,
    balances: Floats,
    targets: Floats,
    only_raises: bool,
    kind: int,
    max_cost: float,
) -> tuple[Indices, Floats, bool, bool, float]:
    """Order a window by the balances of its accounts.

    An account's debt is `target * due - received`; with `only_raises`, a surplus is ignored.
    Returns the order, each document's price in units of utility, whether any seen rank changed,
    whether `max_cost` lowered the prices, and the largest part of its due that a group is behind.
    """
    n, first_place = len(utilities), seen[0]
    lowest = 0.0  # negative utilities are counted from the lowest
    page = 0.0  # the whole page's attention, in first places
    for document in range(n):
        lowest = lowest if pinned[document] else min(lowest, utilities[document])
    for attention in seen:
        page += attention / first_place
    best = _utility(utilities, lowest, pinned, by_utility, seen)
    # Dividing utilities by the best page's puts all searches on one scale.
    scale = best / first_place if best > 0 else 1.0

    gains, debts, behind = np.zeros(len(parts)), np.zeros(len(parts)), 0.0
    for account in range(len(parts)):
        due = balances[account, DUE] / first_place
        if due > 0:
            gains[account] = GAIN / (HEAD_START + due) ** POWER
            target = 1.0 if parts[account] == AS_SORTED else targets[account]
            debt = target * due - balances[account, RECEIVED] / first_place
            debts[account] = debt
            if debt > max(BEHIND_PLACES, BEHIND_PART * due) and parts[account] > 0:
                behind = max(behind, debt / due)

    worth, prices = _worth(utilities, pinned, kind), np.zeros(n)
    for document in by_utility:
        price, is_priced = 0.0, False
        for layer in range(len(members)):
            account = members[layer, document]
            if account == NONE:
                continue
            pressure = gains[account] * debts[account]
            if only_raises and parts[account] != AS_SORTED:
                pressure = max(pressure, 0.0)
            own = pressure * (1 + abs(pressure) / GENTLE)
            own = max(-HIGHEST_PRICE, min(own, HIGHEST_PRICE))
            if kind == TREATMENT and parts[account] > 0:
                # An exact match is due more than any page can give. That debt must not carry
                # it over the best hits of other searches: 1 / page wins the last seen rank.
                own = min(own, 1 / page + parts[account] / STRONG_CLAIM)
            price, is_priced = price + own, True
            # Price the group's next document as if this one were shown, so that pages are mixed.
            debts[account] -= worth[document] * page / len(seen)
        if not is_priced:
            prices[document] = np.nan
        elif kind == IMPACT:
            # Below -1, a group's worst documents would come before its best.
            prices[document] = max(price * page, -0.99) * utilities[document]
        else:
            prices[document] = price * scale

    order = order_at_prices(utilities, prices, by_utility, tiers, len(seen))
    least = (1 - max_cost) * best
    is_capped = max_cost < 1 and _utility(utilities, lowest, pinned, order, seen) < least
    if is_capped:
        # Cost rises with the prices, so halving finds the highest that the search can afford.
        full, affordable, step = prices, 0.0, 1.0
        for _ in range(HALVINGS):
            step /= 2
            prices = _scaled(full, affordable + step)
            order = order_at_prices(utilities, prices, by_utility, tiers, len(seen))
            if _utility(utilities, lowest, pinned, order, seen) >= least:
                affordable += step
        prices = _scaled(full, affordable)
        order = order_at_prices(utilities, prices, by_utility, tiers, len(seen))

    has_moved = False
    for rank in range(len(seen)):
        has_moved |= order[rank] != by_utility[rank]
    return order, prices, has_moved, is_capped, behind


@kernel(error_model="numpy")
def page_entries(
    utilities: Floats,
    pinned: Flags,
    by_utility: Indices,
    order: Indices,
    seen: Floats,
    members: Indices,
    attributes: Indices,
    parts: Floats,
    kind: int,
    start: int,
    end: int,
) -> Floats:
    """What showing the ranks from `start` to `end` adds to each account's balances."""
    entries, worth = np.zeros((len(parts), 2)), _worth(utilities, pinned, kind)
    to_groups = np.zeros(len(members))  # by attribute
    for rank in range(start, min(end, len(seen))):
        for layer in range(len(members)):
            account, exposure = members[layer, order[rank]], seen[rank] * worth[order[rank]]
            if account != NONE:
                entries[account, RECEIVED] += exposure
                to_groups[attributes[account]] += exposure if parts[account] > 0 else 0.0
            account = members[layer, by_utility[rank]]
            if account != NONE and parts[account] == AS_SORTED:
                entries[account, DUE] += seen[rank] * worth[by_utility[rank]]
    for account in range(len(parts)):
        if parts[account] > 0:
            entries[account, DUE] = parts[account] * to_groups[attributes[account]]
    return entries


@kernel(error_model="numpy")
def _worth(utilities: Floats, pinned: Flags, kind: int) -> Floats:
    """What a unit of attention brings each document: under impact, its chance of a click."""
    worth, most = np.zeros(len(utilities)), 1.0
    for document in range(len(utilities)):
        most = most if pinned[document] else max(most, utilities[document])
    for document in range(len(utilities)):
        worth[document] = utilities[document] / most if kind == IMPACT else 1.0
    return worth


@kernel()
def _utility(
    utilities: Floats, lowest: float, pinned: Flags, order: Indices, seen: Floats
) -> float:
    total = 0.0
    for rank in range(len(seen)):
        total += 0.0 if pinned[rank] else seen[rank] * (utilities[order[rank]] - lowest)
    return total


@kernel()
def _scaled(prices: Floats, factor: float) -> Floats:
    scaled = np.zeros(len(prices))
    for document in range(len(prices)):
        scaled[document] = prices[document] * factor
    return scaled
