"""Plans that are made from another plan: around pins, and under `max_per_page`."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from indexer.errors import EvenrankError
from reranker.core.distribution import (
    Drawn,
    Floats,
    Indices,
    RankingDistribution,
    Status,
    exposure_of,
)
from reranker.fairness.inputs import read_count
from reranker.fairness.membership import Membership
from reranker.fairness.solver.limits import Flags, spread

NO_GROUPS = np.zeros((0, 0), np.int64)


class DerivedPlan(RankingDistribution):
    """Takes from `inner` whatever it does not change, and only when asked, as that may be slow."""

    def __init__(self, inner: RankingDistribution, utilities: Floats, attention: Floats) -> None:
        self.inner, self.utilities, self.attention = inner, utilities, attention
        self.missing_groups, self.left_to_traffic = inner.missing_groups, inner.left_to_traffic
        self.optimal = inner.optimal

    @cached_property
    def status(self) -> Status:  # type: ignore[override]
        return self.inner.status

    @cached_property
    def reason(self) -> str | None:  # type: ignore[override]
        return self.inner.reason

    @cached_property
    def shortfall(self) -> float:  # type: ignore[override]
        return self.inner.shortfall

    @cached_property
    def weights(self) -> Floats:
        return self.inner.weights


class PinnedPlan(DerivedPlan):
    """A plan for the documents that are not pinned, with the pinned ones put back in their places.

    Args:
        inner: ranks the other documents, over the ranks that the pins leave.
        is_pinned, utilities, attention: one entry each for the whole window.
    """

    def __init__(
        self, inner: RankingDistribution, is_pinned: Flags, utilities: Floats, attention: Floats
    ) -> None:
        super().__init__(inner, utilities, attention)
        self._free = np.flatnonzero(~is_pinned)

    def at(self, point: float) -> Drawn:
        drawn = self.inner.at(point)
        return drawn._replace(order=self._with_pins(drawn.order))

    def without_pins(self, order: Indices) -> Indices:
        """An order of the whole window, as `inner` numbers its documents and ranks."""
        return np.searchsorted(self._free, order[self._free])

    @cached_property
    def rankings(self) -> Indices:
        return self._with_pins(self.inner.rankings)

    @cached_property
    def exposure(self) -> Floats:
        return self._exposure_with_pins(self.inner.exposure)

    def promise(self, order: Indices) -> Floats:
        return self._exposure_with_pins(self.inner.promise(self.without_pins(order)))

    @property
    def cost_of_fairness(self) -> float:
        return self.inner.cost_of_fairness

    def cost_of(self, order: Indices) -> float:
        return self.inner.cost_of(self.without_pins(order))

    def without_turns(self, ranks: float = np.inf) -> tuple[Indices, Floats, Indices | None]:
        rankings, weights, ties = self.inner.without_turns(int(self._free.searchsorted(ranks)))
        return self._with_pins(rankings), weights, None if ties is None else self._with_pins(ties)

    def _exposure_with_pins(self, free_exposure: Floats) -> Floats:
        exposure = self.attention.copy()
        exposure[self._free] = free_exposure
        return exposure

    def _with_pins(self, rows: Indices) -> Indices:
        whole = np.empty((*rows.shape[:-1], len(self.utilities)), np.int64)
        whole[...] = np.arange(len(self.utilities))
        whole[..., self._free] = self._free[rows]
        return whole


class PageLimit:
    """`max_per_page`. It counts the groups of the first attribute; 0 stands for no limit."""

    def __init__(self, most: Any) -> None:
        self.most = read_count("max_per_page", most)
        self._membership = Membership(frozenset(), intersect=False)

    def groups(self, columns: Mapping[str, Sequence[Any]]) -> Indices:
        """The groups that are limited, as `spread` takes them."""
        if not self.most:
            return NO_GROUPS
        if not columns:
            raise EvenrankError("max_per_page needs each document's group.")
        name, values = next(iter(columns.items()))
        codes, book = self._membership.encode({name: list(values)})[name]
        return np.where(codes == book.unknown, 0, codes).reshape(-1, len(values) or 1)


class LimitedPlan(DerivedPlan):
    """Every ranking of `inner`, with no more than `most` of a group on a page."""

    def __init__(
        self, inner: RankingDistribution, groups: Indices, pinned: Flags, tiers: Indices, most: int
    ) -> None:
        super().__init__(inner, inner.utilities, inner.attention)
        self._page = int(np.count_nonzero(inner.attention))
        self._terms = groups, pinned, tiers, self._page, most
        self.optimal = False

    def at(self, point: float) -> Drawn:
        drawn = self.inner.at(point)
        order = spread(drawn.order, *self._terms)
        if self._spoils(drawn.status, [drawn.order], [order]):
            return drawn._replace(order=order, status="closest", reason="max_per_page")
        return drawn._replace(order=order)

    @cached_property
    def rankings(self) -> Indices:
        return np.array([spread(ranking, *self._terms) for ranking in self.inner.rankings])

    @cached_property
    def status(self) -> Status:  # type: ignore[override]
        return "closest" if self.reason == "max_per_page" else self.inner.status

    @cached_property
    def reason(self) -> str | None:  # type: ignore[override]
        is_spoilt = self._spoils(self.inner.status, self.inner.rankings, self.rankings)
        return "max_per_page" if is_spoilt else self.inner.reason

    @cached_property
    def exposure(self) -> Floats:
        return exposure_of(self.rankings, self.weights, self.attention.copy())

    def promise(self, order: Indices) -> Floats:
        return exposure_of(order[None], np.ones(1), self.attention.copy())

    @property
    def cost_of_fairness(self) -> float:
        return float(self.weights @ [self.cost_of(ranking) for ranking in self.rankings])

    def cost_of(self, order: Indices) -> float:
        return self.inner.cost_of(order)

    def without_turns(self, ranks: float = np.inf) -> tuple[Indices, Floats, Indices | None]:
        return self.rankings, self.weights, None

    def _spoils(
        self,
        status: Status,
        planned: Sequence[Indices] | Indices,
        shown: Sequence[Indices] | Indices,
    ) -> bool:
        """Whether the limit changed a first page that the constraint had approved."""
        pages = np.array([planned, shown])[..., : self._page]
        return status in ("fair", "already_fair") and bool((pages[0] != pages[1]).any())
