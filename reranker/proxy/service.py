"""What one worker holds: settings, connections, the log and the metrics."""

import asyncio
import logging
import math
import time
from collections import defaultdict, deque
from collections.abc import Coroutine
from traceback import format_exc
from typing import Any, TypeVar

from reranker.config import Settings
from reranker.proxy.cluster.breaker import Breaker
from reranker.proxy.cluster.upstream import Upstream
from reranker.proxy.indices.catalog import Catalog
from reranker.proxy.indices.ranker import Ranked
from reranker.proxy.ledgers import Ledgers
from reranker.proxy.protocol.outcomes import Degraded
from reranker.proxy.telemetry.budget import Budget
from reranker.proxy.telemetry.impression_log import ImpressionLog, Record, impression
from reranker.proxy.telemetry.metrics import Metrics
from reranker.proxy.telemetry.sinks import open_sink

log = logging.getLogger(__name__)

REFRESH_SECONDS = 5.0
# Bookkeeping costs a third as much a search in batches, while its code is in the cache.
RECORD_SECONDS = 0.01
RECORDING_SECONDS = 0.005  # at a stretch, since many may have waited behind a slow one
QUIET_SECONDS = 10.0  # between log lines about one kind of fault
Result = TypeVar("Result")


class Service:
    def __init__(self, catalog: Catalog, metrics: Metrics) -> None:
        self.catalog = catalog
        self.metrics = metrics
        self.upstream = Upstream(catalog.settings.cluster)
        self.breakers: defaultdict[str, Breaker] = defaultdict(Breaker)  # by index
        self.points_in_time: dict[int, str] = {}  # the indices of each, by the hash of its id
        self.ledgers = Ledgers(catalog, metrics)
        self.counting = Budget()  # of matches, for the log
        self._log = self._open_log()
        self._unrecorded: deque[Record | asyncio.Task[Record]] = deque()  # in the order served
        self._recording: asyncio.TimerHandle | None = None
        self._indices_behind: defaultdict[str, set[str]] = defaultdict(set)
        self._retired: list[Upstream] = []
        self._background: set[asyncio.Task[Any]] = set()
        self._reported_at: dict[tuple[str, str], float] = {}
        self._refresher = asyncio.create_task(self._keep_fresh())

    @property
    def settings(self) -> Settings:
        return self.catalog.settings

    @property
    def max_search_bytes(self) -> int:
        return self.settings.server.max_search_mb << 20

    def indices_behind(self, name: str) -> set[str]:
        """Those that a configured name has ever stood for. A point in time outlives an alias."""
        known = self._indices_behind[name]
        if layout := self.catalog.layouts.get(name):
            known.update(layout.indices)
        return known

    async def adopt(self, catalog: Catalog) -> None:
        """Switch to new settings. Requests under way finish with the old ones."""
        self._record_all()
        before, self.catalog = self.settings, catalog
        if self.settings.cluster != before.cluster:
            self._retired.append(self.upstream)
            self.upstream = Upstream(self.settings.cluster)
        await self.ledgers.adopt(catalog)
        if (self.settings.log, self.settings.cluster) != (before.log, before.cluster):
            old_log, self._log = self._log, self._open_log()
            if old_log:
                await asyncio.to_thread(old_log.close)

    async def close(self) -> None:
        self._refresher.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)
        self._record_all()
        await self.ledgers.close()
        for upstream in (*self._retired, self.upstream):
            await upstream.close()
        if self._log:
            self._log.close()

    def start(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        """Run `work` as a task, which `close` waits for."""
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    def record(self, record: Record | asyncio.Task[Record]) -> None:
        """Count and log a search, once its response has gone out."""
        self._unrecorded.append(record)
        self._record_soon()

    def record_later(self, record: Record, completed: Coroutine[Any, Any, Record]) -> None:
        """Record what `completed` makes of `record`, unless too much such work is waiting."""
        if len(self._background) >= self.settings.server.max_concurrent:
            completed.close()
            self.record(record)
        else:
            self.record(self.start(completed))

    def report(self, index: str, reason: str, detail: str) -> None:
        """Tell the operator of a fault, without a line for every search that meets it."""
        now = time.monotonic()
        if now - self._reported_at.get((index, reason), -QUIET_SECONDS) >= QUIET_SECONDS:
            self._reported_at[index, reason] = now
            fields = {"index": index, "reason": reason, "detail": detail}
            log.warning("A request was degraded or refused.", extra={"fields": fields})

    def _record_soon(self) -> None:
        if self._recording is None:
            loop = asyncio.get_running_loop()
            self._recording = loop.call_later(RECORD_SECONDS, self._record_all, RECORDING_SECONDS)

    def _record_all(self, seconds: float = math.inf) -> None:
        self._recording, until = None, time.monotonic() + seconds
        while self._unrecorded:
            record = self._unrecorded[0]
            if isinstance(record, asyncio.Task) and not record.done():
                self._record_soon()
                return
            if time.monotonic() > until:
                asyncio.get_running_loop().call_soon(self._record_all, seconds)
                return
            self._unrecorded.popleft()
            try:
                self._record(record if isinstance(record, Record) else record.result())
            except Exception:  # the other searches deserve their records
                self.metrics.impressions("dropped").inc()
                self.report("", "not_recorded", format_exc())

    def _record(self, record: Record) -> None:
        index, outcome = record.index, record.outcome
        self.metrics.count(index.name, record.policy, outcome.status, outcome.reason)
        if isinstance(outcome, Ranked):
            self.metrics.observe(index.name, record.policy, outcome, record.seconds)
        elif isinstance(outcome, Degraded):
            self.report(index.name, outcome.reason, outcome.detail)
        if self._log and index.logged and record.shown is not None:
            self._log.add(impression(record))

    def _open_log(self) -> ImpressionLog | None:
        sink = open_sink(self.settings)
        return ImpressionLog(sink, self.metrics) if sink else None

    async def _keep_fresh(self) -> None:
        while True:
            for name in self.catalog.indices:
                self.indices_behind(name)
            await asyncio.sleep(REFRESH_SECONDS if self.catalog.ready else 1.0)
            await asyncio.wait([self.catalog.refresh_soon()])
