"""The usual source: a window with nothing to display, and then the page's documents alone."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from reranker.engine import matches
from reranker.engine.hits import Hit
from reranker.proxy.indices.ranker import Gathered, Ranked, Ranker
from reranker.proxy.protocol.outcomes import Degraded, Skipped
from reranker.proxy.protocol.search import normalise
from reranker.proxy.search.answers import Answer, ask, object_id, shown_ids
from reranker.proxy.search.page import WHOLE_HITS, PageHit, can_look_up, look_up, search_page
from reranker.proxy.search.path import Page, Run
from reranker.proxy.search.window import StaleWindow, fetch_window, usable_key

ATTEMPTS_BY_ID = 2


class TwoSteps:
    def __init__(self, run: Run, ranker: Ranker) -> None:
        self._run, self._ranker, self._upstream = run, ranker, run.service.upstream
        self.search = normalise(run.visit, ranker.settings.window)
        if (layout := run.catalog.layouts.get(run.index.name)) is None:
            raise Degraded("index_not_ready", run.catalog.problems.get(run.index.name, ""))
        self._layout = layout
        # Replicas score and break ties differently; every step and page must see the same ones.
        self.search.params.setdefault("preference", run.draw)
        self._id_field = run.visit.id_field if run.index.logged else None
        self._wants_ids = run.index.logged or ranker.explains(run.visit)
        key = usable_key(layout, self.search, self._wants_ids, self._id_field)
        # The cheap key comes first, and then `_id`, which always exists.
        self._keys = iter([key] * bool(key) + [None] * ATTEMPTS_BY_ID)

    async def gather(self) -> Gathered:
        for key in self._keys:
            with suppress(StaleWindow):
                self._window = await fetch_window(
                    self._upstream, self._ranker, self._layout, self.search, key, self._id_field
                )
                return self._gathered()
        raise Degraded("index_changing")

    async def fetch_page(self, ranked: Ranked) -> Page | None:
        search, window = self.search, self._window
        end = search.start + search.size
        positions = ranked.order[search.start : end].tolist()
        if positions:
            positions += range(len(ranked.order), min(end, len(window.hits)))
        wanted = [window.hits[position] for position in positions]

        answer: Answer[Any] = window.answer
        if not (wanted and window.has_summaries):
            paged = {**search.body, "from": search.start, "size": search.size}
            answer = await ask(self._upstream, search.visit, search.params, paged, WHOLE_HITS)
        hits = answer.parsed.hits.hits
        if wanted:
            try:
                hits = await self._documents(wanted)
            except StaleWindow:
                return None
            # Each position keeps the engine's score, so that scores never rise down the list.
            for hit, in_its_place in zip(hits, window.hits[search.start :], strict=False):
                hit["_score"] = in_its_place.score
        response = answer.with_hits(hits)
        if answer is window.answer and window.shares is not None:
            matches.remove_from(response)
        shown = self._ids(wanted)
        if shown == []:
            shown = shown_ids(response, self._id_field)
        return Page(search.start, search.size, shown, response, answer.reply.headers)

    def _gathered(self) -> Gathered:
        layout = self._layout
        hits = self._window.hits[: self._ranker.settings.window]
        if self.search.visit.target != self._run.index.name and layout.indices:
            ours = [hit.index in layout.indices for hit in hits]
            # A model knows nothing of other indices' documents; a policy only needs their groups.
            if hits and not (all(ours) if self._ranker.model else any(ours)):
                raise Skipped("other_indices")
        candidates = replace(layout.reader.candidates(hits), ids=self._ids(hits))
        return Gathered(candidates, self._window.shares)

    def _ids(self, hits: list[Hit]) -> list[str] | None:
        if not self._wants_ids:
            return None
        return [object_id(hit.id, hit.source, self._id_field) for hit in hits]

    async def _documents(self, wanted: list[Hit]) -> list[PageHit]:
        search, window = self.search, self._window
        has_ids = window.key is None or window.key.is_id
        is_direct = search.visit.target == self._run.index.name
        is_routed = any(hit.routing for hit in wanted)
        if has_ids and is_direct and not is_routed and can_look_up(self._layout, search):
            hits = await look_up(self._upstream, self._layout, search, wanted)
            if hits is not None:
                return hits
        return await search_page(self._upstream, search, window, wanted)
