"""`_msearch`: rerank each item on its own, since the engine gives no named scores there."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import msgspec
from aiohttp import web

from reranker.impressions import UNREADABLE
from reranker.proxy.cluster.pool import Headers, Reply
from reranker.proxy.cluster.upstream import KEY_HEADER, address
from reranker.proxy.protocol import wire
from reranker.proxy.protocol.outcomes import Degraded, NotReranked, Refused, Skipped
from reranker.proxy.protocol.visit import Visit
from reranker.proxy.routes.relay import relay
from reranker.proxy.routes.responses import respond
from reranker.proxy.routes.searching import FairAnswer, engines_answer, fair_answer
from reranker.proxy.routes.single import unpack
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


class _Batch(msgspec.Struct):
    responses: list[msgspec.Raw]


async def multi_search(
    service: Service, request: web.BaseRequest, route: wire.Route
) -> web.StreamResponse:
    started, limit = time.perf_counter(), service.settings.server.max_search_mb << 20
    sent = await wire.read_body(request, limit)
    try:
        params, text, headers = unpack(request, sent, limit)
        batch = Visit(route.target, params, {}, headers, request.headers.get(KEY_HEADER))
        items = await _items(service, batch, text)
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
        reply = await ask_engine(rest, {k: v for k, v in params.items() if k not in _LAYOUT})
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
    if not any(item.run for item in items):
        raise Skipped(reason)
    return items


async def _as_run(service: Service, batch: Visit, item: Item) -> Run:
    catalog = service.catalog
    header = wire.parse_object(item.header)
    named = _text(header.pop("index", None) or header.pop("indices", ""))
    target = quote(named, safe=",*", errors="replace") if named else batch.target
    index = await catalog.reached_by(target)
    if not header.keys() <= _ITEM_PARAMS:
        raise Skipped("unknown_parameter")
    if not item.body.strip():
        raise Skipped("unreadable_body")
    params = {k: v for k, v in batch.params.items() if k not in _ONLY_FOR_THE_BATCH}
    params |= {name: _text(value) for name, value in header.items()}
    visit = Visit(target, params, wire.parse_object(item.body), _as_json(batch.headers), batch.key)
    visit.take_extensions(index.logged)
    if visit.has_extensions:
        item.body = wire.write_object(visit.body)
    return Run(service, catalog, index, visit)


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
            status, content = engines_answer(item.run, item.outcome, code, answer)
            responses.append(msgspec.Raw(content) if isinstance(content, bytes) else content)
            statuses.append(status)
        else:
            responses.append(next(theirs))
    return responses, min(statuses, key=lambda status: _WORST_FIRST.index(status.partition(";")[0]))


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
