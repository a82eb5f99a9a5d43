"""Step two: fetch the page's documents alone, exactly as the caller asked to see them.

The request carries none of our groups or features, so none can reach the caller.
"""

import time
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Raw

from reranker.engine.hits import Hit, Identity
from reranker.proxy.cluster.upstream import Upstream, address
from reranker.proxy.indices.inspection import SEQ_NO, Key, Layout
from reranker.proxy.protocol.outcomes import Skipped
from reranker.proxy.protocol.search import DISPLAY, SUMMARIES, Search, both
from reranker.proxy.search.answers import Parsed, ask
from reranker.proxy.search.window import StaleWindow, Window

PageHit = dict[str, Any]  # values stay as the engine's bytes

WHOLE_HITS = msgspec.json.Decoder(Parsed[dict[str, Raw]])
_IDENTITIES = msgspec.json.Decoder(Parsed[Identity])
_identity = attrgetter("index", "seq_no", "primary_term", "id", "routing")
_NOT_FOR_A_PAGE = SUMMARIES | {"min_score", "track_total_hits"}
_CLAUSES = ("query", "post_filter", "rescore", "knn", "indices_boost")
_SHOWS_THE_QUERY = ("highlight", "explain", "collapse", "script_fields", "ext")
_NEEDS_STORED_FIELDS = ("_source", "_source_includes", "_source_excludes", "fields", "highlight")


REST_SECONDS = 300.0  # after a refusal: some roles and gateways allow searches only
_NEEDS_A_SEARCH = (DISPLAY - {"_source"}) | {"collapse", "ext", "derived"}
# With no source `_mget` omits `_ignored`, and it takes for flags what a search takes for names.
_READ_OTHERWISE = (False, None, "false", "true")


class _Documents(msgspec.Struct):
    docs: list[dict[str, Raw]]


_DOCUMENTS = msgspec.json.Decoder(_Documents)


def can_look_up(layout: Layout, search: Search) -> bool:
    return (
        time.monotonic() >= layout.look_up_from
        and not search.reveals
        and search.body.get("_source", True) not in _READ_OTHERWISE
        and _NEEDS_A_SEARCH.isdisjoint(search.body)
        and DISPLAY.isdisjoint(search.params)
    )


async def look_up(
    upstream: Upstream, layout: Layout, search: Search, wanted: Sequence[Hit]
) -> list[PageHit] | None:
    """The hits for `wanted`, or None if a search must fetch them after all."""
    visit = search.visit
    body: dict[str, Any] = {"ids": [hit.id for hit in wanted]}
    if "_source" in search.body:
        body = {"docs": [{"_id": hit.id, "_source": search.body["_source"]} for hit in wanted]}
    # Not realtime, so that it reads what the search read.
    params = {"realtime": "false", "preference": search.params["preference"]}
    path = address(f"/{visit.target}/_mget", params)
    reply = await upstream.search(path, visit.headers, msgspec.json.encode(body))
    documents = _DOCUMENTS.decode(reply.body).docs if reply.code == 200 else []
    if not documents or "error" in documents[0]:
        if reply.code != 400:  # which is this caller's mistake alone
            layout.look_up_from = time.monotonic() + REST_SECONDS
        return None
    page = []
    for hit, document in zip(wanted, documents, strict=True):
        version = bytes(document.pop("_seq_no", b"")), bytes(document.pop("_primary_term", b""))
        name = document.pop("_index")
        if version != (b"%d" % hit.seq_no, b"%d" % hit.primary_term):
            return None
        if msgspec.json.decode(name) != hit.index:
            return None
        del document["_version"], document["found"]
        page.append({"_index": name, "_id": document.pop("_id"), "_score": hit.score, **document})
    return page


