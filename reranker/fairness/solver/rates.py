"""A window's group constraints, as arrays for the kernels.

A group's rate is linear in exposure: the sum of `coefficient * exposure` over its members.
Each attribute has one free level L, and each row ties one group's rate to it: at most L (a cap),
at least (1 - tolerance) L (a floor), or both.

Documents with no rate would be free for the solver to raise or bury, whichever suits it. So a
row holds their total exposure to what sorting gives them: one for each attribute's documents of
unknown group, and one for those whose groups have no share or no utility.
"""

from typing import NamedTuple

import numpy as np

from reranker.core.distribution import Floats, Indices
from reranker.core.kernels import step

PARITY, TREATMENT, IMPACT = range(3)
MAX_GROUPS_IN_A_SEARCH = 256
MAX_ATTRIBUTES = 16

# How a group is bounded. The last two are bits, so a group can have both.
HELD, FLOOR, CAP = 0, 1, 2

# Rates average about 1, so a smaller gap between them is rounding.
NEGLIGIBLE = 1e-10
# A group with less of the best known document's utility counts as having none.
NO_UTILITY = 1e-9


class Rates(NamedTuple):
    """Groups count from 1, and group 0 stands for none. A layer has one group of each document."""

    group: Indices  # (layers, n)
    coefficient: Floats  # (layers, n)
    row_group: Indices  # (rows,)
    row_attribute: Indices  # (rows,)
    row_bounds: Indices  # (rows,)
    held_at: Floats  # (groups,) the exposure of a held group, and 0 for the others
    ratio: float  # 1 - tolerance


def group_code(number: int, attribute: int, bounds: int) -> int:
    """One integer for all that the kernels need to know of a group. `number` counts from 1."""
    return (number * MAX_ATTRIBUTES + attribute) * 4 + bounds


@step(allocates=False)
def attribute_of(code: int) -> int:
    return code // 4 % MAX_ATTRIBUTES


@step(allocates=False)
def bounds_of(code: int) -> int:
    return code % 4


@step()
def number_groups(codes: Indices, order: Indices) -> tuple[Indices, Indices]:
    """Each document's groups as (layers, n) numbers, and the code of each number.

    `codes` holds one layer after another. Documents are renumbered in `order`, and groups by
    first appearance, so that the plan does not depend on the codes. With too many known groups,
    the second array is empty.
    """
    n = len(order)
    layers = len(codes) // max(n, 1)
    most = min(len(codes), MAX_GROUPS_IN_A_SEARCH + MAX_ATTRIBUTES)
    group = np.zeros((layers, n), np.int64)
    code_of = np.zeros(most + 1, np.int64)
    hash_table = np.zeros(2 * most, np.int64)  # holds numbers; 0 is an empty slot
    count, known = 0, 0
    for layer in range(layers):
        for place in range(n):
            code = codes[layer * n + order[place]]
            if code == 0:
                continue
            scrambled = (code * 2654435761) & 0xFFFFFFFF  # Knuth's multiplicative hash
            slot = (scrambled * len(hash_table)) >> 32
            while hash_table[slot] != 0 and code_of[hash_table[slot]] != code:
                slot = slot + 1 if slot + 1 < len(hash_table) else 0
            if hash_table[slot] == 0:
                known += bounds_of(code) != HELD
                if known > MAX_GROUPS_IN_A_SEARCH:
                    return group, code_of[:0]
                count += 1
                hash_table[slot], code_of[count] = count, code
            group[layer, place] = hash_table[slot]
    return group, code_of[: count + 1]


@step()
def build_rates(
    utilities: Floats,
    group: Indices,
    code_of: Indices,
    share_of: Floats,
    sorted_exposure: Floats,
    kind: int,
    ratio: float,
) -> Rates:
    """Describe the constraints, given the results of `number_groups`, which this changes.

    `share_of` has each group's target share, or is empty. There are no rows if no attribute has
    two groups to compare. Here and in `shortfall_of`, an exposure may leave out its last zeros.
    """
    layers, n = group.shape
    scale = _scale_rates(utilities, group, code_of, share_of, kind)
    _hold_groups_without_rates(group, code_of, scale)

    coefficient, held_at = np.zeros((layers, n)), np.zeros(len(code_of))
    for layer in range(layers):
        for place in range(n):
            number = group[layer, place]
            coefficient[layer, place] = scale[number]
            if scale[number] == 0:
                group[layer, place] = 0
            elif bounds_of(code_of[number]) == HELD:
                held_at[number] += sorted_exposure[place] if place < len(sorted_exposure) else 0.0
            elif kind == IMPACT:
                coefficient[layer, place] *= utilities[place]

    rows = np.zeros((3, 2 * len(code_of)), np.int64)
    count = 0
    for number in range(1, len(code_of)):
        if scale[number] == 0:
            continue
        attribute, bounds = attribute_of(code_of[number]), bounds_of(code_of[number])
        if bounds == FLOOR | CAP and ratio < 1:  # the floor lies below the cap: a row for each
            rows[0, count], rows[1, count], rows[2, count] = number, attribute, FLOOR
            count, bounds = count + 1, CAP
        rows[0, count], rows[1, count], rows[2, count] = number, attribute, bounds
        count += 1
    return Rates(
        group, coefficient, rows[0, :count], rows[1, :count], rows[2, :count], held_at, ratio
    )


