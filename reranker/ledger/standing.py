"""Who is owed most, and totals whose size does not grow with the number of groups."""

import heapq
import time
from collections.abc import Sequence

import msgspec

from reranker.core.groups import JOINER
from reranker.ledger.arithmetic import BEHIND_PART, BEHIND_PLACES
from reranker.ledger.pricing import Pricing
from reranker.ledger.shared import SEPARATOR
from reranker.ledger.stores.contract import Store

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
    owed_most: list[Debt] = []


async def read_standing(
    store: Store, book: str, pricing: Pricing, groups: Sequence[str]
) -> Standing:
    """Read a book's accounts in the attributes `groups`, letting other work run between chunks."""
    standing, terms = Standing(), pricing.terms
    in_use = pricing.attributes(groups)  # earlier settings may have left others, which only fade
    much = BEHIND_PLACES * pricing.first_place
    async for chunk in store.scan(book, time.time()):
        debts = []
        for name, due, received in chunk:
            attribute, _, group = name.partition(SEPARATOR)
            if attribute not in in_use or not group:  # documents of unknown group have no name
                continue
            standing.accounts += 1
            standing.due += due
            owed = (1 - terms.tolerance) * due - received
            if terms.protected and terms.protected.isdisjoint([group, *group.split(JOINER)]):
                continue
            if owed > 0:
                standing.owed += owed
                standing.behind += owed > max(much, BEHIND_PART * due)
                debts.append(Debt(attribute, group, due, received, owed))
        standing.owed_most = heapq.nlargest(
            LISTED, [*standing.owed_most, *debts], key=lambda debt: debt.owed
        )
    return standing
