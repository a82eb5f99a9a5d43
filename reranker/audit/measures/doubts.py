"""What, apart from chance, keeps the data from showing that there is no gap."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from reranker.audit.arrays import part_of
from reranker.audit.measures import missing
from reranker.audit.measures.rates import MIN_DUE, MOSTLY, GroupRates
from reranker.audit.measures.sellers import Concentration, is_judged
from reranker.audit.rules import Rules
from reranker.audit.wording import listed, percent, quoted, ratio_text

if TYPE_CHECKING:
    from reranker.audit.measures.verdict import Check

QUARTER = 0.25
MOST_SHORT = 0.05  # of many groups, for a pass; twice that under a ledger, which lags


def of(
    attributes: Sequence[GroupRates],
    checks: "Sequence[Check]",
    spreads: Mapping[str, Concentration],
    rules: Rules,
    line: float,
) -> Iterator[str]:
    """A sentence for each doubt, which says how to settle it."""
    first, source = attributes[0], attributes[0].source
    yield from source.doubts
    are_stated = all(
        r.mask(rules.shares).any() for r in attributes if not r.members.is_intersection
    )
    if source.cut and not are_stated and rules.measure in (None, "impact_ratio"):
        yield (
            f"{source.cut}, which says too little of who was left out. Add the other candidates, "
            "or give each group's share of them with --share. To judge only the order of these, "
            "add --fail-on exposure_ratio."
        )
    absent = [name for name in rules.protected if not any(r.mask([name]).any() for r in attributes)]
    for rates in attributes:
        is_absent = rates.named & (rates.counts == 0) & (not rates.members.is_crowded)
        is_absent &= rates.mask(rules.protected) | (not rules.protected)
        absent += [rates.names[at] for at in np.flatnonzero(is_absent)]
    if absent:
        yield f"Never retrieved: {listed([quoted(name) for name in absent])}. Check the spelling."
    elif not any(check.is_needed for check in checks):
        yield "There are not two groups with enough results to compare."
    needs_merit = rules.measure and rules.measure.startswith("disparate")
    if needs_merit and first.total("merit exposure").sum() < MOSTLY * first.total("exposure").sum():
        yield (
            "This ratio needs relevance, which too many of the results lack. Add labels, or use "
            "--fail-on exposure_ratio."
        )
    for rates in attributes:
        if rates.members.is_crowded and not (rules.protected or rates.members.is_intersection):
            yield from _many_groups(rates, spreads[rates.members.attribute], line)
    yield from list(_blanks(attributes, checks, rules, line))[:1]


def _many_groups(rates: GroupRates, spread: Concentration, line: float) -> Iterator[str]:
    due = rates.total(rates.due)[: rates.size]
    if due[is_judged(rates)].sum() < QUARTER * due.sum():
        order = np.sort(due)[::-1]
        typical = order[np.searchsorted(order.cumsum(), 2 * QUARTER * due.sum())]
        yield (
            f"Too few groups turn up often enough to judge: {spread.judged:,} of "
            f"{spread.groups:,}. That takes about {max(MIN_DUE / typical, 2):,.0f} times as many searches."
        )
    elif spread.short > MOST_SHORT * (1 + rates.is_promised) * spread.judged:
        yield (
            f"{spread.short:,} of {spread.judged:,} groups get under {percent(line)} of their due, "
            f"and chance alone would leave about {spread.short_by_chance:,.0f}. Among so many, a "
            "real gap could hide. More searches, or larger groups, would show it."
        )


def _blanks(
    attributes: Sequence[GroupRates], checks: "Sequence[Check]", rules: Rules, line: float
) -> Iterator[str]:
    """Missing groups and undecided rows could each bring a ratio that passes under the line."""
    for rates in attributes:
        if rates.members.is_crowded or rates.members.is_intersection:
            continue
        for measure, words in (
            ("exposure",) * 2,
            ("top_k", "the top places"),
            ("outcome", "outcomes"),
        ):
            passing = {
                rates.names.index(check.group): check.ratio
                for check in checks
                if (check.attribute, check.measure) == (rates.members.attribute, measure)
                and check.is_needed
                and check.ratio >= line
            }
            if not passing:
                continue
            groups, ratios = list(passing), np.array(list(passing.values()))
            now, least, _ = missing.ranges(rates, measure)
            worst = np.nan_to_num(
                ratios * part_of(least, now)[groups] + (least == now)[groups], nan=1
            )
            if worst.min() < line and not rules.ignore_unknown:
                yield (
                    f"The groups that are missing could bring a ratio of {words} down to "
                    f"{ratio_text(worst.min(), line)}. Fill them in, or judge only the results of "
                    "known group with --ignore-unknown."
                )
            if (
                measure == "outcome"
                and (lowest := missing.if_undecided(rates)[groups].min()) < line
            ):
                yield (
                    f"Rows with a blank {quoted(rates.source.outcome)} are undecided, and could "
                    f"bring its ratio down to {ratio_text(lowest, line)}. Where a blank means no, "
                    "write no."
                )
