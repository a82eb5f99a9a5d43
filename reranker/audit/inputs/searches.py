"""Choose the searches of a log that can be measured, and count the others."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

from tqdm import tqdm

from indexer.errors import EvenrankError, did_you_mean
from reranker.audit.measures.batch import BATCH_ROWS
from reranker.audit.wording import counted, quoted
from reranker.core.measures import Floats
from reranker.core.policy import Attention, position_weights
from reranker.impressions import Impression, Window, read_impressions

MAX_STATUSES = 50  # reasons may hold free text
MERIT_BASED = ("disparate_treatment", "disparate_impact", "individual")


@dataclass(slots=True)
class Search:
    text: str
    seconds: int
    draw: str
    shadow: bool
    calibrated: bool  # whether its utilities are relevance
    window: Window
    attention: Floats  # its policy's, for each rank of the window
    ranking: list[int]  # as drawn
    shown: list[int]  # as the caller got it; -1 for a hit from outside the window


class Selection:
    def __init__(self, paths: Sequence[str | Path], index: str | None) -> None:
        self._paths, self._index = paths, index
        self.source = Path(paths[0]).name + (f" and {len(paths) - 1} more" if paths[1:] else "")
        self.statuses: Counter[str] = Counter()
        self.measured = self.in_shadow = self.with_model = self.constrained = 0
        self._left_out: Counter[str] = Counter()
        self._torn: Counter[str] = Counter()
        self._indices: set[str] = set()
        self._depths: set[int | None] = set()
        self._short_pages = 0

    def batches(self) -> Iterator[list[Search]]:
        """Searches with the same attributes, about `BATCH_ROWS` documents at a time."""
        waiting: dict[tuple[str, ...], list[Search]] = {}
        rows = 0
        records = read_impressions(self._paths, self._torn)
        for record in tqdm(records, "Reading", unit=" searches", leave=False, disable=None):
            if search := self._measurable(record):
                waiting.setdefault(tuple(search.window.groups), []).append(search)
                rows += len(search.ranking)
                if rows >= BATCH_ROWS:
                    yield from waiting.values()
                    waiting, rows = {}, 0
        yield from waiting.values()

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
            + "Audit a log in which first pages were reranked."
        )

    def notes(self, k: int | None) -> Iterator[str]:
        if 0 < self.in_shadow < self.measured:
            yield (
                f"{self.in_shadow:,} of {counted(self.measured, 'search', 'searches')} ran in "
                "shadow mode: callers got the engine's order, and the fair one was only logged."
            )
        if self._left_out or self._torn:
            yield f"Not measured: {self._omissions()}."
        if self._short_pages:
            yield (
                f"In {counted(self._short_pages, 'search', 'searches')} the first page ended "
                "before the policy's depth. Ranks past it count as not delivered."
            )
        if self._depths != {k}:
            depths = " or ".join(sorted(str(depth or "all") for depth in self._depths))
            yield f"The policy's depth was {depths}, and this audit's is {k or 'all'} (--depth)."
        if len(self._indices) > 1 and not self._index:
            names = ", ".join(map(quoted, sorted(self._indices)))
            yield f"The indices {names} are pooled. Audit one with --index."

    def _omissions(self) -> str:
        parts = [f"{counted(n, 'search', 'searches')} {why}" for why, n in self._left_out.items()]
        torn = [f"{counted(self._torn.total(), 'line')} cut short"] if self._torn else []
        return "; ".join(parts + torn)

    def _measurable(self, record: Impression) -> Search | None:
        served, window = record.evenrank, record.evenrank.window
        self._indices.add(served.index)
        if self._index and served.index != self._index:
            return None
        if served.offset:  # its window was counted with the first page
            self._left_out["for a later page"] += 1
            return None
        status = f"{served.status}: {served.reason}" if served.reason else served.status
        known = status in self.statuses or len(self.statuses) < MAX_STATUSES
        self.statuses[status if known else served.status] += 1
        if window is None or not window.ids or not window.groups:
            self._left_out["passed through, degraded or without hits"] += 1
            return None

        size, hits = len(window.ids), record.query_response_hit_ids
        ranking = served.ranking or list(range(size))
        lengths = {len(window.utilities), len(window.exposure), *map(len, window.groups.values())}
        if lengths != {size} or sorted(ranking) != list(range(size)):
            raise self._damaged(record, "its window's lists do not match one another")
        window.features = {}  # often most of a record's memory
        shown = list(range(min(size, len(hits)))) if served.shadow else ranking[: len(hits)]
        if [window.ids[at] for at in shown] != hits[:size]:
            places = {docno: at for at, docno in enumerate(window.ids)}
            shown = [places.get(docno, -1) for docno in hits[:size]]

        attention = served.policy.get("attention")
        depth = served.policy.get("depth", len(attention) if isinstance(attention, list) else 10)
        weights = _weights(
            tuple(attention) if isinstance(attention, list) else attention, size, depth
        )
        self._depths.add(depth)
        self._short_pages += len(shown) < size and bool(weights[len(shown)] > 0)
        self.measured += 1
        self.in_shadow += served.shadow
        self.with_model += served.model is not None
        self.constrained += served.policy.get("constraint") != "none"
        return Search(
            text=record.user_query[:200],
            seconds=self._seconds(record),
            draw=f"{served.draw or record.query_id} {record.user_query}",
            shadow=served.shadow,
            calibrated=served.model is not None or served.policy.get("constraint") in MERIT_BASED,
            window=window,
            attention=weights,
            ranking=ranking,
            shown=shown,
        )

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


@lru_cache(maxsize=1024)
def _weights(attention: Attention, size: int, depth: int | None) -> Floats:
    return position_weights(attention, size, depth)
