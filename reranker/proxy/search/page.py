"""Fetch the page's documents alone, exactly as the caller asked to see them.

These requests carry none of our groups or features, so none can reach the caller. What they return
must be the very documents that the caller's own search found, and each way below proves that.
"""

import time
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw

from reranker.engine.hits import Document, Identity
from reranker.proxy.cluster.breaker import failure
from reranker.proxy.cluster.upstream import address
from reranker.proxy.indices.inspection import SEQ_NO, Key
from reranker.proxy.protocol.outcomes import Skipped
from reranker.proxy.protocol.search import DISPLAY, SUMMARIES, Search, both
from reranker.proxy.protocol.wire import without
from reranker.proxy.search.answers import PAGE_HITS, Listed, PageHit, Parsed
from reranker.proxy.search.in_cluster import InCluster, with_these_ids
from reranker.proxy.search.lister import StaleWindow

REST_SECONDS = 300.0  # after `_mget` is refused: some roles and gateways allow searches only
_NEEDS_A_SEARCH = (DISPLAY - {"_source"}) | {"collapse", "pit"}
# With no source `_mget` omits `_ignored`, and it takes for flags what a search takes for names.
_READ_OTHERWISE = (False, None, "false", "true")
_NOT_FOR_A_PAGE = SUMMARIES | {"track_total_hits", "rescore"}
_NEEDS_STORED_FIELDS = ("_source", "_source_includes", "_source_excludes", "fields", "highlight")


class _Documents(msgspec.Struct):
    docs: list[dict[str, Raw]]


_DOCUMENTS = msgspec.json.Decoder(_Documents)
_IDENTITIES = msgspec.json.Decoder(Parsed[Document])


def can_look_up(source: InCluster, key: Key | None) -> bool:
    """Whether `_mget`, which is quicker than a search, would show the hits as the search does."""
    search, layout = source.search, source.layout
    return (
        (key is None or (key.is_id and (layout.is_one_shard or bool(layout.routing_by_tag))))
        and len(layout.indices) == 1
        and source.visit.target == source.run.index.name
        and time.monotonic() >= layout.look_up_from
        and "preference" in search.params
        and not search.reveals
        and search.body.get("_source", True) not in _READ_OTHERWISE
        and _NEEDS_A_SEARCH.isdisjoint(search.body)
        and DISPLAY.isdisjoint(search.params)
    )


async def look_up(
    source: InCluster, key: Key | None, wanted: Sequence[Listed]
) -> list[PageHit] | None:
    """Get the hits by id. None if a search must fetch them after all.

    `_mget` ignores the query and an alias's filter. But within one shard a sequence number names
    one version of one document, so each id is asked of the shard that its hit came from.
    """
    search, layout = source.search, source.layout
    requests: list[dict[str, Any]] = []
    for hit in wanted:
        if hit.index not in layout.indices:
            return None
        routing = hit.routing
        if key and not layout.is_one_shard and routing is None:
            return None
        requests.append({"_id": hit.id, "routing": routing} if routing else {"_id": hit.id})
        if "_source" in search.body:
            requests[-1]["_source"] = search.body["_source"]
    # Not realtime, so that it reads what the search read.
    params = {"realtime": "false", "preference": search.params["preference"]}
    params |= {"stored_fields": "_ignored", "_source": "true"}  # or Elasticsearch leaves it out
    path = address(f"/{source.visit.target}/_mget", params)
    body = msgspec.json.encode({"docs": requests})
    reply = await source.run.service.upstream.search(path, source.visit.headers, body)
    if reply.code == 429:
        raise failure(reply)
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
        # An alias with a routing of its own may have sent an unrouted id to another shard.
        if key is None and ("_routing" in document) != bool(hit.routing):
            return None
        del document["_version"], document["found"]
        page.append({"_index": name, "_id": document.pop("_id"), "_score": None, **document})
    return page


