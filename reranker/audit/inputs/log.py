"""Read the proxy's log as batches, and count what cannot be measured."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import pandas as pd

from indexer.errors import EvenrankError, did_you_mean
from reranker.audit.arrays import BATCH_ROWS
from reranker.audit.inputs.batch import MAX_SEGMENTS, Arm, Batch, Source, Tag
from reranker.audit.inputs.log_documents import LogDocuments, Regrouping
from reranker.audit.inputs.log_events import CLICK, LogEvents
from reranker.audit.inputs.log_pages import (
    DRAWN,
    ENGINE,
    MERIT_BASED,
    MODEL,
    SERVED,
    LogPage,
    LogRows,
    is_constrained,
    is_passed_through,
    logged_name,
    query_key,
    served_order,
)
from reranker.audit.inputs.what_ifs import estimator, standard_of
from reranker.audit.rules import Rules, Standard
from reranker.audit.wording import BLANK, counted, listed, percent, quoted
from reranker.core.measures import Ints
from reranker.core.policy import PolicyDescription
from reranker.impressions import Impression, Served, Window, read_impressions

if TYPE_CHECKING:
    from reranker.pipeline import Reranker

FIRST_RECORDS = 1000  # these settle the attributes, the depth and the attention
MAX_STATUSES = 50  # reasons may hold free text
MAX_WINDOWS_KEPT = 50_000  # one for each query
MAX_GUESSED = 0.1  # of the searches, for a pass
POLICY_KEYS = ("constraint", "scope", "tolerance", "protected", "depth", "attention", "due")


def logged_attributes(records: Iterable[Impression]) -> list[str]:
    windows = (one.evenrank.window or one.evenrank.engines_window for one in records)
    seen = {tuple(window.groups) for window in islice(windows, FIRST_RECORDS) if window}
    return list(dict.fromkeys(name for names in sorted(seen, key=len)[::-1] for name in names))


class Log(Source):
    """`audit_log` describes the arguments."""

    def __init__(
        self,
        paths: Sequence[Path],
        what_ifs: "Mapping[str, Reranker]",
        rules: Rules,
        events: LogEvents | None,
        index: str | None,
        regrouping: Regrouping,
    ) -> None:
        others = f" and {len(paths) - 1} more" if paths[1:] else ""
        super().__init__(paths[0].name + others, rules)
        if taken := what_ifs.keys() & {ENGINE, SERVED, f"logged {MODEL}", f"logged {DRAWN}"}:
            raise EvenrankError(f"A log has its own stage {min(taken)!r}. Rename that reranker.")
        self._paths, self._index, self._events, self._what_ifs = paths, index, events, what_ifs
        self._replays = {}
        if what_ifs:
            from reranker.audit.inputs.replay import Replay  # slow to import

            self._replays = {name: Replay(one) for name, one in what_ifs.items()}
        self.real, self.audited = SERVED, [SERVED, *what_ifs][-1]
        self.actions = events.actions if events else ()
        self._counts: Counter[str] = Counter()  # first pages of the period, by what is true of them
        self._left_out: Counter[str] = Counter()
        self._torn: Counter[str] = Counter()
        self._indices: set[str] = set()
        self._segments: set[str | None] = set()
        self._queries: dict[str, tuple[int, str]] = {}  # each one's number and words
        self._policies: Counter[str] = Counter()
        self._policy_examples: dict[str, dict[str, Any]] = {}

        first = [one for one, _ in islice(self._records(rules.start), FIRST_RECORDS)]
        for record in first:
            self._count_policy(record.evenrank)
        self._documents = LogDocuments(logged_attributes(first), regrouping, rules.unknown)
        self.members, self.ids = self._documents.members, self._documents.ids
        self.is_regrouped = self._documents.is_regrouped
        self._adopt_policy()
        self._policies.clear()
        if self.policy and rules.attention is None:
            policy = PolicyDescription.from_log(self.policy)
            k = policy.seen_ranks if rules.k == "auto" else rules.k
            self.rules = replace(rules, k=k, attention=policy.attention)

    def batches(self) -> Iterator[Batch]:
        waiting: defaultdict[Tag, list[LogPage]] = defaultdict(list)
        rows = 0
        for page in self._pages():
            if not self._what_ifs:
                page.window.features = {}  # often most of a record's memory
            new = len(self._queries), page.record.user_query
            page.query, _ = self._queries.setdefault(query_key(page), new)
            is_earlier = page.seconds < self.rules.start
            tag = Tag(_arm(page.served), self._segment(page.record), is_earlier)
            if not (is_earlier or page.served.offset):
                self._count(page)
            waiting[tag].append(page)
            rows += len(page.documents)
            if rows >= BATCH_ROWS:
                yield from self._batched(waiting)
                waiting, rows = defaultdict(list), 0
        yield from self._batched(waiting)
        self._finish()

    def _batched(self, waiting: Mapping[Tag, list[LogPage]]) -> Iterator[Batch]:
        self._documents.settle()
        for tag, pages in waiting.items():
            yield LogRows(pages, self).batch(tag, self._replays)

    def _records(self, start: float) -> Iterator[tuple[Impression, float]]:
        """The chosen index's records from `start` to the period's end, each with its time."""
        self._torn.clear()
        for record in read_impressions(self._paths, self._torn):
            served = record.evenrank
            self._indices.add(served.index)
            try:
                time = datetime.fromisoformat(record.timestamp)
            except ValueError:
                raise self._damaged(record, f"{record.timestamp!r} is not a time") from None
            seconds = time.replace(tzinfo=time.tzinfo or UTC).timestamp()
            if self._index in (None, served.index) and start <= seconds < self.rules.end:
                served.window, served.engines_window = served.window or served.engines_window, None
                yield record, seconds

    def _pages(self) -> Iterator[LogPage]:
        """A hit outside its own window may be in a later record's, so its page waits on disk."""
        from tqdm import tqdm

        windows: dict[tuple[str, str], Ints] = {}  # the longest, by index and query
        wanted: defaultdict[str, set[str]] = defaultdict(set)
        records = self._records(self.rules.earlier_start)
        with tempfile.TemporaryFile() as waiting:
            for record, seconds in tqdm(records, unit=" searches", leave=False, disable=None):
                served, window = record.evenrank, record.evenrank.window
                clicked = self._count_events(record) if seconds >= self.rules.start else []
                if not self._is_measured(record, is_counted=seconds >= self.rules.start):
                    continue
                if window and window.ids and window.groups:
                    self._check(record, window)
                    documents = self._documents.of_window(served.index, window)
                    key = served.index, record.user_query
                    if len(windows) < MAX_WINDOWS_KEPT:
                        windows[key] = max(windows.get(key, documents), documents, key=len)
                    if shown := _positions(record, window):
                        yield LogPage(record, seconds, clicked, window, documents, shown)
                        continue
                else:
                    served.window, served.ranking = None, []
                wanted[served.index].update(record.query_response_hit_ids)
                waiting.write(msgspec.json.encode((record, seconds, clicked)) + b"\n")
            for index, ids in wanted.items():
                self._documents.learn(index, ids)
            waiting.seek(0)
            for line in waiting:
                page = msgspec.json.decode(line, type=tuple[Impression, float, list[int]])
                yield self._completed(*page, windows)

    def _completed(
        self, record: Impression, seconds: float, clicked: list[int], windows: Mapping[Any, Ints]
    ) -> LogPage:
        """A page with its own window, or else with that of another search for the same words."""
        served, hits = record.evenrank, record.query_response_hit_ids
        documents = windows.get((served.index, record.user_query), np.empty(0, np.int64))
        if served.window:
            documents = self._documents.of_window(served.index, served.window)
        elif not served.offset and seconds >= self.rules.start:
            self._counts["borrowed" if len(documents) else "alone"] += 1
        places = {self.ids[number]: at for at, number in enumerate(documents.tolist())}
        extra = [docno for docno in dict.fromkeys(hits) if docno not in places]
        places |= {docno: at for at, docno in enumerate(extra, len(documents))}
        documents = np.array([*documents, *self._documents.of_ids(served.index, extra)])
        window = served.window or Window([], {})
        return LogPage(record, seconds, clicked, window, documents, [places[hit] for hit in hits])

    def _is_measured(self, record: Impression, is_counted: bool) -> bool:
        served, depth = record.evenrank, self.rules.depth
        if depth and served.offset >= depth:
            self._left_out[f"for a page past rank {depth}"] += is_counted
            return False
        if is_counted and not served.offset:
            status = ": ".join(filter(None, [served.status, served.reason]))
            known = status in self.statuses[SERVED] or len(self.statuses[SERVED]) < MAX_STATUSES
            self.statuses[SERVED][status if known else served.status] += 1
        if is_counted and not record.query_response_hit_ids:
            self._left_out["with no hits in the log"] += 1
            # With no window either, nothing shows that the page was really empty.
            self._counts["without ids"] += served.window is None and not served.offset
        return bool(record.query_response_hit_ids)

    def _count_events(self, record: Impression) -> list[int]:
        """Count a page, of any depth, for its arm. Returns the ranks that were clicked."""
        served = record.evenrank
        events = self._events.take(record) if self._events else []
        if (arm := _arm(served)) and record.query_response_hit_ids:
            visitor = served.visitor or record.client_id
            self._counts["assigned by search"] += not (visitor or served.offset)
            visitor = visitor or served.draw or record.query_id
            visits = self.visits.setdefault(arm, {})
            totals = visits.setdefault(visitor, [0] * (1 + len(self.actions)))
            totals[0] += not served.offset
            for _, action in events:
                totals[1 + self.actions.index(action)] += 1
        return [rank for rank, action in events if action == CLICK]

    def _count(self, page: LogPage) -> None:
        served, counts, constrained = page.served, self._counts, is_constrained(page.served)
        self._count_policy(served)
        self.period = min(self.period[0], page.seconds), max(self.period[1], page.seconds)
        counts["searches"] += 1
        counts["fair"] += constrained and not served.shadow
        counts["drawn in shadow"] += constrained and served.shadow
        counts["shadow"] += served.shadow
        counts["model"] += served.model is not None
        counts["topped up"] += page.window.retrieved is not None
        if served.ranking and not served.shadow:
            counts["reordered"] += constrained or page.shown != list(range(len(page.shown)))
        counts["short"] += len(page.shown) < min(self.rules.depth or 0, len(page.window.ids))

    def _count_policy(self, served: Served) -> None:
        if served.format < 3 and served.policy:  # which recorded neither
            has_ledger = served.window and served.window.prices
            served.policy |= {"scope": "traffic" if has_ledger else "query", "due": "all_hits"}
        if served.policy.get("constraint", "none") != "none":
            key = str([served.policy.get(name) for name in POLICY_KEYS])
            self._policies[key] += 1 if served.ranking else 0
            if served.ranking or key not in self._policy_examples:
                by_matches = {"shares": "matches"} if served.matches else {}
                has_shares = served.policy.get("shares")
                self._policy_examples[key] = served.policy | (by_matches if has_shares else {})

    def _adopt_policy(self) -> None:
        """Hold the logged stages to the policy that ordered most searches."""
        standard = Standard()
        if self._policies:
            self.policy = self._policy_examples[self._policies.most_common(1)[0][0]]
        if self.policy and not self.is_regrouped:
            policy = PolicyDescription.from_log(self.policy)
            standard = Standard(
                tolerance=policy.tolerance,
                protected=list(map(str, policy.protected or ())),
                over_traffic=policy.scope == "traffic",
                by_merit=policy.constraint in MERIT_BASED,
                intersect=policy.intersect,
                due=self.policy.get("due"),
            )
        logged = (logged_name(name, self._what_ifs) for name in (ENGINE, MODEL, SERVED, DRAWN))
        self.standards = dict.fromkeys(logged, standard)
        self.standards |= {name: standard_of(one) for name, one in self._what_ifs.items()}

    def _segment(self, record: Impression) -> str | None:
        by, served = self.rules.by, record.evenrank
        if by is None:
            return None
        fields = {"index": served.index, "policy": served.policy_name}
        fields |= {"query": record.user_query, "application": record.application}
        value = record.query_attributes.get(by, fields.get(by))
        segment = BLANK if value in (None, "") else str(value)
        self._segments.add(segment)
        if len(self._segments) > MAX_SEGMENTS:
            raise EvenrankError(f"--by takes up to {MAX_SEGMENTS:,} values. Choose another field.")
        return segment

    def _finish(self) -> None:
        counts = self._counts
        if not counts["searches"]:
            raise EvenrankError(self._why_empty())
        if self._segments == {BLANK}:
            raise EvenrankError(
                f"No search in {self.name} has a value for --by {self.rules.by}. Name a key of "
                "its query_attributes, or index, policy, application or query."
            )
        self._adopt_policy()
        self.coverage = counts["fair"] / (counts["searches"] + counts["without ids"])
        self.query_names = pd.DataFrame({"query": [words for _, words in self._queries.values()]})
        unused = {ENGINE: "reordered", MODEL: "model", DRAWN: "drawn in shadow"}
        for stage in (stage for stage, needed in unused.items() if not counts[needed]):
            del self.standards[logged_name(stage, self._what_ifs)]
        if not counts["reordered"]:  # what was served is the engine's order, so it comes first
            self.standards = {SERVED: self.standards[SERVED]} | self.standards
        stages = list(self.standards)
        self.what_ifs = stages[stages.index(SERVED) + 1 :]
        model = estimator(self._what_ifs)
        self.merit = f"the relevance that {model} estimates" if model else "the logged relevance"
        if counts["alone"] > MAX_GUESSED * counts["searches"]:
            share = percent(counts["alone"] / counts["searches"])
            self.cut = f"For {share} of the searches, the log holds only the hits that were shown"
        if counts["without ids"] > MAX_GUESSED * (counts["searches"] + counts["without ids"]):
            self.doubts.append(
                f"{_searches(counts['without ids'])} got the engine's own page, and the log does "
                "not say what was on it. Audit the log as the proxy wrote it."
            )
        if self._events:
            self.warnings += filter(None, [self._events.warning])
        self.notes += filter(None, self._notes())

    def _notes(self) -> Iterator[str]:
        counts = (+self._counts).items()
        sentences = {
            "shadow": "ran in shadow mode: callers got the engine's order.",
            "borrowed": "had no window, and took that of another search for the same words.",
            "short": "had a first page shorter than the depth. Later ranks count if asked for.",
            "topped up": "had a short group's best matches fetched from below the window.",
            "assigned by search": "in the experiment named no visitor. If the same people made "
            "several of them, the arms' intervals are too narrow. Send X-Evenrank-Key.",
        }
        yield from (f"{_searches(n)} {sentences[key]}" for key, n in counts if key in sentences)
        if self._omissions():
            yield f"Not measured: {self._omissions()}."
        if len(+self._policies) > 1:
            yield (
                "Several policies ran, and the verdict follows the one that ordered most searches. "
                "Choose one with --since, --until or --index."
            )
        if self.is_regrouped and self.policy:
            yield "The policy did not rank by these groups, so its tolerance does not apply."
        if len(self._indices) > 1 and not self._index:
            names = listed([quoted(name) for name in sorted(self._indices)])
            yield f"The indices {names} are pooled. Audit one with --index."
        yield from (spellings.merges() for spellings in self._documents.spellings.values())
        yield self._events.note if self._events else ""

    def _omissions(self) -> str:
        parts = [f"{_searches(count)} {why}" for why, count in self._left_out.items() if count]
        torn = [f"{counted(self._torn.total(), 'line')} cut short"] if self._torn else []
        return "; ".join(parts + torn)

    def _why_empty(self) -> str:
        if not self._indices:
            return f"{self.name} holds no searches. Send some through `evenrank serve` first."
        if self._index and self._index not in self._indices:
            return (
                f"{self.name} has no search on {self._index!r}."
                f"{did_you_mean(self._index, self._indices)} "
                f"Indices: {', '.join(sorted(self._indices))}."
            )
        if not self._left_out:
            return f"{self.name} has no search in that period. Check --since and --until."
        statuses = ", ".join(f"{name} ({count:,})" for name, count in self.statuses[SERVED].items())
        return (
            f"No search in {self.name} can be measured: {self._omissions()}. "
            + (f"Statuses: {statuses}. " if statuses else "")
            + "Audit a log that has first pages with hits."
        )

    def _check(self, record: Impression, window: Window) -> None:
        size, ranking = len(window.ids), record.evenrank.ranking
        lengths = set(map(len, window.groups.values()))
        if ranking:
            lengths |= {len(window.utilities), len(window.exposure) or size}
        is_order = not ranking or sorted(ranking) == list(range(size))
        if lengths != {size} or not is_order or not all(0 <= at < size for at in window.pinned):
            raise self._damaged(record, "its window's lists do not match one another")

    def _damaged(self, record: Impression, problem: str) -> EvenrankError:
        return EvenrankError(
            f"The record of search {record.query_id!r} in {self.name} is damaged: {problem}. "
            "Remove that line."
        )


def _arm(served: Served) -> Arm | None:
    """Searches that no policy would order, such as those sorted by price, are in no arm."""
    if not served.assigned or is_passed_through(served):
        return None
    return Arm(str(served.policy_name), tuple(sorted(served.split.items())), served.shadow)


def _positions(record: Impression, window: Window) -> list[int]:
    """Where each hit lies in the window; empty if one is outside it."""
    served, hits = record.evenrank, record.query_response_hit_ids
    shown = list(served_order(served, window)[served.offset : served.offset + len(hits)])
    if [window.ids[at] for at in shown] == hits:
        return shown
    places = {docno: at for at, docno in enumerate(window.ids)}
    return [places[docno] for docno in hits] if places.keys() >= set(hits) else []


def _searches(count: int) -> str:
    return counted(count, "search", "searches")
