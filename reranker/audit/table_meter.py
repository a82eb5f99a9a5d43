"""Measure a table's stages, a part of the table at a time."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from reranker.audit.inputs.plans import estimator, follows_merit, planned
from reranker.audit.inputs.runs import Part, RunTable
from reranker.audit.measures.batch import (
    Attribute,
    Batch,
    ClickRates,
    Stage,
    memberships,
    ranks_needed,
)
from reranker.audit.measures.rules import Rules
from reranker.audit.measures.tally import Detail, Tally
from reranker.audit.measures.worst_queries import Example, QueryTotals, example, query_columns
from reranker.core.measures import gains

if TYPE_CHECKING:
    from reranker.pipeline import Reranker

MAX_THREADS = 4

Stages = Mapping[str, "Reranker | None"]  # None is the run's own order


class TableMeter:
    """Holds what all the parts of a table share: its groups, plans and click model."""

    def __init__(self, table: RunTable, stages: Stages, rules: Rules) -> None:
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

        table.check_unique(part)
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
