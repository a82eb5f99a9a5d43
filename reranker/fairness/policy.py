"""The policy that settings name."""

from typing import Any

from indexer.errors import EvenrankError
from reranker.core.policy import DEFAULT_CONSTRAINT
from reranker.fairness.inputs import check_constraint
from reranker.fairness.policies.base import QueryPolicy
from reranker.fairness.policies.exposure import KINDS, FairExposure
from reranker.fairness.policies.fair_star import FairStar
from reranker.fairness.policies.proportional import Prices

CONSTRAINTS = (*KINDS, "fa_ir", "none")


def make_policy(
    constraint: str = DEFAULT_CONSTRAINT,
    *,
    scope: str = "query",
    alpha: float = 0.1,
    newcomers: object = None,
    prices: Prices | None = None,
    **options: Any,
) -> QueryPolicy | None:
    """The policy for each search that settings describe, or None if a plain sort will do.

    It takes the `policy` of a record in the impression log, whose `prices` are those that the small
    groups had. `alpha` is that of `FairStar`, and the other options are those of `FairExposure`.
    """
    check_constraint(constraint, CONSTRAINTS)
    if constraint == "none":
        of_a_sort = ("attention", "depth", "max_per_page")
        kept = {key: value for key, value in options.items() if key in of_a_sort}
        return QueryPolicy(**kept) if kept.get("max_per_page") else None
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
