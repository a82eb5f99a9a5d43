"""From a table to checked training data."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from indexer.basics.groups import group_key
from indexer.errors import EvenrankError
from reranker.core.candidates import GroupValue
from reranker.core.groups import check_protected
from reranker.core.measures import Floats
from reranker.models import CategoryInput, GroupInputs
from reranker.tables import AnyFrame, as_pandas, is_frame, join_labels, standardize, zero_unlisted
from reranker.training.datasets.columns import LEAST_ROWS, MAX_VALUES, Columns
from reranker.training.datasets.judgments import Folds, Judgments, LabelScale
from reranker.training.datasets.lists import Input, Lists
from reranker.training.datasets.parts import Parts
from reranker.training.datasets.summary import Summary, count_categories, summarize

log = logging.getLogger(__name__)

REQUIRED = ("qid", "docno", "label")
MAX_GROUPS = 100


@dataclass(frozen=True)
class GroupUse:
    """Which of the protected groups the score reads, and what they may do to it."""

    groups: tuple[int, ...] = ()  # positions in `Encoding.group_names`
    lift_only: bool = False  # a member never scores below its twin, whatever the labels say

    def inputs(self, judgments: Judgments) -> list[Floats]:
        """1 for a member and 0 for others. An unknown group is missing, or gets no lift."""
        unknown = 0.0 if self.lift_only else np.nan
        sides = judgments.sides[list(self.groups)]
        return [np.where(side == 0, unknown, side > 0) for side in sides]

    def raised(self, scores: Floats, judgments: Judgments, raises: Floats | None) -> Floats:
        """The scores, with one amount added for each of these groups."""
        if raises is None:
            return scores
        return scores + raises @ (judgments.sides[list(self.groups)] > 0)


@dataclass(frozen=True)
class Encoding:
    """How rows become numbers. All parts of the data share one."""

    inputs: tuple[Input, ...]  # the numeric features, then the category inputs
    protected: tuple[GroupInputs, ...]
    singles_out: bool  # the user named some groups, and left others of each attribute unnamed
    labels: LabelScale
    folds: Folds

    @property
    def feature_names(self) -> tuple[str, ...]:
        names = (one if isinstance(one, str) else one.feature for one in self.inputs)
        return tuple(dict.fromkeys(names))

    @property
    def category_inputs(self) -> tuple[CategoryInput, ...]:
        return tuple(one for one in self.inputs if isinstance(one, CategoryInput))

    @property
    def group_names(self) -> list[str]:
        if len(self.protected) == 1:
            return list(self.protected[0].groups)
        return [name for inputs in self.protected for name in inputs.names]

    @property
    def group_attributes(self) -> list[str]:
        return [inputs.attribute for inputs in self.protected for _ in inputs.groups]

    def group_inputs(self, use: GroupUse) -> tuple[GroupInputs, ...]:
        """The group inputs of a model that makes this `use` of them."""
        found, first = [], 0
        for inputs in self.protected:
            groups = tuple(name for at, name in enumerate(inputs.groups, first) if at in use.groups)
            if groups:
                complete = inputs.complete and not use.lift_only
                found.append(GroupInputs(inputs.attribute, groups, complete))
            first += len(inputs.groups)
        return tuple(found)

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
            lists.weights,
            lists.old_scores,
        )


@dataclass(frozen=True)
class TrainingData:
    parts: Parts[Lists]
    summary: Summary
    encoding: Encoding
    columns: Columns


def labelled(frame: AnyFrame, labels: Any, features: Sequence[str]) -> pd.DataFrame:
    """The standard table with its labels: its own, one for each row, or a table of judgments.

    A hit that the judgments omit for a judged query gets 0.
    """
    frame = as_pandas(frame)
    if frame.empty:
        raise EvenrankError("The table has no rows. Give one for each query and document.")
    if is_frame(labels) and len(labels.columns) > 1:
        qrels = as_pandas(labels, "the judgments")
        joined = join_labels(standardize(frame, features=features), qrels)
        frame = zero_unlisted(joined, qrels)
        count = frame["label"].count() - joined["label"].count()
        if count:
            log.info("%s rows are not in the judgments, and count as label 0.", f"{count:,}")
        return frame
    if labels is not None:
        labels = np.asarray(labels).ravel()
        if len(labels) != len(frame):
            raise EvenrankError(
                f"y has {len(labels):,} labels for {len(frame):,} rows. Give one for each row."
            )
        frame = frame.assign(label=labels)
    return standardize(frame, require=REQUIRED, features=features)


def describe(
    parts: Parts[Lists], columns: Columns, protected: Sequence[object], needs_groups: bool
) -> TrainingData:
    """Learn the data's sizes, categories and groups, and refuse what cannot be learned from."""
    categories = _category_inputs(count_categories(parts)) if columns.categorical else []
    unused = set(columns.categorical) - {one.feature for one in categories}
    reasons = dict.fromkeys(sorted(unused), f"no value has {LEAST_ROWS} judged rows")
    columns = replace(columns, left_out=columns.left_out | reasons)
    inputs: tuple[Input, ...] = (*columns.numeric, *categories)
    summary = summarize(parts, inputs)
    if not summary.rows:
        raise EvenrankError(
            f"The table has no judged row ({summary.unjudged:,} have a blank label). Add labels."
        )
    if not summary.labels_differ:
        raise EvenrankError(
            "Within each query, all judged documents have the same label, so there is no order "
            "to learn. Add documents with other labels, such as irrelevant ones with 0."
        )
    constant = [name for at, name in enumerate(columns.numeric) if summary.squares[at] <= 0]
    if not (summary.squares > 0).any():
        names = ", ".join(columns.numeric + columns.categorical)
        raise EvenrankError(f"Every feature is constant, empty or without repeats: {names}.")
    if constant:
        log.warning("Constant or empty features have no effect: %s.", ", ".join(constant))
    groups, singles_out = _protected_groups(summary.groups, protected)
    count = sum(len(inputs.groups) for inputs in groups)
    if count > MAX_GROUPS and needs_groups:
        raise EvenrankError(
            f"There are {count:,} groups to protect, and the limit is {MAX_GROUPS}. Name some "
            "with --protected, or ignore groups with --gamma 0."
        )
    folds = Folds.plan(summary.rows, summary.keys)
    labels = LabelScale(summary.label_levels, mostly_zero=2 * summary.zero_labels > summary.rows)
    encoding = Encoding(inputs, groups if count <= MAX_GROUPS else (), singles_out, labels, folds)
    return TrainingData(parts, summary, encoding, columns)


