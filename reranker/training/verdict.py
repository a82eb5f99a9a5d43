"""Is the model better than the order that the table came with, and is anybody worse off?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import UNSET
from scipy.special import stdtrit

from reranker.core.measures import Floats
from reranker.features import Provenance
from reranker.training.datasets.groups import Groups
from reranker.training.datasets.judgments import Judgments
from reranker.training.exposure import Exposure
from reranker.training.trials import Trial, Trials, mean_ndcg, ndcg_by_query, ndcg_depth

MAX_NAMED = 5  # groups in one sentence
NO_GROUPS = (
    "Exposure was not measured, since no list holds two groups. If the table has groups, name "
    "them with --group."
)
ONLY_JUDGED = (
    "Exposure is counted among the judged rows alone, and whole lists may differ. To measure them, "
    "run `evenrank audit TABLE --model MODEL`."
)
MANY_UNJUDGED = 0.1  # of the rows
USE_A_CONSTRAINT = "A constraint in `evenrank serve` or `evenrank rerank` evens out any scores."


@dataclass(frozen=True)
class Figures:
    """How one order does on the held-out rows."""

    ndcg: float
    ratios: dict[str, float]  # each group's exposure over the rest's; a seller's over its due
    margins: dict[str, float]  # how far chance may move each ratio; a smaller fall goes unnoticed
    sellers_behind: dict[str, int]  # by attribute, how many are clearly short of their due

    @classmethod
    def of(cls, scores: Floats, rows: Judgments, exposure: Exposure, groups: Groups) -> "Figures":
        ratios = zip(groups.full_names, exposure.ratios.tolist(), strict=True)
        behind = groups.attribute_of[exposure.clearly_under(1)]
        return cls(
            mean_ndcg(scores, rows, ndcg_depth(rows)),
            {group: ratio for group, ratio in ratios if not math.isnan(ratio)},
            dict(zip(groups.full_names, exposure.margins.tolist(), strict=True)),
            {
                groups.attributes[at]: int(np.count_nonzero(behind == at))
                for at in np.unique(groups.attribute_of[groups.is_seller])
            },
        )


@dataclass(frozen=True)
class Change:
    """What the model gains in relevance over the old order, with a 95% interval."""

    measure: str  # nDCG, whose change is a difference, or "clicks", whose change is a share
    change: float
    low: float  # NaN if the rows cannot say
    high: float

    @classmethod
    def of(cls, scores: Floats, rows: Judgments, provenance: Provenance) -> "Change":
        assert rows.old_scores is not None
        if rows.logged is not None and provenance.attention is not UNSET:
            from reranker.clicks.estimate import change_if_sorted

            clicks, looks = rows.logged
            found = change_if_sorted(
                scores, rows.offsets, clicks, looks, -rows.old_scores, provenance.attention
            )
            return cls("clicks", found.change, found.low, found.high)
        # Student's interval, paired by query.
        depth = ndcg_depth(rows)
        gains = ndcg_by_query(scores, rows, depth) - ndcg_by_query(rows.old_scores, rows, depth)
        gains, weights = gains[np.isfinite(gains)], rows.query_weights[np.isfinite(gains)]
        weights, margin = weights / weights.sum(), math.nan
        change = float(gains @ weights)
        if len(gains) > 1:
            variance = (((gains - change) * weights) ** 2).sum() * len(gains) / (len(gains) - 1)
            margin = float(stdtrit(len(gains) - 1, 0.975) * np.sqrt(variance))
        return cls(f"nDCG@{depth}", change, change - margin, change + margin)

    def sentence(self, old_name: str, shown_only: bool) -> str:
        style = "+.1%" if self.measure == "clicks" else "+.3f"
        figures = f"{self.measure} {self.change:{style}}"
        if math.isnan(self.low):
            return f"There are too few queries or clicks to compare the model with the {old_name}."
        figures += f" (95% interval {self.low:{style}} to {self.high:{style}})"
        if self.low > 0:
            return f"In relevance, the model is better than the {old_name}: {figures}."
        if self.high < 0 and (self.measure == "clicks" or not shown_only):
            return f"In relevance, the model is worse than the {old_name}: {figures}."
        text = f"In relevance, the model cannot be told apart from the {old_name}: {figures}."
        if self.high < 0:
            text += (
                " Labels from clicks favour that order. For a fair estimate, run `evenrank clicks` "
                "again, and keep the .features.json beside its table."
            )
        return text


@dataclass(frozen=True)
class Verdict:
    old_name: str  # such as "logged order"
    before: Figures | None  # None if the table came with no order
    after: Figures
    change: Change | None
    fallen: tuple[str, ...]  # the groups that end further behind, beyond chance; worst first
    sentences: tuple[str, ...]  # any fall comes first


def judge(
    chosen: Trial,
    trials: Trials,
    old_name: str,
    provenance: Provenance,
    obstacles: dict[str, list[str]],
    how_to_guard: str,
    unjudged_share: float,
) -> Verdict:
    """`obstacles` are from `PenaltySearch.obstacles`. `how_to_guard` is said if a group falls."""
    groups, rows, new = trials.groups, chosen.held_out, chosen.exposure
    after, old = Figures.of(chosen.scores, rows, new, groups), trials.old_exposure(chosen)
    advice = [] if after.ratios else [NO_GROUPS]
    advice += [ONLY_JUDGED] if after.ratios and unjudged_share > MANY_UNJUDGED else []
    for obstacle, names in obstacles.items():
        short = listed([f"{name} ({after.ratios[name]:.2f})" for name in names])
        advice.append(f"The goal is out of reach for {short}. {obstacle}")
    if old is None or rows.old_scores is None:
        advice += [USE_A_CONSTRAINT] if obstacles else []
        no_order = "The table has no rank or score, so there is no old order to compare with."
        return Verdict(old_name, None, after, None, (), (no_order, *advice))
    before = Figures.of(rows.old_scores, rows, old, groups)
    change = Change.of(chosen.scores, rows, provenance)
    relevance = change.sentence(old_name, provenance.shown_only)
    fell, names = new.clearly_under(old.floors), groups.full_names
    fallen = tuple(names[at] for at in np.argsort(new.ratios - old.floors) if fell[at])
    if fallen:
        falls = [
            f"{group} falls from {before.ratios[group]:.2f} to {after.ratios[group]:.2f}"
            for group in fallen
        ]
        fall = f"Exposure: {listed(falls)}, further behind than in the {old_name}."
        sentences = [fall, how_to_guard, *advice, USE_A_CONSTRAINT, relevance]
    else:
        no_fall = "No group ends further behind, beyond chance." if after.ratios else ""
        sentences = [relevance, no_fall, *advice, USE_A_CONSTRAINT if obstacles else ""]
    return Verdict(old_name, before, after, change, fallen, tuple(filter(None, sentences)))


def listed(items: Sequence[str]) -> str:
    more = len(items) - MAX_NAMED
    return ", ".join(items[:MAX_NAMED]) + (f" and {more:,} more" if more > 0 else "")
