"""Judge one stage, and say in plain words what was found."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from math import isnan
from typing import Any

import pandas as pd

from reranker.audit.measures.concentration import MIN_DUE, losers
from reranker.audit.measures.estimates import DEPTHS
from reranker.audit.measures.rules import FOUR_FIFTHS, NEARLY_EQUAL, STRAY_DOCUMENTS
from reranker.audit.measures.timeline import overall_shares
from reranker.audit.pricing import CostEstimate
from reranker.audit.report import changes
from reranker.audit.result import Result
from reranker.audit.wording import (
    counted,
    interval,
    isolated,
    listed,
    lowered,
    percent,
    quoted,
    ratio_text,
    stage_phrase,
)

Row = Any  # of `by_group`


@dataclass(frozen=True)
class Finding:
    verdict: str  # "gap", "no_gap" or "undefined"
    headline: str
    details: list[str]


def finding(result: Result, stage: str, cost: CostEstimate | None) -> Finding:
    """The verdict on `stage`. A what-if's headline says that it is one, and what it would cost."""
    view = replace(result, audited=stage)
    verdict, headline = _verdict(view)
    headline = " ".join([*_none_short(view), headline])
    if view.simulated:
        headline = f"What-if, with {stage_phrase(stage)}: {lowered(headline)}"
        already_said = result.doubts(result.real) if result.real else []
        doubts = [doubt for doubt in view.doubts() if doubt not in already_said]
        return Finding(verdict, headline, [*changes.against_real(view), *doubts])
    if view.coverage is not None:
        share = f"{percent(view.coverage)} of searches" if view.coverage else "No search"
        headline += f" {share} got a fair page."
    return Finding(verdict, headline, _details(view, verdict, cost))


def _details(view: Result, verdict: str, cost: CostEstimate | None) -> list[str]:
    """The sentences under the real ranking's headline."""
    low = view.lowest("exposure_ratio")
    # Doubts explain why there is no pass, so beside a gap they can wait until the end.
    doubts = view.doubts()
    details = [*([] if verdict == "gap" else doubts), *_many_groups(view), *_outcome(view)]
    if low is None and not view.crowded:
        details.insert(0, _why_undefined(view))
    elif low is not None and not view.crowded:
        details += [*_exposure(view, low), *_selection(view), *_depths(view)]
        details += [*_missing_labels(view), *_combinations(view, low), *_make_up(view, low)]
    if cost is not None:
        details.insert(0, changes.closing_the_gap(view, cost))
    elif view.sample is not None and not view.is_log and has_ranking_gap(view):
        details.append(
            "To see what closing the gap would cost, add labels, or positive scores that agree "
            "with the ranks."
        )
    details += [*changes.on_the_way(view), *changes.between_arms(view), *_promise(view)]
    details += [*_absent(view), *(doubts if verdict == "gap" else [])]
    return details


def has_ranking_gap(result: Result) -> bool:
    """Whether a group is behind in the real ranking, apart from any outcome."""
    return result.real is not None and any(_ranking_gaps(replace(result, audited=result.real)))


def _verdict(result: Result) -> tuple[str, str]:
    gap = next(chain(_ranking_gaps(result), _outcome_gap(result)), None)
    if gap:
        return "gap", gap
    low, groups = result.lowest("exposure_ratio"), result.groups()
    if low is None and result.crowded and result.groups()["received"].any():
        return "undefined", "The groups are too small to be compared with each other."
    if low is None:
        return "undefined", "The groups cannot be compared."
    if (groups["compared"] & (groups["count"] == 0)).any():
        return "undefined", "Not every group appears in the results."
    no_outcome = result.outcomes is not None and result.outcomes["impact_ratio"].isna().all()
    if result.doubts() or (no_outcome and not result.simulated):
        return "undefined", "No gap shows, but this data cannot rule one out."
    if low["exposure_ratio"] >= NEARLY_EQUAL:
        return "no_gap", "Every group gets about the same exposure."
    gap = percent(1 - low["exposure_ratio"])
    return "no_gap", f"The largest gap in exposure is {gap}, within the four-fifths line."


