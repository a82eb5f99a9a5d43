"""The outcome of an audit, as tables, and the questions that can be put to them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import isnan
from typing import Any

import pandas as pd

from indexer.basics.groups import group_key
from indexer.errors import EvenrankError
from reranker.audit.measures.estimates import NEARLY_EQUAL, RATIOS
from reranker.audit.wording import counted, quoted, ratio_text


@dataclass(frozen=True, repr=False)
class Result:
    overall: pd.DataFrame  # a row for each stage; each ratio is that of the group faring worst
    by_group: pd.DataFrame  # a row for each stage, attribute and group
    by_rank: pd.DataFrame  # each group's share of the first ranks
    by_query: pd.DataFrame  # a row for each stage and query, with the group that lost most
    unknown: pd.DataFrame  # the results of unknown group, by stage and attribute
    audited: str  # the stage that the finding and the gate are about
    attribute: str  # the one behind `overall` and `by_query`: the intersection, if several
    k: int | None
    min_count: int  # smaller groups are listed but not compared
    queries: int
    rows: int
    source: str
    merit: str  # what stands for relevance in disparate treatment and impact, if anything
    notes: list[str]
    statuses: dict[str, dict[str, int]] = field(default_factory=dict)  # by stage
    timeline: pd.DataFrame | None = None  # a log's promised and delivered shares of exposure

    @property
    def stages(self) -> list[str]:
        return list(self.overall.index)

    @property
    def attributes(self) -> list[str]:
        return list(self.unknown["attribute"].unique())

    @property
    def top(self) -> str:
        return f"the top {self.k}" if self.k else "the list"

    @property
    def ndcg_name(self) -> str:
        return f"nDCG@{self.k}" if self.k else "nDCG"

    @property
    def is_log(self) -> bool:
        return self.timeline is not None

    @property
    def unit(self) -> str:
        return "searches" if self.is_log else "queries"

    @property
    def volume(self) -> str:
        lists = counted(self.queries, "search" if self.is_log else "query", self.unit)
        return f"{lists}, {counted(self.rows, 'result')}"

    @property
    def all_selected(self) -> bool:
        """Whether every result is in the top k, so that selection rates tell nothing."""
        groups = self.groups()
        return bool((groups["count"] - groups["selected"]).sum() < 1e-6)

    def groups(self, stage: str | None = None, attribute: str | None = None) -> pd.DataFrame:
        """The rows of `by_group` for one stage and attribute, indexed by group."""
        return self.part(self.by_group, stage, attribute).set_index("group")

    def part(
        self, frame: pd.DataFrame, stage: str | None = None, attribute: str | None = None
    ) -> pd.DataFrame:
        chosen = (frame["stage"] == (stage or self.audited)) & (
            frame["attribute"] == (attribute or self.attribute)
        )
        return frame[chosen].drop(columns=["stage", "attribute"])

    def lowest(self, measure: str, stage: str | None = None) -> "pd.Series[Any] | None":
        """The row of `by_group`, of any attribute, with the lowest value; None if undefined."""
        rows = self.by_group[self.by_group["stage"] == (stage or self.audited)]
        rows = rows.dropna(subset=measure)
        return rows.iloc[int(rows[measure].argmin())] if len(rows) else None

    def worst_queries(self, stage: str | None = None, count: int = 10) -> pd.DataFrame:
        """The queries in which a stage (by default the audited one) cost a group the most."""
        rows, ratios = self.by_query, self.groups(stage)["within_query_ratio"]
        chosen = rows["stage"] == (stage or self.audited)
        # Every group loses somewhere by chance. Those that lose overall are the ones to look at.
        if len(behind := ratios.index[ratios < NEARLY_EQUAL]):
            chosen &= rows["group"].isin(behind)
        lost = rows["exposure_lost"].where(chosen)
        return rows.loc[lost[lost > 1e-6].nlargest(count).index].drop(columns="stage")

    def gated_measure(self, measure: str) -> str:
        """The ratio that `failures` reads: if all are selected, any order has impact ratio 1."""
        if measure not in RATIOS:
            raise EvenrankError(f"Cannot gate on {measure!r}. Ratios: {', '.join(RATIOS)}.")
        return "exposure_ratio" if measure == "impact_ratio" and self.all_selected else measure

    def failures(
        self, under: float = 0.8, measure: str = "impact_ratio", only: Iterable[str] | None = None
    ) -> list[str]:
        """A sentence for each group (or each of `only`) whose ratio is too low or undefined."""
        measure = self.gated_measure(measure)
        rows = self.by_group[self.by_group["stage"] == self.audited]
        if only:
            rows = rows[rows["group"].map(group_key).isin([group_key(group) for group in only])]
        # Groups too small to compare were set aside on request; one with no members was not.
        rows = rows[(rows["count"] >= self.min_count) | (rows["count"] == 0)]
        name = measure.replace("_", " ")
        if rows.empty:
            return [f"There is no group to compare, so the {name} is undefined."]
        return [
            f"The {name} of {quoted(group)} is "
            + ("undefined." if isnan(value) else f"{ratio_text(value, under)}, under {under:g}.")
            for group, value in zip(rows["group"], rows[measure], strict=True)
            if not value >= under
        ]