def _category_inputs(rows: Mapping[str, Counter[GroupValue]]) -> list[CategoryInput]:
    inputs = []
    for feature, counts in rows.items():
        common = sorted(str(value) for value in counts if value and counts[value] >= LEAST_ROWS)
        commonest = sorted(common, key=lambda value: -counts[value])[:MAX_VALUES]
        inputs += [CategoryInput(feature, (value,)) for value in sorted(commonest)]
    return inputs


def _protected_groups(
    rows: Mapping[str, Counter[GroupValue]], protected: Sequence[object]
) -> tuple[tuple[GroupInputs, ...], bool]:
    """The named groups, or else all; and whether each of their attributes has other groups."""
    spellings = {attribute: _spellings(values) for attribute, values in rows.items()}
    if not protected:
        every = (
            GroupInputs(attribute, tuple(names.values()), complete=True)
            for attribute, names in spellings.items()
            if len(names) > 1
        )
        return tuple(every), False
    check_protected(
        protected, (value for values in rows.values() for value in values), "judged row"
    )
    wanted = {group_key(value) for value in protected}
    for value in protected:
        if not any(group_key(value) in names for names in spellings.values()):
            raise EvenrankError(
                f"Training protects each attribute's groups, and {value!r} is a combination. "
                "Name its parts, or make the combination a column of its own."
            )
    named = tuple(
        GroupInputs(attribute, tuple(name for key, name in names.items() if key in wanted))
        for attribute, names in spellings.items()
        if not wanted.isdisjoint(names)
    )
    return named, all(len(one.groups) < len(spellings[one.attribute]) for one in named)


def _spellings(values: Counter[GroupValue]) -> dict[str, str]:
    """One spelling for each group, by key, in an order that does not depend on the rows'."""
    names = {name for value in values for name in (value if isinstance(value, tuple) else [value])}
    by_key = {group_key(name): name for name in sorted(filter(None, names))}
    return {key: by_key[key] for key in sorted(filter(None, by_key))}


def as_list(names: Any) -> list[Any]:
    """A lone name means a list of one, not of its letters."""
    if isinstance(names, str | Real):
        return [names]
    return [] if names is None else list(names)
