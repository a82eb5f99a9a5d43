"""Ask for stretches of the engine's list, with groups and features and nothing to display.

Where hits tie, the engine's order can depend on how many it must count, and on whether it has to
aggregate. So every request for positions in the list does as the caller's own search does in both.
"""

from typing import Any

from reranker.proxy.indices.inspection import SEQ_NO, Key, shard_tag, tagged
from reranker.proxy.protocol.clauses import rewritten
from reranker.proxy.protocol.search import DISPLAY, SUMMARIES
from reranker.proxy.protocol.wire import without
from reranker.proxy.search import matches
from reranker.proxy.search.answers import LISTED_HITS, Answer, Listed
from reranker.proxy.search.in_cluster import InCluster

_JOINS = ("nested", "has_child", "has_parent")
_CHEAPEST_AGGREGATION: dict[str, Any] = {"aggs": {"any": {"filter": {"match_none": {}}}}}


class StaleWindow(Exception):
    """The window does not lead to the page: a document changed, or its key is no good."""


class Lister:
    """Lists the hits of one search.

    With a `key`, each hit's `id` is its key, since reading `_id` takes decompressing the document.
    For a page that will be got `by_id`, each hit also gets a `routing` that leads to its shard.
    """

    def __init__(self, source: InCluster, key: Key | None, by_id: bool) -> None:
        self.source, self.key = source, key
        self._routings = source.layout.routing_by_tag if by_id and key else {}
        search = source.search
        self._params = without(search.params, DISPLAY)
        self.body = without(search.body, DISPLAY)
        if b"inner_hits" in search.reveals:
            self.body = rewritten(self.body, _without_inner_hits)
        if search.collapse_field:
            self.body["collapse"] = {"field": search.collapse_field}

    async def window(self, size: int, summaries: bool) -> Answer[Listed]:
        """The first `size` hits, with the caller's totals and, if asked, `summaries`."""
        source = self.source
        params, body = (self._params, self.body) if summaries else self._bare()
        body = {**body, "size": size}
        if source.counts_matches:
            body = matches.with_counts(body, source.reader, source.settings.intersect)
        answer = await self.ask(params, body)
        # Only a default pipeline that we have not heard of yet would leave hits out.
        is_short = len(answer.hits) < size and "collapse" not in body
        if is_short and (answer.total or 0) > len(answer.hits):
            raise StaleWindow
        rescored = source.search.narrow_rescore()
        if rescored and rescored < len(answer.hits):  # they lead, as on the caller's first page
            head = await self.stretch({"size": rescored})
            leading = {hit.identity for hit in head}
            rest = [hit for hit in answer.hits if hit.identity not in leading]
            answer.hits[:] = (head + rest)[: len(answer.hits)]
        return answer

    async def stretch(self, paging: dict[str, Any]) -> list[Listed]:
        """The hits at other positions of the same list."""
        params, body = self._bare()
        return (await self.ask(params, body | paging)).hits

    async def chosen(
        self, changes: dict[str, Any], reads_ids: bool = False, **params: str
    ) -> list[Listed]:
        """Hits of the same search in another order or choice. None in `changes` removes a key."""
        unwanted = SUMMARIES | {"track_total_hits"}
        body = without(self.body, unwanted) | changes | {"track_total_hits": False}
        kept = {name: value for name, value in body.items() if value is not None}
        params |= without(self._params, unwanted)
        return (await self.ask(params, kept, reads_ids=reads_ids)).hits

    def _bare(self) -> tuple[dict[str, str], dict[str, Any]]:
        """The search without its summaries."""
        body = without(self.body, SUMMARIES)
        if self.source.search.has_aggregations or self.source.counts_matches:
            body |= _CHEAPEST_AGGREGATION
        return without(self._params, SUMMARIES), body

    async def ask(
        self,
        params: dict[str, str],
        body: dict[str, Any],
        versions: bool = True,
        decoder: Any = LISTED_HITS,
        reads_ids: bool = False,
    ) -> Answer[Listed]:
        """Send a search with what we read of its hits in place of what it displays."""
        source, reader, key = self.source, self.source.reader, self.key
        body = reader.request(body, source.visit.text if reader.params else "")
        if versions:
            body["seq_no_primary_term"] = True
        params = params | reader.params
        if self._routings:
            params, body = tagged(params, body)
        if source.id_field:
            body["_source"] = [*reader.source_paths, source.id_field]
        if key and not reads_ids:
            body["stored_fields"] = "_none_"
        if key and key.field not in (SEQ_NO, *reader.doc_values):
            body["docvalue_fields"] = [*reader.doc_values, key.field]
        answer: Answer[Listed] = await source.ask(params, body, decoder)
        if key:
            self._name_by_key(answer, key.field)
        return answer

    def _name_by_key(self, answer: Answer[Listed], field: str) -> None:
        routings, by_number = self._routings, field == SEQ_NO
        if by_number and answer.parsed.shards.total > 1:  # each shard counts its own
            raise StaleWindow
        try:
            for hit in answer.hits:
                hit.docno, hit.id = hit.id, str(hit.seq_no if by_number else hit.fields[field][0])
                hit.routing = routings.get(shard_tag(hit)) if routings else None
        except KeyError:
            raise StaleWindow from None


def usable_key(source: InCluster) -> Key | None:
    """The index's key, unless this search needs what only stored fields hold."""
    key = source.layout.key
    if key is None or source.reader.source_paths or source.id_field:
        return None
    # The books know some searches by their first hits, whose names must hold from page to page.
    is_known_by_hits = source.counts_matches or not source.run.identity.is_exact
    needs_ids = source.pins or source.reader.needs_ids or source.reports_ids or is_known_by_hits
    return key if key.is_id or not needs_ids else None


def _without_inner_hits(kind: str, clause: dict[str, Any]) -> dict[str, Any]:
    return without(clause, ("inner_hits",)) if kind in _JOINS else clause
