"""The one rule for documents that come with both a score and a rank.

A higher score is better, and the rank breaks its ties. Where the two disagree, nobody can tell
which was meant, so the input is refused.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from indexer.errors import EvenrankError
from reranker.core.measures import Floats, Ints, rank_order

if TYPE_CHECKING:
    import pandas as pd


def check_order(
    scores: Floats,
    ranks: Floats,
    offsets: Ints,
    describe: Callable[[int], str],
    *,
    column: str = "score",
    remedy: str = "Remove the column that should not decide the order.",
) -> None:
    """Refuse a query in which a document is ranked above one with a higher score.

    Args:
        scores: one per row. A row whose score or rank is NaN is passed over.
        ranks: one per row; lower is better. For a list that comes best first, `np.arange(n)`.
        offsets: query i owns the rows `offsets[i]:offsets[i + 1]`, in any order.
        describe: names a row for the message, as in "document 'd7' of query 'q1'".
        column: what the user calls the scores.
        remedy: what to do if the scores are not simply upside down.
    """
    rows = np.flatnonzero(~(np.isnan(scores) | np.isnan(ranks)))
    offsets = np.searchsorted(rows, offsets)
    rows = rows[rank_order(scores[rows], offsets)]
    rows = rows[rank_order(-ranks[rows], offsets)]

    same_query = np.ones(len(rows) + 1, np.bool_)
    same_query[offsets] = False
    above, below = rows[:-1][same_query[1:-1]], rows[1:][same_query[1:-1]]
    conflicts = np.flatnonzero(scores[above] < scores[below])
    if not len(conflicts):
        return
    if not (scores[above] > scores[below]).any():
        remedy = f"{remedy} Or, if lower is better, as with distances, negate the scores."
    first, second = int(above[conflicts[0]]), int(below[conflicts[0]])
    raise EvenrankError(
        f"The rank and the {column} disagree: {describe(first)} is ranked above "
        f"{describe(second)}, but has the lower {column} ({scores[first]:g} against "
        f"{scores[second]:g}). {remedy}"
    )


def check_table_order(
    table: "pd.DataFrame", rows: Ints, offsets: Ints, column: str = "score"
) -> None:
    """`check_order` for a table, given its `by_query`. One that lacks either column passes."""
    if "rank" not in table or column not in table:
        return
    scores = table[column].to_numpy(np.float64, na_value=np.nan)[rows]
    ranks = table["rank"].to_numpy(np.float64, na_value=np.nan)[rows]

    def describe(at: int) -> str:
        row = table.iloc[rows[at]]
        return f"document {row['docno']!r} of query {row['qid']!r}"

    check_order(scores, ranks, offsets, describe, column=column)
