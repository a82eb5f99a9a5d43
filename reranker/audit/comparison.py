"""Audit a table of results, as it stands and as rerankers would order it."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from indexer.errors import EvenrankError
from reranker.audit.inputs.plans import estimator, follows_merit, planned
from reranker.audit.inputs.runs import Part, Run
from reranker.audit.measures.batch import (
    Attribute,
    Batch,
    ClickRates,
    Stage,
    memberships,
    ranks_needed,
    without_groups,
)
from reranker.audit.measures.estimates import NEARLY_ALL, estimate, rosters
from reranker.audit.measures.outcomes import outcome_rates
from reranker.audit.measures.rules import Rules
from reranker.audit.measures.tally import Detail, Tally
from reranker.audit.measures.worst_queries import Example, QueryTotals, example, query_columns
from reranker.audit.provenance import provenance
from reranker.audit.report.outputs import Audit
from reranker.audit.wording import counted
from reranker.core.measures import gains
from reranker.core.policy import DEFAULT_DEPTH
from reranker.tables import AnyFrame, standardize

if TYPE_CHECKING:
    from reranker.pipeline import Reranker

MAX_THREADS = 4

Stages = Mapping[str, "Reranker | None"]  # None is the run's own order


def compare(
    run: AnyFrame,
    qrels: AnyFrame | None = None,
    rerankers: "Mapping[str, Reranker] | None" = None,
    *,
    source: str = "the run",
    outcome: str | None = None,
    **options: Any,
) -> Audit:
    """Measure a table of results in its own order, and under each reranker's whole distribution.

    Args:
        run: a row for each result, with `qid`, `docno`, `group`, and `rank` or `score`. With a
            `click` column it is a click log.
        qrels: judgments, with `qid`, `docno` and `label`. Without them, the run's `label` is used.
        rerankers: what-ifs, by name; the last is the audited stage. One with no model and no
            policy gives its name to the run's own order.
        source: what to call the run in messages and in the report.
        outcome: a column of yes and no that holds a real decision, such as `hired`.
        options: `k` (10, or None for all ranks), `attention`, `expected_groups`, `min_count`,
            `shares`, `catalogue`, `unknown` and `ignore_unknown`. `Rules` describes them.

    Returns:
        The audit: print it, or see its `overall`, `by_group`, `failures` and `to_html`.
    """
    rules = Rules(**options)
    stages = {
        name: reranker if reranker.model or reranker.policy is not None else None
        for name, reranker in (rerankers or {}).items()
    }
    features = [name for r in stages.values() if r and r.model for name in r.model.feature_names]
    require = ["qid", "docno", "group", *([outcome] if outcome else [])]
    frame = standardize(run, require=require, features=features, source=source)
    table = Run(without_groups(frame, rules.unknown), qrels, rules.k, source)
    if table.is_ordered and None not in stages.values():
        stages = {"retrieval" if stages else "ranking": None} | stages
    elif not (table.is_ordered or (stages and all(stages.values()))):
        raise EvenrankError(
            f"{source} has no `rank` or `score`, so its order is unknown. Add one, or name it with "
            f"--column rank=COLUMN. Columns: {', '.join(table.frame.columns[:30])}."
        )
    real = next((name for name, reranker in stages.items() if reranker is None), None)
    comparison = _Comparison(table, stages, rules)
    if not any(attribute.numbers for attribute in comparison.attributes.values()):
        raise EvenrankError(
            f"No row of {source} has a group. Check the group column or, if groups come from "
            "elsewhere, that both use the same document ids."
        )
    tally, by_list, by_query = comparison.measure()

    pages_only = _holds_pages_only(table, tally, next(iter(stages)))
    groups = rosters(tally, comparison.attributes, rules, pages_only)
    estimates = estimate(tally, groups, {name: name for name in stages}, real, rules)
    notes = [*table.notes, *([comparison.clicks.model.note] if comparison.clicks else [])]
    if table.has_gaps:
        notes.append("Some ranks are missing from the table. They were left empty.")
    outcomes = None
    if outcome:
        decisions = table.answers(outcome)
        outcomes = outcome_rates(decisions, table.documents, comparison.members, groups)
        if undecided := np.isnan(decisions).sum():
            notes.append(f"{counted(undecided, 'row')} with a blank outcome counted as undecided.")
    audit = Audit(
        **vars(estimates),
        by_query=pd.concat(by_query.values(), ignore_index=True),
        real=real,
        audited=list(stages)[-1],
        attribute=tally.primary,
        rules=rules,
        queries=int(table.queries.max()) + 1,
        searches=len(table.heads),
        rows=tally.rows,
        documents=int(table.documents.max()) + 1,
        source=source,
        merit=comparison.merit,
        due_follows_merit=follows_merit(stages.get(estimator(stages) or "")),
        data_notes=notes,
        provenance=provenance([], {"outcome": outcome, **vars(rules)}, table.period()),
        first_pages=pages_only and not estimates.shares_stated,
        statuses={
            name: {str(status): n for status, n in lists["status"].value_counts().items()}
            for name, lists in by_list.items()
            if "status" in lists
        },
        outcome=outcome,
        outcomes=outcomes,
    )
    if real:
        for worst in audit.worst_queries(real).itertuples():
            losses = by_list[real]["exposure_lost"][by_list[real]["qid"] == worst.qid]
            audit.examples[str(worst.qid)] = comparison.example(losses.idxmax(), str(worst.group))
    return audit


class _Comparison:
    """Measures a table a part at a time."""

    def __init__(self, table: Run, stages: Stages, rules: Rules) -> None:
        self._table, self._stages, self._rules = table, stages, rules
        self.attributes: dict[str, Attribute] = {}
        self.members = memberships(table.frame, self.attributes)
        self._plans = {name: r.plans(table.frame) for name, r in stages.items() if r}
        self.clicks = None
        if table.clicked is not None:
            from reranker.audit.inputs.clicks import TableClicks

            self.clicks = TableClicks(table, table.clicked, rules.attention)

    @property
    def merit(self) -> str:
        """What stands for relevance in disparate treatment and impact."""
        if self._table.labels is not None:
            return "the labels"
        if self.clicks:
            return "the clicks"
        stage = estimator(self._stages)
        return f"the relevance that {stage} estimates" if stage else ""

    def measure(self) -> tuple[Tally, dict[str, pd.DataFrame], dict[str, pd.DataFrame]]:
        """The sums and, for each stage, a row for each list and a row for each query."""
        table = self._table
        # Planning runs Python for each list, and a ledger needs its searches in order.
        threads = 1 if any(self._stages.values()) else min(os.cpu_count() or 1, MAX_THREADS)
        tally, frames = Tally(self._rules.k), []
        totals = {name: QueryTotals() for name in self._stages}
        with ThreadPoolExecutor(threads) as pool:
            for part, of_part, by_stage, details in pool.map(self._measure_part, table.parts()):
                tally.merge(of_part)
                frames.append(by_stage)
                qids = table.heads["qid"].array[part.lists]
                for name, detail in details.items():
                    totals[name].add(qids, np.ones(len(qids)), detail)
        by_list = {
            name: pd.concat([part[name] for part in frames], ignore_index=True)
            for name in self._stages
        }
        if not table.has_searches:
            return tally, by_list, by_list
        return tally, by_list, {n: _by_query(by_list[n], totals[n]) for n in self._stages}

    def example(self, number: Any, group: str) -> Example:
        """What list `number` showed first, and whom of `group` it passed over."""
        part = self._table.part(number, number + 1)
        shown, (order, _) = self._table.own_order(part, None), self._table.sorted_rows(part)
        ranks = np.full(len(order), np.nan)
        ranks[shown.rows] = shown.ranks
        *_, members = self.members.values()
        ids = self._table.frame["docno"].iloc[part.rows].take(order).tolist()
        return example(ids, members.take(part.rows).take(order), ranks[order], group, self._rules.k)

    def _measure_part(
        self, part: Part
    ) -> tuple[Part, Tally, dict[str, pd.DataFrame], dict[str, Detail]]:
        table, k, sizes = self._table, self._rules.k, np.diff(part.offsets)
        table.check_unique(part)
        members = {name: whole.take(part.rows) for name, whole in self.members.items()}
        stages: dict[str, Stage] = {}
        statuses, merit, claims, clicks = {}, None, None, None
        for name, reranker in self._stages.items():
            if reranker is None:
                stages[name] = table.own_order(part, ranks_needed(k))
                continue
            plans = islice(self._plans[name], len(sizes))
            start = part.rows.start
            what_if = planned(((rows - start, plan) for rows, plan in plans), members.values(), k)
            stages[name] = what_if.stage
            if reranker.policy is not None:
                statuses[name] = {"status": what_if.statuses}
            if name == estimator(self._stages):
                merit = what_if.utilities
                claims = merit if follows_merit(reranker) else None
        blocks = table.blocks[part.lists]
        if self.clicks:
            model, page_sizes = self.clicks.model, self.clicks.page_sizes[part.lists]
            rates = model.rates[:, self.clicks.pairs[part.rows]]
            clicks, merit = ClickRates(model.attention, rates, page_sizes, blocks), rates[0]
        labels, ideal = table.judgments(part)
        if labels is not None and ideal is not None:
            merit = np.where((ideal > 0).repeat(sizes), gains(labels), np.nan)

        documents = table.documents[part.rows]
        batch = Batch(
            part.offsets, blocks, documents, members, stages, labels, ideal, merit, claims, clicks
        )
        last_rank = max(int(stage.ranks.max(initial=0)) for stage in stages.values())
        tally = Tally(k)
        details = tally.add(batch, self._rules.weights(max(int(sizes.max()), last_rank + 1)))
        heads = {str(name): column.array[part.lists] for name, column in table.heads.items()}
        by_stage = {
            name: pd.DataFrame(
                {
                    "stage": pd.array([name], dtype="str").take(np.zeros_like(sizes)),
                    **heads,
                    "count": sizes,
                    **query_columns(detail, len(sizes)),
                    **statuses.get(name, {}),
                },
                copy=False,
            )
            for name, detail in details.items()
        }
        return part, tally, by_stage, details if table.has_searches else {}


def _by_query(by_list: pd.DataFrame, totals: QueryTotals) -> pd.DataFrame:
    """Each query's mean measures, and the group that lost most over all its searches."""
    losses = totals.by_query().rename(columns={"query": "qid"}).set_index("qid")
    lists = by_list.drop(columns=losses.columns, errors="ignore").groupby("qid", sort=False)
    names = lists[list(by_list.filter(["stage", "query"]))].first()
    return names.join(lists.mean(numeric_only=True)).join(losses).reset_index()


def _holds_pages_only(table: Run, tally: Tally, stage: str) -> bool:
    """Whether the table seems to lack the candidates that were not shown."""
    if tally.k is None:
        return bool(np.diff(table.offsets).max() <= DEFAULT_DEPTH)
    counts, selected = (tally.get(name, stage, tally.primary) for name in ("count", "selected"))
    assert counts is not None and selected is not None
    return bool(selected.sum() >= NEARLY_ALL * counts.sum())
