"""Turn a tally into rates and ratios, with their intervals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from reranker.audit.measures.batch import Attribute
from reranker.audit.measures.intervals import (
    against_highest,
    padded,
    ratio_range,
    resampled,
    sampled_mean,
    standard_errors,
    with_interval,
)
from reranker.audit.measures.rules import FOUR_FIFTHS, Rules
from reranker.audit.measures.tally import EVERY, Tally
from reranker.core.measures import Floats, ratio

# Each of these compares a group's rate, one sum over another, with the highest group's.
RATES = {
    "exposure_ratio": ("exposure", "count"),
    "impact_ratio": ("selected", "count"),
    "disparate_treatment_ratio": ("merit_exposure", "merit"),
    "disparate_impact_ratio": ("merit_clicks", "merit"),
}
RATIOS = [*RATES, "within_query_ratio"]
RANGED = ["exposure_ratio", "impact_ratio"]  # these come with the range that missing labels allow
DEPTHS = {depth: f"impact_ratio_at_{depth}" for depth in (1, 3, 10, 20)}
MEANS = ["ndcg", "precision", "judged_share", "cost_of_fairness", "expected_exposure_loss", "ndkl"]
NEARLY_ALL = 0.9  # once this share of the results is selected, selection rates tell nothing
MAX_UNSUPPORTED = 0.2  # of a stage's attention, for its clicks to be estimated


@dataclass(frozen=True, repr=False)
class Estimates:
    overall: pd.DataFrame  # a row for each stage; each ratio is that of the group faring worst
    by_group: pd.DataFrame  # a row for each stage, attribute and group
    by_rank: pd.DataFrame  # each group's share of the first ranks
    unknown: pd.DataFrame  # the results of unknown group, by stage and attribute
    shares_stated: bool  # the ratios are against the stated shares, not against the results


class Roster:
    """One attribute's groups, in the order of the tally's sums, and which are compared."""

    def __init__(
        self, tally: Tally, attribute: str, names: Sequence[str], rules: Rules, pages_only: bool
    ) -> None:
        self.attribute, self.names = attribute, list(names)
        counts = self.sums(tally, "count").sum(axis=1)
        self.documents, known = tally.documents(attribute, len(names))
        self.compared = rules.compared(names, counts, self.documents, known)
        self.population = rules.population(names, self.compared) if pages_only else None
        self._lacks_candidates = pages_only and self.population is None

    def sums(self, tally: Tally, name: str, stage: str = EVERY) -> Floats:
        """A sum of the tally, with zeros for the groups that it has not met."""
        found = tally.get(name, stage, self.attribute)
        if found is None:
            return np.zeros((len(self.names), 1))
        return np.pad(found, [(0, len(self.names) - len(found)), (0, 0)])

    def sampled(self, tally: Tally, stage: str) -> dict[str, Floats]:
        """Each sampled sum that a ratio is made of, and each sampled ratio."""
        lists = tally.sum("lists")[1]
        needed = {"within_own", "within_rest", "contested"}.union(*RATES.values())
        # The products are small: BLAS's threads only slow them, many times over on a busy machine.
        with threadpool_limits(1, "blas"):
            found = {name: resampled(self.sums(tally, name, stage), lists) for name in needed}
        if self.population is not None:
            found["count"] = found["count"].sum(axis=1, keepdims=True) * self.population
        rates = {name: ratio(found[top], found[bottom]) for name, (top, bottom) in RATES.items()}
        all_fit = found["selected"][0].sum() >= NEARLY_ALL * found["count"][0].sum()
        if self._lacks_candidates and all_fit:
            rates["impact_ratio"][:] = np.nan
        # own / rest compares a group with the others. Against the average result, as here, groups
        # can also be compared with each other; for two groups that gives own / rest again.
        own, rest, contested = found["within_own"], found["within_rest"], found["contested"]
        share = ratio(contested, contested.sum(axis=1, keepdims=True))
        rates["within_query_ratio"] = ratio(own, share * own + (1 - share) * rest)
        return found | {name: self.ratios(values) for name, values in rates.items()}

    def ratios(self, sampled_rates: Floats) -> Floats:
        return against_highest(np.where(self.compared, sampled_rates, np.nan))


def rosters(
    tally: Tally, attributes: Mapping[str, Attribute], rules: Rules, pages_only: bool
) -> dict[str, Roster]:
    """`pages_only` says that the data lacks the candidates which were not shown."""
    absent = rules.absent([name for attribute in attributes.values() for name in attribute.numbers])
    return {
        name: Roster(
            tally,
            name,
            [*attributes[name].numbers, *(absent if name == tally.primary else ())],
            rules,
            pages_only,
        )
        for name in tally.attributes
    }


def estimate(
    tally: Tally,
    groups: Mapping[str, Roster],
    stages: Mapping[str, str],
    real: str | None,
    rules: Rules,
) -> Estimates:
    """Every figure of each stage. Clicks are compared with those of the `real` stage.

    `stages` maps each stage's name to its name in the tally.
    """
    frames: dict[str, list[pd.DataFrame]] = {"groups": [], "ranks": [], "unknown": []}
    overall = {}
    first_stage = next(iter(stages.values()))
    for title, stage in stages.items():
        overall[title] = _means(tally, stage, first_stage)
        overall[title] |= _clicks(tally, stage, real or first_stage)
        for attribute, roster in groups.items():
            keys = {"stage": title, "attribute": attribute}
            unknown = {
                name: tally.sum(f"unknown_{name}", stage, attribute)
                for name in ("count", "selected", "exposure")
            }
            columns = _groups(tally, roster, stage, unknown, rules)
            in_order = sorted(range(len(roster.names)), key=lambda at: roster.names[at].casefold())
            frames["groups"].append(pd.DataFrame(keys | columns).take(in_order))
            frames["ranks"].append(pd.DataFrame(keys | _ranks(tally, roster, stage, rules.k)))
            totals = {name: [values.sum()] for name, values in unknown.items()}
            totals["documents"] = [np.count_nonzero(unknown["count"])]
            frames["unknown"].append(pd.DataFrame(keys | totals).astype({"count": np.int64}))
            if attribute == tally.primary:
                overall[title] |= _lowest(columns)
    by_group, by_rank, unknown_rows = (pd.concat(f, ignore_index=True) for f in frames.values())
    table = pd.DataFrame.from_dict(overall, orient="index").rename_axis("stage")
    first = ["ndcg", "precision", *RATIOS]
    table = table[[*first, *table.columns.drop(first)]].astype(float)
    shares_stated = all(roster.population is not None for roster in groups.values())
    return Estimates(table, by_group, by_rank, unknown_rows, shares_stated)


def compare_arms(arms: Mapping[str, Tally], roster: Roster) -> pd.DataFrame:
    """A row for each arm of an experiment: what its visitors saw and clicked."""
    searches = {arm: tally.sum("lists")[0].sum() for arm, tally in arms.items()}
    baseline = max(arms, key=lambda arm: (arm == "none", arm == "default", searches[arm]))
    figures = {}
    for arm, tally in arms.items():
        sampled = roster.sampled(tally, "served")
        figures[arm] = {name: padded(_of_worst_group(sampled[name])) for name in RANGED}
        figures[arm]["clicks_per_search"] = sampled_mean(tally.get("observed_clicks"))
    rows = {}
    for arm in sorted(arms, key=lambda arm: (arm != baseline, arm)):
        own, base = figures[arm], figures[baseline]
        changes = {
            "exposure_ratio_change": own["exposure_ratio"] - base["exposure_ratio"],
            "clicks_change": ratio(own["clicks_per_search"], base["clicks_per_search"]) - 1,
        }
        rows[arm] = {
            "baseline": arm == baseline,
            "searches": int(searches[arm]),
            "coverage": float(sampled_mean(arms[arm].get("fair_pages"))[0]),
        }
        for name, values in (own | changes).items():
            rows[arm] |= {key: float(value) for key, value in with_interval(name, values).items()}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("arm")


def _of_worst_group(sampled: Floats) -> Floats:
    return sampled[:, np.argmin(np.nan_to_num(sampled[0], nan=np.inf))]


def _means(tally: Tally, stage: str, first: str) -> dict[str, Any]:
    values = {measure: sampled_mean(tally.get(measure, stage)) for measure in MEANS}
    values["ndcg_change"] = values["ndcg"] - sampled_mean(tally.get("ndcg", first))
    best = sampled_mean(tally.get("best_utility", stage))
    values["relative_cost"] = ratio(values["cost_of_fairness"], best)
    row: dict[str, Any] = {}
    for measure, sampled in values.items():
        row |= with_interval(measure, sampled)
    judged = tally.get("ndcg", stage)
    return row | {"judged_queries": 0 if judged is None else judged[1].sum()}


def _clicks(tally: Tally, stage: str, baseline: str) -> dict[str, Any]:
    """The relative change in clicks, and the share of attention that the log cannot speak for."""

    def mean(measure: str, of: str = stage) -> Floats:
        return sampled_mean(tally.get(measure, of))

    change = ratio(mean("clicks"), mean("clicks", baseline)) - 1
    tilted = ratio(mean("tilted_clicks"), mean("tilted_clicks", baseline)) - 1
    row = with_interval("clicks_change", change + standard_errors() * (tilted - change))
    unsupported = ratio(mean("unsupported_looks"), mean("looks"))[0]
    if unsupported > MAX_UNSUPPORTED:
        row = dict.fromkeys(row, np.nan)
    else:
        # The estimate gives no clicks to documents that were never shown. The upper end allows
        # them twice the clicks per look of the others.
        row["clicks_change_high"] += 2 * (1 + change[0]) * unsupported / (1 - unsupported)
    return row | {"unsupported_share": unsupported}


def _groups(
    tally: Tally, roster: Roster, stage: str, unknown: Mapping[str, Floats], rules: Rules
) -> dict[str, Any]:
    sampled = roster.sampled(tally, stage)
    # With stated shares, `base` is what those shares make of the results; otherwise it is `count`.
    count, base = roster.sums(tally, "count").sum(axis=1), sampled["count"][0]
    exposure, clicks = sampled["exposure"][0], sampled["merit_clicks"][0]
    known_count, known_exposure = tally.sum("known", stage, roster.attribute)
    due = roster.sums(tally, "due", stage).sum(axis=1)
    first_place = rules.weights(1)[0]
    columns = {
        "group": pd.array(roster.names, dtype="str"),
        "count": count.astype(np.int64),
        "documents": roster.documents.astype(np.int64),
        "compared": roster.compared,
        "share": ratio(base, known_count),
        "selected": sampled["selected"][0].round(9),
        **with_interval("selection_rate", ratio(sampled["selected"], sampled["count"])),
        **with_interval("exposure", ratio(sampled["exposure"], sampled["count"])),
        "exposure_share": ratio(exposure, known_exposure),
        "click_share": ratio(clicks, clicks.sum()),
        "due": (due / first_place).round(9),
        "received": (exposure / first_place).round(9),
    }
    if roster.population is not None:  # rates need the number of candidates, which is unknown
        for name in [name for name in columns if name.startswith("selection_rate")]:
            columns[name] = np.full(len(count), np.nan)
    for measure in RATIOS:
        columns |= with_interval(measure, sampled[measure])
    # Stated shares already include the documents whose labels are missing.
    joining = unknown["count"] * (roster.population is None)
    for measure in RANGED:
        top = RATES[measure][0]
        totals = np.where(np.isnan(columns[measure]), np.nan, sampled[top][0])
        columns |= ratio_range(measure, totals, base, unknown[top], joining)

    by_rank = roster.sums(tally, "by_rank", stage)
    for depth, name in DEPTHS.items():
        reached = by_rank[:, :depth].sum(axis=1)
        all_fit = roster.population is None and reached.sum() >= NEARLY_ALL * count.sum()
        tells = by_rank[:, depth - 1 : depth].any() and not all_fit
        columns[name] = roster.ratios(ratio(reached, base * tells)[None])[0].round(12)
    impact = columns["impact_ratio"]
    return columns | {"flagged": pd.arrays.BooleanArray(impact < FOUR_FIFTHS, np.isnan(impact))}


def _lowest(groups: dict[str, Any]) -> dict[str, float]:
    """Each ratio of the group that fares worst by it."""
    row = {}
    ranges = [f"{measure}_{end}" for measure in RANGED for end in ("min", "max")]
    for measure in [*RATIOS, *ranges, *DEPTHS.values()]:
        defined = not np.isnan(groups[measure]).all()
        for column in groups.keys() & {measure, f"{measure}_low", f"{measure}_high"}:
            row[column] = groups[column][np.nanargmin(groups[measure])] if defined else np.nan
    return dict(sorted(row.items()))


def _ranks(tally: Tally, roster: Roster, stage: str, k: int | None) -> dict[str, Any]:
    known = tally.sum("known_by_rank", stage, roster.attribute)[:k]
    by_rank = tally.sum("by_rank", stage, roster.attribute)
    ranks = np.flatnonzero(known)
    return {
        "group": pd.array(roster.names[: len(by_rank)], dtype="str").repeat(len(ranks)),
        "rank": np.tile(ranks, len(by_rank)),
        "share": (by_rank[:, ranks] / known[ranks]).ravel(),
    }
