"""Ranks that start again on each page, as exports from a search interface have them."""

import logging
from collections.abc import Iterable

import pandas as pd

from indexer.basics.fields import find_name
from indexer.errors import EvenrankError

log = logging.getLogger(__name__)

PAGE_NAMES = ("page", "page_number", "page_no", "page_num", "page_index")
NEARLY_ALL = 0.8


def count_on(table: pd.DataFrame, name: str, source: str) -> pd.DataFrame:
    """The table, with the ranks in its column `name` counted on through the pages."""
    page = page_column(table, name)
    return table if page is None else Paging([table], name, page, source).counted_on(table)


def page_column(table: pd.DataFrame, name: str) -> str | None:
    page = find_name(PAGE_NAMES, table.columns) if {"qid", name} <= set(table) else None
    return page if page and table[page].dtype.kind in "iuf" else None


class Paging:
    """Reads all of a table's batches, since in a shuffled table one alone shows too little."""

    def __init__(self, batches: Iterable[pd.DataFrame], name: str, page: str, source: str) -> None:
        self._name, self._page, self._size = name, page, 0
        spans = self._spans(batches)
        lacks_a_page = spans.index.get_level_values(1).hasnans
        spans = spans[spans.index.get_level_values(1).notna()]
        pages = pd.Series(spans.index.get_level_values(1), spans.index)
        of_query = pages.groupby(level=0)
        # Where the page is a book's, only one of a query's pages has the first rank.
        starts_at_top = spans["min"] == min(1, spans["min"].min())
        is_later = (pages > of_query.transform("min")) | lacks_a_page  # as a first page often does
        shares = starts_at_top[is_later].mean(), starts_at_top.mean()
        if not all(share > NEARLY_ALL for share in shares):
            return
        where = f"In {source}, {name!r} starts again on each {page!r}"
        last_rank = spans["max"].max()
        if lacks_a_page or (spans["max"][pages < of_query.transform("max")] < last_rank).any():
            raise EvenrankError(
                f"{where}, and cannot be counted on, since the pages differ in length or lack a "
                f"number. Give each row its {name} in the whole list."
            )
        self._first_page = int(min(1, pages.min()))
        self._size = int(last_rank - spans["min"].min()) + 1
        log.info("%s, and is counted on through pages of %d.", where, self._size)

    def counted_on(self, batch: pd.DataFrame) -> pd.DataFrame:
        if not self._size:
            return batch
        ranks, pages = self._columns(batch)
        return batch.assign(**{self._name: ranks + (pages - self._first_page) * self._size})

    def _spans(self, batches: Iterable[pd.DataFrame]) -> pd.DataFrame:
        """The lowest and highest rank, by query and page."""

        def merged(parts: list[pd.DataFrame]) -> pd.DataFrame:
            by_page = pd.concat(parts).groupby(level=[0, 1], dropna=False)
            return by_page.agg({"min": "min", "max": "max"})

        parts = []
        for batch in batches:
            ranks, pages = self._columns(batch)
            by_page = ranks.groupby([batch["qid"].array, pages.to_numpy()], dropna=False)
            parts.append(by_page.agg(["min", "max"]).dropna())
            if sum(map(len, parts)) > 3 * len(parts[0]):  # so that memory does not follow traffic
                parts = [merged(parts)]
        return merged(parts)

    def _columns(self, batch: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
        both = batch.reindex(columns=[self._name, self._page])
        return both[self._name], pd.to_numeric(both[self._page], errors="coerce")
