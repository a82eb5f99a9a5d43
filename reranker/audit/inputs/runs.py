"""Check a table of results, cut it into parts, and read its order, judgments and decisions."""

from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pandas as pd

from indexer.basics.fields import name_key
from indexer.errors import EvenrankError
from reranker.audit.measures.batch import BATCH_ROWS, BLOCKS, MAX_DEPTH, Stage, distinct, expand
from reranker.audit.wording import counted
from reranker.core.measures import Floats, Ints, gains, ideal_dcg, rank_order, top_rows
from reranker.features import ENGINE_SCORE
from reranker.tables import (
    AnyFrame,
    by_query,
    check_unique,
    feature_names,
    group_columns,
    join_labels,
    standardize,
)

MAX_SAMPLE_ROWS = 50_000  # of long lists, fewer are taken
CLICK_NAMES = ("click", "clicked")
TIME_NAMES = ("timestamp", "searchtime", "searchdate")
ANSWERS = dict.fromkeys(["1", "1.0", "true", "yes", "y"], 1.0)
ANSWERS |= dict.fromkeys(["0", "0.0", "false", "no", "n"], 0.0)


@dataclass(frozen=True)
class Part:
    """Some whole lists of a run: which rows and lists they are, and their own offsets."""

    rows: slice
    lists: slice
    offsets: Ints


