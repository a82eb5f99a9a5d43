"""Settle γ, and with it which groups the score may read.

A stated γ is the paper's: labels and penalty together decide what a group's input does. Under
"auto" an input can only lift its group, so that biased labels never mark anybody down.
"""

import logging
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from reranker.core.measures import Floats
from reranker.training.datasets.prepare import GroupUse, TrainingData
from reranker.training.exposure import Exposure
from reranker.training.gamma.levelling import level
from reranker.training.gamma.search import least_gamma, search_gamma
from reranker.training.gamma.trials import Trial, measure, named_ratios
from reranker.training.learner import Learner, NewLearner, Scorer
from reranker.training.loss import Gamma, gamma_text

log = logging.getLogger(__name__)

# How often, at most, groups that are level may be taken to have one that trails.
FALSE_ALARMS = 0.02

Mask = NDArray[np.bool_]  # one entry for each protected group


@dataclass(frozen=True)
class Choice:
    learner: Learner
    use: GroupUse
    trials: list[Trial]
    chosen: Trial
    scores: Floats  # of the held-out rows, in the chosen trial
    scorer: Scorer  # the same model, trained on every row


class GammaChooser:
    """Tries models on held-out rows, and trains the one that it chooses."""

    _learner: Learner  # set by `_start`

    def __init__(
        self, new_learner: NewLearner, data: TrainingData, attention: Floats, colorblind: bool
    ) -> None:
        self._new_learner, self._data = new_learner, data
        self._attention, self._colorblind = attention, colorblind
        self._groups = data.encoding.group_names
        self._attributes = np.array(data.encoding.group_attributes)
        self._everyone = np.ones(len(self._groups), np.bool_)
        self._nobody = ~self._everyone
        self._aimed_at = self._everyone  # the groups on which a shared γ acts
        self._trials: list[Trial] = []

    def stated(self, gamma: float) -> Choice:
        reads_groups = gamma > 0 or self._data.encoding.singles_out
        self._start(self._everyone if reads_groups else self._nobody, lift_only=False)
        return self._choice(self._try(gamma))

    def auto(self, target: float, precision: float) -> Choice:
        """The smallest γ that meets `target`, to within the factor `precision`."""
        length, least = self._data.summary.list_length, 0.0
        if not self._data.encoding.singles_out:
            # A model that reads no group shows who trails.
            self._start(self._nobody, lift_only=True)
            self._aimed_at = self._trailing(self._evaluate(0.0)[1], target)
            if not self._aimed_at.any():
                return self._choice(self._try(0.0, target))
            if not self._colorblind:
                self._try(0.0, target)
                least = least_gamma(length)
        if self._data.encoding.singles_out or not self._colorblind:
            self._start(self._aimed_at, lift_only=True)

        def run(gamma: Gamma) -> Trial:
            trial = self._try(gamma, target)
            if trial.ratios:
                log.info("Tried γ = %s: exposure ratio %.3f", gamma_text(gamma), trial.ratio)
            return trial

        can_lift = bool(self._use.groups)
        found = search_gamma(run, self._groups, target, length, precision, least, can_lift)
        return self._levelled(found, target) if can_lift else self._choice(found)

    def _start(self, reads: Mask, lift_only: bool) -> None:
        groups = () if self._colorblind else tuple(np.flatnonzero(reads).tolist())
        self._use = GroupUse(groups, lift_only)
        if hasattr(self, "_learner"):
            del self._learner  # before the next is made, since each holds a copy of the features
        self._learner = self._new_learner(self._use)
        self._results: dict[Gamma, tuple[Floats, Exposure]] = {}

    def _levelled(self, found: Trial, target: float) -> Choice:
        """Top up the lifts that fall short. Where nobody was named, also cut any that overshoot."""
        lifts = self._learner.lifts(self._penalties(found.gamma))
        lowest = np.zeros(len(lifts)) if self._data.encoding.singles_out else -lifts
        spread = float(self._evaluate(found.gamma)[0].std()) or 1.0

        def ratios_at(raises: Floats) -> Floats:
            return self._against_unlifted(self._evaluate(found.gamma, raises)[1])

        raises = level(ratios_at, lowest, target, spread)
        if not raises.any():
            return self._choice(found)
        return self._choice(self._try(found.gamma, target, raises), raises)

    def _against_unlifted(self, exposure: Exposure) -> Floats:
        """Each lifted group's ratio to its attribute's other groups, or to the rest if unlisted."""
        ratios = exposure.ratios
        for group in np.flatnonzero(self._aimed_at & ~np.isnan(ratios)):
            unlifted = (self._attributes == self._attributes[group]) & ~self._aimed_at
            if unlifted.any():
                ratios[group] = exposure.rates[group, 0] / max(exposure.pooled(unlifted), 1e-12)
        return ratios[self._aimed_at]

    def _try(self, gamma: Gamma, target: float = 0.0, raises: Floats | None = None) -> Trial:
        scores, exposure = self._evaluate(gamma, raises)
        excused = (exposure.ratios < target) & ~self._aimed_at
        if self._colorblind:  # no lift will be cut afterwards, so an overshoot must count now
            members, rest = exposure.rates.T
            excused &= ~self._is_clear(rest - members, exposure.variances.sum(axis=1))
        trial = replace(
            measure(gamma, scores, self._learner.held_out, named_ratios(exposure, self._groups)),
            excused=frozenset(self._groups[at] for at in np.flatnonzero(excused)),
            levelled=raises is not None,
        )
        self._trials.append(trial)
        return trial

    def _evaluate(self, gamma: Gamma, raises: Floats | None = None) -> tuple[Floats, Exposure]:
        penalties = self._penalties(gamma)
        if raises is not None and raises.any():
            return self._learner.evaluate(penalties, self._attention, raises)
        if penalties not in self._results:
            self._results[penalties] = self._learner.evaluate(penalties, self._attention)
        return self._results[penalties]

    def _penalties(self, gamma: Gamma) -> Gamma:
        if isinstance(gamma, tuple) or gamma == 0 or self._aimed_at.all():
            return gamma
        return tuple((gamma * self._aimed_at).tolist())

    def _trailing(self, exposure: Exposure, target: float) -> Mask:
        """The groups that are clearly short of their rest, or of another of their attribute."""
        rates, variances = exposure.rates, exposure.variances
        trailing = self._nobody.copy()
        for group in np.flatnonzero(exposure.mixed_lists):
            peers = self._attributes == self._attributes[group]
            others = np.append(rates[peers, 0], rates[group, 1])
            variance = np.append(variances[peers, 0], variances[group, 1]) + variances[group, 0]
            clear = self._is_clear(others - rates[group, 0], variance)
            trailing[group] = (clear & (rates[group, 0] < target * others)).any()
        return trailing

    def _is_clear(self, gaps: Floats, variances: Floats) -> Mask:
        """Whether each gap is beyond chance, allowing for every pair of groups."""
        pairs = max(len(self._groups) * (len(self._groups) - 1), 2)
        return np.asarray(gaps > ndtri(1 - FALSE_ALARMS / pairs) * np.sqrt(variances))

    def _choice(self, chosen: Trial, raises: Floats | None = None) -> Choice:
        scorer = self._learner.fit(self._penalties(chosen.gamma))
        if raises is not None:
            scorer = scorer.raised(raises)
        scores = self._evaluate(chosen.gamma, raises)[0]
        return Choice(self._learner, self._use, self._trials, chosen, scores, scorer)