def _ranking_gaps(result: Result) -> Iterator[str]:
    """Each way in which a group is behind, the plainest first."""
    for attribute in result.crowded:
        spread = result.spread(attribute)
        if spread.short:
            yield (
                f"{spread.short:,} of the {spread.judged:,} {_groups_of(attribute)} that turn up "
                f"often enough to judge get{'s' if spread.short == 1 else ''} under three "
                "quarters of the exposure that they are due."
            )
    low = result.lowest("exposure_ratio")
    if low is not None and low["exposure_ratio"] == 0:
        yield f"{quoted(low['group'])} results never reach {result.top}."
    wordings = {
        "exposure_ratio": "{} results get {} less exposure than {} results.",
        "impact_ratio": "{} results are {} less likely than {} results to reach {top}.",
        "within_query_ratio": "{} results get {} less exposure than {} results for the same query.",
    }
    for measure, wording in wordings.items():
        row = result.lowest(measure)
        if row is not None and row[measure] < FOUR_FIFTHS:
            other = quoted(_highest(result, row, measure)["group"])
            text = wording.format(
                quoted(row["group"]), percent(1 - row[measure]), other, top=result.top
            )
            is_even = low is not None and low["exposure_ratio"] >= NEARLY_EQUAL
            yield f"Exposure is even, but {text}" if is_even and measure == "impact_ratio" else text


def _outcome_gap(result: Result) -> Iterator[str]:
    pair = _outcome_pair(result)
    if pair and pair[0]["flagged"]:
        behind, ahead = pair
        yield (
            f"{quoted(behind['group'])} candidates are {percent(1 - behind['impact_ratio'])} less "
            f"likely than {quoted(ahead['group'])} candidates to have the outcome "
            f"{quoted(result.outcome)}."
        )


def _none_short(result: Result) -> Iterator[str]:
    for attribute in result.crowded:
        spread = result.spread(attribute)
        if spread.judged and not spread.short:
            yield (
                f"None of the {spread.judged:,} {_groups_of(attribute)} that turn up often enough "
                "to judge gets under three quarters of its due."
            )


def _groups_of(attribute: str) -> str:
    return "groups" if attribute == "group" else f"{isolated(attribute)} groups"


def _highest(result: Result, low: Row, measure: str) -> Row:
    others = result.groups(low["stage"], low["attribute"]).drop(index=low["group"]).reset_index()
    return others.iloc[int(others[measure].argmax())]


def _many_groups(result: Result) -> Iterator[str]:
    for attribute in result.crowded:
        spread = result.spread(attribute)
        if isnan(spread.gini):
            continue
        basis = "relevance" if result.due_follows_merit else "results"
        yield (
            f"The most seen tenth of the {spread.groups:,} {_groups_of(attribute)} gets "
            f"{percent(spread.top_tenth_share)} of the exposure, and is due "
            f"{percent(spread.top_tenth_due)}. A group's due is its share of the {basis} in each "
            "search."
        )
        yield (
            f"{spread.under_due:,} get less than their due, and {spread.never_seen:,} never reach "
            f"{result.top}. A group is judged once its due equals {MIN_DUE} showings in first "
            f"place, and {spread.judged:,} have reached that."
        )
        worst = losers(result.groups(None, attribute), 3)
        parts = (worst["received"] / worst["due"]).items()
        names = [f"{quoted(name)} ({percent(part)} of its due)" for name, part in parts]
        if names:
            yield f"Those who lose most: {listed(names)}."


def _outcome_pair(result: Result) -> tuple[Row, Row] | None:
    """The group with the lowest impact ratio for the outcome, and the best of its attribute."""
    if result.outcomes is None or result.simulated:
        return None
    rows = result.outcomes.dropna(subset="impact_ratio").sort_values("impact_ratio")
    if rows.empty:
        return None
    return rows.iloc[0], rows[rows["attribute"] == rows["attribute"].iloc[0]].iloc[-1]


def _outcome(result: Result) -> Iterator[str]:
    pair = _outcome_pair(result)
    if pair:
        behind, ahead = (
            f"{row['people_chosen']:,} of {row['people']:,} people in {quoted(row['group'])} "
            f"({percent(row['selection_rate'])})"
            for row in pair
        )
        yield (
            f"The outcome {quoted(result.outcome)} went to {behind}, against {ahead}: "
            f"{_against_the_line(pair[0])}"
        )
    elif result.outcome:
        yield f"The outcome {quoted(result.outcome)} has no ratio: that needs two groups and a yes."


def _against_the_line(row: Row) -> str:
    side = "is below" if row["flagged"] else "meets"
    value = ratio_text(row["impact_ratio"])
    return f"an impact ratio of {value}, which {side} the four-fifths line."


