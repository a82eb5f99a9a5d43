"""How a document's groups and categories become numbers that a model reads."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from indexer.basics.groups import group_key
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
        keys = [group_key(group) for group in self.groups]

        # Joining remembered bytes is several times faster than building an array from rows.
        @lru_cache(maxsize=4096)
        def packed(value: GroupValue) -> bytes:
            own = {group_key(part) for part in (value if isinstance(value, tuple) else [value])}
            inputs = np.array([key in own for key in keys], dtype=np.float64)
            if not (inputs.any() if self.complete else own - {None}):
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


class CategoryEncoder:
    """Computes all the inputs of one categorical feature, with one look-up for each document."""

    def __init__(self, inputs: Sequence[CategoryInput]) -> None:
        values = dict.fromkeys(value for one in inputs for value in one.values)
        codes: dict[str | None, int] = {value: code for code, value in enumerate(values, 1)}
        self._by_code = np.zeros((len(inputs), len(codes) + 1), np.bool_)  # 0 is any other value
        for row, one in zip(self._by_code, inputs, strict=True):
            row[[codes[value] for value in one.values]] = True
        self._code = lru_cache(maxsize=4096)(lambda value: codes.get(category_name(value), 0))

    def encode(self, values: Any) -> NDArray[np.bool_]:
        """The inputs, shape (inputs, documents)."""
        return self._by_code.take(np.fromiter(map(self._code, values), np.intp), axis=1)
