"""Say a verdict in plain words, with the reader's question first."""

from collections.abc import Iterator
from dataclasses import dataclass

from reranker.audit.measures.rates import MIN_DUE
from reranker.audit.measures.verdict import Check, Ruling
from reranker.audit.pricing import CostEstimate
from reranker.audit.report import changes
from reranker.audit.result import NEARLY_EQUAL, Result
from reranker.audit.wording import (
    counted,
    interval,
    listed,
    lowered,
    percent,
    quoted,
    ratio_text,
    stage_phrase,
)

GAPS_TOLD = 5
OWN_KINDS = ("outcome", "window", "many_short")
# How a gap reads in each measure.
GAPS = {
    "exposure": "{group} results get {gap} less exposure than {other} results",
    "due": "{group} results get {gap} less exposure than they are due",
    "top_k": "{group} results are {gap} less likely than {other} results to reach {top}",
    "top_3": "{group} results are {gap} less likely than {other} results to reach the top 3",
    "rank_1": "{group} results are {gap} less likely than {other} results to come first",
    "page_2": "Past {top}, {group} results are {gap} less likely than {other} results to reach "
    "page 2",
    "outcome": "{group} candidates are {gap} less likely than {other} candidates for the same job "
    "to have the outcome {outcome}",
    "window": "Before any reranking, the engine is {gap} less likely to retrieve {group} matches "
    "than {other} matches",
    "some_searches": "{group} results are well behind in some searches, such as {queries}, though "
    "the totals hide it",
    "disparate_treatment_ratio": "For their relevance, {group} results get {gap} less exposure "
    "than {other} results",
    "disparate_impact_ratio": "For their relevance, {group} results can expect {gap} fewer clicks "
    "than {other} results",
}


@dataclass(frozen=True)
class Finding:
    verdict: str  # "gap", "no_gap" or "undefined"
    headline: str
    details: list[str]


def finding(result: Result, stage: str, cost: CostEstimate | None) -> Finding:
    """A what-if's headline says that it is one. A statement, or an experiment, comes first."""
    verdict = result.verdicts[stage]
    headline, *details = told(result, verdict)
    if stage != result.real:
        said = result.verdicts[result.real].doubts if result.real else []
        details = [*changes.against_real(result, stage), *(x for x in details if x not in said)]
        headline = f"What-if, with {stage_phrase(stage)}: {lowered(headline)}"
        return Finding(verdict.verdict, headline, details)
    warnings = result.measured.source.warnings
    if found := result.statement:  # it may be sent to that group, so it names no other
        headline = (
            f"{quoted(found['group'])} was due {found['due']:,.1f} first places' worth of exposure "
            f"in {counted(found['searches'], 'search', 'searches')}, and received "
            f"{found['received']:,.1f}."
        )
        return Finding(verdict.verdict, headline, warnings)
    headline += f" {_pool(result, verdict)}"
    details += _context(result, verdict)
    details += [*changes.on_the_way(result), *changes.closing_the_gap(result, cost)]
    if result.coverage is not None:
        missed = sum(n for key, n in result.statuses[stage].items() if key.startswith("closest"))
        but = f" In {missed:,} it could not meet its aim, or left a group behind." if missed else ""
        details.append(f"A fair policy ordered {percent(result.coverage)} of the searches.{but}")
    if arms := list(changes.between_arms(result)):
        details = [*arms[1:], f"Over all searches: {lowered(headline)}", *details]
        headline = arms[0]
    return Finding(verdict.verdict, headline, [*warnings, *details])


def told(result: Result, verdict: Ruling) -> list[str]:
    """A verdict's headline, and then its other reasons."""
    worst: dict[object, Check] = {}  # of each kind, since most gaps echo another
    for check in verdict.gaps:
        kind = check.measure if check.measure in OWN_KINDS else ""
        worst.setdefault((check.attribute, check.segment, kind), check)
    gaps = [_gap(result, verdict, check) for check in worst.values()][:GAPS_TOLD]
    if others := len(verdict.gaps) - len(gaps):
        gaps.append(f"There is a gap in {counted(others, 'more comparison')}.")
    if gaps:
        return [*gaps, *verdict.doubts]
    if verdict.verdict == "undefined":
        headline = "This data can neither show a gap nor rule one out."
        return [headline, *verdict.doubts, *_unsettled(result, verdict)]
    lowest = min(check.ratio for check in verdict.checks if check.is_needed)
    headline = "Every group gets about the same exposure."
    if verdict.spreads:
        headline = "No more groups are short of their due than chance would leave."
    elif lowest < NEARLY_EQUAL:
        headline = f"No gap: the lowest ratio is {ratio_text(lowest)}, over the line."
    elif verdict.unjudged:
        headline = "Every group that can be judged gets about the same exposure."
    names = [quoted(name) for name in verdict.unjudged if not verdict.spreads]
    return [headline, *([f"Too few results to judge: {listed(names)}."] if names else [])]


