"""Audit a table of results, as it stands and as rerankers would order it."""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from indexer.errors import EvenrankError
from reranker.audit.inputs.plans import planned
from reranker.audit.inputs.runs import Part, Run
from reranker.audit.measures.batch import MAX_DEPTH, Batch, Stage, memberships
from reranker.audit.measures.estimates import estimate
from reranker.audit.measures.tally import BLOCKS, Tally
from reranker.audit.measures.worst_queries import query_columns
from reranker.audit.report.findings import common_notes
from reranker.audit.report.outputs import Audit
from reranker.core.measures import Ints, gains
from reranker.core.policy import Attention, position_weights
from reranker.tables import check_unique, standardize

if TYPE_CHECKING:
    from reranker.pipeline import Reranker

MAX_THREADS = 4

Stages = Mapping[str, "Reranker | None"]  # None is the run's own order


def compare(
    run: pd.DataFrame,
    qrels: pd.DataFrame | None = None,
    rerankers: "Mapping[str, Reranker] | None" = None,
    *,
    k: int | None = 10,
    attention: Attention = None,
    expected_groups: Iterable[str] = (),
    min_count: int = 0,
    source: str = "the run",
) -> Audit:
    """Measure `run` in its own order, then under each reranker's whole distribution.

    The last stage is the audited one. A reranker with no model and no policy gives its name to
    the run's own order. Labels come from `qrels`, or else from the run's `label` column.
    `k` is the number of ranks that count as seen (None: all). Any of `expected_groups` that has no
    result is reported as undefined. Groups with under `min_count` results are not compared.
    """
    if k is not None and not (isinstance(k, int | np.integer) and 1 <= k <= MAX_DEPTH):
        raise EvenrankError(f"k must be a whole number from 1 to {MAX_DEPTH:,}; got {k!r}.")
    position_weights(attention, 1, k)  # refuse bad options before the slow part
    stages = {name: r if r.model or r.policy else None for name, r in (rerankers or {}).items()}
    features = [name for r in stages.values() if r and r.model for name in r.model.feature_names]
    run = standardize(run, require=("qid", "docno", "group"), features=features, source=source)
    table = Run(run, qrels, k, source)
    if table.is_ordered and None not in stages.values():
        stages = {"retrieval" if stages else "ranking": None} | stages
    elif not (table.is_ordered or (stages and all(stages.values()))):
        raise EvenrankError(
            f"{source} has no `rank` or `score`, so its order is unknown. Add one, or name it with "
            f"--column rank=COLUMN. Columns: {', '.join(table.frame.columns[:30])}."
        )
    blocks = _blocks(table)

    def measure(part: Part) -> tuple[Tally, dict[str, pd.DataFrame]]:
        check_unique(table.frame.iloc[part.rows], source)
        return _measure(table, part, blocks[part.lists], stages, k, attention)

    # Planning runs Python for each query, so it would gain nothing from threads.
    threads = 1 if any(stages.values()) else min(os.cpu_count() or 1, MAX_THREADS)
    tally, frames = Tally(k), []
    with ThreadPoolExecutor(threads) as pool:
        for of_part, by_stage in pool.map(measure, table.parts()):
            tally.merge(of_part)
            frames.append(by_stage)
    if not tally.has_groups:
        raise EvenrankError(
            f"No row of {source} has a group. Check the group column or, if groups come from "
            "elsewhere, that both use the same document ids."
        )

    by_query = {name: pd.concat([part[name] for part in frames]) for name in stages}
    estimates = estimate(tally, list(stages), expected_groups, min_count)
    gaps = ["Some ranks are missing from the table. They were left empty."] * table.has_gaps
    estimator = _estimator(stages)
    estimated = f"the relevance that {estimator} estimates" if estimator else ""
    return Audit(
        **vars(estimates),
        by_query=pd.concat(by_query.values(), ignore_index=True),
        audited=list(stages)[-1],
        attribute=tally.primary,
        k=k,
        min_count=min_count,
        queries=len(table.heads),
        rows=tally.rows,
        source=source,
        merit=estimated if table.labels is None else "the labels",
        notes=[*table.notes, *gaps, *common_notes(tally, estimates, min_count)],
        statuses={
            name: {str(status): n for status, n in frame["status"].value_counts().items()}
            for name, frame in by_query.items()
            if "status" in frame
        },
    )


def _blocks(table: Run) -> Ints:
    """Deal the lists into blocks at random, keeping the searches for one query together."""
    units = np.arange(len(table.heads))
    if "search_id" in table.frame:
        units = pd.factorize(table.heads["qid"])[0]
    return np.random.default_rng(0).permutation(int(units.max()) + 1)[units] % BLOCKS


def _estimator(stages: Stages) -> str | None:
    """The last stage whose utilities are relevance, to stand in for labels."""
    for name, reranker in reversed(list(stages.items())):
        if reranker and (reranker.model or (reranker.policy and reranker.policy.needs_relevance)):
            return name
    return None


def _measure(
    table: Run, part: Part, blocks: Ints, stages: Stages, k: int | None, attention: Attention
) -> tuple[Tally, dict[str, pd.DataFrame]]:
    frame, sizes = table.frame.iloc[part.rows], np.diff(part.offsets)
    attributes = memberships(frame, {})
    shown: dict[str, Stage] = {}
    statuses, merit = {}, None
    for name, reranker in stages.items():
        if reranker is None:
            shown[name] = table.own_order(part)
            continue
        shown[name], its_statuses, utilities = planned(frame, reranker, attributes.values(), k)
        if reranker.policy:
            statuses[name] = {"status": its_statuses}
        if name == _estimator(stages):
            merit = utilities
    labels, ideal = table.judgments(part)
    if labels is not None and ideal is not None:
        merit = np.where((ideal > 0).repeat(sizes), gains(labels), np.nan)

    last_rank = max(int(stage.ranks.max(initial=0)) for stage in shown.values())
    weights = position_weights(attention, max(int(sizes.max()), last_rank + 1), k)
    tally = Tally(k)
    details = tally.add(
        Batch(part.offsets, blocks, attributes, shown, labels, ideal, merit), weights
    )
    heads = {str(name): column.array[part.lists] for name, column in table.heads.items()}
    return tally, {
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
