"""The geometry of the report's charts. Positions are percentages, so charts fit any width."""

from dataclasses import dataclass
from math import ceil, floor
from typing import Any

import numpy as np
import pandas as pd

from reranker.audit.result import Result

MAX_GROUPS_CHARTED = 24


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    step: float

    @classmethod
    def around(cls, values: Any, least_span: float) -> "Axis":
        """Round ends and about five ticks, covering every value that is defined."""
        low, high = float(np.nanmin(values)), float(np.nanmax(values))
        margin = max(least_span - (high - low), 0) / 2
        low, high = max(low - margin, 0), high + margin
        power = 10.0 ** floor(np.log10((high - low) / 5))
        step = next(m * power for m in (1, 2, 5, 10) if (high - low) / (m * power) <= 5 + 1e-9)
        return cls(floor(low / step + 1e-9) * step, ceil(high / step - 1e-9) * step, step)

    @property
    def ticks(self) -> list[float]:
        count = round((self.high - self.low) / self.step)
        return [round(self.low + self.step * n, 9) for n in range(count + 1)]

    def x(self, value: float) -> float:
        return round(100 * min(max((value - self.low) / (self.high - self.low), 0), 1), 2)

    def y(self, value: float) -> float:
        return round(100 - self.x(value), 2)


def compared_stages(result: Result) -> list[str]:
    """Before and after, or the only stage."""
    if result.real and result.what_ifs:
        return [result.real, result.what_ifs[-1]]
    return list(dict.fromkeys([result.stages[0], result.stages[-1]]))


def charted_groups(result: Result, attribute: str) -> list[str]:
    """From the most exposed to the least. Of too many, the best one and the worst ones."""
    ratios = result.groups(compared_stages(result)[0], attribute)["within_query_ratio"]
    names = list(ratios.dropna().sort_values(ascending=False, kind="stable").index)
    if len(names) > MAX_GROUPS_CHARTED:
        names = [names[0], *names[1 - MAX_GROUPS_CHARTED :]]
    return [*names, *ratios.index[ratios.isna()]][:MAX_GROUPS_CHARTED]


def rank_chart(result: Result, attribute: str) -> dict[str, Any] | None:
    """Each group's share of each rank, as a multiple of its share of all results."""
    names = charted_groups(result, attribute)
    ranks = result.by_rank[result.by_rank["attribute"] == attribute]
    ranks = ranks[ranks["group"].isin(names)]
    if ranks.empty:
        return None
    count = int(ranks["rank"].max()) + 1
    by_place = ranks.set_index(["group", "stage", "rank"])["share"].to_dict()
    shares = result.groups(attribute=attribute)["share"]
    rows = []
    for name in names:
        panels = [
            [by_place.get((name, stage, rank), 0.0) for rank in range(count)]
            for stage in compared_stages(result)
        ]
        if shares[name] > 0:
            # Each row has its own scale, or a small group's bars would be too low to read.
            axis = Axis.around([0, max(np.max(panels), min(1.25 * shares[name], 1))], 0.01)
            rows.append({"group": name, "share": shares[name], "axis": axis, "panels": panels})
    labelled = range(1, count + 1) if count <= 10 else [1, *range(5, count + 1, 5)]
    return {"count": count, "labelled": labelled, "rows": rows}


def concentration_chart(result: Result, attribute: str) -> dict[str, Any] | None:
    """Lorenz curves: the share of the exposure that the most seen share of the groups holds."""
    steps = np.linspace(0, 1, 101)

    def curve(values: "pd.Series[float]") -> str:
        held = np.append(0, np.sort(values.to_numpy())[::-1].cumsum())
        shares = np.interp(steps, np.linspace(0, 1, len(held)), held / held[-1])
        return " ".join(
            f"{100 * x:.0f},{100 - 100 * y:.1f}" for x, y in zip(steps, shares, strict=True)
        )

    by_stage = [result.groups(stage, attribute) for stage in compared_stages(result)]
    by_stage = [groups[groups["count"] > 0] for groups in by_stage]
    if not all(groups["received"].any() for groups in by_stage):
        return None
    received = [curve(groups["received"]) for groups in by_stage]
    return {"axis": Axis(0, 1, 0.2), "received": received, "due": curve(by_stage[0]["due"])}


def tradeoff_chart(result: Result) -> dict[str, Any] | None:
    """A point for each stage: fairness across, relevance up."""
    overall = result.overall.dropna(subset=["ndcg", "exposure_ratio"])
    if len(overall) < 2 or result.crowded:
        return None
    lowest = np.nanmin(overall[["exposure_ratio", "exposure_ratio_low"]].to_numpy())
    x = Axis.around([lowest - 0.05, 0.7, 1], 0)
    y = Axis.around(overall[["ndcg", "ndcg_low", "ndcg_high"]].to_numpy(), 0.1)
    if y.high > 1:
        y = Axis(y.low, 1, y.step)
    return {"x": x, "y": y, "points": overall.reset_index().to_dict("records")}


def timeline_chart(result: Result) -> dict[str, Any] | None:
    if result.timeline is None:
        return None
    rows = result.timeline[result.timeline["attribute"] == result.attribute].dropna()
    if rows.empty:
        return None
    width = pd.Timedelta(seconds=int(rows["seconds"].iloc[0]))
    start, end = rows["start"].min(), rows["start"].max() + width
    rows = rows.assign(x=(100 * ((rows["start"] + width / 2 - start) / (end - start))).round(2))
    panels = []
    for name in charted_groups(result, result.attribute):
        points = rows[rows["group"] == name]
        if len(points):
            highest = points[["promised", "delivered"]].to_numpy().max()
            axis = Axis.around([0, min(highest * 1.05, 1)], 0.01)
            panels.append({"group": name, "axis": axis, "points": points.to_dict("records")})
    form = "%d %b %Y" if width >= pd.Timedelta(days=1) else "%d %b %H:%M"
    return {"panels": panels, "start": start.strftime(form), "end": end.strftime(form)}
