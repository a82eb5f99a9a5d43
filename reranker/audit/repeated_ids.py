"""Rule out repeated documents quickly. Hashing every id as text would take a fifth of an audit."""

from typing import Any

import numpy as np
import pandas as pd

from reranker.core.measures import Ints
from reranker.tables.cells import to_arrow

MIXERS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9], dtype=np.uint64)


def may_repeat(ids: "pd.Series[Any]", offsets: Ints) -> bool:
    """False if, within each list, the ids all differ in their first or last eight bytes."""
    text = to_arrow(ids).cast("large_string")
    _, positions, data = text.buffers()
    bounds = np.frombuffer(positions, np.int64, len(text) + 1, 8 * text.offset)
    padded = data[bounds[0] : bounds[-1]].to_pybytes() + bytes(8)
    words = np.ndarray(len(padded) - 7, "<u8", padded, strides=1)  # one starts at every byte
    starts, lengths = bounds[:-1] - bounds[0], np.diff(bounds)
    surplus_bits = (8 * np.maximum(8 - lengths, 0)).astype(np.uint64)
    first, last = (
        words[at] << surplus_bits for at in (starts, starts + np.maximum(lengths - 8, 0))
    )
    lists = np.arange(len(offsets) - 1, dtype=np.uint64).repeat(np.diff(offsets))
    return not np.diff(np.sort(first * MIXERS[0] + last + lists * MIXERS[1])).all()
