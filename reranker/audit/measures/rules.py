"""What an audit is asked to measure, and which groups it may compare."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from indexer.basics.groups import group_key, group_name
from indexer.errors import EvenrankError
from reranker.audit.measures.batch import MAX_DEPTH
from reranker.core.groups import unknown_groups
from reranker.core.measures import Floats
from reranker.core.policy import Attention, position_weights

FOUR_FIFTHS = 0.8
NEARLY_EQUAL = 0.95
# A group under both of these may be a typing error, and its rate is mostly chance.
STRAY_SHARE, STRAY_DOCUMENTS = 0.02, 30


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The options that `compare` and `audit_log` share.

    Attributes:
        k: how many ranks count as seen; None for all of them.
        attention: the weight of each rank, as for `FairExposure`.
        expected_groups: groups to compare however small they are. One with no result is undefined.
        min_count: groups with fewer results are listed and not compared. At 0, that holds for
            groups with under 2% of the documents and fewer than 30.
        shares: each group's share of all candidates, for data that holds only the pages shown.
        catalogue: how many documents each group has in all, retrieved or not.
        unknown: labels that mean "unknown", such as "Prefer not to say".
        ignore_unknown: let a ranking pass even if its missing labels could hide a gap.
    """

    k: int | None = 10
    attention: Attention = None
    expected_groups: Sequence[str] = ()
    min_count: int = 0
    shares: Mapping[str, float] = field(default_factory=dict)
    catalogue: Mapping[str, int] = field(default_factory=dict)
    unknown: Sequence[str] = ()
    ignore_unknown: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "expected_groups", list(self.expected_groups))
        k = self.k
        if k is not None and not (isinstance(k, int | np.integer) and 1 <= k <= MAX_DEPTH):
            raise EvenrankError(f"k must be a whole number from 1 to {MAX_DEPTH:,}; got {k!r}.")
        self.weights(1)  # refuse bad options before the slow part
        if not all(0 < share <= 1 for share in self.shares.values()):
            raise EvenrankError("Each --share must be above 0 and at most 1, as in female=0.5.")

    def weights(self, ranks: int) -> Floats:
        return position_weights(self.attention, ranks, self.k)

    def absent(self, present: Sequence[str]) -> list[str]:
        """The groups that were named, or are in the catalogue, and have no result."""
        named = [*self.expected_groups, *self.shares, *self.catalogue]
        names = {group_key(name): group_name(name) for name in named if group_name(name)}
        return unknown_groups(names.values(), [*present, *self.unknown]) if names else []

    def compared(self, names: Sequence[str], counts: Floats, documents: Floats, known: int) -> Any:
        """Whether each group takes part in the ratios. `known` documents have any group."""
        total = sum(self.catalogue.values())
        sizeable = [name for name, size in self.catalogue.items() if not _is_stray(size, total)]
        named = set(map(group_key, [*self.expected_groups, *self.shares, *sizeable]))
        is_named = np.array([bool(named) and group_key(name) in named for name in names], bool)
        if self.min_count:
            return (counts >= self.min_count) | (is_named & (counts == 0))
        return is_named | ((counts > 0) & ~_is_stray(documents, known))

    def population(self, names: Sequence[str], compared: Any) -> Floats | None:
        """Each group's stated share, or None unless `shares` settles all the compared groups."""
        stated = {group_key(name): share for name, share in self.shares.items()}
        if not stated:
            return None
        shares = np.array([stated.get(group_key(name), 0.0) for name in names])
        unstated = compared & (shares == 0)
        if unstated.sum() > 1 or (unstated.any() and shares.sum() >= 1):
            return None
        return np.where(unstated, 1 - shares.sum(), shares)


def _is_stray(documents: Any, total: int) -> Any:
    return (documents < STRAY_DOCUMENTS) & (documents < STRAY_SHARE * total)
