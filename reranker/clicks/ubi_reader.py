"""Read UBI records: note what documents looked like, and store the rest for the join."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
import pandas as pd

from indexer.basics.groups import folded
from reranker.clicks.database import ROWS_AT_ONCE, Database, as_rows_of, insert
from reranker.clicks.tally import MAX_POSITION, ClickTally, ReadOptions, by_pair
from reranker.clicks.ubi import Id, LoggedWindow, ServedSearch, UbiRecord, decode_record
from reranker.core.candidates import GroupValue
from reranker.features import ENGINE_SCORE
from reranker.impressions import TORN, UNREADABLE, check_format, decode_impression, is_torn
from reranker.tables import group_frame
from reranker.tables.reading import read_ahead

NO_TEXT = "(no text)"  # the qid of searches that only browse or filter
IMPRESSION = 0  # in place of an action's bit
MAX_ACTION_NAMES = 1000
LUCENE_NUMBERS = (
    "hit lists that hold Lucene's internal numbers, not ids: the UBI plugin logs those unless the "
    "search names an `object_id_field` in ext.ubi"
)
_MISSING = (None, "")

_ids = msgspec.json.Decoder(list[str]).decode
_values = msgspec.json.Decoder(list[float | str | None]).decode
_numbers = msgspec.json.Decoder(list[float | None]).decode
_groups = msgspec.json.Decoder(list[GroupValue]).decode

Layout = tuple[tuple[str, ...], tuple[str, ...]]  # the names of a window's attributes and features


class UbiReader:
    """Fills the database's tables `pages` and `events`."""

    def __init__(self, database: Database, tally: ClickTally, options: ReadOptions) -> None:
        self._database, self._tally, self._index = database, tally, options.index
        self._pages: list[tuple[object, ...]] = []
        self._events: list[tuple[object, ...]] = []
        self._qids: dict[Id | None, str] = {}  # by the text as it was typed
        self._bits = {name: 1 << bit for bit, name in enumerate(options.actions)}
        # The docnos that have been described, by the columns' names and then by qid.
        self._seen: defaultdict[object, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        self._documents: defaultdict[Layout, list[tuple[Any, ...]]] = defaultdict(list)
        self._new_documents = 0
        self._as_rows = {table: as_rows_of(database, table) for table in ("pages", "events")}

    def read(self, lines: Iterable[tuple[int, bytes]], source: str) -> None:
        """Take numbered JSON records, queries and events in any order."""
        for batch in read_ahead(self._batches(lines, source)):
            for table, rows in batch.items():
                insert(self._database, table, rows)

    def _batches(self, lines: Iterable[tuple[int, bytes]], source: str) -> Iterator[dict[str, Any]]:
        for number, line in lines:
            if len(self._pages) + len(self._events) + self._new_documents > ROWS_AT_ONCE:
                yield self._take()
            try:
                record = decode_record(line)
                action = record.action
                if action is not None:
                    self._event(record, action)
                    continue
                if record.evenrank:
                    check_format(record.evenrank.format, f"{source}, line {number}")
                self._query(record)
            except UNREADABLE as error:
                with suppress(*UNREADABLE):
                    decode_impression(line, f"{source}, line {number}")  # refuses a newer format
                torn = is_torn(line, error)
                self._tally.skipped[TORN if torn else "records that are not valid UBI"] += 1
                if not self._tally.first_unreadable:
                    self._tally.first_unreadable = f"{source}, line {number}: {error}"
        yield self._take()

    def _event(self, record: UbiRecord, action: str) -> None:
        tally, target = self._tally, record.target
        if action in tally.actions or action in self._bits or len(tally.actions) < MAX_ACTION_NAMES:
            tally.actions[action] += 1
        bit = self._bits.get(action, IMPRESSION)
        if bit == IMPRESSION and action != "impression":
            tally.skipped["events of other actions"] += 1
            return
        if record.query_id in _MISSING or target.object_id in _MISSING:
            tally.skipped["events without a query_id or an object_id"] += 1
            return
        if target.object_id_field:
            tally.id_fields.add(target.object_id_field)
        qid = ordinal = None
        if bit == IMPRESSION:
            qid = None if record.user_query is None else self._qid(record.user_query)
            ordinal = record.ordinal
        query_id, object_id = str(record.query_id), str(target.object_id)
        self._events.append((query_id, qid, record.time, bit, object_id, ordinal))

    def _query(self, record: UbiRecord) -> None:
        tally, served, ids = self._tally, record.evenrank, record.hit_ids
        if record.query_id in _MISSING:
            if not (isinstance(record.index, dict) or isinstance(record.create, dict)):
                tally.skipped["records without a query_id"] += 1
            return
        query_id, request = str(record.query_id), record.request
        offset = max(0, request.offset) if request else None  # None: the record does not tell
        if served:
            offset = served.offset
        reason = self._reason_to_leave_out(served, offset or 0, len(ids))
        if reason:
            tally.skipped[reason] += 1
            self._pages.append((query_id, None, None, [], None, True))
            return
        qid = self._qid(record.user_query)
        id_field = record.object_id_field or (request and request.object_id_field)
        if id_field:
            tally.id_fields.add(id_field)
        elif request and ids and all(map(str.isdecimal, ids)):
            # A click on the id 7 would land on whichever hit Lucene numbered 7.
            tally.skipped[LUCENE_NUMBERS] += 1
            ids = []
        if served:
            tally.indices.add(served.index)
            window = served.window or served.engines_window
            if window:
                self._describe(qid, window, ids)
        self._pages.append((query_id, qid, record.time, ids, offset, True))

    def _describe(self, qid: str, window: LoggedWindow, shown: list[str]) -> None:
        """Note the documents that are shown for the first time with these columns."""
        seen = self._seen[*window.groups, bool(window.engine_scores), *window.features][qid]
        if seen.issuperset(shown):
            return
        ids, new = _ids(window.ids), set(shown) - seen
        if new.isdisjoint(ids):  # a page beyond the window
            return
        scores = {ENGINE_SCORE: window.engine_scores} if window.engine_scores else {}
        layout = (tuple(window.groups), (*scores, *window.features))
        columns: list[list[Any]] = [ids, *map(_groups, window.groups.values())]
        columns += [*map(_numbers, scores.values()), *map(_values, window.features.values())]
        if set(map(len, columns)) != {len(ids)}:
            raise msgspec.ValidationError("the window's lists differ in length")
        places = [place for place, docno in enumerate(ids) if docno in new]
        self._documents[layout] += [(qid, *[one[place] for one in columns]) for place in places]
        self._new_documents += len(places)
        seen.update(new.intersection(ids))

    def _reason_to_leave_out(self, served: ServedSearch | None, offset: int, hits: int) -> str:
        if served and self._index not in (None, served.index):
            return f"searches on another index, {served.index!r}"
        # A sort by price says little about relevance, and a cursor hides the true positions.
        if served and served.status == "skipped" and not served.is_by_relevance:
            return "searches that the proxy passed through (sorts, scrolls)"
        if not 0 <= offset <= MAX_POSITION - hits:
            return f"pages outside positions 1 to {MAX_POSITION:,}"
        return ""

    def _qid(self, text: Id | None) -> str:
        """Searches that differ only in letter case or spacing are one query."""
        if text not in self._qids:
            qid = "" if text is None else folded(str(text))
            if qid:
                self._tally.texts.setdefault(qid, str(text).strip())
            self._qids[text] = qid or NO_TEXT
        return self._qids[text]

    def _take(self) -> dict[str, Any]:
        """The rows that wait, by table. The documents that wait go to the tally."""
        waiting = {"pages": self._pages, "events": self._events}
        self._pages, self._events = [], []
        for (attributes, features), documents in self._documents.items():
            qids, docnos, *values = zip(*documents, strict=True)
            columns = group_frame(dict(zip(attributes, values, strict=False)))
            for name, column in zip(features, values[len(attributes) :], strict=True):
                is_text = str in set(map(type, column))
                if is_text:
                    self._tally.categories.add(name)
                columns[name] = pd.Series(column, dtype="str" if is_text else float)
            self._tally.describe(by_pair(pd.DataFrame({"qid": qids, "docno": docnos, **columns})))
        self._documents.clear()
        self._new_documents = 0
        return {table: self._as_rows[table](rows) for table, rows in waiting.items() if rows}
