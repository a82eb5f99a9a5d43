"""L-BFGS over a series of similar losses, in as few passes over the data as possible."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.linalg import rq
from scipy.optimize import minimize

from reranker.core.measures import Floats

log = logging.getLogger(__name__)

MAX_EVALUATIONS = 2000


class Descent:
    """Each run starts from the last one's weights, and from what it learned of the curvature.

    `listnet` and `penalty` are rough Hessians of the loss's two terms. The last `lifts` weights
    never go below 0.
    """

    def __init__(self, weights: Floats, listnet: Floats, penalty: Floats, lifts: int) -> None:
        self.weights, self._listnet = weights, listnet
        self._lifts = slice(len(weights) - lifts, len(weights))
        # In these coordinates the loss is nearly round.
        self._basis = np.linalg.inv(np.linalg.cholesky(listnet + penalty)).T
        # Wherever the penalty is idle, they understate the error by about this factor.
        self._stiffness = (1 + penalty.trace() / listnet.trace()) ** 0.5

    def run(self, loss: Callable[[Floats], tuple[float, Floats]], tolerance: float) -> Floats:
        """`tolerance` is the error left in the scores, as a share of their spread."""
        start, basis, lifts = self.weights, self._aligned_basis(), self._lifts
        start_value, start_gradient = loss(start)
        slopes = start_gradient @ basis
        slopes[lifts][(start[lifts] == 0) & (slopes[lifts] > 0)] = 0  # these cannot fall further
        # L-BFGS always begins with a step of length 1, and this unit makes that Newton's step.
        unit = float(np.linalg.norm(slopes))
        spread = float(start @ self._listnet @ start) ** 0.5 or unit
        good_enough = tolerance * spread / self._stiffness
        if unit <= good_enough:
            return start

        def objective(point: Floats) -> tuple[float, Floats]:
            value, gradient = start_value, start_gradient
            if point.any():
                value, gradient = loss(start + unit * (basis @ point))
            return (value - start_value) / unit**2, gradient @ basis / unit

        options: Any = {"gtol": good_enough / unit, "ftol": 1e-14, "maxfun": MAX_EVALUATIONS}
        lowest = np.full(len(start), -np.inf)
        lowest[lifts] = -start[lifts] / (unit * basis.diagonal()[lifts])
        bounds = [(low, np.inf) for low in lowest]
        origin = np.zeros(len(start))
        result = minimize(
            objective, origin, jac=True, method="L-BFGS-B", bounds=bounds, options=options
        )
        if result.nfev >= MAX_EVALUATIONS:
            log.warning("A fit stopped before it converged. Try a smaller γ.")
        self.weights = start + unit * (basis @ result.x)
        self.weights[(result.x <= lowest) | (np.isfinite(lowest) & (self.weights < 0))] = 0
        # Bounded, so that one odd run cannot spoil the next.
        sizes, directions = np.linalg.eigh(result.hess_inv @ np.eye(len(start)))
        self._basis = basis @ (directions * np.sqrt(sizes.clip(0.1, 10))) @ directions.T
        return self.weights

    def _aligned_basis(self) -> Floats:
        """A like basis in which one coordinate alone moves each lift, so that it can be bounded."""
        lifts = self._lifts
        if lifts.start == lifts.stop:
            return self._basis
        # Triangular, so that only the last coordinates move the lifts.
        basis = np.array(rq(self._basis)[0], np.float64)
        corner = basis[lifts, lifts]
        lengths = np.diag(np.linalg.norm(corner, axis=1))
        basis[:, lifts] = basis[:, lifts] @ np.linalg.solve(corner, lengths)
        return basis
