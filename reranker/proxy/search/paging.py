"""Cut a page from the fair list, by `from` or by a cursor, forwards or backwards.

The fair list has the engine's places with other occupants. So a page is found in two steps: the
places that the engine would show for it, and then who stands in each.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgspec

from reranker.engine.hits import Identity
from reranker.impressions import Matches
from reranker.proxy.cluster.pool import Headers
from reranker.proxy.indices.ranker import Ranked
from reranker.proxy.protocol.search import Search
from reranker.proxy.protocol.sorts import SCORE, Sort
from reranker.proxy.protocol.wire import write_object
from reranker.proxy.search import matches
from reranker.proxy.search.answers import Answer, Listed, PageHit
from reranker.proxy.search.in_cluster import InCluster
from reranker.proxy.search.lineup import Lineup
from reranker.proxy.search.run import Page

# The parts of a window's answer that may reach the caller. None of them can hold a document.
SAFE_PARTS = frozenset(
    {"took", "timed_out", "terminated_early", "num_reduce_phases", "phase_took", "pit_id"}
    | {"_shards", "_clusters", "hits", "aggregations", "suggest"}
)
Cursor = list[Any]


class FairList:
    """The places whose occupants a draw changes. Every other hit stays in its own."""

    def __init__(self, lineup: Lineup, ranked: Ranked, sort: Sort) -> None:
        self._sort, self._fields, self._window = sort, sort.fields, len(lineup.window)
        self._places = lineup.window + lineup.from_below
        self._occupants = [lineup.candidates[at] for at in ranked.order.tolist()] + lineup.waiting

    def engines_cursor(self, cursor: Cursor | None) -> Cursor | None:
        """The sort values of the place at which the caller saw `cursor`."""
        if not cursor:
            return None
        values: Cursor = msgspec.json.decode(write_object(cursor))
        if self._shows_own_values:
            for place, occupant in zip(self._places, self._occupants, strict=True):
                if _is_same_cursor(self._cursor_of(occupant, place), values):
                    return place.sort
        return values

    def start_in(self, known: list[Listed], search: Search, cursor: Cursor | None) -> int | None:
        """Where the page starts in the engine's list. None if only the engine can tell."""
        if self._sort.is_backward:
            return None
        if not cursor:
            return search.start
        ends = (at for at in range(len(known), 0, -1) if known[at - 1].sort == cursor)
        return next(ends, None)

    def occupants(self, places: Sequence[Listed], start: int | None) -> list[Listed]:
        if start is not None and start + len(places) <= self._window:  # they are the window's own
            return self._occupants[start : start + len(places)]
        positions = (self._positions.get(place.identity) for place in places)
        each = zip(positions, places, strict=True)
        return [place if at is None else self._occupants[at] for at, place in each]

    def offset(self, places: Sequence[Listed], start: int | None) -> int:
        """How many hits are above the page; for a cursor past the window, at least how many."""
        if start is not None:
            return start
        positions = (self._positions.get(place.identity, self._window) for place in places)
        return min([self._window, *positions])

    def in_places(
        self, hits: Sequence[PageHit], occupants: Sequence[Listed], places: Sequence[Listed]
    ) -> list[PageHit]:
        """Give each hit its place's score, so that scores fall, and a cursor that leads back."""
        for hit, occupant, place in zip(hits, occupants, places, strict=True):
            hit["_score"] = place.score
            if place.sort is not None:
                own = self._shows_own_values
                hit["sort"] = self._cursor_of(occupant, place) if own else place.sort
        return list(hits)

    @cached_property
    def _positions(self) -> dict[Identity, int]:
        return {place.identity: at for at, place in enumerate(self._places)}

    @cached_property
    def _shows_own_values(self) -> bool:
        """Applications also build cursors from a hit's score and fields, so its `sort` must be
        the same as those. That works only if the last value tells the hits apart.
        """
        rows = [hit.sort for hit in self._occupants if hit.sort]
        if not rows or self._fields[len(rows[0]) - 1 :] == [SCORE]:
            return False
        return len({row[-1] for row in rows}) == len(self._occupants)

    def _cursor_of(self, occupant: Listed, place: Listed) -> Cursor:
        values = list(occupant.sort or ())
        if SCORE in self._fields and place.sort:
            at = self._fields.index(SCORE)
            values[at] = place.sort[at]
        return values


def needs_own_summary(source: InCluster) -> bool:
    """Whether `max_score` is not to be had from the window. Engines differ on it here."""
    search = source.search
    return source.sort.is_backward or bool(search.cursor and search.asks_for("track_scores"))


def as_page(source: InCluster, window: Answer[Any], hits: list[PageHit]) -> dict[str, Any]:
    """The window's answer, as the answer for the page `hits`."""
    response = window.with_hits(hits)
    # After a cursor, the engine's best score is that of the hits which are left.
    if source.search.cursor and bytes(response["hits"].get("max_score", b"null")) != b"null":
        response["hits"]["max_score"] = hits[0]["_score"] if hits else None
    return matches.without_counts(response) if source.counts_matches else response


def page_of(
    source: InCluster,
    ranked: Ranked,
    window: Answer[Any],
    offset: int,
    shown: list[str] | None,
    response: dict[str, Any],
    headers: Headers | None = None,
) -> Page:
    size = source.search.size
    if source.sort.is_backward:  # the application turns it round
        size, shown = len(response["hits"]["hits"]), shown and shown[::-1]
    return Page(ranked, offset, size, shown, response, headers, counted_on(source, window))


def counted_on(source: InCluster, window: Answer[Any]) -> Matches | None:
    """The matches, if the window counted them and the log wants them."""
    is_wanted = source.counts_matches and source.run.index.logged
    return matches.matches_in(window.reply.body, source.reader) if is_wanted else None


def _is_same_cursor(ours: Cursor, theirs: Cursor) -> bool:
    """One that is built from `_id` and `_source` may spell its values otherwise."""
    if len(ours) != len(theirs) or not _is_same_value(ours[-1], theirs[-1]):
        return False
    # The last value names the hit, so a date before it need not be read.
    pairs = zip(ours[:-1], theirs, strict=False)
    return all(
        _is_same_value(a, b) or (isinstance(a, int) and isinstance(b, str)) for a, b in pairs
    )


def _is_same_value(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=2**-24)  # the index may keep single precision
    return bool(ours == theirs or str(ours) == str(theirs))
