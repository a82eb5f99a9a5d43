"""Policies that turn utilities and groups into a fair distribution of rankings."""

from reranker.fairness.birkhoff import decompose
from reranker.fairness.exposure import FairExposure
from reranker.fairness.fair_star import FairStar, failure_rate, minimum_counts
from reranker.fairness.general import Constraint, solve_general
from reranker.fairness.policy import CONSTRAINTS, Policy, make_policy
from reranker.fairness.tradeoffs import TradeoffPoint, tradeoff, tradeoff_over

__all__ = [
    "CONSTRAINTS",
    "Constraint",
    "FairExposure",
    "FairStar",
    "Policy",
    "TradeoffPoint",
    "decompose",
    "failure_rate",
    "make_policy",
    "minimum_counts",
    "solve_general",
    "tradeoff",
    "tradeoff_over",
]
