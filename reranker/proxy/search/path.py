"""How every search ends: with a fair page or with the engine's own, and with one record.

`_search`, `_msearch` and the rerank endpoint each call `attempt`. If that gives no page, they get
the engine's own order in their own way, and then call `fall_back`.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from reranker.core.candidates import Candidates
from reranker.proxy.cluster.breaker import Throttled
from reranker.proxy.cluster.pool import Reply
from reranker.proxy.indices.ranker import Ranked
from reranker.proxy.protocol.outcomes import Degraded, NotReranked, Refused, Skipped
from reranker.proxy.search import ways
from reranker.proxy.search.run import Page, Run
from reranker.proxy.telemetry.impression_log import Record

# Visitors saw these pages, so the log says who else was in the running.
_AUDITED_SKIPS = ("sort", "control")


@dataclass(frozen=True, slots=True)
class OwnPage:
    """What the caller got in place of a fair page."""

    shown: list[str] | None  # the ids, if the log wants them
    offset: int
    reply: Reply | None = None  # the engine's; a streamed export and the rerank endpoint have none
    seconds: float = 0.0  # that the reply took
    window: Candidates | None = None  # who was in the running, if that is known already


async def attempt(
    run: Run, way: Callable[[Run], Awaitable[Page]] = ways.fair_page
) -> Page | NotReranked:
    """A fair page, which is booked and recorded; or the reason to use the engine's own."""
    try:
        page = await way(run)
    except NotReranked as outcome:
        # The engine's own errors are the caller's to see, whatever the operator chose.
        if outcome.reason != "engine_error":
            _fail_if_strict(run, outcome)
        return outcome.with_traceback(None)  # which would keep every answer alive
    except Throttled:
        run.service.record(_record(run, Degraded("cluster_busy")))
        raise
    run.watch.finish("page")
    _finish(run, _booked(run, page), may_ask=not run.visit.brings_candidates)
    return page


def fall_back(run: Run, outcome: NotReranked, own: OwnPage) -> NotReranked:
    """Account for a page that was not ours. Returns what the caller is to be told."""
    if own.reply and isinstance(outcome, Degraded):
        breaker = run.service.breakers[run.index.name]
        breaker.saw(outcome, own.reply, own.seconds, run.server.deadline)
    if own.reply and own.reply.code != 200:
        outcome = Skipped("engine_error")
    _fail_if_strict(run, outcome)
    record = _record(run, outcome)
    record.shown, record.offset, record.engines_window = own.shown, own.offset, own.window
    _finish(run, record, may_ask=own.reply is not None)
    return outcome


def _fail_if_strict(run: Run, outcome: NotReranked) -> None:
    if isinstance(outcome, Degraded) and run.server.on_error == "fail":
        run.service.record(_record(run, outcome))
        message = f"The search could not be ranked fairly ({outcome.reason})."
        raise Refused(503, "not_fair", message, outcome.header)


def _record(run: Run, outcome: Ranked | NotReranked) -> Record:
    visitor, seconds = run.identity.visitor, run.watch.seconds
    return Record(
        run.index, run.visit, run.ranker, run.policy, run.split, visitor, seconds, outcome
    )


def _booked(run: Run, page: Page) -> Record:
    run.service.ledgers.book(page.ranked, page.offset, page.size)
    record = _record(run, page.ranked)
    record.shown, record.offset, record.matches = page.shown, page.offset, page.matches
    return record


def _finish(run: Run, record: Record, may_ask: bool) -> None:
    """Record it now; or, if we `may_ask` the cluster what else the log should hold, after that."""
    reason = record.outcome.reason
    needs_window = reason == "shadow" or (record.shown and reason in _AUDITED_SKIPS)
    if may_ask and (needs_window or _is_to_count(run, record)):
        run.service.record_later(record, _completed(run, record))
    else:
        run.service.record(record)


async def _completed(run: Run, record: Record) -> Record:
    if record.outcome.reason == "shadow":
        try:
            record = _booked(run, await ways.shadow_page(run, record.shown))
        except NotReranked as outcome:
            record = replace(record, outcome=outcome)
        except Refused as refusal:
            record = replace(record, outcome=Degraded(refusal.kind, str(refusal)))
    with suppress(NotReranked, Refused):  # the page itself is still worth its record
        if record.shown and record.outcome.reason in _AUDITED_SKIPS:
            window, counted = await ways.engines_window(run)
            record = replace(record, engines_window=window, matches=counted)
        if _is_to_count(run, record):
            with run.service.counting.spending():
                record = replace(record, matches=await ways.counted_matches(run))
    return record


def _is_to_count(run: Run, record: Record) -> bool:
    """Whether this search is in the sample whose matches the log gets."""
    if record.offset or record.matches or not (run.index.logged and record.shown):
        return False
    is_audited = isinstance(record.outcome, Ranked) or record.outcome.reason in _AUDITED_SKIPS
    return is_audited and run.service.counting.has_room
