"""Turn a tally into rates, ratios and their bootstrap intervals.

Every array here has one row for each sample: row 0 is the data, and the others are resamples.
All stages share the resamples, so that differences between stages are paired.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from indexer.basics.groups import group_key, group_name
from reranker.audit.measures.tally import BLOCKS, GroupSums, Tally
from reranker.core.measures import Floats, ratio

RESAMPLES = 1000
MIN_QUERIES = 10  # with fewer, a bootstrap interval is far too narrow
FOUR_FIFTHS = 0.8
NEARLY_EQUAL = 0.95

# Each of these compares a group's rate, one sum over another, with the highest group's.
RATES = {
    "exposure_ratio": ("exposure", "count"),
    "impact_ratio": ("selected", "count"),
    "disparate_treatment_ratio": ("merit_exposure", "merit"),
    "disparate_impact_ratio": ("merit_clicks", "merit"),
}
RATIOS = [*RATES, "within_query_ratio"]
MEANS = ["ndcg", "precision", "judged_share", "cost_of_fairness", "expected_exposure_loss", "ndkl"]


@dataclass(frozen=True)
class Estimates:
    overall: pd.DataFrame
    by_group: pd.DataFrame
    by_rank: pd.DataFrame
    unknown: pd.DataFrame


def estimate(
    tally: Tally, stages: Sequence[str], expected_groups: Iterable[object], min_count: int
) -> Estimates:
    # The products are small: BLAS's threads only slow them, many times over on a busy machine.
    with threadpool_limits(1, "blas"):
        return _estimate(tally, stages, _absent(tally, expected_groups), min_count)


def _estimate(tally: Tally, stages: Sequence[str], absent: list[str], min_count: int) -> Estimates:
    samples = _samples(tally.queries)
    frames: dict[str, list[pd.DataFrame]] = {"groups": [], "ranks": [], "unknown": []}
    overall = {}
    for stage in stages:
        overall[stage] = _means(tally, stage, stages[0], samples)
        for attribute, by_stage in tally.attributes.items():
            totals, keys = by_stage[stage], {"stage": stage, "attribute": attribute}
            primary = attribute == tally.primary
            groups = _groups(totals, absent if primary else [], samples, min_count)
            count, exposure, selected = totals.unknown
            frames["groups"].append(pd.DataFrame(keys | groups))
            frames["ranks"].append(pd.DataFrame(keys | _ranks(totals)))
            frames["unknown"].append(
                pd.DataFrame(
                    keys | {"count": [int(count)], "selected": selected, "exposure": exposure}
                )
            )
            if primary:
                overall[stage] |= _lowest(groups)
    by_group, by_rank, unknown = (pd.concat(parts, ignore_index=True) for parts in frames.values())
    table = pd.DataFrame.from_dict(overall, orient="index").rename_axis("stage")
    first = ["ndcg", "precision", *RATIOS]
    return Estimates(
        table[[*first, *table.columns.drop(first)]].astype(float), by_group, by_rank, unknown
    )


def _samples(queries: Floats) -> Floats:
    """How many times each sample holds each block."""
    used = np.flatnonzero(queries)
    if len(used) < MIN_QUERIES:
        return np.ones((1, BLOCKS))
    # Seeded, so that one input always gives one report.
    drawn = used[np.random.default_rng(0).integers(len(used), size=(RESAMPLES, len(used)))]
    slots = drawn + BLOCKS * np.arange(RESAMPLES)[:, None]
    counts = np.bincount(slots.ravel(), minlength=RESAMPLES * BLOCKS).reshape(RESAMPLES, BLOCKS)
    return np.vstack([np.ones(BLOCKS), counts])


def _with_interval(name: str, values: Floats) -> dict[str, Any]:
    """The estimate and its 95% percentile interval, over the resamples that define it."""
    # Rounding keeps arithmetic's last digit from pushing an exact 0.8 under the line.
    point = values[0].round(12)
    ordered = np.sort(values[1:], axis=0)  # NaN sorts last
    defined = np.count_nonzero(~np.isnan(ordered), axis=0)
    bounds = [np.full_like(point, np.nan)] * 2
    if len(ordered):
        places = np.rint(np.multiply.outer([0.025, 0.975], np.maximum(defined - 1, 0)))
        bounds = list(np.take_along_axis(ordered, places.astype(int), axis=0).round(12))
    return {name: point, f"{name}_low": bounds[0], f"{name}_high": bounds[1]}


def _means(tally: Tally, stage: str, first: str, samples: Floats) -> dict[str, Any]:
    def mean(of: str, measure: str) -> Floats:
        total, count = tally.measures[of][measure]
        return ratio(samples @ total, samples @ count)

    values = {measure: mean(stage, measure) for measure in MEANS}
    values["ndcg_change"] = values["ndcg"] - mean(first, "ndcg")
    values["relative_cost"] = ratio(values["cost_of_fairness"], mean(stage, "best_utility"))
    row: dict[str, Any] = {}
    for measure, sampled in values.items():
        row |= _with_interval(measure, sampled)
    return row | {"judged_queries": tally.measures[stage]["ndcg"][1].sum()}


def _groups(
    totals: GroupSums, absent: Sequence[str], samples: Floats, min_count: int
) -> dict[str, Any]:
    names = [*sorted(totals.groups, key=str.casefold), *absent]
    zeros = np.zeros(BLOCKS)
    sampled = {}
    for name in {"within_own", "within_rest", "contested"}.union(*RATES.values()):
        blocks = [totals.groups.get(group, {}).get(name, zeros) for group in names]
        sampled[name] = samples @ np.reshape(blocks, (len(names), BLOCKS)).T
    count, exposure, selected = (sampled[name] for name in ("count", "exposure", "selected"))
    compared = count[0] >= max(min_count, 1)
    columns = {
        "group": pd.array(names, dtype="str"),
        "count": count[0].astype(np.int64),
        "share": ratio(count[0], totals.known[0]),
        "selected": selected[0].round(9),
        **_with_interval("selection_rate", ratio(selected, count)),
        **_with_interval("exposure", ratio(exposure, count)),
        "exposure_share": ratio(exposure[0], totals.known[1]),
    }
    rates = {name: ratio(sampled[top], sampled[bottom]) for name, (top, bottom) in RATES.items()}
    # own / rest compares a group with the others. Against the average result, as here, groups
    # can also be compared with each other; for two groups that gives own / rest again.
    own, rest, contested = (sampled[name] for name in ("within_own", "within_rest", "contested"))
    share = ratio(contested, contested.sum(axis=1, keepdims=True))
    rates["within_query_ratio"] = ratio(own, share * own + (1 - share) * rest)
    for measure, values in rates.items():
        columns |= _with_interval(measure, _against_highest(np.where(compared, values, np.nan)))
    impact = columns["impact_ratio"]
    return columns | {"flagged": pd.arrays.BooleanArray(impact < FOUR_FIFTHS, np.isnan(impact))}


def _against_highest(rates: Floats) -> Floats:
    if np.count_nonzero(~np.isnan(rates[0])) < 2:  # a lone group is not at parity with anyone
        return np.full_like(rates, np.nan)
    # The reference stays fixed: each resample's own maximum would drag every interval down.
    return ratio(rates, rates[:, [np.nanargmax(rates[0])]])


def _lowest(groups: dict[str, Any]) -> dict[str, float]:
    """Each ratio of the group that fares worst by it."""
    row = {}
    for measure in RATIOS:
        defined = not np.isnan(groups[measure]).all()
        for column in (measure, f"{measure}_low", f"{measure}_high"):
            row[column] = groups[column][np.nanargmin(groups[measure])] if defined else np.nan
    return row


def _ranks(totals: GroupSums) -> dict[str, Any]:
    ranks = np.flatnonzero(totals.known_by_rank)
    shares = [values[ranks] / totals.known_by_rank[ranks] for values in totals.by_rank.values()]
    return {
        "group": pd.array(np.repeat(list(totals.by_rank), len(ranks)), dtype="str"),
        "rank": np.tile(ranks, len(shares)),
        "share": np.ravel(shares),
    }


def _absent(tally: Tally, expected_groups: Iterable[object]) -> list[str]:
    present = {
        group_key(group)
        for by_stage in tally.attributes.values()
        for totals in by_stage.values()
        for group in totals.groups
    }
    names = {group_key(group): group_name(group) for group in expected_groups}
    return [name for key, name in names.items() if name and key not in present]
