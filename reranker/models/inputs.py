"""How a document's group enters a model."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache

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
