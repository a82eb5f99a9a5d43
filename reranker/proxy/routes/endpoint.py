"""`POST /_evenrank/rerank/NAME`: candidates in, fair order out, with no call to the cluster."""

from functools import partial
from typing import Any
from urllib.parse import unquote

from aiohttp import web
from multidict import CIMultiDict

from reranker.proxy.cluster.upstream import KEY_HEADER, POLICY_HEADER
from reranker.proxy.protocol.body import check_size, off_loop, read_body, text_start
from reranker.proxy.protocol.outcomes import Refused, Skipped
from reranker.proxy.protocol.visit import Options, Visit, query_id_for
from reranker.proxy.routes.admin import HOW_TO_BE_AN_OPERATOR, is_operator
from reranker.proxy.routes.responses import respond
from reranker.proxy.search import given
from reranker.proxy.search.given import CALL, Call
from reranker.proxy.search.path import OwnPage, attempt, fall_back
from reranker.proxy.search.run import Page, Run
from reranker.proxy.service import Service

PREFIX = "/_evenrank/rerank/"
MAX_VALUES = 250_000  # parsing more would stop the worker for too long


async def rerank(service: Service, request: web.BaseRequest) -> web.Response:
    catalog, name = service.catalog, unquote(request.rel_url.raw_path.removeprefix(PREFIX))
    if (index := catalog.indices.get(name)) is None:
        raise Refused(404, "not_configured", "The settings have no [indices.NAME] of that name.")
    if request.method != "POST":
        raise Refused(405, "bad_request", "Send the candidates with POST.")
    # The order of ids that the caller chose would give away their groups.
    if index.settings.groups_from and not is_operator(request):
        message = f"With `groups_from`, only an operator may rerank. {HOW_TO_BE_AN_OPERATOR}"
        raise Refused(403, "forbidden", message)
    limit = service.max_search_bytes
    sent = await read_body(request, limit)
    try:
        text = await text_start(request, sent, limit)
        check_size(len(text), limit)
        call = await off_loop(len(text), _parse, text)
    except (ValueError, RecursionError, Skipped) as error:
        raise Refused(400, "bad_request", f"Cannot rerank: {error}") from error

    is_logged = index.logged and service.settings.log.rerank_endpoint
    visit = Visit(
        target=name,
        params={},
        body={"query": call.query or call.ids},
        headers=CIMultiDict(),
        key=request.headers.get(KEY_HEADER),
        policy=call.policy or request.headers.get(POLICY_HEADER),
        options=Options(call.query, call.draw, call.explain, call.policy, call.pin),
        ubi=call.ubi,
        query_id=query_id_for(call.ubi) if is_logged else None,
        brings_candidates=True,
    )
    run = await off_loop(len(text), Run.start, service, catalog, index, visit)
    content, status = await _answer(run, call)
    if visit.query_id:
        content["query_id"] = visit.query_id
    response = await respond(request, content, status)
    if index.has_choices:
        response.headers[POLICY_HEADER] = run.policy
    return response


def _parse(text: bytes) -> Call:
    if text.count(b",") > MAX_VALUES:
        message = f"A call may hold {MAX_VALUES:,} values. Send fewer candidates or features."
        raise Refused(413, "too_large", message)
    return CALL.decode(text)


async def _answer(run: Run, call: Call) -> tuple[dict[str, Any], str]:
    outcome = await attempt(run, partial(given.fair_page, call))
    if isinstance(outcome, Page):
        report = run.report(outcome.ranked)
        if run.ranker.settings.shadow:
            shadow = Skipped("shadow")
            return outcome.response | report | run.report(shadow), shadow.header
        return outcome.response | report, outcome.ranked.header
    ids = call.ids[call.start : call.start + call.size]
    shown = list(map(str, ids)) if run.visit.query_id else None
    window = await given.as_sent(call, run) if shown and outcome.reason == "control" else None
    outcome = fall_back(run, outcome, OwnPage(shown, call.start, window=window))
    return {"ids": ids, **run.report(outcome)}, outcome.header
