"""`_msearch`: rerank each item on its own, since the engine gives no named scores there.

A batch is answered a few items at a time, and a long answer is streamed, so memory is bounded.
"""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import msgspec
from aiohttp import web
from multidict import CIMultiDict

from reranker.impressions import UNREADABLE
from reranker.proxy.cluster.pool import Headers, Reply
from reranker.proxy.cluster.upstream import address
from reranker.proxy.protocol import wire
from reranker.proxy.protocol.body import off_loop, read_start
from reranker.proxy.protocol.outcomes import Degraded, NotReranked, Refused, Skipped
from reranker.proxy.protocol.visit import Visit
from reranker.proxy.routes.batch import (
    LAYOUT,
    Item,
    ItemStatus,
    prepare,
    read_batch,
    without_our_keys,
)
from reranker.proxy.routes.filter_path import filtered
from reranker.proxy.routes.relay import relay
from reranker.proxy.routes.responses import begin_stream, cut_on_fault, respond, write
from reranker.proxy.routes.searching import engines_answer, fair_answer, pass_on
from reranker.proxy.search.path import attempt
from reranker.proxy.search.run import Page
from reranker.proxy.service import Service

AT_ONCE = 8
PART_ITEMS = 16
PART_HITS = 2000  # a part ends with the item that takes it to this many
HELD_BYTES = 8 << 20  # a longer answer is streamed
_WORST_FIRST = ("degraded", "closest", "skipped", "single_group", "fair", "already_fair")
Outcome = Page | NotReranked | None  # None for a search that is not ours


class _Responses(msgspec.Struct):
    responses: list[msgspec.Raw]


