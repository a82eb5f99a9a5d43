"""Estimate what closing a gap would cost, by trying the default policy on some of the searches."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from indexer.errors import EvenrankError
from reranker.audit.result import Result
from reranker.core.measures import ndcg, ratio
from reranker.core.policy import PolicyDescription
from reranker.tables import by_query

SEARCHES = 100  # few enough for plain Python, so that the audit never waits for numba
# Enough to lift every group over four fifths of its due.
LEDGER_OPTIONS = "--scope traffic --tolerance 0.1"


@dataclass(frozen=True)
class CostEstimate:
    """From one draw for each search of a sample. A figure that the data cannot give is NaN."""

    options: str  # these make the command measure it on every search
    searches: int = 0  # in the sample
    places_changed: float = np.nan  # how many results of the top k are new, on an average page
    relative_cost: float = np.nan  # the share of the score that it gives up
    relative_ndcg_change: float = np.nan


def estimate_cost(result: Result) -> CostEstimate | None:
    """None if reordering cannot close the gap, or a policy has already been tried on it."""
    rules, rates = result.rules, result.rates()
    gaps = {gap.measure for gap in result.verdicts[result.main_stage].gaps} - {"outcome", "window"}
    was_tried = any(result.rates(stage).share_of_searches("promised") for stage in result.stages)
    is_measuring_only = rates.is_pages_only or rates.members.weights is not None
    if not (gaps and result.real) or was_tried or result.coverage or is_measuring_only:
        return None
    if result.crowded:  # a ledger acts as groups fall behind, so a sample understates its price
        return CostEstimate(f"{LEDGER_OPTIONS} --due {rates.due}")
    given: dict[str, Any] = {"depth": result.k or "all", "attention": rules.attention}
    given |= {"protected": list(rules.protected) or None, "shares": dict(rules.shares) or "window"}
    options, sample = "--constraint proportional", result.measured.kept.sample(SEARCHES)
    # A policy refuses scores that disagree with the ranks. The ranks alone still give a price.
    for table in (sample, sample.drop(columns="score", errors="ignore")):
        with suppress(EvenrankError):
            return CostEstimate(options, *_tried(table, PolicyDescription(**given), result.k))
    return None


def _tried(
    table: pd.DataFrame, policy: PolicyDescription, k: int | None
) -> tuple[int, float, float, float]:
    from reranker.pipeline import Reranker, build_policy  # slow to import

    reranker, searches = Reranker(policy=build_policy(policy)), table["qid"].nunique()
    fair = reranker.rerank(reranker.windows(table.assign(was=table["rank"])), random_state=0)
    is_new = (fair.table["rank"] < (k or np.inf)) & (fair.table["was"] >= (k or np.inf))
    has_utility = "score" in table and table["score"].min() >= 0 < fair.sorted_utility
    cost = 1 - fair.utility / fair.sorted_utility if has_utility else np.nan
    change = ratio(_relevance(fair.table, k), _relevance(table, k)) - 1
    return searches, float(is_new.sum() / searches), cost, float(change)


def _relevance(table: pd.DataFrame, k: int | None) -> Any:
    rows, offsets = by_query(table)
    return np.nansum(ndcg(table["label"].to_numpy()[rows], offsets, k) if "label" in table else 0)
