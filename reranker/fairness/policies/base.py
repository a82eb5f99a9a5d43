"""What the policies for one search share: their arguments, pins and tiers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from indexer.basics.groups import group_key
from reranker.core.candidates import GroupValue
from reranker.core.distribution import Floats, Indices, RankingDistribution, sorted_plan
from reranker.core.policy import Attention, Depth
from reranker.fairness.inputs import (
    AttentionBySize,
    Columns,
    Groups,
    read_groups,
    read_pins,
    read_protected,
    read_tiers,
    read_utilities,
    tier_of_each,
)
from reranker.fairness.policies.derived import LimitedPlan, PageLimit, PinnedPlan
from reranker.fairness.shares import GivenShares


class QueryPolicy:
    """A policy that plans each search by itself. This one only sorts; subclasses constrain."""

    needs_relevance = False
    needs_groups = False

    def __init__(
        self,
        attention: Attention = None,
        depth: Depth = "auto",
        protected: Iterable[Any] | None = None,
        max_per_page: int | None = None,
    ) -> None:
        self.page_limit = PageLimit(max_per_page)
        self.protected_names = read_protected(protected)  # as given, for messages
        self.protected = frozenset(str(group_key(name)) for name in self.protected_names)
        self._attention = AttentionBySize(attention, depth)

    def solve(
        self,
        utilities: ArrayLike,
        groups: Groups = None,
        shares: GivenShares | None = None,
        *,
        pinned: Sequence[int] | None = (),
        tiers: Sequence[int] | None = None,
    ) -> RankingDistribution:
        """Plan one window of n documents.

        Args:
            utilities: shape (n,).
            groups: n values, or a mapping from each attribute to n values. None is unknown;
                a tuple or list makes the document a member of several groups.
            shares: replaces the policy's own, for this window.
            pinned: indices of documents that keep their positions as their ranks. The others are
                planned over the ranks that remain, as if the pinned ones did not exist.
            tiers: n integers. Pins aside, no document ranks above one of a lower tier.

        Returns:
            The rankings and their probabilities, with a status that says if they are fair.
        """
        values = read_utilities(utilities)
        n = len(values)
        columns = read_groups(groups, n) if self.needs_groups or groups is not None else {}
        attention, seen = self._attention[n]
        tier_numbers = read_tiers(tiers, n)
        if pinned is None or not len(pinned):
            plan = self._plan(values, columns, shares, attention, seen, tier_numbers)
            plan.tiers = tier_numbers
        else:
            plan = self._plan_around(read_pins(pinned, n), values, columns, shares, tier_numbers)
        if not self.page_limit.most:
            return plan
        is_pinned = read_pins(() if pinned is None else pinned, n)
        limited, most = self.page_limit.groups(columns), self.page_limit.most
        return LimitedPlan(plan, limited, is_pinned, tier_of_each(tier_numbers, n), most)

    def _plan_around(
        self,
        is_pinned: NDArray[np.bool_],
        utilities: Floats,
        columns: Columns,
        shares: GivenShares | None,
        tiers: Indices,
    ) -> PinnedPlan:
        self._check(np.where(is_pinned, 0.0, utilities))  # while an error can name the right index
        free = np.flatnonzero(~is_pinned)
        indices = free.tolist()
        columns = {name: [column[at] for at in indices] for name, column in columns.items()}
        tiers = tiers[free] if len(tiers) else tiers
        attention, _ = self._attention[len(utilities)]
        left = attention[free]
        plan = self._plan(utilities[free], columns, shares, left, left[left > 0], tiers)
        plan.tiers = tiers
        return PinnedPlan(plan, is_pinned, utilities, attention)

    def is_quick(self, groups: Mapping[str, Sequence[GroupValue]], n: int) -> bool:
        """Whether `solve` should take a few milliseconds at most. Asking takes microseconds."""
        return n <= 2000

    def _plan(
        self,
        utilities: Floats,
        columns: Columns,
        shares: GivenShares | None,
        attention: Floats,
        seen: Floats,
        tiers: Indices,
    ) -> RankingDistribution:
        """Plan a window with no pins. `seen` is the attention of the ranks that have some."""
        return sorted_plan(utilities, attention, tiers)

    def _check(self, utilities: Floats) -> None:
        """Refuse utilities that the policy cannot rank. A plain sort takes any."""
