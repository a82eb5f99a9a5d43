"""What `_search` and each item of `_msearch` share: try for a fair page, else use the engine's."""

from contextlib import suppress
from typing import Any

import msgspec

from reranker.impressions import UNREADABLE
from reranker.proxy.indices.catalog import Catalog
from reranker.proxy.indices.fair_index import FairIndex, Ranked
from reranker.proxy.protocol.outcomes import Degraded, NotReranked, Refused, Skipped
from reranker.proxy.protocol.visit import Visit
from reranker.proxy.routes.responses import with_extensions
from reranker.proxy.search.answers import ONE_LEVEL
from reranker.proxy.search.flow import FairPage, FairSearch
from reranker.proxy.search.window import object_id
from reranker.proxy.service import Service


async def fair_page(
    service: Service, catalog: Catalog, index: FairIndex, visit: Visit
) -> FairPage | NotReranked:
    """`catalog` is the one that `index` came from: a reload may since have replaced it."""
    if index.settings.shadow:
        return Skipped("shadow")
    if not (index.reorders or index.logged):
        return Skipped("no_constraint")
    search = FairSearch(service.upstream, catalog, index, visit)
    try:
        page = await search.page()
    except NotReranked as outcome:
        # The engine's own errors are the caller's to see, whatever the operator chose.
        if isinstance(outcome, Degraded) and outcome.reason != "engine_error":
            fail_if_strict(service, index, outcome)
        return outcome
    report = index.report(page.ranked, search.explain)
    page.response = with_extensions(page.response, visit.query_id, evenrank=report)
    shown = _shown(page.response, visit) if page.shown is None and index.logged else page.shown
    service.record(index, visit, page.ranked, shown, search.seconds)
    return page


def engine_page(
    service: Service,
    catalog: Catalog,
    index: FairIndex,
    visit: Visit,
    outcome: NotReranked,
    code: int,
    body: bytes,
) -> tuple[NotReranked, Any]:
    """Account for the engine's own answer. Return the status and the content to send."""
    if code != 200:
        outcome = Skipped("engine_error")
    elif isinstance(outcome, Degraded):
        fail_if_strict(service, index, outcome)
    content: Any = body
    shown = None
    if code == 200 and visit.query_id:
        with suppress(*UNREADABLE):  # not JSON, or a document with comments in it
            response = ONE_LEVEL.decode(body)
            shown = _shown(response, visit) if index.logged else None
            content = with_extensions(response, visit.query_id)
    if outcome.reason == "shadow":
        service.in_background(
            _shadow(service, FairSearch(service.upstream, catalog, index, visit), shown)
        )
    else:
        service.record(index, visit, outcome, shown or None, {})
    return outcome, content


def fail_if_strict(service: Service, index: FairIndex, outcome: Degraded) -> None:
    if service.settings.server.on_error == "fail":
        service.metrics.count(index.name, outcome.status, outcome.reason)
        service.report(index.name, outcome.reason, outcome.detail)
        message = f"The search could not be ranked fairly ({outcome.reason})."
        raise Refused(503, "not_fair", message, outcome.header)


async def _shadow(service: Service, search: FairSearch, shown: list[str] | None) -> None:
    index, visit = search.index, search.visit
    outcome: Ranked | NotReranked
    try:
        outcome = await search.ranking()
    except NotReranked as reason:
        outcome = reason
    except Refused as refusal:
        outcome = Degraded(refusal.kind, str(refusal))
    if shown is None and isinstance(outcome, Ranked) and outcome.ids:
        shown = outcome.ids[visit.count("from", 0) :][: visit.count("size", 10)]
    service.record(index, visit, outcome, shown, search.seconds)


class _Shown(msgspec.Struct):
    _id: str
    _source: msgspec.Raw = msgspec.Raw(b"null")


def _shown(response: dict[str, Any], visit: Visit) -> list[str] | None:
    """The ids in a response that the engine paged, or None if it does not hold them."""
    try:
        hits = ONE_LEVEL.decode(msgspec.json.encode(response["hits"]))["hits"]
        page = msgspec.json.decode(hits, type=list[_Shown])
        if not (field := visit.id_field):
            return [hit._id for hit in page]
        return [object_id(hit._id, msgspec.json.decode(hit._source), field) for hit in page]
    except (KeyError, *UNREADABLE):
        return None
