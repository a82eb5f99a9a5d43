"""A quicker step two for pages that show only `_source`: get the documents by id.

`_mget` skips the query phase, and with it an alias's filter. That is safe here, because the ids
come from a filtered search and each document must still be the version that it found.
"""

import time
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw

from reranker.engine.hits import Hit
from reranker.proxy.cluster.upstream import Upstream, address
from reranker.proxy.indices.inspection import Layout
from reranker.proxy.protocol.search import DISPLAY, Search
from reranker.proxy.search.page import PageHit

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
