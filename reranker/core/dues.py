"""What a group is due from a search. The ledger, the audit and the demo all count it here."""

from typing import Literal

import numpy as np

from reranker.core.measures import Floats, Ints

Due = Literal["best_hit", "all_hits"]

MANY_GROUPS = 50  # an attribute with more holds sellers or the like, who choose how much to post


def default_due(group_count: int) -> Due:
    return "best_hit" if group_count > MANY_GROUPS else "all_hits"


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
