"""`_msearch`: rerank each item on its own, since the engine gives no named scores there."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import msgspec
from aiohttp import web

from reranker.proxy import wire
from reranker.proxy.fair_index import FairIndex
from reranker.proxy.flow import FairPage
from reranker.proxy.outcomes import NotReranked, Refused, Skipped
from reranker.proxy.relay import relay
from reranker.proxy.responses import respond
from reranker.proxy.searching import engine_page, fair_page
from reranker.proxy.service import Service
from reranker.proxy.single import unpack
from reranker.proxy.upstream import Headers, address
from reranker.proxy.visit import Visit
from reranker.proxy.window import ONE_LEVEL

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
    outcome: FairPage | NotReranked | None = None
    index: FairIndex | None = None
    visit: Visit | None = None


class _Responses(msgspec.Struct):
    responses: list[msgspec.Raw]


async def multi_search(
    service: Service, request: web.BaseRequest, route: wire.Route
) -> web.StreamResponse:
    started, limit = time.perf_counter(), service.settings.server.max_search_mb << 20
    sent = await wire.read_body(request, limit)
    try:
        params, text, headers = unpack(request, sent, limit)
        if not params.keys() <= _BATCH_PARAMS:
            raise Skipped("unknown_parameter")
        items = _split(text)
        base = Visit(route.target, params, {}, headers, request.headers.get("X-Evenrank-Key"))
        for item in items:
            await _read(service, item, base)
        if not any(item.visit for item in items):
            raise next(item.outcome for item in items if isinstance(item.outcome, Skipped))
    except Skipped as outcome:
        return await relay(service.upstream, request, body=sent, status=outcome.header)

    waiting = iter(items)

    async def work() -> None:
        for item in waiting:
            if item.index and item.visit:
                item.outcome = await fair_page(service, item.index, item.visit)

    await asyncio.gather(*(work() for _ in range(min(AT_ONCE, len(items)))))

    # What is left goes as one batch, so that its errors have the engine's own shape.
    rest = [item for item in items if not isinstance(item.outcome, FairPage)]
    theirs: list[msgspec.Raw] = []
    if rest:
        batch = b"".join(b"%s\n%s\n" % (item.header or b"{}", item.body) for item in rest)
        plain = {name: value for name, value in params.items() if name not in _LAYOUT}
        reply = await service.upstream.search(
            address(request.rel_url.raw_path, plain), headers, batch
        )
        if reply.code != 200:
            status = Skipped("engine_error").header
            return respond(request, reply.body, status, code=reply.code, headers=reply.headers)
        try:
            theirs = msgspec.json.decode(reply.body, type=_Responses).responses
        except msgspec.DecodeError:  # a document with comments in it: only the engine can answer
            batch = b"".join(b"%s\n%s\n" % (item.header or b"{}", item.body) for item in items)
            reply = await service.upstream.search(
                address(request.rel_url.raw_path, params), headers, batch
            )
            return respond(
                request,
                reply.body,
                "degraded; reason=unreadable_json",
                code=reply.code,
                headers=reply.headers,
            )
    responses, statuses, answers = [], [], iter(theirs)
    for item in items:
        if isinstance(item.outcome, FairPage):
            responses.append({**item.outcome.response, "status": 200})
            statuses.append(item.outcome.ranked.header)
            engine_headers = item.outcome.headers
            continue
        answer: Any = next(answers)
        engine_headers = reply.headers
        if item.index and item.visit and item.outcome:
            code = msgspec.json.decode(ONE_LEVEL.decode(answer)["status"])
            outcome, content = engine_page(
                service, item.index, item.visit, item.outcome, code, bytes(answer)
            )
            statuses.append(outcome.header)
            answer = answer if isinstance(content, bytes) else content
        responses.append(answer)
    content = {"took": int((time.perf_counter() - started) * 1000), "responses": responses}
    worst = min(statuses, key=lambda header: _WORST_FIRST.index(header.partition(";")[0]))
    return respond(request, content, worst, headers=engine_headers, params=params)


def _split(text: bytes) -> list[Item]:
    if text.count(b"\n") > 2 * MAX_ITEMS + 1:
        raise Refused(413, "too_large", f"An _msearch may hold {MAX_ITEMS:,} searches. Split it.")
    *lines, unfinished = text.removeprefix(b"\n").split(b"\n")
    if unfinished or not lines:
        raise Skipped("unreadable_body")
    if len(lines) % 2 and lines[-1].strip():
        raise Skipped("unreadable_body")
    return [
        Item(header.strip(), body) for header, body in zip(lines[::2], lines[1::2], strict=False)
    ]


async def _read(service: Service, item: Item, base: Visit) -> None:
    """Turn an item into the `_search` that means the same, or note why it stays as it is."""
    try:
        header = wire.parse_object(item.header)
        named = _text(header.pop("index", None) or header.pop("indices", ""))
        target = quote(named, safe=",*") if named else base.target
        index = await service.catalog.reached_by(target)
        if not header.keys() <= _ITEM_PARAMS:
            raise Skipped("unknown_parameter")
        if not item.body.strip():
            raise Skipped("unreadable_body")
        params = {
            name: value for name, value in base.params.items() if name not in _ONLY_FOR_THE_BATCH
        }
        params |= {name: _text(value) for name, value in header.items()}
        visit = Visit(
            target, params, wire.parse_object(item.body), _as_json(base.headers), base.key
        )
    except Skipped as outcome:
        item.outcome = outcome
        return
    except UnicodeError:
        item.outcome = Skipped("unreadable_body")
        return
    visit.take_extensions(index.logged)
    if visit.has_extensions:
        item.body = wire.write_object(visit.body)
    item.index, item.visit = index, visit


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
