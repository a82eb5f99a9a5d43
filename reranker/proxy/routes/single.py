"""`_search` and `_search/template`."""

import re
import time
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import web

from reranker.config import DEFAULT_POLICY
from reranker.impressions import UNREADABLE
from reranker.proxy.cluster.pool import Headers, Reply
from reranker.proxy.cluster.upstream import (
    KEY_HEADER,
    POLICY_HEADER,
    Upstream,
    address,
    caller_headers,
)
from reranker.proxy.protocol import wire
from reranker.proxy.protocol.body import check_size, off_loop, read_body, read_start, text_start
from reranker.proxy.protocol.outcomes import Skipped
from reranker.proxy.protocol.visit import Visit
from reranker.proxy.routes.filter_path import MAX_FILTERS
from reranker.proxy.routes.relay import relay
from reranker.proxy.routes.responses import respond, with_extensions
from reranker.proxy.routes.searching import (
    engines_answer,
    fair_answer,
    index_of,
    pass_on,
    start,
    without_extension,
)
from reranker.proxy.search.answers import ONE_LEVEL
from reranker.proxy.search.path import OwnPage, attempt, fall_back
from reranker.proxy.search.run import Page, Run
from reranker.proxy.service import Service

LARGE_PAGE = 500  # more hits than this are an export, not something that a visitor sees
_OF_CONCERN = re.compile(rb'"(pit|evenrank|ubi)"\s*:\s*\{')
_TEMPLATE_KEYS = frozenset({"id", "source", "params"})
_TEMPLATE_PARAMS = frozenset(
    {"routing", "preference", "search_type", "typed_keys", "rest_total_hits_as_int"}
    | {"ignore_unavailable", "allow_no_indices", "expand_wildcards", "filter_path", "pretty"}
)


async def search(
    service: Service, request: web.BaseRequest, route: wire.Route
) -> web.StreamResponse:
    catalog, limit = service.catalog, service.max_search_bytes
    try:
        await catalog.reached_by(route.target)
        sent = await read_body(request, limit)
    except Skipped as skipped:
        sent = await read_start(request, limit)
        if not await text_of_concern(request, sent, limit):
            return await relay(service.upstream, request, body=sent, status=skipped.header)
    try:
        text = await text_start(request, sent, limit)
        check_size(len(text), limit)
        params, text, headers = unpack(request, text)
        body = await off_loop(len(text), wire.parse_object, text)
        if route.endpoint == "_search/template":
            body = await _rendered(service, params, body, headers)
        visit = visit_of(request, route.target, params, body, headers)
    except Skipped as skipped:
        with suppress(Skipped):
            index = await catalog.reached_by(route.target)
            service.metrics.count(index.name, DEFAULT_POLICY, skipped.status, skipped.reason)
        return await relay(service.upstream, request, body=sent, status=skipped.header)
    try:
        index = await index_of(service, catalog, visit)
    except Skipped as skipped:
        return await _answer_other_index(service.upstream, request, visit, skipped)

    run = await off_loop(len(text), start, service, catalog, index, visit)
    response = await _answer(run, request, sent)
    if index.has_choices and not response.prepared:
        response.headers[POLICY_HEADER] = run.policy
    return response


async def _answer(run: Run, request: web.BaseRequest, sent: bytes) -> web.StreamResponse:
    service, visit = run.service, run.visit
    outcome = await attempt(run)
    if isinstance(outcome, Page):
        content, status = fair_answer(run, outcome), outcome.ranked.header
        return await respond(request, content, status, headers=outcome.headers, params=visit.params)
    is_export = (visit.count("size", 0) or 0) > LARGE_PAGE
    if is_export and isinstance(outcome, Skipped) and not visit.has_extensions:
        fall_back(run, outcome, OwnPage(None, 0))
        return await relay(service.upstream, request, body=sent, status=outcome.header)
    started = time.perf_counter()
    reply = await _ask_as_sent(service.upstream, request, visit, sent)
    status, content = engines_answer(run, outcome, reply, time.perf_counter() - started)
    return await _respond_as_engine(request, visit, reply, content, status)


async def _answer_other_index(
    upstream: Upstream, request: web.BaseRequest, visit: Visit, skipped: Skipped
) -> web.StreamResponse:
    """The engine's answer. Where no UBI plugin gives it a query id, we do."""

    async def send(bodies: list[bytes]) -> Reply:
        path = address(visit.path, visit.params)
        return await upstream.search(path, visit.headers, bodies[0], request.method)

    reply, lost_ubi = await pass_on(send, [without_extension(visit.body, "evenrank")])
    content: Any = reply.body
    if lost_ubi and reply.code == 200:
        query_id = visit.with_extensions_read(logged=False).query_id
        with suppress(*UNREADABLE):
            content = with_extensions(ONE_LEVEL.decode(content), query_id)
    return await _respond_as_engine(request, visit, reply, content, skipped.header)


async def _respond_as_engine(
    request: web.BaseRequest, visit: Visit, reply: Reply, content: Any, status: str
) -> web.Response:
    """The engine's own bytes are laid out already, and what we have added to is not."""
    layout = None if isinstance(content, bytes) else visit.params
    return await respond(
        request, content, status, code=reply.code, headers=reply.headers, params=layout
    )


async def text_of_concern(request: web.BaseRequest, sent: bytes, limit: int) -> bytes | None:
    """The text of a body that would pass through, if it may hold a point in time or our keys."""
    with suppress(Skipped):
        text = await text_start(request, sent, limit)
        if max(len(sent), len(text)) <= limit and await is_of_concern(text):
            return text
    return None


async def is_of_concern(text: bytes) -> bool:
    if len(text) > wire.MAX_PARSED_BYTES:
        return False
    return bool(await off_loop(len(text), _OF_CONCERN.search, text))


def visit_of(
    request: web.BaseRequest,
    target: str,
    params: dict[str, str],
    body: dict[str, Any],
    headers: Headers,
) -> Visit:
    key, policy = request.headers.get(KEY_HEADER), request.headers.get(POLICY_HEADER)
    return Visit(target, params, body, headers, key, policy)


def unpack(request: web.BaseRequest, text: bytes) -> tuple[dict[str, str], bytes, Headers]:
    """A search's parameters and text, and the headers with which to send JSON of our own."""
    params = wire.parse_params(request.rel_url.raw_query_string)
    headers = caller_headers(request, "Content-Length", "Content-Encoding", "Accept-Encoding")
    accept, kind = headers.get("Accept", ""), headers.get("Content-Type", "")
    if not text and "source" in params:
        text, kind = params.pop("source").encode(), params.pop("source_content_type", "")
    elif not text:
        # Elasticsearch wants its versioned media type in both headers or in neither.
        kind = accept if accept.startswith("application/vnd.") else "application/json"
    if not wire.JSON_TYPE.match(kind) or wire.OTHER_FORMAT.search(params.get("format", accept)):
        raise Skipped("media_type")
    if params.get("filter_path", "").count(",") >= MAX_FILTERS:
        raise Skipped("too_complex")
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
