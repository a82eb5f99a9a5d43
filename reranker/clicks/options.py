"""How a log is to be read."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from indexer.errors import EvenrankError

MAX_ACTIONS = 16


@dataclass(frozen=True)
class ReadOptions:
    actions: Mapping[str, float]  # weights, by lower-case name
    position_base: int | None = None
    index: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    groups: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not 0 < len(self.actions) <= MAX_ACTIONS:
            raise EvenrankError(f"Name 1 to {MAX_ACTIONS} actions, not {len(self.actions)}.")
        for name, weight in self.actions.items():
            if not 0 < weight < math.inf:
                raise EvenrankError(f"The action {name!r} needs a weight above 0, not {weight}.")
        if self.position_base not in (None, 0, 1):
            raise EvenrankError(f"The position base is 0 or 1, not {self.position_base!r}.")

    def gains(self, taken: NDArray[np.integer]) -> NDArray[np.float64]:
        """Weigh sets of actions. Bit i stands for action i, so a repeated one counts once."""
        gains = np.zeros(len(taken))
        for bit, weight in enumerate(self.actions.values()):
            gains += weight * (taken >> bit & 1)
        return gains
