"""How exposure is spread over many groups, such as sellers, where one ratio says too little."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

MANY_GROUPS = 50
# Exposure is counted in first places. With less due than this, a shortfall is mostly chance.
MIN_DUE = 10
SHORT = 0.75  # of its due


@dataclass(frozen=True)
class Concentration:
    groups: int  # with any result
    top_tenth_share: float  # of the exposure, held by the tenth of the groups that get most
    top_tenth_due: float  # the share that those same groups are due
    gini: float  # 0 if every group gets the same exposure, and near 1 if one gets it all
    never_seen: int
    under_due: int
    judged: int  # due at least `MIN_DUE`
    short: int  # of those, the ones that get under `SHORT` of it

    @classmethod
    def of(cls, groups: pd.DataFrame) -> "Concentration":
        """From rows of `by_group`."""
        groups = groups[groups["count"] > 0].sort_values(["received", "due"])
        received, due = groups["received"].to_numpy(), groups["due"].to_numpy()
        count, total = len(received), received.sum() or np.nan
        tenth = slice(-max(count // 10, 1), None)
        return cls(
            groups=count,
            top_tenth_share=float(received[tenth].sum() / total),
            top_tenth_due=float(due[tenth].sum() / (due.sum() or np.nan)),
            gini=float((2 * np.arange(count) + 1 - count) @ received / (count * total)),
            never_seen=int((received == 0).sum()),
            under_due=int((received < due - 1e-6).sum()),
            judged=int((due >= MIN_DUE).sum()),
            short=int(((due >= MIN_DUE) & (received < SHORT * due)).sum()),
        )


def losers(groups: pd.DataFrame, count: int) -> pd.DataFrame:
    """The rows of `by_group` that fall furthest below their due."""
    lost = groups["due"] - groups["received"]
    return groups.loc[lost[lost > 1e-6].nlargest(count).index]
