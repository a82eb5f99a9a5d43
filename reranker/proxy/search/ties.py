"""Let a tie that runs past the window's end take turns: each draw samples the whole of it."""

from collections import defaultdict
from collections.abc import Iterator

from reranker.proxy.protocol.sorts import SCORE
from reranker.proxy.search.answers import Listed
from reranker.proxy.search.lineup import Lineup, can_grow, seen_ranks
from reranker.proxy.search.lister import Lister
from reranker.proxy.search.tie_members import Tie


async def with_ties_sampled(lister: Lister, window: list[Listed]) -> Lineup:
    source, first = lister.source, _start_of_overflowing_tie(lister, window)
    if first is None:
        return Lineup.of(window)
    places = [at for at in range(first, len(window)) if not source.is_pinned(window[at])]
    sample = await _draws_sample(Tie(lister, window, first), len(places))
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


async def _draws_sample(tie: Tie, count: int) -> list[Listed]:
    """A shuffle visits every match, and each write changes it. So only a draw's first page
    shuffles. Its ids go into the books, and the draw's other pages look those up.

    The sample follows from the draw alone, so replicas that share no store still agree on it.
    """
    source = tie.lister.source
    ledgers = source.run.service.ledgers
    role = source.visit.headers.get("Authorization", "")  # another may see other documents
    name = source.name_in_books(tie.window, "tie", role, str(len(tie.window)))
    if not (told := await ledgers.first_told(name)):
        sample = (await tie.shuffled())[:count]
        ids = list(map(_id_of, sample))
        if len(ids) < count or (told := await ledgers.first_told(name, ids)) == ids:
            return sample
    return await _looked_up(tie, told, count)


async def _looked_up(tie: Tie, ids: list[str], count: int) -> list[Listed]:
    """The members with these ids, and others in the places of those that have left the tie."""
    by_id = defaultdict(list)  # an id can repeat across indices
    for hit in await tie.shuffled(among=ids):
        by_id[_id_of(hit)].append(hit)
    kept = [by_id[docno].pop(0) if by_id[docno] else None for docno in ids[:count]]
    kept += [None] * (count - len(kept))
    spare: Iterator[Listed] = iter(())
    if not all(kept):
        taken = {hit.identity for hit in kept if hit}
        spare = (hit for hit in await tie.shuffled() if hit.identity not in taken)
    return list(filter(None, (hit or next(spare, None) for hit in kept)))


def _id_of(hit: Listed) -> str:
    return hit.docno or hit.id
