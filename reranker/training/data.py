"""From a table to checked training data."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from indexer.errors import EvenrankError, did_you_mean
from reranker.core.measures import Floats, Ints
from reranker.features import ENGINE_SCORE
from reranker.models import GroupInputs
from reranker.tables import feature_names, join_labels, standardize, zero_unlisted
from reranker.training.folds import Folds
from reranker.training.labels import LabelScale
from reranker.training.lists import Lists
from reranker.training.parts import Parts
from reranker.training.protection import MAX_GROUPS, protected_groups
from reranker.training.summary import Summary, summarize

log = logging.getLogger(__name__)

REQUIRED = ("qid", "docno", "label")


@dataclass(frozen=True)
class Judgments:
    """What the loss needs to know about the rows of some queries, features apart."""

    offsets: Ints
    labels: Floats  # shifted up to start at 0, if some were negative
    targets: Floats  # softmax(labels) within a query, before it is divided by its sum
    sides: NDArray[np.int8]  # (protected groups, rows): 1 member, -1 other, 0 unknown
    folds: NDArray[np.int32]

    def membership(self, group: int) -> Floats:
        """A protected group as a model's input: 1 for a member, 0 for others, NaN if unknown."""
        return np.where(self.sides[group] == 0, np.nan, self.sides[group] > 0)

    def take(self, rows: Ints) -> "Judgments":
        """These rows, which must keep each query together."""
        queries = np.searchsorted(self.offsets, rows, "right")
        offsets = np.flatnonzero(np.diff(queries, prepend=-1, append=-1))
        sides = np.ascontiguousarray(self.sides[:, rows])
        return Judgments(
            offsets if len(rows) else np.zeros(1, np.int64),
            self.labels[rows],
            self.targets[rows],
            sides,
            self.folds[rows],
        )

    @classmethod
    def join(cls, parts: Sequence["Judgments"]) -> "Judgments":
        return cls(
            np.concatenate([[0], *(np.diff(part.offsets) for part in parts)]).cumsum(),
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.targets for part in parts]),
            np.concatenate([part.sides for part in parts], axis=1),
            np.concatenate([part.folds for part in parts]),
        )


@dataclass(frozen=True)
class Schema:
    """What all parts of the data agree on."""

    features: tuple[str, ...]
    protected: tuple[GroupInputs, ...]
    labels: LabelScale
    folds: Folds

    @property
    def group_names(self) -> list[str]:
        if len(self.protected) == 1:
            return list(self.protected[0].groups)
        return [name for inputs in self.protected for name in inputs.names]

    def judgments(self, lists: Lists) -> Judgments:
        by_attribute = [np.empty((0, len(lists)), np.int8)]
        for inputs in self.protected:
            attribute = lists.attributes[inputs.attribute]
            by_value = np.nan_to_num(2 * inputs.encode(attribute.values) - 1).astype(np.int8)
            by_attribute.append(by_value.take(attribute.codes[lists.rows], axis=1))
        sides, labels = np.concatenate(by_attribute), lists.labels
        return Judgments(
            lists.offsets,
            self.labels.relevance(labels),
            self.labels.targets(labels),
            sides,
            self.folds.of(lists, sides),
        )


@dataclass(frozen=True)
class TrainingData:
    parts: Parts[Lists]
    summary: Summary
    schema: Schema


def labelled(
    frame: pd.DataFrame, qrels: pd.DataFrame | None, features: Sequence[str] | None
) -> pd.DataFrame:
    """The standard table with its labels. A hit that `qrels` omits for a judged query gets 0."""
    if qrels is None:
        return standardize(frame, require=REQUIRED, features=_as_list(features))
    joined = join_labels(standardize(frame, features=_as_list(features)), qrels)
    frame = zero_unlisted(joined, qrels)
    if count := frame["label"].count() - joined["label"].count():
        log.info("%s rows are not in the judgments, and count as label 0.", f"{count:,}")
    return frame


def with_features(
    frame: pd.DataFrame, wanted: Sequence[str] | None
) -> tuple[pd.DataFrame, list[str]]:
    """The names of the features to train on, and the table with a column for each."""
    offered, wanted = feature_names(frame), _as_list(wanted)
    stands_in = "score" in frame and ENGINE_SCORE not in offered
    if stands_in and (ENGINE_SCORE in wanted if wanted else not offered):
        frame, offered = frame.assign(**{ENGINE_SCORE: frame["score"]}), [*offered, ENGINE_SCORE]
    for name in wanted:
        if name not in offered:
            raise EvenrankError(
                f"The table has no numeric feature {name!r}.{did_you_mean(name, offered)} "
                f"Features: {', '.join(offered) or '(none)'}."
            )
    if not offered:
        raise EvenrankError(
            f"The table has no numeric feature column. Columns: {', '.join(frame.columns)}. "
            "Add features to judgments with `evenrank features`."
        )
    return frame, list(dict.fromkeys(wanted or offered))


def describe(
    parts: Parts[Lists],
    features: Sequence[str],
    protected: Sequence[object] | None,
    needs_groups: bool,
) -> TrainingData:
    """Read the data once, and refuse what cannot be learned from."""
    summary = summarize(parts, features)
    if not summary.rows:
        raise EvenrankError(
            f"The table has no judged row ({summary.unjudged:,} have a blank label). Add labels."
        )
    if not summary.labels_differ:
        raise EvenrankError(
            "Within each query, all judged documents have the same label, so there is no order "
            "to learn. Add documents with other labels, such as irrelevant ones with 0."
        )
    constant = [name for name, spread in zip(features, summary.squares, strict=True) if spread <= 0]
    if len(constant) == len(features):
        raise EvenrankError(f"Every feature is constant or empty: {', '.join(constant)}.")
    if constant:
        log.warning("Constant or empty features have no effect: %s.", ", ".join(constant))
    groups = protected_groups(summary.groups, _as_list(protected))
    count = sum(len(inputs.groups) for inputs in groups)
    if count > MAX_GROUPS and needs_groups:
        raise EvenrankError(
            f"There are {count:,} groups to protect, and the limit is {MAX_GROUPS}. Name some "
            "with --protected, or ignore groups with --colorblind --gamma 0."
        )
    folds = Folds.plan(summary.rows, summary.keys)
    labels = LabelScale(summary.label_levels, mostly_zero=2 * summary.zero_labels > summary.rows)
    schema = Schema(tuple(features), groups if count <= MAX_GROUPS else (), labels, folds)
    return TrainingData(parts, summary, schema)


def _as_list(names: Any) -> list[Any]:
    """A lone name means a list of one, not of its letters."""
    return [] if names is None else [names] if isinstance(names, str | Real) else list(names)
