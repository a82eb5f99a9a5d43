"""Pass a request to the cluster and its answer back, holding neither in memory."""

from aiohttp import web

from reranker.proxy.cluster.upstream import Upstream, caller_headers, end_to_end
from reranker.proxy.protocol.outcomes import STATUS_HEADER


async def relay(
    upstream: Upstream,
    request: web.BaseRequest,
    *,
    body: bytes | None = None,
    status: str | None = None,
) -> web.StreamResponse:
    """`body` is that of a search that was already read; such a request is safe to repeat."""
    has_body = request.body_exists
    answer = await upstream.open(
        request.method,
        request.rel_url.raw_path_qs,
        caller_headers(request),
        (request.content if body is None else body) if has_body else None,
        read_only=body is not None or (not has_body and request.method in ("GET", "HEAD")),
    )
    async with answer:
        response = web.StreamResponse(status=answer.status, headers=end_to_end(answer.headers))
        if status:
            response.headers[STATUS_HEADER] = status
        try:
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                await response.write(chunk)
        except Exception:
            # The status is already sent; only a broken connection tells the caller of the cut.
            if request.transport:
                request.transport.abort()
        return response
