"""L-BFGS over a series of similar losses, in as few passes over the data as possible."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import minimize

from reranker.core.measures import Floats

log = logging.getLogger(__name__)

MAX_EVALUATIONS = 2000


class Descent:
    """Each run starts from what the last one learned of the curvature.

    `listnet` and `penalty` are rough Hessians of the loss's two terms.
    """

    def __init__(self, listnet: Floats, penalty: Floats) -> None:
        self._listnet = listnet
        # In these coordinates the loss is nearly round.
        self._basis = np.linalg.inv(np.linalg.cholesky(listnet + penalty)).T
        # Wherever the penalty is idle, they understate the error by about this factor.
        self._stiffness = (1 + penalty.trace() / listnet.trace()) ** 0.5

    def run(
        self, loss: Callable[[Floats], tuple[float, Floats]], start: Floats, tolerance: float
    ) -> Floats:
        """The best weights. `tolerance` is the error left in the scores, over their spread."""
        basis = self._basis
        start_value, start_gradient = loss(start)
        # L-BFGS always begins with a step of length 1, and this unit makes that Newton's step.
        unit = float(np.linalg.norm(start_gradient @ basis))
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
        origin = np.zeros(len(start))
        result = minimize(objective, origin, jac=True, method="L-BFGS-B", options=options)
        if result.nfev >= MAX_EVALUATIONS:
            log.warning("A fit stopped before it converged. Try a smaller γ.")
        # Bounded, so that one odd run cannot spoil the next.
        sizes, directions = np.linalg.eigh(result.hess_inv @ np.eye(len(start)))
        self._basis = basis @ (directions * np.sqrt(sizes.clip(0.1, 10))) @ directions.T
        return np.asarray(start + unit * (basis @ result.x))
