"""What one worker holds: settings, connections, the log and the metrics."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Coroutine
from traceback import format_exc
from typing import Any

from reranker.config import Settings
from reranker.proxy.cluster.breaker import Breaker
from reranker.proxy.cluster.upstream import Upstream
from reranker.proxy.indices.catalog import Catalog
from reranker.proxy.indices.ranker import Ranked
from reranker.proxy.ledgers import Ledgers
from reranker.proxy.protocol.outcomes import Degraded
from reranker.proxy.telemetry.impression_log import ImpressionLog, Record, impression
from reranker.proxy.telemetry.metrics import Metrics
from reranker.proxy.telemetry.sinks import open_sink

log = logging.getLogger(__name__)

REFRESH_SECONDS = 5.0
# Bookkeeping costs a third as much a search in batches, while its code is in the cache.
RECORD_SECONDS = 0.01
QUIET_SECONDS = 10.0  # between log lines about one kind of fault


class Service:
    def __init__(self, catalog: Catalog, metrics: Metrics) -> None:
        self.catalog = catalog
        self.metrics = metrics
        self.upstream = Upstream(catalog.settings.cluster)
        self.breakers: defaultdict[str, Breaker] = defaultdict(Breaker)  # by index
        self.points_in_time: dict[int, str] = {}  # the indices of each, by the hash of its id
        self.ledgers = Ledgers(catalog, metrics)
        self._log = self._open_log()
        self._unrecorded: list[Record] = []
        self._retired: list[Upstream] = []
        self._background: set[asyncio.Task[object]] = set()
        self._reported_at: dict[tuple[str, str], float] = {}
        self._refresher = asyncio.create_task(self._keep_fresh())

    @property
    def settings(self) -> Settings:
        return self.catalog.settings

    @property
    def most_search_bytes(self) -> int:
        return self.settings.server.max_search_mb << 20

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
        await asyncio.gather(*self._background)
        self._record_all()
        await self.ledgers.close()
        for upstream in (*self._retired, self.upstream):
            await upstream.close()
        if self._log:
            self._log.close()

    def in_background(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` after the response, unless too much of it is waiting already."""
        if len(self._background) >= self.settings.server.max_concurrent:
            work.close()
            self.metrics.impressions("dropped").inc()
        else:
            self.start(work)

    def start(self, work: Coroutine[Any, Any, object]) -> None:
        """Run `work` as a task, which `close` waits for."""
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)

    def record(self, record: Record) -> None:
        """Count and log a search, once its response has gone out."""
        if not self._unrecorded:
            asyncio.get_running_loop().call_later(RECORD_SECONDS, self._record_all)
        self._unrecorded.append(record)

    def report(self, index: str, reason: str, detail: str) -> None:
        """Tell the operator of a fault, without a line for every search that meets it."""
        now = time.monotonic()
        if now - self._reported_at.get((index, reason), -QUIET_SECONDS) >= QUIET_SECONDS:
            self._reported_at[index, reason] = now
            fields = {"index": index, "reason": reason, "detail": detail}
            log.warning("A request was degraded or refused.", extra={"fields": fields})

    def _record_all(self) -> None:
        batch, self._unrecorded = self._unrecorded, []
        for record in batch:
            try:
                self._record(record)
            except Exception:  # the other searches deserve their records
                self.metrics.impressions("dropped").inc()
                self.report(record.index.name, "not_recorded", format_exc())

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
            await asyncio.sleep(REFRESH_SECONDS if self.catalog.is_ready else 1.0)
            await asyncio.wait([self.catalog.refresh_soon()])
