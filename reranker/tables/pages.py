"""Ranks that start again on each page, as exports from a search interface have them."""

import logging

import pandas as pd

from indexer.basics.fields import find_name
from indexer.errors import EvenrankError

log = logging.getLogger(__name__)

PAGE_NAMES = ("page", "page_number", "page_no", "page_num", "page_index")


class Paging:
    """Counts one column's ranks on through the pages, in all batches of one table."""

    def __init__(self, name: str, source: str) -> None:
        self._name, self._source = name, source
        self._size = self._first_page = self._first_rank = 0  # known once the ranks have restarted

    def true_ranks(self, table: pd.DataFrame) -> pd.Series:
        ranks, page = table[self._name], find_name(PAGE_NAMES, table.columns)
        if page is None or "qid" not in table or table[page].dtype.kind not in "iuf":
            return ranks
        pages = table[page]
        spans = ranks.groupby([table["qid"].array, pages.array]).agg(["min", "max"]).dropna()
        numbers = pd.Series(spans.index.get_level_values(1), spans.index)
        of_query = numbers.groupby(level=0)
        if not self._size:
            # A page of a book or of a PDF has nothing to do with the rank.
            later = spans["min"][numbers > of_query.transform("min")]
            if not (later == ranks.min()).mean() > 0.5 or ranks.min() > 1:
                return ranks
            self._first_page, self._first_rank = min(1, int(pages.min())), int(ranks.min())
            self._size = int(ranks.max()) - self._first_rank + 1
            log.info("%s is counted on through pages of %d.", self._where(page), self._size)
        last_rank = self._first_rank + self._size - 1
        are_full = (spans["max"][numbers < of_query.transform("max")] == last_rank).all()
        if not are_full or ranks.max() > last_rank or (pages.isna() & ranks.notna()).any():
            raise EvenrankError(
                f"{self._where(page)} cannot be counted on, since the pages differ in length or "
                f"lack a number. Give each row its {self._name} in the whole list."
            )
        return ranks + (pages - self._first_page) * self._size

    def _where(self, page: str) -> str:
        return f"In {self._source}, {self._name!r} starts again on each {page!r}, and"
