"""Checks on the arguments that every policy takes."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from indexer.basics.groups import group_key
from indexer.errors import EvenrankError, did_you_mean
from reranker.core.distribution import Floats, Indices
from reranker.core.policy import Attention, Depth, position_weights

# One value per document, or such a sequence for each attribute.
Groups = Iterable[Any] | Mapping[str, Iterable[Any]] | None

Columns = dict[str, list[Any]]  # by attribute

LONE_ATTRIBUTE = "group"
NO_TIERS = np.zeros(0, np.int64)


def check_constraint(constraint: object, known: Collection[str]) -> None:
    if not isinstance(constraint, str) or constraint not in known:
        raise EvenrankError(
            f"Unknown constraint {constraint!r}.{did_you_mean(str(constraint), known)} "
            f"Constraints: {', '.join(known)}."
        )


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
    if not np.isfinite(utilities).all():
        bad = np.isfinite(utilities).argmin()
        raise EvenrankError(
            f"utilities[{bad}] is {utilities[bad]}. Give every document a finite utility."
        )
    if merit and utilities.min(initial=0) < 0:
        bad = (utilities < 0).argmax()
        raise EvenrankError(
            f"utilities[{bad}] is {utilities[bad]:g}, but {merit} gives exposure in "
            "proportion to relevance, which cannot be negative. Use a model's calibrated "
            "relevance, or demographic_parity, which takes any scores."
        )


def read_groups(groups: Groups, n: int) -> Columns:
    """The values by attribute, n of each. A mapping or a DataFrame holds several attributes."""
    if type(groups) in (list, np.ndarray):  # the usual cases first: the checks below are slow
        return {LONE_ATTRIBUTE: _column(groups, n)}
    if isinstance(groups, dict | Mapping):
        return {name: _column(values, n) for name, values in groups.items()}
    if hasattr(groups, "columns"):
        frame: Any = groups
        return {name: _column(frame[name], n) for name in frame.columns}
    return {LONE_ATTRIBUTE: _column(groups, n)}


def _column(values: Any, n: int) -> list[Any]:
    if type(values) is not list and hasattr(values, "tolist"):
        values = values.tolist()
    if type(values) is not list:
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise EvenrankError(
                f"groups must hold one value per document, with None for unknown; got {values!r}."
            )
        values = list(values)
    if len(values) != n:
        raise EvenrankError(
            f"Got {n} utilities but {len(values)} groups; pass one of each per document."
        )
    return values  # type: ignore[no-any-return]


def read_pins(pinned: Sequence[int], n: int, name: str = "pinned") -> NDArray[np.bool_]:
    """For each of n documents, whether `pinned` lists its index."""
    is_pinned = np.zeros(n, np.bool_)
    for index in pinned:
        is_whole = isinstance(index, int | np.integer) and not isinstance(index, bool)
        if not (is_whole and 0 <= index < n):
            raise EvenrankError(
                f"{name} must list document indices, from 0 to {n - 1}; got {index!r}."
            )
        is_pinned[index] = True
    return is_pinned


def read_tiers(tiers: Sequence[int] | None, n: int) -> Indices:
    """Small numbers in the order of `tiers`; empty if there are none."""
    if tiers is None or n == 0:
        return NO_TIERS
    given = np.asarray(tiers)
    if given.shape != (n,) or given.dtype.kind not in "iub":
        raise EvenrankError(f"tiers must be {n} whole numbers, one per document.")
    return np.searchsorted(np.sort(given), given)


def tier_of_each(tiers: Indices, n: int) -> Indices:
    """`read_tiers`' numbers, with one tier for all if there are none."""
    return tiers if len(tiers) else np.zeros(n, np.int64)


def read_protected(protected: Iterable[Any] | None) -> tuple[Any, ...]:
    """The names given. A lone name needs no list."""
    is_lone = isinstance(protected, str) or not isinstance(protected, Iterable)
    names: Any = [protected] if is_lone else protected
    return tuple(name for name in names if group_key(name))


def read_count(name: str, value: Any) -> int:
    """0 stands for None."""
    is_whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not (value is None or (is_whole and 1 <= value <= 10**6)):
        raise EvenrankError(f"{name} must be a whole number from 1 to a million; got {value!r}.")
    return int(value or 0)


def read_fraction(name: str, value: Any, example: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise EvenrankError(f"{name} must be a number from 0 to 1 ({example}); got {value!r}.")
    return float(value)


class AttentionBySize(dict[int, tuple[Floats, Floats]]):
    """For each size of window: every rank's attention, and that of the ranks that have some."""

    def __init__(self, attention: Attention, depth: Depth) -> None:
        self._attention, self._depth = attention, depth
        position_weights(attention, 1, depth)  # refuses bad arguments now

    def __missing__(self, n: int) -> tuple[Floats, Floats]:
        weights = position_weights(self._attention, n, self._depth)
        weights.flags.writeable = False  # plans share it
        if len(self) * n > 2**20:
            self.clear()
        self[n] = weights, weights[weights > 0]
        return self[n]
