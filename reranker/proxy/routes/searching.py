"""What `_search` and each item of `_msearch` share: its index, and the body of its answer."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec

from reranker.impressions import UNREADABLE
from reranker.proxy.cluster.pool import Reply
from reranker.proxy.indices.catalog import Catalog
from reranker.proxy.indices.fair_index import FairIndex
from reranker.proxy.protocol.body import off_loop
from reranker.proxy.protocol.outcomes import NotReranked, Refused, Skipped
from reranker.proxy.protocol.visit import Visit
from reranker.proxy.protocol.wire import parse_object, without, write_object
from reranker.proxy.routes.responses import with_extensions
from reranker.proxy.search.answers import ONE_LEVEL, shown_ids
from reranker.proxy.search.path import OwnPage, fall_back
from reranker.proxy.search.run import Page, Run
from reranker.proxy.service import Service

MAX_POINTS_IN_TIME = 1024
_WHICH_INDICES = {
    "size": 0,
    "terminate_after": 1,
    "aggs": {"indices": {"terms": {"field": "_index", "size": 1000}}},
}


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
        if len(known) >= MAX_POINTS_IN_TIME:
            known.clear()
        target = known[pit_hash] = ",".join(bucket["key"] for bucket in buckets)
    if not target:
        raise Skipped("pit")
    held = set(target.split(","))
    reached = [name for name in catalog.indices if held & service.indices_behind(name)]
    return await catalog.reached_by(reached[0] if len(reached) == 1 else target)


def start(service: Service, catalog: Catalog, index: FairIndex, visit: Visit) -> Run:
    return Run.start(service, catalog, index, visit.with_extensions_read(index.logged))


def fair_answer(run: Run, page: Page) -> dict[str, Any]:
    response = page.response | {"took": int(sum(run.watch.seconds.values()) * 1000)}
    return with_extensions(response, run.visit.query_id, evenrank=run.report(page.ranked))


def engines_answer(run: Run, outcome: NotReranked, reply: Reply, seconds: float) -> tuple[str, Any]:
    """Fall back on `reply`, which took `seconds`. Returns the status and the content to send."""
    visit, response, shown = run.visit, None, None
    if reply.code == 200 and (visit.query_id or run.index.has_choices):
        with suppress(*UNREADABLE):  # not JSON, or a document with comments in it
            response = ONE_LEVEL.decode(reply.body)
    if response is not None and run.index.logged:
        shown = shown_ids(response, visit.id_field) or None
    outcome = fall_back(run, outcome, OwnPage(shown, _least_offset(visit), reply, seconds))
    if response is None:
        return outcome.header, reply.body
    ours = {"evenrank": run.report(outcome)} if run.index.has_choices else {}
    return outcome.header, with_extensions(response, visit.query_id, **ours)


def without_extension(body: dict[str, Any], *names: str) -> bytes:
    """The text of a search, less keys of `ext` that the engine would reject."""
    if isinstance(body.get("ext"), dict):
        body = {**body, "ext": without(body["ext"], names)}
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
    plain = [await off_loop(len(body), text_without, body, "ubi") for body in bodies]
    return (reply, False) if plain == bodies else (await send(plain), True)


def text_without(text: bytes, *names: str) -> bytes:
    with suppress(Skipped, Refused):  # what we cannot read is for the engine to judge
        if any(f'"{name}"'.encode() in text for name in names):
            return without_extension(parse_object(text), *names)
    return text


def _least_offset(visit: Visit) -> int:
    """How many hits came before this page. A cursor shows only that one whole page did."""
    if "search_after" in visit.plain_body:
        return visit.count("size", 10) or 0
    return visit.count("from", 0) or 0
