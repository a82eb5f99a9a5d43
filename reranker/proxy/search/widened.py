"""The safe source: the caller's own search, sent once for the whole window.

Pipelines, hybrid and vector search, and whatever we do not recognise come this way. The page is cut
from that one answer, so it holds nothing of ours, and no model runs twice. Groups and features come
from a second request, for the ids alone.
"""

from typing import Any

import msgspec

from reranker.engine.hits import Identity
from reranker.proxy.indices.ranker import Gathered, Ranked
from reranker.proxy.protocol.outcomes import Degraded, Skipped
from reranker.proxy.protocol.wire import whole_number
from reranker.proxy.search import matches
from reranker.proxy.search.answers import (
    LISTED_HITS,
    PAGE_HITS,
    Answer,
    Listed,
    PageHit,
    Parsed,
    ask,
    shown_ids,
)
from reranker.proxy.search.in_cluster import (
    InCluster,
    position_after,
    put_in_place,
    with_these_ids,
)
from reranker.proxy.search.path import Page

DEFAULT_RANK_WINDOW = 10  # Elasticsearch's
_UNBOUNDED_RETRIEVERS = ("standard", "knn")


class _Placed(Identity, kw_only=True):
    """Of a hit that is on display, only who it is and where it stands."""

    score: float | None = msgspec.field(name="_score", default=None)
    sort: list[Any] | None = None


_PLACED_HITS = msgspec.json.Decoder(Parsed[_Placed])


class Widened(InCluster):
    async def gather(self) -> Gathered:
        search, settings = self.search, self.ranker.settings
        widest = min(settings.window, search.narrow_rescore() or settings.window)
        if search.start >= widest:
            raise Skipped("beyond_window")
        # A pipeline may reorder all that it is given, so every page must give it the same hits.
        self._has_pipeline = self.layout.may_run_pipeline(search.pipeline())
        is_steady = not self._has_pipeline and widest == settings.window
        wanted = max(widest, search.size + (search.start if is_steady else 0))
        self._size = min(wanted, max(most_hits(search.body) or wanted, search.size))
        self._is_capped = self._size < wanted
        body = {**same_results(search.body, search.size), "size": self._size}
        if settings.shares == "matches":
            body = matches.with_counts(body, self.reader, settings)
        self._answer = await ask(self.upstream, self.visit, search.params, body, _PLACED_HITS)
        self.check_indices(self._answer.hits[: settings.window])
        self._hits = await self._described(self._answer.hits)

        window = self._hits[: settings.window]
        candidates = self.reader.candidates(window)
        await self.check_groups_arrived(candidates)
        shares = None
        if settings.shares == "matches":
            shares = matches.counts_in(self._answer.reply.body, self.reader, settings.intersect)
        gathered = self.gathered(window, candidates, shares, may_be_moved=True)
        gathered.is_narrowed = len(window) < settings.window
        return gathered

    async def fetch_page(self, ranked: Ranked) -> Page:
        search, known = self.search, self._hits
        start = position_after(search.cursor, known) if search.cursor else search.start
        rest: list[PageHit] = []
        if start is None or (start + search.size > len(known) and self._has_more(start)):
            own = await ask(self.upstream, self.visit, search.params, search.own_page, _PLACED_HITS)
            positions = {_who(hit): position for position, hit in enumerate(known)}
            if start is None:
                start = positions.get(_who(own.hits[0]), len(known)) if own.hits else len(known)
            whole = zip(own.hits, _on_display(own), strict=True)
            rest = [hit for who, hit in whole if _who(who) not in positions]

        order = [*ranked.order.tolist(), *range(len(ranked.order), len(known))]
        drawn, on_display = order[start : start + search.size], _on_display(self._answer)
        hits = [put_in_place(on_display[at], known[start + n]) for n, at in enumerate(drawn)]
        rest = rest[: search.size - len(hits)]
        response = self.with_hits(self._answer, hits + rest)
        shown = self.ids([known[at] for at in drawn])
        if shown is not None:
            shown += shown_ids({"hits": {"hits": rest}}, self.id_field) or ()
        return Page(start, search.size, shown, response, self._answer.reply.headers)

    def _has_more(self, start: int) -> bool:
        """Whether the engine's own page may hold hits that the widened search did not return."""
        if len(self._hits) >= self._size:
            return not self._is_capped
        # A pipeline that cuts each answer short still gives further hits for a further page.
        total = self._answer.total
        return self._has_pipeline and start > 0 and (total is None or total > len(self._hits))

    async def _described(self, placed: list[_Placed]) -> list[Listed]:
        """The same hits with their groups and features."""
        if not placed:
            return []
        if not all(hit.id for hit in placed):
            raise Skipped("stored_fields")
        search = self.beside({"query": with_these_ids(placed), "size": len(placed)})
        body = self.reader.request(search, self.visit.text if self.reader.params else "")
        if self.id_field:
            body["_source"] = [*self.reader.source_paths, self.id_field]
        answer = await ask(self.upstream, self.visit, self.params_beside(), body, LISTED_HITS)
        found = {_who(hit): hit for hit in answer.hits}
        if not all(_who(hit) in found for hit in placed):
            raise Degraded("index_changing")
        replace = msgspec.structs.replace
        return [replace(found[_who(hit)], score=hit.score, sort=hit.sort) for hit in placed]


def same_results(body: dict[str, Any], size: int) -> dict[str, Any]:
    """Write out the options that default to `size`, so that a larger one changes no result."""
    body = dict(body)
    for key in ("knn", "query", "retriever"):
        if key in body:
            body |= _with_k({key: body[key]}, size)
    hybrid = body.get("query", {}).get("hybrid")
    if isinstance(hybrid, dict):
        body["query"] = {"hybrid": {"pagination_depth": size, **hybrid}}
    return body


def most_hits(body: dict[str, Any]) -> int | None:
    """The largest `size` that a retriever allows. Raising it would change the fused order."""
    holder = body.get("retriever") or body.get("rank")
    for kind, options in holder.items() if isinstance(holder, dict) else ():
        if kind not in _UNBOUNDED_RETRIEVERS and isinstance(options, dict):
            rescore = options.get("rescore")
            options = rescore if isinstance(rescore, dict) else options
            stated = options.get("rank_window_size", options.get("window_size"))
            return whole_number(stated) or DEFAULT_RANK_WINDOW
    return None


def _with_k(node: Any, size: int, key: str = "") -> Any:
    if isinstance(node, list) and node and isinstance(node[0], dict):
        return [_with_k(child, size, key) for child in node]
    if not isinstance(node, dict):
        return node
    # Elasticsearch's form. OpenSearch's is keyed by its field, and has no such default.
    if key == "knn" and isinstance(node.get("field"), str):
        return {"k": min(size, whole_number(node.get("num_candidates")) or size), **node}
    return {name: _with_k(child, size, name) for name, child in node.items()}


def _who(hit: Identity) -> tuple[str, str, str | None]:
    return hit.index, hit.id, hit.routing


def _on_display(answer: Answer[_Placed]) -> list[PageHit]:
    return PAGE_HITS.decode(answer.reply.body).hits.hits
