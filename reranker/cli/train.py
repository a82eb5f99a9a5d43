"""`evenrank train`: fit a ranking model."""

import argparse
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from indexer.errors import EvenrankError
from reranker.cli import options

if TYPE_CHECKING:
    from reranker.features import Provenance
    from reranker.training.estimator import Estimator

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("table", type=Path, metavar="TABLE", help="judged rows with features and groups")
    add("--out", type=Path, required=True, metavar="MODEL", help="the JSON file to write")
    add(
        "--method",
        choices=["deltr", "lightgbm", "deltr-lightgbm"],
        default="deltr",
        help="linear DELTR (default), LambdaMART, or trees boosted on the DELTR loss",
    )
    add("--feature-model", action="store_true", help="give DELTR a LambdaMART score as a feature")
    add(
        "--protected",
        action="append",
        metavar="GROUP",
        help="repeatable (default: every group, against the rest)",
    )
    add(
        "--gamma",
        type=_gamma,
        default="auto",
        metavar="NUMBER|auto",
        help="the weight of the exposure penalty; 0 is ListNet (default: auto)",
    )
    add("--colorblind", action="store_true", help="the score never reads a document's group")
    add(
        "--target",
        type=float,
        default=0.99,
        metavar="RATIO",
        help="the exposure ratio that auto aims for (default: 0.99)",
    )
    add("--depth", type=int, metavar="N", help="ranks that count in that ratio (default: all)")
    add(
        "--feature",
        action="append",
        metavar="NAME",
        help="train on this column; repeatable (default: every numeric one)",
    )
    add("--qrels", type=Path, metavar="FILE", help="take the labels from this file")
    add("--seed", type=int, default=0, help="decides which queries are held out (default: 0)")
    add("--scheduler", metavar="ADDRESS", help="train on a Dask cluster, from a Parquet folder")
    options.add_table_options(parser)


def run(arguments: argparse.Namespace) -> None:
    from indexer.basics.atomic import atomic_path
    from reranker.features import Provenance
    from reranker.training.datasets.prepare import REQUIRED

    estimator = _estimator(arguments)
    provenance = Provenance.beside(arguments.table)
    options.check_apart([arguments.out], [arguments.table, arguments.qrels, arguments.groups_from])
    # Entered first, so that a path that cannot be written fails before the training.
    with atomic_path(arguments.out) as scratch:
        if arguments.scheduler:
            _fit_on_cluster(estimator, arguments, provenance)
        else:
            qrels = options.read_qrels(arguments)
            require = ("qid", "docno") if arguments.qrels else REQUIRED
            table = options.read_input(arguments.table, arguments, require, arguments.feature or ())
            estimator.fit(table, qrels, provenance=provenance)
        estimator.model_.save(scratch)
    print(estimator.report_)
    log.info("Wrote %s, version %s.", arguments.out, estimator.model_.version)


def _estimator(arguments: argparse.Namespace) -> "Estimator":
    from reranker.training import DELTR, BoostedDELTR, LambdaMART

    if arguments.feature_model and arguments.method != "deltr":
        raise EvenrankError("--feature-model feeds linear DELTR. Leave out it or --method.")
    common = {
        "protected": arguments.protected,
        "depth": arguments.depth,
        "features": arguments.feature,
        "random_state": arguments.seed,
    }
    if arguments.method == "lightgbm":
        if arguments.gamma not in ("auto", 0):
            raise EvenrankError(
                "LambdaMART has no exposure penalty. For trees with --gamma, "
                "use --method deltr-lightgbm."
            )
        return LambdaMART(**common)
    common |= {name: getattr(arguments, name) for name in ("gamma", "colorblind", "target")}
    if arguments.method == "deltr-lightgbm":
        return BoostedDELTR(**common)
    return DELTR(**common, feature_model=arguments.feature_model)


def _fit_on_cluster(
    estimator: "Estimator", arguments: argparse.Namespace, provenance: "Provenance"
) -> None:
    from reranker.training.distributed import fit_on_cluster

    if arguments.qrels or arguments.groups_from or arguments.groups_from_index:
        raise EvenrankError("With --scheduler, the table must hold its own labels and groups.")
    fit_on_cluster(
        estimator,
        arguments.table,
        arguments.scheduler,
        columns=dict(arguments.column),
        groups=arguments.group,
        provenance=provenance,
    )


def _gamma(text: str) -> float | str:
    try:
        return "auto" if text.lower() == "auto" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number nor `auto`") from None
