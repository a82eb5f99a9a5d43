"""`evenrank rerank`: apply a model and a constraint to a table, with no cluster."""

import argparse
import logging
import secrets
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from indexer.errors import EvenrankError, did_you_mean
from reranker.cli import options

if TYPE_CHECKING:
    from reranker.fairness import Policy
    from reranker.pipeline import Reranker, Windows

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
    from reranker.fairness import make_policy
    from reranker.tables import check_writable, write_table

    seed = secrets.randbelow(10**9) if arguments.seed is None else arguments.seed
    if seed < 0:
        raise EvenrankError(f"--seed must not be negative; got {seed}.")
    check_writable(arguments.out)
    options.check_apart([arguments.out], [arguments.model, arguments.groups_from])
    policy = make_policy(**options.policy(arguments).options)
    reranker, windows = read_windows(arguments, policy)
    result = reranker.rerank(windows, seed)
    write_table(result.table, arguments.out)

    print(f"Wrote {arguments.out}. Rows: {len(result.table):,}. Queries: {len(windows):,}.")
    if policy is None:
        return
    print(f"Status: {_counts(result.statuses)}.")
    if result.missing_groups:
        print(f"Queries that lack a group with a share: {_counts(result.missing_groups)}.")
    cost = describe_cost(result.sorted_utility - result.utility, result.sorted_utility, windows)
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
    """Refuse a misspelt group, which would otherwise leave the table quietly unconstrained."""
    from indexer.basics.groups import group_key, group_names

    cells: list[Any] = [cell for values in windows.groups.values() for cell in set(values)]
    if arguments.intersect:
        cells += windows.table["group"].dropna().unique().tolist()
    known = {group_key(name): name for name in sorted(group_names(cells))}
    if not known:
        raise EvenrankError(f"No row of {arguments.table} has a group. Check --group.")
    for name in [*(arguments.protected or ()), *dict(arguments.share)]:
        if group_key(name) in known:
            continue
        message = (
            f"No row of {arguments.table} is in the group {name!r}."
            f"{did_you_mean(name, known.values())} Groups: {', '.join([*known.values()][:20])}."
        )
        if name in (arguments.protected or ()):
            raise EvenrankError(message)
        log.warning(message)


def _counts(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.most_common())
