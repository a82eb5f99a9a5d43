"""Pass a request to the cluster and its answer back, holding neither in memory if it is large."""

import re
from collections.abc import AsyncIterator

from aiohttp import web

from reranker.proxy.cluster.upstream import Upstream, caller_headers, end_to_end
from reranker.proxy.protocol.body import chunks_of, read_start
from reranker.proxy.protocol.outcomes import STATUS_HEADER, Refused
from reranker.proxy.routes.responses import cut_on_fault, write

REPEATABLE_BYTES = 1 << 20  # a read up to this size is kept, in case its node does not answer
SIGNABLE_BYTES = 100 << 20  # the most that any AWS domain accepts
_READ_BY_POST = re.compile(
    r"(/[^_/][^/]*|/_all)?/_(search|msearch|count|mget|field_caps)(/template)?/?"
)


async def relay(
    upstream: Upstream,
    request: web.BaseRequest,
    *,
    body: bytes | None = None,
    status: str | None = None,
    as_sent: bool = True,
) -> web.StreamResponse:
    """`body` is what was already read of the request's body; or, if not `as_sent`, a new one."""
    is_read = _is_read(request)
    content = await _content(upstream, request, body, is_read) if request.body_exists else None
    answer = await upstream.open(
        request.method,
        request.rel_url.raw_path_qs,
        caller_headers(request, *(() if as_sent else ("Content-Length", "Content-Encoding"))),
        content,
        read_only=is_read and not isinstance(content, AsyncIterator),
    )
    async with answer:
        response = web.StreamResponse(status=answer.status, headers=end_to_end(answer.headers))
        if status:
            response.headers[STATUS_HEADER] = status
        with cut_on_fault(request):
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                await write(response, chunk)
        return response


def _is_read(request: web.BaseRequest) -> bool:
    """Whether sending it twice does no harm. A scroll would skip a batch of hits."""
    path = request.rel_url.raw_path
    if request.method in ("GET", "HEAD"):
        return not path.startswith("/_search/scroll")
    return request.method == "POST" and bool(_READ_BY_POST.fullmatch(path))


async def _content(
    upstream: Upstream, request: web.BaseRequest, start: bytes | None, is_read: bool
) -> bytes | AsyncIterator[bytes]:
    """The whole body, where it must be signed or may be repeated; otherwise a stream."""
    start = start or b""
    if upstream.aws:
        start += await read_start(request, SIGNABLE_BYTES)
        if len(start) > SIGNABLE_BYTES:
            raise Refused(413, "too_large", "AWS accepts no request over 100 MB. Split it.")
    elif is_read and not start:
        start = await read_start(request, REPEATABLE_BYTES)
    if request.content.at_eof():
        return start

    async def stream() -> AsyncIterator[bytes]:
        yield start
        async for chunk in chunks_of(request):
            yield chunk

    return stream()
