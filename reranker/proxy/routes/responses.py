"""Write a response that we assembled, laid out as the caller asked."""

import asyncio
import gzip
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
from aiohttp import web

from reranker.impressions import UNREADABLE
from reranker.proxy.cluster.pool import Headers
from reranker.proxy.cluster.upstream import end_to_end
from reranker.proxy.protocol.body import off_loop
from reranker.proxy.protocol.outcomes import STATUS_HEADER
from reranker.proxy.protocol.wire import is_on
from reranker.proxy.routes.filter_path import filtered
from reranker.proxy.search.answers import ONE_LEVEL

WORTH_COMPRESSING = 1024
UNREAD_SECONDS = 60.0
_ACCEPTS_GZIP = re.compile(r"gzip(?!\s*;\s*q=0(?![.\d]*[1-9]))")  # named, and not with q=0


async def respond(
    request: web.BaseRequest,
    content: Any,
    status: str,
    *,
    code: int = 200,
    headers: Headers | None = None,
    params: Mapping[str, str] | None = None,
) -> web.Response:
    """`headers` are the engine's, so that its media type and product name reach the client."""
    body = content if isinstance(content, bytes) else msgspec.json.encode(content)
    if params and params.get("filter_path"):
        work = len(body) * (1 + params["filter_path"].count("**"))  # each is tried on every key
        kept = await off_loop(work, filtered, content, params["filter_path"])
        body = msgspec.json.encode(kept)
    if params and is_on(params.get("pretty")):
        with suppress(*UNREADABLE):  # a document with comments in it
            body = await off_loop(len(body), _indented, body)
    headers = _headers(headers, status)
    if len(body) > WORTH_COMPRESSING and _accepts_gzip(request):
        body = await off_loop(len(body), gzip.compress, body, 1)
        headers["Content-Encoding"] = "gzip"
    return web.Response(status=code, headers=headers, body=body)


async def begin_stream(
    request: web.BaseRequest, status: str, headers: Headers | None
) -> web.StreamResponse:
    """Send the head of a response that is too large to hold."""
    response = web.StreamResponse(headers=_headers(headers, status))
    if _accepts_gzip(request):
        response.enable_compression(web.ContentCoding.gzip)
    await response.prepare(request)
    return response


async def write(response: web.StreamResponse, data: bytes) -> None:
    """A caller who stops reading must not keep its place among `max_concurrent` for ever."""
    async with asyncio.timeout(UNREAD_SECONDS):
        await response.write(data)


@contextmanager
def cut_on_fault(request: web.BaseRequest) -> Iterator[None]:
    """Once the status is sent, only a broken connection tells the caller that a part is missing."""
    try:
        yield
    except Exception:
        if request.transport:
            request.transport.abort()


def with_extensions(response: dict[str, Any], query_id: str | None, **ours: Any) -> dict[str, Any]:
    """Add to `ext`, beside whatever the engine's plugins put there."""
    if query_id:
        ours["ubi"] = {"query_id": query_id}
    theirs = ONE_LEVEL.decode(response["ext"]) if "ext" in response else {}
    return {**response, "ext": theirs | ours}


def _headers(engines: Headers | None, status: str) -> Headers:
    headers = end_to_end(engines or {"Content-Type": "application/json"}, "Content-Length")
    headers[STATUS_HEADER] = status
    return headers


def _accepts_gzip(request: web.BaseRequest) -> bool:
    return bool(_ACCEPTS_GZIP.search(request.headers.get("Accept-Encoding", "")))


def _indented(body: bytes) -> bytes:
    return msgspec.json.format(body) + b"\n"
