"""Find the columns of a flat log that are known only after the search, such as hover time.

A model that read one would look excellent in training, and could not be served.
"""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from indexer.basics.fields import name_key
from reranker.tables.leaks import known_only_after_search

USUAL_ACTIONS = ("click", "add_to_cart", "apply", "purchase", "view", "watch")
OF_THE_SEARCH = ("timestamp", "session_id", "client_id", "user_id", "visitor_id")

ENOUGH = 20  # clicks, rows or documents, for their pattern to be no accident
_STRONG, _NEAR_PERFECT = 0.3, 0.8  # correlations

_ACTION_KEYS = set(map(name_key, USUAL_ACTIONS))
_SEARCH_KEYS = set(map(name_key, OF_THE_SEARCH))


def objection_to_name(name: str, column: pd.Series) -> str | None:
    """Why a column is no feature, as far as its name and type tell."""
    if name_key(name) in _SEARCH_KEYS:
        return "it describes the search, not the document"
    if name_key(name) in _ACTION_KEYS or known_only_after_search(name):
        return "its name says that it is known only after the search"
    if column.dtype.kind not in "iufb" and not isinstance(column.dtype, pd.StringDtype):
        return "it holds neither numbers nor text"
    return None


class Showings:
    """Some rows of a log, against which each column's values are tested.

    A true feature belongs to the query and the document. It does not know where this showing
    was, or whether it drew a click.
    """

    def __init__(
        self, pairs: NDArray[np.int64], positions: NDArray[np.int16], clicked: NDArray[np.bool_]
    ) -> None:
        self._pairs = pd.factorize(pairs)[0]
        self._positions = pd.factorize(positions)[0]
        self._places = pd.factorize(self._pairs * (self._positions.max() + 1) + self._positions)[0]
        self._clicked = clicked.astype(np.float64)
        sometimes_clicked = _about_means(self._clicked, self._pairs) != 0
        self._has_repeats = len(np.unique(self._pairs[sometimes_clicked])) >= ENOUGH

    def objection(self, column: pd.Series) -> str | None:
        """Why a column is no feature, as far as its values tell."""
        is_text = column.dtype.kind not in "iufb"
        numbers = pd.factorize(column)[0] + 1.0 if is_text else column.to_numpy(np.float64)
        values = np.where(np.isfinite(numbers), numbers, 0).astype(np.float64)
        if self._has_repeats and _is_constant(values, self._pairs):
            return None
        is_varied = self._pairs.max() >= 5 * self._positions.max() + ENOUGH
        if is_varied and np.ptp(values) and _is_constant(values, self._positions):
            return "it depends on the position alone, as a propensity does"
        if self._follows_clicks(values) or self._follows_clicks((values != 0).astype(np.float64)):
            return "it follows the click, so it seems to be known only after the search"
        return None

    def _follows_clicks(self, values: NDArray[np.float64]) -> bool:
        clicked, places = self._clicked, self._places
        clicks_where_set = clicked[values != 0]
        if len(clicks_where_set) >= ENOUGH and clicks_where_set.all() and clicked.mean() < 0.5:
            return True
        if _correlation(values - values.mean(), clicked - clicked.mean()) > _NEAR_PERFECT:
            return True
        # Between showings of one document at one position, a click should be pure luck.
        luck = _about_means(clicked, places)
        freedom = len(np.flatnonzero(luck)) - len(np.unique(places[luck != 0]))
        within = _correlation(_about_means(values, places) * (luck != 0), luck)
        return bool(within > _STRONG and within**2 * freedom > ENOUGH)


def _about_means(values: NDArray[np.float64], classes: NDArray[np.intp]) -> NDArray[np.float64]:
    return values - (np.bincount(classes, values) / np.bincount(classes))[classes]


def _is_constant(values: NDArray[np.float64], classes: NDArray[np.intp]) -> bool:
    """Whether the rows of each class all have one value."""
    one_of_each = np.empty(classes.max() + 1)
    one_of_each[classes] = values
    return bool((one_of_each[classes] == values).all())


def _correlation(a: NDArray[np.float64], b: NDArray[np.float64]) -> float:
    """Without its sign, of two vectors whose means are 0."""
    return float(abs(a @ b) / (np.sqrt((a @ a) * (b @ b)) or 1.0))
