"""Step one: fetch the window, with groups and features and nothing to display."""

from dataclasses import dataclass
from typing import Any

import msgspec

from reranker.engine import matches as shares
from reranker.engine.hits import Hit
from reranker.proxy.cluster.upstream import Upstream
from reranker.proxy.indices.inspection import SEQ_NO, Key, Layout
from reranker.proxy.indices.ranker import Ranker
from reranker.proxy.protocol.search import DISPLAY, SUMMARIES, Search
from reranker.proxy.search.answers import Answer, Parsed, Shards, ask

_WINDOW = msgspec.json.Decoder(Parsed[Hit])
_JOINS = ("nested", "has_child", "has_parent")


@dataclass(slots=True)
class Window:
    answer: Answer[Hit]
    hits: list[Hit]  # may run past the window, to the end of the page
    key: Key | None  # None: the hits carry `_id`
    has_summaries: bool
    shares: dict[str, Any] | None


class StaleWindow(Exception):
    """The window does not lead to the page: a document changed, or its key is no good."""


async def fetch_window(
    upstream: Upstream,
    ranker: Ranker,
    layout: Layout,
    search: Search,
    key: Key | None,
    id_field: str | None,
) -> Window:
    settings, reader = ranker.settings, layout.reader
    # A profile would show our clauses, and top_hits their names.
    summaries = search.start < settings.window and not _would_reveal(search, bool(reader.params))
    dropped = DISPLAY if summaries else DISPLAY | SUMMARIES
    params = {name: value for name, value in search.params.items() if name not in dropped}
    body = {name: value for name, value in search.body.items() if name not in dropped}
    if b"inner_hits" in search.reveals:
        body = _without_inner_hits(body)
    if search.collapse_field:
        body["collapse"] = {"field": search.collapse_field}
    if settings.shares == "matches":
        name = "aggregations" if "aggregations" in body else "aggs"
        ours = shares.counting(reader, body.get("post_filter"), settings.intersect)
        body[name] = {**body.get(name, {}), **ours}
    body = reader.request(body, search.visit.text if reader.params else "")
    end = search.start + search.size if search.start < settings.window else 0
    body.update(size=max(settings.window, end), seq_no_primary_term=True)
    if key:
        body["stored_fields"] = "_none_"  # reading `_id` would decompress every document
        if key.field != SEQ_NO and key.field not in reader.doc_values:
            body["docvalue_fields"] = [*reader.doc_values, key.field]
    elif id_field:
        body["_source"] = [*reader.source_paths, id_field]

    answer = await ask(upstream, search.visit, params | reader.params, body, _WINDOW)
    hits = answer.parsed.hits.hits
    if key:
        _check_key(key, hits, answer.parsed.shards)
    counts = None
    if settings.shares == "matches":
        counts = shares.counts_in(answer.reply.body, reader, settings.intersect)
    return Window(answer, hits, key, summaries, counts)


def usable_key(layout: Layout, search: Search, wants_ids: bool, id_field: str | None) -> Key | None:
    key = layout.key
    needs_source = layout.reader.source_paths or id_field
    if key is None or needs_source or search.reveals & {b"percolate", b"wrapper"}:
        return None
    return key if key.is_id or not wants_ids else None


def _check_key(key: Key, hits: list[Hit], shards: Shards) -> None:
    if key.field == SEQ_NO:
        if shards.total > 1:
            raise StaleWindow
    elif not all(key.field in hit.fields for hit in hits):
        raise StaleWindow
    elif key.is_id:
        for hit in hits:
            hit.id = str(hit.fields[key.field][0])


def _would_reveal(search: Search, has_named_clauses: bool) -> bool:
    aggregations = search.body.get("aggs") or search.body.get("aggregations")
    if has_named_clauses and aggregations and b'"top_hits"' in msgspec.json.encode(aggregations):
        return True
    return search.asks_for("profile")


def _without_inner_hits(node: Any, parent: str = "") -> Any:
    if isinstance(node, list):
        return [_without_inner_hits(child) for child in node]
    if not isinstance(node, dict):
        return node
    return {
        name: _without_inner_hits(child, name)
        for name, child in node.items()
        if not (name == "inner_hits" and parent in _JOINS)
    }
