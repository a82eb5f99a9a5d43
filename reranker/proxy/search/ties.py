"""Let a tie that runs past the window's end take turns: each draw samples the whole of it."""

from collections import defaultdict
from itertools import chain
from typing import Any

from msgspec.structs import replace

from reranker.config import MAX_WINDOW
from reranker.proxy.protocol.sorts import SCORE
from reranker.proxy.search.answers import Listed
from reranker.proxy.search.lineup import Lineup, can_grow, may_join, seen_ranks
from reranker.proxy.search.lister import Lister


async def with_ties_sampled(lister: Lister, window: list[Listed]) -> Lineup:
    source, first = lister.source, _start_of_overflowing_tie(lister, window)
    if first is None:
        return Lineup.of(window)
    places = [at for at in range(first, len(window)) if not source.is_pinned(window[at])]
    sample = await _sample(lister, window, first)
    if len(sample) < len(places):  # the index has changed
        return Lineup.of(window)
    sample = await _as_on_first_page(lister, window, first, sample[: len(places)])
    candidates = list(window)
    for at, hit in zip(places, sample, strict=True):
        candidates[at] = hit
    in_window, in_sample = {hit.identity for hit in window}, {hit.identity for hit in sample}
    from_below = [hit for hit in sample if hit.identity not in in_window]
    waiting = [window[at] for at in places if window[at].identity not in in_sample]
    return Lineup(window, from_below, candidates, waiting)


def _start_of_overflowing_tie(lister: Lister, window: list[Listed]) -> int | None:
    """Nearly every window ends in some tie, and sampling one visits every match.

    So a tie takes turns if it is seen; or, on a page with no text, if it is half the window.
    """
    source, body = lister.source, lister.body
    if not can_grow(source, window) or "rescore" in body or "indices_boost" in body:
        return None
    last, deciding, fields = window[-1], source.deciding_keys(window), source.sort.fields
    # The sample is shuffled by a score of its own, which must stand where the real one decides.
    if SCORE in fields and not (source.sort.is_by_score and deciding <= source.sort.leading + 1):
        return None

    def is_tied(hit: Listed) -> bool:
        if hit.sort and last.sort:
            return hit.sort[:deciding] == last.sort[:deciding]
        return hit.score == last.score

    is_seen, is_long = is_tied(window[seen_ranks(source) - 1]), is_tied(window[len(window) // 2])
    if not (is_seen or (is_long and not source.visit.text)):
        return None
    first = next(at for at, hit in enumerate(window) if is_tied(hit))
    return first if first < len(window) - 1 else None


async def _as_on_first_page(
    lister: Lister, window: list[Listed], first: int, sample: list[Listed]
) -> list[Listed]:
    """The shuffle goes by sequence number, so each write changes the sample. A walk under way
    keeps the documents that it started with.
    """
    source, key, ids = lister.source, lister.key, [hit.id for hit in sample]
    field = key.field if key and not key.is_id else "_id"
    name = source.name_in_books(window, "tie", field, str(len(window)))
    told = await source.run.service.ledgers.first_told(name, ids)
    if told == ids:
        return sample
    earlier = await _sample(lister, window, first, {"terms": {field: told}})
    by_id = defaultdict(list)  # an id can repeat across indices
    for hit in {hit.identity: hit for hit in sample + earlier}.values():
        by_id[hit.id].append(hit)
    kept = [by_id[docno].pop(0) if by_id[docno] else None for docno in (told + ids)[: len(ids)]]
    others = chain(*by_id.values())  # for the places of those that have left the tie
    return [hit or next(others) for hit in kept]


async def _sample(lister: Lister, window: list[Listed], first: int, *among: Any) -> list[Listed]:
    """Members of the tie that starts at `first`, in an order that the draw seeds.

    They have the score and the sort values that they have in the engine's own list.
    """
    source, sort, last = lister.source, lister.source.sort, window[-1]
    deciding = source.deciding_keys(window)
    kept = sort.leading if sort.is_by_score else deciding
    query: dict[str, Any] = lister.body.get("query") or {"match_all": {}}
    floor = last.score if sort.is_by_score else lister.body.get("min_score")
    if floor is not None:
        query = {"function_score": {"query": query, "min_score": floor}}
    shuffled = {
        "query": {"bool": {"filter": [query, *among]}},
        "random_score": {"seed": int(source.run.identity.draw[:7], 16), "field": "_seq_no"},
        "boost_mode": "replace",
    }
    tie_breakers = sort.keys[max(deciding, sort.leading + 1) :]
    changes = {
        "query": {"function_score": shuffled},
        "sort": [*sort.keys[:kept], SCORE, *tie_breakers],
        "min_score": None,
        "size": min(len(window) + len(source.pins), MAX_WINDOW),
    }

    def as_listed(hit: Listed) -> Listed:
        if not (hit.sort and last.sort):
            return replace(hit, score=last.score, sort=None)
        values = [*hit.sort[:kept], *last.sort[kept:deciding], *hit.sort[kept + 1 :]]
        return replace(hit, score=last.score, sort=values)

    # Each page of a draw sends this again, and it visits every match, so the engine may keep it.
    found = await lister.chosen(changes, request_cache="true")
    above = {hit.identity for hit in window[:first]}
    tied = (hit for hit in found if hit.identity not in above and may_join(source, hit, window))
    return list(map(as_listed, tied))
