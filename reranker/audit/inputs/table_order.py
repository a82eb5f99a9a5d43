"""A table's own order: by `rank`, and then by `score`. Rows that tie on both share their places."""

import numpy as np
import pandas as pd

from indexer.basics.fields import name_key
from indexer.errors import EvenrankError
from reranker.audit.inputs.batch import Stage
from reranker.audit.rules import MAX_DEPTH
from reranker.audit.wording import counted
from reranker.core.measures import Floats, Ints, rank_order, top_rows
from reranker.features import ENGINE_SCORE
from reranker.tables import feature_names
from reranker.tables.pages import count_on

MISSING_RANKS = "Some ranks are missing from the table. They were left empty."


class TableOrder:
    """Adds to `notes` what a reader must know about the order."""

    def __init__(self, frame: pd.DataFrame, source: str, notes: list[str]) -> None:
        self.frame, self._notes = frame, notes
        self._ranks, self.scores = numbers(frame, "rank"), numbers(frame, "score")
        if self.scores is None:
            self.scores = numbers(frame, ENGINE_SCORE)
        if self._ranks is None and ("search_id" in frame or self.scores is None):
            # In a table of jobs, a column called `position` holds words.
            position = next((c for c in frame.columns if name_key(str(c)) == "position"), None)
            if position and feature_names(frame[["qid", "docno", position]]):
                self._ranks = numbers(count_on(frame, position, source), position)
                if self.scores is None:  # a constraint then has only this to go by
                    self.frame = frame.assign(rank=self._ranks)
        self.is_known = self._ranks is not None or self.scores is not None
        order, fate = self._ranks, "with no rank counted as never shown"
        if order is None:
            order, fate = self.scores, "with no score went last"
        if order is not None and np.isnan(order).any():
            notes.append(f"{counted(np.isnan(order).sum(), 'row')} {fate}.")
        # Ranks count from 0, or from 1.
        self._first_rank = 0 if self._ranks is None else min(np.nanmin(self._ranks), 1)
        if self._first_rank < 0:
            raise EvenrankError(
                f"{source} has the rank {self._first_rank:g}. Count ranks from 0 or 1, and "
                "leave the cell blank for a result that was not shown."
            )

    def sort(self, rows: Ints, offsets: Ints, depth: int) -> tuple[Ints, Stage, Ints]:
        """Some lists' rows best first, that order as a stage, and each list's last rank."""
        rows, ties = self._best_first(rows, offsets)
        top, lists, ranks = top_rows(offsets, depth)
        if self._ranks is not None:
            # Gaps stay: a row stated to be 40th is not in the top 10, whatever rows are absent.
            stated = self._ranks[rows[top]] - self._first_rank
            gaps = np.fmin(np.fmax(stated - ranks, 0), MAX_DEPTH).astype(np.int64)
            if gaps.any():
                self._notes += {MISSING_RANKS}.difference(self._notes)
                lift = lists * (gaps.max() + 1)  # restarts the running maximum in each list
                ranks += np.maximum.accumulate(gaps + lift) - lift
            shown = ~np.isnan(stated) & (ranks < depth)
            top, ranks = top[shown], ranks[shown]
        stage = Stage(top, ranks, np.searchsorted(top, offsets), ties=ties)
        ends = np.append(0, ranks + 1)[stage.offsets[1:]]
        return rows, stage, np.where(np.diff(stage.offsets) > 0, ends, 0)

    def _best_first(self, rows: Ints, offsets: Ints) -> tuple[Ints, Ints | None]:
        """The rows in order and, if any tie, a number for the tie of each."""
        keys = [(self.scores, 1), (self._ranks, -1)]  # the last one decides first
        starts_tie = np.zeros(len(rows), bool)
        starts_tie[offsets[:-1]] = True
        for key, sign in keys:
            if key is not None:
                rows = rows[rank_order(sign * key[rows], offsets)]
        for key, _ in keys:
            if key is not None:
                ordered = np.fmax(key[rows], -np.inf)  # blanks tie with each other
                starts_tie[1:] |= ordered[1:] != ordered[:-1]
        if self._ranks is not None:  # rows that were not shown have no places to share
            starts_tie |= np.isnan(self._ranks[rows])
        if starts_tie.all():
            return rows, None
        ties = starts_tie.cumsum() - 1
        # NDKL and the examples need one order. A hash of the ids owes nothing to the table's.
        tied = np.flatnonzero(np.bincount(ties)[ties] > 1)
        ids = self.frame["docno"].take(rows[tied]).to_numpy(object)
        hashes = pd.util.hash_array(ids, categorize=False) >> np.uint64(33)  # 31 bits are left
        rows[tied] = rows[tied][np.argsort(ties[tied] << 31 | hashes.astype(np.int64))]
        return rows, ties


def numbers(table: pd.DataFrame, column: str) -> Floats | None:
    """A numeric column, unless it is absent or empty."""
    if column not in table:
        return None
    values = table[column].to_numpy(np.float64, na_value=np.nan)
    return None if np.isnan(values).all() else values
