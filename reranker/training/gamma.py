"""Find the smallest γ that brings held-out exposure up to a target."""

import math
from collections.abc import Callable

from reranker.training.trials import Trial

# Exposure in the loss falls with the list's length, so useful γ grow with its square.
FIRST, GROWTH, STEPS = 1 / 256, 4.0, 10
MAX_HALVINGS = 12
OVERSHOOT = 0.005
# Scores that are mere noise are even, too. A γ must keep this much of the correlation at γ = 0.
LEAST_CORRELATION = 0.5
# Short of the target, a partial gain in exposure may cost this much of nDCG@10 and no more.
MOST_NDCG_LOST = 0.01


def search_gamma(
    run: Callable[[float], Trial], target: float, list_length: float, precision: float
) -> Trial:
    """`precision` is the factor by which the answer may exceed the smallest γ that would do."""
    plain = low = run(0.0)
    if not plain.ratio < target:
        return plain
    tried = [plain]
    for step in range(STEPS):
        high = run(_rounded(FIRST * GROWTH**step * list_length**2))
        if high.correlation < LEAST_CORRELATION * plain.correlation and high.ratio < target:
            break
        if high.ratio >= target:
            found = _narrow(run, target, low, high, precision)
            if found.correlation >= LEAST_CORRELATION * plain.correlation:
                return found
            break
        if high.ratio < max(trial.ratio for trial in tried) - OVERSHOOT and not _cheap(high, plain):
            break  # past the peak: more γ only costs more
        tried.append(low := high)
    return _compromise(tried)


def _narrow(
    run: Callable[[float], Trial], target: float, low: Trial, high: Trial, precision: float
) -> Trial:
    for _ in range(MAX_HALVINGS):
        middle = _rounded(math.sqrt(low.gamma * high.gamma) or high.gamma / GROWTH)
        close = high.gamma <= precision * low.gamma and high.ratio <= target + OVERSHOOT
        if close or middle in (low.gamma, high.gamma):
            break
        trial = run(middle)
        low, high = (low, trial) if trial.ratio >= target else (trial, high)
    return high


def _compromise(tried: list[Trial]) -> Trial:
    """The smallest γ that gets nearly all the exposure that comes cheaply."""
    cheap = [trial for trial in tried if _cheap(trial, tried[0])]
    best = max(trial.ratio for trial in cheap)
    return next(trial for trial in cheap if trial.ratio >= best - OVERSHOOT)


def _cheap(trial: Trial, plain: Trial) -> bool:
    return not trial.ndcg < (1 - MOST_NDCG_LOST) * plain.ndcg


def _rounded(gamma: float) -> float:
    """Three digits, so that the γ that is printed gives the same model when typed in."""
    return float(f"{gamma:.3g}")
