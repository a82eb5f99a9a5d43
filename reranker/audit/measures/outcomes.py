"""Rates and impact ratios for a real decision, such as being hired."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from reranker.audit.measures.batch import (
    GroupMembers,
    count_documents,
    pair_numbers,
    sums,
)
from reranker.audit.measures.estimates import Roster
from reranker.audit.measures.intervals import ratio_range
from reranker.audit.measures.rules import FOUR_FIFTHS
from reranker.core.measures import Floats, Ints, ratio


def outcome_rates(
    decisions: Floats,
    documents: Ints,
    attributes: Mapping[str, GroupMembers],
    rosters: Mapping[str, Roster],
) -> pd.DataFrame:
    """A row for each attribute and group. `decisions` has 1, 0 or NaN (undecided) for each row.

    A person, that is a distinct document, counts once, and is chosen if any of their rows is.
    """
    decided = np.flatnonzero(~np.isnan(decisions))
    parts = [
        _rates(decisions[decided], documents[decided], members.take(decided), rosters[name])
        for name, members in attributes.items()
    ]
    return pd.concat(parts, ignore_index=True)


def _rates(is_yes: Floats, documents: Ints, members: GroupMembers, roster: Roster) -> pd.DataFrame:
    size = len(roster.names)
    rows, groups = members.of()
    pairs = pair_numbers(documents[rows], groups)
    people, _ = count_documents(pairs, size)
    chosen, _ = count_documents(pairs[is_yes[rows] > 0], size)
    rates = ratio(chosen, people)
    impact = roster.ratios(rates[None])[0].round(12)

    # Katz's interval for a ratio of two rates. The highest group's ratio is 1 by definition.
    variance = ratio(1 - rates, chosen)
    margin = np.full(size, np.nan)
    if not np.isnan(impact).all():
        highest = np.nanargmax(impact)
        margin = np.exp(1.96 * np.sqrt(variance + variance[highest]))
        margin[highest] = 1

    unknown = ~members.known
    unknown_chosen = np.sign(sums(documents[unknown], is_yes[unknown], 0))
    unknown_people = np.sign(sums(documents[unknown], None, 0))
    compared_chosen = np.where(roster.compared, chosen, np.nan)
    columns = {
        "attribute": roster.attribute,
        "group": pd.array(roster.names, dtype="str"),
        "compared": roster.compared,
        "people": people.astype(np.int64),
        "people_chosen": chosen.astype(np.int64),
        "rows": sums(groups, None, size).astype(np.int64),
        "rows_chosen": sums(groups, is_yes[rows], size).astype(np.int64),
        "selection_rate": rates,
        "impact_ratio": impact,
        "impact_ratio_low": impact / margin,
        "impact_ratio_high": impact * margin,
        **ratio_range("impact_ratio", compared_chosen, people, unknown_chosen, unknown_people),
        "flagged": pd.arrays.BooleanArray(impact < FOUR_FIFTHS, np.isnan(impact)),
    }
    return pd.DataFrame(columns).sort_values("group")
