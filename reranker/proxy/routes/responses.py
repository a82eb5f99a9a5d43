"""Write a response that we assembled, laid out as the caller asked."""

import gzip
import re
from collections.abc import Mapping
from typing import Any

import msgspec
from aiohttp import web

from reranker.proxy.cluster.pool import Headers
from reranker.proxy.cluster.upstream import end_to_end
from reranker.proxy.protocol.outcomes import STATUS_HEADER
from reranker.proxy.protocol.wire import is_on
from reranker.proxy.routes.filter_path import filtered
from reranker.proxy.search.answers import ONE_LEVEL

WORTH_COMPRESSING = 1024
_ACCEPTS_GZIP = re.compile(r"gzip(?!\s*;\s*q=0(?![.\d]*[1-9]))")


def respond(
    request: web.BaseRequest,
    content: Any,
    status: str,
    *,
    code: int = 200,
    headers: Headers | None = None,
    params: Mapping[str, str] | None = None,
) -> web.Response:
    """`headers` are the engine's, so that its media type and product name reach the client."""
    if params and params.get("filter_path"):
        content = filtered(content, params["filter_path"])
    body = content if isinstance(content, bytes) else msgspec.json.encode(content)
    if params and is_on(params.get("pretty")):
        body = msgspec.json.format(body) + b"\n"
    headers = end_to_end(headers or {"Content-Type": "application/json"}, "Content-Length")
    headers[STATUS_HEADER] = status
    if len(body) > WORTH_COMPRESSING and _ACCEPTS_GZIP.search(
        request.headers.get("Accept-Encoding", "")
    ):
        body = gzip.compress(body, compresslevel=1)
        headers["Content-Encoding"] = "gzip"
    return web.Response(status=code, headers=headers, body=body)


def with_extensions(response: dict[str, Any], query_id: str | None, **ours: Any) -> dict[str, Any]:
    """Add to `ext`, beside whatever the engine's plugins put there."""
    if query_id:
        ours["ubi"] = {"query_id": query_id}
    theirs = ONE_LEVEL.decode(response["ext"]) if "ext" in response else {}
    return {**response, "ext": theirs | ours}
