"""A ledger whose books are in this process's memory."""

import threading
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from indexer.errors import EvenrankError
from reranker.core.candidates import Candidates
from reranker.core.distribution import Indices
from reranker.core.dues import Dues, check_due
from reranker.core.policy import Attention, Depth
from reranker.fairness import FairExposure
from reranker.fairness.inputs import (
    AttentionBySize,
    Groups,
    read_count,
    read_groups,
    read_pins,
    read_utilities,
)
from reranker.fairness.shares import GivenShares
from reranker.ledger.claims import Terms
from reranker.ledger.learning import COLUMNS, DUE, PRICE, RECEIVED, add_entries
from reranker.ledger.newcomers import LISTINGS, STARTS
from reranker.ledger.pricing import PricedOrder, Pricing
from reranker.ledger.stores.contract import DAY, FORGOTTEN

if TYPE_CHECKING:
    import pandas as pd

# Books fade once in this many seconds, so a run that is shorter gives the same result each time.
FADE_SECONDS = 3600.0

_LOCK = threading.Lock()  # shared by all ledgers, since one that held a lock could not be copied


class ExposureLedger:
    """Fair exposure over all searches together, where `FairExposure` is fair in each one.

    The ledger books what each group is due from every search, and what it received. A group that
    gets too little earns a price, and documents are sorted by utility plus price. So debts are
    paid in the searches where that costs least, and a single search may be uneven.

    Args:
        constraint: what a group is due from a search. "demographic_parity": its part of the
            documents. "disparate_treatment": its part of the utility. "disparate_impact": the
            same, counting expected clicks and not exposure. "individual": as treatment, with an
            account for each document.
        depth, attention, shares, intersect, max_per_page, shares_are_counts: as in `FairExposure`.
        tolerance: each group must receive at least 1 - tolerance of its due.
        protected: only these groups are raised, and none is held down.
        max_cost: no search gives up more than this share of its best utility.
        due: "all_hits", or "best_hit": only a group's best hit makes a claim and is lifted, so
            copies gain nothing. None takes "best_hit" for attributes with over 50 groups.
        newcomers: the number of first pages that each new listing is lifted to.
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
        max_per_page: int | None = None,
        due: Dues = "all_hits",
        newcomers: int | None = None,
        half_life_days: float = 7.0,
        shares_are_counts: bool = False,
    ) -> None:
        if constraint == "fa_ir":
            raise EvenrankError(
                "fa_ir tests each ranking by itself, so it has no traffic scope. "
                "Use demographic_parity with protected, or the query scope."
            )
        # The options mean what they do in one search, so that policy checks them.
        policy = FairExposure(
            "demographic_parity" if constraint == "proportional" else constraint,
            tolerance=tolerance,
            protected=protected,
            shares=shares,
            intersect=intersect,
            max_cost=max_cost,
            max_per_page=max_per_page,
            shares_are_counts=shares_are_counts,
        )
        if not (isinstance(half_life_days, int | float) and half_life_days > 0):
            raise EvenrankError(f"half_life_days must be above 0; got {half_life_days!r}.")
        policy.due, newcomers = check_due(due), read_count("newcomers", newcomers)
        self.terms = Terms(policy, AttentionBySize(attention, depth), newcomers)
        self.constraint, self.tolerance = policy.constraint, policy.tolerance
        self.needs_relevance, self.needs_groups = policy.needs_relevance, policy.needs_groups
        self.needs_ids = self.terms.by_document or bool(newcomers)
        self.protected_names, self.half_life_days = policy.protected_names, half_life_days
        self._accounts = self.terms.new_accounts()
        self._balances = np.zeros((1, COLUMNS))  # by account number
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
        new: Sequence[int] = (),
    ) -> Indices:
        """Order one search's documents, and book that order as shown.

        Args:
            utilities: shape (n,).
            groups: n values, or a mapping from each attribute to n values. A document of unknown
                group (None) keeps the rank that sorting gives it.
            shares: replaces the ledger's own, for this search.
            pinned: indices of documents that keep their positions. They are not booked.
            tiers: n integers. A document never passes one of a lower tier.
            ids: for "individual" and newcomers, n ids that stay the same from search to search.
            new: indices of the documents that were listed lately.

        Returns:
            Document indices, best first.
        """
        plan = self.solve(utilities, groups, shares, pinned=pinned, tiers=tiers, ids=ids, new=new)
        return plan.order

    def solve(
        self,
        utilities: ArrayLike,
        groups: Groups = None,
        shares: GivenShares | None = None,
        *,
        pinned: Sequence[int] = (),
        tiers: Sequence[int] | None = None,
        ids: Sequence[Any] | None = None,
        new: Sequence[int] = (),
    ) -> PricedOrder:
        """As `rank`, but return a plan with the `order`, its `status` and its `prices`."""
        values = read_utilities(utilities)
        n, by_document = len(values), self.terms.by_document
        columns = {} if groups is None and by_document else read_groups(groups, n)
        if ids is not None:
            [ids] = read_groups(ids, n).values()
        elif by_document and len(columns) == 1 and len(set(*columns.values())) == n:
            [ids] = columns.values()  # groups that all differ can serve as ids
        new = read_pins(new, n, "new").nonzero()[0].tolist() if len(new) else ()
        window = Candidates(values, columns, ids=ids, pinned=pinned, tiers=tiers, new=new)
        with _LOCK:
            self._fade_with_the_clock()
            claims = self.terms.claims(self._accounts, window, shares)
            self._make_room()
            pricing = Pricing(self.terms, claims, self._balances.take(claims.numbers, axis=0))
            add_entries(self._balances, claims.numbers, pricing.entries(0, n))
        return pricing.plan

    def balances(self) -> "pd.DataFrame":
        """The exposure that each group is `due` and has `received`, largest debt first.

        The index is the group, or (attribute, group) if there are several attributes. Under
        disparate impact, both columns count expected clicks.
        """
        import pandas as pd

        with _LOCK:
            self._fade_with_the_clock()
            accounts = self._accounts
            sums = self._balances[: len(accounts), [DUE, RECEIVED]]
            table = pd.DataFrame(sums, columns=["due", "received"])
            table["attribute"] = accounts.attributes[: len(table)]
            table["group"] = accounts.labels[: len(table)]
        is_group = (table["group"] != "") & ~table["attribute"].isin([LISTINGS, STARTS])
        table = table[is_group].infer_objects()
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
        self._balances[:, :PRICE] *= 0.5 ** (days / self.half_life_days)
        kept = np.flatnonzero(self._balances[:, DUE] + self._balances[:, RECEIVED] >= FORGOTTEN)
        if 2 * len(kept) < len(self._accounts):  # numbering them again is slow, so wait for many
            self._accounts = self._accounts.only(kept.tolist())
            self._balances = self._balances[np.append(0, kept)]

    def _make_room(self) -> None:
        lacking = len(self._accounts) - len(self._balances)
        if lacking > 0:
            more = np.zeros((lacking + len(self._balances) // 4, COLUMNS))
            self._balances = np.concatenate([self._balances, more])


def warm_up_ledger() -> None:
    """Run every kernel of the ledger once, including those that only some searches need."""
    ledger = ExposureLedger(attention=[1, 1, 0.5], max_cost=0.1, max_per_page=2, newcomers=1)
    for _ in range(3):
        ledger.rank([9, 8, 7, 7, 6, 5], list("aaabbc"), ids=range(6), new=[4])
