"""`evenrank tradeoff`: what each tolerance costs on a table."""

import argparse

from indexer.errors import EvenrankError
from reranker.cli import options
from reranker.cli.rerank import add_input_arguments, describe_cost, read_windows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument(
        "--tolerances",
        type=float,
        nargs="+",
        metavar="T",
        help="the points of the curve (default: 0 0.05 0.1 0.2 0.3 0.5 1)",
    )


def run(arguments: argparse.Namespace) -> None:
    from tqdm import tqdm

    from reranker.fairness.policies.exposure import KINDS, STATUSES
    from reranker.fairness.policies.tradeoffs import TOLERANCES, TradeoffPoint
    from reranker.pipeline import Reranker, build_policy

    description = options.policy(arguments)
    policy = build_policy(description)
    if description.constraint not in KINDS:
        raise EvenrankError(
            f"{description.constraint} has no tolerance. Choose one of {', '.join(KINDS)}."
        )
    _, windows = read_windows(arguments, policy)
    tolerances = set(arguments.tolerances or TOLERANCES)
    if arguments.tolerance:
        tolerances.add(arguments.tolerance)
    points = [TradeoffPoint(tolerance) for tolerance in sorted(tolerances)]
    for point in tqdm(points, unit=" tolerances", leave=False, disable=None):
        # As in `rerank`, so that the cost includes what is evened over the whole table.
        description.tolerance = point.tolerance
        reranker = Reranker(policy=build_policy(description))
        for _, plan, _ in reranker.planned(windows, windows.seeds(0)):
            point.add(plan)

    print(f"tolerance {'utility':>10} {' '.join(f'{name:>12}' for name in STATUSES)}  cost")
    for point in points:
        counts = " ".join(f"{point.statuses[name]:>12,}" for name in STATUSES)
        best = point.utility + point.cost_of_fairness
        cost = describe_cost(point.cost_of_fairness, best, windows)
        print(f"{point.tolerance:>9g} {point.utility / len(windows):>10.5g} {counts}  {cost}")
