"""One fair search: window, ranking, page."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from traceback import format_exception
from typing import Any, TypeVar

from reranker.engine import matches as shares
from reranker.engine.hits import Hit
from reranker.impressions import UNREADABLE
from reranker.proxy.cluster.pool import Headers
from reranker.proxy.cluster.upstream import Upstream
from reranker.proxy.indices.catalog import Catalog
from reranker.proxy.indices.fair_index import FairIndex, Ranked
from reranker.proxy.indices.inspection import Key, Layout
from reranker.proxy.protocol.outcomes import Degraded, NotReranked, Refused, Skipped
from reranker.proxy.protocol.search import Search, normalise
from reranker.proxy.protocol.visit import Visit
from reranker.proxy.search.answers import Answer, ask
from reranker.proxy.search.draw import choose_draw
from reranker.proxy.search.lookup import can_look_up, look_up
from reranker.proxy.search.page import WHOLE_HITS, PageHit, fetch_page
from reranker.proxy.search.window import (
    StaleWindow,
    Window,
    fetch_window,
    object_id,
    object_id_field,
    usable_key,
)

ATTEMPTS_BY_ID = 2
Result = TypeVar("Result")


@dataclass(slots=True)
class FairPage:
    headers: Headers
    response: dict[str, Any]
    ranked: Ranked
    shown: list[str] | None  # the page's ids, if they came with the window


class FairSearch:
    """Each method raises `NotReranked` if the engine's own answer should go out instead."""

    def __init__(
        self, upstream: Upstream, catalog: Catalog, index: FairIndex, visit: Visit
    ) -> None:
        self.upstream, self.catalog, self.index, self.visit = upstream, catalog, index, visit
        self.explain = index.settings.explain and visit.options.explain is True
        self.seconds: dict[str, float] = {}  # by stage
        self._started = self._lap = time.perf_counter()

    async def page(self) -> FairPage:
        return await self._attempt(self._page)

    async def ranking(self) -> Ranked:
        """The fair order with no page, for shadow mode."""
        return await self._attempt(self._ranking)

    async def _attempt(
        self, step: Callable[[Search, Layout, Key | None], Awaitable[Result]]
    ) -> Result:
        """Try the cheap key first, and then `_id`, which always exists."""
        try:
            search, layout = self._prepare()
            key = usable_key(self.index, layout, search, self.index.logged or self.explain)
            async with asyncio.timeout(self.catalog.settings.server.deadline):
                for attempt in [key] * bool(key) + [None] * ATTEMPTS_BY_ID:
                    with suppress(StaleWindow):
                        return await step(search, layout, attempt)
        except NotReranked:
            raise
        except Refused as refusal:
            if refusal.code != 502:
                raise
            # A gateway may hang up on our requests, and still accept the caller's own.
            raise Degraded("engine_error", str(refusal.__cause__)) from refusal
        except TimeoutError:
            raise Degraded("deadline") from None
        except UNREADABLE as error:
            raise Degraded("unreadable_json", str(error)) from error
        except Exception as error:  # fairness must never take search down
            raise Degraded("internal_error", "".join(format_exception(error))) from error
        raise Degraded("index_changing")

    def _prepare(self) -> tuple[Search, Layout]:
        index, visit = self.index, self.visit
        search = normalise(visit, index.settings.window)
        if (layout := self.catalog.layouts.get(index.name)) is None:
            raise Degraded("index_not_ready", self.catalog.problems.get(index.name, ""))
        server = self.catalog.settings.server
        self._draw = choose_draw(
            search.selection, visit.key, visit.options.draw, server, time.time()
        )
        # Replicas score and break ties differently; every step and page must see the same ones.
        search.params.setdefault("preference", self._draw)
        return search, layout

    async def _ranking(self, search: Search, layout: Layout, key: Key | None) -> Ranked:
        window = await fetch_window(self.upstream, self.index, layout, search, key, summaries=False)
        return self._rank(search, layout, window)

    async def _page(self, search: Search, layout: Layout, key: Key | None) -> FairPage:
        index, end = self.index, search.start + search.size
        beyond = search.start >= index.settings.window
        window = await fetch_window(self.upstream, index, layout, search, key, summaries=not beyond)
        ranked = self._rank(search, layout, window)
        positions = ranked.order[search.start : end].tolist()
        if positions:
            positions += range(len(ranked.order), min(end, len(window.hits)))
        wanted = [window.hits[position] for position in positions]

        answer: Answer[Any] = window.answer
        if not (wanted and window.has_summaries):
            paged = {**search.body, "from": search.start, "size": search.size}
            answer = await ask(self.upstream, self.visit, search.params, paged, WHOLE_HITS)
        hits = answer.parsed.hits.hits
        if wanted:
            hits = await self._hits(search, layout, window, wanted)
            # Each position keeps the engine's score, so that scores never rise down the list.
            for hit, in_its_place in zip(hits, window.hits[search.start :], strict=False):
                hit["_score"] = in_its_place.score
        response = answer.with_hits(hits)
        if answer is window.answer and window.shares is not None:
            shares.remove_from(response)
        self._stage("page")
        response["took"] = int((self._lap - self._started) * 1000)
        id_field = object_id_field(index, search)
        shown = (
            [object_id(h.id, h.source, id_field) for h in wanted] if wanted and ranked.ids else None
        )
        return FairPage(answer.reply.headers, response, ranked, shown)

    async def _hits(
        self, search: Search, layout: Layout, window: Window, wanted: list[Hit]
    ) -> list[PageHit]:
        has_ids = window.key is None or window.key.is_id
        is_direct = self.visit.target == self.index.name and not any(h.routing for h in wanted)
        if has_ids and is_direct and can_look_up(layout, search):
            hits = await look_up(self.upstream, layout, search, wanted)
            if hits is not None:
                return hits
        return await fetch_page(self.upstream, search, window, wanted)

    def _rank(self, search: Search, layout: Layout, window: Window) -> Ranked:
        self._stage("window")
        index = self.index
        hits = window.hits[: index.settings.window]
        if self.visit.target != index.name and layout.indices:
            ours = [hit.index in layout.indices for hit in hits]
            # A model knows nothing of other indices' documents; a policy only needs their groups.
            if hits and not (all(ours) if index.model else any(ours)):
                raise Skipped("other_indices")
        ranked = index.rank(layout.reader.candidates(hits), self._draw, window.shares)
        if index.logged or self.explain:
            id_field = object_id_field(index, search)
            ranked.ids = [object_id(hit.id, hit.source, id_field) for hit in hits]
        self._stage("rank")
        return ranked

    def _stage(self, name: str) -> None:
        started, self._lap = self._lap, time.perf_counter()
        self.seconds[name] = self.seconds.get(name, 0.0) + self._lap - started
