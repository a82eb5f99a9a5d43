"""A window's accounts, the prices of its documents, and the entries of a page, as kernels.

`members[layer, document]` is one of the document's accounts, numbered within the window, or NONE.
A document with no account is not priced: it keeps the rank that sorting gives it.
"""

import math

import numpy as np

from reranker.core.distribution import Floats, Indices
from reranker.core.kernels import kernel, step
from reranker.fairness.solver.limits import Flags, is_clear_lead
from reranker.fairness.solver.rates import IMPACT, NO_UTILITY, TREATMENT
from reranker.ledger.learning import DUE, LOWEST, PRICE, RECEIVED, TAUGHT, learn

NONE = -1
# The rows of a window's terms, which have a column for each account: its part of its attribute's
# exposure; the part of its due that it must receive; its least price; 1 if it goes by its best hit.
PART, TARGET, LEAST_PRICE, BY_BEST_HIT = range(4)
# In place of a part of the claims: this account is due what sorting would give it.
AS_SORTED = -1.0
TOP_HEAVY = 2.5  # about how many times its best hit a page is worth
# Under treatment, a group with this part of a search's claims may be lifted to its very top.
STRONG_CLAIM = 0.1
# A price moves by STEP / sqrt(1 + due) for each first place that a page left owing. The root lets
# one constant serve a group seen in every search, and a seller seen ten times.
STEP = 0.025


@kernel()
def find_accounts(
    numbers: Indices, layer_attribute: Indices, claims: Floats, kind: int
) -> tuple[Indices, Indices, Indices, bool]:
    """`numbers` holds account numbers by layer and document, and `claims` what each claims.

    Returns `members`; each account's number and attribute; and whether any attribute has two
    groups to compare. With several attributes, the last accounts are those of each attribute's
    unknown group, and their numbers are left for the caller. A claim with no account becomes 0.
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
            number = numbers[layer, document]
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
            members[layer, document] = slots[slot] - 1
            claim[slots[slot] - 1] += claims[layer, document]
            best = max(best, claims[layer, document])

    least = NO_UTILITY * best if kind == TREATMENT else 0.0
    claimants, comparable = np.zeros(attributes, np.int64), False
    for account in range(count):
        claimants[account_attribute[account]] += claim[account] > least
        comparable |= claimants[account_attribute[account]] > 1
    for layer in range(layers):
        for document in range(n):
            if members[layer, document] == NONE or claim[members[layer, document]] <= least:
                members[layer, document], claims[layer, document] = NONE, 0.0

    if attributes > 1:
        _enrol_partly_unknown(members, layer_attribute, count)
        for attribute in range(attributes):
            account_attribute[count] = attribute
            count += 1
    return members, account_number[:count], account_attribute[:count], comparable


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
def price_documents(
    utilities: Floats,
    pinned: Flags,
    start: Indices,
    seen: Floats,
    members: Indices,
    terms: Floats,
    balances: Floats,
    kind: int,
) -> tuple[Floats, float]:
    """Each document's price in units of utility, or NaN; and what the page `start` is worth."""
    parts, by_best_hit = terms[PART], terms[BY_BEST_HIT]
    n, first_place = len(utilities), seen[0]
    page = sum(seen) / first_place  # the whole page's attention, in first places
    zero, top, second = 0.0, NONE, NONE  # negative utilities are counted from the lowest
    for document in start:
        if not pinned[document]:
            zero = min(zero, utilities[document])
            second = document if top != NONE and second == NONE else second
            top = document if top == NONE else top
    best, highest = 0.0, 0.0
    for rank in range(len(seen)):
        if not pinned[rank]:
            best += seen[rank] * (utilities[start[rank]] - zero)
            highest = max(highest, utilities[start[rank]] - zero)
    # One scale for all searches. The best hit counts besides the page, since a page of equals
    # seldom holds as much as it promises, so that a swap in it loses a larger part.
    scale = np.sqrt(best / first_place) * np.sqrt(TOP_HEAVY * highest) if best > 0 else 1.0

    worth, prices = _worth(utilities, pinned, kind), np.zeros(n)
    next_price, is_first = balances[:, PRICE].copy(), np.ones(len(parts), np.bool_)
    for document in start:
        price, is_priced = 0.0, False
        for layer in range(len(members)):
            account = members[layer, document]
            if account == NONE:
                continue
            own = max(next_price[account], terms[LEAST_PRICE, account])
            if kind == TREATMENT and parts[account] > 0:
                # An exact match is due more than any page can give. That debt must not carry
                # it over the best hits of other searches: 1 / page wins the last seen rank.
                own = min(own, 1 / page + parts[account] / STRONG_CLAIM)
            price += own if is_first[account] or not by_best_hit[account] else 0.0
            is_priced, is_first[account] = True, False
            # Price the group's next document as if this one were shown, so that pages are mixed.
            if balances[account, TAUGHT] > 0:  # a new account moves nothing
                change = _step(balances[account, TAUGHT], first_place)
                next_price[account] -= change * worth[document] * page / len(seen)
        if not is_priced:
            prices[document] = np.nan
        elif kind == IMPACT:
            # Below -1, a group's worst documents would come before its best.
            prices[document] = max(price * page, -0.99) * utilities[document]
        else:
            prices[document] = price * scale
    has_two = second != NONE and by_best_hit.any()
    if has_two and is_clear_lead(utilities[top], utilities[second], zero):
        prices[top] = np.nan
    return prices, best


