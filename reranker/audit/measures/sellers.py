"""How exposure is spread over many groups, such as sellers, where one ratio says too little."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from reranker.audit.arrays import part_of, sums
from reranker.audit.measures.rates import MIN_DUE, GroupRates
from reranker.core.measures import Floats

SHUFFLES = 8


@dataclass(frozen=True)
class Concentration:
    groups: int  # with any result
    top_tenth_share: float  # of the exposure, held by the tenth of the groups that get most
    top_tenth_due: float  # the share that those same groups are due
    gini: float  # 0 if every group gets the same exposure, and near 1 if one gets it all
    never_seen: int
    under_due: int
    judged: int  # due at least `MIN_DUE`
    short: int  # of those, the ones that get under the line
    short_by_chance: float  # how many would, if a document's ranks owed nothing to its group

    @classmethod
    def of(cls, rates: GroupRates, line: float) -> "Concentration":
        present = rates.counts[: rates.size] > 0
        received, due = (
            rates.total(name)[: rates.size][present] for name in ("received", rates.due)
        )
        order = np.lexsort((due, received))
        received, due = received[order], due[order]
        count, total = len(received), received.sum() or np.nan
        tenth = slice(-max(count // 10, 1), None)
        short = int(is_short(rates, line).sum())
        return cls(
            groups=count,
            top_tenth_share=float(received[tenth].sum() / total),
            top_tenth_due=float(due[tenth].sum() / (due.sum() or np.nan)),
            gini=float((2 * np.arange(count) + 1 - count) @ received / (count * total)),
            never_seen=int((received == 0).sum()),
            under_due=int((received < due - 1e-6).sum()),
            judged=int(is_judged(rates).sum()),
            short=short,
            short_by_chance=_short_by_chance(rates, line) if short else np.nan,
        )


def is_judged(rates: GroupRates) -> Any:
    """The groups that are due enough for a shortfall to mean something."""
    return (rates.compared & (rates.total(rates.due) >= MIN_DUE))[: rates.size]


def is_short(rates: GroupRates, line: float, received: Floats | None = None) -> Any:
    received = rates.total("received")[: rates.size] if received is None else received
    return is_judged(rates) & (received < line * rates.total(rates.due)[: rates.size] - 1e-9)


def _short_by_chance(rates: GroupRates, line: float) -> float:
    """Let each document take the fortunes of another that turns up about as often."""
    documents = rates.by_document
    positions, groups, _ = rates.memberships
    got = documents["exposure"][positions]
    results = documents["count"][positions]
    due = results * part_of(rates.total("due exposure"), rates.counts)[groups]
    order = np.random.default_rng(0).permutation(len(due))
    order = order[np.argsort((4 * np.log2(1 + results[order])).astype(np.uint8), kind="stable")]
    fortunes, due, groups = part_of(got, due)[order], due[order], groups[order]
    received = (sums(groups, due * np.roll(fortunes, by + 1), rates.size) for by in range(SHUFFLES))
    return float(np.mean([is_short(rates, line, one).sum() for one in received]))
