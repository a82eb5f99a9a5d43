"""`evenrank rerank`: apply a model and a constraint to a table, with no cluster."""

import argparse
import logging
import secrets
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from indexer.errors import EvenrankError, did_you_mean
from reranker.cli import options

if TYPE_CHECKING:
    from reranker.ledger import ExposureLedger
    from reranker.pipeline import Policy, Reranker, Windows

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="TABLE",
        help=".csv, .tsv, .jsonl, .parquet, or .run for a TREC run",
    )
    parser.add_argument(
        "--seed", type=int, metavar="N", help="repeat a draw (default: a new one each run)"
    )


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("table", type=Path, help="one row per query and document")
    parser.add_argument(
        "--model", type=Path, help="score with this model (default: the column score, else rank)"
    )
    options.add_table_options(parser)
    options.add_policy_options(parser)


def run(arguments: argparse.Namespace) -> None:
    from reranker.ledger import ExposureLedger
    from reranker.pipeline import build_policy
    from reranker.tables import check_writable, write_table

    seed = secrets.randbelow(10**9) if arguments.seed is None else arguments.seed
    if seed < 0:
        raise EvenrankError(f"--seed must not be negative; got {seed}.")
    check_writable(arguments.out)
    options.check_apart([arguments.out], [arguments.model, arguments.groups_from])
    policy = build_policy(options.policy(arguments))
    reranker, windows = read_windows(arguments, policy)
    result = reranker.rerank(windows, seed)
    write_table(result.table, arguments.out)

    print(f"Wrote {arguments.out}. Rows: {len(result.table):,}. Queries: {len(windows):,}.")
    if policy is None:
        return
    draws = result.draws
    print(f"Status: {_counts(draws.statuses)}.")
    if draws.over_max_cost:
        print(f"Queries that --max-cost kept from being fair: {draws.over_max_cost:,}.")
    if draws.left_to_traffic:
        print(f"Queries with small groups, evened over the table: {draws.left_to_traffic:,}.")
    if draws.missing_groups:
        print(f"Queries that lack a group with a share: {_counts(draws.missing_groups)}.")
    cost = describe_cost(result.sorted_utility - result.utility, result.sorted_utility, windows)
    if isinstance(policy, ExposureLedger):  # it draws nothing, and answers for the whole table
        print(f"Cost of fairness: {cost}.\n{_describe_balances(policy)}")
    else:
        print(f"Cost of fairness: {cost}, in the draw of --seed {seed}.")


def read_windows(
    arguments: argparse.Namespace, policy: "Policy | None"
) -> tuple["Reranker", "Windows"]:
    """Read and score the table that the arguments name."""
    from reranker.models import load_model
    from reranker.pipeline import Reranker

    model = load_model(arguments.model) if arguments.model else None
    grouped = policy is not None and policy.needs_groups
    require = ("qid", "docno", "group") if grouped else ("qid", "docno")
    features = model.feature_names if model else ()
    table = options.read_input(arguments.table, arguments, require, features)
    if table.empty:
        raise EvenrankError(f"{arguments.table} has no rows.")
    reranker = Reranker(model, policy)
    windows = reranker.windows(table)
    if grouped:
        _check_groups(windows, arguments)
    if policy is not None and policy.needs_relevance and model is None:
        log.info(
            "%s takes the table's scores as relevance. That suits probabilities and grades, "
            "but not raw engine scores; for those, give a --model.",
            arguments.constraint,
        )
    return reranker, windows


def describe_cost(cost: float, best: float, windows: "Windows") -> str:
    """The cost per query, and as a percentage where utilities have a natural zero."""
    text = f"{max(cost, 0) / len(windows):.4g} utility per query"
    if best > 0 and windows.utilities.min() >= 0:
        text += f" ({max(cost, 0) / best:.2%})"
    return text


def _check_groups(windows: "Windows", arguments: argparse.Namespace) -> None:
    """Refuse a table with no groups, and point out a share whose group may be misspelt."""
    from indexer.basics.groups import group_names
    from reranker.core.groups import unknown_groups
    from reranker.pipeline import distinct_groups

    names = group_names(distinct_groups(windows.table))
    if not names:
        raise EvenrankError(f"No row of {arguments.table} has a group. Check --group.")
    for name in unknown_groups(dict(arguments.share), names):
        log.warning(
            "No row of %s is in the group %r.%s", arguments.table, name, did_you_mean(name, names)
        )


def _describe_balances(ledger: "ExposureLedger") -> str:
    balances = ledger.balances()
    balances = balances[balances["due"] > 0]
    if balances.empty:
        return "No group was due any exposure."
    group, due, received = next(balances.itertuples(name=None))
    return (
        f"Owed most, of {len(balances):,} groups: {group!r}, which received {received:,.1f} "
        f"of its due of {due:,.1f} ({received / due:.1%})."
    )


def _counts(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.most_common())
