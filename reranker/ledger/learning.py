"""What an account holds, and how a page moves its price.

A price is a multiplier of the fairness linear program, found by dual descent: it rises while a
group gets less than its target, and falls while it gets more. So a price stays up with no debt to
hold it, and a surplus buys no later neglect.
"""

from reranker.core.distribution import Floats, Indices
from reranker.core.kernels import kernel

# The columns of a table of balances. TAUGHT is the part of DUE that the price has learned from.
DUE, RECEIVED, TAUGHT, PRICE = range(4)
COLUMNS = 4
# An entry adds to those columns, and has one more: the least that the price may become.
LOWEST = 4
HIGHEST_PRICE = 1.0

# A group in debt aims higher, by this many times the part of its due that it lacks. The limit
# bounds what anyone can gain by running up a debt.
CATCH_UP, MAX_AIM = 20.0, 2.0
# Where prices can be negative, the groups that are ahead give way too, so less is needed. A head
# start keeps the first few pages from swinging from one group to the other.
TWO_SIDED_CATCH_UP, LEAST_AIM, HEAD_START = 5.0, 0.5, 30.0
# A group is behind when its debt is over this many first places, and over this part of its due.
BEHIND_PLACES, BEHIND_PART = 10.0, 0.1


@kernel()
def learn(entries: Floats, balances: Floats, targets: Floats, steps: Floats, unit: float) -> None:
    """Fill in each change of price. A group that the page could not have paid has no TAUGHT.

    `targets` is the part of its due that each account must receive. `unit` is a first place.
    """
    for account, entry in enumerate(entries):
        if entry[TAUGHT] > 0 or entry[DUE] == 0:
            due, target = balances[account, DUE] / unit, targets[account]
            debt = target * due - balances[account, RECEIVED] / unit
            if entry[LOWEST] < 0:
                aim = max(LEAST_AIM, 1 + TWO_SIDED_CATCH_UP * debt / (HEAD_START + due))
            else:
                aim = max(1.0, 1 + CATCH_UP * debt / (1 + due))
            aim = min(aim, MAX_AIM)
            entry[PRICE] = steps[account] * (aim * target * entry[DUE] - entry[RECEIVED]) / unit


@kernel()
def furthest_behind(balances: Floats, targets: Floats, unit: float) -> float:
    """The largest part of its due that an account lacks, among those that are behind; or 0."""
    furthest = 0.0
    for account, target in enumerate(targets):
        due = balances[account, DUE]
        debt = target * due - balances[account, RECEIVED]
        if debt > max(BEHIND_PLACES * unit, BEHIND_PART * due):
            furthest = max(furthest, debt / due)
    return furthest


@kernel()
def add_entries(books: Floats, numbers: Indices, entries: Floats) -> None:
    """Book a page to these rows of `books`. Each store does the same in its own language."""
    for row, number in enumerate(numbers):
        for column in range(COLUMNS):
            books[number, column] += entries[row, column]
        books[number, PRICE] = min(max(books[number, PRICE], entries[row, LOWEST]), HIGHEST_PRICE)
