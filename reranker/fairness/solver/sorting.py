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
    merged = np.zeros(n, np.int64)
    width = RUN
    while width < n:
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
        order, merged = merged, order
        width *= 2
    return order


@kernel()
def select_head(scores: Floats, head: Indices) -> None:
    """Fill `head` with the first entries of `best_first(scores)`."""
    k = len(head)
    if k > SHORT_HEAD and k * k > 8 * len(scores):
        order = best_first(scores)
        for place in range(k):
            head[place] = order[place]
        return
    bar = -np.inf
    for index in range(len(scores)):
        score = scores[index]
        if index < k or score > bar:
            place = min(index, k - 1)
            while place > 0 and scores[head[place - 1]] < score:
                head[place] = head[place - 1]
                place -= 1
            head[place] = index
            bar = scores[head[min(index, k - 1)]]


@kernel(error_model="numpy")
def share_among_equals(exposure: Floats, falling: Floats) -> None:
    """Give each run of equal values in `falling` its mean exposure."""
    start, total = 0, 0.0
    for place in range(len(falling)):
        total += exposure[place]
        if place + 1 == len(falling) or falling[place + 1] != falling[start]:
            for member in range(start, place + 1):
                exposure[member] = total / (place + 1 - start)
            start, total = place + 1, 0.0
