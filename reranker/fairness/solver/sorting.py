"""Stable sorts for the kernels. Numba's own take seconds to compile."""

import numpy as np

from reranker.core.distribution import Floats, Indices
from reranker.core.kernels import kernel, step

RUN = 128  # documents, up to which counting beats merging
SHORT_HEAD = 32  # places, up to which inserting into a sorted head beats a full sort


@step()
def best_first(scores: Floats) -> Indices:
    """Indices by falling score; equal scores keep their order."""
    scratch = np.zeros(2 * len(scores), np.int64)
    _sort(scores, scratch)
    return scratch[: len(scores)]


@step(allocates=False)
def _sort(scores: Floats, scratch: Indices) -> None:
    """Write `best_first(scores)` to the start of `scratch`, which is at least twice as long."""
    n = len(scores)
    order, spare = scratch[:n], scratch[n : 2 * n]
    in_order = True
    for index in range(n):
        order[index] = index
        in_order &= index == 0 or scores[index - 1] >= scores[index]
    if in_order:
        return
    for start in range(0, n, RUN):
        # Counting each document's betters takes RUN² steps, but they vectorise and never branch.
        for index in range(start, min(start + RUN, n)):
            before, after = scores[start:index], scores[index : start + RUN]
            score, place = scores[index], start
            for other in range(len(before)):
                place += int(before[other] >= score)
            for other in range(len(after)):
                place += int(after[other] > score)
            order[place] = index
    width = RUN
    while width < n:
        _merge_runs(scores, order, width, spare)
        for place in range(n):
            order[place] = spare[place]
        width *= 2


@step(allocates=False)
def _merge_runs(scores: Floats, order: Indices, width: int, merged: Indices) -> None:
    """Merge each sorted run of `width` indices with the next."""
    n = len(order)
    for start in range(0, n, 2 * width):
        middle, end = min(start + width, n), min(start + 2 * width, n)
        left, right, out = start, middle, start
        while left < middle and right < end:
            # Arithmetic in place of a branch, which would be mispredicted half of the time.
            first, second = order[left], order[right]
            overtakes = int(scores[second] > scores[first])
            merged[out] = first + (second - first) * overtakes
            right += overtakes
            left += 1 - overtakes
            out += 1
        rest = left if left < middle else right
        for place in range(end - out):
            merged[out + place] = order[rest + place]


@kernel()
def sort_in_tiers(utilities: Floats, tiers: Indices) -> tuple[Indices, Indices]:
    """The order by rising tier and falling utility, and for each place, where its tier ends.

    Empty `tiers` put every document in one.
    """
    n = len(utilities)
    order, tier_end = best_first(utilities), np.zeros(n, np.int64)
    if len(tiers):
        keys = np.zeros(n)
        for place in range(n):
            keys[place] = -tiers[order[place]]
        by_tier = best_first(keys)
        for place in range(n):
            by_tier[place] = order[by_tier[place]]
        order = by_tier
    end = n
    for place in range(n - 1, -1, -1):
        tier_end[place] = end
        if len(tiers) and tiers[order[place - 1]] != tiers[order[place]]:
            end = place
    return order, tier_end


@step(allocates=False)
def select_head(scores: Floats, tier_end: Indices, head: Indices, scratch: Indices) -> None:
    """Fill `head` with the top of the ranking that sorts each tier by falling score."""
    start = 0
    while start < len(head):
        end = tier_end[start]
        stop = min(end, len(head))
        wanted = stop - start
        if wanted > SHORT_HEAD and wanted * wanted > 8 * (end - start):
            _sort(scores[start:end], scratch)
            for place in range(wanted):
                head[start + place] = start + scratch[place]
        else:
            _insert_best(scores[start:end], head[start:stop])
            for place in range(start, stop):
                head[place] += start
        start = end


@step(allocates=False)
def _insert_best(scores: Floats, head: Indices) -> None:
    """Fill `head` with the first entries of `best_first(scores)`."""
    bar = -np.inf  # the score to beat, once the head is full
    for index in range(len(scores)):
        score = scores[index]
        if index < len(head) or score > bar:
            last = place = min(index, len(head) - 1)
            while place > 0 and scores[head[place - 1]] < score:
                head[place] = head[place - 1]
                place -= 1
            head[place] = index
            bar = scores[head[last]]
