"""Number the documents that a log names, and give each its groups."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import count, islice, repeat
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from indexer.basics.groups import Spellings, group_key
from indexer.errors import EvenrankError
from reranker.audit.inputs.roster import memberships
from reranker.core.candidates import GroupValue
from reranker.core.measures import Ints
from reranker.impressions import Window
from reranker.tables import group_frame, group_values

# From an index's name and some ids to a table of `docno` and the group columns, if there is one.
GroupSource = Callable[[str, list[str]], pd.DataFrame | None]
Document = tuple[Any, ...]  # its index, its id, and its value of each logged attribute


class Regrouping(NamedTuple):
    attributes: Sequence[str]  # those to report; any that the log lacks come from `source`
    source: GroupSource | None
    key: str | None  # the logged attribute by which `source` knows a document, if not by its id


class LogDocuments:
    def __init__(self, logged: Sequence[str], wanted: Regrouping, unknown: Sequence[str]) -> None:
        attributes, source, self._key = wanted
        self._logged, self._source = list(logged), source
        self.attributes = list(attributes or logged or ["group"])
        self.is_regrouped = not set(self.attributes) <= set(logged)
        if attributes and self.is_regrouped and source is None:
            raise EvenrankError(
                f"The log has the attributes {', '.join(logged) or '(none)'}. For any other, "
                "give a table of groups with --groups-from."
            )
        self.members = memberships(self.attributes, unknown)
        self.ids: list[str] = []
        self.spellings = {name: Spellings(limit=None) for name in self.attributes}
        self._numbers: defaultdict[Document, int] = defaultdict(count().__next__)
        self._by_id: dict[tuple[str, str], int] = {}

    def of_window(self, index: str, window: Window) -> Ints:
        values = [window.groups.get(name) or repeat(None) for name in self._logged]
        documents = zip(repeat(index), window.ids, *values)
        return np.fromiter(map(self._numbers.__getitem__, documents), np.int64, len(window.ids))

    def learn(self, index: str, ids: Iterable[str]) -> None:
        """After the last window: number those of `ids` that were in none."""
        self.settle()
        self._by_id |= {document[:2]: at for document, at in self._numbers.items()}
        missing = sorted(docno for docno in ids if (index, docno) not in self._by_id)
        values = {} if self.is_regrouped else self._look_up(index, missing)
        numbers = self.of_window(index, Window(missing, values))
        self._by_id |= {(index, docno): at for docno, at in zip(missing, numbers, strict=True)}

    def of_ids(self, index: str, ids: Iterable[str]) -> list[int]:
        """For documents that were given to `learn`."""
        return [self._by_id[index, docno] for docno in ids]

    def settle(self) -> None:
        """Give `members` the documents that are new."""
        new = list(islice(reversed(self._numbers), len(self._numbers) - len(self.ids)))[::-1]
        if not new:
            return
        frame = pd.DataFrame(new, columns=["_index", "_id", *self._logged], dtype=object)
        self.ids += frame["_id"].tolist()
        if self.is_regrouped:
            frame = pd.concat(self._regrouped(rows) for _, rows in frame.groupby("_index"))
        values = {
            name: [spellings[value] for value in frame[name].sort_index()]
            for name, spellings in self.spellings.items()
        }
        columns = group_frame(values)
        cells = [columns.get(f"group.{name}", columns["group"]) for name in self.members]
        for members, its_cells in zip(self.members.values(), cells, strict=True):
            codes, distinct = pd.factorize(its_cells)
            members.add(codes, distinct.tolist())

    def _regrouped(self, rows: pd.DataFrame) -> pd.DataFrame:
        found = self._look_up(rows["_index"].iloc[0], rows[self._key or "_id"].tolist())
        blank = [None] * len(rows)
        columns = {name: found.get(name, blank) for name in self.attributes}
        return pd.DataFrame(columns, index=rows.index, dtype=object)

    def _look_up(self, index: str, keys: list[Any]) -> dict[str, list[GroupValue]]:
        table = self._source(index, keys) if self._source and keys else None
        if table is None:
            return {}
        names = table["docno"].tolist()
        if self._key:
            names, keys = list(map(group_key, names)), list(map(group_key, keys))
        row_of = {name: row for row, name in enumerate(names)}
        rows = [row_of.get(key, -1) for key in keys]
        found = {
            name: np.append(x, [None])[rows].tolist() for name, x in group_values(table).items()
        }
        if len(found) == len(self.attributes) == 1:  # a lone attribute, whatever its name
            return dict(zip(self.attributes, found.values(), strict=True))
        return found
