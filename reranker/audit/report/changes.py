"""Say what another stage or arm changes: the gap, the page, relevance, and what visitors do."""

from collections.abc import Iterator, Mapping
from math import isnan
from typing import Any

from reranker.audit.measures.arms import action_key
from reranker.audit.pricing import CostEstimate
from reranker.audit.result import Result
from reranker.audit.wording import change, counted, number, percent, quoted, ratio_text

OUTCOMES = {"no_gap": "shows no gap", "gap": "has a gap", "undefined": "cannot be judged yet"}


def against_real(result: Result, stage: str) -> Iterator[str]:
    """What a what-if would do to the gap, and at what cost."""
    if result.real is None:
        return
    row, real = result.figures(stage), result.figures(result.real)
    yield _gap_change(result, result.real, stage, "would go")
    yield f"{_places(result, row['places_changed'])}."
    if not isnan(row["clicks_change"]):
        yield f"Clicks would change by {_estimate(row, 'clicks_change')}."
    elif not isnan(row["unsupported_share"]):
        yield (
            f"The log cannot say how clicks would change: {percent(row['unsupported_share'])} of "
            "the attention would go to results that were never shown for their query."
        )
    if real["ndcg"] > 0:
        before, after = number(real["ndcg"], 3), number(row["ndcg"], 3)
        yield f"Relevance ({result.ndcg_name}) would go from {before} to {after}."


def closing_the_gap(result: Result, cost: CostEstimate | None) -> Iterator[str]:
    if cost is not None and not cost.searches:
        yield f"To see what closing the gap would cost, add {cost.options}."
    elif cost is not None:
        text = f"Closing the gap has a price. {_places(result, cost.places_changed)}"
        if not isnan(cost.relative_ndcg_change):
            text += f", and relevance would change by {change(cost.relative_ndcg_change)}"
        yield (
            f"{text}. That is an estimate, from a what-if on "
            f"{counted(cost.searches, 'search', 'searches')}. For all of them, add {cost.options}."
        )


def on_the_way(result: Result) -> Iterator[str]:
    """For a live log: what the proxy made of the engine's order."""
    if result.is_log and result.real and result.stages[0] != result.real:
        yield _gap_change(result, result.stages[0], result.real, "went, through the proxy,")


def between_arms(result: Result) -> Iterator[str]:
    """For each arm: did it close the gap, and what did its visitors do?"""
    if result.experiment is None:
        return
    (baseline, base), *others = result.experiment.table.to_dict("index").items()
    for arm, row in others:
        has_closed = (base["verdict"], row["verdict"]) == ("gap", "no_gap")
        key, what = "exposure_ratio", "its exposure ratio is"
        if result.crowded:
            key, what = "short_share", "the part of its groups that are short is"
        own, other = (
            percent(x[key]) if result.crowded else ratio_text(x[key]) for x in (row, base)
        )
        yield (
            f"The arm {quoted(arm)} {'closed the gap' if has_closed else OUTCOMES[row['verdict']]}"
            f": {what} {own}, against {other} in {quoted(baseline)}."
        )
        for action in result.measured.source.actions:
            estimate = _estimate(row, f"{action_key(action)}_change")
            if row[action_key(action)] or base[action_key(action)]:
                yield f"In {quoted(arm)}, {quoted(action)} events per search differ by {estimate}."
    yield from result.experiment.warnings


def _gap_change(result: Result, before: str, after: str, verb: str) -> str:
    if result.crowded:
        was, now = (result.spread(result.crowded[0], stage).short for stage in (before, after))
        dues = {result.rates(stage, result.crowded[0]).due for stage in (before, after)}
        unlike = ", by another rule for dues. To use one, give --due" if len(dues) > 1 else ""
        return f"The number of groups that are short {verb} from {was:,} to {now:,}{unlike}."
    ratios = result.by_group[result.by_group["attribute"].isin(result.singles)]
    lowest = ratios.groupby("stage")["within_query_ratio"].min().map(ratio_text)
    return f"The lowest ratio of exposure {verb} from {lowest[before]} to {lowest[after]}."


def _places(result: Result, changed: float) -> str:
    if result.k is None:
        return "Results would only change places"
    return f"On an average page, {number(changed, 1)} of the results in {result.top} would be new"


def _estimate(row: Mapping[Any, float], key: str) -> str:
    low, high = row[f"{key}_low"], row[f"{key}_high"]
    if isnan(low):
        return f"{change(row[key])}, but there are too few to be sure"
    unsure = ", which may be chance" if low <= 0 <= high else ""
    return f"{change(row[key])} (95% interval {change(low)} to {change(high)}){unsure}"
