"""What `_search` and each item of `_msearch` share: try for a fair page, else use the engine's."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from reranker.impressions import UNREADABLE
from reranker.proxy.cluster.breaker import Throttled
from reranker.proxy.cluster.pool import Headers, Reply
from reranker.proxy.indices.catalog import Catalog
from reranker.proxy.indices.fair_index import FairIndex
from reranker.proxy.protocol.body import off_loop
from reranker.proxy.protocol.outcomes import Degraded, NotReranked, Refused, Skipped
from reranker.proxy.protocol.visit import Visit
from reranker.proxy.protocol.wire import parse_object, write_object
from reranker.proxy.routes.responses import with_extensions
from reranker.proxy.search import sources
from reranker.proxy.search.answers import ONE_LEVEL, shown_ids
from reranker.proxy.search.path import Run, fair_page
from reranker.proxy.service import Service

# Visitors saw these pages, so the log says who else was in the running.
_AUDITED_SKIPS = ("sort", "control")
MOST_POINTS_IN_TIME = 1024
_WHICH_INDICES = {
    "size": 0,
    "terminate_after": 1,
    "aggs": {"indices": {"terms": {"field": "_index", "size": 1000}}},
}


@dataclass(slots=True)
class FairAnswer:
    response: dict[str, Any]
    status: str  # as the header has it
    headers: Headers | None


async def index_of(service: Service, catalog: Catalog, visit: Visit) -> FairIndex:
    """The configured index that a search reaches. Raises `Skipped` unless there is exactly one."""
    pit = visit.body.get("pit")
    if visit.target or not (isinstance(pit, dict) and isinstance(pit.get("id"), str)):
        return await catalog.reached_by(visit.target)
    # A point in time names no index, so the cluster is asked once for each.
    known, pit_hash = service.points_in_time, hash(pit["id"])
    target = known.get(pit_hash)
    if target is None:
        body = write_object({**_WHICH_INDICES, "pit": {"id": pit["id"]}})
        reply = await service.upstream.search("/_search", visit.headers, body)
        try:
            buckets = msgspec.json.decode(reply.body)["aggregations"]["indices"]["buckets"]
        except (KeyError, TypeError, *UNREADABLE):
            raise Skipped("pit") from None
        if len(known) >= MOST_POINTS_IN_TIME:
            known.clear()
        target = known[pit_hash] = ",".join(bucket["key"] for bucket in buckets)
    if not target:
        raise Skipped("pit")
    return await catalog.reached_by(target)


async def fair_answer(run: Run) -> FairAnswer | NotReranked:
    """A fair page, or the reason to ask for the engine's own."""
    try:
        page, report, status = await fair_page(run, sources.live)
    except NotReranked as outcome:
        # The engine's own errors are the caller's to see, whatever the operator chose.
        if isinstance(outcome, Degraded) and outcome.reason != "engine_error":
            fail_if_strict(run, outcome)
        run.fell_back_at = time.perf_counter()
        # Its traceback holds the run, which will hold it: a cycle that only the collector frees.
        return outcome.with_traceback(None)
    except Throttled:
        run.service.record(run.record.ended(Degraded("cluster_busy"), None, 0))
        raise
    page.response["took"] = int(sum(run.record.seconds.values()) * 1000)
    response = with_extensions(page.response, run.visit.query_id, evenrank=report)
    return FairAnswer(response, status, page.headers)


def engines_answer(run: Run, outcome: NotReranked, reply: Reply) -> tuple[str, Any]:
    """Account for the engine's own answer. Return the status and the content to send."""
    visit = run.visit
    if isinstance(outcome, Degraded):
        seconds = time.perf_counter() - run.fell_back_at
        run.service.breakers[run.index.name].saw(outcome, reply, seconds, run.server.deadline)
    if reply.code != 200:
        outcome = Skipped("engine_error")
    elif isinstance(outcome, Degraded):
        fail_if_strict(run, outcome)
    content: Any = reply.body
    shown = None
    if reply.code == 200 and (visit.query_id or run.index.has_choices):
        with suppress(*UNREADABLE):  # not JSON, or a document with comments in it
            response = ONE_LEVEL.decode(reply.body)
            shown = shown_ids(response, visit.id_field) if run.index.logged else None
            ours = {"evenrank": run.report(outcome)} if run.index.has_choices else {}
            content = with_extensions(response, visit.query_id, **ours)

    run.record.ended(outcome, shown or None, _least_offset(visit))
    run.is_after_the_answer = True
    if outcome.reason == "shadow":
        run.service.in_background(_in_shadow(run))
    elif shown and outcome.reason in _AUDITED_SKIPS:
        run.service.in_background(_record_with_window(run))
    else:
        run.service.record(run.record)
    return outcome.header, content


def fail_if_strict(run: Run, outcome: Degraded) -> None:
    if run.server.on_error == "fail":
        run.service.record(run.record.ended(outcome, None, 0))
        message = f"The search could not be ranked fairly ({outcome.reason})."
        raise Refused(503, "not_fair", message, outcome.header)


def without_extension(body: dict[str, Any], name: str) -> bytes:
    """The text of a search, less a key of `ext` that the engine would reject."""
    if isinstance(body.get("ext"), dict):
        body = {**body, "ext": {key: value for key, value in body["ext"].items() if key != name}}
    return write_object(body)


async def pass_on(
    send: Callable[[list[bytes]], Awaitable[Reply]], bodies: list[bytes]
) -> tuple[Reply, bool]:
    """Send searches that are not ours, and again without `ext.ubi` if no plugin takes it.

    Returns the reply, and whether `ext.ubi` was taken out.
    """
    reply = await send(bodies)
    if reply.code != 400:
        return reply, False
    plain = [await off_loop(len(body), _without_ubi, body) for body in bodies]
    return (reply, False) if plain == bodies else (await send(plain), True)


def _without_ubi(text: bytes) -> bytes:
    with suppress(Skipped, Refused):  # what we cannot read is for the engine to judge
        if b'"ubi"' in text:
            return without_extension(parse_object(text), "ubi")
    return text


def _least_offset(visit: Visit) -> int:
    """How many hits came before this page. A cursor shows only that one whole page did."""
    if "search_after" in visit.body:
        return visit.count("size", 10) or 0
    return visit.count("from", 0) or 0


async def _in_shadow(run: Run) -> None:
    try:
        await fair_page(run, sources.Shadow)
        return
    except NotReranked as outcome:
        run.record.outcome = outcome
    except Refused as refusal:
        run.record.outcome = Degraded(refusal.kind, str(refusal))
    if run.record.shown and run.record.outcome.reason in _AUDITED_SKIPS:
        await _record_with_window(run)
    else:
        run.service.record(run.record)


async def _record_with_window(run: Run) -> None:
    with suppress(NotReranked, Refused):  # the page itself is still worth its record
        run.record.engines_window = await sources.engines_window(run, run.record.ranker)
    run.service.record(run.record)
