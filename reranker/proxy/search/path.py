"""The way of every search: `_search`, `_msearch`, shadow mode and the rerank endpoint."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from traceback import format_exception
from typing import Any, Protocol

from indexer.errors import EvenrankError
from reranker.impressions import UNREADABLE
from reranker.proxy.cluster.pool import Headers
from reranker.proxy.indices.catalog import Catalog
from reranker.proxy.indices.fair_index import FairIndex
from reranker.proxy.indices.ranker import Gathered, Ranked, Ranker
from reranker.proxy.protocol.outcomes import Degraded, NotReranked, Refused
from reranker.proxy.protocol.visit import Visit
from reranker.proxy.search.draw import choose_draw
from reranker.proxy.service import Service
from reranker.proxy.telemetry.impression_log import Record


class Run:
    """One search on its way. A reload may replace the service's catalog, but not this one."""

    def __init__(self, service: Service, catalog: Catalog, index: FairIndex, visit: Visit) -> None:
        self.service, self.catalog, self.index, self.visit = service, catalog, index, visit
        self.server = catalog.settings.server
        self.draw = choose_draw(
            visit.selection, visit.key, visit.options.draw, self.server, time.time()
        )
        self.record = Record(index, visit)
        self._lap = time.perf_counter()

    def finish_stage(self, name: str) -> None:
        started, self._lap = self._lap, time.perf_counter()
        seconds = self.record.seconds
        seconds[name] = seconds.get(name, 0.0) + self._lap - started


@dataclass(slots=True)
class Page:
    """What the caller is shown: `size` positions of the order, from `offset`."""

    offset: int
    size: int
    shown: list[str] | None  # the ids, if the log wants them
    response: dict[str, Any]
    headers: Headers | None = None  # the engine's


class Source(Protocol):
    """Where a search's candidates and its page come from."""

    async def gather(self) -> Gathered: ...

    async def fetch_page(self, ranked: Ranked) -> Page | None:
        """None if the candidates have gone stale, and must be gathered again."""


async def fair_page(run: Run, open_source: Callable[[Run, Ranker], Source]) -> tuple[Page, Ranked]:
    """Choose a policy, gather candidates, score, order, fetch the page, and record.

    Raises `NotReranked` if the engine's own answer should go out instead.
    """
    ranker = run.record.ranker = run.index.ranker
    source = open_source(run, ranker)
    page = None
    async with guarded(run):
        while page is None:
            gathered = await source.gather()
            run.finish_stage("window")
            utilities = ranker.score(gathered)
            ranked = ranker.order(gathered, utilities, run.draw)
            run.finish_stage("rank")
            page = await source.fetch_page(ranked)
            run.finish_stage("page")
    run.service.record(run.record.ended(ranked, page.shown, page.offset))
    return page, ranked


@asynccontextmanager
async def guarded(run: Run) -> AsyncIterator[None]:
    """Keep to the deadline, and turn every fault into `Degraded`: fairness never stops search."""
    try:
        async with asyncio.timeout(run.server.deadline):
            yield
    except NotReranked:
        raise
    except Refused as refusal:
        if refusal.code != 502:
            raise
        # A gateway may hang up on our requests, and still accept the caller's own.
        raise Degraded("engine_error", str(refusal.__cause__)) from refusal
    except TimeoutError:
        raise Degraded("deadline") from None
    except EvenrankError as error:
        raise Degraded("cannot_rank", str(error)) from error
    except UNREADABLE as error:
        raise Degraded("unreadable_json", str(error)) from error
    except Exception as error:
        raise Degraded("internal_error", "".join(format_exception(error))) from error
