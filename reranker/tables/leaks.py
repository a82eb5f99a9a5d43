"""Find the columns that give the label away, by their names or by their values.

A model that read one, such as hover time or a rater's grade, would look excellent in training,
and could not be served.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from reranker.core.measures import Floats, Ints

ENOUGH = 20  # clicks, rows or documents, for their pattern to be no accident
FEW_VALUES = 12  # as on a scale of grades

# Correlations with the label. A click is mostly luck, so no true feature comes near to it.
_EQUALS_GRADE, _EQUALS_CLICK = 0.98, 0.8
_ONE_RATER, _RATERS_TOGETHER = 0.6, 0.85
_EXPLAINS_LUCK = 0.3

_FOLLOWS_LABEL = "it follows the label, so it seems to be known only after the search"
_ONE_OF_SEVERAL = "with others like it, as raters' grades do, it gives the label away"
_FOLLOWS_POSITION = "it depends on the position alone, as a propensity does"
OF_THE_SEARCH = "it describes the search, not the document"

# Both are matched against a column's name, as words in lower case.
_OUTCOME = re.compile(
    r"\b(hover|dwell|mouse ?over|propensit|clicked|purchased|converted)"
    r"|\b(ipw|ips weight|scroll depth|time on page|time to click|click (time|timestamp|order))\b"
    r"|^((is|was|has|did) )?"
    r"(click|purchase|conversion|add(ed)? to (cart|basket)|apply|applied|viewed)$"
    r"|^((logged|shown|display|result|click) )?(position|pos)$"
)
_OF_THE_PAST = re.compile(r"avg|average|mean|median|past|prior|prev|previous|hist\w*|rate|\d+d")


def known_only_after_search(name: str) -> bool:
    """Whether a column's name says that it records a search's outcome, such as `hover_ms`."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+", " ", name).lower().split()
    # An average over earlier searches is known beforehand.
    if any(_OF_THE_PAST.fullmatch(word) for word in words):
        return False
    return bool(_OUTCOME.search(" ".join(words)))


def leaking_columns(
    columns: pd.DataFrame, labels: NDArray[Any], log: Sequence[NDArray[Any]] = ()
) -> dict[str, str]:
    """The columns whose values give the labels away, each with the reason.

    Args:
        columns: numbers or text, for a sample of rows.
        labels: each row's grade, NaN if it has none; in a log, whether it drew a click.
        log: in a log, numbers for each row's query and document, its position, and its search.
    """
    judged = ~np.isnan(labels.astype(np.float64))
    labels = labels[judged].astype(np.float64)
    if len(labels) < 2 * ENOUGH or labels.min() == labels.max():
        return {}
    values = {str(name): _numbers(column[judged], labels) for name, column in columns.items()}
    if not log:
        alone = [name for name in values if _follows(values[name], labels, _EQUALS_GRADE)]
        together = _raters({name: values[name] for name in values if name not in alone}, labels)
        return dict.fromkeys(alone, _FOLLOWS_LABEL) | dict.fromkeys(together, _ONE_OF_SEVERAL)
    return _leaks_in_log(values, labels, *(pd.factorize(numbers)[0] for numbers in log))


def _numbers(column: "pd.Series[Any]", labels: Floats) -> Floats:
    """NaN where a cell is blank. Text of a few values becomes how well each value does."""
    if column.dtype.kind in "iufb":
        numbers = column.to_numpy(np.float64, na_value=np.nan)
        return np.where(np.isfinite(numbers), numbers, np.nan)
    codes, distinct = pd.factorize(column.astype(str).where(column.notna()))
    worth = np.arange(len(distinct) + 1.0)
    if len(distinct) <= FEW_VALUES:
        sums, rows = np.bincount(codes + 1, labels - labels.min()), np.bincount(codes + 1)
        worth = 1 + sums / rows.clip(1)
    return np.where(codes < 0, np.nan, worth[codes + 1])


