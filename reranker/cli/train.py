"""`evenrank train`: fit a ranking model."""

import argparse
import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
        help="linear DELTR (default), LambdaMART, or trees boosted on the DELTR loss",
    )
    add("--feature-model", action="store_true", help="give DELTR a LambdaMART score as a feature")
    add(
        "--from-lightgbm",
        type=Path,
        metavar="BOOSTER",
        help="keep the scores of this saved booster, and add a calibration",
    )
    add(
        "--tree",
        action="append",
        default=[],
        type=partial(options.named_number, like="num_leaves=31"),
        metavar="NAME=VALUE",
        help="a setting of LightGBM, as in num_leaves=31; repeatable",
    )
    add(
        "--protected",
        action="append",
        metavar="GROUP",
        help="a group to raise to the target; repeatable (default: whichever trail)",
    )
    add(
        "--gamma",
        type=_gamma,
        default="auto",
        metavar="NUMBER|auto",
        help="auto guards every group; a number is the paper's γ, and 0 ListNet (default: auto)",
    )
    add("--colorblind", action="store_true", help="the score never reads a document's group")
    add(
        "--target",
        type=float,
        default=0.99,
        metavar="RATIO",
        help="the exposure ratio that auto aims for (default: 0.99)",
    )
    add(
        "--depth",
        type=options.depth,
        metavar="N|all",
        help="ranks that count in that ratio (default: the settings', or 10)",
    )
    add(
        "--attention",
        type=options.attention,
        metavar="CURVE",
        help="log, geometric, weights or a file from `clicks` (default: the settings', or log)",
    )
    add("--index", metavar="NAME", help="which index of the settings, if they have several")
    add(
        "--feature",
        action="append",
        metavar="NAME",
        help="train on this column; repeatable (default: every one that is safe)",
    )
    add("--qrels", type=Path, metavar="FILE", help="take the labels from this file")
    add("--seed", type=int, default=0, help="decides which queries are held out (default: 0)")
    add("--scheduler", metavar="ADDRESS", help="train on a Dask cluster, from a Parquet folder")
    options.add_table_options(parser)


def run(arguments: argparse.Namespace) -> None:
    from indexer.basics.atomic import atomic_path
    from reranker.features import Provenance
    from reranker.training import DELTR
    from reranker.training.datasets.prepare import REQUIRED

    estimator = _estimator(arguments)
    provenance = Provenance.beside(arguments.table)
    inputs = [arguments.table, arguments.qrels, arguments.groups_from, arguments.from_lightgbm]
    options.check_apart([arguments.out], inputs)
    # Entered first, so that a path that cannot be written fails before the training.
    with atomic_path(arguments.out) as scratch:
        if arguments.scheduler:
            _fit_on_cluster(estimator, arguments, provenance)
        else:
            qrels = options.read_qrels(arguments)
            require = ("qid", "docno") if arguments.qrels else REQUIRED
            features = estimator.named_features()
            # A linear fit works in single precision anyway.
            is_linear = isinstance(estimator, DELTR) and not estimator.feature_model
            table = options.read_input(arguments.table, arguments, require, features, is_linear)
            estimator.fit(table, qrels=qrels, provenance=provenance)
        estimator.model_.save(scratch)
    print(estimator.report_)
    log.info("Wrote %s, version %s.", arguments.out, estimator.model_.version)


def _estimator(arguments: argparse.Namespace) -> "Estimator":
    from reranker.training import DELTR, BoostedDELTR, ImportedBooster, LambdaMART

    common = {
        "protected": arguments.protected,
        "features": arguments.feature,
        "random_state": arguments.seed,
        **_seen_ranks(arguments),
    }
    if arguments.from_lightgbm:
        trains = arguments.method or arguments.feature_model or arguments.tree
        if trains or arguments.gamma not in ("auto", 0) or arguments.scheduler:
            raise EvenrankError(
                "--from-lightgbm keeps the booster's scores, and trains nothing. Leave out "
                "--method, --feature-model, --tree, --gamma and --scheduler."
            )
        return ImportedBooster(booster=arguments.from_lightgbm, **common)
    if arguments.feature_model and arguments.method not in (None, "deltr"):
        raise EvenrankError("--feature-model feeds linear DELTR. Leave out it or --method.")
    common["tree_settings"] = dict(arguments.tree)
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


def _seen_ranks(arguments: argparse.Namespace) -> dict[str, Any]:
    """The depth and attention to aim at: the options', or else those that the settings serve."""
    from reranker.core.policy import PolicyDescription

    name = arguments.index or arguments.groups_from_index
    settings = options.settings(arguments, required=bool(name))
    served = PolicyDescription()
    if name or len(settings.indices) == 1:
        served = settings.index(name)
    elif settings.indices:
        log.info("The settings have several indices. To aim at the page of one, give --index.")
    # The default depth stays "auto", which gives way on a few long lists.
    is_default = served.seen_ranks == PolicyDescription(attention=served.attention).seen_ranks
    return {
        "depth": arguments.depth or ("auto" if is_default else served.depth),
        "attention": arguments.attention or served.attention,
    }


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
