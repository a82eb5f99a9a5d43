"""The quick way: a window with nothing to display, and then the page's documents alone."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from reranker.core.candidates import Candidates
from reranker.impressions import Matches
from reranker.proxy.indices.ranker import Ranked
from reranker.proxy.protocol.outcomes import Degraded
from reranker.proxy.protocol.search import DISPLAY, SUMMARIES
from reranker.proxy.protocol.wire import without
from reranker.proxy.search import matches
from reranker.proxy.search.answers import LISTED_HITS, PAGE_HITS, Answer, Listed, shown_ids
from reranker.proxy.search.in_cluster import InCluster
from reranker.proxy.search.lineup import Lineup
from reranker.proxy.search.lister import Lister, StaleWindow, usable_key
from reranker.proxy.search.page import can_look_up, look_up, search_page
from reranker.proxy.search.paging import (
    SAFE_PARTS,
    FairList,
    as_page,
    counted_on,
    needs_own_summary,
    page_of,
)
from reranker.proxy.search.run import Page
from reranker.proxy.search.ties import with_ties_sampled
from reranker.proxy.search.top_ups import topped_up

ATTEMPTS_BY_ID = 2
_NOT_FOR_A_COUNT = DISPLAY | SUMMARIES | {"sort", "collapse", "rescore", "track_total_hits"}
Result = TypeVar("Result")


async def fair_page(source: InCluster) -> Page:
    return await _by_any_key(source, _fair_page)


async def ranking(source: InCluster) -> tuple[Ranked, Answer[Any]]:
    """The order alone, for shadow mode, and the answer that it came from."""

    async def rank(lister: Lister) -> tuple[Ranked, Answer[Any]]:
        window = await _first_hits(lister)
        return (await _rank(lister, window))[1], window

    return await _by_any_key(source, rank)


async def engines_window(source: InCluster) -> tuple[Candidates, Matches | None]:
    """The first hits as the engine lists them, for the log of a search that was skipped."""

    async def read(lister: Lister) -> tuple[Candidates, Matches | None]:
        window = await _first_hits(lister)
        found, ids = source.reader.candidates(window.hits), source.ids(window.hits)
        return Candidates(found.scores, found.groups, ids=ids), counted_on(source, window)

    return await _by_any_key(source, read)


async def count_matches(source: InCluster) -> Matches:
    """For the log: a search of its own, with the caller's query and filters."""
    search = source.search
    params, body = without(search.params, _NOT_FOR_A_COUNT), without(search.body, _NOT_FOR_A_COUNT)
    body = matches.with_counts(body, source.reader, intersect=False)
    answer = await source.ask(params, body | {"size": 0, "track_total_hits": False}, LISTED_HITS)
    return matches.matches_in(answer.reply.body, source.reader)


async def _by_any_key(source: InCluster, work: Callable[[Lister], Awaitable[Result]]) -> Result:
    """The cheap key comes first, and then `_id`, which always exists."""
    cheap = usable_key(source)
    for key in [*filter(None, [cheap]), *[None] * ATTEMPTS_BY_ID]:
        with suppress(StaleWindow):
            return await work(Lister(source, key, can_look_up(source, key)))
    raise Degraded("index_changing")


async def _first_hits(lister: Lister, size: int = 0, summaries: bool = False) -> Answer[Listed]:
    window = lister.source.settings.window
    answer = await lister.window(max(size, window), summaries)
    lister.source.check_indices(answer.hits[:window])
    return answer


async def _rank(lister: Lister, answer: Answer[Listed]) -> tuple[Lineup, Ranked]:
    source = lister.source
    settings, reader = source.settings, source.reader
    counted = await source.counted_shares(answer, answer.hits)
    shares = settings.shares if isinstance(settings.shares, dict) else counted
    lineup = await with_ties_sampled(lister, answer.hits[: settings.window])
    candidates = reader.candidates(lineup.candidates)
    await source.check_groups_arrived(lineup.candidates, candidates)
    lineup, retrieved = await topped_up(lister, lineup, candidates, shares), None
    if len(lineup.candidates) > len(candidates):
        candidates, retrieved = reader.candidates(lineup.candidates), len(candidates)
    is_rescored = source.search.narrow_rescore() is not None
    gathered = source.gathered(lineup.candidates, candidates, counted, is_rescored)
    gathered.retrieved = retrieved
    return lineup, await source.rank(gathered, lineup.window)


async def _fair_page(lister: Lister) -> Page:
    source, search, key = lister.source, lister.source.search, lister.key
    reaches_window = search.start < source.settings.window and not source.sort.is_backward
    size = max(source.settings.window, search.start + search.size if reaches_window else 0)
    has_summaries = (
        search.narrow_rescore() is None
        and search.has_plain_summaries()
        and not needs_own_summary(source)
    )
    window = await _first_hits(lister, size, has_summaries)
    lineup, ranked = await _rank(lister, window)

    fair, known = FairList(lineup, ranked, source.sort), window.hits
    cursor = fair.engines_cursor(search.cursor)
    start = fair.start_in(known, search, cursor)
    if start is None:
        places = await lister.stretch(search.paging(cursor))
    else:
        places = known[start : start + search.size]
        if len(places) < search.size and len(known) == size:
            rest = {"search_after": known[-1].sort} if cursor else {"from": start + len(places)}
            places += await lister.stretch(rest | {"size": search.size - len(places)})

    wanted, found = fair.occupants(places, start), None
    if wanted and can_look_up(source, key):
        found = await look_up(source, key, wanted)
    if wanted and not found:
        found = await search_page(source, key, wanted)
    hits = fair.in_places(found or [], wanted, places)

    answer: Answer[Any] = window
    response = as_page(source, window, hits)
    if not (hits and has_summaries and response.keys() <= SAFE_PARTS):
        answer = await source.ask(search.params, search.body | search.paging(cursor), PAGE_HITS)
        response = answer.with_hits(hits or answer.hits)
    shown = source.ids(wanted)
    if shown == []:
        shown = shown_ids(response, source.id_field)
    offset, headers = fair.offset(places, start), answer.reply.headers
    return page_of(source, ranked, window, offset, shown, response, headers)
