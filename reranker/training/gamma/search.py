"""Find the smallest γ that brings held-out exposure up to a target."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from reranker.core.measures import Floats
from reranker.training.gamma.trials import Trial
from reranker.training.loss import Gamma

# Exposure in the loss falls with the list's length, so useful γ grow with its square.
FIRST, GROWTH, STEPS = 1 / 256, 4.0, 10
MAX_HALVINGS, BALANCING_STEPS = 12, 12
OVERSHOOT = 0.005
# Random scores also even out exposure, so a γ must keep this much of the correlation at γ = 0.
LEAST_CORRELATION = 0.5
# Short of the target, each 1% of nDCG that a γ costs must raise the ratio by 0.02, up to a limit.
RATIO_PER_NDCG, MOST_NDCG_LOST = 2.0, 0.05
NEGLIGIBLE_LOSS = 0.015

Run = Callable[[Gamma], Trial]


def least_gamma(list_length: float) -> float:
    """A γ above 0 that is too small to matter."""
    return _rounded(FIRST / GROWTH**3 * list_length**2)


def search_gamma(
    run: Run,
    groups: Sequence[str],
    target: float,
    list_length: float,
    precision: float,
    least: float = 0.0,
    can_lift: bool = False,
) -> Trial:
    """`precision` is the factor by which the answer may exceed the smallest γ that would do.

    With `can_lift`, lifts will close what is left, so no γ is worth much relevance.
    """
    plain = low = run(least)
    if not plain.ratio < target:
        return plain
    # The search follows the groups that began behind. The lowest ratio would not do: one step
    # can lift them so far that another group is short, with the target in between.
    behind = [group for group, ratio in plain.counted.items() if ratio < target]
    tried = [plain]
    for step in range(STEPS):
        gamma = _rounded(FIRST * GROWTH**step * list_length**2)
        high = run(gamma)
        if _lowest(high, behind) >= target:
            found = _narrow(run, behind, target, low, high, precision)
            too_dear = can_lift and _cost(found, plain) > MOST_NDCG_LOST
            if not too_dear and _settles(found, target, tried):
                return found
            break
        if _is_noise(high, plain) or (can_lift and _cost(high, plain) > NEGLIGIBLE_LOSS):
            break
        tried.append(high)
        low = high
        if _stalled(tried) and (gamma > list_length**2 or _cost(high, plain) > MOST_NDCG_LOST):
            break
    if can_lift:
        return _compromise([trial for trial in tried if _cost(trial, plain) <= NEGLIGIBLE_LOSS])
    if len(groups) > 1:
        for trial in _balance(run, groups, target, list_length, plain):
            if _cost(trial, plain) <= MOST_NDCG_LOST and _settles(trial, target, tried):
                return trial
    return _compromise(tried)


def _balance(
    run: Run, groups: Sequence[str], target: float, list_length: float, plain: Trial
) -> Iterator[Trial]:
    """Give each group its own γ, which rises while the group falls short and sinks otherwise.

    One γ for all also pushes on the groups that are ahead, in each list where chance puts them
    behind, and that cancels much of the push on the others.
    """

    def directions(trial: Trial) -> Floats:
        ratios = np.array([trial.counted.get(group, np.inf) for group in groups])
        return np.where(ratios < target + OVERSHOOT, 1.0, -1.0)

    first = FIRST * list_length**2
    steps = np.where(directions(plain) > 0, 2.0, 1.0)
    strides, last = np.ones(len(groups)), np.zeros(len(groups))
    for _ in range(BALANCING_STEPS):
        trial = run(tuple(map(_rounded, first * GROWTH**steps)))
        yield trial
        now = directions(trial)
        # As in a bisection, a group that has crossed the target turns back by half as far.
        strides = np.where(now == -last, strides / 2, np.minimum(strides * 1.2, 1))
        steps, last = np.minimum(steps + now * strides, STEPS - 1), now


def _narrow(
    run: Run, behind: list[str], target: float, low: Trial, high: Trial, precision: float
) -> Trial:
    for _ in range(MAX_HALVINGS):
        below, above = low.largest_gamma, high.largest_gamma
        middle = _rounded(math.sqrt(below * above) if below else above / GROWTH)
        close = above <= precision * below and _lowest(high, behind) <= target + OVERSHOOT
        if close or middle in (below, above):
            break
        trial = run(middle)
        low, high = (low, trial) if _lowest(trial, behind) >= target else (trial, high)
    return high


def _lowest(trial: Trial, groups: list[str]) -> float:
    return min(trial.counted.get(group, math.inf) for group in groups)


def _is_noise(trial: Trial, plain: Trial) -> bool:
    return plain.correlation > 0 and trial.correlation < LEAST_CORRELATION * plain.correlation


def _settles(found: Trial, target: float, tried: list[Trial]) -> bool:
    """Whether it meets the target at a fair price. One that falls short is added to `tried`."""
    if _is_noise(found, tried[0]):
        return False
    if not found.ratio >= target:
        tried.append(found)
        return False
    # The last stretch must not lose more in nDCG than it gains in the ratio.
    short = _compromise(tried)
    lost = _cost(found, tried[0]) - _cost(short, tried[0])
    return lost <= max(found.ratio - short.ratio, NEGLIGIBLE_LOSS)


def _stalled(tried: list[Trial]) -> bool:
    """Whether the last two steps brought the ratio no higher than it had been."""
    before = max((trial.ratio for trial in tried[:-2]), default=0.0)
    return max(trial.ratio for trial in tried[-2:]) < before + OVERSHOOT


def _compromise(tried: list[Trial]) -> Trial:
    """The first trial that gets nearly the best trade of relevance for exposure."""
    cheap = [trial for trial in tried if _cost(trial, tried[0]) <= MOST_NDCG_LOST]
    worth = [trial.ratio - RATIO_PER_NDCG * _cost(trial, tried[0]) for trial in cheap]
    return next(t for t, own in zip(cheap, worth, strict=True) if own >= max(worth) - OVERSHOOT)


def _cost(trial: Trial, plain: Trial) -> float:
    """The share of nDCG that is lost against γ = 0."""
    return max(1 - trial.ndcg / plain.ndcg, 0.0) if plain.ndcg > 0 else 0.0


def _rounded(gamma: float) -> float:
    """Three digits, so that the γ that is printed is the γ that was used."""
    return float(f"{gamma:.3g}")
