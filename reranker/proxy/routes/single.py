"""`_search` and `_search/template`."""

from typing import Any

import msgspec
from aiohttp import web

from reranker.proxy.cluster.pool import Headers, Reply
from reranker.proxy.cluster.upstream import KEY_HEADER, Upstream, address, caller_headers
from reranker.proxy.protocol import wire
from reranker.proxy.protocol.outcomes import Skipped
from reranker.proxy.protocol.visit import Visit
from reranker.proxy.routes.relay import relay
from reranker.proxy.routes.responses import respond
from reranker.proxy.routes.searching import FairAnswer, engines_answer, fair_answer
from reranker.proxy.search.answers import ONE_LEVEL
from reranker.proxy.search.path import Run
from reranker.proxy.service import Service

LARGE_PAGE = 500  # more hits than this are an export, not something that a visitor sees
_TEMPLATE_KEYS = frozenset({"id", "source", "params"})
_TEMPLATE_PARAMS = frozenset(
    {"routing", "preference", "search_type", "typed_keys", "rest_total_hits_as_int"}
    | {"ignore_unavailable", "allow_no_indices", "expand_wildcards", "filter_path", "pretty"}
)


async def search(
    service: Service, request: web.BaseRequest, route: wire.Route
) -> web.StreamResponse:
    catalog = service.catalog
    try:
        index = await catalog.reached_by(route.target)
    except Skipped as skipped:
        return await relay(service.upstream, request, status=skipped.header)
    limit = service.settings.server.max_search_mb << 20
    sent = await wire.read_body(request, limit)
    try:
        params, text, headers = unpack(request, sent, limit)
        body = wire.parse_object(text)
        if route.endpoint == "_search/template":
            body = await _rendered(service, params, body, headers)
    except Skipped as skipped:
        service.metrics.count(index.name, skipped.status, skipped.reason)
        return await relay(service.upstream, request, body=sent, status=skipped.header)

    visit = Visit(route.target, params, body, headers, request.headers.get(KEY_HEADER))
    visit.take_extensions(index.logged)
    run = Run(service, catalog, index, visit)
    outcome = await fair_answer(run)
    if isinstance(outcome, FairAnswer):
        return respond(
            request, outcome.response, outcome.status, headers=outcome.headers, params=params
        )
    is_export = (visit.count("size", 0) or 0) > LARGE_PAGE
    if is_export and isinstance(outcome, Skipped) and not visit.has_extensions:
        service.record(run.record.ended(outcome, None, 0))
        return await relay(service.upstream, request, body=sent, status=outcome.header)
    reply = await _ask_as_sent(service.upstream, request, visit, sent)
    status, content = engines_answer(run, outcome, reply.code, reply.body)
    layout = None if isinstance(content, bytes) else visit.params
    return respond(request, content, status, code=reply.code, headers=reply.headers, params=layout)


def unpack(
    request: web.BaseRequest, sent: bytes, limit: int
) -> tuple[dict[str, str], bytes, Headers]:
    """A search's parameters and text, and the headers with which to send JSON of our own."""
    params = wire.parse_params(request.rel_url.raw_query_string)
    headers = caller_headers(request, "Content-Length", "Content-Encoding", "Accept-Encoding")
    text = wire.decompressed(sent, request.headers.get("Content-Encoding"), limit)
    accept, kind = headers.get("Accept", ""), headers.get("Content-Type", "")
    if not text and "source" in params:
        text, kind = params.pop("source").encode(), params.pop("source_content_type", "")
    elif not text:
        # Elasticsearch wants its versioned media type in both headers or in neither.
        kind = accept if accept.startswith("application/vnd.") else "application/json"
    if not wire.JSON_TYPE.match(kind) or wire.OTHER_FORMAT.search(params.get("format", accept)):
        raise Skipped("media_type")
    headers["Content-Type"] = kind
    return params, text, headers


async def _rendered(
    service: Service, params: dict[str, str], template: dict[str, Any], headers: Headers
) -> dict[str, Any]:
    if not (template.keys() <= _TEMPLATE_KEYS and params.keys() <= _TEMPLATE_PARAMS):
        raise Skipped("template")
    try:
        reply = await service.upstream.search(
            "/_render/template", headers, msgspec.json.encode(template)
        )
        return wire.parse_object(bytes(ONE_LEVEL.decode(reply.body)["template_output"]))
    except (KeyError, ValueError):
        raise Skipped("template") from None


async def _ask_as_sent(
    upstream: Upstream, request: web.BaseRequest, visit: Visit, sent: bytes
) -> Reply:
    """Send the search as it came, by the same method, less what was meant for us."""
    if visit.has_extensions:
        path, headers = address(visit.path, visit.params), visit.headers
        sent = wire.write_object(visit.body)
    else:
        path = request.rel_url.raw_path_qs
        headers = caller_headers(request, "Accept-Encoding", "Content-Length")
    return await upstream.search(path, headers, sent, request.method)
