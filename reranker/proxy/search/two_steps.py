"""The quick source: a window with nothing to display, and then the page's documents alone."""

import weakref
from contextlib import suppress
from typing import Any

from reranker.core.candidates import Candidates
from reranker.proxy.indices.inspection import Key, Layout
from reranker.proxy.indices.ranker import Gathered, Ranked, Ranker
from reranker.proxy.protocol.outcomes import Degraded
from reranker.proxy.protocol.search import Search
from reranker.proxy.search import matches
from reranker.proxy.search.answers import PAGE_HITS, Answer, Listed, ask, shown_ids
from reranker.proxy.search.in_cluster import InCluster, position_after, put_in_place
from reranker.proxy.search.lineup import Lineup
from reranker.proxy.search.page import can_look_up, look_up, search_page
from reranker.proxy.search.path import Page, Run
from reranker.proxy.search.window import Lister, StaleWindow

ATTEMPTS_BY_ID = 2
# The parts of the window's answer that may reach the caller. None of them can hold a document.
_SAFE_PARTS = frozenset(
    {"took", "timed_out", "terminated_early", "num_reduce_phases", "phase_took", "pit_id"}
    | {"_shards", "_clusters", "hits", "aggregations", "suggest"}
)


class TwoSteps(InCluster):
    def __init__(self, run: Run, ranker: Ranker, search: Search, layout: Layout) -> None:
        super().__init__(run, ranker, search, layout)
        # For its helpers, so that no cycle keeps each answer alive until the collector runs.
        self._weakly: InCluster = weakref.proxy(self)
        # The cheap key comes first, and then `_id`, which always exists.
        key = self._usable_key()
        by_id: list[Key | None] = [None] * ATTEMPTS_BY_ID
        self._keys = iter([key, *by_id] if key else by_id)
        self._is_rescored = search.narrow_rescore() is not None
        self._has_summaries = (
            not run.is_after_the_answer
            and search.start < ranker.settings.window
            and not self._is_rescored
            and search.has_plain_summaries()
        )

    async def gather(self) -> Gathered:
        settings = self.ranker.settings
        while True:
            with suppress(StaleWindow):
                await self._fetch_window()
                shares = settings.shares if isinstance(settings.shares, dict) else None
                counted = None
                if settings.shares == "matches":
                    body = self._window.reply.body
                    shares = counted = matches.counts_in(body, self.reader, settings.intersect)
                lineup = Lineup(self._weakly, self._lister, self._window.hits[: settings.window])
                self._lineup = lineup
                await lineup.take_turns()
                candidates = self.reader.candidates(lineup.candidates)
                await self.check_groups_arrived(candidates)
                retrieved = None
                if await lineup.top_up(candidates, shares):
                    retrieved = len(candidates)
                    candidates = self.reader.candidates(lineup.candidates)
                gathered = self.gathered(lineup.candidates, candidates, counted, self._is_rescored)
                gathered.retrieved = retrieved
                return gathered

    async def engines_window(self) -> Candidates:
        """The first hits as the engine lists them, for the log of a search that was skipped."""
        while True:
            with suppress(StaleWindow):
                await self._fetch_window()
                hits = self._window.hits[: self.ranker.settings.window]
                found = self.reader.candidates(hits)
                return Candidates(found.scores, found.groups, ids=self.ids(hits))

    async def fetch_page(self, ranked: Ranked) -> Page | None:
        search = self.search
        try:
            start, places = await self._places()
            order = ranked.order.tolist()
            wanted = [self._lineup.occupant(start + n, at, order) for n, at in enumerate(places)]
            hits = await self._documents(wanted) if wanted else []
        except StaleWindow:
            return None
        hits = [put_in_place(hit, place) for hit, place in zip(hits, places, strict=True)]

        answer: Answer[Any] = self._window
        response = self.with_hits(answer, hits)
        if not (hits and self._has_summaries and response.keys() <= _SAFE_PARTS):
            answer = await ask(self.upstream, self.visit, search.params, search.own_page, PAGE_HITS)
            response = answer.with_hits(hits or answer.hits)
        shown = self.ids(wanted)
        if shown == []:
            shown = shown_ids(response, self.id_field)
        return Page(start, search.size, shown, response, answer.reply.headers)

    async def _fetch_window(self) -> None:
        search, window = self.search, self.ranker.settings.window
        try:
            key = next(self._keys)
        except StopIteration:
            raise Degraded("index_changing") from None
        self._can_look_up = can_look_up(self, key)
        needs_tags = self._can_look_up and key is not None and not self.layout.is_one_shard
        self._lister = Lister(self._weakly, key, needs_tags)
        self._size = max(window, search.start + search.size if search.start < window else 0)
        self._window = await self._lister.window(self._size, self._has_summaries)
        self.check_indices(self._window.hits[:window])

    async def _places(self) -> tuple[int, list[Listed]]:
        """The page's first position, and the hits that the engine has there.

        There are none if the engine's own page is the answer.
        """
        search, known = self.search, self._window.hits
        start = position_after(search.cursor, known) if search.cursor else search.start
        if start is None:  # the walk is past the window, or the index has changed under it
            places = await self._lister.further(
                {"search_after": search.cursor, "size": search.size}
            )
            positions = {self._lister.identity(hit): at for at, hit in enumerate(known)}
            first = self._lister.identity(places[0]) if places else ()
            return positions.get(first, len(known)), places
        places = known[start : start + search.size]
        is_ours = places or self._lineup.has_trades
        if is_ours and len(places) < search.size and len(known) == self._size:
            rest = {"from": start + len(places), "size": search.size - len(places)}
            places += await self._lister.further(rest)
        return start, places

    async def _documents(self, wanted: list[Listed]) -> list[dict[str, Any]]:
        key = self._lister.key
        hits = await look_up(self, key, wanted) if self._can_look_up else None
        return hits or await search_page(self, key, wanted)

    def _usable_key(self) -> Key | None:
        key = self.layout.key
        if key is None or self.reader.source_paths or self.id_field:
            return None
        if self.pins or self.reader.needs_ids:
            return key if key.is_id else None
        return key if key.is_id or not self.reports_ids else None
