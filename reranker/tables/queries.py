"""Find each query's rows, wherever they lie in the table."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from indexer.errors import EvenrankError


def by_query(frame: pd.DataFrame) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return (order, offsets): rows `order[offsets[i]:offsets[i + 1]]` are query i.

    Queries come in order of first appearance, and each one's rows keep their order.
    """
    codes, _ = pd.factorize(frame["qid"], use_na_sentinel=False)
    offsets = np.concatenate([[0], np.cumsum(np.bincount(codes))])
    return np.argsort(codes, kind="stable").astype(np.int64, copy=False), offsets.astype(np.int64)


def check_unique(frame: pd.DataFrame, source: str = "The table") -> None:
    """Refuse a table that lists a document twice for one query."""
    queries, _ = pd.factorize(frame["qid"], use_na_sentinel=False)
    documents, distinct = pd.factorize(frame["docno"], use_na_sentinel=False)
    pairs = queries * len(distinct) + documents
    if np.diff(np.sort(pairs)).all():
        return
    repeats = np.flatnonzero(pd.Series(pairs).duplicated())
    qid, docno = frame["qid"].iloc[repeats[0]], frame["docno"].iloc[repeats[0]]
    raise EvenrankError(
        f"{source} lists document {docno!r} more than once for query {qid!r} "
        f"(repeated rows in all: {len(repeats):,}). Keep one row per query and document."
    )
