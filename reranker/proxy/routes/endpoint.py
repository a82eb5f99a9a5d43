"""`POST /_evenrank/rerank/NAME`: candidates in, fair order out, with no call to the cluster."""

import time
from typing import Annotated, Any
from urllib.parse import unquote

import msgspec
import numpy as np
from aiohttp import web
from multidict import CIMultiDict

from indexer.errors import EvenrankError
from reranker.config import MAX_WINDOW
from reranker.core.candidates import Candidates
from reranker.core.groups import Spellings
from reranker.engine.hits import transformed
from reranker.features import ENGINE_SCORE
from reranker.proxy.cluster.upstream import KEY_HEADER
from reranker.proxy.indices.fair_index import RELEVANCE, FairIndex
from reranker.proxy.protocol import wire
from reranker.proxy.protocol.outcomes import Refused, Skipped
from reranker.proxy.protocol.visit import Options, Ubi, Visit
from reranker.proxy.routes.responses import respond
from reranker.proxy.search.draw import choose_draw
from reranker.proxy.service import Service

PREFIX = "/_evenrank/rerank/"
Value = str | int | bool | None
Whole = Annotated[int, msgspec.Meta(ge=0)]


class Candidate(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    id: str | int
    score: float
    group: Value | list[Value] | dict[str, Value | list[Value]]
    features: dict[str, float | None] = {}


class Call(msgspec.Struct, forbid_unknown_fields=True):
    candidates: Annotated[list[Candidate], msgspec.Meta(max_length=MAX_WINDOW)]
    query: str = ""
    start: Whole = msgspec.field(name="from", default=0)
    size: Whole = MAX_WINDOW
    draw: str | int | None = None
    explain: bool = False
    ubi: Ubi = msgspec.field(default_factory=Ubi)


_CALL = msgspec.json.Decoder(Call)


async def rerank(service: Service, request: web.BaseRequest) -> web.Response:
    name = unquote(request.rel_url.raw_path.removeprefix(PREFIX))
    if (index := service.catalog.indices.get(name)) is None:
        raise Refused(404, "not_configured", "The settings have no [indices.NAME] of that name.")
    if request.method != "POST":
        raise Refused(405, "bad_request", "Send the candidates with POST.")
    server = service.settings.server
    limit = server.max_search_mb << 20
    sent = await wire.read_body(request, limit)
    started = time.perf_counter()
    try:
        call = _CALL.decode(wire.decompressed(sent, request.headers.get("Content-Encoding"), limit))
        ids = [candidate.id for candidate in call.candidates]
        if len(set(ids)) < len(ids):
            raise EvenrankError("Two candidates have the same id.")
        key = request.headers.get(KEY_HEADER)
        search = msgspec.json.encode(call.query or ids)
        draw = choose_draw(search, key, call.draw, server, time.time())
        ranked = index.rank(_candidates(index, call.candidates[: index.settings.window]), draw)
    except (ValueError, RecursionError, Skipped) as error:
        raise Refused(400, "bad_request", f"Cannot rerank: {error}") from error

    ranked.ids = [str(docno) for docno in ids[: index.settings.window]]
    order = [] if index.settings.shadow else ranked.order.tolist()
    page = [ids[at] for at in [*order, *range(len(order), len(ids))][call.start :][: call.size]]
    logged = index.logged and service.settings.log.rerank_endpoint
    visit = Visit(name, {}, {"from": call.start}, CIMultiDict(), key, Options(call.query), call.ubi)
    visit.take_extensions(logged)
    shown = list(map(str, page)) if logged else None
    service.record(index, visit, ranked, shown, {"rank": time.perf_counter() - started})

    content: dict[str, Any] = {"ids": page}
    content |= index.report(ranked, call.explain and index.settings.explain)
    if logged:
        content["query_id"] = visit.query_id
    if index.settings.shadow:
        shadow = Skipped("shadow")
        return respond(
            request, content | {"status": shadow.status, "reason": "shadow"}, shadow.header
        )
    return respond(request, content, ranked.header)


def _candidates(index: FairIndex, window: list[Candidate]) -> Candidates:
    """Errors name no feature or attribute, since this caller has shown no credentials."""
    scores = np.array([candidate.score for candidate in window], dtype=np.float64)
    features = {ENGINE_SCORE: scores}
    for name, definition in index.features.items():
        given_as = definition["field"] if name == RELEVANCE else name
        if not all(given_as in candidate.features for candidate in window):
            if name == RELEVANCE or name in index.model_features:
                raise EvenrankError(
                    "A candidate lacks one of the configured `features`. Send null for no value."
                )
            continue
        values = np.array([candidate.features[given_as] for candidate in window], dtype=np.float64)
        if "field" in definition:
            features[name] = transformed(values, definition.get("transform", "none"))
        else:
            features[name] = np.nan_to_num(values)  # a clause that does not match scores 0
    groups, attributes = {}, index.settings.groups
    for attribute in attributes:
        spellings, values_of_attribute = Spellings(), []
        for candidate in window:
            group = candidate.group
            if isinstance(group, dict) and attribute in group:
                group = group[attribute]
            elif isinstance(group, dict) or (group is not None and len(attributes) > 1):
                raise EvenrankError("`group` must be an object with every configured attribute.")
            values_of_attribute.append(spellings[group])
        groups[attribute] = values_of_attribute
    return Candidates(scores, groups, features)
