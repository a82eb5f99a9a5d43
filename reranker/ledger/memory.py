"""A ledger whose books are in this process's memory."""

import threading
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from indexer.errors import EvenrankError
from reranker.core.distribution import Indices
from reranker.core.policy import Attention, Depth
from reranker.fairness import FairExposure
from reranker.fairness.inputs import AttentionBySize, Groups
from reranker.fairness.shares import GivenShares
from reranker.ledger.pricing import PricedOrder, Pricing
from reranker.ledger.stores.contract import DAY, FORGOTTEN

if TYPE_CHECKING:
    import pandas as pd

# Books fade once in this many seconds, so a run that is shorter gives the same result each time.
FADE_SECONDS = 3600.0

_LOCK = threading.Lock()  # shared by all ledgers, since one that held a lock could not be copied


class ExposureLedger:
    """Fair exposure over all searches together, where `FairExposure` is fair in each one.

    The ledger books what each group is due from every search, and what it received. A group in
    debt gets a price, and documents are sorted by utility plus price. So debts are paid in the
    searches where that costs least, and a single search may be uneven.

    Args:
        constraint: what a group is due from a search. "demographic_parity": its part of the
            documents. "disparate_treatment": its part of the utility. "disparate_impact": the
            same, counting expected clicks and not exposure. "individual": as treatment, with an
            account for each document.
        depth, attention, shares, intersect: as in `FairExposure`.
        tolerance: each group must receive at least 1 - tolerance of its due.
        protected: only these groups are raised, and none is held down.
        max_cost: no search gives up more than this share of its best utility.
        half_life_days: what was booked this long ago counts half.
    """

    def __init__(
        self,
        constraint: str = "demographic_parity",
        *,
        depth: Depth = "auto",
        attention: Attention = None,
        tolerance: float = 0.0,
        protected: Iterable[Any] | None = None,
        shares: GivenShares | None = None,
        intersect: bool = False,
        max_cost: float | None = None,
        half_life_days: float = 7.0,
    ) -> None:
        if constraint == "fa_ir":
            raise EvenrankError(
                "fa_ir tests each ranking by itself, so it has no traffic scope. "
                "Use demographic_parity with protected, or the query scope."
            )
        # The options mean what they do in one search, so that policy checks them.
        terms = FairExposure(
            constraint,
            tolerance=tolerance,
            protected=protected,
            shares=shares,
            intersect=intersect,
            max_cost=max_cost,
        )
        if not (isinstance(half_life_days, int | float) and half_life_days > 0):
            raise EvenrankError(f"half_life_days must be above 0; got {half_life_days!r}.")
        self.pricing = Pricing(terms, AttentionBySize(attention, depth), shares)
        self.constraint, self.tolerance = constraint, terms.tolerance
        self.needs_relevance, self.needs_groups = terms.needs_relevance, terms.needs_groups
        self.needs_ids, self.protected_names = self.pricing.needs_ids, terms.protected_names
        self.half_life_days = half_life_days
        self._accounts = self.pricing.new_accounts()
        self._balances = np.zeros((1, 2))  # by account number: due, received
        self._faded_at = time.time()

    def __repr__(self) -> str:
        return f"ExposureLedger({self.constraint!r}, tolerance={self.tolerance:g})"

    def rank(
        self,
        utilities: ArrayLike,
        groups: Groups = None,
        shares: GivenShares | None = None,
        *,
        pinned: Sequence[int] = (),
        tiers: Sequence[int] | None = None,
        ids: Sequence[Any] | None = None,
    ) -> Indices:
        """Order one search's documents, and book that order as shown.

        Args:
            utilities: shape (n,).
            groups: n values, or a mapping from each attribute to n values. A document of unknown
                group (None) keeps the rank that sorting gives it.
            shares: replaces the ledger's own, for this search.
            pinned: indices of documents that keep their positions. They are not booked.
            tiers: n integers. A document never passes one of a lower tier.
            ids: for "individual", n ids that stay the same from search to search.

        Returns:
            Document indices, best first.
        """
        return self.solve(utilities, groups, shares, pinned=pinned, tiers=tiers, ids=ids).order

    def solve(
        self,
        utilities: ArrayLike,
        groups: Groups = None,
        shares: GivenShares | None = None,
        *,
        pinned: Sequence[int] = (),
        tiers: Sequence[int] | None = None,
        ids: Sequence[Any] | None = None,
    ) -> PricedOrder:
        """As `rank`, but return a plan with the `order`, its `status` and its `prices`."""
        pricing = self.pricing
        with _LOCK:
            self._fade_with_the_clock()
            claims = pricing.claims(self._accounts, utilities, groups, shares, pinned, tiers, ids)
            self._make_room()
            balances = self._balances.take(claims.numbers, axis=0)
            plan = pricing.order(claims, balances)
            self._balances[claims.numbers] = balances + pricing.entries(plan, 0, len(plan.order))
        return plan

    def balances(self) -> "pd.DataFrame":
        """The exposure that each group is `due` and has `received`, largest debt first.

        The index is the group, or (attribute, group) if there are several attributes. Under
        disparate impact, both columns count expected clicks.
        """
        import pandas as pd

        with _LOCK:
            self._fade_with_the_clock()
            accounts = self._accounts
            table = pd.DataFrame(self._balances[: len(accounts)], columns=["due", "received"])
            table["attribute"] = accounts.attributes[: len(table)]
            table["group"] = accounts.labels[: len(table)]
        table = table[table["group"] != ""].infer_objects()
        table = table.iloc[np.argsort(table["received"] - table["due"], kind="stable")]
        index = ["attribute", "group"] if table["attribute"].nunique() > 1 else ["group"]
        return table.set_index(index)[["due", "received"]]

    def fade(self, days: float) -> None:
        """Let time pass, in a simulation. Real time passes by itself."""
        if not days >= 0:
            raise EvenrankError(f"days must not be negative; got {days!r}.")
        with _LOCK:
            self._fade(days)

    def _fade_with_the_clock(self) -> None:
        now = time.time()
        if now - self._faded_at >= FADE_SECONDS:
            self._fade((now - self._faded_at) / DAY)
            self._faded_at = now

    def _fade(self, days: float) -> None:
        self._balances *= 0.5 ** (days / self.half_life_days)
        kept = np.flatnonzero(self._balances.sum(axis=1) >= FORGOTTEN)
        if 2 * len(kept) < len(self._accounts):  # numbering them again is slow, so wait for many
            self._accounts = self._accounts.only(kept.tolist())
            self._balances = self._balances[np.append(0, kept)]

    def _make_room(self) -> None:
        lacking = len(self._accounts) - len(self._balances)
        if lacking > 0:
            more = np.zeros((lacking + len(self._balances) // 4, 2))
            self._balances = np.concatenate([self._balances, more])