async def search_page(
    upstream: Upstream, search: Search, window: Window, wanted: Sequence[Hit]
) -> list[PageHit]:
    """The hits for `wanted`, in that order and in the very versions that were ranked."""
    params = {name: value for name, value in search.params.items() if name not in _NOT_FOR_A_PAGE}
    body = {name: value for name, value in search.body.items() if name not in _NOT_FOR_A_PAGE}
    hidden = _reveal_identity(search, params, body)
    _restrict(search, body, window.key, wanted)
    # An id can repeat across indices and routings, so there may be more hits than we want.
    body.update(size=len(window.hits), track_total_hits=False)
    answer = await ask(upstream, search.visit, params, body, _IDENTITIES)

    known = 5 if window.key is None else 4 if window.key.is_id else 3  # of an identity's parts
    found: dict[tuple[Any, ...], PageHit | None] = {}
    hits = WHOLE_HITS.decode(answer.reply.body).hits.hits
    for who, hit in zip(answer.parsed.hits.hits, hits, strict=True):
        identity = _identity(who)[:known]
        found[identity] = None if identity in found else hit
    page = []
    for ranked in wanted:
        if (match := found.pop(_identity(ranked)[:known], None)) is None:
            raise StaleWindow
        for name in hidden:
            match.pop(name, None)
        page.append(match)
    return page


def _reveal_identity(search: Search, params: dict[str, str], body: dict[str, Any]) -> list[str]:
    """Make the hits say who they are. Return the keys that the caller did not ask for."""
    hidden, flag = [], "seq_no_primary_term"
    if params.get(flag, body.get(flag, False)) in (False, "false"):
        params.pop(flag, None)
        body[flag] = True
        hidden += ["_seq_no", "_primary_term"]
    if params.get("stored_fields", body.get("stored_fields")) in ("_none_", ["_none_"]):
        if any(params.get(name) or body.get(name) for name in _NEEDS_STORED_FIELDS):
            raise Skipped("stored_fields")
        params.pop("stored_fields", None)
        body.pop("stored_fields", None)
        body["_source"] = False
        hidden += ["_id", "_routing", "_ignored"]
    return hidden


def _restrict(search: Search, body: dict[str, Any], key: Key | None, wanted: Sequence[Hit]) -> None:
    only = _only(key, wanted)
    explained = search.asks_for("explain")
    if not (explained or search.reveals or any(map(body.get, _SHOWS_THE_QUERY))):
        for name in _CLAUSES:
            body.pop(name, None)
        body["query"] = only
    elif field := search.collapse_field:
        # Inner hits inherit every filter, so filter on whole groups.
        body["post_filter"] = both(body.get("post_filter"), _collapsed(field, wanted))
    elif explained or "knn" in body or (key and not key.is_id and key.field != SEQ_NO):
        # Slower, but inside the query the filter would be explained or highlighted.
        body["post_filter"] = both(body.get("post_filter"), only)
    else:
        body["query"] = {"bool": {"must": [body.get("query", {"match_all": {}})], "filter": [only]}}


def _only(key: Key | None, hits: Sequence[Hit]) -> dict[str, Any]:
    indices = {hit.index for hit in hits}
    if len(indices) > 1:
        each = [
            both({"term": {"_index": index}}, _only(key, [h for h in hits if h.index == index]))
            for index in sorted(indices)
        ]
        return {"bool": {"should": each}}
    if key is None or key.is_id:
        return {"ids": {"values": [hit.id for hit in hits]}}
    if key.field == SEQ_NO:
        return {"terms": {SEQ_NO: [hit.seq_no for hit in hits]}}
    return {"terms": {key.field: [hit.fields[key.field][0] for hit in hits]}}


def _collapsed(field: str, hits: Sequence[Hit]) -> dict[str, Any]:
    values = [hit.fields.get(field, (None,))[0] for hit in hits]
    options: list[Any] = [{"terms": {field: [value for value in values if value is not None]}}]
    if None in values:
        options.append({"bool": {"must_not": [{"exists": {"field": field}}]}})
    return {"bool": {"should": options}}
