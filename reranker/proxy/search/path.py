"""The way of every search: `_search`, `_msearch`, shadow mode and the rerank endpoint."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass
from traceback import format_exception
from typing import Any, Protocol, TypeVar

from indexer.errors import EvenrankError
from reranker.config import DEFAULT_POLICY, NO_POLICY
from reranker.core.distribution import Floats
from reranker.impressions import UNREADABLE
from reranker.proxy.cluster.pool import Headers
from reranker.proxy.indices.catalog import Catalog
from reranker.proxy.indices.fair_index import FairIndex
from reranker.proxy.indices.ranker import Gathered, Ranked, Ranker
from reranker.proxy.ledgers import Showing
from reranker.proxy.protocol.outcomes import Degraded, NotReranked, Refused, Skipped
from reranker.proxy.protocol.visit import Visit
from reranker.proxy.search.draw import assign_policy, choose_draw, drawn_search
from reranker.proxy.service import Service
from reranker.proxy.telemetry.impression_log import Record

QUICK_TO_SCORE = 1000  # candidates
Result = TypeVar("Result")
# One thread, since a solve cannot be stopped. Those that wait for it past their deadline never run.
_SOLVER = ThreadPoolExecutor(1, "solver")


class Run:
    """One search on its way. A reload may replace the service's catalog, but not this one."""

    def __init__(self, service: Service, catalog: Catalog, index: FairIndex, visit: Visit) -> None:
        self.service, self.catalog, self.index, self.visit = service, catalog, index, visit
        self.server = catalog.settings.server
        self.draw = choose_draw(
            visit.selection, visit.visitor, visit.options.draw, self.server, time.time()
        )
        self.record = Record(index, visit, index.rankers[DEFAULT_POLICY])
        self.breaker: AbstractContextManager[None] = service.breakers[index.name]
        self.is_after_the_answer = False  # the caller has had the engine's own
        self._lap = self.fell_back_at = time.perf_counter()

    def choose_policy(self) -> Ranker:
        """The policy that the application names, or else the one that `split` gives."""
        visit, index, record = self.visit, self.index, self.record
        if visit.policy:
            if visit.policy not in index.rankers and visit.policy != NO_POLICY:
                names = ", ".join([*index.rankers, NO_POLICY])
                raise Refused(400, "unknown_policy", f"No policy has that name. Policies: {names}.")
            record.policy = visit.policy
        elif index.settings.split:
            # With no visitor to go by, the draw keeps one search's pages under one policy.
            visitor = visit.visitor or visit.ubi.client_id or self.draw
            record.policy, record.is_assigned = assign_policy(index.settings.split, visitor), True
        # Under `none`, the index's own settings still say what the log should hold.
        record.ranker = index.rankers.get(record.policy, record.ranker)
        return record.ranker

    def check_policy_ranks(self) -> None:
        """Raise `Skipped` under the policy `none`."""
        if self.record.policy == NO_POLICY:
            raise Skipped("control" if self.record.is_assigned else "opted_out")

    async def score(self, ranker: Ranker, gathered: Gathered) -> Floats:
        if len(gathered.candidates) <= QUICK_TO_SCORE:
            return ranker.score(gathered)
        return await off_the_loop(ranker.score, gathered)

    async def order(self, ranker: Ranker, gathered: Gathered, utilities: Floats) -> Ranked:
        """By this search's own linear program, or by the prices of a ledger."""
        if ranker.ledger is None:
            if ranker.is_quick(gathered):
                return ranker.order(gathered, utilities, self.draw)
            return await off_the_loop(ranker.order, gathered, utilities, self.draw)
        visit = self.visit
        showing = Showing(
            "rerank" if gathered.is_from_caller else "search",
            drawn_search(self.draw, visit.target, visit.selection),
            is_one_visitors=bool(visit.visitor) and visit.options.draw is None,
        )
        ranked = await self.service.ledgers.order(ranker, gathered, utilities, self.draw, showing)
        if ranked.status == Degraded.status and self.server.on_error == "fail":
            raise Degraded(ranked.reason or "")
        return ranked

    def report(self, outcome: Ranked | NotReranked) -> dict[str, Any]:
        """`ext.evenrank`. Groups and features appear only in an explanation."""
        report: dict[str, Any] = {"status": outcome.status}
        if outcome.reason:
            report["reason"] = outcome.reason
        if self.index.has_choices:
            report["policy"] = self.record.policy
        if isinstance(outcome, Ranked):
            report |= self.record.ranker.report(outcome, self.visit)
        return report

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


async def fair_page(
    run: Run, open_source: Callable[[Run, Ranker], Source]
) -> tuple[Page, dict[str, Any], str]:
    """Choose a policy, gather candidates, score, order, fetch the page, and record.

    Returns the page, `ext.evenrank` and the status.
    Raises `NotReranked` if the engine's own answer should go out instead.
    """
    ranker = run.choose_policy()
    source = open_source(run, ranker)
    page = None
    async with guarded(run):
        while page is None:
            gathered = await source.gather()
            run.finish_stage("window")
            utilities = await run.score(ranker, gathered)
            ranked = await run.order(ranker, gathered, utilities)
            run.finish_stage("rank")
            page = await source.fetch_page(ranked)
            run.finish_stage("page")
    run.service.ledgers.book(ranked, page.offset, page.size)
    run.service.record(run.record.ended(ranked, page.shown, page.offset))
    return page, run.report(ranked), ranked.header


async def off_the_loop(work: Callable[..., Result], *arguments: Any) -> Result:
    """For large windows, so that other searches go on meanwhile. The kernels release the GIL."""
    return await asyncio.get_running_loop().run_in_executor(_SOLVER, work, *arguments)


@asynccontextmanager
async def guarded(run: Run) -> AsyncIterator[None]:
    """Keep to the deadline, and turn every fault into `Degraded`: fairness never stops search."""
    with run.breaker, _faults_degrade():
        async with asyncio.timeout(run.server.deadline):
            yield


@contextmanager
def _faults_degrade() -> Iterator[None]:
    try:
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
