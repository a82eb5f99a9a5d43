"""`POST /_evenrank/rerank/NAME`: candidates in, fair order out, with no call to the cluster."""

from contextlib import nullcontext, suppress
from functools import partial
from typing import Any
from urllib.parse import unquote

from aiohttp import web
from multidict import CIMultiDict

from indexer.errors import EvenrankError
from reranker.proxy.cluster.upstream import POLICY_HEADER
from reranker.proxy.protocol.body import check_size, off_loop, read_body, text_start
from reranker.proxy.protocol.outcomes import Degraded, NotReranked, Refused, Skipped
from reranker.proxy.protocol.visit import Options
from reranker.proxy.routes.admin import HOW_TO_BE_AN_OPERATOR, is_operator
from reranker.proxy.routes.responses import respond
from reranker.proxy.routes.searching import fail_if_strict
from reranker.proxy.routes.single import visit_of
from reranker.proxy.search.given import CALL, Call, Given
from reranker.proxy.search.path import Run, fair_page
from reranker.proxy.service import Service

PREFIX = "/_evenrank/rerank/"
MOST_VALUES = 250_000  # parsing more would stop the worker for too long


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
    limit = service.most_search_bytes
    sent = await read_body(request, limit)
    try:
        text = await text_start(request, sent, limit)
        check_size(len(text), limit)
        call = await off_loop(len(text), _parse, text)
    except (ValueError, RecursionError, Skipped) as error:
        raise Refused(400, "bad_request", f"Cannot rerank: {error}") from error

    visit = visit_of(request, name, {}, {"query": call.query or call.ids}, CIMultiDict())
    visit.options = Options(call.query, call.draw, call.explain, call.policy, call.pin)
    visit.ubi = call.ubi
    visit.take_extensions(index.logged and service.settings.log.rerank_endpoint)
    run = await off_loop(len(text), Run, service, catalog, index, visit)
    run.breaker = nullcontext()  # it guards the cluster
    content, status = await _answer(run, call)
    if visit.query_id:
        content["query_id"] = visit.query_id
    response = await respond(request, content, status)
    if index.has_choices:
        response.headers[POLICY_HEADER] = run.record.policy
    return response


def _parse(text: bytes) -> Call:
    if text.count(b",") > MOST_VALUES:
        message = f"A call may hold {MOST_VALUES:,} values. Send fewer candidates or features."
        raise Refused(413, "too_large", message)
    return CALL.decode(text)


async def _answer(run: Run, call: Call) -> tuple[dict[str, Any], str]:
    try:
        page, report, status = await fair_page(run, partial(Given, call))
    except NotReranked as outcome:
        if outcome.reason == "cannot_rank":
            raise Refused(400, "bad_request", f"Cannot rerank: {outcome.detail}") from None
        if isinstance(outcome, Degraded):
            fail_if_strict(run, outcome)
        ids = call.ids[call.start : call.start + call.size]
        shown = list(map(str, ids)) if run.visit.query_id else None
        if outcome.reason == "control":
            with suppress(EvenrankError):
                run.record.engines_window = Given(call, run, run.record.ranker).candidates()
        run.service.record(run.record.ended(outcome, shown, call.start))
        return {"ids": ids, **run.report(outcome)}, outcome.header
    if run.record.ranker.settings.shadow:
        shadow = Skipped("shadow")
        return page.response | report | run.report(shadow), shadow.header
    return page.response | report, status
