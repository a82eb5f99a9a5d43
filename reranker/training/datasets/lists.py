"""A table's judged rows, query by query, without a copy of its features."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from indexer.errors import EvenrankError
from reranker.core.candidates import GroupValue
from reranker.core.measures import Floats, Ints
from reranker.tables import by_query, group_columns, group_values


@dataclass(frozen=True)
class Attribute:
    codes: Ints  # into `values`, for each row of the table
    values: list[GroupValue]


@dataclass(frozen=True)
class Lists:
    """Query i owns the positions `offsets[i]:offsets[i + 1]` of `rows`, which index the table."""

    features: dict[str, NDArray[Any]]
    attributes: dict[str, Attribute]
    table_labels: Floats
    docnos: "pd.Series[str]"
    rows: Ints | slice
    offsets: Ints
    keys: NDArray[np.uint64]  # each query's hash, which is the same however the table is cut up
    unjudged: int = 0
    derived: dict[str, Floats] = field(default_factory=dict)  # features made for these rows alone

    def __len__(self) -> int:
        return int(self.offsets[-1])

    @property
    def labels(self) -> Floats:
        return self.table_labels[self.rows]

    def feature(self, name: str) -> Floats:
        if name in self.derived:
            return self.derived[name]
        return np.ascontiguousarray(self.features[name][self.rows], dtype=np.float64)

    def per_row(self, per_query: NDArray[Any]) -> NDArray[Any]:
        return np.repeat(per_query, np.diff(self.offsets))

    def document_keys(self) -> NDArray[np.uint64]:
        """A hash for each row, to order rows in a way that owes nothing to the table's order."""
        docnos = self.docnos.iloc[self.rows].to_numpy(dtype=object, na_value="")
        return pd.util.hash_array(pd.util.hash_array(docnos) ^ self.per_row(self.keys))

    def split(self, rows_each: int) -> list["Lists"]:
        """Cut between queries, into parts of about `rows_each` rows."""
        starts = np.searchsorted(self.offsets, np.arange(0, len(self), rows_each))
        cuts = np.unique([*starts, len(self.keys)])
        return [self._queries(first, end) for first, end in pairwise(cuts)] or [self]

    def _queries(self, first: int, end: int) -> "Lists":
        start, stop = self.offsets[first], self.offsets[end]
        return replace(
            self,
            rows=slice(start, stop) if isinstance(self.rows, slice) else self.rows[start:stop],
            offsets=self.offsets[first : end + 1] - start,
            keys=self.keys[first:end],
            unjudged=self.unjudged if first == 0 else 0,
        )


def judged_lists(frame: pd.DataFrame, features: Sequence[str], seed: int) -> Lists:
    """Arrange a standard table. Rows with a blank label are left out and counted."""
    labels = frame["label"].to_numpy(dtype=np.float64)
    if np.isinf(labels).any():
        qid = frame["qid"].iloc[int(np.isinf(labels).argmax())]
        raise EvenrankError(f"Query {qid!r} has an infinite label. Give a number, or a blank.")
    order, offsets = by_query(frame)
    if np.isnan(labels).any():
        judged = np.flatnonzero(~np.isnan(labels[order]))
        order, offsets = order[judged], np.unique(np.searchsorted(judged, offsets))
    qids = frame["qid"].iloc[order[offsets[:-1]]].to_numpy(dtype=object)
    in_place = len(order) == len(frame) and bool((order[1:] > order[:-1]).all())
    return Lists(
        features={name: _numbers(frame[name]) for name in features},
        attributes={
            name: _attribute(frame[column]) for name, column in group_columns(frame).items()
        },
        table_labels=labels,
        docnos=frame["docno"],
        rows=slice(0, len(order)) if in_place else order,
        offsets=offsets,
        keys=pd.util.hash_array(qids, hash_key=f"{seed % 2**64:016x}", categorize=False),
        unjudged=len(frame) - len(order),
    )


def _numbers(column: "pd.Series[Any]") -> NDArray[Any]:
    if isinstance(column.dtype, np.dtype):
        return column.to_numpy()
    return column.to_numpy(dtype=np.float64, na_value=np.nan)


def _attribute(column: "pd.Series[str]") -> Attribute:
    codes, texts = pd.factorize(column, use_na_sentinel=False)
    return Attribute(codes, list(group_values(pd.DataFrame({"group": texts}))["group"]))
