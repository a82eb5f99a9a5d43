"""Every new listing gets a start: a number of first pages, before it has to earn them.

Each new listing has an account, whose price holds how far through its start it is. So does each
seller of one, for the places that its listings were given lately.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from reranker.core.distribution import Floats, Indices
from reranker.ledger.accounts import Accounts
from reranker.ledger.learning import DUE, LOWEST, PRICE, RECEIVED

LISTINGS, STARTS = "+listings", "+starts"  # in place of an attribute
# A listing's `due` only says that it reached a window lately. It fades, and is topped up.
TOP_UP_UNDER, LATELY = 0.5, 0.25


def is_waiting(progress: Any, impressions: int) -> Any:
    return progress < 1 - 0.5 / impressions


class Newcomers:
    """The new listings of one window. `numbers` holds their accounts, and then their sellers'."""

    def __init__(
        self,
        accounts: Accounts,
        documents: Sequence[int],
        ids: Sequence[Any],
        sellers: Indices,
        impressions: int,
    ) -> None:
        self._documents, self._impressions = np.array(documents, np.int64), impressions
        listings = accounts.number_ids(LISTINGS, [str(ids[document]) for document in documents])
        keys = [accounts.keys[number] for number in sellers[self._documents].tolist()]
        rows = {key: row for row, key in enumerate(dict.fromkeys(keys), len(documents))}
        self._seller_rows = np.array([rows[key] for key in keys], np.int64)
        self.numbers = np.concatenate([listings, accounts.number_ids(STARTS, [*rows])])

    def queue(self, balances: Floats, start: Indices, depth: int) -> Indices:
        """The documents that wait for a place, nearest to the page first.

        But a listing waits behind others while its seller has had more places for other listings,
        so relisting takes only the places that nobody else is waiting for.
        """
        ranks = np.argsort(start)[self._documents]
        progress = balances[: len(ranks), PRICE]
        for_others = balances[self._seller_rows, RECEIVED] - progress * self._impressions
        waits = is_waiting(progress, self._impressions) & (ranks >= depth)
        in_turn = np.lexsort((ranks, np.maximum(for_others, 0.5)))
        return np.asarray(self._documents[in_turn[waits[in_turn]]])

    def entries(self, balances: Floats, shown: Indices, lifted: int | None) -> Floats:
        """For a page that showed these documents."""
        count, entries = len(self._documents), np.zeros((len(self.numbers), LOWEST + 1))
        is_shown = (self._documents[:, None] == shown).any(axis=1)
        waits = is_waiting(balances[:count, PRICE], self._impressions)
        entries[:count, DUE] = balances[:count, DUE] < TOP_UP_UNDER
        entries[:count, PRICE] = (is_shown & waits) / self._impressions
        entries[self._seller_rows[is_shown & (self._documents == lifted)], RECEIVED] = 1.0
        return entries
