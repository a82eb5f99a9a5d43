"""Policies that turn utilities and groups into a fair distribution of rankings."""

from reranker.fairness.exposure import FairExposure
from reranker.fairness.fair_star import FairStar, failure_rate, minimum_counts
from reranker.fairness.policy import CONSTRAINTS, Policy, make_policy

__all__ = [
    "CONSTRAINTS",
    "FairExposure",
    "FairStar",
    "Policy",
    "failure_rate",
    "make_policy",
    "minimum_counts",
]
