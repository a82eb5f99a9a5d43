"""A weighted sum of standardised inputs."""

from functools import cached_property
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from reranker.core.kernels import kernel


class Linear(msgspec.Struct, frozen=True, dict=True, forbid_unknown_fields=True):
    """The score is the sum of `weight * (input - mean) / scale`. A missing input adds nothing."""

    weights: tuple[float, ...]
    means: tuple[float, ...]
    scales: tuple[float, ...]
    missing: Literal["mean"] = "mean"

    def __post_init__(self) -> None:
        if not len(self.weights) == len(self.means) == len(self.scales):
            raise ValueError("weights, means and scales differ in length")
        if min(self.scales, default=1) <= 0:
            raise ValueError("scales must be positive")
        with np.errstate(all="ignore"):
            if not np.isfinite([*self.slopes, *self.means, *self.scales]).all():
                raise ValueError("weights, means and scales must be finite")

    @cached_property
    def slopes(self) -> NDArray[np.float64]:
        """The change in score for one unit of each input."""
        return np.array(self.weights, dtype=np.float64) / self.scales

    @cached_property
    def _means(self) -> NDArray[np.float64]:
        return np.array(self.means, dtype=np.float64)

    def scores(self, inputs: NDArray[np.float64]) -> NDArray[np.float64]:
        """Score `inputs` of shape (inputs, rows)."""
        scores = np.zeros(inputs.shape[1])
        _add_terms(inputs, self._means, self.slopes, scores)
        return scores


# Not a matrix product: BLAS rounds a row by its position, which would break ties between equal
# documents, and make served scores differ from offline ones.
@kernel()
def _add_terms(
    inputs: NDArray[np.float64],
    means: NDArray[np.float64],
    slopes: NDArray[np.float64],
    scores: NDArray[np.float64],
) -> None:
    for column in range(len(slopes)):
        mean, slope = means[column], slopes[column]
        for row in range(len(scores)):
            term = slope * (inputs[column, row] - mean)
            scores[row] += term if abs(term) < np.inf else 0.0
