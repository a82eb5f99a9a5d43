"""Say what another stage or arm changes: the gap, relevance and clicks."""

from collections.abc import Iterator
from math import isnan
from typing import Any

from reranker.audit.measures.estimates import MAX_UNSUPPORTED
from reranker.audit.measures.rules import FOUR_FIFTHS
from reranker.audit.pricing import CostEstimate
from reranker.audit.result import Result
from reranker.audit.wording import (
    change,
    counted,
    listed,
    lowered,
    number,
    percent,
    quoted,
    ratio_text,
    stage_phrase,
)


def against_real(result: Result) -> Iterator[str]:
    """For an audited stage that is a what-if: what it would do to the gap, and at what cost."""
    row = result.figures()
    real = None if result.real is None else result.figures(result.real)
    if real is not None:
        yield from _gap_change(result, str(result.real), result.audited, "would go")
        if not isnan(row["unsupported_share"]):
            yield _clicks(row)
        if real["ndcg"] > 0:
            yield (
                f"Relevance would {_moves(row['ndcg'] / real['ndcg'] - 1)} ({result.ndcg_name} "
                f"from {number(real['ndcg'], 3)} to {number(row['ndcg'], 3)})."
            )
    if row["relative_cost"] > 0:
        yield f"Fairness would cost {percent(row['relative_cost'])} of {_score(result)}."


def closing_the_gap(result: Result, cost: CostEstimate) -> str:
    effects = []
    if not isnan(cost.relative_cost):
        effects.append(f"it would cost about {percent(cost.relative_cost)} of {_score(result)}")
    if not isnan(cost.relative_ndcg_change):
        effects.append(f"relevance ({result.ndcg_name}) would {_moves(cost.relative_ndcg_change)}")
    aim = "If the gap were closed"
    if cost.ratio_reached < FOUR_FIFTHS:
        aim = f"If reordering narrowed the gap to {percent(1 - cost.ratio_reached)}"
    searches = counted(cost.searches, "search", "searches")
    if result.crowded and cost.searches < result.searches:
        searches += "; over more of them, it usually costs less"
    return (
        f"{aim}, {', and '.join(effects)}. That is an estimate of a what-if, tried on {searches}. "
        f"To measure it in full, add {cost.options}."
    )


def on_the_way(result: Result) -> Iterator[str]:
    """For a live log: what the steps before the served order did."""
    if not result.is_log:
        return
    if result.stages[0] != result.real:
        for sentence in _gap_change(result, result.stages[0], str(result.real), "went"):
            yield f"Against the engine's own order, {lowered(sentence)}"
    steps = result.stages[: result.stages.index(str(result.real)) + 1]
    if len(steps) > 2:
        ratios = result.overall["exposure_ratio"]
        parts = [f"{ratio_text(ratios[stage])} with {stage_phrase(stage)}" for stage in steps]
        yield f"The exposure ratio is {listed(parts)}."
    row = result.figures(result.real)
    if row["relative_cost"] > 0:
        yield f"Fairness cost {percent(row['relative_cost'])} of {_score(result)}."


def between_arms(result: Result) -> Iterator[str]:
    if result.arms is None:
        return
    (baseline, base), *others = result.arms.to_dict("index").items()
    for arm, row in others:
        text = (
            f"The arm {quoted(arm)} has an exposure ratio of {ratio_text(row['exposure_ratio'])}, "
            f"against {ratio_text(base['exposure_ratio'])} in {quoted(baseline)}."
        )
        if not isnan(row["clicks_change"]):
            text += f" Its clicks per search {_moves(row['clicks_change'])}{_certainty(row)}"
        yield text


def _gap_change(result: Result, before: str, after: str, verb: str) -> Iterator[str]:
    for attribute in result.crowded:
        was, now = (result.spread(attribute, stage) for stage in (before, after))
        if was.judged:
            yield (
                f"The number of groups under three quarters of their due {verb} from "
                f"{was.short:,} to {now.short:,}."
            )
    lowest = [result.lowest("exposure_ratio", stage) for stage in (before, after)]
    gaps = [1 - row["exposure_ratio"] for row in lowest if row is not None]
    if len(gaps) == 2 and not result.crowded:
        first, second = ("under 1%" if gap < 0.01 else percent(gap) for gap in gaps)
        yield f"The gap in exposure {verb} from {first} to {second}."


def _clicks(row: Any) -> str:
    unsupported = (
        f"{percent(row['unsupported_share'])} of its attention goes to results that were never "
        "shown for their query"
    )
    if row["unsupported_share"] > MAX_UNSUPPORTED:
        return f"The log cannot say how clicks would change: {unsupported}."
    text = f"Clicks would {_moves(row['clicks_change'])}{_certainty(row)}"
    if row["unsupported_share"] > 0.0005:
        text += f" {unsupported}, and the estimate gives them no clicks."
    return text


def _moves(relative: float) -> str:
    if abs(relative) < 0.0005:
        return "stay the same"
    return f"{'rise' if relative > 0 else 'fall'} by {percent(abs(relative))}"


def _certainty(row: Any) -> str:
    low, high = row["clicks_change_low"], row["clicks_change_high"]
    if isnan(low):
        return ", but there are too few searches to be sure."
    unsure = ", which is too close to call" if low < 0 < high else ""
    return f" (95% interval {change(low)} to {change(high)}){unsure}."


def _score(result: Result) -> str:
    return f"the score that sorting puts in {result.top}"
