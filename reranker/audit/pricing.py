"""Estimate what closing a gap would cost, by trying equal exposure on a sample of the searches."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import isnan, nan
from typing import Any

import pandas as pd

from indexer.errors import EvenrankError
from reranker.audit.inputs.runs import RunTable
from reranker.audit.measures.concentration import MANY_GROUPS
from reranker.audit.measures.estimates import Roster, estimate, rosters
from reranker.audit.measures.rules import FOUR_FIFTHS, Rules
from reranker.audit.result import Result
from reranker.audit.table_meter import TableMeter
from reranker.core.policy import PolicyDescription

SEARCHES = 200
LEDGER_SEARCHES = 1000  # a ledger acts only once it has seen a group fall behind
LEDGER_TOLERANCE = 0.2  # enough to lift every group over three quarters of its due


@dataclass(frozen=True)
class CostEstimate:
    """A what-if on a sample. A figure that the data cannot give is NaN."""

    options: str  # these make the command measure it on every search
    searches: int  # in the sample
    relative_cost: float  # the share of the score that it gives up
    relative_ndcg_change: float
    ratio_reached: float  # the exposure ratio, or the impact ratio if that was the only gap


def sample_size(groups: Mapping[str, Roster]) -> int:
    """How many searches to keep for `estimate_cost`."""
    most = max(len(roster.names) for roster in groups.values())
    return LEDGER_SEARCHES if most > MANY_GROUPS else SEARCHES


def estimate_cost(result: Result) -> CostEstimate | None:
    """For a real ranking that has a gap. None if the data has nothing to price it with."""
    sample = result.sample
    if sample is None:
        return None
    policy, measure, options = _remedy(result)
    # The solver refuses scores that disagree with the ranks. The labels may still give a price.
    for table in (sample, sample.drop(columns="score", errors="ignore")):
        if table.empty or not ("score" in table or "label" in table):
            return None
        try:
            real, fair = _tried(table, policy, result.rules)
        except EvenrankError:
            continue
        cost = fair["relative_cost"] if "score" in table else nan
        ndcg_change = fair["ndcg"] / real["ndcg"] - 1 if real["ndcg"] > 0 else nan
        if isnan(cost) and isnan(ndcg_change):
            return None
        reached = nan if result.crowded else fair[measure]
        return CostEstimate(options, table["qid"].nunique(), cost, ndcg_change, reached)
    return None


def _remedy(result: Result) -> tuple[PolicyDescription, str, str]:
    """The policy for this kind of gap, the ratio that it evens, and its options on the command."""
    attention: Any = result.rules.attention
    policy = PolicyDescription(depth=result.k or "all", attention=attention)
    if result.crowded:
        policy.scope, policy.tolerance = "traffic", LEDGER_TOLERANCE
        return policy, "exposure_ratio", f"--scope traffic --tolerance {LEDGER_TOLERANCE}"
    policy.intersect = len(result.attributes) > 1
    options = "--constraint demographic_parity" + (" --intersect" if policy.intersect else "")
    groups = result.stage_rows(result.real)
    exposure_is_even = groups[["exposure_ratio", "within_query_ratio"]].min().min() >= FOUR_FIFTHS
    if result.k and exposure_is_even:  # the gap is in who reaches the top
        policy.attention = [1.0] * result.k
        return policy, "impact_ratio", f"{options} --attention {','.join('1' * result.k)}"
    return policy, "exposure_ratio", options


def _tried(table: pd.DataFrame, policy: PolicyDescription, rules: Rules) -> list[dict[Any, float]]:
    """The figures of a table's own order, and of the policy's."""
    from reranker.pipeline import Reranker, build_policy  # slow to import

    stages = {"real": None, "fair": Reranker(policy=build_policy(policy))}
    rules = replace(rules, min_count=0)  # that number is for all the searches
    meter = TableMeter(RunTable(table, None, rules.k, "the sample"), stages, rules)
    tally, *_ = meter.measure()
    groups = rosters(tally, meter.attributes, rules, pages_only=False)
    overall = estimate(tally, groups, {name: name for name in stages}, "real", rules).overall
    return overall.to_dict("records")