class _Rejected(Refused):
    """The engine turned down a part as a whole."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply.code, "engine_error", reply.body[:1000].decode(errors="replace"))
        self.reply = reply


async def multi_search(
    service: Service, request: web.BaseRequest, route: wire.Route
) -> web.StreamResponse:
    started = time.perf_counter()
    sent = await read_start(request, service.max_search_bytes)
    try:
        batch, items = await read_batch(service, request, route, sent)
    except Skipped as skipped:
        plain = await without_our_keys(request, sent, service.max_search_bytes)
        upstream, status = service.upstream, skipped.header
        return await relay(upstream, request, body=plain or sent, status=status, as_sent=not plain)
    answer = _MultiAnswer(service, request, batch, deque(items), started)
    items.clear()  # so that each item is freed once it is answered
    try:
        return await answer.send()
    except _Rejected as rejection:
        reply, status = rejection.reply, Skipped("engine_error").header
        return await respond(request, reply.body, status, code=reply.code, headers=reply.headers)


class _MultiAnswer:
    """A part's responses are kept as text: JSON objects with commas between them."""

    def __init__(
        self,
        service: Service,
        request: web.BaseRequest,
        batch: Visit,
        waiting: deque[Item],
        started: float,
    ) -> None:
        self._service, self._request, self._batch = service, request, batch
        self._waiting, self._started = waiting, started
        self._statuses: list[str] = []
        self._headers: Headers | None = None  # the engine's

    async def send(self) -> web.StreamResponse:
        held, size = [], 0
        while self._waiting and size < HELD_BYTES:
            held.append(await self._answer(self._next_part()))
            size += len(held[-1])
        responses = b",".join(filter(None, held))
        held.clear()
        if self._waiting:
            return await self._stream(responses)
        # `filter_path` may have removed either field.
        fields = [self._took(), b'"responses":[%s]' % responses if responses else b""]
        body = b"{%s}" % b",".join(filter(None, fields))
        pretty = {"pretty": self._batch.params.get("pretty", "false")}
        return await respond(
            self._request, body, self._worst(), headers=self._headers, params=pretty
        )

    async def _stream(self, start: bytes) -> web.StreamResponse:
        """The head goes out now, so later trouble can only be told item by item."""
        stream = await begin_stream(self._request, self._worst(), self._headers)
        with cut_on_fault(self._request):
            await write(stream, b'{"responses":[' + start)
            while self._waiting:
                part = self._next_part()
                try:
                    responses = await self._answer(part)
                except Refused as refusal:
                    responses = await self._laid_out([refusal.body] * len(part))
                if responses:
                    await write(stream, b"," + responses)
            took = self._took()
            await write(stream, b"],%s}" % took if took else b"]}")
        return stream

    def _next_part(self) -> list[Item]:
        part: list[Item] = []
        hits = 0
        while self._waiting and len(part) < PART_ITEMS and hits < PART_HITS:
            part.append(self._waiting.popleft())
            hits += part[-1].hits
        return part

    async def _answer(self, part: list[Item]) -> bytes:
        for item in part:
            await prepare(self._service, self._batch, item)
        tried = list(zip(part, await _rerank(part), strict=True))
        # What is left goes as one batch, so that its errors have the engine's own shape.
        rest = [item for item, outcome in tried if not isinstance(outcome, Page)]
        theirs, started = [], time.perf_counter()
        if rest:
            body = await self._ask_engine(rest, wire.without(self._batch.params, LAYOUT))
            try:
                theirs = msgspec.json.decode(body, type=_Responses).responses
            except UNREADABLE:  # a document with comments in it, so the engine must lay them out
                self._statuses.append(Degraded("unreadable_json").header)
                body = await self._ask_engine(part, self._batch.params)
                return _inside_the_list(body)
        answers, seconds = iter(theirs), time.perf_counter() - started
        return await self._laid_out([self._response(*each, answers, seconds) for each in tried])

    async def _ask_engine(self, items: list[Item], params: dict[str, str]) -> bytes:
        async def send(bodies: list[bytes]) -> Reply:
            pairs = zip(items, bodies, strict=True)
            lines = b"".join(b"%s\n%s\n" % (item.header or b"{}", body) for item, body in pairs)
            path, method = address(self._request.rel_url.raw_path, params), self._request.method
            return await self._service.upstream.search(path, self._batch.headers, lines, method)

        reply, _ = await pass_on(send, [item.body for item in items])
        if reply.code != 200:
            raise _Rejected(reply)
        self._headers = reply.headers
        return reply.body

    def _response(
        self, item: Item, outcome: Outcome, theirs: Iterator[msgspec.Raw], seconds: float
    ) -> Any:
        if not (item.run and outcome):
            return next(theirs)
        if isinstance(outcome, Page):
            self._statuses.append(outcome.ranked.header)
            self._headers = self._headers or outcome.headers
            return {**fair_answer(item.run, outcome), "status": 200}
        answer = bytes(next(theirs))
        reply = Reply(msgspec.json.decode(answer, type=ItemStatus).status, CIMultiDict(), answer)
        status, content = engines_answer(item.run, outcome, reply, seconds)
        self._statuses.append(status)
        return msgspec.Raw(content) if isinstance(content, bytes) else content

    async def _laid_out(self, responses: list[Any]) -> bytes:
        text = msgspec.json.encode(responses)
        if filter_path := self._batch.params.get("filter_path"):
            kept = await off_loop(len(text), filtered, {"responses": responses}, filter_path)
            text = msgspec.json.encode(kept.get("responses", []))
        return _inside_the_list(text)

    def _took(self) -> bytes:
        """`"took":N`, or nothing if `filter_path` removes it."""
        took = {"took": int((time.perf_counter() - self._started) * 1000)}
        return msgspec.json.encode(filtered(took, self._batch.params.get("filter_path", "")))[1:-1]

    def _worst(self) -> str:
        return min(
            self._statuses,
            key=lambda status: _WORST_FIRST.index(status.partition(";")[0]),
            default=Skipped("not_configured").header,
        )


def _inside_the_list(text: bytes) -> bytes:
    return text[text.find(b"[") + 1 : text.rfind(b"]")] if b"[" in text else b""


async def _rerank(items: list[Item]) -> list[Outcome]:
    outcomes: list[Outcome] = [None] * len(items)
    waiting = deque(enumerate(items))

    async def work() -> None:
        try:
            while waiting:
                at, item = waiting.popleft()
                if item.run:
                    outcomes[at] = await attempt(item.run)
        finally:
            waiting.clear()  # after a refusal, such as a 429, start no more

    await asyncio.gather(*(work() for _ in range(min(AT_ONCE, len(items)))))
    return outcomes
