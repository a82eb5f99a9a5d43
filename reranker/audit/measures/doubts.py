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
WORDS = {"exposure": "exposure", "top_k": "the top places", "outcome": "outcomes"}
FILL_IN = "Fill them in, or judge only the results of known group with --ignore-unknown."
MAX_SHORT = 0.05  # of many groups, for a pass; twice that under a ledger, which lags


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
    singles = attributes[:-1] or attributes
    are_stated = all(rates.mask(rules.shares).any() for rates in singles)
    if source.cut and not are_stated and rules.measure in (None, "impact_ratio"):
        yield (
            f"{source.cut}, which says too little of who was left out. Add the other candidates, "
            "or give each group's share of them with --share. To judge only the order of these, "
            "add --fail-on exposure_ratio. If nobody was left out, count fewer places with -k."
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
    blanks: list[str] = []
    for rates in singles:
        if not rates.members.is_crowded:
            own = [check for check in checks if check.attribute == rates.members.attribute]
            blanks += [doubt for name in WORDS for doubt in _blanks(rates, own, name, rules, line)]
        elif not rules.protected:
            yield from _many_groups(rates, spreads[rates.members.attribute], line)
    yield from blanks[:1]


def _many_groups(rates: GroupRates, spread: Concentration, line: float) -> Iterator[str]:
    due, results = rates.total(rates.due)[: rates.size], rates.by_document["count"]
    known = results[~missing.is_unknown(rates)].sum()
    if known < MOSTLY * results.sum() and not rates.source.rules.ignore_unknown:
        yield f"Over a tenth of the results have no group. {FILL_IN}"
    if due[is_judged(rates)].sum() < QUARTER * due.sum():
        order = np.sort(due)[::-1]
        times = max(MIN_DUE / order[np.searchsorted(order.cumsum(), due.sum() / 2)], 2)
        yield (
            f"Too few groups turn up often enough to judge: {spread.judged:,} of "
            f"{spread.groups:,}. That takes about {times:,.0f} times as many searches."
        )
    elif spread.short > MAX_SHORT * (1 + rates.is_promised) * spread.judged:
        yield (
            f"{spread.short:,} of {spread.judged:,} groups get under {percent(line)} of their due, "
            f"and chance alone would leave about {spread.short_by_chance:,.0f}. Among so many, a "
            "real gap could hide. More searches, or larger groups, would show it."
        )


def _blanks(
    rates: GroupRates, checks: "Sequence[Check]", measure: str, rules: Rules, line: float
) -> Iterator[str]:
    """Missing groups and undecided rows could each bring a ratio that passes under the line."""
    passing = [c for c in checks if c.measure == measure and c.is_needed and c.ratio >= line]
    if not passing:
        return
    groups = [rates.names.index(check.group) for check in passing]
    now, least, _ = missing.ranges(rates, measure)
    fall = np.where(least < now, part_of(least, now), 1)[groups]
    worst = (fall * [check.ratio for check in passing]).min()
    if worst < line and not rules.ignore_unknown:
        what = f"a ratio of {WORDS[measure]} down to {ratio_text(worst, line)}"
        yield f"The groups that are missing could bring {what}. {FILL_IN}"
    if measure == "outcome" and (worst := missing.if_undecided(rates)[groups].min()) < line:
        yield (
            f"Rows with a blank {quoted(rates.source.outcome)} are undecided, and could bring its "
            f"ratio down to {ratio_text(worst, line)}. Where a blank means no, write no."
        )
