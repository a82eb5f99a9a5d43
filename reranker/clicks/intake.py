"""First pass over UBI records: note what documents looked like, and file the rest by query_id."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from zlib import crc32

import msgspec
import numpy as np
import pandas as pd

from indexer.basics.groups import group_key
from reranker.clicks.join import SHOWN, LoggedEvent, LoggedPage
from reranker.clicks.spill import BUCKETS, Spill
from reranker.clicks.tally import MAX_POSITION, ClickTally, ReadOptions
from reranker.clicks.ubi import LoggedWindow, ServedSearch, UbiRecord, decode_record
from reranker.core.candidates import GroupValue
from reranker.features import ENGINE_SCORE
from reranker.impressions import TORN, UNREADABLE, check_format, decode_impression, is_torn
from reranker.tables import group_frame

NO_TEXT = "(no text)"  # the qid of searches that only browse or filter
MAX_ACTION_NAMES = 1000
LUCENE_NUMBERS = (
    "hit lists that hold Lucene's internal numbers, not ids: the UBI plugin logs those unless the "
    "search names an `object_id_field` in ext.ubi"
)
_ROWS_AT_ONCE = 10_000

_ids = msgspec.json.Decoder(list[str]).decode
_values = msgspec.json.Decoder(list[float | str | None]).decode
_numbers = msgspec.json.Decoder(list[float | None]).decode
_groups = msgspec.json.Decoder(list[GroupValue]).decode
_encode = msgspec.json.Encoder().encode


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

    def hand_over(self, tally: ClickTally) -> None:
        if not self.pairs:
            return
        columns = group_frame(self.groups)
        for name, values in self.features.items():
            if str in set(map(type, values)):
                tally.categories.add(name)
                columns[name] = pd.array(values, dtype="str")
            else:
                columns[name] = np.array(values, float)
        tally.describe(tally.number(self.pairs), pd.DataFrame(columns))
        self._start()

    def _start(self) -> None:
        self.pairs: list[tuple[str, str]] = []
        self.groups: defaultdict[str, list[GroupValue]] = defaultdict(list)
        self.features: defaultdict[str, list[float | str | None]] = defaultdict(list)


class Intake:
    def __init__(self, tally: ClickTally, spill: Spill, options: ReadOptions) -> None:
        self._tally, self._spill, self._index = tally, spill, options.index
        self._bits = {name: 1 << bit for bit, name in enumerate(options.actions)}
        self._new_documents: defaultdict[tuple[str, ...], _NewDocuments] = defaultdict(
            _NewDocuments
        )

    def read(self, lines: Iterable[tuple[int, bytes]], source: str) -> None:
        """Take numbered JSON records, queries and events in any order."""
        for number, line in lines:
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
                self._tally.example = self._tally.example or f"{source}, line {number}: {error}"
        for documents in self._new_documents.values():
            documents.hand_over(self._tally)

    def _event(self, record: UbiRecord, action: str) -> None:
        tally, target = self._tally, record.target
        if action in tally.actions or action in self._bits or len(tally.actions) < MAX_ACTION_NAMES:
            tally.actions[action] += 1
        bit = self._bits.get(action, SHOWN)
        if bit == SHOWN and action != "impression":
            tally.skipped["events of other actions"] += 1
        elif not record.names_a_hit:
            tally.skipped["events without a query_id or an object_id"] += 1
        else:
            if target.object_id_field:
                tally.id_fields.add(target.object_id_field)
            named = bit == SHOWN and record.user_query is not None
            self._file(
                LoggedEvent(
                    str(record.query_id),
                    bit,
                    str(target.object_id),
                    record.timestamp,
                    record.ordinal if bit == SHOWN else None,
                    self._qid(record) if named else None,
                )
            )

    def _query(self, record: UbiRecord) -> None:
        tally, served, ids = self._tally, record.evenrank, record.hit_ids
        if record.query_id in (None, ""):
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
            self._file(LoggedPage(query_id, None))
            return
        qid = self._qid(record)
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
        self._file(LoggedPage(query_id, qid, ids, offset, record.timestamp))

    def _describe(self, qid: str, window: LoggedWindow, shown: list[str]) -> None:
        columns = (*window.groups, ENGINE_SCORE if window.engine_scores else "", *window.features)
        documents = self._new_documents[columns]
        documents.add(qid, window, shown)
        if len(documents.pairs) > _ROWS_AT_ONCE:
            documents.hand_over(self._tally)

    def _reason_to_leave_out(self, served: ServedSearch | None, offset: int, hits: int) -> str:
        if served and self._index not in (None, served.index):
            return f"searches on another index, {served.index!r}"
        # A sort by price says little about relevance, and a cursor hides the true positions.
        if served and served.status == "skipped" and not served.is_by_relevance:
            return "searches that the proxy passed through (sorts, scrolls)"
        if not 0 <= offset <= MAX_POSITION - hits:
            return f"pages outside positions 1 to {MAX_POSITION:,}"
        return ""

    def _qid(self, record: UbiRecord) -> str:
        """Searches that differ only in letter case or spacing are one query."""
        qid = group_key(record.user_query)
        if qid:
            self._tally.texts.setdefault(qid, str(record.user_query).strip())
        return qid or NO_TEXT

    def _file(self, entry: LoggedPage | LoggedEvent) -> None:
        self._spill.add(crc32(entry.query_id.encode()) % BUCKETS, _encode(entry) + b"\n")
