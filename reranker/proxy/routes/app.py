"""The port that applications use: route each request, and bound how many run at once."""

import re
from contextlib import suppress
from traceback import format_exc

from aiohttp import web

from reranker.config import DEFAULT_POLICY
from reranker.proxy.cluster.breaker import Throttled
from reranker.proxy.protocol import wire
from reranker.proxy.protocol.outcomes import Refused, Skipped
from reranker.proxy.routes import endpoint
from reranker.proxy.routes.multi import multi_search
from reranker.proxy.routes.relay import relay
from reranker.proxy.routes.responses import respond
from reranker.proxy.routes.single import search
from reranker.proxy.service import Service

_ALWAYS_SKIPPED = {"_search/scroll": "scroll", "_msearch/template": "template"}
# The engines' other ways to search. Only some name their indices in the path.
_OTHER_SEARCH = re.compile(
    r"/(?:(?P<target>[^_/][^/]*|_all)/)?(?:_async_search|_knn_search|_fleet/_fleet_search)/?"
    r"|/(?:_query|_query/async|_sql|_application/search_application/[^/]+/_search)/?"
    r"|/_plugins/(?:_asynchronous_search|_sql|_ppl)/?"
)


class App:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._under_way = 0

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        service = self._service
        self._under_way += 1
        try:
            if self._under_way > service.settings.server.max_concurrent:
                raise Refused(
                    429, "too_many_requests", "The proxy is at `max_concurrent`. Try again."
                )
            return await self._route(request)
        except Refused as refusal:
            return await self._refuse(request, refusal, str(refusal.__cause__ or ""))
        except Exception:
            fault = Refused(500, "internal_error", "The proxy failed. Its log has the cause.")
            return await self._refuse(request, fault, format_exc())
        finally:
            self._under_way -= 1

    async def _refuse(self, request: web.BaseRequest, refusal: Refused, cause: str) -> web.Response:
        self._service.metrics.refusals(refusal.kind).inc()
        if cause and refusal.code >= 500:
            self._service.report("", refusal.kind, cause)
        # Elasticsearch's clients check the product only on success, so this needs no header.
        response = await respond(request, refusal.body, refusal.header, code=refusal.code)
        if isinstance(refusal, Throttled) and refusal.retry_after:
            response.headers["Retry-After"] = refusal.retry_after
        if refusal.code == 408:
            response.force_close()
        return response

    async def _route(self, request: web.BaseRequest) -> web.StreamResponse:
        service, path = self._service, request.rel_url.raw_path
        if request.method == "CONNECT" or not path.startswith("/"):
            raise Refused(400, "bad_request", "The request's target must be a path.")
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if path.startswith(endpoint.PREFIX):
            return await endpoint.rerank(service, request)
        route = wire.search_route(path) if request.method in ("GET", "POST") else None
        if route is None:
            if request.method in ("GET", "POST") and (other := _OTHER_SEARCH.fullmatch(path)):
                return await self._skip_other_search(request, other["target"])
            return await relay(service.upstream, request)
        if reason := _ALWAYS_SKIPPED.get(route.endpoint):
            return await relay(service.upstream, request, status=Skipped(reason).header)
        handler = multi_search if route.endpoint == "_msearch" else search
        return await handler(service, request, route)

    async def _skip_other_search(
        self, request: web.BaseRequest, target: str | None
    ) -> web.StreamResponse:
        service, skipped = self._service, Skipped("other_api")
        with suppress(Skipped):
            index = (await service.catalog.reached_by(target)).name if target else ""
            service.metrics.count(index, DEFAULT_POLICY, skipped.status, skipped.reason)
        return await relay(service.upstream, request, status=skipped.header)
