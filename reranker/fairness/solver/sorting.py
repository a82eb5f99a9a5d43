"""Stable sorts for the kernels. Numba's own take seconds to compile."""

import numpy as np

from reranker.core.distribution import Floats, Indices
from reranker.core.kernels import kernel

RUN = 128  # documents, up to which counting beats merging
SHORT_HEAD = 32  # places, up to which inserting into a sorted head beats a full sort


@kernel()
def best_first(scores: Floats) -> Indices:
    """Indices by falling score; equal scores keep their order."""
    n = len(scores)
    order = np.zeros(n, np.int64)
    in_order = True
    for index in range(n):
        order[index] = index
        in_order &= index == 0 or scores[index - 1] >= scores[index]
    if in_order:
        return order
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
        order = _merge_runs(scores, order, width)
        width *= 2
    return order


@kernel()
def _merge_runs(scores: Floats, order: Indices, width: int) -> Indices:
    """Merge each sorted run of `width` indices with the next."""
    n = len(order)
    merged = np.zeros(n, np.int64)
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
    return merged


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


@kernel()
def select_head(scores: Floats, tier_end: Indices, head: Indices) -> None:
    """Fill `head` with the top of the ranking that sorts each tier by falling score."""
    start = 0
    while start < len(head):
        end = tier_end[start]
        stop = min(end, len(head))
        wanted = stop - start
        if wanted > SHORT_HEAD and wanted * wanted > 8 * (end - start):
            order = best_first(scores[start:end])
            for place in range(wanted):
                head[start + place] = start + order[place]
        else:
            bar = -np.inf  # the score to beat, once the head is full
            for document in range(start, end):
                score = scores[document]
                if document < stop or score > bar:
                    last = place = min(document, stop - 1)
                    while place > start and scores[head[place - 1]] < score:
                        head[place] = head[place - 1]
                        place -= 1
                    head[place] = document
                    bar = scores[head[last]]
        start = end