def _exposure(result: Result, low: Row) -> Iterator[str]:
    value, bounds = low["exposure_ratio"], (low["exposure_ratio_low"], low["exposure_ratio_high"])
    other = _highest(result, low, "exposure_ratio")
    text = (
        f"{quoted(low['group'])} results make up {percent(low['share'])} of those considered and "
        f"get {percent(low['exposure_share'])} of the exposure, which is the attention that "
        f"searchers give to a result for its rank. Result for result, that is {ratio_text(value)} "
        f"of what {quoted(other['group'])} gets"
    )
    text += f" (95% interval {interval(*bounds)})." if interval(*bounds) else "."
    smaller = min(low, other, key=lambda row: row["documents"])
    if value < FOUR_FIFTHS and smaller["documents"] < STRAY_DOCUMENTS:
        text += (
            f" This rests on only {counted(smaller['documents'], 'document')} of "
            f"{quoted(smaller['group'])}, so it may be chance."
        )
    elif bounds[0] < FOUR_FIFTHS < bounds[1]:
        text += f" More {result.unit} are needed to tell which side of 0.80 it lies on."
    yield text


def _selection(result: Result) -> Iterator[str]:
    low = result.lowest("impact_ratio")
    if low is None or result.all_selected:
        if not result.first_pages:
            yield f"About every result is in {result.top}, so selection rates say nothing here."
        return
    high = _highest(result, low, "impact_ratio")
    if result.shares_stated:
        yield (
            f"Against the stated shares, {quoted(low['group'])} reaches {result.top} less often "
            f"than {quoted(high['group'])}: {_against_the_line(low)}"
        )
        return
    yield (
        f"{percent(low['selection_rate'])} of {quoted(low['group'])} results reach {result.top}, "
        f"against {percent(high['selection_rate'])} of {quoted(high['group'])}: "
        f"{_against_the_line(low)}"
    )
    if low["flagged"] and low["exposure_ratio"] >= NEARLY_EQUAL:
        yield (
            f"{quoted(low['group'])} results hold fewer places but higher ones, so their "
            "exposure evens out. To even the places, give every rank the same attention."
        )


def _depths(result: Result) -> Iterator[str]:
    """Parity at one depth can move the gap to another."""
    low = result.lowest("impact_ratio")
    if low is not None and low["flagged"]:
        return
    rows = {depth: result.lowest(name) for depth, name in DEPTHS.items()}
    behind = [
        f"{ratio_text(row[DEPTHS[depth]])} for {quoted(row['group'])} in the top {depth}"
        for depth, row in rows.items()
        if row is not None and row[DEPTHS[depth]] < FOUR_FIFTHS
    ]
    if behind:
        yield f"At other depths, the impact ratio is under the line: {listed(behind)}."


def _missing_labels(result: Result) -> Iterator[str]:
    unknown = result.part(result.unknown)["count"].item()
    overall = result.figures()
    least, most = (ratio_text(overall[f"exposure_ratio_{end}"]) for end in ("min", "max"))
    if unknown and least != most:
        yield (
            f"{percent(unknown / result.rows)} of the results have no known group. Depending on "
            f"their labels, the exposure ratio could lie anywhere from {least} to {most}."
        )


def _combinations(result: Result, low: Row) -> Iterator[str]:
    rows = result.stage_rows()
    alone = rows.loc[rows["attribute"] != result.attribute, "exposure_ratio"].min()
    if low["exposure_ratio"] < FOUR_FIFTHS <= alone:
        yield (
            f"Each attribute on its own has an exposure ratio of {ratio_text(alone)} or more. The "
            "gap lies in their combinations, which a constraint evens only with `intersect`."
        )


def _make_up(result: Result, low: Row) -> Iterator[str]:
    """Point out where pooling and the comparison within queries disagree (Simpson's paradox)."""
    within = result.lowest("within_query_ratio")
    if within is None:
        if low["exposure_ratio"] < 1:
            yield "No query ranks one group against another, so reordering cannot change this."
    elif low["exposure_ratio"] < FOUR_FIFTHS and within["within_query_ratio"] >= NEARLY_EQUAL:
        if not result.shares_stated:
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


def _promise(result: Result) -> Iterator[str]:
    totals = pd.DataFrame() if result.timeline is None else overall_shares(result.timeline)
    if totals.empty:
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
    names = [quoted(name) for name in groups.index[groups["count"] == 0]]
    if names:
        yield (
            f"Never retrieved: {listed(names)}. Such a group has no ratio, and reordering cannot "
            "help it."
        )


def _why_undefined(result: Result) -> str:
    groups = result.groups()
    present = groups[groups["compared"] & (groups["count"] > 0)]
    if len(present) > 1:
        return f"No result of a known group reaches {result.top}, so no ratio is defined."
    only = f"only {quoted(present.index[0])} has" if len(present) else "none has"
    enough = "enough results" if (groups["count"] > 0).sum() > len(present) else "any result"
    return f"A ratio needs two groups, and {only} {enough}."