class RunTable:
    """`frame` has each list's rows together, under one `qid`; `heads` has a row for each list."""

    def __init__(
        self, table: pd.DataFrame, qrels: AnyFrame | None, k: int | None, source: str
    ) -> None:
        if table.empty:
            raise EvenrankError(f"{source} has no rows, so there is nothing to audit.")
        self._k, self._source = k, source
        self.notes: list[str] = []
        self.has_gaps = False
        self.has_searches = "search_id" in table  # then one query may have many lists
        keys = table.filter(["qid", "query", "docno"])
        table = one_qid_for_each_list(table)
        order, self.offsets = by_query(table)
        self.heads = keys.drop(columns="docno").take(order[self.offsets[:-1]])
        self.heads = self.heads.reset_index(drop=True)
        if (np.diff(order) != 1).any():
            table, keys = table.take(order), keys.take(order)
        self.frame = table
        # Hashing the ids is an audit's slowest step, so the steps that follow do not wait for it.
        pool = ThreadPoolExecutor(1)
        self._numbered = pool.submit(pd.factorize, table["docno"])
        pool.shutdown(wait=False)
        # Sorted, so that the order of the rows does not decide the intervals.
        self.queries: Ints = pd.factorize(self.heads["qid"], sort=True)[0]
        block_of_query = np.random.default_rng(0).permutation(self.queries.max() + 1) % BLOCKS
        self.blocks = block_of_query[self.queries]
        self._read_order()

        self.labels, self._ideal = _numbers(table, "label"), None
        self.clicked = self._clicked()
        if qrels is not None:
            qrels = standardize(qrels, require=("qid", "docno", "label"), source="the judgments")
            self.labels = join_labels(keys, qrels)["label"].to_numpy(np.float64)
            self._ideal = self._ideal_among(qrels)

    @property
    def documents(self) -> Ints:
        """A number for each row's document."""
        return self._numbered.result()[0]

    @property
    def document_count(self) -> int:
        return len(self._numbered.result()[1])

    @property
    def whole(self) -> Part:
        return self.part(0, len(self.heads))

    def part(self, first: int, last: int) -> Part:
        offsets = self.offsets[first : last + 1]
        return Part(slice(offsets[0], offsets[-1]), slice(first, last), offsets - offsets[0])

    def parts(self) -> Iterator[Part]:
        cuts = np.searchsorted(self.offsets, np.arange(0, len(self.frame), BATCH_ROWS))
        for first, last in pairwise(sorted({*cuts.tolist(), len(self.heads)})):
            yield self.part(first, last)

    def check_unique(self, part: Part) -> None:
        if self.document_count == len(self.frame):
            return
        pairs = top_rows(part.offsets, None)[1] * len(self.frame) + self.documents[part.rows]
        if len(distinct(pairs)) < len(pairs):
            check_unique(self.frame.iloc[part.rows], self._source)

    def pairs(self) -> Ints:
        """A number for each row's query and document, the same in every search."""
        queries = self.queries.repeat(np.diff(self.offsets))
        return pd.factorize(queries * len(self.frame) + self.documents)[0]

    def judgments(self, part: Part) -> tuple[Floats, Floats] | tuple[None, None]:
        """Each row's label, and each list's ideal DCG."""
        if self.labels is None:
            return None, None
        labels = self.labels[part.rows]
        if self._ideal is None:
            return labels, ideal_dcg(labels, part.offsets, self._k)
        return labels, self._ideal[part.lists]

    def own_order(self, part: Part, depth: int | None) -> Stage:
        """The order of `rank`, and then of `score`. Rows that tie on both share their places."""
        order, ties = self.sorted_rows(part)
        top, lists, places = top_rows(part.offsets, depth)
        rows = order[top]
        shown = np.ones(len(rows), bool)
        if self._ranks is not None:
            # Gaps stay: a row stated to be 40th is not in the top 10, whatever rows are absent.
            ranks = self._ranks[part.rows][rows] - self._first_rank
            gaps = np.fmin(np.fmax(ranks - places, 0), depth or MAX_DEPTH).astype(np.int64)
            if gaps.any():
                self.has_gaps = True
                lift = lists * (gaps.max() + 1)  # restarts the running maximum in each list
                places += np.maximum.accumulate(gaps + lift) - lift
            shown = ~np.isnan(ranks) & (places < (depth or np.inf))
        stage = Stage.of(rows[shown], lists[shown], places[shown], len(part.offsets) - 1)
        return replace(stage, ties=ties)

    def sorted_rows(self, part: Part) -> tuple[Ints, Ints | None]:
        """Each list's rows best first and, if any tie, a number for each row's tie."""
        keys = []  # the last one decides first
        if self._scores is not None:
            keys.append(self._scores[part.rows])
        if self._ranks is not None:
            keys.append(-self._ranks[part.rows])
        order = np.arange(part.offsets[-1])
        for key in keys:
            order = order[rank_order(key[order], part.offsets)]
        starts_tie = np.zeros(len(order), bool)
        starts_tie[part.offsets[:-1]] = True
        for key in keys:
            ordered = key[order]
            ordered[np.isnan(ordered)] = -np.inf
            starts_tie[1:] |= ordered[1:] != ordered[:-1]
        if self._ranks is not None:  # rows that were not shown have no places to share
            starts_tie |= np.isnan(self._ranks[part.rows][order])
        if starts_tie.all():
            return order, None
        ties = np.empty_like(order)
        ties[order] = starts_tie.cumsum() - 1
        # NDKL and the examples need one order. A hash of the ids owes nothing to the table's.
        tied = np.flatnonzero(np.bincount(ties)[ties[order]] > 1)
        ids = self.frame["docno"].iloc[part.rows].take(order[tied]).to_numpy(object)
        hashes = pd.util.hash_array(ids, categorize=False) >> np.uint64(33)  # 31 bits are left
        tie_then_hash = ties[order[tied]] << 31 | hashes.astype(np.int64)
        order[tied] = order[tied][np.argsort(tie_then_hash)]
        return order, ties

    def sample(self, count: int) -> pd.DataFrame:
        """Up to `count` lists with their order and labels. A hash of their names picks them."""
        names = self.frame["qid"].take(self.offsets[:-1]).to_numpy(object)
        lists = np.argsort(pd.util.hash_array(names, categorize=False))[:count]
        lists = lists[np.diff(self.offsets)[lists].cumsum() <= MAX_SAMPLE_ROWS]
        _, rows = expand(self.offsets, lists)
        columns = {"qid", "docno", "group", *group_columns(self.frame).values()}
        sample = self.frame[[name for name in self.frame.columns if name in columns]].take(rows)
        numbers = {"rank": self._ranks, "score": self._scores, "label": self.labels}
        return sample.assign(**{name: x[rows] for name, x in numbers.items() if x is not None})

    def answers(self, column: str) -> Floats:
        """A column of yes and no as 1 and 0. A blank is NaN, or no if nothing else says no."""
        codes, cells = pd.factorize(self.frame[column])
        words = [str(cell).strip().casefold() for cell in cells]
        for word in words:
            if word and word not in ANSWERS:
                raise EvenrankError(
                    f"{self._source}, column {column!r} holds {word[:40]!r}. "
                    "Write 1 or 0, yes or no, or true or false."
                )
        some_say_no = any(ANSWERS.get(word) == 0 for word in words)
        blank = np.nan if some_say_no else 0.0
        return np.array([*(ANSWERS.get(word, blank) for word in words), blank])[codes]

    def period(self) -> tuple[pd.Timestamp, pd.Timestamp] | None:
        """The first and last search, if the table gives their times in ISO 8601."""
        column = _named(self.frame, TIME_NAMES)
        if column is None or self.frame[column].dtype.kind in "iuf":
            return None
        times = pd.to_datetime(self.frame[column], utc=True, format="ISO8601", errors="coerce")
        is_read = times.notna() == self.frame[column].notna()
        return (times.min(), times.max()) if is_read.all() and times.notna().any() else None

    def _read_order(self) -> None:
        table = self.frame
        self._ranks, self._scores = _numbers(table, "rank"), _numbers(table, "score")
        if self._scores is None:
            self._scores = _numbers(table, ENGINE_SCORE)
        if self._ranks is None and (self.has_searches or self._scores is None):
            # In a table of jobs, a column called `position` holds words.
            position = _named(table, ["position"])
            if position and feature_names(table[["qid", "docno", position]]):
                self._ranks = _numbers(table, position)
                if self._scores is None:  # a constraint then has only this to go by
                    self.frame = table.assign(rank=self._ranks)
        self.is_ordered = self._ranks is not None or self._scores is not None
        order, fate = self._ranks, "with no rank counted as never shown"
        if order is None:
            order, fate = self._scores, "with no score went last"
        if order is not None and np.isnan(order).any():
            self.notes.append(f"{counted(np.isnan(order).sum(), 'row')} {fate}.")
        # Ranks count from 0, or from 1.
        self._first_rank = 0 if self._ranks is None else min(np.nanmin(self._ranks), 1)
        if self._first_rank < 0:
            raise EvenrankError(
                f"{self._source} has the rank {self._first_rank:g}. Count ranks from 0 or 1, and "
                "leave the cell blank for a result that was not shown."
            )

    def _clicked(self) -> Floats | None:
        """For a click log: each row's clicks."""
        if not self.is_ordered:
            return None
        column = _named(self.frame, CLICK_NAMES)
        if column is None and self.has_searches and self.labels is not None:
            # A judgment is the same in every search for its query. A click is not.
            labels = pd.Series(self.labels).groupby(self.pairs())
            if (labels.min() < labels.max()).any():
                column, self.labels = "label", None
        if column is None:
            return None
        cells = self.frame[column]
        is_number = cells.dtype.kind in "iuf"
        clicks = gains(cells.to_numpy(np.float64) if is_number else self.answers(column))
        if self.has_searches:  # a second click in one search says no more than the first
            clicks = np.sign(clicks)
        return clicks if clicks.any() else None

    def _ideal_among(self, qrels: pd.DataFrame) -> Floats:
        """The ideal ranking draws on all judgments, retrieved or not, as in trec_eval."""
        qrels = qrels.dropna(subset="label").drop_duplicates(["qid", "docno"])
        order, offsets = by_query(qrels)
        ideal = ideal_dcg(qrels["label"].to_numpy(np.float64)[order], offsets, self._k)
        # It is joined as the label of one stand-in document, to match queries as labels do.
        judged = qrels.filter(["qid", "query"]).take(order[offsets[:-1]])
        ours = join_labels(self.heads.assign(docno="-"), judged.assign(docno="-", label=ideal))
        missing = len(judged) - ours.dropna(subset="label")["qid"].nunique()
        if missing > 0:
            self.notes.append(
                f"Left out: {counted(missing, 'judged query', 'judged queries')} with no results."
            )
        return ours["label"].fillna(0).to_numpy(np.float64)


def one_qid_for_each_list(table: pd.DataFrame) -> pd.DataFrame:
    """A table of searches may show one query many times."""
    if "search_id" not in table:
        return table
    return table.assign(qid=table["qid"] + ", search " + table["search_id"].fillna(""))


def _named(table: pd.DataFrame, keys: Collection[str]) -> str | None:
    return next((str(name) for name in table.columns if name_key(str(name)) in keys), None)


def _numbers(table: pd.DataFrame, column: str) -> Floats | None:
    if column not in table:
        return None
    values = table[column].to_numpy(np.float64, na_value=np.nan)
    return None if np.isnan(values).all() else values
