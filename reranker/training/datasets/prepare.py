"""From a table to checked training data."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from indexer.basics.groups import group_key
from indexer.errors import EvenrankError, did_you_mean
from reranker.core.candidates import GroupValue
from reranker.features import ENGINE_SCORE
from reranker.models import GroupInputs
from reranker.tables import feature_names, join_labels, standardize, zero_unlisted
from reranker.training.datasets.judgments import Folds, Judgments, LabelScale
from reranker.training.datasets.lists import Lists
from reranker.training.datasets.parts import Parts
from reranker.training.datasets.summary import Summary, summarize

log = logging.getLogger(__name__)

REQUIRED = ("qid", "docno", "label")
MAX_GROUPS = 100


@dataclass(frozen=True)
class Encoding:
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
    encoding: Encoding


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
    encoding = Encoding(tuple(features), groups if count <= MAX_GROUPS else (), labels, folds)
    return TrainingData(parts, summary, encoding)


def protected_groups(
    rows: Mapping[str, Counter[GroupValue]], protected: Sequence[object] | None
) -> tuple[GroupInputs, ...]:
    """The named groups, or with none named, every group of an attribute that has several."""
    spellings = {attribute: _spellings(values) for attribute, values in rows.items()}
    if not protected:
        return tuple(
            GroupInputs(attribute, tuple(names.values()), complete=True)
            for attribute, names in spellings.items()
            if len(names) > 1
        )
    wanted = {group_key(value) for value in protected}
    known = [name for names in spellings.values() for name in names.values()]
    for value in protected:
        if not any(group_key(value) in names for names in spellings.values()):
            listed = ", ".join(known[:20]) + (", ..." if len(known) > 20 else "")
            raise EvenrankError(
                f"No judged row is in the protected group {str(value)!r}."
                f"{did_you_mean(str(value), known)} "
                + (f"Groups: {listed}." if known else "The table has no groups; see --group.")
            )
    return tuple(
        GroupInputs(attribute, tuple(name for key, name in names.items() if key in wanted))
        for attribute, names in spellings.items()
        if not wanted.isdisjoint(names)
    )


def _spellings(values: Counter[GroupValue]) -> dict[str, str]:
    """One spelling for each group, by key, in an order that does not depend on the rows'."""
    names = {name for value in values for name in (value if isinstance(value, tuple) else [value])}
    by_key = {key: name for name in sorted(filter(None, names)) if (key := group_key(name))}
    return dict(sorted(by_key.items()))


def _as_list(names: Any) -> list[Any]:
    """A lone name means a list of one, not of its letters."""
    return [] if names is None else [names] if isinstance(names, str | Real) else list(names)
