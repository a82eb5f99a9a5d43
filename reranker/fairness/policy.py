"""What a policy is, and how settings name one."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from numpy.typing import ArrayLike

from indexer.errors import EvenrankError
from reranker.core.distribution import RankingDistribution
from reranker.core.policy import Attention, Depth
from reranker.fairness.inputs import Groups, check_constraint
from reranker.fairness.policies.exposure import KINDS, FairExposure
from reranker.fairness.policies.fair_star import FairStar
from reranker.fairness.shares import GivenShares

CONSTRAINTS = (*KINDS, "fa_ir", "none")


class Policy(Protocol):
    """What orders a window: `FairExposure`, `FairStar` or `ExposureLedger`."""

    @property
    def needs_relevance(self) -> bool:
        """Whether utilities must be proportional to relevance, and not only in its order."""

    @property
    def needs_groups(self) -> bool: ...

    def solve(
        self,
        utilities: ArrayLike,
        groups: Groups = None,
        shares: GivenShares | None = None,
        *,
        pinned: Sequence[int] = (),
        tiers: Sequence[int] | None = None,
    ) -> RankingDistribution:
        """Plan one window, as `FairExposure.solve` describes."""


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
    max_cost: float | None = None,
) -> Policy | None:
    """The policy for a constraint's name, or None for "none".

    `alpha` is that of `FairStar`, and the other options are those of `FairExposure`.
    """
    check_constraint(constraint, CONSTRAINTS)
    if constraint == "none":
        return None
    common: dict[str, Any] = {
        "protected": protected,
        "depth": depth,
        "attention": attention,
        "shares": shares,
        "intersect": intersect,
    }
    if constraint != "fa_ir":
        return FairExposure(constraint, tolerance=tolerance, max_cost=max_cost, **common)
    if tolerance or max_cost is not None:
        option = "tolerance" if tolerance else "max_cost"
        raise EvenrankError(f"fa_ir has no {option}. Lower alpha, or the protected share.")
    return FairStar(alpha=alpha, **common)
