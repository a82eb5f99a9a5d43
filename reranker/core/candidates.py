"""One query's documents, as the scorer and the policy see them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

# One value, several values of one attribute, or None for unknown.
GroupValue = str | tuple[str, ...] | None


@dataclass(frozen=True, slots=True)
class Candidates:
    """Every sequence has one entry per document, in the order of retrieval."""

    scores: NDArray[np.float64]
    groups: Mapping[str, Sequence[GroupValue]]  # by attribute
    features: Mapping[str, NDArray[np.float64]] = field(default_factory=dict)  # NaN is missing
    ids: Sequence[str] | None = None  # None where nobody needs them, since they cost time to read
    text: str = ""  # the query's words
    pinned: Sequence[int] = ()  # these documents keep their ranks
    tiers: Sequence[int] | None = None  # a document never passes one of a lower tier
    new: Sequence[int] = ()  # these were listed lately, for a ledger with `newcomers`

    def __len__(self) -> int:
        return len(self.scores)
