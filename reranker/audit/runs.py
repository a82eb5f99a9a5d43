"""Check a table of results, and read its own order and its judgments."""

import numpy as np
import pandas as pd

from indexer.errors import EvenrankError
from reranker.audit.batch import Stage
from reranker.audit.wording import counted
from reranker.measures import Floats, Ints, ideal_dcg, rank_order, top_rows
from reranker.tables import by_query, check_unique, join_labels, standardize

MAX_GAP = 1_000_000  # a wild rank must not size an array


def lists(table: pd.DataFrame) -> pd.DataFrame:
    """The table with one `qid` for each list: a table of searches may show a query many times."""
    if "search_id" not in table:
        return table
    return table.assign(qid=table["qid"] + ", search " + table["search_id"].fillna(""))


class Run:
    """`frame` has each list's rows together: list i owns `offsets[i]:offsets[i + 1]`."""

    def __init__(self, table: pd.DataFrame, source: str) -> None:
        table = standardize(table, require=("qid", "docno", "group"), source=source)
        if table.empty:
            raise EvenrankError(f"{source} has no rows, so there is nothing to audit.")
        self.notes: list[str] = []
        listed = lists(table)
        check_unique(listed, source)
        order, self.offsets = by_query(listed)
        self.frame = table if (np.diff(order) == 1).all() else table.take(order)
        self.queries = np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))
        self.heads = self.frame.filter(["qid", "query"]).take(self.offsets[:-1])

    def own_order(self, k: int | None) -> Stage:
        """The order of `rank`, or else of `score`. Rows that tie keep the table's order."""
        ranks, scores = self._numbers("rank"), self._numbers("score")
        if ranks is None and scores is None:
            self.notes.append("There is no `rank` or `score`, so the order of the rows was used.")
        order = np.arange(len(self.frame)) if scores is None else rank_order(scores, self.offsets)
        if ranks is None:
            if scores is not None and (blank := np.isnan(scores).sum()):
                self.notes.append(f"{counted(blank, 'row')} with no score went last.")
            return Stage.fixed(order, self.offsets, k)
        order = order[rank_order(-ranks[order], self.offsets)]
        return self._at_stated_ranks(order, ranks[order], k)

    def judgments(
        self, qrels: pd.DataFrame | None, k: int | None
    ) -> tuple[Floats, Floats] | tuple[None, None]:
        """Each row's label, and each list's ideal DCG."""
        if qrels is None:
            labels = self._numbers("label")
            return (None, None) if labels is None else (labels, ideal_dcg(labels, self.offsets, k))
        qrels = standardize(qrels, require=("qid", "docno", "label"), source="the judgments")
        keys = self.frame.filter(["qid", "query", "docno"])
        labels = join_labels(keys, qrels)["label"].to_numpy(np.float64)

        # The ideal ranking draws on all judgments, retrieved or not, as in trec_eval.
        qrels = qrels.dropna(subset="label").drop_duplicates(["qid", "docno"])
        order, offsets = by_query(qrels)
        ideal = ideal_dcg(qrels["label"].to_numpy(np.float64)[order], offsets, k)
        # It is joined as the label of one stand-in document, to match queries as labels do.
        judged = qrels.filter(["qid", "query"]).take(order[offsets[:-1]])
        ours = join_labels(self.heads.assign(docno="-"), judged.assign(docno="-", label=ideal))
        if (missing := len(judged) - ours.dropna(subset="label")["qid"].nunique()) > 0:
            self.notes.append(
                f"Left out: {counted(missing, 'judged query', 'judged queries')} with no results."
            )
        return labels, ours["label"].fillna(0).to_numpy(np.float64)

    def _numbers(self, column: str) -> Floats | None:
        if column not in self.frame:
            return None
        values = self.frame[column].to_numpy(np.float64, na_value=np.nan)
        return None if np.isnan(values).all() else values

    def _at_stated_ranks(self, order: Ints, ranks: Floats, k: int | None) -> Stage:
        """Keep gaps: a row stated to be 40th is not in the top 10, whatever rows are absent."""
        first = min(np.nanmin(ranks), 1)  # ranks count from 0, or from 1
        top, queries, places = top_rows(self.offsets, k)
        ranked = ~np.isnan(ranks[top])
        # Rows that share a rank follow one another.
        gaps = np.clip(np.floor(ranks[top] - first) - places, 0, k or MAX_GAP)
        gaps = np.where(ranked, gaps, 0).astype(np.int64)
        if gaps.any():
            lift = queries * (gaps.max() + 1)
            places = places + np.maximum.accumulate(gaps + lift) - lift
            self.notes.append("Some ranks are missing from the table. They were left empty.")
        if blank := np.isnan(ranks).sum():
            self.notes.append(f"{counted(blank, 'row')} with no rank counted as never shown.")
        shown = ranked & (places < (k or np.inf))
        starts = np.searchsorted(queries[shown], np.arange(len(self.offsets)))
        return Stage(order[top[shown]], places[shown], starts, np.ones(starts[-1]))
