"""The figures that an audit publishes, as tables, from one stage's rates."""

from typing import Any

import numpy as np
import pandas as pd

from reranker.audit.arrays import sums
from reranker.audit.measures import chance, missing
from reranker.audit.measures.rates import MOSTLY, POOLED, SMALL, GroupRates
from reranker.audit.measures.sellers import is_short
from reranker.audit.measures.tally import split_keys
from reranker.audit.rules import FOUR_FIFTHS, RANKS_KEPT
from reranker.core.measures import Floats, ratio

RATIOS = [*POOLED, "within_query_ratio"]
RANGED = {"exposure_ratio": "exposure", "impact_ratio": "top_k"}
DEPTHS = {depth: f"impact_ratio_at_{depth}" for depth in (1, 3, 10, 20)}
MEANS = [
    *("ndcg", "precision", "judged_share", "expected_exposure_loss", "ndkl"),
    *("cost_of_fairness", "places_changed"),
]
ENDS = ("", "_low", "_high")


def of_groups(rates: GroupRates, line: float) -> pd.DataFrame:
    """A row for each group, in the order of their names."""
    count, pool, selected = rates.counts, rates.total("pool"), rates.total("got top_k")
    unknown, exposure = of_unknown(rates), rates.total("exposure")
    known_count = rates.by_document["count"].sum() - unknown["count"]
    known_exposure = rates.by_document["exposure"].sum() - unknown["exposure"]
    columns: dict[str, Any] = {
        "count": count.round().astype(np.int64),
        "documents": rates.documents.astype(np.int64),
        "compared": rates.compared,
        "share": ratio(pool, known_count),
        "selected": selected.round(9),
        "exposure_share": ratio(exposure, known_exposure),
        "click_share": rates.shares_of("merit clicks"),
        "due": rates.total(rates.due).round(9),
        "received": rates.total("received").round(9),
        "short": np.pad(is_short(rates, line), (0, len(count) - rates.size)),
    }
    for name, total in (("selection_rate", "got top_k"), ("exposure", "exposure")):
        mean, error = chance.mean_and_error(rates.by_block(total), rates.by_block("count"))
        columns |= chance.with_interval(name, mean.round(12), error)
    for name in POOLED:
        columns |= _ratio_columns(name, rates.pooled(name))
    columns |= _ratio_columns("within_query_ratio", rates.within("exposure"))
    for name, measure in RANGED.items():
        _, columns[f"{name}_min"], columns[f"{name}_max"] = missing.ranges(rates, measure)
    held, has_shares = _held(rates), rates.share_of_searches("stated") > 0
    for depth, name in DEPTHS.items():
        reached = np.pad(held[:, :depth].sum(axis=1), (0, len(count) - rates.size))
        tells = held[:, depth - 1].any() and (has_shares or reached.sum() < MOSTLY * known_count)
        columns[name] = rates.over_reference(ratio(reached, pool * tells))
    if rates.is_pages_only:
        undefined = ("selection_rate",) if has_shares else ("selection_rate", "impact_ratio")
        names = [name for name in columns if name.startswith(undefined) and "_at_" not in name]
        columns |= dict.fromkeys(names, count * np.nan)
    return _by_name(rates, columns)


def of_outcomes(rates: GroupRates) -> pd.DataFrame:
    """A row for each group. A person counts once, and is chosen if any of their rows is."""
    chosen, people = (rates.of_documents(x) for x in missing.by_document(rates, "outcome"))
    selection = ratio(chosen, people)
    columns = {
        "compared": rates.compared,
        "people": people.round().astype(np.int64),
        "people_chosen": chosen.round().astype(np.int64),
        "rows": rates.of_documents(rates.by_document["decided"]).round().astype(np.int64),
        "rows_chosen": rates.total("got outcome").round().astype(np.int64),
        "selection_rate": selection,
        "impact_ratio": rates.over_reference(selection),
        "impact_ratio_low": selection * np.nan,
        "impact_ratio_high": selection * np.nan,
    }
    if (at := rates.reference(selection)) is not None and rates.members.weights is None:
        lump = max(1 - chosen[: rates.size].sum() / people[: rates.size].sum(), 1e-6)
        ends = chance.interval(chosen / lump, chosen[at] / lump)
        for name, end in zip(ENDS[1:], ends, strict=True):
            end = np.where(np.arange(len(end)) == at, 1, ratio(end * people[at], people))
            columns[f"impact_ratio{name}"] = np.where(rates.compared, end, np.nan)
    _, columns["impact_ratio_min"], columns["impact_ratio_max"] = missing.ranges(rates, "outcome")
    return _by_name(rates, columns | _ratio_columns("within_query_ratio", rates.within("outcome")))


def selection_form(rates: GroupRates) -> dict[str, Any]:
    """Selection rates in the form of New York City's rule, 6 RCNY § 5-301.

    Its impact ratio is against the most selected category, and one under 2% may be left out.
    """
    is_of_outcome = bool(rates.source.outcome)
    got, chances = missing.by_document(rates, "outcome" if is_of_outcome else "top_k")
    selected, total = (rates.of_documents(x)[: rates.size] for x in (got, chances))
    total = total if is_of_outcome else rates.total("pool")[: rates.size]
    table = pd.DataFrame({"applicants": total.round(), "selected": selected.round()})
    table["under_2_percent"] = total < SMALL * total.sum()
    by_rate = {"selection_rate": ("impact_ratio", ratio(selected, total))}
    if rates.has("above median") and not is_of_outcome:
        scoring = ratio(rates.total("above median")[: rates.size], rates.counts[: rates.size])
        by_rate["scoring_rate"] = "scoring_impact_ratio", scoring
    for name, (ratio_name, values) in by_rate.items():
        table[name] = values
        included = table[name].mask(table["under_2_percent"])
        table[ratio_name] = (included / included.max()).round(12)
    table = table.set_axis(rates.members.names)[total > 0].sort_index()
    unknown = int(chances[missing.is_unknown(rates)].sum())
    return {"categories": table, "unknown": unknown}


