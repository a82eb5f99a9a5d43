"""Say in plain words what an audit found."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import isnan
from typing import Any

import pandas as pd

from reranker.audit.measures.estimates import FOUR_FIFTHS, MIN_QUERIES, NEARLY_EQUAL, Estimates
from reranker.audit.measures.tally import Tally
from reranker.audit.measures.timeline import overall_shares
from reranker.audit.result import Result
from reranker.audit.wording import (
    counted,
    interval,
    number,
    percent,
    quoted,
    ratio_text,
    stage_phrase,
)

FEW_RESULTS = 30
MANY_UNKNOWN = 0.2
FEW_JUDGED = 0.8


@dataclass(frozen=True)
class Finding:
    verdict: str  # "gap", "no_gap" or "undefined", by the four-fifths line
    headline: str
    details: list[str]


def finding(result: Result) -> Finding:
    low = result.lowest("exposure_ratio")
    if low is None:
        return Finding("undefined", "The groups cannot be compared.", [_why_undefined(result)])
    verdict, headline = _headline(result, low)
    details = [
        *_exposure(result, low),
        *_selection(result),
        *_combinations(result, low),
        *_make_up(result, low),
        *_stages(result),
        *_promise(result),
        *_absent(result),
    ]
    return Finding(verdict, headline, details)


def _highest(result: Result, low: "pd.Series[Any]", measure: str) -> "pd.Series[Any]":
    others = result.groups(low["stage"], low["attribute"]).drop(index=low["group"]).reset_index()
    return others.iloc[int(others[measure].argmax())]


def _among_large(result: Result, low: "pd.Series[Any]") -> tuple[str, str, float] | None:
    """If a tiny group decides the ratio: the lowest and highest of the others, and their ratio."""
    groups = result.groups(attribute=low["attribute"])
    large = groups.loc[groups["count"] >= max(FEW_RESULTS, result.min_count), "exposure"]
    smaller = min(low["count"], _highest(result, low, "exposure_ratio")["count"])
    if smaller >= FEW_RESULTS or len(large) < 2 or large.max() == 0:
        return None
    large = large.sort_values()
    return quoted(large.index[0]), quoted(large.index[-1]), round(large.min() / large.max(), 12)


def _closed_gap(result: Result, low: "pd.Series[Any]") -> "pd.Series[Any] | None":
    """The group that the first stage showed least, if the audited stage does clearly better."""
    before, now = result.lowest("exposure_ratio", result.stages[0]), low["exposure_ratio"]
    closed = before is not None and now >= FOUR_FIFTHS and before["exposure_ratio"] < now - 0.05
    return before if closed else None


def _headline(result: Result, low: "pd.Series[Any]") -> tuple[str, str]:
    value, first = low["exposure_ratio"], result.stages[0]
    lead = "" if result.audited in (first, "served") else f"With {stage_phrase(result.audited)}, "
    name, other = quoted(low["group"]), quoted(_highest(result, low, "exposure_ratio")["group"])
    if (large := _among_large(result, low)) and large[2] < FOUR_FIFTHS:
        name, other, value = large  # a stray label must not hide the main gap
    if value == 0:
        return "gap", f"{lead}{name} results never reach {result.top}."
    if value < FOUR_FIFTHS:
        return "gap", (
            f"{lead}{name} results get {percent(1 - value)} less exposure than {other} results."
        )
    chosen = result.lowest("impact_ratio")
    if chosen is not None and chosen["flagged"]:
        other = quoted(_highest(result, chosen, "impact_ratio")["group"])
        if value >= NEARLY_EQUAL:
            lead = f"{lead}exposure is even, but " if lead else "Exposure is even, but "
        return "gap", (
            f"{lead}{quoted(chosen['group'])} results are {percent(1 - chosen['impact_ratio'])} "
            f"less likely than {other} results to reach {result.top}."
        )
    within = result.lowest("within_query_ratio")
    if within is not None and within["within_query_ratio"] < FOUR_FIFTHS:
        other = quoted(_highest(result, within, "within_query_ratio")["group"])
        return "gap", (
            f"{lead}{quoted(within['group'])} results get "
            f"{percent(1 - within['within_query_ratio'])} less exposure than {other} results "
            "for the same query."
        )
    if (result.groups()["count"] == 0).any():
        return "undefined", "Not every group appears in the results."
    if (before := _closed_gap(result, low)) is not None:
        lead = f"With {stage_phrase(result.audited)}, "
        narrower = "under 1%" if value > 0.99 else percent(1 - value)
        text = (
            f"the gap in exposure falls from {percent(1 - before['exposure_ratio'])} to {narrower}."
        )
    elif value >= NEARLY_EQUAL:
        text = "every group gets about the same exposure."
    else:
        text = f"the largest gap in exposure is {percent(1 - value)}, within the four-fifths line."
    return "no_gap", lead + text if lead else text[0].upper() + text[1:]


def _exposure(result: Result, low: "pd.Series[Any]") -> Iterator[str]:
    if (before := _closed_gap(result, low)) is not None:
        after = result.groups(attribute=before["attribute"]).loc[before["group"]]
        yield (
            f"{quoted(before['group'])} results make up {percent(before['share'])} of those "
            f"considered. They get {percent(before['exposure_share'])} of the exposure with "
            f"{stage_phrase(before['stage'])}, and {percent(after['exposure_share'])} with "
            f"{stage_phrase(result.audited)}."
        )
        return
    value, bounds = low["exposure_ratio"], (low["exposure_ratio_low"], low["exposure_ratio_high"])
    other = _highest(result, low, "exposure_ratio")
    text = (
        f"{quoted(low['group'])} results make up {percent(low['share'])} of those considered and "
        f"get {percent(low['exposure_share'])} of the exposure. Result for result, that is "
        f"{ratio_text(value)} of what {quoted(other['group'])} gets"
    )
    text += f" (95% interval {interval(*bounds)})." if interval(*bounds) else "."
    smaller = min(low, other, key=lambda row: row["count"])
    if value < FOUR_FIFTHS and smaller["count"] < FEW_RESULTS:
        text += (
            f" This rests on only {counted(smaller['count'], 'result')} of "
            f"{quoted(smaller['group'])}, so it may be chance."
        )
    elif bounds[0] < FOUR_FIFTHS < bounds[1]:
        text += f" More {result.unit} are needed to tell which side of 0.80 it lies on."
    yield text
    if large := _among_large(result, low):
        yield (
            f"Among groups with at least {FEW_RESULTS} results, the ratio is "
            f"{ratio_text(large[2])}: {large[0]} against {large[1]}."
        )


def _selection(result: Result) -> Iterator[str]:
    low = result.lowest("impact_ratio")
    if result.all_selected:
        yield f"Every result is in {result.top}, so selection rates say nothing here."
    elif low is not None:
        high = _highest(result, low, "impact_ratio")
        yield (
            f"{percent(low['selection_rate'])} of {quoted(low['group'])} results reach "
            f"{result.top}, against {percent(high['selection_rate'])} of {quoted(high['group'])}: "
            f"an impact ratio of {ratio_text(low['impact_ratio'])}, which "
            f"{'is below' if low['flagged'] else 'meets'} the four-fifths line."
        )
        if low["flagged"] and low["exposure_ratio"] >= NEARLY_EQUAL:
            yield (
                f"{quoted(low['group'])} results hold fewer places but higher ones, so their "
                "exposure evens out. To even the places, give every rank the same attention."
            )


def _combinations(result: Result, low: "pd.Series[Any]") -> Iterator[str]:
    rows = result.by_group[result.by_group["stage"] == result.audited]
    alone = rows.loc[rows["attribute"] != result.attribute, "exposure_ratio"].min()
    if low["exposure_ratio"] < FOUR_FIFTHS <= alone:
        yield (
            f"Each attribute on its own has an exposure ratio of {ratio_text(alone)} or more. The "
            "gap lies in their combinations, which a constraint evens only with `intersect`."
        )


def _make_up(result: Result, low: "pd.Series[Any]") -> Iterator[str]:
    """Point out where pooling and the comparison within queries disagree (Simpson's paradox)."""
    within = result.lowest("within_query_ratio")
    if within is None:
        if low["exposure_ratio"] < 1:
            yield "No query ranks one group against another, so reordering cannot change this."
    elif low["exposure_ratio"] < FOUR_FIFTHS and within["within_query_ratio"] >= NEARLY_EQUAL:
        yield (
            "Within each query the groups are treated alike (ratio "
            f"{ratio_text(within['within_query_ratio'])}). The gap arises before ranking: "
            f"{quoted(low['group'])} results turn up in longer lists, where each is seen less."
        )
    elif within["within_query_ratio"] < FOUR_FIFTHS <= low["exposure_ratio"]:
        yield (
            f"Pooling hides a gap: within queries, {quoted(within['group'])} has a ratio of "
            f"{ratio_text(within['within_query_ratio'])}."
        )


def _stages(result: Result) -> Iterator[str]:
    if len(result.stages) < 2:
        return
    steps = []
    for stage in result.stages:
        low = result.lowest("exposure_ratio", stage)
        value = float("nan") if low is None else low["exposure_ratio"]
        steps.append(f"{ratio_text(value)} with {stage_phrase(stage)}")
    if result.audited == result.stages[0]:
        hidden = stage_phrase(result.stages[-1]).capitalize()
        yield f"{hidden} ran in shadow mode: its order was logged, but not served."
    yield f"The exposure ratio is {', '.join(steps[:-1])} and {steps[-1]}."
    last, ndcg = result.stages[-1], result.overall["ndcg"]
    if not isnan(ndcg[last]):
        earlier = dict.fromkeys([result.stages[0], str(ndcg.iloc[:-1].idxmax())])
        against = " and ".join(f"{number(ndcg[s], 3)} with {stage_phrase(s)}" for s in earlier)
        yield (
            f"Relevance ({result.ndcg_name}) is {number(ndcg[last], 3)} with "
            f"{stage_phrase(last)}, against {against}."
        )
    elif (costs := result.overall["relative_cost"]).max() > 0:
        yield (
            f"The cost of fairness is {percent(costs.max())} of the score that sorting alone "
            f"would put in {result.top}."
        )


def _promise(result: Result) -> Iterator[str]:
    if result.timeline is None or (totals := overall_shares(result.timeline)).empty:
        return
    short = totals.iloc[int((totals["promised"] - totals["delivered"]).argmax())]
    if short["promised"] - short["delivered"] < 0.01:
        yield "No group's share of the exposure fell a percentage point short of the promise."
    else:
        yield (
            f"The policy promised {quoted(short['group'])} {percent(short['promised'])} of the "
            f"exposure, and {percent(short['delivered'])} was delivered."
        )


def _absent(result: Result) -> Iterator[str]:
    groups = result.groups()
    if names := [quoted(name) for name in groups.index[groups["count"] == 0]]:
        more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
        yield (
            f"No result belongs to {', '.join(names[:5])}{more}. "
            "A group that is never retrieved has no ratio, and reordering cannot help it."
        )


def _why_undefined(result: Result) -> str:
    groups = result.groups()
    present = groups[groups["count"] >= max(result.min_count, 1)]
    if len(present) > 1:
        return f"No result of a known group reaches {result.top}, so no ratio is defined."
    only = f"only {quoted(present.index[0])} has" if len(present) else "none has"
    enough = f"at least {result.min_count:,} results" if result.min_count > 1 else "any result"
    return f"A ratio needs two groups, and {only} {enough}."


def common_notes(tally: Tally, estimates: Estimates, min_count: int) -> Iterator[str]:
    if (tally.queries > 0).sum() < MIN_QUERIES:
        yield f"There are no intervals: they need at least {MIN_QUERIES} distinct queries."
    unknown = estimates.unknown.set_index("attribute")["count"].loc[[tally.primary]].iloc[0]
    if unknown > MANY_UNKNOWN * tally.rows:
        yield (
            f"{percent(unknown / tally.rows)} of the results have no known group. They keep their "
            "ranks and are in no ratio, so the finding covers only the rest."
        )
    if (estimates.by_group["count"].between(1, min_count - 1)).any():
        yield f"Groups with fewer than {min_count:,} results are listed but not compared."
    judged = estimates.overall["judged_share"].min()
    if judged < FEW_JUDGED:
        yield (
            f"As little as {percent(judged)} of the top results are judged. "
            "The others count as not relevant."
        )
    unrated = tally.queries.sum() - estimates.overall["judged_queries"].iloc[0]
    if unrated and estimates.overall["judged_share"].notna().any():
        yield (
            f"Relevance leaves out {counted(unrated, 'query', 'queries')} with nothing relevant."
        )
