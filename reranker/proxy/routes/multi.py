"""`_msearch`: rerank each item on its own, since the engine gives no named scores there."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import msgspec
from aiohttp import web
from multidict import CIMultiDict

from reranker.impressions import UNREADABLE
from reranker.proxy.cluster.pool import Headers, Reply
from reranker.proxy.cluster.upstream import address
from reranker.proxy.protocol import wire
from reranker.proxy.protocol.outcomes import Degraded, NotReranked, Refused, Skipped
from reranker.proxy.protocol.visit import Visit
from reranker.proxy.routes.relay import relay
from reranker.proxy.routes.responses import respond
from reranker.proxy.routes.searching import (
    FairAnswer,
    engines_answer,
    fair_answer,
    index_of,
    without_extensions,
)
from reranker.proxy.routes.single import OF_CONCERN, unpack, visit_of
from reranker.proxy.search.answers import ONE_LEVEL
from reranker.proxy.search.path import Run
from reranker.proxy.service import Service

MAX_ITEMS = 10_000
AT_ONCE = 8
_LAYOUT = ("filter_path", "pretty")
_ONLY_FOR_THE_BATCH = (*_LAYOUT, "max_concurrent_searches")
_BATCH_PARAMS = frozenset(
    {"typed_keys", "rest_total_hits_as_int", "search_type", "routing", "error_trace", "human"}
    | {"pre_filter_shard_size", "max_concurrent_shard_requests", "ccs_minimize_roundtrips"}
    | {"ignore_unavailable", "allow_no_indices", "expand_wildcards", "ignore_throttled"}
    | {"cancel_after_time_interval", *_ONLY_FOR_THE_BATCH}
)
_ITEM_PARAMS = frozenset(
    {"preference", "routing", "search_type", "request_cache", "allow_partial_search_results"}
    | {"ignore_unavailable", "allow_no_indices", "expand_wildcards", "ignore_throttled"}
    | {"ccs_minimize_roundtrips", "cancel_after_time_interval", "search_pipeline"}
)
_WORST_FIRST = ("degraded", "closest", "skipped", "single_group", "fair", "already_fair")


@dataclass(slots=True)
class Item:
    header: bytes
    body: bytes
    run: Run | None = None  # if it reaches a configured index
    outcome: FairAnswer | NotReranked | None = None
    named: Any = None  # the indices that its header names
    has_extensions: bool = False  # though it reaches no configured index


class _Batch(msgspec.Struct):
    responses: list[msgspec.Raw]


class _Status(msgspec.Struct):
    status: int = 200


class _Statuses(msgspec.Struct):
    responses: list[_Status]


async def multi_search(
    service: Service, request: web.BaseRequest, route: wire.Route
) -> web.StreamResponse:
    started, limit = time.perf_counter(), service.settings.server.max_search_mb << 20
    sent = await wire.read_body(request, limit)
    try:
        params, text, headers = unpack(request, sent, limit)
        batch = visit_of(request, route.target, params, {}, headers)
        items = await _items(service, batch, text)
        await _check_allowed(service, request, batch, items)
    except Skipped as skipped:
        return await relay(service.upstream, request, body=sent, status=skipped.header)

    async def ask_engine(chosen: list[Item], params: dict[str, str]) -> Reply:
        lines = b"".join(b"%s\n%s\n" % (item.header or b"{}", item.body) for item in chosen)
        path = address(request.rel_url.raw_path, params)
        return await service.upstream.search(path, headers, lines, request.method)

    await _rerank(items)
    # What is left goes as one batch, so that its errors have the engine's own shape.
    reply, theirs = None, []
    if rest := [item for item in items if not isinstance(item.outcome, FairAnswer)]:
        not_laid_out = {name: value for name, value in params.items() if name not in _LAYOUT}
        reply = await ask_engine(rest, not_laid_out)
        if reply.code == 400 and (extended := [item for item in rest if item.has_extensions]):
            for item in extended:  # no plugin takes `ext.ubi`
                body = without_extensions(wire.parse_object(item.body), "ubi")
                item.body = wire.write_object(body)
            reply = await ask_engine(rest, not_laid_out)
        try:
            theirs = msgspec.json.decode(reply.body, type=_Batch).responses
        except UNREADABLE:  # an error, or a document with comments in it
            failure: NotReranked = Skipped("engine_error")
            if reply.code == 200:
                reply, failure = await ask_engine(items, params), Degraded("unreadable_json")
            return respond(
                request, reply.body, failure.header, code=reply.code, headers=reply.headers
            )
    responses, status = _merged(items, iter(theirs))
    content = {"took": int((time.perf_counter() - started) * 1000), "responses": responses}
    answered = reply or next(item.outcome for item in items if isinstance(item.outcome, FairAnswer))
    return respond(request, content, status, headers=answered.headers, params=params)


async def _items(service: Service, batch: Visit, text: bytes) -> list[Item]:
    """Raises `Skipped` if no item can be reranked."""
    if not batch.params.keys() <= _BATCH_PARAMS:
        raise Skipped("unknown_parameter")
    if text.count(b"\n") > 2 * MAX_ITEMS + 1:
        raise Refused(413, "too_large", f"An _msearch may hold {MAX_ITEMS:,} searches. Split it.")
    *lines, unfinished = text.removeprefix(b"\n").split(b"\n")
    if unfinished or (len(lines) % 2 and lines[-1].strip()):
        raise Skipped("unreadable_body")
    items = [Item(head.strip(), body) for head, body in zip(lines[::2], lines[1::2], strict=False)]
    reason = "unreadable_body"
    for item in items:
        try:
            item.run = await _as_run(service, batch, item)
        except Skipped as skipped:
            reason = skipped.reason
    if not any(item.run or item.has_extensions for item in items):
        raise Skipped(reason)
    return items


async def _as_run(service: Service, batch: Visit, item: Item) -> Run:
    catalog, header = service.catalog, wire.parse_object(item.header)
    item.named = header.pop("index", None) or header.pop("indices", None)
    target = quote(_text(item.named), safe=",*", errors="replace") if item.named else batch.target
    if not OF_CONCERN.search(item.body):
        await catalog.reached_by(target)  # so that others' searches are not even parsed
    if not item.body.strip():
        raise Skipped("unreadable_body")
    params = {k: v for k, v in batch.params.items() if k not in _ONLY_FOR_THE_BATCH}
    params |= {name: _text(value) for name, value in header.items()}
    body = wire.parse_object(item.body)
    visit = Visit(target, params, body, _as_json(batch.headers), batch.visitor, batch.policy)
    try:
        index = await index_of(service, catalog, visit)
        if not header.keys() <= _ITEM_PARAMS:
            raise Skipped("unknown_parameter")
    except Skipped:
        if "ext" in body:
            item.body = wire.write_object(without_extensions(body, "evenrank"))
            item.has_extensions = True
        raise
    visit.take_extensions(index.logged)
    if visit.has_extensions:
        item.body = wire.write_object(visit.body)
    return Run(service, catalog, index, visit)


async def _check_allowed(
    service: Service, request: web.BaseRequest, batch: Visit, items: list[Item]
) -> None:
    """Our searches name each item's index in their URL, which the caller's own did not.

    A gateway may allow only the index in the URL, and count on the cluster to refuse others in the
    body. So first send the same URL and the same indices, with searches that match nothing.
    """
    if not any(item.run and item.named for item in items):
        return
    named = {_text(item.named): item.named for item in items if item.named}
    lines = b"".join(
        b'%s\n{"size":0,"query":{"match_none":{}}}\n' % wire.write_object({"index": indices})
        for indices in named.values()
    )
    path = request.rel_url.raw_path
    reply = await service.upstream.search(path, batch.headers, lines, request.method)
    try:
        answers = msgspec.json.decode(reply.body, type=_Statuses).responses
    except UNREADABLE:
        raise Skipped("engine_error") from None
    if reply.code != 200 or any(answer.status in (401, 403) for answer in answers):
        raise Skipped("engine_error")


async def _rerank(items: list[Item]) -> None:
    waiting = iter(items)

    async def work() -> None:
        for item in waiting:
            if item.run:
                item.outcome = await fair_answer(item.run)

    await asyncio.gather(*(work() for _ in range(min(AT_ONCE, len(items)))))


def _merged(items: list[Item], theirs: Iterator[msgspec.Raw]) -> tuple[list[Any], str]:
    """Every item's response, in order, and the worst of their statuses."""
    responses: list[Any] = []
    statuses = []
    for item in items:
        if isinstance(item.outcome, FairAnswer):
            responses.append({**item.outcome.response, "status": 200})
            statuses.append(item.outcome.status)
        elif item.run and item.outcome:
            answer = bytes(next(theirs))
            code = msgspec.json.decode(ONE_LEVEL.decode(answer)["status"])
            status, content = engines_answer(
                item.run, item.outcome, Reply(code, CIMultiDict(), answer)
            )
            responses.append(msgspec.Raw(content) if isinstance(content, bytes) else content)
            statuses.append(status)
        else:
            responses.append(next(theirs))
    worst = min(
        statuses,
        key=lambda status: _WORST_FIRST.index(status.partition(";")[0]),
        default=Skipped("not_configured").header,
    )
    return responses, worst


def _text(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(_text, value))
    return value if isinstance(value, str) else wire.write_object(value).decode()


def _as_json(headers: Headers) -> Headers:
    single = headers.copy()
    for name in ("Content-Type", "Accept"):
        if name in single:
            single[name] = single[name].replace("x-ndjson", "json")
    return single
