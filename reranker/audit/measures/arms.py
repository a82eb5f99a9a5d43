"""Compare the arms of an experiment: what their visitors saw, and what they did."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from reranker.audit.inputs.batch import Arm, Source
from reranker.audit.measures import chance, figures
from reranker.audit.measures.rates import GroupRates
from reranker.audit.measures.sellers import is_judged, is_short
from reranker.audit.measures.verdict import Ruling, judge
from reranker.audit.wording import listed, percent, quoted
from reranker.core.measures import ratio

UNLIKELY = 3.3  # standard deviations: a sound split strays so far once in a thousand times


@dataclass(frozen=True)
class Experiment:
    """Each table and mapping has the baseline first."""

    table: pd.DataFrame  # a row for each arm
    verdicts: dict[str, Ruling]
    groups: dict[str, pd.DataFrame]  # the rows of `by_group`, for the attribute that stands for all
    warnings: list[str]

    @classmethod
    def of(cls, arms: Mapping[Arm, Sequence[GroupRates]], source: Source) -> "Experiment | None":
        """Only arms of one split can be compared, so this takes the split with most searches."""
        searches = {arm: rates[0].by_list["searches"].sum() for arm, rates in arms.items()}
        splits: Counter[Any] = Counter()
        for arm in arms:
            if sum(other.split == arm.split for other in arms) > 1:
                splits[arm.split] += searches[arm]
        if not splits:
            return None
        chosen = [arm for arm in arms if arm.split == splits.most_common(1)[0][0]]
        chosen.sort(key=lambda arm: (arm.name != "none", arm.name != "default", -searches[arm]))
        rows, verdicts, groups = {}, {}, {}
        for arm in chosen:
            name, rates = arm.name + " (shadow)" * arm.shadow, arms[arm][-1]
            verdicts[name] = judge(arms[arm], source.rules)
            line = verdicts[name].line
            groups[name] = figures.of_groups(rates, line)
            seen = figures.overall(rates, groups[name], rates)
            rows[name] = {
                "baseline": arm == chosen[0],
                "verdict": verdicts[name].verdict,
                "searches": int(searches[arm]),
                "visitors": len(source.visits[arm]),
                "coverage": rates.by_list["with cost_of_fairness"].sum() / max(searches[arm], 1),
                **{key + end: seen[key + end] for key in figures.RANGED for end in figures.ENDS},
                "short_share": float(ratio(is_short(rates, line).sum(), is_judged(rates).sum())),
                **_actions(source, arm, chosen[0]),
            }
            rows[name] |= _difference("exposure_ratio", rows[name], next(iter(rows.values())))
        warnings = _lopsided({arm: len(source.visits[arm]) for arm in chosen})
        if len(splits) > 1:
            warnings.append(
                "The log holds several splits, and only the arms of the largest are compared. "
                "Choose another with --since, --until or --index."
            )
        table = pd.DataFrame.from_dict(rows, "index").rename_axis("arm")
        return cls(table, verdicts, groups, warnings)


def action_key(action: str) -> str:
    return "clicks" if action == "click" else action


def _actions(source: Source, arm: Arm, baseline: Arm) -> dict[str, float]:
    """Events for each search. A visitor's searches are alike, so visitors are the units."""
    columns: dict[str, Any] = {}
    own, base = (np.array([*source.visits[one].values()], float).T for one in (arm, baseline))
    for at, action in enumerate(source.actions, 1):
        mean, error = chance.mean_and_error(own[at], own[0])
        base_mean, base_error = chance.mean_and_error(base[at], base[0])
        factor, key = ratio(mean, base_mean), action_key(action)
        spread = np.hypot(ratio(error, mean), ratio(base_error, base_mean)) * (arm != baseline)
        changes = factor * np.exp(np.array([0, -1, 1]) * chance.Z_95 * spread) - 1
        columns |= {key: own[at].sum(), **chance.with_interval(f"{key}_per_search", mean, error)}
        columns |= {f"{key}_change{end}": x for end, x in zip(figures.ENDS, changes, strict=True)}
    blank = [f"clicks_{key}{end}" for key in ("per_search", "change") for end in figures.ENDS]
    return dict.fromkeys(blank, np.nan) | {key: float(value) for key, value in columns.items()}


def _difference(name: str, row: Mapping[str, Any], base: Mapping[str, Any]) -> dict[str, float]:
    """Newcombe's interval, from those of the two arms."""
    change, differ = row[name] - base[name], row is not base
    down = np.hypot(row[name] - row[f"{name}_low"], base[f"{name}_high"] - base[name]) * differ
    up = np.hypot(row[f"{name}_high"] - row[name], base[name] - base[f"{name}_low"]) * differ
    ends = zip(figures.ENDS, (change, change - down, change + up), strict=True)
    return {f"{name}_change{end}": float(value) for end, value in ends}


def _lopsided(visitors: Mapping[Arm, int]) -> list[str]:
    """A warning if the arms' sizes are not those that the split asks for."""
    split, total = dict(next(iter(visitors)).split), sum(visitors.values())
    counts: Counter[str] = Counter()
    for arm, count in visitors.items():
        counts[arm.name] += count
    shares, found = np.array([(x, counts[name]) for name, x in split.items()]).reshape(-1, 2).T
    if (abs(found - total * shares) <= UNLIKELY * np.sqrt(total * shares * (1 - shares)) + 1).all():
        return []
    sizes = [f"{quoted(n)} has {counts[n]:,} and should have {percent(split[n])}" for n in split]
    return [
        f"The arms' visitors do not match the split: {listed(sizes)}. Chance does not explain "
        "that, so do not trust the comparison until you know what does."
    ]
