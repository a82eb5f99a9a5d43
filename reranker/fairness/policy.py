"""What a policy is, and how settings name one."""

from collections.abc import Sequence
from typing import Any, Protocol

from numpy.typing import ArrayLike

from indexer.errors import EvenrankError
from reranker.core.distribution import RankingDistribution
from reranker.core.policy import DEFAULT_CONSTRAINT
from reranker.fairness.inputs import Groups, check_constraint
from reranker.fairness.policies.exposure import KINDS, FairExposure
from reranker.fairness.policies.fair_star import FairStar
from reranker.fairness.policies.proportional import Prices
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
    constraint: str = DEFAULT_CONSTRAINT,
    *,
    scope: str = "query",
    alpha: float = 0.1,
    newcomers: object = None,
    prices: Prices | None = None,
    **options: Any,
) -> Policy | None:
    """The policy for each search that settings describe, or None for the constraint "none".

    It takes the `policy` of a record in the impression log, whose `prices` are those that the small
    groups had. `alpha` is that of `FairStar`, and the other options are those of `FairExposure`.
    """
    check_constraint(constraint, CONSTRAINTS)
    if constraint == "none":
        return None
    if scope != "query":
        raise EvenrankError(
            "A policy over traffic is an ExposureLedger. Its log replays with `ledger.replay`."
        )
    if newcomers:
        raise EvenrankError('`newcomers` are counted in a ledger, so they need scope = "traffic".')
    if constraint != "fa_ir":
        return FairExposure(constraint, **options).with_books(prices=prices)
    tolerance, max_cost = options.pop("tolerance", 0), options.pop("max_cost", None)
    if tolerance or max_cost is not None:
        option = "tolerance" if tolerance else "max_cost"
        raise EvenrankError(f"fa_ir has no {option}. Lower alpha, or the protected share.")
    for name in ("due", "shares_are_counts"):  # it has no small groups
        options.pop(name, None)
    return FairStar(options.pop("protected", None), alpha=alpha, **options)
