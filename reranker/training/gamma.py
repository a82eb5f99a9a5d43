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
# Short of the target, each 1% of nDCG that a γ costs must raise the ratio by 0.02, up to a limit.
RATIO_PER_NDCG, MOST_NDCG_LOST = 2.0, 0.05
NEGLIGIBLE_LOSS = 0.015


def search_gamma(
    run: Callable[[float], Trial], target: float, list_length: float, precision: float
) -> Trial:
    """`precision` is the factor by which the answer may exceed the smallest γ that would do."""
    plain = low = run(0.0)
    if not plain.ratio < target:
        return plain
    tried = [plain]
    least_correlation = LEAST_CORRELATION * plain.correlation if plain.correlation > 0 else -1.0
    for step in range(STEPS):
        high = run(_rounded(FIRST * GROWTH**step * list_length**2))
        if not high.ratio >= target and high.correlation < least_correlation:
            break
        if high.ratio >= target:
            found = _narrow(run, target, low, high, precision)
            if found.correlation >= least_correlation and not _is_bought_with_noise(found, tried):
                return found
            break
        tried.append(low := high)
        if _stalled(tried) and (high.gamma > list_length**2 or _cost(high, plain) > MOST_NDCG_LOST):
            break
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


def _is_bought_with_noise(found: Trial, tried: list[Trial]) -> bool:
    """Whether the last stretch to the target loses more in nDCG than it gains in the ratio."""
    short = _compromise(tried)
    lost = _cost(found, tried[0]) - _cost(short, tried[0])
    return lost > max(found.ratio - short.ratio, NEGLIGIBLE_LOSS)


def _stalled(tried: list[Trial]) -> bool:
    """Whether the last two steps brought the ratio no higher than it had been."""
    before = max((trial.ratio for trial in tried[:-2]), default=0.0)
    return max(trial.ratio for trial in tried[-2:]) < before + OVERSHOOT


def _compromise(tried: list[Trial]) -> Trial:
    """The smallest γ that gets nearly the best trade of relevance for exposure."""
    cheap = [trial for trial in tried if _cost(trial, tried[0]) <= MOST_NDCG_LOST]
    worth = [trial.ratio - RATIO_PER_NDCG * _cost(trial, tried[0]) for trial in cheap]
    return next(t for t, own in zip(cheap, worth, strict=True) if own >= max(worth) - OVERSHOOT)


def _cost(trial: Trial, plain: Trial) -> float:
    """The share of nDCG that is lost against γ = 0."""
    return max(1 - trial.ndcg / plain.ndcg, 0.0) if plain.ndcg > 0 else 0.0


def _rounded(gamma: float) -> float:
    """Three digits, so that the γ that is printed gives the same model when typed in."""
    return float(f"{gamma:.3g}")
