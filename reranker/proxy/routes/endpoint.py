"""`POST /_evenrank/rerank/NAME`: candidates in, fair order out, with no call to the cluster."""

from functools import partial
from typing import Annotated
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
from reranker.proxy.indices.ranker import RELEVANCE, Gathered, Ranked, Ranker
from reranker.proxy.protocol import wire
from reranker.proxy.protocol.outcomes import Degraded, Refused, Skipped
from reranker.proxy.protocol.visit import Options, Ubi, Visit
from reranker.proxy.routes.responses import respond
from reranker.proxy.search.path import Page, Run, fair_page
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
    catalog = service.catalog
    if (index := catalog.indices.get(name)) is None:
        raise Refused(404, "not_configured", "The settings have no [indices.NAME] of that name.")
    if request.method != "POST":
        raise Refused(405, "bad_request", "Send the candidates with POST.")
    limit = service.settings.server.max_search_mb << 20
    sent = await wire.read_body(request, limit)
    try:
        call = _CALL.decode(wire.decompressed(sent, request.headers.get("Content-Encoding"), limit))
    except (ValueError, RecursionError, Skipped) as error:
        raise Refused(400, "bad_request", f"Cannot rerank: {error}") from error
    identity = {"query": call.query or [candidate.id for candidate in call.candidates]}
    options = Options(call.query, call.draw, call.explain)
    visit = Visit(name, {}, identity, CIMultiDict(), request.headers.get(KEY_HEADER), options)
    visit.ubi = call.ubi
    visit.take_extensions(index.logged and service.settings.log.rerank_endpoint)
    try:
        page, ranked = await fair_page(Run(service, catalog, index, visit), partial(_Given, call))
    except Degraded as fault:
        if fault.reason != "cannot_rank":
            raise
        raise Refused(400, "bad_request", f"Cannot rerank: {fault.detail}") from fault

    content = page.response | index.ranker.report(ranked, visit)
    if visit.query_id:
        content["query_id"] = visit.query_id
    if index.settings.shadow:
        shadow = Skipped("shadow")
        content |= {"status": shadow.status, "reason": shadow.reason}
        return respond(request, content, shadow.header)
    return respond(request, content, ranked.header)


class _Given:
    """The source whose candidates come with the call."""

    def __init__(self, call: Call, run: Run, ranker: Ranker) -> None:
        self._call, self._run, self._ranker = call, run, ranker
        self._ids = [candidate.id for candidate in call.candidates]

    async def gather(self) -> Gathered:
        if len(set(self._ids)) < len(self._ids):
            raise EvenrankError("Two candidates have the same id.")
        window = self._call.candidates[: self._ranker.settings.window]
        return Gathered(_candidates(self._ranker, window))

    async def fetch_page(self, ranked: Ranked) -> Page:
        call = self._call
        order: list[int] = [] if self._ranker.settings.shadow else ranked.order.tolist()
        order += range(len(order), len(self._ids))
        ids = [self._ids[at] for at in order[call.start : call.start + call.size]]
        shown = list(map(str, ids)) if self._run.visit.query_id else None
        return Page(call.start, call.size, shown, {"ids": ids})


def _candidates(ranker: Ranker, window: list[Candidate]) -> Candidates:
    """Errors name no feature or attribute, since this caller has shown no credentials."""
    scores = np.array([candidate.score for candidate in window], dtype=np.float64)
    features = {ENGINE_SCORE: scores}
    for name, definition in ranker.features.items():
        given_as = definition["field"] if name == RELEVANCE else name
        if not all(given_as in candidate.features for candidate in window):
            if name == RELEVANCE or name in ranker.model_features:
                raise EvenrankError(
                    "A candidate lacks one of the configured `features`. Send null for no value."
                )
            continue
        values = np.array([candidate.features[given_as] for candidate in window], dtype=np.float64)
        if "field" in definition:
            features[name] = transformed(values, definition.get("transform", "none"))
        else:
            features[name] = np.nan_to_num(values)  # a clause that does not match scores 0
    groups, attributes = {}, ranker.settings.groups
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
    return Candidates(scores, groups, features, [str(candidate.id) for candidate in window])
