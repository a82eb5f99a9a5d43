"""A window's group constraints, as arrays for the kernels.

A group's rate is linear in exposure: the sum of `coefficient * exposure` over its members.
Each attribute has one free level L, and each row ties one group's rate to it: at most L, at
least (1 - tolerance) L, or both. Groups count from 1; group 0 collects the unconstrained.
"""

from typing import NamedTuple

import numpy as np

from reranker.core.distribution import Floats, Indices
from reranker.core.kernels import kernel

PARITY, TREATMENT, IMPACT = range(3)
MAX_GROUPS = 256
MAX_ATTRIBUTES = 16

# A group's code is (its number * MAX_ATTRIBUTES + its attribute) * 4 + its bounds; 0 is unknown.
FLOOR, CAP = 1, 2

# Rates average about 1, so a smaller gap between them is rounding.
NEGLIGIBLE = 1e-10
# A group with less of the best document's utility counts as having none.
NO_UTILITY = 1e-9


class Rates(NamedTuple):
    group: Indices  # (layers * n,) a layer holds at most one group of each document
    coefficient: Floats  # (layers * n,)
    row_group: Indices  # (rows,)
    row_attribute: Indices  # (rows,)
    row_bounds: Indices  # (rows,) FLOOR, CAP or both
    groups: int  # with group 0
    ratio: float  # 1 - tolerance


@kernel(error_model="numpy")
def build_rates(
    utilities: Floats, order: Indices, codes: Indices, shares: Floats, kind: int, ratio: float
) -> Rates:
    """Describe the window, with its documents renumbered in `order`.

    `codes` holds one layer after another, and so does `shares` unless it is empty. Past
    MAX_GROUPS, the result has no rows and its `groups` is too large.
    """
    n, entries = len(order), len(codes)
    most = min(entries, MAX_GROUPS + 1) + 1
    integers = np.zeros(entries + 9 * most + 2 * MAX_ATTRIBUTES, np.int64)
    group, code_of, slots = integers[:entries], integers[entries:], integers[entries + most :]
    row_group = slots[2 * most :]
    row_attribute, row_bounds = row_group[2 * most :], row_group[4 * most :]
    members, bounds = row_group[6 * most :], row_group[6 * most + MAX_ATTRIBUTES :]
    floats = np.zeros(entries + 2 * most + 2 * MAX_ATTRIBUTES)
    coefficient, claim, mass = floats[:entries], floats[entries:], floats[entries + most :]
    total_claim, total_mass = mass[most:], mass[most + MAX_ATTRIBUTES :]

    # Numbers follow first appearance, so that the plan does not depend on the codes.
    groups = 1
    for layer in range(0, entries, max(n, 1)):
        for place in range(n):
            entry = layer + order[place]
            code, utility = codes[entry], utilities[order[place]]
            if code == 0:
                continue
            slot = (code // (4 * MAX_ATTRIBUTES) + code) & 0xFFFF
            slot = ((slot * 40503) & 0xFFFF) * 2 * most >> 16
            while slots[slot] != 0 and code_of[slots[slot]] != code:
                slot = slot + 1 if slot + 1 < 2 * most else 0
            if slots[slot] == 0:
                if groups > MAX_GROUPS:
                    return Rates(group, coefficient, group[:0], group, group, groups + 1, ratio)
                slots[slot], code_of[groups] = groups, code
                groups += 1
            number = group[layer + place] = slots[slot]
            coefficient[layer + place] = utility if kind == IMPACT else 1.0
            mass[number] += coefficient[layer + place]
            claim[number] += 1.0 if kind == PARITY else utility
            if len(shares):
                claim[number] = shares[entry]

    for number in range(1, groups):
        if kind == TREATMENT and claim[number] < NO_UTILITY * utilities[order[0]]:
            claim[number] = 0.0
        if claim[number] > 0:  # a group with no utility or no share has no rate
            attribute = code_of[number] // 4 % MAX_ATTRIBUTES
            members[attribute] += 1
            bounds[attribute] |= code_of[number] & 3
            total_claim[attribute] += claim[number]
            total_mass[attribute] += mass[number]

    rows = 0
    scale = mass  # such that rates average 1 if attention sums to 1 and is spread evenly
    for number in range(1, groups):
        attribute, wanted = code_of[number] // 4 % MAX_ATTRIBUTES, code_of[number] & 3
        scale[number] = 0.0
        if claim[number] > 0 and members[attribute] > 1 and bounds[attribute] == FLOOR | CAP:
            scale[number] = n * (total_claim[attribute] / total_mass[attribute]) / claim[number]
            while wanted:
                row_group[rows], row_attribute[rows] = number, attribute
                row_bounds[rows] = wanted if ratio == 1 or wanted != FLOOR | CAP else FLOOR
                wanted -= row_bounds[rows]
                rows += 1
    for entry in range(entries):
        coefficient[entry] *= scale[group[entry]]
        if scale[group[entry]] == 0:
            group[entry] = 0
    return Rates(group, coefficient, row_group[:rows], row_attribute, row_bounds, groups, ratio)


@kernel(error_model="numpy")
def shortfall_of(rates: Rates, exposure: Floats) -> float:
    """How far the worst ratio between two rates lies below the required one; 0 if it does not."""
    n = len(exposure)
    rate = np.zeros(rates.groups)
    for layer in range(0, len(rates.group), n):
        for place in range(n):
            rate[rates.group[layer + place]] += rates.coefficient[layer + place] * exposure[place]
    worst = 0.0
    for attribute in range(MAX_ATTRIBUTES):
        lowest, highest = np.inf, 0.0
        for row in range(len(rates.row_group)):
            if rates.row_attribute[row] == attribute:
                if rates.row_bounds[row] & FLOOR:
                    lowest = min(lowest, rate[rates.row_group[row]])
                if rates.row_bounds[row] & CAP:
                    highest = max(highest, rate[rates.row_group[row]])
        if rates.ratio * highest - lowest > NEGLIGIBLE * max(1.0, highest):
            worst = max(worst, rates.ratio - lowest / highest)
    return worst
