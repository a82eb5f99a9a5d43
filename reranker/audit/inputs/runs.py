"""Check a table of results, cut it into parts, and read its own order and its judgments."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from indexer.basics.fields import name_key
from indexer.errors import EvenrankError
from reranker.audit.measures.batch import BATCH_ROWS, MAX_DEPTH, Stage
from reranker.audit.wording import counted
from reranker.core.measures import Floats, Ints, ideal_dcg, rank_order, top_rows
from reranker.features import ENGINE_SCORE
from reranker.tables import by_query, feature_names, join_labels, standardize


@dataclass(frozen=True)
class Part:
    """Some whole lists of a run: which rows and lists they are, and their own offsets."""

    rows: slice
    lists: slice
    offsets: Ints


class Run:
    """`frame` has each list's rows together, under one `qid`; `heads` has a row for each list."""

    def __init__(
        self, table: pd.DataFrame, qrels: pd.DataFrame | None, k: int | None, source: str
    ) -> None:
        if table.empty:
            raise EvenrankError(f"{source} has no rows, so there is nothing to audit.")
        self._k = k
        self.notes: list[str] = []
        self.has_gaps = False
        keys = table.filter(["qid", "query", "docno"])
        if "search_id" in table:  # a table of searches may show one query many times
            table = table.assign(qid=table["qid"] + ", search " + table["search_id"].fillna(""))
        order, self._offsets = by_query(table)
        self.heads = (
            keys.drop(columns="docno").take(order[self._offsets[:-1]]).reset_index(drop=True)
        )
        if (np.diff(order) != 1).any():
            table, keys = table.take(order), keys.take(order)
        self.frame = table
        self._ranks, self._scores = _numbers(table, "rank"), _numbers(table, "score")
        if self._scores is None:
            self._scores = _numbers(table, ENGINE_SCORE)
        if self._ranks is None and ("search_id" in table or self._scores is None):
            self._ranks = _shown_positions(table)
        self.is_ordered = self._ranks is not None or self._scores is not None
        self._note_blanks()
        # Ranks count from 0, or from 1.
        self._first_rank = 0 if self._ranks is None else min(np.nanmin(self._ranks), 1)
        if self._first_rank < 0:
            raise EvenrankError(
                f"{source} has the rank {self._first_rank:g}. Count ranks from 0 or 1, and leave "
                "the cell blank for a result that was not shown."
            )
        self.labels, self._ideal = _numbers(table, "label"), None
        if qrels is not None:
            qrels = standardize(qrels, require=("qid", "docno", "label"), source="the judgments")
            self.labels = join_labels(keys, qrels)["label"].to_numpy(np.float64)
            self._ideal = self._ideal_among(qrels)

    def parts(self) -> Iterator[Part]:
        cuts = np.searchsorted(self._offsets, np.arange(0, len(self.frame), BATCH_ROWS))
        for first, last in pairwise(sorted({*cuts.tolist(), len(self.heads)})):
            offsets = self._offsets[first : last + 1]
            yield Part(slice(offsets[0], offsets[-1]), slice(first, last), offsets - offsets[0])

    def judgments(self, part: Part) -> tuple[Floats, Floats] | tuple[None, None]:
        """Each row's label, and each list's ideal DCG."""
        if self.labels is None:
            return None, None
        labels = self.labels[part.rows]
        if self._ideal is None:
            return labels, ideal_dcg(labels, part.offsets, self._k)
        return labels, self._ideal[part.lists]

    def own_order(self, part: Part) -> Stage:
        """The order of `rank`, or else of `score`. Rows that tie keep the table's order."""
        order = np.arange(part.offsets[-1])
        if self._scores is not None:
            order = rank_order(self._scores[part.rows], part.offsets)
        if self._ranks is None:
            return Stage.fixed(order, part.offsets, self._k)
        ranks = self._ranks[part.rows] - self._first_rank
        order = order[rank_order(-ranks[order], part.offsets)]

        # Gaps stay: a row stated to be 40th is not in the top 10, whatever rows are absent.
        top, queries, places = top_rows(part.offsets, self._k)
        rows = order[top]
        gaps = np.fmin(np.fmax(ranks[rows] - places, 0), self._k or MAX_DEPTH).astype(np.int64)
        if gaps.any():
            self.has_gaps = True
            lift = queries * (gaps.max() + 1)  # restarts the running maximum in each list
            places += np.maximum.accumulate(gaps + lift) - lift
        shown = ~np.isnan(ranks[rows]) & (places < (self._k or np.inf))
        return Stage.of(rows[shown], queries[shown], places[shown], len(part.offsets) - 1)

    def _note_blanks(self) -> None:
        if self._ranks is not None:
            if blank := np.isnan(self._ranks).sum():
                self.notes.append(f"{counted(blank, 'row')} with no rank counted as never shown.")
        elif self._scores is not None and (blank := np.isnan(self._scores).sum()):
            self.notes.append(f"{counted(blank, 'row')} with no score went last.")

    def _ideal_among(self, qrels: pd.DataFrame) -> Floats:
        """The ideal ranking draws on all judgments, retrieved or not, as in trec_eval."""
        qrels = qrels.dropna(subset="label").drop_duplicates(["qid", "docno"])
        order, offsets = by_query(qrels)
        ideal = ideal_dcg(qrels["label"].to_numpy(np.float64)[order], offsets, self._k)
        # It is joined as the label of one stand-in document, to match queries as labels do.
        judged = qrels.filter(["qid", "query"]).take(order[offsets[:-1]])
        ours = join_labels(self.heads.assign(docno="-"), judged.assign(docno="-", label=ideal))
        if (missing := len(judged) - ours.dropna(subset="label")["qid"].nunique()) > 0:
            self.notes.append(
                f"Left out: {counted(missing, 'judged query', 'judged queries')} with no results."
            )
        return ours["label"].fillna(0).to_numpy(np.float64)


def _shown_positions(table: pd.DataFrame) -> Floats | None:
    """A click log's `position`. In a table of jobs, a column of that name holds words."""
    for name in feature_names(table):
        if name_key(name) == "position":
            return _numbers(table, name)
    return None


def _numbers(table: pd.DataFrame, column: str) -> Floats | None:
    if column not in table:
        return None
    values = table[column].to_numpy(np.float64)
    return None if np.isnan(values).all() else values
