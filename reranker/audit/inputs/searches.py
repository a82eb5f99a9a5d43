"""Read the pages of a log, each with its candidates, and count what cannot be measured."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd
from tqdm import tqdm

from indexer.errors import EvenrankError, did_you_mean
from reranker.audit.inputs.catalogue import Catalogue, Groups, GroupSource
from reranker.audit.measures.batch import BATCH_ROWS
from reranker.audit.wording import counted, percent, quoted
from reranker.core.measures import Floats, Ints
from reranker.core.policy import default_depth, position_weights
from reranker.impressions import Impression, Served, Window, read_impressions
from reranker.tables import group_frame

MAX_STATUSES = 50  # reasons may hold free text
MERIT_BASED = ("disparate_treatment", "disparate_impact", "individual")
MAX_GUESSED = 0.1  # of the searches, for a pass


@dataclass(slots=True)
class LoggedSearch:
    """One page that a visitor got."""

    record: Impression
    served: Served  # the record's
    window: Window  # holds every hit
    documents: Ints  # the window's, as the catalogue numbers them
    shown: list[int]  # the page, as positions in the window
    seconds: int

    @property
    def is_first_page(self) -> bool:
        return not self.served.offset

    @property
    def follows_merit(self) -> bool:
        return self.served.policy.get("constraint") in MERIT_BASED

    @property
    def arm(self) -> str | None:
        """Its arm, if an experiment chose its policy."""
        if not self.served.assigned:
            return None
        return f"{self.served.policy_name}{' (shadow)' if self.served.shadow else ''}"

    def attention(self, ranks: int) -> Floats:
        """Under its own policy."""
        attention = self.served.policy.get("attention")
        curve = tuple(attention) if isinstance(attention, list) else attention
        return _weights(curve, ranks, self.served.policy.get("depth", "auto"))


def is_constrained(served: Served) -> bool:
    """Whether the fair stage ordered this search, live or in shadow mode."""
    return (
        bool(served.ranking)
        and served.status not in ("skipped", "degraded")
        and served.policy.get("constraint") != "none"
    )


class Log:
    """Streams a log's pages. Its counts are complete once `batches` has ended."""

    def __init__(self, paths: Sequence[str | Path], index: str | None, k: int | None) -> None:
        self._paths, self._index, self._k = paths, index, k
        self.source = Path(paths[0]).name + (f" and {len(paths) - 1} more" if paths[1:] else "")
        self.statuses: Counter[str] = Counter()
        self.ids: list[str] = []
        self.groups: list[Groups] = []
        self.queries: set[int] = set()  # their hashes
        self.first_second, self.last_second = float("inf"), -float("inf")
        # Each of these counts first pages.
        self.searches = self.fair = self.constrained = self.in_shadow = self.with_model = 0
        self.ranked = self.reordered = self._short = self._without_ids = self._topped_up = 0
        self._catalogues: defaultdict[str, Catalogue] = defaultdict(
            lambda: Catalogue(self.ids, self.groups)
        )
        self._left_out: Counter[str] = Counter()
        self._torn: Counter[str] = Counter()
        self._indices: set[str] = set()
        self._depths: set[int | None] = set()

    @property
    def coverage(self) -> float:
        """The share of searches that got a fair page."""
        return self.fair / (self.searches + self._without_ids)

    @property
    def pages_only(self) -> bool:
        """Whether too many pages have no known candidates for the log to stand by itself."""
        return self._guessed() > MAX_GUESSED * self.searches

    def records(self) -> Iterator[Impression]:
        """The chosen index's records."""
        self._torn.clear()
        records = read_impressions(self._paths, self._torn)
        for record in tqdm(records, "Reading", unit=" searches", leave=False, disable=None):
            served = record.evenrank
            self._indices.add(served.index)
            if self._index in (None, served.index):
                served.window, served.engines_window = served.window or served.engines_window, None
                yield record

    def batches(
        self, source: GroupSource | None, keep_features: bool
    ) -> Iterator[list[LoggedSearch]]:
        """Searches with the same attributes and arm, about `BATCH_ROWS` documents at a time."""
        waiting: dict[tuple[str | None, ...], list[LoggedSearch]] = {}
        rows = 0
        for search in self._searches(source):
            if not keep_features:
                search.window.features = {}  # often most of a record's memory
            waiting.setdefault((search.arm, *search.window.groups), []).append(search)
            rows += len(search.documents)
            if rows >= BATCH_ROWS:
                yield from waiting.values()
                waiting, rows = {}, 0
        yield from waiting.values()

    def table(self, documents: Iterable[int]) -> pd.DataFrame:
        """The ids and the group columns of documents, given by their numbers."""
        numbers = list(documents)
        values = [dict(self.groups[number]) for number in numbers]
        attributes = max(values, key=len, default=None) or ["group"]
        groups = {name: [value.get(name) for value in values] for name in attributes}
        ids = pd.array([self.ids[number] for number in numbers], dtype="str")
        return pd.DataFrame({"docno": ids, **group_frame(groups)})

    def why_empty(self) -> str:
        if not self._indices:
            return f"{self.source} holds no searches. Send some through `evenrank serve` first."
        if self._index and self._index not in self._indices:
            return (
                f"{self.source} has no search on {self._index!r}."
                f"{did_you_mean(self._index, self._indices)} "
                f"Indices: {', '.join(sorted(self._indices))}."
            )
        statuses = ", ".join(f"{status} ({count:,})" for status, count in self.statuses.items())
        return (
            f"No search in {self.source} can be measured: {self._omissions()}. "
            + (f"Statuses: {statuses}. " if statuses else "")
            + "Audit a log that has first pages with hits."
        )

    def doubts(self, shares_stated: bool) -> Iterator[str]:
        """Why this log cannot show that a ranking is fair."""
        if self.pages_only and not shares_stated:
            share = percent(self._guessed() / self.searches)
            yield (
                f"For {share} of the searches, the log does not say who else matched the query. "
                "Give each group's share of the candidates with --share."
            )
        if self._without_ids > MAX_GUESSED * (self.searches + self._without_ids):
            yield (
                f"{counted(self._without_ids, 'search', 'searches')} got the engine's own page, "
                "and the log does not say what was on it. Audit the log as the proxy wrote it."
            )

    def notes(self) -> Iterator[str]:
        if 0 < self.in_shadow < self.searches:
            yield (
                f"{self.in_shadow:,} of {counted(self.searches, 'search', 'searches')} ran in "
                "shadow mode: callers got the engine's order, and the fair one was only logged."
            )
        borrowed = self._borrowed()
        if borrowed["same query"] or borrowed["other query"]:
            yield (
                f"Logged without their candidates: {counted(borrowed.total(), 'page')}. "
                f"{borrowed['same query']:,} took those of another search for the same query, and "
                f"{borrowed['other query']:,} those of other queries."
            )
        if self._left_out or self._torn:
            yield f"Not measured: {self._omissions()}."
        if self._short:
            yield (
                f"In {counted(self._short, 'search', 'searches')} the first page ended before "
                "the policy's depth. Later ranks count only if the visitor asked for them."
            )
        if self._topped_up:
            yield (
                f"In {counted(self._topped_up, 'search', 'searches')} a short group's best "
                "matches were fetched from below the window. They count as candidates."
            )
        if self._depths - {self._k}:
            depths = " or ".join(sorted(str(depth or "all") for depth in self._depths))
            yield (
                f"The policy's depth was {depths}, and this audit's is {self._k or 'all'} "
                "(--depth)."
            )
        if len(self._indices) > 1 and not self._index:
            names = ", ".join(map(quoted, sorted(self._indices)))
            yield f"The indices {names} are pooled. Audit one with --index."

    def _borrowed(self) -> Counter[str]:
        return sum((catalogue.borrowed for catalogue in self._catalogues.values()), Counter())

    def _guessed(self) -> int:
        """How many pages have candidates that no record states for their query."""
        borrowed = self._borrowed()
        return borrowed.total() - borrowed["same query"]

    def _omissions(self) -> str:
        parts = [f"{counted(n, 'search', 'searches')} {why}" for why, n in self._left_out.items()]
        torn = [f"{counted(self._torn.total(), 'line')} cut short"] if self._torn else []
        return "; ".join(parts + torn)

    def _searches(self, source: GroupSource | None) -> Iterator[LoggedSearch]:
        """A hit outside its own window may be in a later record's, so its page waits on disk."""
        with tempfile.TemporaryFile() as waiting:
            for record in filter(self._is_measured, self.records()):
                catalogue, window = self._catalogues[record.evenrank.index], record.evenrank.window
                if window and window.ids and window.groups:
                    self._check(record, window)
                    documents = catalogue.add(record, window)
                    shown = _positions(record, window)
                    if shown:
                        yield self._search(record, window, documents, shown)
                        continue
                else:
                    record.evenrank.ranking = []  # it means nothing without its window
                catalogue.wanted.update(record.query_response_hit_ids)
                waiting.write(msgspec.json.encode(record) + b"\n")
            for index, catalogue in self._catalogues.items():
                catalogue.look_up(index, source)
            waiting.seek(0)
            for line in waiting:
                record = msgspec.json.decode(line, type=Impression)
                window, documents = self._catalogues[record.evenrank.index].complete(record)
                yield self._search(record, window, documents, _positions(record, window))

    def _is_measured(self, record: Impression) -> bool:
        served = record.evenrank
        if served.offset >= (self._k or float("inf")):
            self._left_out[f"for a page past rank {self._k}"] += 1
            return False
        if not served.offset:
            status = f"{served.status}: {served.reason}" if served.reason else served.status
            known = status in self.statuses or len(self.statuses) < MAX_STATUSES
            self.statuses[status if known else served.status] += 1
        if not record.query_response_hit_ids:
            self._left_out["with no hits in the log"] += 1
            # With no window either, nothing shows that the page was really empty.
            self._without_ids += served.window is None and not served.offset
            return False
        return True

    def _check(self, record: Impression, window: Window) -> None:
        size, ranking = len(window.ids), record.evenrank.ranking
        lengths = set(map(len, window.groups.values()))
        if ranking:
            lengths |= {len(window.utilities), len(window.exposure) or size}
        if lengths != {size} or (ranking and sorted(ranking) != list(range(size))):
            raise self._damaged(record, "its window's lists do not match one another")

    def _search(
        self, record: Impression, window: Window, documents: Ints, shown: list[int]
    ) -> LoggedSearch:
        served = record.evenrank
        search = LoggedSearch(record, served, window, documents, shown, self._seconds(record))
        self.first_second = min(self.first_second, search.seconds)
        self.last_second = max(self.last_second, search.seconds)
        if search.is_first_page:
            self.searches += 1
            self.queries.add(hash(record.user_query))
            self.constrained += is_constrained(served)
            self.fair += is_constrained(served) and not served.shadow
            self.in_shadow += served.shadow
            self.with_model += served.model is not None
            self._topped_up += window.retrieved is not None
        if search.is_first_page and served.ranking:
            self.ranked += 1
            self.reordered += not served.shadow and (
                is_constrained(served) or shown != list(range(len(shown)))
            )
            policy = served.policy
            self._depths.add(
                policy["depth"] if "depth" in policy else default_depth(policy.get("attention"))
            )
            size = len(window.ids)
            self._short += len(shown) < size and bool(search.attention(size)[len(shown)] > 0)
        return search

    def _seconds(self, record: Impression) -> int:
        try:
            time = datetime.fromisoformat(record.timestamp)
        except ValueError:
            raise self._damaged(record, f"{record.timestamp!r} is not a time") from None
        return int(time.replace(tzinfo=time.tzinfo or UTC).timestamp())

    def _damaged(self, record: Impression, problem: str) -> EvenrankError:
        return EvenrankError(
            f"The record of search {record.query_id!r} in {self.source} is damaged: {problem}. "
            "Remove that line."
        )


def _positions(record: Impression, window: Window) -> list[int]:
    """Where each hit lies in the window; empty if one is outside it."""
    served, hits = record.evenrank, record.query_response_hit_ids
    order = served.ranking if served.ranking and not served.shadow else range(len(window.ids))
    shown = list(order[served.offset : served.offset + len(hits)])
    if [window.ids[at] for at in shown] == hits:
        return shown
    places = {docno: at for at, docno in enumerate(window.ids)}
    return [places[docno] for docno in hits] if places.keys() >= set(hits) else []


@lru_cache(maxsize=1024)
def _weights(attention: Any, size: int, depth: Any) -> Floats:
    return position_weights(attention, size, depth)
