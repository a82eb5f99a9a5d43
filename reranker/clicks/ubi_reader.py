"""Read UBI records: note what documents looked like, and store the rest for the join."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa

from indexer.basics.groups import folded
from reranker.clicks.database import ROWS_AT_ONCE, Database, insert
from reranker.clicks.tally import MAX_POSITION, ClickTally, ReadOptions, by_pair
from reranker.clicks.ubi import Id, LoggedWindow, ServedSearch, UbiRecord, decode_record
from reranker.core.candidates import GroupValue
from reranker.features import ENGINE_SCORE
from reranker.impressions import TORN, UNREADABLE, check_format, decode_impression, is_torn
from reranker.tables import group_frame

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

_TEXT, _INTEGER = pa.string(), pa.int32()
_RECORD = {"query_id": _TEXT, "qid": _TEXT, "time": _TEXT}
_PAGE = pa.struct(_RECORD | {"ids": pa.list_(_TEXT), "above": _INTEGER, "is_only_page": pa.bool_()})
_EVENT = pa.struct(_RECORD | {"action": _INTEGER, "object_id": _TEXT, "ordinal": _INTEGER})


class _NewDocuments:
    """Documents first seen in windows with one set of attributes and features."""

    def __init__(self) -> None:
        self._seen: defaultdict[str, set[str]] = defaultdict(set)  # docnos by qid
        self._start()

    def add(self, qid: str, window: LoggedWindow, shown: list[str]) -> None:
        seen = self._seen[qid]
        if seen.issuperset(shown):
            return
        ids, new = _ids(window.ids), set(shown) - seen
        places = [place for place, docno in enumerate(ids) if docno in new]
        if not places:  # a page beyond the window
            return
        # Decode everything first, so that a damaged record leaves no half row.
        groups = {name: _groups(raw) for name, raw in window.groups.items()}
        features: dict[str, list[Any]] = {}
        if window.engine_scores:
            features[ENGINE_SCORE] = _numbers(window.engine_scores)
        features |= {name: _values(raw) for name, raw in window.features.items()}
        if {len(ids), *map(len, groups.values()), *map(len, features.values())} != {len(ids)}:
            raise msgspec.ValidationError("the window's lists differ in length")
        for name, members in groups.items():
            self.groups[name] += [members[place] for place in places]
        for name, values in features.items():
            self.features[name] += [values[place] for place in places]
        self.pairs += [(qid, ids[place]) for place in places]
        seen.update(ids[place] for place in places)

    def move_to(self, tally: ClickTally) -> None:
        if not self.pairs:
            return
        columns = group_frame(self.groups)
        for name, values in self.features.items():
            if str in set(map(type, values)):
                tally.categories.add(name)
                columns[name] = pd.array(values, dtype="str")
            else:
                columns[name] = np.array(values, float)
        pairs = pd.DataFrame(self.pairs, columns=["qid", "docno"], dtype="str")
        tally.describe(by_pair(pd.concat([pairs, pd.DataFrame(columns)], axis=1)))
        self._start()

    def _start(self) -> None:
        self.pairs: list[tuple[str, str]] = []
        self.groups: defaultdict[str, list[GroupValue]] = defaultdict(list)
        self.features: defaultdict[str, list[float | str | None]] = defaultdict(list)


class UbiReader:
    """Fills the database's tables `pages` and `events`."""

    def __init__(self, database: Database, tally: ClickTally, options: ReadOptions) -> None:
        self._database, self._tally, self._index = database, tally, options.index
        self._pages: list[tuple[object, ...]] = []
        self._events: list[tuple[object, ...]] = []
        self._qids: dict[Id | None, str] = {}  # by the text as it was typed
        self._bits = {name: 1 << bit for bit, name in enumerate(options.actions)}
        self._new_documents: defaultdict[tuple[str, ...], _NewDocuments] = defaultdict(
            _NewDocuments
        )

    def read(self, lines: Iterable[tuple[int, bytes]], source: str) -> None:
        """Take numbered JSON records, queries and events in any order."""
        for count, (number, line) in enumerate(lines, 1):
            if count % ROWS_AT_ONCE == 0:
                self._store()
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
        self._store()
        for documents in self._new_documents.values():
            documents.move_to(self._tally)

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
        columns = (*window.groups, ENGINE_SCORE if window.engine_scores else "", *window.features)
        documents = self._new_documents[columns]
        documents.add(qid, window, shown)
        if len(documents.pairs) > ROWS_AT_ONCE:
            documents.move_to(self._tally)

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

    def _store(self) -> None:
        for table, rows, kind in (("pages", self._pages, _PAGE), ("events", self._events, _EVENT)):
            if rows:
                insert(self._database, table, pa.Table.from_struct_array(pa.array(rows, kind)))
                rows.clear()
