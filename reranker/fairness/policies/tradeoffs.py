"""What each tolerance costs."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import ArrayLike

from reranker.core.distribution import RankingDistribution
from reranker.core.policy import DEFAULT_CONSTRAINT
from reranker.fairness.inputs import Groups
from reranker.fairness.policies.exposure import FairExposure

TOLERANCES = (0.0, 0.05, 0.1, 0.2, 0.3, 0.5, 1.0)  # the last constrains nothing


@dataclass
class TradeoffPoint:
    """Expected utility and cost at one tolerance, summed over the windows."""

    tolerance: float
    utility: float = 0.0
    cost_of_fairness: float = 0.0
    statuses: Counter[str] = field(default_factory=Counter)

    def add(self, plan: RankingDistribution) -> None:
        self.utility += plan.utility
        self.cost_of_fairness += plan.cost_of_fairness
        self.statuses[plan.status] += 1


def tradeoff(
    utilities: ArrayLike,
    groups: Groups = None,
    constraint: str = DEFAULT_CONSTRAINT,
    *,
    tolerances: Sequence[float] = TOLERANCES,
    **options: Any,
) -> list[TradeoffPoint]:
    """What one window's plan is worth at each tolerance.

    Args:
        utilities, groups: as in `FairExposure.solve`.
        constraint, options: as in `FairExposure`, `max_cost` included.
        tolerances: the points of the curve.

    Returns:
        One point for each tolerance, in their order.
    """
    return tradeoff_over([(utilities, groups)], constraint, tolerances=tolerances, **options)


def tradeoff_over(
    windows: Iterable[tuple[ArrayLike, Groups]],
    constraint: str = DEFAULT_CONSTRAINT,
    *,
    tolerances: Sequence[float] = TOLERANCES,
    **options: Any,
) -> list[TradeoffPoint]:
    """The same over many (utilities, groups), such as `Reranker.windows(table)`.

    Each is planned alone. `evenrank tradeoff` also counts the small groups that a table evens.
    """
    policies = [FairExposure(constraint, tolerance=one, **options) for one in tolerances]
    points = [TradeoffPoint(policy.tolerance) for policy in policies]
    for utilities, groups in windows:
        for policy, point in zip(policies, points, strict=True):
            point.add(policy.solve(utilities, groups))
    return points
