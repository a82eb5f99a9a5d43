"""Checks on the arguments that every policy takes."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from indexer.basics.groups import group_key
from indexer.errors import EvenrankError
from reranker.core.distribution import Floats
from reranker.core.policy import Attention, Depth, position_weights

# One value per document, or such a sequence for each attribute.
Groups = Iterable[Any] | Mapping[str, Iterable[Any]] | None

# Python values, or a flat array of integers or fixed-width text.
Column = Sequence[Any] | NDArray[Any]

LONE_ATTRIBUTE = "group"


def read_utilities(utilities: ArrayLike) -> Floats:
    """A private copy, since a plan reads its utilities long after it is made."""
    try:
        values = np.array(utilities, np.float64)
    except (TypeError, ValueError) as error:
        raise EvenrankError(f"utilities must be numbers, one per document ({error}).") from error
    if values.ndim != 1:
        raise EvenrankError(
            f"utilities must be one number per document; got the shape {values.shape}."
        )
    return values


def check_utilities(utilities: Floats, merit: str | None = None) -> None:
    """Refuse NaN and infinity; under the merit-based constraint named, negatives too."""
    if len(bad := np.flatnonzero(~np.isfinite(utilities))):
        raise EvenrankError(
            f"utilities[{bad[0]}] is {utilities[bad[0]]}. Give every document a finite utility."
        )
    if merit and len(bad := np.flatnonzero(utilities < 0)):
        raise EvenrankError(
            f"utilities[{bad[0]}] is {utilities[bad[0]]:g}, but {merit} gives exposure in "
            "proportion to relevance, which cannot be negative. Use a model's calibrated "
            "relevance, or demographic_parity, which takes any scores."
        )


def read_groups(groups: Groups, n: int) -> dict[str, Column]:
    """The values by attribute, n of each."""
    if type(groups) is dict or (type(groups) is not list and hasattr(groups, "columns")):
        return {name: _column(values, n) for name, values in groups.items()}  # type: ignore[union-attr]
    if type(groups) is not list and isinstance(groups, Mapping):
        return read_groups(dict(groups), n)
    return {LONE_ATTRIBUTE: _column(groups, n)}


def _column(values: Any, n: int) -> Column:
    flat = type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind in "Uiu"
    if type(values) is not list and not flat:
        values = values.tolist() if hasattr(values, "tolist") else values
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise EvenrankError(
                f"groups must hold one value per document, with None for unknown; got {values!r}."
            )
        values = values if type(values) is list else list(values)
    if len(values) != n:
        raise EvenrankError(
            f"Got {n} utilities but {len(values)} groups; pass one of each per document."
        )
    return values  # type: ignore[no-any-return]


def read_protected(protected: Iterable[Any] | None) -> frozenset[str]:
    names = protected if isinstance(protected, Iterable) else [protected]
    keys = map(group_key, [names] if isinstance(names, str) else names)
    return frozenset(key for key in keys if key)


def read_fraction(name: str, value: Any, example: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise EvenrankError(f"{name} must be a number from 0 to 1 ({example}); got {value!r}.")
    return float(value)


class AttentionBySize(dict[int, tuple[Floats, Floats]]):
    """For each size of window: every rank's attention, and that of the ranks that have some."""

    def __init__(self, attention: Attention, depth: Depth) -> None:
        self.attention, self.depth = attention, depth
        position_weights(attention, 1, depth)  # refuses bad arguments now

    def __missing__(self, n: int) -> tuple[Floats, Floats]:
        weights = position_weights(self.attention, n, self.depth)
        weights.flags.writeable = False  # plans share it
        if len(self) * n > 2**20:
            self.clear()
        self[n] = both = weights, weights[weights > 0]
        return both
