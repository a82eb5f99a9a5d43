"""The documents that a log has named, for counting them and for pages that have no window."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import pandas as pd

from reranker.core.candidates import GroupValue
from reranker.core.measures import Ints
from reranker.impressions import Impression, Window
from reranker.tables import group_values

MAX_WINDOWS_KEPT = 50_000  # one for each query

Groups = tuple[tuple[str, GroupValue], ...]  # a document's value of each attribute
# From an index's name and some ids to a table of `docno` and the group columns, if there is one.
GroupSource = Callable[[str, list[str]], pd.DataFrame | None]


def lot(record: Impression) -> int:
    """A number to choose among searches by, so that the order of the log does not choose."""
    return zlib.crc32(record.query_id.encode())


class Catalogue:
    """Numbers one index's documents, and remembers their groups and each query's window."""

    def __init__(self, ids: list[str], groups: list[Groups]) -> None:
        """All indices share `ids` and `groups`, which have an entry for each number."""
        self._ids, self._groups = ids, groups
        self._numbers: dict[str, int] = {}
        self._shared: dict[Groups, Groups] = {}  # so that equal values are stored once
        self._windows: dict[str, tuple[int, Ints]] = {}  # with the `lot` of the search that had it
        self._all_windows: list[Ints] = []
        self._attributes: tuple[str, ...] = ()
        self.wanted: set[str] = set()  # hits that were outside any window when they were read
        self.borrowed: Counter[str] = Counter()  # pages, by where their candidates came from

    def add(self, record: Impression, window: Window) -> Ints:
        """The number of each document of a logged window."""
        try:
            numbers = list(map(self._numbers.__getitem__, window.ids))
        except KeyError:
            rows = zip(window.ids, zip(*window.groups.values(), strict=True), strict=True)
            numbers = [
                self._number(docno, tuple(zip(window.groups, values, strict=True)))
                for docno, values in rows
            ]
        documents = np.array(numbers)
        kept = self._windows.get(record.user_query)
        is_new = kept is None and len(self._windows) < MAX_WINDOWS_KEPT
        if is_new or (kept is not None and lot(record) < kept[0]):
            self._windows[record.user_query] = lot(record), documents
        self._attributes = self._attributes or tuple(window.groups)
        return documents

    def look_up(self, index: str, source: GroupSource | None) -> None:
        """After the last window: ask `source` for the groups of hits that were in none."""
        self._all_windows = [self._windows[query][1] for query in sorted(self._windows)]
        missing = sorted(self.wanted - self._numbers.keys())
        table = source(index, missing) if source and missing else None
        if table is not None:
            table = table[table["docno"].isin(missing)]
            groups = group_values(table)
            is_lone = len(groups) == len(self._attributes) == 1
            names = self._attributes if is_lone else tuple(groups)
            self._attributes = self._attributes or names
            for docno, *values in zip(table["docno"], *groups.values(), strict=True):
                self._number(docno, tuple(zip(names, values, strict=True)))

    def complete(self, record: Impression) -> tuple[Window, Ints]:
        """A window that holds every hit of the page, and its documents' numbers."""
        window, hits = record.evenrank.window, record.query_response_hit_ids
        if window is None or not (window.ids and window.groups):
            numbers = self._with_borrowed_candidates(record)
            groups = {name: self._values(numbers, name) for name in self._attributes or ["group"]}
            return Window([self._ids[number] for number in numbers], groups), np.array(numbers)
        extra = [docno for docno in dict.fromkeys(hits) if docno not in window.ids]
        numbers = [self._number(docno) for docno in extra]
        window.ids = [*window.ids, *extra]
        for name, values in window.groups.items():
            values += self._values(numbers, name)
        return window, np.array([self._number(docno) for docno in window.ids])

    def _with_borrowed_candidates(self, record: Impression) -> list[int]:
        """The page, then the rest of a window for the same query, or else for some other.

        A hit that the window lacks replaces a document of its own group, which keeps the mix.
        """
        hits = [self._number(docno) for docno in record.query_response_hit_ids]
        origin, candidates = "nowhere", []
        if record.user_query in self._windows:
            origin, candidates = "same query", self._windows[record.user_query][1].tolist()
        elif self._all_windows:
            window = self._all_windows[lot(record) % len(self._all_windows)]
            origin, candidates = "other query", window.tolist()
        self.borrowed[origin] += 1
        shown = set(hits)
        others: defaultdict[Groups, list[int]] = defaultdict(list)
        for number in candidates:
            if number not in shown:
                others[self._groups[number]].append(number)
        for number in shown.difference(candidates):
            del others[self._groups[number]][-1:]
        return [*hits, *chain.from_iterable(others.values())]

    def _number(self, docno: str, groups: Groups = ()) -> int:
        if docno not in self._numbers:
            self._numbers[docno] = len(self._ids)
            self._ids.append(docno)
            self._groups.append(self._shared.setdefault(groups, groups))
        return self._numbers[docno]

    def _values(self, numbers: Sequence[int], attribute: str) -> list[GroupValue]:
        return [dict(self._groups[number]).get(attribute) for number in numbers]