async def search_page(
    source: InCluster, key: Key | None, wanted: Sequence[Listed]
) -> list[PageHit]:
    """Search for the hits, in that order and in the very versions that were ranked.

    Raises `StaleWindow` if one is gone, or if the key leads to two documents.
    """
    search = source.search
    params, body = without(search.params, _NOT_FOR_A_PAGE), without(search.body, _NOT_FOR_A_PAGE)
    hidden = _reveal_identity(params, body)
    _restrict(search, body, key, wanted)
    # A key may repeat, and the count shows whether it led to more documents than we want.
    is_counted = bool(key) and not search.collapse_field
    body.update(size=len(wanted), track_total_hits=is_counted)
    answer = await source.ask(params, body, _IDENTITIES)
    if (answer.total or 0) > len(wanted):
        raise StaleWindow

    def identity(hit: Document) -> Identity:
        """Less what a window that names its hits by a key cannot know."""
        if key is None:
            return hit.identity
        return msgspec.structs.replace(hit, id=hit.id if key.is_id else "", routing=None).identity

    on_display = PAGE_HITS.decode(answer.reply.body).hits.hits
    found = dict(zip(map(identity, answer.hits), on_display, strict=True))
    if len(found) < len(on_display):
        raise StaleWindow
    page = []
    for hit in wanted:
        if (match := found.pop(identity(hit), None)) is None:
            raise StaleWindow
        for name in hidden:
            match.pop(name, None)
        page.append(match)
    return page


def _reveal_identity(params: dict[str, str], body: dict[str, Any]) -> list[str]:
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


def _restrict(
    search: Search, body: dict[str, Any], key: Key | None, wanted: Sequence[Listed]
) -> None:
    """Narrow the caller's search to the page."""
    if field := search.collapse_field:
        # Inner hits inherit every filter, so filter on whole groups.
        body["post_filter"] = both(body.get("post_filter"), _collapsed(field, wanted))
        return
    body.pop("sort", None)
    body.pop("min_score", None)
    only = _with_these_keys(key, wanted) if key else with_these_ids(wanted)
    is_exact = key is None or key.field == SEQ_NO
    shows_the_query = search.reveals or body.get("highlight") or body.get("script_fields")
    filtered_by = key.field if key else "_routing" if any(hit.routing for hit in wanted) else None
    if search.asks_for("explain") or _may_highlight(body.get("highlight"), filtered_by):
        # Slower, but inside the query the filter would be explained or highlighted.
        body["post_filter"] = both(body.get("post_filter"), only)
    elif is_exact and not shows_the_query:
        body.pop("post_filter", None)
        body["query"] = only
    else:
        # The query stays, so that a key which repeats cannot lead outside the caller's search.
        body["query"] = {"bool": {"must": [body.get("query", {"match_all": {}})], "filter": [only]}}


def _may_highlight(highlight: Any, field: str | None) -> bool:
    """Whether a filter on `field` might show in the highlights."""
    if not (highlight and field) or field == SEQ_NO:
        return False
    text = msgspec.json.encode(highlight).decode()
    return any(sign in text for sign in ("*", "require_field_match", field.partition(".")[0]))


def _with_these_keys(key: Key, hits: Sequence[Listed]) -> dict[str, Any]:
    by_index: dict[str, list[Any]] = {}
    for hit in hits:
        value = hit.seq_no if key.field == SEQ_NO else hit.fields[key.field][0]
        by_index.setdefault(hit.index, []).append(value)
    each = [
        both({"term": {"_index": index}}, {"terms": {key.field: values}})
        for index, values in by_index.items()
    ]
    return {"bool": {"should": each}}


def _collapsed(field: str, hits: Sequence[Listed]) -> dict[str, Any]:
    values = [hit.fields.get(field, (None,))[0] for hit in hits]
    options: list[Any] = [{"terms": {field: [value for value in values if value is not None]}}]
    if None in values:
        options.append({"bool": {"must_not": [{"exists": {"field": field}}]}})
    return {"bool": {"should": options}}
