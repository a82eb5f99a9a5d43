"""Learning to rank: estimators that turn a judged table into a `reranker.models.Model`."""

from reranker.training.fair_labels import fair_labels
from reranker.training.methods import DELTR, BoostedDELTR, ImportedBooster, LambdaMART
from reranker.training.report import Report

__all__ = ["DELTR", "BoostedDELTR", "ImportedBooster", "LambdaMART", "Report", "fair_labels"]
