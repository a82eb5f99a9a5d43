"""Ranks that start again on each page, as exports from a search interface have them."""

import logging
import math

import pandas as pd

from indexer.basics.fields import find_name
from indexer.errors import EvenrankError

log = logging.getLogger(__name__)

PAGE_NAMES = ("page", "page_number", "page_no", "page_num", "page_index")
NEARLY_ALL = 0.8


class Paging:
    """Counts one column's ranks on through the pages, in all batches of one table."""

    def __init__(self, name: str, source: str) -> None:
        self._name, self._source = name, source
        self._first_page = math.inf
        self._size = self._first_rank = 0  # known once the ranks have restarted

    def counted_on(self, table: pd.DataFrame) -> pd.DataFrame:
        page = find_name(PAGE_NAMES, table.columns) if {"qid", self._name} <= set(table) else None
        if page is None or table[page].dtype.kind not in "iuf":
            return table
        ranks, pages = table[self._name], table[page]
        spans = ranks.groupby([table["qid"].array, pages.to_numpy()]).agg(["min", "max"]).dropna()
        numbers = pd.Series(spans.index.get_level_values(1), spans.index)
        of_query = numbers.groupby(level=0)
        if not self._size:
            is_later = (numbers > of_query.transform("min")) | (pages.min() > self._first_page)
            self._first_page = min(self._first_page, 1, pages.min())
            # Where the page is a book's, only one of a query's pages has the first rank.
            starts_at_top = spans["min"] == min(1, ranks.min())
            shares = starts_at_top[is_later].mean(), starts_at_top.mean()
            if not all(share > NEARLY_ALL for share in shares):
                return table
            self._first_rank = int(ranks.min())
            self._size = int(ranks.max()) - self._first_rank + 1
            log.info("%s is counted on through pages of %d.", self._where(page), self._size)
        last_rank = self._first_rank + self._size - 1
        are_full = (spans["max"][numbers < of_query.transform("max")] == last_rank).all()
        if not are_full or ranks.max() > last_rank or (pages.isna() & ranks.notna()).any():
            raise EvenrankError(
                f"{self._where(page)} cannot be counted on, since the pages differ in length or "
                f"lack a number. Give each row its {self._name} in the whole list."
            )
        return table.assign(**{self._name: ranks + (pages - int(self._first_page)) * self._size})

    def _where(self, page: str) -> str:
        return f"In {self._source}, {self._name!r} starts again on each {page!r}, and"
