"""The one verdict on a stage. It is the headline, the badge and the gate.

gap         some ratio is under the line, by more than chance explains in so many comparisons
no_gap      none is, and for exposure, the top k and any outcome, every group that is not small
            has its whole interval over the line
undefined   the rest
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import log, sqrt
from typing import Any, NamedTuple

import numpy as np

from reranker.audit.arrays import part_of, sums
from reranker.audit.measures import chance, doubts
from reranker.audit.measures.rates import POOLED, SMALL, GroupRates
from reranker.audit.measures.sellers import SHUFFLES, Concentration, is_judged
from reranker.audit.measures.tally import split_keys
from reranker.audit.rules import NARROWED, Rules
from reranker.core.groups import JOINER

MEASURES = ("exposure", "top_k", "top_3", "rank_1", "page_2", "outcome", "window")
FOR_A_PASS = ("exposure", "top_k", "outcome", *POOLED)
QUERIES_NAMED = 3
MAX_TIMES_MORE = 100


class Check(NamedTuple):
    """One comparison. Beside `MEASURES` there are two of other kinds.

    "some_searches": the group is behind in some searches, by about `ratio`, whatever its total.
    "many_short": more of an attribute's groups are short than chance would leave.
    """

    measure: str
    attribute: str
    group: str
    reference: str | None  # None is the group's own due
    ratio: float
    low: float
    high: float
    surprise: float
    tries: int = 1  # how many references it could have been given
    is_needed: bool = False  # for a pass
    is_pool: bool = False
    is_repetitive: bool = False
    segment: str | None = None
    queries: tuple[int, ...] = ()  # where it shows most

    @property
    def is_for_a_pass(self) -> bool:
        return self.measure in FOR_A_PASS


@dataclass(frozen=True)
class Ruling:
    verdict: str
    line: float
    checks: list[Check]
    gaps: list[Check]  # the worst first
    unsettled: list[Check]  # needed for a pass, and not over the line for sure
    unjudged: list[str]  # groups that are too small to hold up a pass, and not over it for sure
    doubts: list[str]  # each rules out a pass
    queries: int
    queries_needed: float  # about how many would settle `unsettled`
    spreads: dict[str, Concentration]  # for each attribute with many groups
    segments: dict[str, "Ruling"] = field(default_factory=dict)


def line_of(rates: GroupRates, rules: Rules) -> float:
    """The line is a part of what the policy promises."""
    return rules.line * _promise(rates, rules)


def judge(
    whole: Sequence[GroupRates],
    rules: Rules,
    segments: Mapping[str, Sequence[GroupRates]] | None = None,
) -> Ruling:
    """`whole`, and each of `segments`, has the rates of each attribute."""
    parts: dict[str | None, Sequence[GroupRates]] = {None: whole, **(segments or {})}  # type: ignore[dict-item]
    line, checks, spreads = line_of(whole[0], rules), {}, {}
    for name, part in parts.items():
        crowded = (rates for rates in part if rates.members.is_crowded)
        spreads[name] = {r.members.attribute: Concentration.of(r, line) for r in crowded}
        found = [check for rates in part for check in _checks(rates, rules)]
        if not (rules.protected or whole[0].standard.protected):
            found += [_many_short(*spread) for spread in spreads[name].items() if spread[1].short]
        checks[name] = [check._replace(segment=name) for check in found] if name else found
    limit = chance.threshold(sum(check.tries for found in checks.values() for check in found))
    limits = {"many_short": chance.threshold(2 * len(parts))}  # it speaks for all those groups

    def verdict(name: str | None, within: dict[str, Ruling]) -> Ruling:
        own = checks[name]
        gaps = [c for c in own if c.ratio < line and c.surprise > limits.get(c.measure, limit)]
        if any(check.measure in MEASURES for check in gaps):  # which that one would only echo
            gaps = [check for check in gaps if check.measure != "some_searches"]
        gaps += [check for segment in within.values() for check in segment.gaps]
        unsure = [
            c for c in own if (c.is_for_a_pass or c.measure == "window") and not c.low >= line
        ]
        unsure.sort(key=lambda check: check.ratio)
        # Small groups and counts of matches are too thin to prove a pass, but can raise a doubt.
        unsettled = [c for c in unsure if c.is_needed or (c.ratio < line and c.high < 1)]
        unjudged = [c.group for c in unsure if c.is_for_a_pass and not (c.is_needed or c.is_pool)]
        its_doubts = list(doubts.of(parts[name], own, spreads[name], rules, line))
        queries = len(parts[name][0].by_list.keys)
        times = max((_times_more(check, line) for check in unsettled), default=np.nan)
        return Ruling(
            "gap" if gaps else "undefined" if unsettled or its_doubts else "no_gap",
            line,
            own,
            sorted(gaps, key=_mildness),
            unsettled,
            list(dict.fromkeys(unjudged)),
            its_doubts,
            queries,
            float(f"{times * queries:.2g}"),
            spreads[name],
            within,
        )

    return verdict(None, {name: verdict(name, {}) for name in segments or {}})


def _mildness(check: Check) -> tuple[bool, float]:
    """The best that a gap could be. A narrow finding leads only if it is clearly the worst."""
    narrowness = (check.segment is not None) + (JOINER in check.attribute)
    return check.measure == "page_2", check.high + 0.1 * narrowness


def is_judged_by_due(rates: GroupRates, rules: Rules) -> bool:
    """Many groups are, and so are those whose ledger promises only a part of their due."""
    is_partial = _promise(rates, rules) < 1 or rates.due == "best_hit"
    return rates.members.is_crowded or (rates.standard.over_traffic and is_partial)


def _promise(rates: GroupRates, rules: Rules) -> float:
    return 1 - (rates.standard.tolerance if rules.tolerance is None else rules.tolerance)


def _measures(rates: GroupRates, rules: Rules) -> list[str]:
    standard, measures = rates.standard, list(MEASURES)
    if standard.over_traffic or standard.by_merit or rates.members.is_crowded:
        measures = ["exposure", "outcome", "window"]  # such a policy promises nothing by rank
    if rules.measure and not (rules.measure == "impact_ratio" and rules.depth is None):
        measures = list(NARROWED[rules.measure])
    if rates.members.is_crowded or rates.share_of_searches("stated") > 0.5:
        # Stated shares make up for whom the engine leaves out.
        measures = [name for name in measures if name != "window"]
    return [name for name in measures if name in POOLED or rates.has(f"got {name}")]


def _checks(rates: GroupRates, rules: Rules) -> Iterator[Check]:
    members, promise = rates.members, _promise(rates, rules)
    protected = rules.protected or rates.standard.protected
    is_protected, is_pool = rates.mask(protected), np.arange(len(rates.names)) >= rates.size
    wanted = is_protected if protected else np.ones(len(rates.names), bool)
    shares = rates.shares
    if members.is_crowded:
        shares = part_of(rates.total(rates.due), rates.total("due exposure")[: rates.size].sum())
        wanted = wanted & (np.append(is_judged(rates), is_pool[rates.size :]) | is_protected)
    is_needed = rates.named & ~members.is_crowded | is_protected
    is_needed |= (shares >= SMALL) & (not members.is_intersection)
    measures = _measures(rates, rules)
    for measure in measures:
        if measure in POOLED:
            ratios = rates.pooled(measure, promise, is_protected)
        elif measure == "exposure" and is_judged_by_due(rates, rules):
            ratios = rates.of_due(promise)
        else:
            is_of_policy = measure not in ("outcome", "window")
            ratios = rates.within(measure, promise if is_of_policy else 1, is_protected)
        at = ratios.reference
        tries = 1 if at is None else int(rates.references.sum())
        # A needed group that never meets another has no ratio, and so it cannot pass.
        is_open = is_needed & rates.compared & (rates.counts > 0) & (measure in FOR_A_PASS)
        for group in np.flatnonzero(wanted & (~np.isnan(ratios.value) | is_open)).tolist():
            if group != at:
                yield Check(
                    measure,
                    members.attribute,
                    rates.names[group],
                    None if at is None else rates.names[at],
                    float(ratios.value[group]),
                    float(ratios.low[group]) if ratios.has_interval else np.nan,
                    float(ratios.high[group]),
                    float(ratios.surprise[group]),
                    tries,
                    bool(is_needed[group]) and measure in FOR_A_PASS,
                    bool(is_pool[group]),
                    ratios.is_repetitive,
                )
    # Shares that the user states are for all searches together, and say nothing of each.
    is_plain = members.weights is None and not (members.is_intersection or rules.shares)
    if "top_k" in measures and is_plain and not members.is_crowded:
        yield from _some_searches(rates, wanted & rates.compared)


def _some_searches(rates: GroupRates, wanted: Any) -> Iterator[Check]:
    """Gaps in opposite directions cancel in any total, but not in a sum of squares."""
    cells = rates.tally.get("queries", rates.stage, rates.members.attribute)
    queries, groups = split_keys(cells.keys)
    searches = np.maximum(cells["searches"], 1)

    def by_group(values: Any) -> Any:
        return sums(groups, values, rates.size)

    # A document's luck lasts through the repeats of a query, and what is left, across queries.
    lasting, repeats = rates.repetition("top_k")
    all_luck, by_query = 1 + lasting * (repeats - 1), rates.by_list["searches"]
    usual_repeats = by_query @ by_query / max(by_query.sum(), 1)
    alike = min(float(part_of(all_luck - 1, usual_repeats - 1)), 1)
    overlap = 1 + lasting * max(all_luck / (1 + alike * (usual_repeats - 1)) - 1, 0)

    fair, excess = cells["fair top_k"], cells["got top_k"] - cells["due top_k"]
    # A group that is ahead everywhere is behind nowhere.
    excess = excess - np.maximum(part_of(by_group(excess), by_group(fair)), 0)[groups] * fair
    scale, variance = searches * (1 + alike * (searches - 1)), cells["variance"].clip(0) / searches
    squares, expected = by_group(excess**2 / scale), by_group(variance)
    surprise = chance.excess_surprise(
        squares, expected, by_group(2 * variance**2 + variance) * overlap
    )
    size = np.sqrt(part_of(np.maximum(squares - expected, 0), by_group(fair**2 / scale)))
    for group in np.flatnonzero(wanted[: rates.size] & (expected > 0)).tolist():
        its = np.flatnonzero(groups == group)
        worst = its[np.argsort(excess[its] / np.sqrt(scale[its]), kind="stable")[:QUERIES_NAMED]]
        yield Check(
            *("some_searches", rates.members.attribute, rates.names[group], None),
            *(float(np.exp(-size[group])), np.nan, 1.0, float(surprise[group])),
            queries=tuple(queries[worst].tolist()),
        )


def _many_short(attribute: str, spread: Concentration) -> Check:
    """Each shortfall may be chance while their number is not. It must be a twentieth too large."""
    usual, excess = spread.short_by_chance, spread.short - spread.short_by_chance
    variance = (usual * (1 - usual / spread.judged) + 1) * (1 + 1 / SHUFFLES)
    surprise = (excess - 1) / sqrt(variance) if excess > spread.judged / 20 else 0.0
    return Check("many_short", attribute, "", None, 0.0, np.nan, 1.0, surprise)


def _times_more(check: Check, line: float) -> float:
    """An interval narrows with the root of the data. NaN if no likely amount would do."""
    if not (check.ratio > 0 and 0 < check.high < np.inf):
        return np.nan
    width = log(check.high / check.ratio)
    # Groups that are treated alike then pass nine times in ten.
    times = (1.65 * width / max(-log(line), 0.01)) ** 2
    if times < 1.5:  # they would have passed by now, so the ratio lies near the line
        times = (width / max(abs(log(check.ratio / line)), 0.001)) ** 2
    return max(times, 1.5) if times < MAX_TIMES_MORE or width > 0.1 else np.nan
