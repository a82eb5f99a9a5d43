"""The attention that an audit gives to each rank."""

from collections.abc import Sequence

import numpy as np

from indexer.errors import EvenrankError
from reranker.core.measures import Floats, discounts

Attention = str | Sequence[float] | None
MAX_DEPTH = 1_000_000  # a wild rank must not size an array


def rank_weights(attention: Attention, size: int, k: int | None) -> Floats:
    if k is not None and not (isinstance(k, int | np.integer) and 1 <= k <= MAX_DEPTH):
        raise EvenrankError(f"k must be a whole number from 1 to {MAX_DEPTH:,}; got {k!r}.")
    if attention is None:  # the usual audit then never imports numba, a third of its time
        seen = min(k or size, size)
        return np.pad(discounts(seen), (0, size - seen))
    from reranker.core.policy import position_weights

    return position_weights(attention, size, k)
