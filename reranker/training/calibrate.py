"""Fit the map from score to expected relevance."""

import numpy as np
from scipy.optimize import isotonic_regression

from reranker.core.measures import Floats
from reranker.models import Calibration

ROWS_PER_BIN = 25
# Held-out rows never show that a document has no chance at all, nor that two scores are equal.
TILT = 0.01


def calibrate(scores: Floats, labels: Floats, weights: Floats | None = None) -> Calibration:
    """Isotonic regression of non-negative labels on scores that the model did not train on."""
    order = np.argsort(scores)
    scores, labels = scores[order], labels[order]
    weights = np.ones(len(scores)) if weights is None else weights[order]
    size = max(1, min(ROWS_PER_BIN, len(scores) // 10))
    starts = np.unique(np.searchsorted(scores, scores[: len(scores) - size + 1 : size]))
    mass = np.add.reduceat(weights, starts)
    fit = isotonic_regression(np.add.reduceat(labels * weights, starts) / mass, weights=mass)
    # A knot in the middle of each flat step makes the steps a slope.
    starts = starts[fit.blocks[:-1]]
    knots = np.add.reduceat(scores, starts) / np.diff(starts, append=len(scores))
    relevance = fit.x[fit.blocks[:-1]]
    distinct = np.diff(knots, prepend=-np.inf) > 0
    knots, relevance = knots[distinct], relevance[distinct]
    if len(knots) == 1:  # the scores say nothing about the labels
        knots = knots + np.array([-1, 1]) * (np.ptp(scores) or 1.0)
        relevance = relevance.repeat(2)
    tilt = TILT * (labels.mean() or 1.0) * np.linspace(0.5, 1.5, len(knots))
    return Calibration(tuple(knots.tolist()), tuple(((1 - TILT) * relevance + tilt).tolist()))
