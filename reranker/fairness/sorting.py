"""Stable sorts for the kernels. Numba's own take seconds to compile."""

import numpy as np

from reranker.distribution import Floats, Indices
from reranker.kernels import kernel

# Up to this many places, inserting into a sorted head beats a full merge sort.
SHORT_HEAD = 128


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
    merged = np.zeros(n, np.int64)
    width = 1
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
    if k > SHORT_HEAD:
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
