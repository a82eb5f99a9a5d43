"""The map from a model's score to expected relevance."""

from functools import cached_property

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

# Beyond the fitted scores the curve goes on, ever flatter, at these multiples of their range.
_TAIL = 4.0 ** np.arange(-2, 30)


class Calibration(msgspec.Struct, frozen=True, dict=True, forbid_unknown_fields=True):
    """Straight lines between knots. It is positive and strictly increasing, so it keeps order."""

    scores: tuple[float, ...]
    relevance: tuple[float, ...]

    def __post_init__(self) -> None:
        if len(self.scores) != len(self.relevance) or len(self.scores) < 2:
            raise ValueError("the calibration needs two or more scores, each with a relevance")
        knots = np.array([self.scores, self.relevance])
        if not (np.isfinite(knots).all() and (np.diff(knots) > 0).all() and knots[1, 0] > 0):
            raise ValueError("the calibration must be finite, positive and strictly increasing")

    def __call__(self, scores: ArrayLike) -> NDArray[np.float64]:
        return np.asarray(np.interp(np.asarray(scores, dtype=np.float64), *self._curve))

    @cached_property
    def _curve(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        reach = (self.scores[-1] - self.scores[0]) * _TAIL
        below = self.relevance[0] / (1 + _TAIL)
        above = self.relevance[-1] * (1 + np.log1p(_TAIL) / 20)
        return (
            np.concatenate([(self.scores[0] - reach)[::-1], self.scores, self.scores[-1] + reach]),
            np.concatenate([below[::-1], self.relevance, above]),
        )
