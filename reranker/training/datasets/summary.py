"""One pass over the data that learns its sizes, scales and groups."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from indexer.errors import EvenrankError
from reranker.core.candidates import GroupValue
from reranker.core.measures import Floats
from reranker.training.datasets.lists import CodedColumn, Input, Lists
from reranker.training.datasets.parts import Parts

MAX_LABEL_LEVELS = 256
# The top ranks of so few lists are too little to judge by. Longer than this, they are no pages.
FEW_LISTS, LONG_LIST = 50, 100


@dataclass(frozen=True)
class Summary:
    rows: int
    unjudged: int
    keys: NDArray[np.uint64]  # of the queries, sorted
    longest_list: int
    present: Floats  # for each input: how many rows have it,
    means: Floats  # their mean,
    squares: Floats  # and their summed squared distance from it
    label_levels: Floats  # distinct labels, rising, with the lowest and the highest among them
    labels_differ: bool  # within some query
    zero_labels: int

    @property
    def has_few_long_lists(self) -> bool:
        return len(self.keys) < FEW_LISTS and self.rows / len(self.keys) > LONG_LIST


def summarize(parts: Parts[Lists], inputs: Sequence[Input]) -> Summary:
    return _merge(parts.collect(_of_part, inputs))


def count_values(
    parts: Parts[Lists], columns: Callable[[Lists], dict[str, CodedColumn]]
) -> dict[str, Counter[GroupValue]]:
    """For each of the `columns`, how many rows have each value."""
    totals: dict[str, Counter[GroupValue]] = {}
    for part in parts.collect(_count_part, columns):
        for name, counts in part.items():
            totals.setdefault(name, Counter()).update(counts)
    return totals


def _count_part(
    lists: Lists, columns: Callable[[Lists], dict[str, CodedColumn]]
) -> dict[str, Counter[GroupValue]]:
    counts: dict[str, Counter[GroupValue]] = {name: Counter() for name in columns(lists)}
    for name, column in columns(lists).items():
        by_code = np.bincount(column.codes[lists.rows])
        for code in np.flatnonzero(by_code):
            counts[name][column.values[code]] += int(by_code[code])
    return counts


def _of_part(lists: Lists, inputs: Sequence[Input]) -> Summary:
    moments = np.array([_moments(lists.input(one)) for one in inputs]).reshape(-1, 3)
    for name, row in zip(inputs, moments, strict=True):
        if not np.isfinite(row).all():
            raise EvenrankError(
                f"The feature {name!r} has an infinite value, or one too large to square. "
                "Give a number, or a blank for a missing value."
            )
    labels = lists.labels
    return Summary(
        rows=len(lists),
        unjudged=lists.unjudged,
        keys=lists.keys,
        longest_list=int(np.diff(lists.offsets).max(initial=0)),
        present=moments[:, 0],
        means=moments[:, 1],
        squares=moments[:, 2],
        label_levels=_levels(labels),
        labels_differ=bool((labels != lists.per_row(labels[lists.offsets[:-1]])).any()),
        zero_labels=int(np.count_nonzero(labels == 0)),
    )


def _merge(parts: Sequence[Summary]) -> Summary:
    present = np.array([part.present for part in parts])
    means = np.array([part.means for part in parts])
    # Measured from one part's mean, a constant feature keeps a variance of exactly zero.
    origin = np.take_along_axis(means, present.argmax(axis=0)[None], axis=0)[0]
    mean = origin + (present * (means - origin)).sum(axis=0) / np.maximum(present.sum(axis=0), 1)
    between = (present * (means - mean) ** 2).sum(axis=0)
    return Summary(
        rows=sum(part.rows for part in parts),
        unjudged=sum(part.unjudged for part in parts),
        keys=np.sort(np.concatenate([part.keys for part in parts])),
        longest_list=max(part.longest_list for part in parts),
        present=present.sum(axis=0),
        means=mean,
        squares=np.sum([part.squares for part in parts], axis=0) + between,
        label_levels=_levels(np.concatenate([part.label_levels for part in parts])),
        labels_differ=any(part.labels_differ for part in parts),
        zero_labels=sum(part.zero_labels for part in parts),
    )


def _levels(labels: Floats) -> Floats:
    levels = np.unique(labels)
    kept = np.linspace(0, len(levels) - 1, min(len(levels), MAX_LABEL_LEVELS))
    return levels[kept.round().astype(np.int64)]


def _moments(values: Floats) -> tuple[float, float, float]:
    """How many values are present, their mean, and their summed squared distance from it."""
    missing = np.isnan(values)
    present = values[~missing] if missing.any() else values
    if not len(present):
        return 0, 0.0, 0.0
    with np.errstate(all="ignore"):  # the caller refuses what is not finite
        # Sums are taken around a real value, so that large ones such as timestamps do not cancel.
        distances = present - present[0]
        shift, squares = distances.mean(), np.einsum("i,i", distances, distances)
        return len(present), present[0] + shift, squares - len(present) * shift**2
