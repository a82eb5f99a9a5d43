"""The safe way: the caller's own search, sent once for the whole window.

Pipelines, hybrid and vector search, and whatever we do not recognise come this way, so that no
model runs twice. The page is cut from that one answer, which holds nothing of ours. Groups and
features come from a second request, for the ids alone.

Preparing a whole window for display is slow. So where a page shows only `_source`, the window is
first asked for bare. If its hits prove to carry nothing else, the page is got by id.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from reranker.engine.hits import Document, Identity
from reranker.proxy.cluster.breaker import ClusterFault
from reranker.proxy.indices.inspection import TAG_NAME, Key
from reranker.proxy.indices.ranker import Ranked
from reranker.proxy.protocol.outcomes import Degraded, Skipped
from reranker.proxy.protocol.search import rank_window
from reranker.proxy.search import matches
from reranker.proxy.search.answers import (
    PAGE_HITS,
    Answer,
    Listed,
    PageHit,
    Parsed,
    shown_ids,
)
from reranker.proxy.search.in_cluster import InCluster, with_these_ids
from reranker.proxy.search.lineup import Lineup
from reranker.proxy.search.lister import Lister, StaleWindow, usable_key
from reranker.proxy.search.page import can_look_up, look_up
from reranker.proxy.search.paging import SAFE_PARTS, FairList, as_page, needs_own_summary, page_of
from reranker.proxy.search.run import Page
from reranker.proxy.search.same_matches import widest_unchanged, with_sizes_stated


class _Placed(Document, kw_only=True):
    """Of a hit that is on display, only who it is and where it stands."""

    score: float | None = msgspec.field(name="_score", default=None)
    sort: list[Any] | None = None


class _Bare(Listed, kw_only=True, forbid_unknown_fields=True):
    """A hit that carries nothing but what `_mget` gives too, and what we asked for."""

    ignored: Any = msgspec.field(name="_ignored", default=None)


_PLACED_HITS = msgspec.json.Decoder(Parsed[_Placed])
_BARE_HITS = msgspec.json.Decoder(Parsed[_Bare])


@dataclass(frozen=True, slots=True)
class _Widened:
    answer: Answer[Any]
    hits: list[Listed]  # the same, with their groups and features
    may_have_more: bool  # the engine's own page may hold hits that this answer does not
    ranked: Ranked


async def fair_page(source: InCluster) -> Page:
    if lister := _bare_lister(source):
        with suppress(StaleWindow):
            return await _page(source, lister)
    return await _page(source, None)


def _bare_lister(source: InCluster) -> Lister | None:
    """None unless the page lies within the window, and `_mget` can show it."""
    search, layout, reader = source.search, source.layout, source.reader
    key = _copy_of_id(source)
    our_fields = [*reader.fields, *([key.field] if key else [])]
    is_bare = (
        can_look_up(source, key)
        and layout.has_sequence_numbers
        and not (reader.params or layout.may_run_pipeline(search.pipeline()))
        and not (search.cursor or source.sort.is_backward)
        and search.start + search.size <= _widest(source)
        and search.can_leave_out_display(our_fields)
    )
    return Lister(source, key, by_id=True) if is_bare else None


async def _page(source: InCluster, bare: Lister | None) -> Page:
    search, widened = source.search, await _widen(source, bare)
    answer, known = widened.answer, widened.hits
    fair = FairList(Lineup.of(known[: source.settings.window]), widened.ranked, source.sort)
    cursor = fair.engines_cursor(search.cursor)
    start = fair.start_in(known, search, cursor)
    places = [] if start is None else known[start : start + search.size]
    on_display, summary = {} if bare else _on_display(answer), None
    is_short = len(places) < search.size and (start is None or widened.may_have_more)
    if is_short or needs_own_summary(source):
        own_page = with_sizes_stated(search, source.layout) | search.paging(cursor)
        summary = await source.ask(search.params, own_page, _PLACED_HITS)
        further = [hit for hit in summary.hits if start is None or hit.identity not in on_display]
        places = (places + [Listed(**asdict(h)) for h in further])[: search.size]
        on_display = _on_display(summary) | on_display

    occupants = fair.occupants(places, start)
    if not (bare and occupants):
        found = [on_display[hit.identity] for hit in occupants]
    elif not (found := await look_up(source, bare.key, occupants) or []):
        raise StaleWindow
    hits = fair.in_places(found, occupants, places)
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
    widened = await _widen(source, None)
    return widened.ranked, widened.answer


def _widest(source: InCluster) -> int:
    search = source.search
    unchanged = widest_unchanged(search, source.layout)
    return min(filter(None, (source.settings.window, search.narrow_rescore(), unchanged)))


async def _widen(source: InCluster, bare: Lister | None) -> _Widened:
    search, settings, reader = source.search, source.settings, source.reader
    start = 0 if source.sort.is_backward else search.start
    widest = _widest(source)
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
    answer: Answer[Any]
    if bare:
        answer = await _ask_bare(bare, body)
    else:
        answer = await source.ask(search.params, body, _PLACED_HITS)
    source.check_indices(answer.hits[: settings.window])
    hits: list[Any] = answer.hits
    if not bare:
        hits = await _described(source, hits)

    window = hits[: settings.window]
    candidates = reader.candidates(window)
    await source.check_groups_arrived(window, candidates)
    shares = await source.counted_shares(answer, window)
    gathered = source.gathered(window, candidates, shares, may_be_moved=True)
    gathered.is_narrowed = len(window) < settings.window
    if len(hits) >= size:
        may_have_more = size == wanted
    else:  # a pipeline that cuts each answer short still gives further hits for a further page
        is_later = bool(start or search.cursor)
        total = answer.total
        may_have_more = has_pipeline and is_later and (total is None or total > len(hits))
    return _Widened(answer, hits, may_have_more, await source.rank(gathered, window))


async def _ask_bare(lister: Lister, body: dict[str, Any]) -> Answer[Listed]:
    """Raises `StaleWindow` if some clause puts more into a hit, as a hidden `inner_hits` does."""
    try:
        answer = await lister.ask(lister.source.search.params, body, decoder=_BARE_HITS)
    except (Degraded, msgspec.ValidationError) as fault:
        if isinstance(fault, ClusterFault) and fault.code > 500:
            raise
        raise StaleWindow from fault
    ours = {*lister.source.reader.fields, lister.key and lister.key.field}
    fields = set().union(*[hit.fields for hit in answer.hits])
    names = set().union(*[hit.matched_queries or () for hit in answer.hits])
    if not (answer.parts.keys() <= SAFE_PARTS and fields <= ours and names <= {TAG_NAME}):
        raise StaleWindow
    return answer


def _copy_of_id(source: InCluster) -> Key | None:
    key = usable_key(source)
    return key if key and key.is_id else None


async def _described(source: InCluster, placed: list[_Placed]) -> list[Listed]:
    """The same hits with their groups and features."""
    if not placed:
        return []
    if not all(hit.id for hit in placed):
        raise Skipped("stored_fields")
    body = source.own_body({"query": with_these_ids(placed), "size": len(placed)})
    # Only stored fields hold a routing, and reading them is slow.
    key = None if any(hit.routing for hit in placed) else _copy_of_id(source)
    for named_by in dict.fromkeys([key, None]):
        with suppress(StaleWindow, KeyError):
            lister = Lister(source, named_by, by_id=False)
            answer = await lister.ask(source.own_params(), body, versions=placed[0].seq_no >= 0)
            found = {hit.identity: hit for hit in answer.hits}
            return [replace(found[hit.identity], score=hit.score, sort=hit.sort) for hit in placed]
    raise Degraded("index_changing")


def _on_display(answer: Answer[_Placed]) -> dict[Identity, PageHit]:
    whole = PAGE_HITS.decode(answer.reply.body).hits.hits
    return {hit.identity: shown for hit, shown in zip(answer.hits, whole, strict=True)}
