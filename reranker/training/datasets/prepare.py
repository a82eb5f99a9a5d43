"""From a table to checked training data."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd

from indexer.errors import EvenrankError
from reranker.core.candidates import GroupValue
from reranker.models import CategoryInput, GroupInputs
from reranker.tables import AnyFrame, as_pandas, is_frame, join_labels, standardize, zero_unlisted
from reranker.training.datasets.columns import LEAST_ROWS, MAX_VALUES, Columns
from reranker.training.datasets.groups import Groups, Mask
from reranker.training.datasets.judgments import Folds, Judgments, LabelScale
from reranker.training.datasets.lists import Input, Lists
from reranker.training.datasets.parts import Parts
from reranker.training.datasets.summary import Summary, count_values, summarize

log = logging.getLogger(__name__)

REQUIRED = ("qid", "docno", "label")
MAX_PENALISED = 100  # groups under a stated γ, each of which adds a pass over the rows


@dataclass(frozen=True)
class Encoding:
    """How rows become numbers. All parts of the data share one."""

    features: tuple[str | CategoryInput, ...]  # the numeric ones come first
    group_inputs: tuple[GroupInputs, ...]  # the groups that the score reads freely
    groups: Groups
    penalised: Mask  # by a stated γ
    labels: LabelScale
    folds: Folds

    @property
    def inputs(self) -> list[Input]:
        return [*self.features, *_one_by_one(self.group_inputs)]

    @property
    def feature_names(self) -> tuple[str, ...]:
        names = (one if isinstance(one, str) else one.feature for one in self.features)
        return tuple(dict.fromkeys(names))

    @property
    def category_inputs(self) -> tuple[CategoryInput, ...]:
        return tuple(one for one in self.features if isinstance(one, CategoryInput))

    def judgments(self, lists: Lists) -> Judgments:
        codes, labels = self.groups.encode(lists), lists.labels
        return Judgments(
            offsets=lists.offsets,
            labels=self.labels.relevance(labels),
            targets=self.labels.targets(labels),
            folds=self.folds.of(lists, codes),
            codes=codes,
            sides=self.groups.sides(self.penalised, codes),
            costs=np.zeros(len(lists)),
            weights=lists.weights,
            old_scores=lists.old_scores,
            logged=lists.logged,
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
    parts: Parts[Lists],
    columns: Columns,
    protected: Sequence[object],
    gamma: float | None,
    colorblind: bool,
) -> TrainingData:
    """Learn the data's sizes, categories and groups, and refuse what cannot be learned from.

    A stated `gamma` is the paper's: labels and penalty together decide what a group's input does.
    Without one, groups are no inputs, so that biased labels cannot mark anybody down.
    """
    groups = Groups.of(count_values(parts, attrgetter("attributes")), protected)
    penalised = groups.protected & bool(gamma)
    reads_groups = not colorblind and (bool(gamma) or (gamma == 0 and groups.singles_out))
    group_inputs = groups.model_inputs(groups.protected & reads_groups, complete=not protected)
    if gamma:
        _check_penalised(int(penalised.sum()), gamma)
    categories = _category_inputs(count_values(parts, attrgetter("categories")))
    unused = set(columns.categorical) - {one.feature for one in categories}
    reasons = dict.fromkeys(sorted(unused), f"no value has {LEAST_ROWS} judged rows")
    columns = replace(columns, left_out=columns.left_out | reasons)
    features: tuple[str | CategoryInput, ...] = (*columns.numeric, *categories)
    summary = summarize(parts, [*features, *_one_by_one(group_inputs)])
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
    if not (summary.squares[: len(features)] > 0).any():
        names = ", ".join(columns.numeric + columns.categorical)
        raise EvenrankError(f"Every feature is constant, empty or without repeats: {names}.")
    if constant:
        log.warning("Constant or empty features have no effect: %s.", ", ".join(constant))
    folds = Folds.plan(summary.rows, summary.keys)
    labels = LabelScale(summary.label_levels, mostly_zero=2 * summary.zero_labels > summary.rows)
    encoding = Encoding(features, group_inputs, groups, penalised, labels, folds)
    return TrainingData(parts, summary, encoding, columns)


def _category_inputs(rows: Mapping[str, Counter[GroupValue]]) -> list[CategoryInput]:
    inputs = []
    for feature, counts in rows.items():
        common = sorted(str(value) for value in counts if value and counts[value] >= LEAST_ROWS)
        commonest = sorted(common, key=lambda value: -counts[value])[:MAX_VALUES]
        inputs += [CategoryInput(feature, (value,)) for value in sorted(commonest)]
    return inputs


def _one_by_one(inputs: Sequence[GroupInputs]) -> list[GroupInputs]:
    return [GroupInputs(one.attribute, (group,)) for one in inputs for group in one.groups]


def _check_penalised(count: int, gamma: float) -> None:
    if not count:
        raise EvenrankError(
            f"γ = {gamma:g} needs two or more groups, and the table has fewer. "
            "Name its group column with --group, or train with --gamma 0."
        )
    if count > MAX_PENALISED:
        raise EvenrankError(
            f"There are {count:,} groups, and with a number for γ the limit is {MAX_PENALISED}. "
            "Name some with --protected, or leave out --gamma."
        )


def as_list(names: Any) -> list[Any]:
    """A lone name means a list of one, not of its letters."""
    if isinstance(names, str | Real):
        return [names]
    return [] if names is None else list(names)
