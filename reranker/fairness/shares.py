"""Target shares of exposure, in place of the groups' shares of the window."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

import numpy as np

from indexer.basics.groups import group_key
from indexer.errors import EvenrankError, did_you_mean
from reranker.core.distribution import Floats, Indices

# {group: weight}, or {attribute: {group: weight}}.
GivenShares = Mapping[Any, Any]


class Shares:
    """One attribute's targets.

    Weights that sum to 1 or more are relative, and a group that they omit is not constrained.
    If they sum to less, the omitted groups divide the rest by their size in the window.
    """

    def __init__(self, given: Mapping[Any, Any]) -> None:
        self.weights: dict[str, float] = {}
        self.names: dict[str, str] = {}
        for name, weight in given.items():
            key = group_key(name)
            if not (key and isinstance(weight, Real) and 0 <= float(weight) < math.inf):
                raise EvenrankError(
                    "shares must map each group to a number that is not negative, like "
                    f"{{'female': 0.5}}; got {name!r}: {weight!r}."
                )
            self.weights[key] = self.weights.get(key, 0.0) + float(weight)
            self.names.setdefault(key, str(name))
        named = sum(self.weights.values())
        self.total = max(1.0, named)
        self.rest = 1 - named if named < 1 - 1e-9 else 0.0

    def spread(self, codes: Indices, keys: Mapping[int, str]) -> tuple[Floats, dict[str, float]]:
        """The share of each code's group, and the share of each group that has no document."""
        entries = codes.tolist()
        sizes = Counter(entries)
        sizes.pop(0, None)
        omitted = sum(size for code, size in sizes.items() if keys[code] not in self.weights)
        by_code = {
            code: self.weights.get(keys[code], self.rest * size / max(omitted, 1))
            for code, size in sizes.items()
        }
        by_code[0] = 0.0
        present = {keys[code] for code in sizes}
        missing = {
            self.names[key]: weight / self.total
            for key, weight in self.weights.items()
            if weight > 0 and key not in present
        }
        return np.array([by_code[code] for code in entries], np.float64), missing


def read_shares(given: GivenShares | None) -> dict[str | None, Shares]:
    """Shares by attribute, or under None if they name no attribute."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise EvenrankError(f"shares must be a mapping like {{'female': 0.5}}; got {given!r}.")
    if all(isinstance(value, Mapping) for value in given.values()):
        return {attribute: Shares(value) for attribute, value in given.items() if value}
    return {None: Shares(given)}


def match_shares(
    shares: Mapping[str | None, Shares], attributes: Collection[str], intersect: bool = False
) -> dict[str, Shares]:
    """Pair shares with the window's attributes. A lone attribute matches whatever its name."""
    if len(shares) == len(attributes) == 1 and (None in shares or not intersect):
        return dict(zip(attributes, shares.values(), strict=True))
    for name in shares:
        if name in attributes:
            continue
        if intersect:
            raise EvenrankError(
                "With intersect, shares must name intersections, like {'female & 30-39': 0.25}."
            )
        raise EvenrankError(
            f"shares must name their attribute, like {{{next(iter(attributes), 'gender')!r}: "
            f"{{'a': 0.5}}}}.{did_you_mean(name or '', attributes)} "
            f"Attributes: {', '.join(attributes)}."
        )
    return {name: value for name, value in shares.items() if name is not None}


def check_fixed(shares: Mapping[str | None, Shares]) -> None:
    """Refuse a policy's own shares if they leave nothing to compare, as {'female': 50} would."""
    for one in shares.values():
        if not one.rest and sum(weight > 0 for weight in one.weights.values()) < 2:
            raise EvenrankError(
                "shares must be fractions like {'female': 0.5}, or weights for two or more groups."
            )
