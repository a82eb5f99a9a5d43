"""The exposure that a log promised each group, and what it delivered, over time."""

import numpy as np
import pandas as pd

from reranker.audit.measures.batch import Batch, GroupMembers, sums
from reranker.core.measures import Floats, Ints

# In seconds, from a minute to about a year. Each divides the next, so periods merge exactly.
MINUTE, HOUR, DAY = 60, 3600, 86400
WIDTHS = [MINUTE, 10 * MINUTE, HOUR, 6 * HOUR, DAY, 7 * DAY, 28 * DAY, 364 * DAY]
MAX_PERIODS = 48
MAX_GROUPS_FOLLOWED = 50
KNOWN = ""  # stands for all results of known group; no group has an empty name


class Timeline:
    def __init__(self) -> None:
        self._width = WIDTHS[0]
        self._sums: dict[str, pd.DataFrame] = {}  # by attribute

    def add(self, batch: Batch, seconds: Ints, promised: Floats, delivered: Floats) -> None:
        """`seconds` has each search's time; the exposures have an entry for each row."""
        known = [frame["start"].to_numpy() for frame in self._sums.values()]
        span = np.ptp(np.concatenate([seconds, *known]))
        self._width = next(
            (w for w in WIDTHS if span < w * MAX_PERIODS and w >= self._width), WIDTHS[-1]
        )
        for attribute, members in batch.attributes.items():
            if len(members.names) > MAX_GROUPS_FOLLOWED:
                self._sums.pop(attribute, None)
                continue
            fresh = self._by_period(batch, members, seconds, promised, delivered)
            self._sums[attribute] = self._merged(pd.concat([self._sums.get(attribute), fresh]))

    def shares(self) -> pd.DataFrame | None:
        """A row for each attribute, period and group, with shares of the known exposure."""
        parts = []
        for attribute, frame in self._sums.items():
            frame = self._merged(frame)
            known = frame[frame["group"] == KNOWN].set_index("start")
            rows = frame[frame["group"] != KNOWN].reset_index(drop=True)
            totals = known.loc[rows["start"]].reset_index(drop=True)
            columns = {
                "attribute": attribute,
                "start": pd.to_datetime(rows["start"], unit="s", utc=True),
                "seconds": self._width,
                "group": rows["group"],
                "searches": totals["searches"],
                "promised": rows["promised"] / totals["promised"],
                "delivered": rows["delivered"] / totals["delivered"],
            }
            parts.append(pd.DataFrame(columns))
        return pd.concat(parts, ignore_index=True) if parts else None

    def _merged(self, frame: pd.DataFrame) -> pd.DataFrame:
        """One row for each group and period, at the present width."""
        frame = frame.assign(start=frame["start"] - frame["start"] % self._width)
        return frame.groupby(["start", "group"], as_index=False).sum()

    def _by_period(
        self,
        batch: Batch,
        members: GroupMembers,
        seconds: Ints,
        promised: Floats,
        delivered: Floats,
    ) -> pd.DataFrame:
        starts, periods = np.unique(seconds - seconds % self._width, return_inverse=True)
        names = [*members.names, KNOWN]
        rows, groups = members.of()
        known = np.flatnonzero(members.known)
        rows = np.append(rows, known)
        groups = np.append(groups, np.full(len(known), len(names) - 1))
        slots, size = periods[batch.lists[rows]] * len(names) + groups, len(starts) * len(names)
        columns = {
            "start": starts.repeat(len(names)),
            "group": names * len(starts),
            "searches": np.bincount(periods, batch.counted).astype(np.int64).repeat(len(names)),
            "promised": sums(slots, promised[rows], size),
            "delivered": sums(slots, delivered[rows], size),
        }
        return pd.DataFrame(columns)


def overall_shares(timeline: pd.DataFrame) -> pd.DataFrame:
    """Each group's promised and delivered share over the whole log, weighted by searches."""
    rows, shares = timeline.dropna(), ["promised", "delivered"]
    searches = rows.drop_duplicates(["attribute", "start"]).groupby("attribute")["searches"].sum()
    weights = rows["searches"] / searches[rows["attribute"]].to_numpy()
    weighted = rows[shares].mul(weights, axis=0)
    return weighted.groupby([rows["attribute"], rows["group"]]).sum().reset_index()
