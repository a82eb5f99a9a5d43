"""A table's judged rows, query by query, without a copy of its features."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from indexer.errors import EvenrankError
from reranker.core.candidates import GroupValue
from reranker.core.measures import Floats, Ints
from reranker.models.inputs import CategoryInput, GroupInputs, category_name
from reranker.models.model import feature_column
from reranker.tables import by_query, group_columns, group_values
from reranker.training.datasets.columns import OLD_ORDERS, Columns

# A numeric feature's name, a test of a categorical one, or the membership of one group.
Input = str | CategoryInput | GroupInputs
SampleWeight = Mapping[Any, float] | ArrayLike | None


@dataclass(frozen=True)
class CodedColumn:
    codes: Ints  # into `values`, for each row of the table
    values: list[GroupValue]


@dataclass(frozen=True)
class Lists:
    """Query i owns the positions `offsets[i]:offsets[i + 1]` of `rows`, which index the table."""

    numbers: dict[str, NDArray[Any]]  # by feature
    categories: dict[str, CodedColumn]  # by feature
    attributes: dict[str, CodedColumn]
    table_labels: Floats
    table_weights: Floats | None
    old_order: "pd.Series[Any] | None"  # one of the columns in OLD_ORDERS
    table_logged: list[NDArray[Any]]  # a click table's clicks and looks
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

    @property
    def weights(self) -> Floats | None:
        return None if self.table_weights is None else self.table_weights[self.rows]

    @property
    def old_scores(self) -> Floats | None:
        if self.old_order is None:
            return None
        sign = float(OLD_ORDERS[str(self.old_order.name)])
        return np.asarray(sign * self.old_order.to_numpy()[self.rows], np.float64)

    @property
    def logged(self) -> Floats | None:
        columns = [column[self.rows] for column in self.table_logged]
        return np.array(columns, np.float64) if columns else None

    def input(self, wanted: Input) -> Floats:
        """One of a model's inputs, for each row."""
        if isinstance(wanted, CategoryInput):
            column = self.categories[wanted.feature]
            by_code = np.array([value in wanted.values for value in column.values], np.float64)
            return by_code[column.codes[self.rows]]
        if isinstance(wanted, GroupInputs):
            column = self.attributes[wanted.attribute]
            return np.asarray(wanted.encode(column.values)[0][column.codes[self.rows]])
        if wanted in self.derived:
            return self.derived[wanted]
        return np.ascontiguousarray(self.numbers[wanted][self.rows], dtype=np.float64)

    def first_rows(self, count: int) -> dict[str, NDArray[Any]]:
        """The features of a few rows, as `Model.predict` takes them."""
        features = {name: values[self.rows][:count] for name, values in self.numbers.items()}
        for name, column in self.categories.items():
            features[name] = np.array(column.values, object)[column.codes[self.rows][:count]]
        return features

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


def judged_lists(
    frame: pd.DataFrame, columns: Columns, seed: int, sample_weight: SampleWeight = None
) -> Lists:
    """Arrange a standard table, less the rows that have a blank label or weigh nothing."""
    labels = frame["label"].to_numpy(dtype=np.float64)
    order, offsets = by_query(frame)
    weights = _weights(frame, sample_weight, order, offsets)
    kept = ~np.isnan(labels) if weights is None else ~np.isnan(labels) & (weights > 0)
    if not kept.all():
        positions = np.flatnonzero(kept[order])
        order, offsets = order[positions], np.unique(np.searchsorted(positions, offsets))
    if weights is not None and len(order):
        weights = weights / weights[order[offsets[:-1]]].mean()
    qids = frame["qid"].iloc[order[offsets[:-1]]].to_numpy(dtype=object)
    in_place = len(order) == len(frame) and bool((order[1:] > order[:-1]).all())
    return Lists(
        numbers={name: frame[feature_column(frame, name)].to_numpy() for name in columns.numeric},
        categories={name: _category(frame[name]) for name in columns.categorical},
        attributes={
            name: _attribute(frame[column]) for name, column in group_columns(frame).items()
        },
        table_labels=labels,
        table_weights=weights,
        old_order=frame[columns.old_order] if columns.old_order else None,
        table_logged=[frame[name].to_numpy() for name in columns.logged],
        docnos=frame["docno"],
        rows=slice(0, len(order)) if in_place else order,
        offsets=offsets,
        keys=pd.util.hash_array(qids, hash_key=f"{seed % 2**64:016x}", categorize=False),
        unjudged=int(np.isnan(labels).sum()),
    )


def _weights(frame: pd.DataFrame, given: SampleWeight, order: Ints, offsets: Ints) -> Floats | None:
    """Each row's weight, which is its query's."""
    if given is None:
        return None
    if isinstance(given, Mapping):
        given = frame["qid"].map({str(qid): weight for qid, weight in given.items()})
    weights = np.asarray(given, dtype=np.float64)
    if weights.shape != (len(frame),):
        raise EvenrankError(
            f"sample_weight has {weights.size:,} numbers for {len(frame):,} rows. Give one for "
            "each row, or a dict with one for each qid."
        )
    of_query = np.repeat(weights[order[offsets[:-1]]], np.diff(offsets))
    valid = (weights[order] == of_query) & (of_query >= 0) & np.isfinite(of_query)
    if not valid.all():
        qid = frame["qid"].iloc[order[valid.argmin()]]
        raise EvenrankError(
            f"Query {qid!r} needs one weight, of 0 or more, that is the same for all its rows."
        )
    return weights


def _category(column: "pd.Series[Any]") -> CodedColumn:
    try:
        codes, cells = pd.factorize(column)
    except TypeError as error:
        raise EvenrankError(
            f"The feature {column.name!r} holds lists or objects. Give one value for each row."
        ) from error
    values: list[GroupValue] = [*map(category_name, cells), None]
    return CodedColumn(codes % len(values), values)  # a blank's code is -1


def _attribute(column: "pd.Series[str]") -> CodedColumn:
    codes, texts = pd.factorize(column, use_na_sentinel=False)
    return CodedColumn(codes, list(group_values(pd.DataFrame({"group": texts}))["group"]))
