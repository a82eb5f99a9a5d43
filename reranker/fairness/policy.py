"""What a policy is, and how settings name one."""

from collections.abc import Iterable
from typing import Any, Protocol

from numpy.typing import ArrayLike

from indexer.errors import EvenrankError, did_you_mean
from reranker.core.distribution import RankingDistribution
from reranker.core.policy import Attention, Depth
from reranker.fairness.inputs import Groups
from reranker.fairness.policies.exposure import KINDS, FairExposure
from reranker.fairness.policies.fair_star import FairStar
from reranker.fairness.shares import GivenShares

CONSTRAINTS = (*KINDS, "fa_ir", "none")


class Policy(Protocol):
    @property
    def needs_relevance(self) -> bool: ...

    @property
    def needs_groups(self) -> bool: ...

    def solve(
        self, utilities: ArrayLike, groups: Groups = None, shares: GivenShares | None = None
    ) -> RankingDistribution: ...


def make_policy(
    constraint: str,
    *,
    depth: Depth = "auto",
    attention: Attention = None,
    tolerance: float = 0.0,
    protected: Iterable[Any] | None = None,
    shares: GivenShares | None = None,
    intersect: bool = False,
    alpha: float = 0.1,
) -> Policy | None:
    """The policy for a constraint's name, or None for "none"."""
    if constraint not in CONSTRAINTS:
        raise EvenrankError(
            f"Unknown constraint {constraint!r}.{did_you_mean(str(constraint), CONSTRAINTS)} "
            f"Constraints: {', '.join(CONSTRAINTS)}."
        )
    if constraint == "none":
        return None
    common: dict[str, Any] = {"depth": depth, "attention": attention, "intersect": intersect}
    if constraint != "fa_ir":
        return FairExposure(
            constraint, tolerance=tolerance, protected=protected, shares=shares, **common
        )
    if tolerance:
        raise EvenrankError("fa_ir has no tolerance. Lower alpha, or the protected share.")
    return FairStar(protected, alpha=alpha, shares=shares, **common)
