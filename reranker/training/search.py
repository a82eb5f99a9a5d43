"""γ auto: bring each group to its goal, by the penalty first and by a lift last.

The penalty teaches the model to do without the features that stand in for a group, which also
helps the members who did not state it. A lift repays only those who did.
"""

import logging
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np

from reranker.core.measures import Floats
from reranker.training.datasets.groups import Mask
from reranker.training.exposure import Exposure
from reranker.training.trials import Trial, Trials

log = logging.getLogger(__name__)

NEARLY_EVERYONE = 0.9  # of the rows must have a known group, for lifts to be fair to the others
# A cost is a share of the nDCG that the plain model gains over a random order. The penalty may
# cost this much; and only the second, if the target stays out of reach and no group was named.
MAX_COST, NEGLIGIBLE_COST = 0.1, 0.005
# What the ratios must gain for each unit of cost. Noise evens them out too, but gains under 1.
RATIO_PER_COST = 1.5
LEAST_PROGRESS = 0.05  # the share of the shortfall that a penalty must close, beyond its cost
CLOSE = 0.005  # to a goal; or a third of the ratio's standard error, if that is more
MAX_SLACK = 0.03  # under a group's old ratio, where the guard has to cost relevance
MAX_GAMMA, MAX_STEPS, PATIENCE = 16.0, 30, 6


