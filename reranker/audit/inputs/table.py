"""Turn a table of results into batches."""

from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from indexer.basics.fields import name_key
from indexer.errors import EvenrankError
from indexer.formats.numbers import NotNumbers
from reranker.audit.arrays import BATCH_ROWS, expand, offsets_of, sums
from reranker.audit.inputs.batch import MAX_SEGMENTS, Batch, Source, Tag
from reranker.audit.inputs.roster import Roster, memberships
from reranker.audit.inputs.table_order import TableOrder, numbers
from reranker.audit.inputs.what_ifs import Plan, estimator, standard_of, what_if
from reranker.audit.rules import Rules
from reranker.audit.wording import BLANK, counted
from reranker.core.measures import Floats, Ints, gains, ideal_dcg
from reranker.core.policy import DEFAULT_DEPTH
from reranker.tables import (
    AnyFrame,
    by_query,
    cells,
    check_unique,
    group_columns,
    join_labels,
    standardize,
)

if TYPE_CHECKING:
    from reranker.pipeline import Reranker

CLICK_NAMES = ("click", "clicked")
TIME_NAMES = ("timestamp", "searchtime", "searchdate")
PAGES_NEEDED = 5  # lists that are cut shorter say too little of who was left out
NEARLY_ALL = 0.9


class Table(Source):
    """A standard table. `stages` maps each name to a reranker, or to None for its own order."""

    def __init__(
        self,
        frame: pd.DataFrame,
        qrels: AnyFrame | None,
        stages: "Mapping[str, Reranker | None]",
        name: str,
        rules: Rules,
        outcome: str | None = None,
        probabilities: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(name, rules)
        if frame.empty:
            raise EvenrankError(f"{name} has no rows, so there is nothing to audit.")
        frame, seconds = _with_times(frame, rules)
        self._frame = frame
        # Hashing the ids is an audit's slowest step, so the steps that follow do not wait for it.
        with ThreadPoolExecutor(1) as pool:
            hashed = pool.submit(pd.factorize, frame["docno"])
            self._order = TableOrder(frame, name, self.notes)
            self._read_lists()
            self._read_times(seconds)
            self._read_documents(hashed, probabilities or {})
        self._read_stages(stages)

        self.outcome, self._decisions = outcome, self._read_decisions(outcome) if outcome else None
        self._labels = numbers(frame, "label")
        self._ideal: Floats | None = None
        self._clicks = self._read_clicks()
        if qrels is not None:
            self._read_judgments(qrels)
        if self._labels is not None:
            self.merit = "the labels"
        elif stage := estimator(self._stages):
            self.merit = f"the relevance that {stage} estimates"
        self.cut = _why_cut(np.diff(self._offsets), rules.depth)

    def batches(self) -> Iterator[Batch]:
        frame, depth = self._order.frame, self.rules.ranks_needed
        plans: dict[str, Any] = {
            name: ((rows, Plan.of(plan, depth)) for rows, plan in reranker.plans(frame))
            for name, reranker in self._stages.items()
            if reranker
        }
        tagged = self._tagged_lists()
        is_whole = len(tagged) == 1 and len(tagged[0][1]) == len(self._queries)
        if not is_whole:  # a ledger must still meet the searches in the table's order
            plans = {name: list(its_plans) for name, its_plans in plans.items()}
        for tag, lists in tagged:
            parts = np.diff(self._offsets)[lists].cumsum() // BATCH_ROWS
            for part in np.split(lists, np.flatnonzero(np.diff(parts)) + 1):
                its_plans = {
                    name: [next(planned) if is_whole else planned[at] for at in part.tolist()]
                    for name, planned in plans.items()
                }
                yield self._batch(tag, part, its_plans)

    def _batch(self, tag: Tag, lists: Ints, plans: Mapping[str, list[tuple[Ints, Plan]]]) -> Batch:
        sizes = self._offsets[lists + 1] - self._offsets[lists]
        offsets, rows = offsets_of(sizes), self._rows[expand(self._offsets, lists)[1]]
        rows, own_order, page_sizes = self._order.sort(rows, offsets, self.rules.ranks_needed)

        def of_rows(values: Floats | None) -> Floats | None:
            return None if values is None else values[rows]

        stages, merit = {}, None
        for name, reranker in self._stages.items():
            if reranker is None:
                stages[name] = own_order
                continue
            in_batch = np.empty(len(self._rows), np.int64)
            in_batch[rows] = np.arange(len(rows))
            planned = [(in_batch[its_rows], plan) for its_rows, plan in plans[name]]
            stages[name], utilities = what_if(reranker, planned, len(rows))
            if reranker.policy is not None and not tag.is_earlier:
                self.statuses[name].update(plan.status for _, plan in planned)
            if name == estimator(self._stages):
                merit = utilities
        labels, ideal = of_rows(self._labels), None
        if labels is not None:
            k = self.rules.depth
            ideal = ideal_dcg(labels, offsets, k) if self._ideal is None else self._ideal[lists]
            merit = np.where((ideal > 0).repeat(sizes), gains(labels), np.nan)
        return Batch(
            tag=tag,
            offsets=offsets,
            stages=stages,
            queries=self._queries[lists],
            query_lots=self._queries[lists],
            draw_lots=lists,
            counted=np.ones(len(lists)),
            seconds=None if self._seconds is None else self._seconds[lists],
            ideal=ideal,
            page_sizes=page_sizes,
            documents=self._documents[rows],
            scores=of_rows(self._order.scores),
            labels=labels,
            merit=merit,
            decisions=of_rows(self._decisions),
            clicks=of_rows(self._clicks),
        )

    def _read_lists(self) -> None:
        """List i is the rows `_rows[_offsets[i]:_offsets[i + 1]]`. A query may have many lists."""
        frame = self._frame
        self._rows, self._offsets = by_query(one_qid_for_each_list(frame))
        self._firsts = self._rows[self._offsets[:-1]]
        self._heads = frame.filter(["qid", "query"]).take(self._firsts).reset_index(drop=True)
        # Some exports give each repeat of a query a new qid. Its text still shows the repeats.
        names = self._heads.get("query", self._heads["qid"]).fillna(self._heads["qid"])
        self._queries: Ints = pd.factorize(names, sort=True)[0]
        self.query_names = self._heads.take(_one_of_each(self._queries)).reset_index(drop=True)
        self._query_of_row = np.empty(len(frame), np.int64)
        self._query_of_row[self._rows] = self._queries.repeat(np.diff(self._offsets))

    def _read_documents(self, hashed: Future[Any], probabilities: Mapping[str, str]) -> None:
        """A document is an id with its groups."""
        frame, attributes = self._frame, group_columns(self._frame)
        self.members = memberships(list(attributes), self.rules.unknown)
        columns = dict.fromkeys(probabilities.values() or [*attributes.values(), "group"])
        coded, cells_of = zip(*(pd.factorize(frame[column]) for column in columns), strict=True)
        ids = hashed.result()[0]
        documents, firsts = ids, _one_of_each(ids)
        if len(firsts) < len(frame):
            lists = np.arange(len(self._queries)).repeat(np.diff(self._offsets))
            if not np.diff(np.sort(lists * len(frame) + ids[self._rows])).all():
                check_unique(one_qid_for_each_list(frame), self.name)
            filled = coded if probabilities else tuple(_filled(codes, ids) for codes in coded)
            differs = np.any([codes[firsts][ids] != codes for codes in filled], axis=0)
            if differs.mean() > 1 - NEARLY_ALL:
                self.notes.append("Ids change groups between queries, so each counts anew in each.")
                documents = pd.factorize(ids * len(frame) + self._query_of_row)[0]
            else:
                coded = filled
            for codes in coded if differs.any() else ():
                documents = pd.factorize(documents * (len(frame) + 1) + codes + 1)[0]
            firsts = _one_of_each(documents)
        self._documents, self.has_repeats = documents, len(firsts) < len(frame)
        self.ids = frame["docno"].array.take(firsts) if self.has_repeats else frame["docno"].array
        if probabilities:
            chances = {name: self._numbers(c)[firsts] for name, c in probabilities.items()}
            self.members = {"group": Roster.estimated(chances, sums(documents, None))}
            self.notes.append(
                "The groups are estimated from probabilities. That is right only if the ranking "
                "does not itself use what they were inferred from, such as names or postcodes."
            )
            return
        for members, codes, distinct in zip(self.members.values(), coded, cells_of, strict=True):
            members.add(codes[firsts], distinct.tolist())

    def _read_stages(self, stages: "Mapping[str, Reranker | None]") -> None:
        if self._order.is_known and None not in stages.values():
            stages = {"retrieval" if stages else "ranking": None} | dict(stages)
        elif not (self._order.is_known or (stages and all(stages.values()))):
            raise EvenrankError(
                f"{self.name} has no `rank` or `score`, so its order is unknown. Add one, or name "
                f"it with --column rank=COLUMN. Columns: {', '.join(self._frame.columns[:30])}."
            )
        self._stages = stages
        self.standards = {name: standard_of(reranker) for name, reranker in stages.items()}
        self.real = next((name for name, reranker in stages.items() if reranker is None), None)
        self.what_ifs = [name for name in stages if name != self.real]
        self.audited = list(stages)[-1]

    def _read_times(self, seconds: Floats) -> None:
        """A search's time is its earliest row's. The median score is that of the period."""
        rules, scores = self.rules, self._order.scores
        starts = np.fmin.reduceat(seconds[self._rows], self._offsets[:-1])
        self._seconds = None if np.isnan(starts).any() else starts
        if self._seconds is not None:
            rows = self._rows[rules.covers(starts).repeat(np.diff(self._offsets))]
            if not len(rows):
                raise EvenrankError(
                    f"{self.name} has no search in that period. Check --since and --until."
                )
            self.period = np.nanmin(seconds[rows]), np.nanmax(seconds[rows])
            scores = None if scores is None else scores[rows]
        elif rules.since or rules.until:
            raise EvenrankError(
                f"--since and --until need a `timestamp` column in {self.name}, with a time such "
                "as 2026-03-01 09:30 for every search."
            )
        if scores is not None and not np.isnan(scores).all():
            self.median = float(np.nanmedian(scores))

    def _tagged_lists(self) -> list[tuple[Tag, Ints]]:
        rules, codes, values = self.rules, np.zeros(len(self._queries), np.int64), [None]
        if rules.by:
            by_row, distinct = pd.factorize(cells.as_text(self._frame[rules.by]).fillna(BLANK))
            codes, values = by_row[self._firsts], list(distinct)
            if (by_row[self._rows] != codes.repeat(np.diff(self._offsets))).any():
                raise EvenrankError(
                    f"--by divides searches, but {rules.by!r} differs between the results of one "
                    "search. For a column that describes documents, use --group."
                )
            if len(values) > MAX_SEGMENTS:
                raise EvenrankError(f"--by takes up to {MAX_SEGMENTS:,} values. Merge some.")
        seconds = np.zeros(len(codes)) if self._seconds is None else self._seconds
        lists = np.flatnonzero((rules.earlier_start <= seconds) & (seconds < rules.end))
        keys = 2 * codes[lists] + (seconds[lists] < rules.start)
        return [
            (Tag(None, values[key // 2], bool(key % 2)), lists[keys == key])
            for key in np.unique(keys).tolist()
        ]

    def _numbers(self, column: str) -> Floats:
        """Yes and no are 1 and 0, and a blank is NaN."""
        try:
            return cells.read_numbers(self._frame[column]).to_numpy(np.float64)
        except NotNumbers as problem:
            raise EvenrankError(f"{self.name}, column {column!r}: {problem}") from None

    def _read_decisions(self, column: str) -> Floats:
        """A blank is undecided, or no if nothing else says no."""
        values = self._numbers(column)
        if len(others := np.setdiff1d(values[~np.isnan(values)], [0, 1])):
            raise EvenrankError(
                f"{self.name}, column {column!r} holds {others[0]:g}. "
                "Write 1 or 0, yes or no, or true or false."
            )
        return values if (values == 0).any() else np.nan_to_num(values)

    def _read_clicks(self) -> Floats | None:
        """For a click log: each row's clicks."""
        column, has_searches = _named(self._frame, CLICK_NAMES), "search_id" in self._frame
        if not self.real:
            return None
        if column is None and has_searches and self._labels is not None:
            # A judgment is the same in every search for its query. A click is not.
            pairs = self._query_of_row * len(self._frame) + self._documents
            labels = pd.Series(self._labels).groupby(pairs)
            if (labels.min() < labels.max()).any():
                column, self._labels = "label", None
        if column is None:
            return None
        clicks = gains(self._numbers(column))
        if has_searches:  # a second click in one search says no more than the first
            clicks = np.sign(clicks)
        return clicks if clicks.any() else None

    def _read_judgments(self, qrels: AnyFrame) -> None:
        """The ideal ranking draws on all judgments, retrieved or not, as in trec_eval."""
        qrels = standardize(qrels, require=("qid", "docno", "label"), source="the judgments")
        keys = self._frame.filter(["qid", "query", "docno"])
        self._labels = join_labels(keys, qrels)["label"].to_numpy(np.float64)
        qrels = qrels.dropna(subset="label").drop_duplicates(["qid", "docno"])
        order, offsets = by_query(qrels)
        ideal = ideal_dcg(qrels["label"].to_numpy(np.float64)[order], offsets, self.rules.depth)
        # It is joined as the label of one stand-in document, to match queries as labels do.
        judged = qrels.filter(["qid", "query"]).take(order[offsets[:-1]])
        ours = join_labels(self._heads.assign(docno="-"), judged.assign(docno="-", label=ideal))
        self._ideal = ours["label"].fillna(0).to_numpy(np.float64)
        missing = len(judged) - ours.dropna(subset="label")["qid"].nunique()
        if missing > 0:
            queries = counted(missing, "judged query", "judged queries")
            self.notes.append(f"Left out: {queries} with no results.")


def one_qid_for_each_list(table: pd.DataFrame) -> pd.DataFrame:
    """A table of searches may show one query many times."""
    if "search_id" not in table:
        return table
    return table.assign(qid=table["qid"] + ", search " + table["search_id"].fillna(""))


def _with_times(frame: pd.DataFrame, rules: Rules) -> tuple[pd.DataFrame, Floats]:
    """The rows to audit and their seconds, which are NaN unless written in ISO 8601."""
    column = _named(frame, TIME_NAMES)
    if not column or frame[column].dtype.kind in "iuf" or _times(frame[column][:1000]).isna().all():
        return frame, np.full(len(frame), np.nan)
    codes, written = pd.factorize(frame[column], use_na_sentinel=False)
    seconds = np.asarray((_times(written) - pd.Timestamp(0, tz="UTC")).total_seconds())[codes]
    if "search_id" in frame or not (rules.since or rules.until):
        return frame, seconds
    # People apply for one job over weeks. Those outside the period leave its list.
    is_inside = rules.covers(seconds)
    kept = is_inside | np.isnan(seconds) | ~frame["qid"].isin(frame["qid"][is_inside].unique())
    return frame[kept].reset_index(drop=True), seconds[kept]


def _times(written: Any) -> Any:
    return pd.to_datetime(written, utc=True, format="ISO8601", errors="coerce", cache=False)


def _filled(codes: Ints, ids: Ints) -> Ints:
    """A blank, which is -1, takes the code of its id's other rows if those agree."""
    if codes.min() >= 0:
        return codes
    least, most = np.full(len(ids), len(ids)), np.full(len(ids), -1)
    np.minimum.at(least, ids[codes >= 0], codes[codes >= 0])
    np.maximum.at(most, ids, codes)
    return np.where((least == most)[ids], most[ids], codes)


def _why_cut(sizes: Ints, k: int | None) -> str | None:
    """An export that was cut shows itself by lists that end at one length, or on the first page."""
    page = k or DEFAULT_DEPTH
    if np.minimum(sizes, page).sum() >= NEARLY_ALL * sizes.sum():
        return "The table seems to hold only the results that were shown"
    if np.median(sizes) == sizes.max() < PAGES_NEEDED * page:
        return f"The lists end at {sizes.max()} results"
    return None


def _one_of_each(codes: Ints) -> Ints:
    """For each code, the first position that has it."""
    firsts = np.empty(codes.max() + 1, np.int64)
    firsts[codes[::-1]] = np.arange(len(codes))[::-1]
    return firsts


def _named(table: pd.DataFrame, keys: Collection[str]) -> str | None:
    return next((str(name) for name in table.columns if name_key(str(name)) in keys), None)