def of_unknown(rates: GroupRates) -> dict[str, Any]:
    documents, unknown = rates.by_document, missing.is_unknown(rates)
    count = documents["count"][unknown]
    return {
        "count": int(count.sum()),
        "selected": documents["top_k"][unknown].sum(),
        "exposure": documents["exposure"][unknown].sum(),
        "documents": np.count_nonzero(count),
    }


def of_ranks(rates: GroupRates) -> pd.DataFrame:
    """Each group's share of each of the first ranks."""
    held = _held(rates)[:, : rates.source.rules.depth]
    ranks = np.flatnonzero(held.sum(axis=0))
    columns = {
        "group": pd.array(rates.members.names, dtype="str").repeat(len(ranks)),
        "rank": np.tile(ranks, rates.size),
        "share": (held[:, ranks] / held[:, ranks].sum(axis=0)).ravel(),
    }
    return pd.DataFrame(columns)


def overall(rates: GroupRates, groups: pd.DataFrame, first: GroupRates) -> dict[str, float]:
    """The ratios of the group that fares worst by each, and the means over searches."""
    row: dict[str, Any] = {}
    ranges = [f"{name}_{end}" for name in RANGED for end in ("min", "max")]
    for name in [*RATIOS, *ranges, *DEPTHS.values()]:
        values = groups[name].to_numpy()
        worst = np.argmin(np.nan_to_num(values, nan=np.inf))
        ends = [name + end for end in ENDS if name + end in groups]
        row |= {end: groups[end].iloc[worst] + 0 * values[worst] for end in ends}
    lists = rates.by_list
    parts = {name: (lists[name], lists[f"with {name}"]) for name in MEANS}
    parts["ndcg_change"] = lists["ndcg"] - first.by_list["ndcg"], lists["with ndcg"]
    has_utility = lists["with best_utility"].sum() == lists["with cost_of_fairness"].sum()
    parts["relative_cost"] = lists["cost_of_fairness"], lists["best_utility"] * has_utility
    for name, (totals, counts) in parts.items():
        row |= chance.with_interval(name, *chance.mean_and_error(totals, counts))
    row["judged_queries"] = lists["with ndcg"].sum()
    return {name: float(value) for name, value in row.items()}


def of_queries(rates: GroupRates) -> pd.DataFrame:
    """A row for each query: its means, and the group that fell furthest below its due."""
    lists = rates.by_list
    table = rates.source.query_names.take(lists.keys).reset_index(drop=True)
    table["searches"] = lists["searches"].astype(np.int64)
    for name in (name for name in MEANS if name in lists):
        table[name] = ratio(lists[name], lists[f"with {name}"])
    cells = rates.tally.get("queries", rates.stage, rates.members.attribute)
    queries, groups = split_keys(cells.keys)
    rows = pd.DataFrame({name: cells[name] for name in ("count", "all_hits", "received")})
    rows = rows.assign(query=queries, group=pd.array(rates.members.names, dtype="str")[groups])
    rows = rows[(rows["count"] > 0) & (not rates.members.is_crowded)]
    per_result = (rows["received"] / rows["count"]).groupby(rows["query"])
    rows["exposure_lost"] = (rows["all_hits"] - rows["received"]).clip(lower=0)
    worst = rows.sort_values("exposure_lost").groupby("query").last()
    total = rows.groupby("query")["received"].sum()
    worst["share"], worst["exposure_share"] = worst["all_hits"] / total, worst["received"] / total
    worst["exposure_ratio"] = (per_result.min() / per_result.max())[per_result.size() > 1]
    columns = ["exposure_ratio", "group", "share", "exposure_share", "exposure_lost"]
    return table.join(worst[columns].reindex(lists.keys).reset_index(drop=True))


def funnel(rates: GroupRates) -> pd.DataFrame:
    """Each group's share of the matches, the window and the page, where matches were counted."""
    steps = {"matches": "due window", "window": "got window", "page": "exposure"}
    shares = {step: rates.shares_of(column) for step, column in steps.items()}
    per_match = rates.over_reference(ratio(shares["page"], shares["matches"]))
    columns = shares | _ratio_columns("window_ratio", rates.within("window"))
    return _by_name(rates, columns | {"exposure_per_match_ratio": per_match})


def _held(rates: GroupRates) -> Floats:
    """(groups, ranks): how often each group holds each rank."""
    places = rates.tally.get("ranks", rates.stage, rates.members.attribute)
    ranks, groups = split_keys(places.keys)
    held = sums(groups * RANKS_KEPT + ranks, places["held"], rates.size * RANKS_KEPT)
    return held.reshape(rates.size, RANKS_KEPT)


def _ratio_columns(name: str, ratios: chance.Ratios) -> dict[str, Floats]:
    low, high = np.where(ratios.has_interval, [ratios.low, ratios.high], np.nan)
    return {name: ratios.value, f"{name}_low": low, f"{name}_high": high}


def _by_name(rates: GroupRates, columns: dict[str, Any]) -> pd.DataFrame:
    names = rates.members.names
    order = sorted(range(rates.size), key=lambda at: names[at].casefold())
    table = {name: values[order] for name, values in columns.items()}
    if "impact_ratio" in columns:
        impact = columns["impact_ratio"][order]
        table["flagged"] = pd.arrays.BooleanArray(impact < FOUR_FIFTHS, np.isnan(impact))
    return pd.DataFrame(table, pd.Index(names, dtype="str", name="group")[order], copy=False)
