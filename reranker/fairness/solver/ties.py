"""Documents of equal utility take turns in each other's places.

Documents are numbered in sorted order, and a tie is labelled by its first member.
"""

import numpy as np

from reranker.core.distribution import Floats, Indices
from reranker.core.kernels import step
from reranker.fairness.solver.sorting import best_first

# Of the span of utilities: above the solver's rounding, and far below any real difference.
TRACE = 1e-9


@step()
def find_ties(falling: Floats, tier_end: Indices) -> tuple[Indices, bool]:
    """Each document's tie, and whether any tie has two members. Ties stay within a tier."""
    ties, any_tied = np.zeros(len(falling), np.int64), False
    for place in range(1, len(falling)):
        same = falling[place] == falling[place - 1] and tier_end[place] == tier_end[place - 1]
        ties[place] = ties[place - 1] if same else place
        any_tied |= same
    return ties, any_tied


@step(allocates=False)
def share_among_equals(exposure: Floats, ties: Indices) -> None:
    """Give the members of each tie their mean exposure."""
    total = 0.0
    for place in range(len(ties)):
        total += exposure[place]
        if place + 1 == len(ties) or ties[place + 1] != ties[place]:
            for member in range(ties[place], place + 1):
                exposure[member] = total / (place + 1 - ties[place])
            total = 0.0


@step()
def split_ties(ties: Indices, group: Indices) -> bool:
    """Keep only documents with the same groups tied. True if any still are."""
    layers, n = group.shape
    leaders = np.zeros(n, np.int64)  # in the current tie, the first with each set of groups
    count, any_tied = 0, False
    for place in range(n):
        if ties[place] == place:
            count = 0
        ties[place] = place
        for leader in leaders[:count]:
            alike = True
            for layer in range(layers):
                alike &= group[layer, place] == group[layer, leader]
            if alike:
                ties[place], any_tied = leader, True
                break
        if ties[place] == place:
            leaders[count] = place
            count += 1
    return any_tied


@step()
def interleave(order: Indices, ties: Indices, group: Indices, groups: int) -> Indices:
    """Spread each group evenly through each tie, so that every turn of it is a mixed page."""
    n = len(order)
    keys, members = np.zeros(n), np.zeros(groups)
    for place in range(n):
        members[group[place]] += 1
        keys[place] = members[group[place]] - 0.5
        if place + 1 == n or ties[place + 1] != ties[place]:
            # The j-th of a group's m members belongs (j - 0.5) / m of the way through the tie.
            for member in range(ties[place], place + 1):
                keys[member] = -(ties[place] + keys[member] / members[group[member]])
            for member in range(ties[place], place + 1):
                members[group[member]] = 0
    spread = best_first(keys)
    for place in range(n):
        spread[place] = order[spread[place]]
    return spread


@step()
def favour_mixed_pages(scaled: Floats, ties: Indices, places: Indices, depth: int) -> None:
    """Make each further member of a tie worth a trace less than the one before.

    Among ties, pages that each hold a single group can be as good on average as mixed pages.
    A visitor sees one page, so the mixed ones should win.
    `scaled` has an entry for each of `places`.
    """
    before = np.zeros(len(ties), np.int64)
    for index, place in enumerate(places):
        if before[ties[place]]:
            scaled[index] -= TRACE * min(before[ties[place]], depth) / depth
        before[ties[place]] += 1
