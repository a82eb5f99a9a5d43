"""Decide which of a table's columns are features, and give the reason for each that is not."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from indexer.errors import EvenrankError, did_you_mean
from reranker.features import ENGINE_SCORE, Provenance
from reranker.tables import feature_names, group_columns
from reranker.tables.leaks import known_only_after_search, leaking_columns
from reranker.tables.names import is_group, may_be_feature

log = logging.getLogger(__name__)

# The columns that may hold the order to beat, and the sign that makes higher better.
OLD_ORDERS = {"logged_rank": -1, "rank": -1, "score": 1, ENGINE_SCORE: 1}
LOGGED = ("logged_clicks", "logged_looks")  # what a click table's labels were made from
# A categorical feature gets one input for each of its commonest values that has enough rows.
MAX_VALUES, LEAST_ROWS = 100, 5

_SAMPLE_RUNS, _RUN_ROWS = 20, 500
_ENOUGH_TO_TELL = 50  # rows
_DATE = r"\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{4}"
_PERSONAL = re.compile(
    r"(\b|_)(gender|sex|race|ethnic\w*|religion|disab\w*|nationality|citizenship|marital|age|caste"
    r"|pregnan\w*|sexual\w*|veteran)(\b|_)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Columns:
    numeric: list[str]
    categorical: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # with the reason
    suspect: dict[str, str] = field(default_factory=dict)  # features to think twice about, and why
    old_order: str | None = None  # the first of OLD_ORDERS that the table has
    logged: tuple[str, ...] = ()  # LOGGED, if the table has them


def choose_columns(table: pd.DataFrame, named: Sequence[str], provenance: Provenance) -> Columns:
    """Take the `named` columns of a standard table, or else all that are safe to learn from."""
    others = other_columns(table)
    offered = [name for name in others if may_be_feature(name)]
    # Stray text among numbers is an error, but only in a column that might be used.
    in_question = [name for name in offered if name in named or not named]
    numbers = set(feature_names(table[["qid", "docno", *in_question]]))
    numbers -= set(provenance.categories or ())
    rows = sample(table)
    left_out = {}
    for name in others:
        if name in named:
            continue
        if name not in offered:
            left_out[name] = "the old order" if name in OLD_ORDERS else "an id, or replaced"
        elif named:
            left_out[name] = "not named as a feature"
        elif reason := _objection(rows, name, name in numbers, provenance):
            left_out[name] = reason
    chosen = list(dict.fromkeys(named)) or [name for name in offered if name not in left_out]
    if "score" in table and ENGINE_SCORE not in table:
        offered.append(ENGINE_SCORE)
        numbers.add(ENGINE_SCORE)
        if not named and numbers.isdisjoint(chosen):
            chosen.append(ENGINE_SCORE)
        if ENGINE_SCORE in chosen:
            left_out.pop("score", None)
    _check_chosen(chosen, offered, left_out)
    unexpected = [name for name in left_out if name in offered and not named]
    if unexpected:
        log.warning("Left out of the features: %s. The report says why.", ", ".join(unexpected))
    return Columns(
        numeric=[name for name in chosen if name in numbers],
        categorical=[name for name in chosen if name not in numbers],
        left_out=left_out,
        suspect=suspect_features(rows, chosen, provenance),
        old_order=old_order(rows),
        logged=logged_columns(rows),
    )


def old_order(rows: pd.DataFrame) -> str | None:
    """The column to compare a model with, if any."""
    usable = (name for name in OLD_ORDERS if name in rows and rows[name].dtype.kind in "iuf")
    return next((name for name in usable if rows[name].nunique() > 1), None)


def logged_columns(rows: pd.DataFrame) -> tuple[str, ...]:
    return LOGGED if old_order(rows) == "logged_rank" and set(LOGGED) <= set(rows) else ()


def suspect_features(
    rows: pd.DataFrame, features: Sequence[str], provenance: Provenance
) -> dict[str, str]:
    """The features that may give away the label or the group, with a warning for each."""
    present = [name for name in features if name in rows]  # `score` may stand in for one
    # What the engine computes is known at the time of the search.
    unvouched = [name for name in present if name not in provenance.definitions]
    leaks = leaking_columns(rows[unvouched], rows["label"].to_numpy())
    suspect = {}
    for name in present:
        if _stands_for_group(rows, name):
            suspect[name] = "gives the group away, so the model may mark a group down through it"
        elif name in leaks or (name in unvouched and known_only_after_search(name)):
            suspect[name] = (
                "may be known only after the search, as a click or a rater's grade is. If so, "
                "the figures mean nothing; name the real features with --feature"
            )
    for name, reason in suspect.items():
        log.warning("The feature %r %s.", name, reason)
    return suspect


def sample(table: pd.DataFrame) -> pd.DataFrame:
    """Runs of rows from all over the table, so that rows of one query tend to stay together."""
    if len(table) <= _SAMPLE_RUNS * _RUN_ROWS:
        return table
    starts = np.linspace(0, len(table) - _RUN_ROWS, _SAMPLE_RUNS).astype(np.int64)
    return table.take((starts[:, None] + np.arange(_RUN_ROWS)).ravel())


def other_columns(table: pd.DataFrame, features: Sequence[str] = ()) -> list[str]:
    """The columns that are neither ids, labels, groups nor these features."""
    taken = ("qid", "query", "docno", "label", *LOGGED, *features)
    return [name for name in table.columns if name not in taken and not is_group(name)]


def _check_chosen(chosen: list[str], offered: list[str], left_out: dict[str, str]) -> None:
    for name in chosen:
        if name not in offered:
            raise EvenrankError(
                f"The table has no feature {name!r}.{did_you_mean(name, offered)} "
                f"Features: {', '.join(offered) or '(none)'}."
            )
    if not chosen:
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in left_out.items())
        raise EvenrankError(
            "The table has no numeric feature, and no categorical one. Add features to judgments "
            f"with `evenrank features`, or name columns with --feature.{reasons}"
        )


def _objection(rows: pd.DataFrame, name: str, is_number: bool, provenance: Provenance) -> str:
    """Why a column is no feature unless it is named; empty if it is one."""
    if _stands_for_group(rows, name):
        return "gives the group away"
    if name in provenance.definitions:  # the engine computes it, at the time of the search
        return ""
    if name in ("index", "level_0") and rows[name].dtype.kind == "i" and rows[name].is_unique:
        return "row numbers, as `reset_index` leaves them"
    if is_number:
        return "known only after the search" if known_only_after_search(name) else ""
    if _PERSONAL.search(name):
        return "looks like a group; see --group"
    if provenance.definitions:
        return "text that is not among the features that the engine computes"
    filled = rows[rows[name].notna()]
    values = filled[name].astype(str)
    counts = values.value_counts()
    common = counts[counts >= LEAST_ROWS].head(MAX_VALUES)
    if len(counts) == 0 or counts.iloc[0] == len(rows):
        return "empty or constant"
    if rows[name].dtype.kind in "mM" or values.str.match(_DATE).all():
        return "dates or times; give them as numbers"
    if 2 * common.sum() < len(values):
        return "text with too many different values for a category"
    if len(filled) >= _ENOUGH_TO_TELL and len(counts) > 0.9 * filled["docno"].nunique():
        return "text that differs for each document"
    by_query = rows[name].astype(str).groupby(rows["qid"].array).nunique(dropna=False)
    if by_query.max() == 1 and len(rows) - len(by_query) >= _ENOUGH_TO_TELL:
        return "the same for all of a query's documents"
    # For text, a name is not enough: `position` may be a job's.
    if known_only_after_search(name) and leaking_columns(rows[[name]], rows["label"].to_numpy()):
        return "known only after the search"
    return ""


def _stands_for_group(rows: pd.DataFrame, name: str) -> bool:
    """Whether a column of a few values tells each row's group almost without fail."""
    column = rows[name]
    is_number = column.dtype.kind in "iufb"
    if is_number and len(np.unique(column.to_numpy()[: 3 * MAX_VALUES])) > MAX_VALUES:
        return False
    for attribute in group_columns(rows).values():
        known = (column.notna() & rows[attribute].notna()).to_numpy()
        values, distinct = pd.factorize(column[known] if is_number else column[known].astype(str))
        groups, names = pd.factorize(rows[attribute][known])
        # Among a few documents, any number would tell them all apart.
        most = len(names) if is_number else rows["docno"].nunique() // LEAST_ROWS
        if len(values) < _ENOUGH_TO_TELL or len(distinct) > most:
            continue
        # Guess each row's group: the commonest for its value, or else the commonest of all.
        rows_by_pair = pd.Series(groups).groupby([values, groups]).size()
        wrong_with = len(groups) - rows_by_pair.groupby(level=0).max().sum()
        wrong_without = len(groups) - np.bincount(groups).max()
        if wrong_with < 0.02 * wrong_without:
            return True
    return False
