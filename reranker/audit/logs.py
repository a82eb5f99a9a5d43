"""Audit an impression log, a batch of searches at a time."""

import zlib
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from indexer.errors import EvenrankError
from reranker.audit.inputs.searches import Search, Selection
from reranker.audit.measures.batch import Batch, Stage, memberships
from reranker.audit.measures.estimates import estimate
from reranker.audit.measures.tally import BLOCKS, Tally
from reranker.audit.measures.timeline import Timeline
from reranker.audit.measures.worst_queries import QueryLedger
from reranker.audit.report.findings import common_notes
from reranker.audit.report.outputs import Audit
from reranker.core.groups import Spellings
from reranker.core.measures import Floats, Ints, rank_order, top_rows
from reranker.core.policy import Attention, position_weights
from reranker.tables import group_frame


def audit_log(
    paths: str | Path | Iterable[str | Path],
    *,
    index: str | None = None,
    k: int | None = 10,
    attention: Attention = None,
    expected_groups: Iterable[str] = (),
    min_count: int = 0,
) -> Audit:
    """Measure what callers were served, beside the engine's, the model's and the fair order.

    `paths` are log files or folders, and `index` keeps one index's searches. The other options
    are those of `compare`. Memory does not grow with the log.
    """
    selection = Selection([paths] if isinstance(paths, str | Path) else list(paths), index)
    tally, timeline, ledger = Tally(k), Timeline(), QueryLedger()
    spellings: dict[str, Spellings] = {}
    for searches in selection.batches():
        batch, promised, delivered = _batch(searches, spellings, k)
        size = int(np.diff(batch.offsets).max())
        details = tally.add(batch, position_weights(attention, size, k))
        ledger.add([search.text for search in searches], details["served"])
        timeline.add(batch, np.array([search.seconds for search in searches]), promised, delivered)
    if not selection.measured:
        raise EvenrankError(selection.why_empty())
    if not tally.has_groups:
        raise EvenrankError(
            f"No hit in {selection.source} has a group. Check `group` in the proxy's settings."
        )

    estimates = estimate(tally, _stages(selection), expected_groups, min_count)
    shares = timeline.shares()
    if not selection.constrained:
        shares["promised"] = np.nan
    return Audit(
        **vars(estimates),
        by_query=ledger.by_query("served"),
        audited="served",
        attribute=tally.primary,
        k=k,
        min_count=min_count,
        queries=selection.measured,
        rows=tally.rows,
        source=selection.source,
        merit="the logged relevance"
        if estimates.overall["disparate_treatment_ratio"].notna().any()
        else "",
        notes=[*selection.notes(k), *common_notes(tally, estimates, min_count)],
        statuses={"served": dict(selection.statuses.most_common())},
        timeline=shares,
    )


def _stages(selection: Selection) -> list[str]:
    model = ["model"] if selection.with_model else []
    fair = ["fair"] if selection.in_shadow and selection.constrained else []
    if selection.in_shadow == selection.measured or not (model or selection.constrained):
        return ["served", *model, *fair]  # what was served is the engine's order
    return ["retrieval", *model, *fair, "served"]


def _batch(
    searches: list[Search], spellings: dict[str, Spellings], k: int | None
) -> tuple[Batch, Floats, Floats]:
    """The searches as a batch, and each row's promised and delivered exposure."""
    windows = [search.window for search in searches]
    sizes = [len(window.ids) for window in windows]
    offsets = np.cumsum([0, *sizes])
    utilities = _joined((window.utilities for window in windows), np.float64)
    promised = _joined((window.exposure for window in windows), np.float64)
    starts = offsets[:-1].repeat(sizes)
    drawn = _joined((search.ranking for search in searches), np.int64) + starts
    by_utility = rank_order(utilities, offsets)

    # Promises were made under each search's own policy, whatever the audit's attention is.
    weights = np.concatenate([search.attention for search in searches])
    shown_offsets = np.cumsum([0, *(len(search.shown) for search in searches)])
    shown = _joined((search.shown for search in searches), np.int64)
    page = _page(shown, shown_offsets, offsets, None)
    delivered = np.zeros(len(promised))
    delivered[page.rows] = weights[starts[page.rows] + page.ranks]

    best = np.add.reduceat(utilities[by_utility] * weights, offsets[:-1])
    cost = np.maximum(best - np.add.reduceat(utilities * promised, offsets[:-1]), 0)
    signed = bool(utilities.min() < 0)
    live = np.array([not search.shadow for search in searches])
    stages = {
        "retrieval": Stage.fixed(np.arange(len(drawn)), offsets, k),
        "model": Stage.fixed(by_utility, offsets, k),
        "fair": replace(
            Stage.fixed(drawn, offsets, k), best_utility=best, cost=cost, signed=signed
        ),
        "served": replace(
            _page(shown, shown_offsets, offsets, k),
            best_utility=np.where(live, best, np.nan),
            cost=np.where(live, cost, np.nan),
            signed=signed,
        ),
    }
    groups = {
        attribute: list(chain.from_iterable(window.groups[attribute] for window in windows))
        for attribute in windows[0].groups
    }
    attributes = memberships(pd.DataFrame(group_frame(groups)), spellings, lone=next(iter(groups)))
    # Repeats of one draw are not independent, so they are resampled together.
    blocks = np.array([zlib.crc32(search.draw.encode()) % BLOCKS for search in searches])
    calibrated = np.repeat([search.calibrated for search in searches], sizes)
    merit = np.where(calibrated, utilities, np.nan)
    return Batch(offsets, blocks, attributes, stages, merit=merit), promised, delivered


def _page(shown: Ints, shown_offsets: Ints, offsets: Ints, k: int | None) -> Stage:
    """What callers got, less the hits that were not in the window (-1 in `shown`)."""
    top, queries, ranks = top_rows(shown_offsets, k)
    kept = shown[top] >= 0
    rows = shown[top] + offsets[queries]
    return Stage.of(rows[kept], queries[kept], ranks[kept], len(offsets) - 1)


def _joined(lists: Iterable[list[Any]], dtype: type[Any]) -> NDArray[Any]:
    return np.fromiter(chain.from_iterable(lists), dtype)
