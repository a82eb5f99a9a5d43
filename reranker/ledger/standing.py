"""Who is owed most, and totals whose size does not grow with the number of groups."""

import heapq
from collections.abc import Iterable, Sequence

import msgspec

from indexer.basics.groups import group_key
from reranker.core.groups import JOINER
from reranker.fairness import FairExposure
from reranker.ledger.learning import BEHIND_PART, BEHIND_PLACES
from reranker.ledger.newcomers import LATELY, LISTINGS, is_waiting
from reranker.ledger.shared import SEPARATOR, stored_names
from reranker.ledger.stores.contract import Balance

LISTED = 100


class Debt(msgspec.Struct):
    attribute: str
    group: str
    due: float
    received: float
    owed: float  # what the constraint still requires


class Standing(msgspec.Struct):
    accounts: int = 0
    behind: int = 0  # accounts that are owed much, both in all and for their size
    due: float = 0.0
    owed: float = 0.0
    newcomers_waiting: int = 0
    owed_most: list[Debt] = []


class Reading:
    """How to read one set of books.

    Args:
        attributes: those in use. Earlier settings may have left others, which only fade.
        first_place: what the accounts count for a first place.
        impressions: those of a newcomer's start, if there are any.
    """

    def __init__(
        self,
        policy: FairExposure,
        attributes: Sequence[str],
        first_place: float = 1.0,
        impressions: int | None = None,
    ) -> None:
        self._policy, self._attributes, self._impressions = policy, attributes, impressions
        self._much = BEHIND_PLACES * first_place

    def names_of(self, group: str) -> list[str]:
        """The accounts that a group may have, however it is spelt."""
        key = group if not self._policy.needs_groups else str(group_key(group))
        return stored_names([(attribute, key, group) for attribute in self._attributes])

    def add(self, standing: Standing, balances: Iterable[Balance], lists_all: bool = False) -> None:
        debts, protected = [], self._policy.protected
        for name, label, due, received, price in balances:
            attribute, _, key = name.partition(SEPARATOR)
            if attribute == LISTINGS and self._impressions:
                standing.newcomers_waiting += due >= LATELY and is_waiting(price, self._impressions)
            if attribute not in self._attributes or not key:  # the unknown group has no key
                continue
            owed = max(0.0, (1 - self._policy.tolerance) * due - received)
            if protected and protected.isdisjoint([key, *key.split(JOINER)]):
                owed = 0.0
            standing.accounts += 1
            standing.due += due
            standing.owed += owed
            standing.behind += owed > max(self._much, BEHIND_PART * due)
            if owed or lists_all:
                debts.append(Debt(attribute, label or key, due, received, owed))
        debts += standing.owed_most
        standing.owed_most = heapq.nlargest(LISTED, debts, key=lambda debt: debt.owed)
