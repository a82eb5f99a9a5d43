"""Ask for stretches of the engine's list, with groups and features and nothing to display."""

from typing import Any

from reranker.proxy.indices.inspection import SEQ_NO, Key, shard_tag, tagged
from reranker.proxy.protocol.search import DISPLAY, SUMMARIES
from reranker.proxy.search import matches
from reranker.proxy.search.answers import LISTED_HITS, Answer, Listed, ask
from reranker.proxy.search.in_cluster import InCluster

_JOINS = ("nested", "has_child", "has_parent")


class StaleWindow(Exception):
    """The window does not lead to the page: a document changed, or its key is no good."""


class Lister:
    """Lists the hits of one search. With a `key`, they are named by it and not by `_id`."""

    def __init__(self, source: InCluster, key: Key | None, shard_tags: bool) -> None:
        self._source, self.key, self._shard_tags = source, key, shard_tags
        search = source.search
        self._params = {name: v for name, v in search.params.items() if name not in DISPLAY}
        self.body = {name: v for name, v in search.body.items() if name not in DISPLAY}
        if b"inner_hits" in search.reveals:
            self.body = _without_inner_hits(self.body)
        if search.collapse_field:
            self.body["collapse"] = {"field": search.collapse_field}

    async def window(self, size: int, summaries: bool) -> Answer[Listed]:
        """The first `size` hits, with the caller's totals and, if asked, `summaries`."""
        source, settings = self._source, self._source.ranker.settings
        params, body = self._params, {**self.body, "size": size}
        if not summaries:
            params, body = _without_summaries(params), _without_summaries(body)
        if settings.shares == "matches":
            body = matches.with_counts(body, source.reader, settings)
        answer = await self._ask(params, body)
        # Only a default pipeline that we have not heard of yet would leave hits out.
        is_short = len(answer.hits) < size and "collapse" not in body
        if is_short and (answer.total or 0) > len(answer.hits):
            raise StaleWindow
        rescored = source.search.narrow_rescore()
        if rescored and rescored < len(answer.hits):  # they lead, as on the caller's first page
            head = await self.further({"size": rescored})
            leading = set(map(self.identity, head))
            rest = [hit for hit in answer.hits if self.identity(hit) not in leading]
            answer.hits[:] = (head + rest)[: len(answer.hits)]
        return answer

    async def further(self, changes: dict[str, Any]) -> list[Listed]:
        """Other hits of the same search. `changes` replace keys of its body; None removes one."""
        params, body = _without_summaries(self._params), _without_summaries(self.body) | changes
        # Counting is wasted, but without it the engine skips hits after a cursor on missing values.
        if "search_after" not in changes:
            body["track_total_hits"] = False
            params.pop("track_total_hits", None)
        kept = {name: value for name, value in body.items() if value is not None}
        return (await self._ask(params, kept)).hits

    def identity(self, hit: Listed) -> tuple[Any, ...]:
        """What is the same wherever one version of a document is listed."""
        key = hit.fields.get(self.key.field) if self.key else None
        return hit.index, hit.seq_no, hit.primary_term, hit.id, hit.routing, key, shard_tag(hit)

    async def _ask(self, params: dict[str, str], body: dict[str, Any]) -> Answer[Listed]:
        source, reader, key = self._source, self._source.reader, self.key
        body = reader.request(body, source.visit.text if reader.params else "")
        body["seq_no_primary_term"] = True
        params = params | reader.params
        if self._shard_tags:
            params, body = tagged(params, body)
        if key:
            body["stored_fields"] = "_none_"  # reading `_id` would decompress every document
            if key.field != SEQ_NO and key.field not in reader.doc_values:
                body["docvalue_fields"] = [*reader.doc_values, key.field]
        elif source.id_field:
            body["_source"] = [*reader.source_paths, source.id_field]
        answer = await ask(source.upstream, source.visit, params, body, LISTED_HITS)
        if key:
            _check_key(key, answer)
        return answer


def _check_key(key: Key, answer: Answer[Listed]) -> None:
    if key.field == SEQ_NO:
        if answer.parsed.shards.total > 1:
            raise StaleWindow
        return
    try:
        values = [hit.fields[key.field][0] for hit in answer.hits]
    except KeyError:
        raise StaleWindow from None
    if key.is_id:
        for hit, value in zip(answer.hits, values, strict=True):
            hit.id = str(value)


def _without_summaries(request: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in request.items() if name not in SUMMARIES}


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
