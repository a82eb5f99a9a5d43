"""Let a tie that runs past the window's end take turns: each draw samples the whole of it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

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
    sample = await _draws_sample(lister, window, first, len(places))
    if len(sample) < len(places):  # the index has changed
        return Lineup.of(window)
    candidates = list(window)
    for at, hit in zip(places, sample, strict=True):
        candidates[at] = hit
    unsampled = {window[at].identity: window[at] for at in places}
    from_below = [hit for hit in sample if not unsampled.pop(hit.identity, None)]
    return Lineup(window, from_below, candidates, list(unsampled.values()))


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


async def _draws_sample(
    lister: Lister, window: list[Listed], first: int, count: int
) -> list[Listed]:
    """A shuffle visits every match, and each write changes it. So only a draw's first page
    shuffles. Its ids go into the books, and the draw's other pages look those up.
    """
    source, ledgers = lister.source, lister.source.run.service.ledgers
    role = source.visit.headers.get("Authorization", "")  # another may see other documents
    name = source.name_in_books(window, "tie", role, str(len(window)))
    shuffled: list[Listed] = []
    if not (told := await ledgers.first_told(name)):
        shuffled = await _sample(lister, window, first)
        ids = list(map(_id_of, shuffled[:count]))
        if len(ids) < count or (told := await ledgers.first_told(name, ids)) == ids:
            return shuffled[:count]

    by_id = defaultdict(list)  # an id can repeat across indices
    for hit in await _sample(lister, window, first, {"ids": {"values": told}}):
        by_id[_id_of(hit)].append(hit)
    kept = [by_id[docno].pop(0) if by_id[docno] else None for docno in told[:count]]
    kept += [None] * (count - len(kept))
    spare: Iterator[Listed] = iter(())
    if not all(kept):  # some have left the tie
        taken = {hit.identity for hit in kept if hit}
        shuffled = shuffled or await _sample(lister, window, first)
        spare = (hit for hit in shuffled if hit.identity not in taken)
    return list(filter(None, (hit or next(spare, None) for hit in kept)))


def _id_of(hit: Listed) -> str:
    return hit.docno or hit.id


async def _sample(lister: Lister, window: list[Listed], first: int, *among: Any) -> list[Listed]:
    """Members of the tie that starts at `first`, in an order that the draw seeds.

    They have the score and the sort values that they have in the engine's own list.
    """
    source, sort, last = lister.source, lister.source.sort, window[-1]
    deciding = source.deciding_keys(window)
    kept = sort.leading if sort.is_by_score else deciding
    order = [*sort.keys[:kept], SCORE, *sort.keys[max(deciding, sort.leading + 1) :]]
    floor = last.score if sort.is_by_score else lister.body.get("min_score")
    found = await _shuffled(lister, floor, order, among)

    def has_rule(hits: list[Listed]) -> bool:
        """OpenSearch's document-level rules add 1 to each score, and a random one is below 1."""
        return all((hit.sort[kept] if hit.sort else hit.score or 0) >= 1 for hit in hits)

    if sort.is_by_score and last.score and has_rule(found):
        rounding = float(np.spacing(np.float32(last.score))) / 2
        lower = await _shuffled(lister, last.score - 1 - rounding, order, among)
        found = lower if has_rule(lower) else found

    above = {hit.identity for hit in window[:first]}
    tied = [hit for hit in found if hit.identity not in above and may_join(source, hit, window)]
    for hit in tied:
        hit.score, values, hit.sort = last.score, hit.sort, None
        if values and last.sort:
            hit.sort = [*values[:kept], *last.sort[kept:deciding], *values[kept + 1 :]]
    return tied


async def _shuffled(
    lister: Lister, floor: Any, order: list[Any], among: Sequence[Any]
) -> list[Listed]:
    """Matches that score `floor` or more, with random scores in place of their own."""
    source = lister.source
    query: dict[str, Any] = lister.body.get("query") or {"match_all": {}}
    if floor is not None:
        query = {"function_score": {"query": query, "min_score": floor}}
    shuffled = {
        "query": {"bool": {"filter": [query, *among]}},
        "random_score": {"seed": int(source.run.identity.draw[:7], 16), "field": "_seq_no"},
        "boost_mode": "replace",
    }
    changes = {
        "query": {"function_score": shuffled},
        "sort": order,
        "min_score": None,
        "size": min(source.settings.window + len(source.pins), MAX_WINDOW),
    }
    # Visitors who share a draw send the very same request, so the engine may keep its answer.
    reads_ids = bool(lister.key and not lister.key.is_id)
    return await lister.chosen(changes, reads_ids, request_cache="true")
