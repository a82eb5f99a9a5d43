"""Audit a table of results, as it stands and as rerankers would order it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from indexer.errors import EvenrankError
from reranker.audit.inputs.plans import estimator, follows_merit, has_policy, reorders
from reranker.audit.inputs.runs import RunTable
from reranker.audit.measures.batch import (
    without_groups,
)
from reranker.audit.measures.estimates import NEARLY_ALL, estimate, rosters
from reranker.audit.measures.outcomes import outcome_rates
from reranker.audit.measures.rules import Rules
from reranker.audit.measures.tally import Tally
from reranker.audit.pricing import sample_size
from reranker.audit.provenance import provenance
from reranker.audit.report.outputs import Audit
from reranker.audit.table_meter import TableMeter
from reranker.audit.wording import counted
from reranker.core.policy import DEFAULT_DEPTH
from reranker.tables import AnyFrame, standardize

if TYPE_CHECKING:
    from reranker.pipeline import Reranker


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
        name: reranker if reorders(reranker) else None
        for name, reranker in (rerankers or {}).items()
    }
    features = [name for r in stages.values() if r and r.model for name in r.model.feature_names]
    require = ["qid", "docno", "group", *([outcome] if outcome else [])]
    frame = standardize(run, require=require, features=features, source=source)
    table = RunTable(without_groups(frame, rules.unknown), qrels, rules.k, source)
    if table.is_ordered and None not in stages.values():
        stages = {"retrieval" if stages else "ranking": None} | stages
    elif not (table.is_ordered or (stages and all(stages.values()))):
        raise EvenrankError(
            f"{source} has no `rank` or `score`, so its order is unknown. Add one, or name it with "
            f"--column rank=COLUMN. Columns: {', '.join(table.frame.columns[:30])}."
        )
    real = next((name for name, reranker in stages.items() if reranker is None), None)
    meter = TableMeter(table, stages, rules)
    if not any(attribute.numbers for attribute in meter.attributes.values()):
        raise EvenrankError(
            f"No row of {source} has a group. Check the group column or, if groups come from "
            "elsewhere, that both use the same document ids."
        )
    tally, by_list, by_query = meter.measure()

    pages_only = _holds_pages_only(table, tally, next(iter(stages)))
    groups = rosters(tally, meter.attributes, rules, pages_only)
    estimates = estimate(tally, groups, {name: name for name in stages}, real, rules)
    notes = [*table.notes, *([meter.clicks.model.note] if meter.clicks else [])]
    if table.has_gaps:
        notes.append("Some ranks are missing from the table. They were left empty.")
    if not pages_only and _seems_cut(table, rules.k):
        notes.append(
            f"The lists end at {np.diff(table.offsets).max()} results. If the searches had more "
            "candidates, export those too: a gap in who gets this far does not show here."
        )
    outcomes = None
    if outcome:
        decisions = table.answers(outcome)
        outcomes = outcome_rates(decisions, table.documents, meter.members, groups)
        undecided = np.isnan(decisions).sum()
        if undecided:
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
        documents=table.document_count,
        source=source,
        merit=meter.merit,
        due_follows_merit=follows_merit(stages.get(estimator(stages) or "")),
        data_notes=notes,
        provenance=provenance([], {"outcome": outcome, **vars(rules)}, table.period()),
        first_pages=pages_only and not estimates.shares_stated,
        statuses={
            name: {str(status): n for status, n in lists["status"].value_counts().items()}
            for name, lists in by_list.items()
            if "status" in lists
        },
        sample=None if pages_only or has_policy(stages) else table.sample(sample_size(groups)),
        outcome=outcome,
        outcomes=outcomes,
    )
    if real:
        for worst in audit.worst_queries(real).itertuples():
            losses = by_list[real]["exposure_lost"][by_list[real]["qid"] == worst.qid]
            audit.examples[str(worst.qid)] = meter.example(losses.idxmax(), str(worst.group))
    return audit


def _seems_cut(table: RunTable, k: int | None) -> bool:
    """Whether most lists stop at one length a little past k, as pages of 20 or 24 do."""
    sizes = np.diff(table.offsets)
    return bool(k and len(sizes) > 1 and np.median(sizes) == sizes.max() <= 2.5 * k)


def _holds_pages_only(table: RunTable, tally: Tally, stage: str) -> bool:
    """Whether the table seems to lack the candidates that were not shown."""
    if tally.k is None:
        return bool(np.diff(table.offsets).max() <= DEFAULT_DEPTH)
    counts, selected = (tally.sum(name, stage, tally.primary) for name in ("count", "selected"))
    return bool(selected.sum() >= NEARLY_ALL * counts.sum())
