"""What every order must keep to: pins, tiers, `max_cost`, `max_per_page` and a clear best match.

An order lists documents, best first. `fixed` marks the documents that keep their ranks, and
`tiers` has a number for each document.
"""

import numpy as np
from numpy.typing import NDArray

from reranker.core.distribution import Floats, Indices
from reranker.core.kernels import kernel, step
from reranker.fairness.solver.sorting import sort_in_tiers

Flags = NDArray[np.bool_]

CLEAR_LEAD = 1.5  # a match with this many times the next one's utility keeps first place


@step(allocates=False)
def is_clear_lead(best: float, second: float, lowest: float) -> bool:
    """Negative utilities are counted from the lowest, since a ratio needs a zero."""
    zero = min(lowest, 0.0) / 2  # halves cannot overflow
    return best > max(second, 0.0) and (best / 2 - zero) / CLEAR_LEAD >= second / 2 - zero


@kernel()
def sort_window(utilities: Floats, pinned: Flags, tiers: Indices) -> Indices:
    """Documents by tier and then by falling utility, around those that are pinned."""
    by_utility, _ = sort_in_tiers(utilities, tiers)
    order, taken = np.zeros(len(utilities), np.int64), 0
    for rank in range(len(utilities)):
        order[rank] = rank
        if not pinned[rank]:
            while pinned[by_utility[taken]]:
                taken += 1
            order[rank] = by_utility[taken]
            taken += 1
    return order


@kernel()
def refill(order: Indices, scores: Floats, tiers: Indices, start: int, end: int) -> Indices:
    """Give the ranks from `start` to `end` to the best scores from `start` on.

    The later documents stay in their order. One whose score is NaN keeps its rank.
    """
    n = len(order)
    free, free_scores, free_tiers = np.zeros(n, np.int64), np.zeros(n), np.zeros(n, np.int64)
    count = 0
    for document in order[start:]:
        if not np.isnan(scores[document]):
            free[count], free_scores[count] = document, scores[document]
            free_tiers[count] = tiers[document]
            count += 1
    is_one_tier = count == 0 or free_tiers[0] == free_tiers[count - 1]
    by_score, _ = sort_in_tiers(free_scores[:count], free_tiers[: 0 if is_one_tier else count])

    refilled, is_placed = order.copy(), np.zeros(n, np.int64)
    chosen = later = 0
    for rank in range(start, n):
        if np.isnan(scores[order[rank]]):
            continue
        if rank < end:
            refilled[rank] = free[by_score[chosen]]
            chosen += 1
        else:
            while is_placed[free[later]]:
                later += 1
            refilled[rank] = free[later]
        is_placed[refilled[rank]] = 1
    return refilled


@kernel()
def within_budget(
    wanted: Indices,
    start: Indices,
    fixed: Flags,
    utilities: Floats,
    seen: Floats,
    tiers: Indices,
    budget: float,
) -> Indices:
    """As much of the order `wanted` as costs at most `budget`, against the order `start`.

    Each rank takes the most wanted document that it can afford. A document that is too dear for
    one rank is thus tried again for the next.
    """
    n = len(start)
    wish, attention = np.zeros(n, np.int64), np.zeros(n)
    left, ranks, count = np.zeros(n, np.int64), np.zeros(n, np.int64), 0
    for rank in range(n):
        wish[wanted[rank]] = rank
        if not fixed[start[rank]]:
            left[count], ranks[count] = start[rank], rank
            attention[count] = seen[rank] if rank < len(seen) else 0.0
            count += 1

    order, is_placed, at = start.copy(), np.zeros(n, np.int64), 0
    while at < count and attention[at] > 0:
        chosen, its_cost = at, 0.0
        best, passed_lose = utilities[left[at]], 0.0
        for other in range(at + 1, count):
            if tiers[left[other]] != tiers[left[at]]:
                break
            # Each document that is passed moves down one rank. Counting utility from the best
            # one's makes a trade between equals cost exactly 0.
            step_down = attention[other - 1] - attention[other]
            passed_lose += step_down * (utilities[left[other - 1]] - best)
            gain = (attention[at] - attention[other]) * (utilities[left[other]] - best)
            if passed_lose - gain <= budget and wish[left[other]] < wish[left[chosen]]:
                chosen, its_cost = other, passed_lose - gain
        document = left[chosen]
        for place in range(chosen, at, -1):
            left[place] = left[place - 1]
        order[ranks[at]], is_placed[document] = document, 1
        budget -= its_cost
        at += 1
    for document in wanted:
        if not (fixed[document] or is_placed[document]):
            order[ranks[at]] = document
            at += 1
    return order


@kernel()
def spread(
    order: Indices, groups: Indices, fixed: Flags, tiers: Indices, size: int, most: int
) -> Indices:
    """Hold each page of `size` ranks to `most` documents of a group, while there are others.

    A document that does not fit waits for the next page. `groups` has the shape (layers, n), with
    0 for none. Fixed documents count towards the limit.
    """
    n = len(order)
    if not len(groups) or size >= n:
        return order
    result, page_of = order.copy(), np.zeros(n, np.int64)  # pages count from 1
    page, first = np.zeros(size, np.int64), 0  # `first` is the best rank that still waits
    for top in range(0, n, size):
        end, number, count = min(top + size, n), top // size + 1, 0
        for document in order[top:end]:
            if fixed[document]:
                page[count] = document
                count += 1

        candidate, tier, may_exceed, furthest = first, -1, False, first
        for slot in order[top:end]:
            if fixed[slot]:
                continue
            if tiers[slot] != tier:
                candidate, tier, may_exceed = first, tiers[slot], False
            while True:
                if candidate == n:  # the tier has no others to show
                    candidate, may_exceed = first, True
                document = order[candidate]
                candidate += 1
                if fixed[document] or page_of[document] or tiers[document] != tier:
                    continue
                if may_exceed or _fits(document, page[:count], groups, most):
                    break
            page[count], page_of[document], furthest = document, number, max(furthest, candidate)
            count += 1

        rank = top
        for document in order[first:furthest]:  # so that the page keeps the order that it was given
            if page_of[document] == number:
                while fixed[order[rank]]:
                    rank += 1
                result[rank] = document
                rank += 1
        while first < n and (fixed[order[first]] or page_of[order[first]]):
            first += 1
    return result


@step(allocates=False, forceinline=True)
def _fits(document: int, page: Indices, groups: Indices, most: int) -> bool:
    for layer in range(len(groups)):
        group, shown = groups[layer, document], 0
        if group == 0:
            continue
        for other in page:
            for other_layer in range(len(groups)):
                shown += int(groups[other_layer, other] == group)
        if shown >= most:
            return False
    return True
