"""How a document's groups and categories become numbers that a model reads."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from indexer.basics.groups import group_key, groups_in
from reranker.core.candidates import GroupValue


class GroupInputs(msgspec.Struct, frozen=True, dict=True, forbid_unknown_fields=True):
    """One input for each of `groups`: 1 for a member, 0 for others, missing if unknown.

    With `complete`, training saw no other group, so any other value counts as unknown too.
    """

    attribute: str
    groups: tuple[str, ...]
    complete: bool = False

    def __post_init__(self) -> None:
        if not self.groups:
            raise ValueError(f"the attribute {self.attribute!r} lists no group")

    @property
    def names(self) -> list[str]:
        return [f"{self.attribute}={group}" for group in self.groups]

    def encode(self, values: Sequence[GroupValue]) -> NDArray[np.float64]:
        """The inputs, shape (groups, documents)."""
        packed = b"".join(map(self._packed_inputs, values))
        return np.frombuffer(packed).reshape(len(values), len(self.groups)).T

    @cached_property
    def _packed_inputs(self) -> Callable[[GroupValue], bytes]:
        places = {group_key(group): at for at, group in enumerate(self.groups)}

        # Joining remembered bytes is several times faster than building an array from rows.
        @lru_cache(maxsize=min(4096, 2**22 // len(self.groups)))
        def packed(value: GroupValue) -> bytes:
            own, inputs = groups_in(value), np.zeros(len(self.groups))
            inputs[[places[key] for key in own if key in places]] = 1
            if not (inputs.any() if self.complete else own):
                inputs[:] = np.nan
            return inputs.tobytes()

        return packed


class CategoryInput(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One input: 1 where a categorical feature has one of `values`, and otherwise 0.

    A missing value, and one that training never saw, are in no such set.
    """

    feature: str
    values: tuple[str, ...]  # as `category_name` spells them

    @property
    def name(self) -> str:
        return f"{self.feature}={'|'.join(self.values)}"


def category_name(value: object) -> str | None:
    """One spelling for a value, whether it comes from a table, an engine or a caller.

    The numbers 3 and 3.0 are both "3", true and false are "1" and "0", and a blank is None.
    """
    if isinstance(value, float | np.floating):
        if np.isnan(value):
            return None
        value = int(value) if float(value).is_integer() else value
    text = "" if value is None else str(value).strip()
    return {"true": "1", "false": "0"}.get(text.lower(), text) or None


def category_finder(names: Sequence[str | None]) -> Callable[[object], int]:
    """A function from a value to the place of its name among `names`, or to -1.

    A file's reader takes the names "8.0" and "007" for numbers, so a number also finds those.
    """
    by_name = {name: at for at, name in enumerate(names) if name is not None}
    by_number = {}
    for name, at in by_name.items():
        with suppress(ValueError):
            by_number[float(name)] = at

    @lru_cache(maxsize=4096)
    def find(value: Any) -> int:
        return by_name.get(category_name(value) or "", by_number.get(value, -1))

    return find


class CategoryEncoder:
    """Computes all the inputs of one categorical feature, with one look-up for each document."""

    def __init__(self, inputs: Sequence[CategoryInput]) -> None:
        names = list(dict.fromkeys(name for one in inputs for name in one.values))
        self._find = category_finder(names)
        # The last column is for any other value.
        self._by_place = np.zeros((len(inputs), len(names) + 1), np.bool_)
        for row, one in zip(self._by_place, inputs, strict=True):
            row[[self._find(name) for name in one.values]] = True

    def encode(self, values: Any) -> NDArray[np.bool_]:
        """The inputs, shape (inputs, documents)."""
        return self._by_place.take(np.fromiter(map(self._find, values), np.intp), axis=1)
