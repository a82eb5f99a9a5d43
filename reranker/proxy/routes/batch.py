"""The searches in an `_msearch` body: which are ours, and whether the caller may send them."""

import asyncio
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import msgspec
from aiohttp import web

from reranker.impressions import UNREADABLE
from reranker.proxy.cluster.pool import Headers
from reranker.proxy.protocol import wire
from reranker.proxy.protocol.body import SMALL_BYTES, check_size, off_loop, text_start
from reranker.proxy.protocol.outcomes import Refused, Skipped
from reranker.proxy.protocol.visit import Visit
from reranker.proxy.routes.searching import index_of, start, text_without, without_extension
from reranker.proxy.routes.single import is_of_concern, text_of_concern, unpack, visit_of
from reranker.proxy.search.run import Run
from reranker.proxy.service import Service

MAX_ITEMS = 10_000
LAYOUT = ("filter_path", "pretty")
_ONLY_FOR_THE_BATCH = (*LAYOUT, "max_concurrent_searches")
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
_SIZE = re.compile(rb'"size"\s*:\s*"?(\d{1,9})')


@dataclass(slots=True)
class Item:
    header: bytes
    body: bytes
    named: Any = None  # the indices that its header names
    may_be_ours: bool = False
    run: Run | None = None  # if it reaches a configured index
    has_extensions: bool = False  # though it reaches no configured index

    @property
    def hits(self) -> int:
        """Roughly how many hits and buckets it asks for."""
        return sum(map(int, _SIZE.findall(self.body, 0, SMALL_BYTES)))


class ItemStatus(msgspec.Struct):
    status: int = 200


class _Statuses(msgspec.Struct):
    responses: list[ItemStatus]


async def read_batch(
    service: Service, request: web.BaseRequest, route: wire.Route, sent: bytes
) -> tuple[Visit, list[Item]]:
    """What the items share, and the items. Raises `Skipped` if the batch should pass through.

    Parsed bodies are large, so most items are left for `prepare` to parse when their turn comes.
    """
    limit = service.max_search_bytes
    text = await text_start(request, sent, limit)
    params, text, headers = unpack(request, text)
    batch = visit_of(request, route.target, params, {}, headers)
    items, has_more = await off_loop(len(text), _split, text)
    reason = await _mark_ours(service, batch, items)
    if not any(item.may_be_ours for item in items):
        raise Skipped(reason)
    check_size(max(len(sent), len(text)), limit)
    if has_more and len(items) == MAX_ITEMS:
        raise Refused(413, "too_large", f"An _msearch may hold {MAX_ITEMS:,} searches. Split it.")
    if not params.keys() <= _BATCH_PARAMS:
        raise Skipped("unknown_parameter")
    if has_more:
        raise Skipped("unreadable_body")
    for item in items:
        reason = await prepare(service, batch, item) or reason
        if item.run or item.has_extensions:
            await _check_allowed(service, request, batch, items)
            return batch, items
    raise Skipped(reason)


async def without_our_keys(request: web.BaseRequest, sent: bytes, limit: int) -> bytes | None:
    """A batch that passes through, less what the engine would reject. None if it has no such."""
    if not (text := await text_of_concern(request, sent, limit)):
        return None

    def stripped() -> bytes:
        lines = text.split(b"\n", 2 * MAX_ITEMS + 1)
        return b"\n".join(text_without(line, "evenrank", "ubi") for line in lines)

    plain = await off_loop(len(text), stripped)
    return plain if plain != text else None


async def prepare(service: Service, batch: Visit, item: Item) -> str | None:
    """Give an item its run, once. Returns the reason if it turns out to have none."""
    if not item.may_be_ours or item.run or item.has_extensions:
        return None
    await asyncio.sleep(0)  # many small items are large work too
    try:
        item.run = await _as_run(service, batch, item)
    except Skipped as skipped:
        item.may_be_ours = item.has_extensions
        return skipped.reason
    return None


def _split(text: bytes) -> tuple[list[Item], bool]:
    """Up to `MAX_ITEMS` items, and whether anything follows them."""
    *lines, rest = text.removeprefix(b"\n").split(b"\n", 2 * MAX_ITEMS)
    items = [Item(head.strip(), body) for head, body in zip(lines[::2], lines[1::2], strict=False)]
    has_lone_header = len(lines) % 2 == 1 and bool(lines[-1].strip())
    return items, rest not in (b"", b"\n") or has_lone_header


async def _mark_ours(service: Service, batch: Visit, items: list[Item]) -> str:
    """Read the headers. Returns why the last item that is not ours is not."""
    reason = "unreadable_body"
    for item in items:
        await asyncio.sleep(0)
        try:
            header = await off_loop(len(item.header), wire.parse_object, item.header)
            item.named = header.get("index") or header.get("indices")
            if not await is_of_concern(item.body):
                await service.catalog.reached_by(_target(batch, item))
            item.may_be_ours = True
        except Skipped as skipped:
            reason = skipped.reason
    return reason


async def _as_run(service: Service, batch: Visit, item: Item) -> Run:
    if not item.body.strip():
        raise Skipped("unreadable_body")
    catalog, size = service.catalog, len(item.header) + len(item.body)
    header = await off_loop(size, wire.parse_object, item.header)
    if not header.pop("index", None):
        header.pop("indices", None)
    params = wire.without(batch.params, _ONLY_FOR_THE_BATCH)
    params |= {name: _text(value) for name, value in header.items()}
    body = await off_loop(size, wire.parse_object, item.body)
    headers = _as_json(batch.headers)
    visit = Visit(_target(batch, item), params, body, headers, batch.key, batch.policy)
    try:
        index = await index_of(service, catalog, visit)
        if not header.keys() <= _ITEM_PARAMS:
            raise Skipped("unknown_parameter")
    except Skipped:
        if "ext" in body:
            item.body = without_extension(body, "evenrank")
            item.has_extensions = True
        raise
    run = await off_loop(size, start, service, catalog, index, visit)
    if run.visit.has_extensions:
        item.body = wire.write_object(run.visit.body)
    return run


async def _check_allowed(
    service: Service, request: web.BaseRequest, batch: Visit, items: list[Item]
) -> None:
    """Our searches name each item's index in their URL, which the caller's own did not.

    A gateway may allow only the index in the URL, and count on the cluster to refuse others in the
    body. So first send the same URL and the same indices, with searches that match nothing.
    """
    if not any(item.may_be_ours and item.named for item in items):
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


def _target(batch: Visit, item: Item) -> str:
    return quote(_text(item.named), safe=",*", errors="replace") if item.named else batch.target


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
