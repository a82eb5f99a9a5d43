"""How far a ratio could move if missing groups, or missing decisions, were filled in."""

from typing import Any

import numpy as np

from reranker.audit.measures.rates import GroupRates
from reranker.core.measures import Floats, ratio


def by_document(rates: GroupRates, measure: str) -> tuple[Floats, Floats]:
    """What each document got, and out of how many chances. For an outcome, a person has one."""
    sums = rates.by_document
    if measure == "outcome":
        return np.sign(sums["chosen"]), np.sign(sums["decided"])
    return sums[measure], sums["count"]


def is_unknown(rates: GroupRates) -> Any:
    """For each document that has sums."""
    return rates.members.kinds[rates.by_document.keys] == 0


def ranges(rates: GroupRates, measure: str) -> tuple[Floats, Floats, Floats]:
    """Each group's ratio, up to 1, and the least and the most that missing groups allow."""
    got, chances = by_document(rates, measure)
    if measure == "outcome":
        totals, counts = rates.of_documents(got), rates.of_documents(chances)
    else:
        totals = rates.total("exposure" if measure == "exposure" else f"got {measure}")
        counts = rates.total("pool")
    totals, unknown = np.where(rates.compared, totals, np.nan), is_unknown(rates)
    now, _ = _ratio_range(totals, counts, got[:0], chances[:0], rates.references)
    # The shares that a user states already include the documents whose groups are missing.
    joining = measure == "outcome" or not rates.mask(rates.source.rules.shares).any()
    ends = _ratio_range(totals, counts, got[unknown], chances[unknown] * joining, rates.references)
    return now, *ends


def if_undecided(rates: GroupRates) -> Floats:
    """Each group's outcome ratio if its undecided people are refused, and the others' chosen."""
    chosen, decided = (rates.of_documents(x) for x in by_document(rates, "outcome"))
    if (decided >= rates.documents).all():
        return np.ones(len(chosen))
    most = ratio(chosen + rates.documents - decided, rates.documents)
    return ratio(ratio(chosen, rates.documents), _best_of_others(most, rates.references))


def _ratio_range(
    totals: Floats, counts: Floats, unknown_totals: Floats, unknown_counts: Floats, references: Any
) -> tuple[Floats, Floats]:
    """The least and the most that each group's ratio could be, whatever the missing labels are.

    A group's rate is `totals / counts`, and NaN leaves it out. The next two arrays have an entry
    for each document of unknown group, which may join any group.
    """
    used = (unknown_counts > 0) | (unknown_totals > 0)
    unknown_totals, unknown_counts = unknown_totals[used], unknown_counts[used]
    lowest = _lowest_rates(totals, counts, unknown_totals, unknown_counts)
    highest = -_lowest_rates(-totals, counts, -unknown_totals, unknown_counts)
    least = ratio(lowest, np.maximum(lowest, _best_of_others(highest, references)))
    most = ratio(highest, np.maximum(highest, _best_of_others(lowest, references)))
    return least.round(12), most.round(12)


def _lowest_rates(
    totals: Floats, counts: Floats, unknown_totals: Floats, unknown_counts: Floats
) -> Floats:
    """A rate is lowest once the group has taken in every document that lies below it."""
    own_rates = unknown_totals / np.maximum(unknown_counts, 1e-12)
    order = np.argsort(own_rates)
    own_rates = own_rates[order]
    more_total = np.append(0, unknown_totals[order].cumsum())
    more_count = np.append(0, unknown_counts[order].cumsum())
    rates = ratio(totals, counts)
    while True:  # Dinkelbach's method: it takes a few rounds
        taken = np.searchsorted(own_rates, rates)
        lower = ratio(totals + more_total[taken], counts + more_count[taken])
        if not (lower < rates).any():
            return rates
        rates = np.minimum(rates, lower)


def _best_of_others(rates: Floats, references: Any) -> Floats:
    second, best = np.sort(np.append(rates[references & ~np.isnan(rates)], [0, 0]))[-2:]
    return np.asarray(np.where(references & (rates == best), second, best))
