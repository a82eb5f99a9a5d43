"""Policies that turn utilities and groups into a fair distribution of rankings."""

from reranker.fairness.policies.birkhoff import decompose
from reranker.fairness.policies.exposure import FairExposure
from reranker.fairness.policies.fair_star import FairStar, failure_rate, minimum_counts
from reranker.fairness.policies.general import Constraint, solve_general
from reranker.fairness.policies.tradeoffs import TradeoffPoint, tradeoff, tradeoff_over
from reranker.fairness.policy import CONSTRAINTS, make_policy

__all__ = [
    "CONSTRAINTS",
    "Constraint",
    "FairExposure",
    "FairStar",
    "TradeoffPoint",
    "decompose",
    "failure_rate",
    "make_policy",
    "minimum_counts",
    "solve_general",
    "tradeoff",
    "tradeoff_over",
]
