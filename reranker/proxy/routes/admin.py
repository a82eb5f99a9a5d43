"""The operator's port: health, readiness, metrics and reloads.

Probes and scrapes need no credentials. Only an operator may reload, or read what can name a group.
"""

import asyncio
import hmac
import os
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST
from prometheus_client.core import GaugeMetricFamily

from reranker.proxy.service import Service

Reload = Callable[[], Awaitable[str | None]]  # returns the problem, if there is one

TOKEN_VARIABLE = "EVENRANK_ADMIN_TOKEN"
HOW_TO_BE_AN_OPERATOR = (
    f"Call from the proxy's own machine, or set {TOKEN_VARIABLE} for the proxy and "
    "send it as `Authorization: Bearer TOKEN`."
)
# A gateway or a browser on this machine sends these, on behalf of someone else.
_SENT_FOR_OTHERS = ("Forwarded", "X-Forwarded-For", "Origin")


def admin_app(service: Service, reload: Reload) -> web.Application:
    async def health(_: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def ready(request: web.Request) -> web.Response:
        catalog, asked = service.catalog, request.query.get("index")
        # Every replica would lose an index at once, and their other traffic must go on.
        is_ready = catalog.cluster_answers if asked is None else asked in catalog.ready
        report: dict[str, Any] = {"ready": is_ready}
        if is_operator(request):
            report["indices"] = {name: name in catalog.ready for name in catalog.indices}
            report["problems"] = [*catalog.problems.values()]
            report["models"] = {
                name: index.model and index.model.version for name, index in catalog.indices.items()
            }
        return web.json_response(report, status=200 if is_ready else 503)

    async def metrics(request: web.Request) -> web.Response:
        readiness = GaugeMetricFamily(
            "evenrank_index_ready", "1 if the index's searches can be reranked", labels=["index"]
        )
        for name in service.catalog.indices:
            readiness.add_metric([name], name in service.catalog.ready)
        text = await asyncio.to_thread(
            service.metrics.render,
            [readiness, *await service.ledgers.gauges()],
            name_groups=is_operator(request),
        )
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def ledger(request: web.Request) -> web.Response:
        _require_operator(request)
        return web.json_response(await service.ledgers.report(request.query.get("group")))

    async def reloaded(request: web.Request) -> web.Response:
        _require_operator(request)
        if problem := await reload():
            return web.json_response({"reloaded": False, "problem": problem}, status=400)
        return web.json_response({"reloaded": True})

    app = web.Application()
    app.add_routes(
        [
            web.get("/health", health),
            web.get("/ready", ready),
            web.get("/metrics", metrics),
            web.get("/ledger", ledger),
            web.post("/reload", reloaded),
        ]
    )
    return app


def is_operator(request: web.BaseRequest) -> bool:
    """Whoever holds the token, or calls from this machine."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    sent = request.headers.get("Authorization", "").encode(errors="surrogateescape")
    if token and hmac.compare_digest(sent, os.fsencode(f"Bearer {token}")):
        return True
    # Not all of 127.0.0.0/8: a service mesh brings outside callers in from 127.0.0.6.
    is_local = request.remote in ("127.0.0.1", "::1")
    return is_local and not any(name in request.headers for name in _SENT_FOR_OTHERS)


def _require_operator(request: web.Request) -> None:
    if not is_operator(request):
        raise web.HTTPForbidden(text=f"{HOW_TO_BE_AN_OPERATOR}\n")
