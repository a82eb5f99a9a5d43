"""The operator's port, on loopback only: health, readiness, metrics and reloads."""

from collections.abc import Awaitable, Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from reranker.proxy.service import Service

Reload = Callable[[], Awaitable[str | None]]  # returns the problem, if there is one


def admin_app(service: Service, reload: Reload) -> web.Application:
    async def health(_: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def ready(_: web.Request) -> web.Response:
        catalog = service.catalog
        models = {name: i.model and i.model.version for name, i in catalog.indices.items()}
        report = {
            "ready": catalog.is_ready,
            "problems": [*catalog.problems.values()],
            "models": models,
        }
        return web.json_response(report, status=200 if catalog.is_ready else 503)

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(
            body=service.metrics.render(), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )

    async def reloaded(_: web.Request) -> web.Response:
        if problem := await reload():
            return web.json_response({"reloaded": False, "problem": problem}, status=400)
        return web.json_response({"reloaded": True})

    app = web.Application()
    app.add_routes(
        [
            web.get("/health", health),
            web.get("/ready", ready),
            web.get("/metrics", metrics),
            web.post("/reload", reloaded),
        ]
    )
    return app
