"""Estimate what closing a gap would cost, by trying the default policy on some of the searches."""

from dataclasses import dataclass, replace
from math import nan

import pandas as pd

from indexer.errors import EvenrankError
from reranker.audit.inputs.table import Table
from reranker.audit.measures.measuring import measure
from reranker.audit.result import Result
from reranker.core.policy import PolicyDescription

SEARCHES = 200
LEDGER_SEARCHES = 1000  # a ledger acts only once it has seen a group fall behind
LEDGER_TOLERANCE = 0.1  # enough to lift every group over four fifths of its due


@dataclass(frozen=True)
class CostEstimate:
    """A what-if on a sample. A figure that the data cannot give is NaN."""

    options: str  # these make the command measure it on every search
    searches: int  # in the sample
    places_changed: float  # how many results of the top k are new, on an average page
    relative_cost: float  # the share of the score that it gives up
    relative_ndcg_change: float
    ratio_reached: float  # the exposure ratio


def estimate_cost(result: Result) -> CostEstimate | None:
    """None if reordering cannot close the gap, or a policy has already been tried on it."""
    source, rules = result.measured.source, result.rules
    gaps = [
        g for g in result.verdicts[result.main_stage].gaps if g.measure not in ("outcome", "window")
    ]
    has_policy = any(result.rates(s).by_list["with cost_of_fairness"].any() for s in result.stages)
    is_measuring_only = result.rates().is_pages_only or result.rates().members.weights is not None
    if not (gaps and result.real) or has_policy or is_measuring_only:
        return None
    policy = PolicyDescription(depth=result.k or "all", attention=rules.attention)  # type: ignore[arg-type]
    policy.protected, policy.shares = list(rules.protected) or None, dict(rules.shares) or "window"
    options = f"--constraint {policy.constraint}"
    if result.crowded:
        policy = PolicyDescription(depth=policy.depth, attention=policy.attention, scope="traffic")
        policy.tolerance, options = (
            LEDGER_TOLERANCE,
            f"--scope traffic --tolerance {LEDGER_TOLERANCE}",
        )
    sample = result.measured.kept.sample(source, LEDGER_SEARCHES if result.crowded else SEARCHES)
    # A policy refuses scores that disagree with the ranks. The ranks alone still give a price.
    for table in (sample, sample.drop(columns="score", errors="ignore")):
        try:
            real, fair = _tried(table, policy, result)
        except EvenrankError:
            continue
        return CostEstimate(
            options,
            table["qid"].nunique(),
            fair["places_changed"],
            fair["relative_cost"] if "score" in table else nan,
            fair["ndcg"] / real["ndcg"] - 1 if real["ndcg"] > 0 else nan,
            nan if result.crowded else fair["within_query_ratio"],
        )
    return None


def _tried(
    table: pd.DataFrame, policy: PolicyDescription, result: Result
) -> list[dict[str, float]]:
    """The figures of a table's own order, and of the policy's."""
    from reranker.pipeline import Reranker, build_policy  # slow to import

    stages = {"real": None, "fair": Reranker(policy=build_policy(policy))}
    whole = dict.fromkeys(["by", "since", "until", "about", "reference"])
    rules = replace(result.rules, min_count=0, catalogue={}, **whole)  # type: ignore[arg-type]
    tried = Result(measure(Table(table, None, stages, "the sample", rules)))
    return [tried.figures(stage) for stage in stages]
