"""Audit a table of results, as it stands and as rerankers would order it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from indexer.errors import EvenrankError
from reranker.audit.attention import Attention, rank_weights
from reranker.audit.batch import Batch, Stage, memberships, sums
from reranker.audit.estimates import estimate
from reranker.audit.notes import common_notes
from reranker.audit.outputs import Audit
from reranker.audit.plans import planned
from reranker.audit.runs import Run
from reranker.audit.tally import BLOCKS, Detail, Tally
from reranker.audit.worst import exposure_owed, most_lost
from reranker.measures import gains

if TYPE_CHECKING:
    from reranker.pipeline import Reranker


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
    table, rerankers = Run(run, source), rerankers or {}
    count, longest = len(table.heads), int(np.diff(table.offsets).max())
    rank_weights(attention, 1, k)  # refuse bad options before the slow part
    attributes = memberships(table.frame, {})
    if not any(members.names for members in attributes.values()):
        raise EvenrankError(
            f"No row of {source} has a group. Check the group column or, if groups come from "
            "elsewhere, that both use the same document ids."
        )
    labels, ideal = table.judgments(qrels, k)

    stages: dict[str, Stage] = {}
    statuses: dict[str, list[str]] = {}
    merit, basis = None, ""
    if all(reranker.model or reranker.policy for reranker in rerankers.values()):
        stages["retrieval" if rerankers else "ranking"] = table.own_order(k)
    for name, reranker in rerankers.items():
        if not (reranker.model or reranker.policy):
            stages[name] = table.own_order(k)
            continue
        stages[name], its_statuses, utilities = planned(table, reranker, attributes.values(), k)
        if reranker.policy:
            statuses[name] = its_statuses
        if reranker.model or (reranker.policy and reranker.policy.needs_relevance):
            merit, basis = utilities, f"the relevance that {name} estimates"
    if labels is not None and ideal is not None:
        merit, basis = np.where((ideal > 0)[table.queries], gains(labels), np.nan), "the labels"

    # Searches for one query are resampled together.
    units = pd.factorize(table.heads["qid"])[0] if "search_id" in table.frame else np.arange(count)
    blocks = np.random.default_rng(0).permutation(units.max() + 1)[units] % BLOCKS
    batch = Batch(table.offsets, blocks, attributes, stages, labels, ideal, merit)
    size = max(longest, *(int(stage.ranks.max(initial=0)) + 1 for stage in stages.values()))
    tally = Tally(k)
    details = tally.add(batch, rank_weights(attention, size, k))

    estimates = estimate(tally, list(stages), expected_groups, min_count)
    by_query = [
        _by_query(table, name, detail, statuses.get(name)) for name, detail in details.items()
    ]
    return Audit(
        **vars(estimates),
        by_query=pd.concat(by_query, ignore_index=True),
        audited=list(stages)[-1],
        attribute=tally.primary,
        k=k,
        min_count=min_count,
        queries=count,
        rows=tally.rows,
        source=source,
        merit=basis,
        notes=[*dict.fromkeys(table.notes), *common_notes(tally, estimates, min_count)],
        statuses={name: dict(Counter(seen).most_common()) for name, seen in statuses.items()},
    )


def _by_query(table: Run, stage: str, detail: Detail, statuses: list[str] | None) -> pd.DataFrame:
    cells, count = detail.cells, len(table.heads)
    rates = detail.exposure / cells.counts
    lowest, highest = np.full(count, np.inf), np.zeros(count)
    np.minimum.at(lowest, cells.queries, rates)
    np.maximum.at(highest, cells.queries, rates)
    comparable = (sums(cells.queries, None, count) > 1) & (highest > 0)
    frame = table.heads.reset_index(drop=True).assign(
        count=np.diff(table.offsets),
        **{name: values for name, values in detail.measures.items() if name != "best_utility"},
        exposure_ratio=np.divide(lowest, highest, out=np.full(count, np.nan), where=comparable),
    )
    frame.insert(0, "stage", stage)
    if statuses:
        frame["status"] = statuses
    return frame.join(most_lost(exposure_owed(detail)))
