"""Second pass over UBI records: match each search's events to the results that it showed."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec import Struct

from reranker.clicks.spill import Spill
from reranker.clicks.tally import MAX_POSITION, ClickTally, ReadOptions
from reranker.clicks.ubi import NO_ID, Time, seconds

SHOWN = 0  # the `action` of an impression event
NO_BASE = "searches whose positions may start at 0 or 1 (say which with --position-base)"
MAX_RECORDS_PER_SEARCH = 2000
OVERUSED = f"records whose query_id occurs over {MAX_RECORDS_PER_SEARCH:,} times"

Result = tuple[str, str, int]  # qid, docno, position


class LoggedPage(Struct, array_like=True, tag=0, gc=False):
    query_id: str
    qid: str | None  # None if the search is left out
    ids: list[str] = []
    offset: int | None = None
    time: Time = None


class LoggedEvent(Struct, array_like=True, tag=1, gc=False):
    query_id: str
    action: int  # its bit
    object_id: str
    time: Time
    ordinal: int | None
    qid: str | None


_decode_lines = msgspec.json.Decoder(LoggedPage | LoggedEvent).decode_lines


def join(spill: Spill, tally: ClickTally, options: ReadOptions) -> None:
    """Count every result that the spilled searches showed."""
    for chunk in spill.chunks():
        searches: defaultdict[str, list[LoggedPage | LoggedEvent]] = defaultdict(list)
        for entry in _decode_lines(chunk):
            searches[entry.query_id].append(entry)
        results: list[Result] = []
        taken: list[int] = []
        for entries in searches.values():
            if len(entries) > MAX_RECORDS_PER_SEARCH:
                tally.skipped[OVERUSED] += len(entries)
                continue
            actions = _join_search(entries, tally, options.position_base)
            if tally.events is not None:
                tally.events += [
                    (entries[0].query_id, docno, position, action)
                    for (_, docno, position), bits in actions.items()
                    for bit, action in enumerate(options.actions)
                    if bits >> bit & 1
                ]
            results += actions
            taken += actions.values()
        tally.count(
            tally.number([result[:2] for result in results]),
            np.array([result[2] for result in results], np.int64),
            options.gains(np.array(taken, np.int64)),
        )


def _join_search(
    entries: list[LoggedPage | LoggedEvent], tally: ClickTally, base: int | None
) -> dict[Result, int]:
    """The actions, as bits, on each result shown under one query_id."""
    skipped = tally.skipped
    logged = [entry for entry in entries if isinstance(entry, LoggedPage)]
    events = [entry for entry in entries if isinstance(entry, LoggedEvent)]
    pages = _placed([page for page in logged if page.qid and page.ids], skipped)
    if not pages and all(page.qid for page in logged):
        pages = _from_impressions(logged, events, base, skipped)
    actions = {_result(page, slot): 0 for page in pages for slot in _slots(page, skipped)}
    tally.searches += len({page.qid for page in pages})

    for event in events:
        if event.action == SHOWN:
            continue
        result = _target(event, pages)
        if result:
            if actions[result] & event.action:
                skipped["repeated events"] += 1
            actions[result] |= event.action
        elif pages:
            skipped["events on documents that the search did not show"] += 1
        elif logged or any(other.action == SHOWN for other in events):
            skipped["events on searches that were skipped"] += 1
        else:
            skipped["events on searches that were never logged"] += 1
    return actions


def _slots(page: LoggedPage, skipped: Counter[str]) -> Sequence[int]:
    """The places on a page whose hits have ids."""
    if NO_ID not in page.ids:
        return range(len(page.ids))
    skipped["hits without an id"] += page.ids.count(NO_ID)
    return [slot for slot, docno in enumerate(page.ids) if docno != NO_ID]


def _result(page: LoggedPage, slot: int) -> Result:
    return page.qid or "", page.ids[slot], (page.offset or 0) + slot + 1


def _placed(pages: list[LoggedPage], skipped: Counter[str]) -> list[LoggedPage]:
    """The distinct pages in order of time, each with an offset."""
    if len(pages) < 2:
        return pages
    distinct: dict[tuple[object, ...], LoggedPage] = {}
    for page in sorted(pages, key=lambda page: seconds(page.time)):
        distinct.setdefault((page.qid, page.offset, *page.ids), page)
    if len(distinct) < len(pages):
        skipped["repeated search records"] += len(pages) - len(distinct)
    # Plain UBI has no offset. A later list of wholly new hits for the same text is the next page.
    earlier: defaultdict[str | None, list[str]] = defaultdict(list)
    for page in distinct.values():
        above = earlier[page.qid]
        if page.offset is None:
            repeated = set(above).intersection(page.ids) - {NO_ID}
            if repeated or len(above) + len(page.ids) > MAX_POSITION:
                above.clear()
            page.offset = len(above)
        above += page.ids
    return list(distinct.values())


def _from_impressions(
    logged: list[LoggedPage], events: list[LoggedEvent], base: int | None, skipped: Counter[str]
) -> list[LoggedPage]:
    """Without a list of hits, each impression event stands for a page of one result."""
    qid = logged[0].qid if logged else None
    seen = [
        (event, event.ordinal)
        for event in events
        if event.ordinal is not None and 0 <= event.ordinal < MAX_POSITION and (qid or event.qid)
    ]
    if not seen:
        if logged:
            skipped["searches with no hits and no impression events"] += 1
        elif any(event.action == SHOWN for event in events):
            skipped["searches with no query record, and no text or position in their events"] += 1
        return []
    if any(ordinal == 0 for _, ordinal in seen):
        base = 0
    if base is None:
        skipped[NO_BASE] += 1
        return []
    return [
        LoggedPage(event.query_id, qid or event.qid, [event.object_id], ordinal - base, event.time)
        for event, ordinal in sorted(seen, key=lambda pair: seconds(pair[0].time))
    ]


def _target(event: LoggedEvent, pages: list[LoggedPage]) -> Result | None:
    """The result that an event is about: the last showing before it, if there were several."""
    found = [page for page in pages if event.object_id in page.ids]
    if len(found) > 1:
        now = seconds(event.time)
        found = [page for page in found if seconds(page.time) <= now][-1:] or found
    return _result(found[0], found[0].ids.index(event.object_id)) if found else None