def _follows(values: Floats, labels: Floats, limit: float) -> bool:
    """Whether a column nearly equals the label, or is set just on the rows that did well."""
    values = np.nan_to_num(values)
    is_set, did_well = values != 0, labels > labels.min()
    if max(_correlation(values, labels), _correlation(is_set, did_well)) > limit:
        return True
    among_good, among_poor = is_set[did_well].mean(), is_set[~did_well].mean()
    # A rare outcome, such as a purchase, is set on few good rows, but on no others at all.
    expected_among_poor = among_good * np.count_nonzero(~did_well)
    if expected_among_poor < ENOUGH or is_set.sum() < ENOUGH:
        return False
    return bool(among_poor == 0 or (among_good > 0.5 and among_poor < 0.01))


def _raters(values: dict[str, Floats], labels: Floats) -> list[str]:
    """Columns of grades that each agree with the label, and whose mean all but equals it."""
    opinions = {}
    for name, column in values.items():
        given = ~np.isnan(column)  # a rater may have seen only some of the rows
        own, final = column[given], labels[given]
        if len(own) < ENOUGH or _correlation(own, final) < _ONE_RATER:
            continue
        on_labels_scale = np.abs(own - final).mean() < final.std() / 2
        if len(np.unique(own)) <= FEW_VALUES or on_labels_scale:
            opinions[name] = (column - own.mean()) / own.std()
    if len(opinions) < 2:
        return []
    mean = pd.DataFrame(opinions).mean(axis=1).dropna()
    agreement = _correlation(mean.to_numpy(), labels[mean.index])
    return list(opinions) if agreement > _RATERS_TOGETHER else []


def _leaks_in_log(
    values: dict[str, Floats], clicked: Floats, pairs: Ints, positions: Ints, searches: Ints
) -> dict[str, str]:
    """A true feature does not know where or to whom it was shown, or whether it drew a click."""
    has_repeats = len(np.unique(pairs[_about_means(clicked, pairs) != 0])) >= ENOUGH
    has_many_documents = pairs.max() >= 5 * positions.max() + ENOUGH
    has_lists = 2 * searches.max() < len(searches)
    # Between showings of one document at one position, a click should be pure luck.
    places = pd.factorize(pairs * (positions.max() + 1) + positions)[0]
    luck = _about_means(clicked, places)
    freedom = np.count_nonzero(luck) - len(np.unique(places[luck != 0]))

    def explains_luck(column: Floats) -> bool:
        agreement = _correlation(_about_means(column, places) * (luck != 0), luck)
        return bool(agreement > _EXPLAINS_LUCK and agreement**2 * freedom > ENOUGH)

    leaks = {}
    for name, with_blanks in values.items():
        column = np.nan_to_num(with_blanks)
        if has_repeats and _is_constant(column, pairs):
            continue
        if has_many_documents and np.ptp(column) and _is_constant(column, positions):
            leaks[name] = _FOLLOWS_POSITION
        elif has_lists and _is_constant(column, searches) and not _is_constant(column, pairs):
            leaks[name] = OF_THE_SEARCH
        elif _follows(column, clicked, _EQUALS_CLICK) or any(
            map(explains_luck, (column, 1.0 * (column != 0)))
        ):
            leaks[name] = _FOLLOWS_LABEL
    return leaks


def _about_means(values: Floats, classes: NDArray[np.intp]) -> Floats:
    return values - (np.bincount(classes, values) / np.bincount(classes))[classes]


def _is_constant(values: Floats, classes: NDArray[np.intp]) -> bool:
    """Whether the rows of each class all have one value."""
    one_of_each = np.empty(classes.max() + 1)
    one_of_each[classes] = values
    return bool((one_of_each[classes] == values).all())


def _correlation(a: NDArray[Any], b: NDArray[Any]) -> float:
    """Without its sign; 0 if either is constant."""
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(abs(np.corrcoef(a, b)[0, 1])))
