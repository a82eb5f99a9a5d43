"""What a group is due from a search. The ledger, the audit and the demo all count it here."""

from collections.abc import Mapping
from typing import Literal, get_args

import numpy as np

from indexer.errors import EvenrankError
from reranker.core.groups import JOINER
from reranker.core.measures import Floats, Ints

Due = Literal["best_hit", "all_hits"]
Dues = Due | Mapping[str, Due] | None  # for all attributes, for each, or by their number of groups

MANY_GROUPS = 50  # an attribute with more holds sellers or the like, who choose how much to post


def check_due(due: Dues) -> Dues:
    for value in due.values() if isinstance(due, Mapping) else [due]:
        if value not in (None, *get_args(Due)):
            raise EvenrankError(f'due must be "best_hit" or "all_hits"; got {value!r}.')
    return due


def settle_dues(stated: Dues, group_counts: Mapping[str, int]) -> Dues:
    """What is stated, or else "best_hit" for the attributes that have many groups."""
    return stated or {
        attribute: "best_hit" for attribute, count in group_counts.items() if count > MANY_GROUPS
    }


def is_by_best_hit(dues: Dues, attribute: str) -> bool:
    """An intersection goes by best hits if any of its attributes does."""
    if dues is None or isinstance(dues, str):
        return dues == "best_hit"
    return any(dues.get(name) == "best_hit" for name in [attribute, *attribute.split(JOINER)])


def parts_due(claimants: Ints, searches: Ints, claims: Floats, due: Due) -> Floats:
    """Each claimant's part of the exposure that its search gives to known groups.

    Under "best_hit" only a claimant's largest claim counts, so copies gain nothing. It is still
    divided by the claims of all hits, so pushing rivals out of the window gains nothing either.
    The parts then add up to less than 1, and the rest is owed to nobody.

    Args:
        claimants: for each hit of known group, a number from 0 for that group in that search.
        searches: for each hit, the number of its search.
        claims: for each hit, 1 under parity, or its utility under the constraints of merit.
    """
    totals = np.bincount(searches, claims)[searches]
    parts = np.divide(claims, totals, out=np.zeros(len(claims)), where=totals > 0)
    if due == "all_hits":
        return np.bincount(claimants, parts).astype(np.float64, copy=False)
    best = np.zeros(claimants.max(initial=-1) + 1)
    np.maximum.at(best, claimants, parts)
    return best