@kernel()
def page_entries(
    utilities: Floats,
    pinned: Flags,
    start: Indices,
    order: Indices,
    seen: Floats,
    first: int,
    members: Indices,
    attributes: Indices,
    terms: Floats,
    balances: Floats,
    in_reach: Flags,
    kind: int,
) -> Floats:
    """What showing the ranks `seen`, from `first` on, adds to each account.

    Only an account with a document `in_reach` could have been paid, so no other learns from it.
    """
    parts = terms[PART]
    entries, worth = np.zeros((len(parts), LOWEST + 1)), _worth(utilities, pinned, kind)
    to_groups = np.zeros(len(members))  # by attribute
    for rank in range(first, len(seen)):
        for layer in range(len(members)):
            account, exposure = members[layer, order[rank]], seen[rank] * worth[order[rank]]
            if account != NONE:
                entries[account, RECEIVED] += exposure
                to_groups[attributes[account]] += exposure if parts[account] > 0 else 0.0
            account = members[layer, start[rank]]
            if account != NONE and parts[account] == AS_SORTED:
                entries[account, DUE] += seen[rank] * worth[start[rank]]
    for account in range(len(parts)):
        entries[account, LOWEST] = terms[LEAST_PRICE, account]
        if parts[account] > 0:
            entries[account, DUE] = parts[account] * to_groups[attributes[account]]
    for layer in range(len(members)):
        for document, account in enumerate(members[layer]):
            if account != NONE and in_reach[document]:
                entries[account, TAUGHT] = entries[account, DUE]
    steps = np.zeros(len(parts))
    for account in range(len(parts)):
        steps[account] = _step(balances[account, TAUGHT] + entries[account, TAUGHT], seen[0])
    learn(entries, balances, terms[TARGET], steps, seen[0])
    return entries


@step(allocates=False)
def _step(taught: float, first_place: float) -> float:
    return STEP / math.sqrt(1 + taught / first_place)


@kernel()
def _worth(utilities: Floats, pinned: Flags, kind: int) -> Floats:
    """What a unit of attention brings each document: under impact, its chance of a click."""
    worth, most = np.zeros(len(utilities)), 1.0
    for document in range(len(utilities)):
        most = most if pinned[document] else max(most, utilities[document])
    for document in range(len(utilities)):
        worth[document] = utilities[document] / most if kind == IMPACT else 1.0
    return worth
