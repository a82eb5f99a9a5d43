"""The outcome of an audit, as tables. Each is worked out when it is first asked for."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from reranker.audit.inputs.batch import Source
from reranker.audit.measures import figures, periods
from reranker.audit.measures.arms import Experiment
from reranker.audit.measures.clicks import CLICK_FIGURES
from reranker.audit.measures.measuring import Measured
from reranker.audit.measures.rates import GroupRates
from reranker.audit.measures.sellers import Concentration
from reranker.audit.measures.verdict import Check, Ruling, judge, line_of
from reranker.audit.wording import counted

NEARLY_EQUAL = 0.95
TITLES = {
    "top_3": "Top 3",
    "rank_1": "First place",
    "page_2": "Page 2",
    "window": "Retrieved",
    "disparate_treatment_ratio": "Exposure for relevance",
    "disparate_impact_ratio": "Clicks for relevance",
}


class Result:
    """
    Attributes:
        real: the stage that people saw; every other one is a what-if, or a step on the way to it.
        audited: the stage that methods are about, unless they are given another.
        attribute: the one behind `overall` and `by_query`: the intersection, if there are several.
        singles: the attributes without their intersection.
    """

    def __init__(self, source: Source) -> None:
        self.measured = measured = Measured(source)
        self.rules, self.k, self.source = source.rules, source.rules.depth, source.name
        self.outcome, self.coverage, self.policy = source.outcome, source.coverage, source.policy
        self.stages, self.what_ifs = list(source.standards), source.what_ifs
        self.real, self.audited = source.real, source.audited
        self.statuses = {stage: dict(n.most_common()) for stage, n in source.statuses.items()}
        self.attributes = list(source.members)
        self.attribute, self.singles = self.attributes[-1], self.attributes[:-1] or self.attributes
        self.simulated = self.audited != self.real  # the audited stage is a what-if
        self.main_stage = self.real or self.audited  # the one that the report is about
        self.is_log = self.coverage is not None
        self.top = f"the top {self.k}" if self.k else "the list"
        self.ndcg_name = f"nDCG@{self.k}" if self.k else "nDCG"
        self.crowded = [name for name, members in source.members.items() if members.is_crowded]
        self._rates = {stage: measured.rates(stage, measured.whole) for stage in self.stages}
        self._groups: dict[tuple[str, str], pd.DataFrame] = {}

        rates = self.rates()
        self.queries = int(np.count_nonzero(rates.by_list["searches"]))  # distinct ones
        self.searches = int(rates.by_list["searches"].sum())
        self.rows = int(rates.by_document["count"].sum())
        self.documents = int(np.count_nonzero(rates.by_document["count"]))  # distinct ones

    @property
    def volume(self) -> str:
        parts = [counted(self.queries, "query", "queries")]
        if self.is_log or self.searches > self.queries:
            parts.append(counted(self.searches, "search", "searches"))
        return ", ".join(
            [*parts, counted(self.rows, "result"), counted(self.documents, "document")]
        )

    def title(self, measure: str) -> str:
        """What readers know a measure by."""
        own = {"top_k": f"Top {self.k}" if self.k else "Listed"}
        return (TITLES | own).get(measure, measure.capitalize())

    def query_texts(self, queries: Iterable[int]) -> list[str]:
        names = self.measured.source.query_names.take(list(queries))
        return list(names.ffill(axis=1).iloc[:, -1])  # its words, or else its qid

    def rates(self, stage: str | None = None, attribute: str | None = None) -> GroupRates:
        return self._rates[stage or self.audited][
            self.attributes.index(attribute or self.attribute)
        ]

    def judged(self, stage: str | None = None, **changes: Any) -> Ruling:
        """A stage's verdict, under the audit's rules with these changes."""
        stage, tallies = stage or self.audited, sorted(self.measured.segments.items())
        segments = {name: self.measured.rates(stage, tally) for name, tally in tallies}
        return judge(self._rates[stage], replace(self.rules, **changes), segments)

    @cached_property
    def verdicts(self) -> dict[str, Ruling]:
        return {stage: self.judged(stage) for stage in self.stages}

    def groups(self, stage: str | None = None, attribute: str | None = None) -> pd.DataFrame:
        """The rows of `by_group` for one stage and attribute, indexed by group."""
        key = stage or self.audited, attribute or self.attribute
        if key not in self._groups:
            rates = self.rates(*key)
            self._groups[key] = figures.of_groups(rates, line_of(rates, self.rules))
        return self._groups[key].copy(deep=False)

    def spread(self, attribute: str, stage: str | None = None) -> Concentration:
        """How one attribute's exposure is spread over its groups."""
        verdict = self.verdicts[stage or self.audited]
        found = verdict.spreads.get(attribute)
        return found or Concentration.of(self.rates(stage, attribute), verdict.line)

    def short(self, attribute: str, stage: str | None = None) -> pd.DataFrame:
        """The groups that get under the line of their due, worst first."""
        groups = self.groups(stage, attribute).query("short")
        return groups.iloc[np.argsort(groups["received"] / groups["due"], kind="stable")]

    def comparisons(self, attribute: str) -> tuple[list[str], dict[str, list[tuple[Check, bool]]]]:
        """The main verdict's measures, and each group's check on each, with whether it is a gap."""
        verdict, groups = self.verdicts[self.main_stage], self.groups(self.main_stage, attribute)
        checks = [c for c in verdict.checks if c.attribute == attribute and c.reference]
        measures = list(dict.fromkeys(check.measure for check in checks))
        found = {(c.reference, c.measure): c._replace(ratio=1.0, low=np.nan) for c in checks}
        found |= {(check.group, check.measure): check for check in checks}
        blank = Check("", attribute, "", None, np.nan, np.nan, np.nan, 0.0)
        names = groups.sort_values("within_query_ratio", kind="stable").index
        rows = {name: [found.get((name, key), blank) for key in measures] for name in names}
        return measures, {name: [(c, c in verdict.gaps) for c in row] for name, row in rows.items()}

    def unknown(self, attribute: str, stage: str | None = None) -> dict[str, Any]:
        """The totals of the results of unknown group."""
        return figures.of_unknown(self.rates(stage, attribute))

    def figures(self, stage: str | None = None) -> dict[Any, float]:
        """One stage's row of `overall`."""
        return self.overall.to_dict("index")[stage or self.audited]

    @cached_property
    def overall(self) -> pd.DataFrame:
        """A row for each stage. Each ratio is that of the group which fares worst by it."""
        rows, first_stage = {}, self.rates(self.stages[0])
        for stage in self.stages:
            rows[stage] = figures.overall(self.rates(stage), self.groups(stage), first_stage)
            rows[stage] |= self.measured.clicks.get(stage, dict.fromkeys(CLICK_FIGURES, np.nan))
        table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("stage")
        first = ["ndcg", "precision", *figures.RATIOS]
        return table[[*first, *table.columns.drop(first)]]

    @cached_property
    def by_group(self) -> pd.DataFrame:
        """A row for each stage, attribute and group."""
        return self._stacked(lambda stage, attribute: self.groups(stage, attribute).reset_index())

    @cached_property
    def by_rank(self) -> pd.DataFrame:
        """Each group's share of each of the first ranks."""
        return self._stacked(lambda *key: figures.of_ranks(self.rates(*key)))

    @cached_property
    def by_query(self) -> pd.DataFrame:
        """A row for each stage and query, with the group that lost most."""
        table = self._stacked(lambda *key: figures.of_queries(self.rates(*key)), self.attribute)
        return table.drop(columns="attribute")

    @cached_property
    def outcomes(self) -> pd.DataFrame | None:
        """The rates of a real decision, by attribute and group."""
        if not (self.outcome and self.real):
            return None
        tables = {
            name: figures.of_outcomes(self.rates(self.real, name)) for name in self.attributes
        }
        return pd.concat(tables, names=["attribute"]).reset_index()

    @cached_property
    def timeline(self) -> pd.DataFrame | None:
        """Each group's promised and delivered share of the exposure, by period."""
        parts = [periods.timeline(rates) for rates in self._rates[self.main_stage]]
        found = [part for part in parts if part is not None]
        return pd.concat(found, ignore_index=True) if found else None

    @cached_property
    def selection(self) -> dict[str, Any]:
        """By attribute: selection rates and impact ratios, in the form of New York City's rule."""
        has_rates = self.real and (self.outcome or not self.rates(self.real).is_pages_only)
        rates = self._few_groups() if has_rates else {}
        return {name: figures.selection_form(one) for name, one in rates.items()}

    @cached_property
    def funnels(self) -> dict[str, pd.DataFrame]:
        """By attribute: each group's share of the matches, of the window and of the exposure."""
        rates = self._few_groups().items()
        return {name: figures.funnel(one) for name, one in rates if one.has("got window")}

    @cached_property
    def periods(self) -> dict[str, pd.DataFrame]:
        """By attribute: the part of its due that each group got, in this period and the last."""
        every = self._rates[self.main_stage]
        found = {one.members.attribute: periods.against_last(one) for one in every}
        return {name: table for name, table in found.items() if table is not None}

    @cached_property
    def experiment(self) -> Experiment | None:
        measured = self.measured
        arms = {arm: measured.rates(self.main_stage, one) for arm, one in measured.arms.items()}
        return Experiment.of(arms, measured.source)

    @property
    def arms(self) -> pd.DataFrame | None:
        """A row for each arm of an experiment."""
        return None if self.experiment is None else self.experiment.table

    @cached_property
    def statement(self) -> dict[str, Any] | None:
        """For the group that `about` names: what it was due and received."""
        for rates in self._rates[self.main_stage]:
            if (group := rates.members.find(self.rules.about)) is not None:
                return periods.statement(rates, group)
        return None

    def worst_queries(self, stage: str | None = None, count: int = 10) -> pd.DataFrame:
        """The queries in which a stage (by default the audited one) cost a group the most."""
        rows, ratios = self.by_query, self.groups(stage)["within_query_ratio"]
        chosen = rows["stage"] == (stage or self.audited)
        # Every group loses somewhere by chance. Those that lose overall are the ones to look at.
        behind = ratios.index[ratios < NEARLY_EQUAL]
        if len(behind) and self.verdicts[stage or self.audited].verdict == "gap":
            chosen &= rows["group"].isin(behind)
        lost = rows["exposure_lost"].where(chosen)
        return rows.loc[lost[lost > 1e-6].nlargest(count).index].drop(columns="stage")

    def with_examples(self, stage: str, count: int = 10) -> list[dict[Any, Any]]:
        """A stage's worst queries. Those of the real one have what one of their searches showed."""
        keys = self.rates().by_list.keys
        rows: dict[Any, Any] = self.worst_queries(stage, count).to_dict("index")
        for at, row in rows.items() if stage == self.real else ():
            row |= self.measured.kept.example(keys[at % len(keys)], row["group"])
        return list(rows.values())

    def _few_groups(self) -> dict[str, GroupRates]:
        names = (name for name in self.attributes if name not in self.crowded)
        return {name: self.rates(self.main_stage, name) for name in names}

    def _stacked(self, table_of: Callable[[str, str], pd.DataFrame], *only: str) -> pd.DataFrame:
        keys = [(stage, name) for stage in self.stages for name in only or self.attributes]
        table = pd.concat([table_of(*key) for key in keys], keys=keys, names=["stage", "attribute"])
        return table.reset_index(["stage", "attribute"]).reset_index(drop=True)