def _gap(result: Result, verdict: Ruling, check: Check) -> str:
    if check.measure == "many_short":
        spread = (verdict.segments.get(str(check.segment)) or verdict).spreads[check.attribute]
        text = (
            f"{spread.short:,} of the {spread.judged:,} groups that turn up often enough to judge "
            f"get under {percent(verdict.line)} of their due, where chance would leave about "
            f"{spread.short_by_chance:,.0f}"
        )
    else:
        is_due = check.measure == "exposure" and check.reference is None
        text = GAPS["due" if is_due else check.measure].format(
            group=quoted(check.group),
            other=quoted(check.reference),
            gap=percent(1 - check.ratio),
            top=result.top,
            outcome=quoted(result.outcome),
            queries=listed([quoted(name) for name in result.query_texts(check.queries)] or [""]),
        )
    if check.ratio == 0 and check.measure in ("exposure", "top_k"):
        text = f"{quoted(check.group)} results never reach {result.top}"
    if check.segment is not None:
        text = f"Where {quoted(result.rules.by)} is {quoted(check.segment)}, {lowered(text)}"
    return f"{text}."


def _unsettled(result: Result, verdict: Ruling) -> Iterator[str]:
    if not verdict.unsettled:
        return
    check = verdict.unsettled[0]
    subject = f"{quoted(check.group)} ({result.title(check.measure).lower()})"
    if check.ratio >= 0:
        bounds = interval(check.low, check.high)
        doubt = f"could be anywhere from {bounds}" if bounds else "rests on one query"
        yield f"The ratio of {subject} is {ratio_text(check.ratio, verdict.line)}, but {doubt}."
    else:
        yield f"There is no ratio for {subject}: nobody got that, or it never meets another group."
    if check.is_repetitive:
        yield "The same few documents fill these searches. Searches for other things would help."
    if (needed := verdict.queries_needed) > 0:
        yield f"About {needed:,.0f} different queries would settle it, against {verdict.queries:,}."


def _pool(result: Result, verdict: Ruling) -> str:
    """Who was in the running."""
    source, rates = result.measured.source, result.rates(result.real)
    if result.rules.shares or rates.share_of_searches("stated") > 0.5:
        by_matches = (source.policy or {}).get("shares") == "matches" and not result.rules.shares
        return f"That is against {'all who matched' if by_matches else 'the stated shares'}."
    if verdict.gaps and verdict.gaps[0].measure == "window":
        return "That is against all who matched."
    size = counted(round(result.rows / max(result.searches, 1)), "result")
    return f"That is among the {size} of an average search."


def _context(result: Result, verdict: Ruling) -> Iterator[str]:
    """What else a reader of the real ranking's verdict must know."""
    if verdict.line != result.rules.line:
        promise = percent(verdict.line / result.rules.line)
        yield (
            f"The policy promises each group {promise} of its due, so the line is at "
            f"{ratio_text(verdict.line)}. To judge against equality, add --tolerance 0."
        )
    yield from _retrieval(result)
    for attribute, spread in (item for item in verdict.spreads.items() if item[1].judged):
        names = [quoted(name) for name in result.short(attribute, result.real).index]
        short = f"Short of their due, worst first: {listed(names, 3)}" if names else "None is short"
        yield (
            f"{spread.judged:,} of the {spread.groups:,} groups of {quoted(attribute)} are due at "
            f"least {MIN_DUE} first places, which is enough to judge. {short}."
        )
    # Simpson's paradox: the verdict compares like with like, and the totals may disagree.
    totals = [(result.by_group[result.by_group["stage"] == result.real], "top_k")]
    for rows, measure in [*totals, (result.outcomes, "outcome")]:
        if rows is None or verdict.verdict != "no_gap" or verdict.spreads:
            continue
        low = rows[rows["impact_ratio_high"] < verdict.line].to_dict("records")
        if low and all(c.ratio >= verdict.line for c in verdict.checks if c.measure == measure):
            yield (
                f"Over all searches together, {quoted(low[0]['group'])} has a ratio of "
                f"{ratio_text(low[0]['impact_ratio'])} ({result.title(measure).lower()}). That "
                "arises before ranking: its members are in searches with worse odds."
            )
    for attribute in result.singles:
        if unknown := result.unknown(attribute, result.real)["count"]:
            yield f"{percent(unknown / result.rows)} of the results have no {quoted(attribute)}."


def _retrieval(result: Result) -> Iterator[str]:
    """Matches, then window, then page, for the group that the engine retrieves least."""
    for rows in result.funnels.values():
        if (rows["window_ratio"] < NEARLY_EQUAL).any():
            name = rows["window_ratio"].idxmin()
            row = rows.to_dict("index")[name]
            yield (
                f"{quoted(name)} is {percent(row['matches'])} of the matches, "
                f"{percent(row['window'])} of what the engine retrieves, and "
                f"{percent(row['page'])} of the exposure: match for match, a ratio of "
                f"{ratio_text(row['exposure_per_match_ratio'])}."
            )