class PenaltySearch:
    """A group's goal is its level in the table's own order, or the target if that is higher."""

    def __init__(self, trials: Trials, target: float, colorblind: bool, shown_only: bool) -> None:
        self._trials, self._target, self._colorblind = trials, target, colorblind
        self._groups = groups = trials.groups
        self._plain = plain = trials.plain()
        self._gain = plain.ndcg - trials.random_ndcg()
        # With no order to keep to, helping one group must still not harm another.
        before = trials.old_exposure(plain) or plain.exposure
        self._named = groups.named & groups.singles_out  # these need not be clearly behind
        # Of a group that a log seldom showed, only the best got through. So shown results cannot
        # tell whom to raise, and guarding those who were ahead would teach the model the old bias.
        self._raised = groups.named | (groups.protected & ~groups.is_seller & (not shown_only))
        self._in_doubt = (before.ratios > 1 + before.margins) & shown_only & ~groups.named
        self._floors = before.floors
        self._goals = np.where(self._raised, np.maximum(self._floors, target), self._floors)
        mostly_known = groups.known_share >= NEARLY_EVERYONE
        self._may_lift = mostly_known & ~self._in_doubt & (not colorblind)
        self._behind = self._named.copy()  # gains each group that is found to be short

    def run(self) -> Trial:
        trial = self._guarded(self._best_trade())
        lift = partial(self._trials.lifted, trial)
        return self._approach(lift, trial.lifts, trial, self._goals, self._may_lift)[0]

    def obstacles(self, trial: Trial) -> dict[str, list[str]]:
        """Why groups did not reach their goals, with the names of those that each cause holds."""
        groups, found = self._groups, defaultdict(list)
        short = self._short_of(self._goals, trial.exposure)
        # Among many sellers, some always end a little short.
        short &= ~groups.is_seller | self._found_short(trial.exposure)
        for at, name in enumerate(groups.full_names):
            if short[at]:
                found[self._obstacle(at)].append(name)
        return dict(found)

    def _obstacle(self, group: int) -> str:
        if self._in_doubt[group]:
            return (
                "The log favoured it, so the table may hold only the best of the others, and the "
                "fall may not be real. Audit whole windows; to guard it, name it with --protected."
            )
        unknown = 1 - self._groups.known_share[group]
        no_lift = f"a lift would be unfair to the {unknown:.0%} of rows whose group is not known"
        if self._colorblind:
            no_lift = "--colorblind rules out a lift"
        elif self._may_lift[group]:
            no_lift = "no lift closes the rest"
        return f"The penalty gets no further at a fair cost, and {no_lift}."

    def _best_trade(self) -> Trial:
        """The penalty that gets furthest towards the goals at a fair cost."""
        # No feature stands in for hundreds of sellers at once.
        plain, movable = self._plain, self._named | ~(self._groups.is_seller | self._in_doubt)
        tried = self._approach(self._penalise, plain.gammas, plain, self._goals, movable, MAX_COST)
        shortfall = self._miss(plain, self._goals, movable)

        def price(trial: Trial) -> float:
            """The shortfall that is left, plus the cost in the same terms."""
            unmet = self._short_of(self._goals, trial.exposure) & ~self._may_lift & ~self._named
            if self._cost(trial) > (NEGLIGIBLE_COST if (unmet & movable).any() else MAX_COST):
                return np.inf
            left = self._miss(trial, self._goals, movable)
            cost = RATIO_PER_COST * max(shortfall, 1) * self._cost(trial)
            return left + cost + LEAST_PROGRESS * shortfall * (trial is not plain)

        # The steps were aimed at the goals, and may have passed over a better trade.
        for _ in range(0 if min(tried, key=price) is tried[0] else 2):
            best = min(tried, key=price).gammas
            further = [one.gammas for one in tried if one.gammas.sum() > best.sum()]
            if further:
                tried.append(self._penalise((best + min(further, key=np.sum)) / 2))
        return min(tried, key=price)

    def _guarded(self, trial: Trial) -> Trial:
        """Where no lift will make up for a fall, the penalty does, at any cost."""
        # Relevance is not spent on a last stretch that chance would hide.
        floors = self._floors - np.minimum(1.5 * trial.exposure.errors, MAX_SLACK)
        movable = ~self._may_lift & ~self._in_doubt
        guarded = self._approach(self._penalise, trial.gammas, trial, floors, movable)[0]
        before, after = (
            np.count_nonzero(self._short_of(floors, one.exposure) & movable)
            for one in (trial, guarded)
        )
        return guarded if after < before else trial

    def _approach(
        self,
        attempt: Callable[[Floats], Trial],
        lowest: Floats,
        start: Trial,
        goals: Floats,
        movable: Mask,
        max_cost: float | None = None,
    ) -> list[Trial]:
        """Find an amount for each group that just brings it to its goal. The closest trial leads.

        `attempt` takes the amounts, which are γ or lifts, and `start` is its result for `lowest`.
        Each group takes secant steps on the logarithm of its ratio.
        """
        amounts, tried = lowest, [start]
        gains = np.full(len(goals), (start.scores.std() or 1.0) / 2)
        moving, last_gaps = np.zeros(len(goals), np.bool_), np.zeros(len(goals))

        def miss(trial: Trial) -> float:
            return self._miss(trial, goals, movable, start)

        while len(tried) <= MAX_STEPS and len(tried) - np.argmin([*map(miss, tried)]) <= PATIENCE:
            exposure = tried[-1].exposure
            # A group that went too far makes the others of its attribute look short.
            too_far = (amounts > lowest) & (exposure.ratios > goals + exposure.errors)
            attributes = self._groups.attribute_of
            waiting = np.isin(attributes, attributes[too_far & ~self._groups.is_seller])
            self._behind |= self._found_short(exposure) & ~waiting
            moving |= movable & self._short_of(goals, exposure)
            under = moving & (exposure.ratios < goals)
            over = (amounts > lowest) & (exposure.ratios > goals + _leeway(exposure))
            if max_cost and under.any() and not over.any() and self._cost(tried[-1]) > max_cost:
                break
            with np.errstate(all="ignore"):
                gaps = np.log((goals + _leeway(exposure) / 2) / exposure.ratios).clip(-1, 1)
                gaps = np.where(under | over, gaps, 0)
                # The share of its gap that the last step closed. Where many groups move at once,
                # that says little about one of them.
                trust = 1 + 2 / np.sqrt(np.count_nonzero(gaps))
                closed = (1 - gaps / last_gaps).clip(1 / trust, 1 + trust)
            gains = np.where((gaps != 0) & (last_gaps != 0), gains / closed, gains)
            stepped = (amounts + gains * gaps).clip(lowest, MAX_GAMMA)
            if (stepped == amounts).all():
                break
            amounts, last_gaps = stepped, gaps
            tried.append(attempt(amounts))

        def falls(trial: Trial) -> int:
            return int((trial.exposure.clearly_under(self._floors) & movable).sum())

        return sorted(tried, key=lambda trial: (falls(trial), miss(trial)))

    def _penalise(self, gammas: Floats) -> Trial:
        trial = self._trials.penalised(gammas)
        lowest = trial.exposure.ratios[self._behind]
        log.info("Tried a penalty: exposure ratio %.3f", np.fmin.reduce(lowest, initial=np.inf))
        return trial

    def _found_short(self, exposure: Exposure) -> Mask:
        trails = self._raised & exposure.clearly_under(1) & (exposure.ratios < self._target)
        return trails | exposure.clearly_under(self._floors)

    def _short_of(self, goals: Floats, exposure: Exposure) -> Mask:
        return self._behind & (exposure.ratios < goals - _leeway(exposure))

    def _miss(
        self, trial: Trial, goals: Floats, movable: Mask, start: Trial | None = None
    ) -> float:
        """How far the groups are from their goals. A little over is better than a little short."""
        start, exposure = start or self._plain, trial.exposure
        counted = movable & (self._behind | self._found_short(exposure))
        was_moved = (trial.gammas > start.gammas) | (trial.lifts > 0)
        under = np.fmax(goals - exposure.ratios, 0)[counted]
        over = np.fmax(exposure.ratios - goals - _leeway(exposure), 0)[was_moved]
        return float(under.sum() + over.sum() / 4)

    def _cost(self, trial: Trial) -> float:
        return max(self._plain.ndcg - trial.ndcg, 0.0) / max(self._gain, 1e-9)


def _leeway(exposure: Exposure) -> Floats:
    return np.fmax(exposure.errors / 3, CLOSE)
