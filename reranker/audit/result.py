"""The outcome of an audit, as tables, and the questions that can be put to them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from math import isnan
from typing import Any

import pandas as pd

from indexer.basics.groups import group_key
from indexer.errors import EvenrankError
from reranker.audit.measures.concentration import MANY_GROUPS, Concentration
from reranker.audit.measures.estimates import NEARLY_ALL, RANGED, RATIOS, Estimates
from reranker.audit.measures.rules import FOUR_FIFTHS, NEARLY_EQUAL, STRAY_DOCUMENTS, Rules
from reranker.audit.measures.worst_queries import Example
from reranker.audit.wording import counted, percent, quoted, ratio_text

MAX_LEFT_OUT = 0.1  # of the results, the exposure or the searches, for a pass


@dataclass(frozen=True, repr=False, kw_only=True)
class Result(Estimates):
    by_query: pd.DataFrame  # a row for each stage and query, with the group that lost most
    real: str | None  # the stage that people saw; every other one is a what-if
    audited: str  # the stage that methods and the gate are about, unless they are given another
    attribute: str  # the one behind `overall` and `by_query`: the intersection, if several
    rules: Rules
    queries: int  # distinct ones
    searches: int  # lists of results
    rows: int
    documents: int  # distinct ones
    source: str
    merit: str  # what stands for relevance in disparate treatment and impact, if anything
    due_follows_merit: bool  # or else a group is due its share of the results
    provenance: dict[str, Any]
    data_notes: list[str]
    data_doubts: list[str] = field(default_factory=list)  # each rules out a pass
    first_pages: bool = False  # the table seems to lack the candidates that were not shown
    statuses: dict[str, dict[str, int]] = field(default_factory=dict)  # by stage
    examples: dict[str, Example] = field(default_factory=dict)  # for the real stage's worst queries
    outcome: str | None = None  # the column of a real decision
    outcomes: pd.DataFrame | None = None  # its rates, by attribute and group
    sample: pd.DataFrame | None = None  # real searches to price a gap on, unless a stage does
    # Only a log has these.
    coverage: float | None = None  # the share of searches that got a fair page
    passed_through: float = 0.0  # the share that were logged with no scores
    timeline: pd.DataFrame | None = None  # promised and delivered shares of exposure
    arms: pd.DataFrame | None = None  # an experiment's

    @property
    def k(self) -> int | None:
        return self.rules.k

    @property
    def simulated(self) -> bool:
        """Whether the audited stage is a what-if that nobody was served."""
        return self.audited != self.real

    @property
    def stages(self) -> list[str]:
        return list(self.overall.index)

    @property
    def what_ifs(self) -> list[str]:
        """The stages that could be served in place of the real one."""
        if self.is_log:  # earlier stages are steps on the way to what was served
            return self.stages[self.stages.index(str(self.real)) + 1 :]
        return [stage for stage in self.stages if stage != self.real]

    @cached_property
    def attributes(self) -> list[str]:
        return list(self.unknown["attribute"].unique())

    @cached_property
    def crowded(self) -> list[str]:
        """The attributes, such as a seller, with too many groups to go through one by one."""
        single = self.attributes[:-1] or self.attributes  # of several, the last is the intersection
        return [name for name in single if len(self.groups(None, name)) > MANY_GROUPS]

    def spread(self, attribute: str, stage: str | None = None) -> Concentration:
        """How one attribute's exposure is spread over its groups."""
        return Concentration.of(self.groups(stage, attribute))

    @property
    def top(self) -> str:
        return f"the top {self.k}" if self.k else "the list"

    @property
    def ndcg_name(self) -> str:
        return f"nDCG@{self.k}" if self.k else "nDCG"

    @property
    def is_log(self) -> bool:
        return self.coverage is not None

    @property
    def unit(self) -> str:
        return "searches" if self.is_log or self.searches > self.queries else "queries"

    @property
    def volume(self) -> str:
        parts = [counted(self.queries, "query", "queries")]
        if self.unit == "searches":
            parts.append(counted(self.searches, "search", "searches"))
        return ", ".join(
            [*parts, counted(self.rows, "result"), counted(self.documents, "document")]
        )

    @property
    def all_selected(self) -> bool:
        """Whether about every result is in the top k, so that selection rates tell nothing."""
        totals = self.groups()[["selected", "count"]].sum()
        return not self.shares_stated and bool(totals["selected"] >= NEARLY_ALL * totals["count"])

    def figures(self, stage: str | None = None) -> dict[Any, float]:
        """One stage's row of `overall`."""
        return self.overall.to_dict("index")[stage or self.audited]

    def groups(self, stage: str | None = None, attribute: str | None = None) -> pd.DataFrame:
        """The rows of `by_group` for one stage and attribute, indexed by group."""
        return self.part(self.by_group, stage, attribute).set_index("group")

    def stage_rows(self, stage: str | None = None) -> pd.DataFrame:
        """The rows of `by_group` for one stage, of every attribute."""
        return self.by_group[self.by_group["stage"] == (stage or self.audited)]

    def part(
        self, frame: pd.DataFrame, stage: str | None = None, attribute: str | None = None
    ) -> pd.DataFrame:
        chosen = (frame["stage"] == (stage or self.audited)) & (
            frame["attribute"] == (attribute or self.attribute)
        )
        return frame[chosen].drop(columns=["stage", "attribute"])

    def lowest(self, measure: str, stage: str | None = None) -> "pd.Series[Any] | None":
        """The row of `by_group`, of any attribute, with the lowest value; None if undefined."""
        rows = self.stage_rows(stage).dropna(subset=measure)
        return rows.iloc[int(rows[measure].argmin())] if len(rows) else None

    def worst_queries(self, stage: str | None = None, count: int = 10) -> pd.DataFrame:
        """The queries in which a stage (by default the audited one) cost a group the most."""
        rows, ratios = self.by_query, self.groups(stage)["within_query_ratio"]
        chosen = rows["stage"] == (stage or self.audited)
        # Every group loses somewhere by chance. Those that lose overall are the ones to look at.
        behind = ratios.index[ratios < NEARLY_EQUAL]
        if len(behind):
            chosen &= rows["group"].isin(behind)
        lost = rows["exposure_lost"].where(chosen)
        return rows.loc[lost[lost > 1e-6].nlargest(count).index].drop(columns="stage")

    def gated_measure(self, measure: str) -> str:
        """The ratio that `failures` reads. If whole lists are seen, every impact ratio is 1."""
        if measure not in RATIOS:
            raise EvenrankError(f"Cannot gate on {measure!r}. Ratios: {', '.join(RATIOS)}.")
        whole_lists = self.all_selected and not (self.first_pages or self.data_doubts)
        return "exposure_ratio" if measure == "impact_ratio" and whole_lists else measure

    def failures(
        self,
        under: float = FOUR_FIFTHS,
        measure: str = "impact_ratio",
        only: Iterable[str] | None = None,
        stage: str | None = None,
    ) -> list[str]:
        """Why a stage (by default the audited one) does not pass; empty if it does.

        Args:
            under: the line that no group's ratio may fall below.
            measure: the ratio. The impact ratio also covers the outcome, if there is one.
            only: the groups to check; by default all that are compared.
            stage: the stage to check.

        Returns:
            A sentence for each group whose ratio is too low or undefined, and for each doubt.
        """
        measure, stage = self.gated_measure(measure), stage or self.audited
        name = measure.replace("_", " ")
        named = {group_key(group): group for group in only or ()}
        checks = [(name, self.stage_rows(stage))]
        if self.outcomes is not None and measure == "impact_ratio" and stage == self.real:
            checks.append((f"{name} for {quoted(self.outcome)}", self.outcomes))
        failures = []
        for what, rows in checks:
            rows = rows[rows["compared"]]
            if named:
                rows = rows[rows["group"].map(group_key).isin(named)]
            ratios = list(zip(rows["group"], rows[measure], strict=True))
            found = {group_key(group) for group, _ in ratios} if named else set()
            ratios += [(group, float("nan")) for key, group in named.items() if key not in found]
            if not ratios:
                failures.append(f"There is no group to compare, so the {what} is undefined.")
            for group, value in ratios:
                subject = f"The {what} of {quoted(group)}"
                if isnan(value):
                    failures.append(f"{subject} is undefined.")
                elif value < under:
                    failures.append(f"{subject} is {ratio_text(value, under)}, under {under:g}.")
        return [*failures, *self.doubts(stage, [measure], under, named.values())]

    def doubts(
        self,
        stage: str | None = None,
        measures: Iterable[str] = RANGED,
        under: float = FOUR_FIFTHS,
        only: Iterable[str] = (),
    ) -> list[str]:
        """Why the data cannot show that a stage's ratios reach `under`, and how to show it."""
        stage, measures = stage or self.audited, list(measures)
        doubts = list(self.data_doubts)
        if self.first_pages and "impact_ratio" in measures:
            doubts.append(
                "The table seems to hold only the results that were shown, so it cannot tell who "
                "was left out. Add the other candidates, or give each group's share of them with "
                "--share. To judge only the order on the page, add --fail-on exposure_ratio."
            )
        needs_relevance = any(measure.startswith("disparate") for measure in measures)
        if needs_relevance and self.passed_through > MAX_LEFT_OUT:
            doubts.append(
                f"This ratio leaves out the {percent(self.passed_through)} of searches that the "
                "proxy passed through, which have no relevance. Use --fail-on exposure_ratio."
            )
        rows = self.stage_rows(stage)
        keys = set(map(group_key, only))
        if keys:
            rows = rows[rows["group"].map(group_key).isin(keys)]
        elif not self.rules.min_count:
            doubts += islice(self._too_many_set_aside(stage, under), 1)
        if not self.rules.ignore_unknown:
            doubts += islice(self._missing_labels(rows, measures, under), 1)
        return doubts

    def _too_many_set_aside(self, stage: str, under: float) -> Iterator[str]:
        """Each small group proves nothing, but together they can."""
        for attribute in self.attributes:
            groups = self.groups(stage, attribute)
            groups["total"] = groups["exposure"] * groups["count"]  # `exposure` is for each result
            small = groups[~groups["compared"]].sum(numeric_only=True)
            highest = groups.loc[groups["compared"], "exposure"].max()
            are_many = small["documents"] >= STRAY_DOCUMENTS
            is_behind = are_many and small["total"] < under * highest * small["count"]
            if is_behind or max(small["share"], small["exposure_share"]) > MAX_LEFT_OUT:
                yield (
                    f"Groups too small to compare hold {percent(small['share'])} of the results "
                    f"and get {percent(small['exposure_share'])} of the exposure. Merge them, or "
                    "choose which to compare with --min-count."
                )

    def _missing_labels(
        self, rows: pd.DataFrame, measures: list[str], under: float
    ) -> Iterator[str]:
        ranges = []
        for measure in measures:
            if measure in RANGED:
                least = rows[f"{measure}_min"]
            else:  # such a ratio has no range of its own, and would fall as exposure does
                least = rows[measure] * rows["exposure_ratio_min"] / rows["exposure_ratio"]
            ranges.append((measure.replace("_", " "), rows[measure], least))
        is_real = (rows["stage"] == self.real).all()
        if self.outcomes is not None and "impact_ratio" in measures and is_real:
            ratios = self.outcomes["impact_ratio"], self.outcomes["impact_ratio_min"]
            ranges.append((f"impact ratio for {quoted(self.outcome)}", *ratios))
        for name, measured, least in ranges:
            if least.min() < under <= measured.min():
                yield (
                    f"The labels that are missing could bring the {name} down to "
                    f"{ratio_text(least.min(), under)}. Fill them in, or judge only the results "
                    "of known group with --ignore-unknown."
                )