@step()
def _scale_rates(
    utilities: Floats, group: Indices, code_of: Indices, share_of: Floats, kind: int
) -> Floats:
    """What turns each group's exposure, or its clicks under IMPACT, into its rate.

    Rates are 1 if attention sums to 1 and is spread evenly. The result is 0 for every group of an
    attribute with nothing to compare; else 1 for the unknown, and -1 for a group with no claim.
    """
    layers, n = group.shape
    groups = len(code_of)
    size, utility, best = np.zeros(groups), np.zeros(groups), 0.0
    for layer in range(layers):
        for place in range(n):
            number = group[layer, place]
            size[number] += 1
            if kind != PARITY and bounds_of(code_of[number]) != HELD:
                utility[number] += utilities[place]
                best = max(best, utilities[place])
    claim = share_of if len(share_of) else size if kind == PARITY else utility
    mass = utility if kind == IMPACT else size
    least_claim = NO_UTILITY * best if kind == TREATMENT else 0.0

    scale, attributes = np.zeros(groups), 0
    for code in code_of:
        attributes = max(attributes, attribute_of(code) + 1)
    for attribute in range(attributes):
        rated, all_bounds, total_claim, total_mass = 0, 0, 0.0, 0.0
        for number in range(1, groups):
            code = code_of[number]
            has_rate = bounds_of(code) != HELD and claim[number] > least_claim
            if attribute_of(code) == attribute and has_rate:
                rated += 1
                all_bounds |= bounds_of(code)
                total_claim += claim[number]
                total_mass += mass[number]
        if rated < 2 or all_bounds != FLOOR | CAP:
            continue
        for number in range(1, groups):
            if attribute_of(code_of[number]) != attribute:
                continue
            if bounds_of(code_of[number]) == HELD:
                scale[number] = 1.0
            elif claim[number] > least_claim:
                scale[number] = n * (total_claim / total_mass) / claim[number]
            else:
                scale[number] = -1.0
    return scale


@step(allocates=False)
def _hold_groups_without_rates(group: Indices, code_of: Indices, scale: Floats) -> None:
    """Merge each attribute's groups with no claim into one held group, in the first one's place.

    A document that is also in a group with a rate answers to that group alone.
    """
    layers, n = group.shape
    for merged in range(1, len(scale)):
        if scale[merged] >= 0:
            continue
        attribute = attribute_of(code_of[merged])
        for place in range(n):
            last_layer, has_rate = -1, False
            for layer in range(layers):
                number = group[layer, place]
                if number and attribute_of(code_of[number]) == attribute:
                    has_rate |= scale[number] > 0
                    if scale[number] < 0:
                        group[layer, place], last_layer = 0, layer
            if last_layer >= 0 and not has_rate:
                group[last_layer, place] = merged
        for number in range(merged, len(scale)):
            if scale[number] < 0 and attribute_of(code_of[number]) == attribute:
                scale[number] = 0.0
        scale[merged] = 1.0
        code_of[merged] -= bounds_of(code_of[merged])


@step()
def shortfall_of(rates: Rates, exposure: Floats) -> tuple[float, bool]:
    """How far the worst ratio of two rates lies below the required one, or 0 if it does not.

    Also, whether every held group has its exposure.
    """
    rate = np.zeros(len(rates.held_at))
    for layer in range(len(rates.group)):
        for place in range(len(exposure)):
            if exposure[place] > 0:
                rate[rates.group[layer, place]] += rates.coefficient[layer, place] * exposure[place]

    attributes, holds = 0, True
    for row, number in enumerate(rates.row_group):
        attributes = max(attributes, rates.row_attribute[row] + 1)
        if rates.row_bounds[row] == HELD:
            holds &= abs(rate[number] - rates.held_at[number]) < NEGLIGIBLE

    worst = 0.0
    for attribute in range(attributes):
        lowest, highest = np.inf, 0.0
        for row, number in enumerate(rates.row_group):
            if rates.row_attribute[row] == attribute:
                if rates.row_bounds[row] & FLOOR:
                    lowest = min(lowest, rate[number])
                if rates.row_bounds[row] & CAP:
                    highest = max(highest, rate[number])
        if rates.ratio * highest - lowest > NEGLIGIBLE * max(1.0, highest):
            worst = max(worst, rates.ratio - lowest / highest)
    return worst, holds
