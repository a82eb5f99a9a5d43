"""The safe source: the caller's own search, sent once for the whole window.

Pipelines, hybrid and vector search, and whatever we do not recognise come this way. The page is cut
from that one answer, so it holds nothing of ours, and no model runs twice. Groups and features come
from a second request, for the ids alone.
"""

from dataclasses import dataclass
from typing import Any

import msgspec

from reranker.engine.hits import Document, Identity
from reranker.proxy.indices.ranker import Ranked
from reranker.proxy.protocol.outcomes import Degraded, Skipped
from reranker.proxy.protocol.search import rank_window
from reranker.proxy.search import matches
from reranker.proxy.search.answers import (
    LISTED_HITS,
    PAGE_HITS,
    Answer,
    Listed,
    PageHit,
    Parsed,
    shown_ids,
)
from reranker.proxy.search.in_cluster import InCluster, with_these_ids
from reranker.proxy.search.lineup import Lineup
from reranker.proxy.search.paging import FairList, as_page, needs_own_summary, page_of
from reranker.proxy.search.run import Page
from reranker.proxy.search.same_matches import widest_unchanged, with_sizes_stated


class _Placed(Document, kw_only=True):
    """Of a hit that is on display, only who it is and where it stands."""

    score: float | None = msgspec.field(name="_score", default=None)
    sort: list[Any] | None = None


_PLACED_HITS = msgspec.json.Decoder(Parsed[_Placed])


@dataclass(frozen=True, slots=True)
class _Widened:
    answer: Answer[_Placed]
    hits: list[Listed]  # the same, with their groups and features
    may_have_more: bool  # the engine's own page may hold hits that this answer does not
    ranked: Ranked


async def fair_page(source: InCluster) -> Page:
    search, widened = source.search, await _widen(source)
    answer, known = widened.answer, widened.hits
    fair = FairList(Lineup.of(known[: source.settings.window]), widened.ranked, source.sort)
    cursor = fair.engines_cursor(search.cursor)
    start = fair.start_in(known, search, cursor)
    places = [] if start is None else known[start : start + search.size]
    on_display, summary = _on_display(answer), None
    is_short = len(places) < search.size and (start is None or widened.may_have_more)
    if is_short or needs_own_summary(source):
        own_page = with_sizes_stated(search, source.layout) | search.paging(cursor)
        summary = await source.ask(search.params, own_page, _PLACED_HITS)
        further = [hit for hit in summary.hits if start is None or hit.identity not in on_display]
        places = (places + [Listed(**msgspec.structs.asdict(h)) for h in further])[: search.size]
        on_display = _on_display(summary) | on_display

    occupants = fair.occupants(places)
    hits = fair.in_places([on_display[hit.identity] for hit in occupants], occupants, places)
    if summary and needs_own_summary(source):
        response = summary.with_hits(hits)
    else:
        response = as_page(source, answer, hits)
    shown = source.ids(occupants)
    if source.id_field:  # a hit from the engine's own page has only what the caller displays
        described = {hit.identity for hit in known}
        ours, theirs = shown or [], shown_ids(response, source.id_field) or shown or []
        each = zip(occupants, ours, theirs, strict=True)
        shown = [read if hit.identity in described else seen for hit, read, seen in each]
    offset = fair.offset(places, start)
    return page_of(source, widened.ranked, answer, offset, shown, response, answer.reply.headers)


async def ranking(source: InCluster) -> tuple[Ranked, Answer[Any]]:
    """The order alone, for shadow mode, and the answer that it came from."""
    widened = await _widen(source)
    return widened.ranked, widened.answer


async def _widen(source: InCluster) -> _Widened:
    search, settings, reader = source.search, source.settings, source.reader
    start = 0 if source.sort.is_backward else search.start
    limits = settings.window, search.narrow_rescore(), widest_unchanged(search, source.layout)
    widest = min(filter(None, limits))
    if start >= widest:
        raise Skipped("beyond_window")
    # A pipeline may reorder all that it is given, so every page must give it the same hits.
    has_pipeline = source.layout.may_run_pipeline(search.pipeline())
    is_steady = not has_pipeline and widest == settings.window
    wanted = max(widest, search.size + (start if is_steady else 0))
    most = rank_window(search.body.get("retriever") or search.body.get("rank"))
    size = min(wanted, max(most or wanted, search.size))
    body = {**with_sizes_stated(search, source.layout), "size": size}
    if source.counts_matches:
        body = matches.with_counts(body, reader, settings.intersect)
    answer = await source.ask(search.params, body, _PLACED_HITS)
    source.check_indices(answer.hits[: settings.window])
    hits = await _described(source, answer.hits)

    window, shares = hits[: settings.window], None
    candidates = reader.candidates(window)
    await source.check_groups_arrived(window, candidates)
    if source.counts_matches:
        shares = matches.counts_in(answer.reply.body, reader, settings.intersect)
    gathered = source.gathered(window, candidates, shares, may_be_moved=True)
    gathered.is_narrowed = len(window) < settings.window
    if len(hits) >= size:
        may_have_more = size == wanted
    else:  # a pipeline that cuts each answer short still gives further hits for a further page
        is_later = bool(start or search.cursor)
        total = answer.total
        may_have_more = has_pipeline and is_later and (total is None or total > len(hits))
    return _Widened(answer, hits, may_have_more, await source.rank(gathered, window))


async def _described(source: InCluster, placed: list[_Placed]) -> list[Listed]:
    """The same hits with their groups and features."""
    if not placed:
        return []
    if not all(hit.id for hit in placed):
        raise Skipped("stored_fields")
    reader = source.reader
    search = source.own_body({"query": with_these_ids(placed), "size": len(placed)})
    body = reader.request(search, source.visit.text if reader.params else "")
    if placed[0].seq_no >= 0:
        body["seq_no_primary_term"] = True
    if source.id_field:
        body["_source"] = [*reader.source_paths, source.id_field]
    answer = await source.ask(source.own_params(), body, LISTED_HITS)
    found = {hit.identity: hit for hit in answer.hits}
    if not all(hit.identity in found for hit in placed):
        raise Degraded("index_changing")
    replace = msgspec.structs.replace
    return [replace(found[hit.identity], score=hit.score, sort=hit.sort) for hit in placed]


def _on_display(answer: Answer[_Placed]) -> dict[Identity, PageHit]:
    whole = PAGE_HITS.decode(answer.reply.body).hits.hits
    return {hit.identity: shown for hit, shown in zip(answer.hits, whole, strict=True)}
