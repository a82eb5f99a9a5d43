"""`evenrank audit`: report who gets seen, and what fairness costs."""

import argparse
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from indexer.errors import EvenrankError
from reranker.cli import options

if TYPE_CHECKING:
    import pandas as pd

    from reranker.audit import Audit
    from reranker.models import Model
    from reranker.pipeline import Reranker

log = logging.getLogger(__name__)

GATE_FAILED = 3  # apart from 1 and 2, which mean that the audit could not run
GATES = ("impact", "exposure", "within_query", "disparate_treatment", "disparate_impact")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        type=Path,
        metavar="TABLE|LOG|QUERIES",
        help="a table or TREC run; impression logs or their folder; or, with --index, queries",
    )
    add("--out", type=Path, metavar="REPORT.html", help="write the report")
    add("--json", type=Path, metavar="FILE", help="write every figure as JSON")
    add("--qrels", "--judgments", type=Path, metavar="FILE", help="labels, if the table has none")
    add("--model", type=Path, help="also measure this model's order")
    add("-k", "--k", dest="depth", type=int, metavar="N", help="the same as --depth")
    add("--index", metavar="NAME", help="the index to send the queries to, or to pick from a log")
    add("--url", help="the cluster or proxy to send the queries to (default: from the settings)")
    add(
        "--fail-under",
        type=float,
        metavar="RATIO",
        help=f"exit with {GATE_FAILED} if a group's ratio is under this, or undefined",
    )
    add(
        "--fail-on",
        choices=[f"{name}_ratio" for name in GATES],
        default="impact_ratio",
        metavar="MEASURE",
        help="the ratio for --fail-under: %(choices)s (default: %(default)s)",
    )
    add("--min-count", type=int, default=0, metavar="N", help="do not compare smaller groups")
    options.add_table_options(parser)
    options.add_policy_options(parser, constraint=None)


def run(arguments: argparse.Namespace) -> int | None:
    _check(arguments)
    audit = _audit(arguments)
    for path, write in ((arguments.out, audit.to_html), (arguments.json, audit.to_json)):
        if path:
            write(path)
            log.info("Wrote %s", path)
    print(audit)
    if arguments.fail_under is None:
        return None
    measure = audit.gated_measure(arguments.fail_on)
    if measure != arguments.fail_on:
        print(f"\nEvery result is in {audit.top}, so the gate uses the exposure ratio.")
    failures = audit.failures(arguments.fail_under, measure, arguments.protected)
    print("", *(f"FAILED: {failure}" for failure in failures), sep="\n")
    if not failures:
        print(f"PASSED: no {measure.replace('_', ' ')} is under {arguments.fail_under:g}.")
    return GATE_FAILED if failures else None


def _check(arguments: argparse.Namespace) -> None:
    if arguments.fail_under is not None and not 0 < arguments.fail_under <= 1:
        raise EvenrankError("--fail-under takes a ratio above 0 and at most 1, such as 0.8.")
    if isinstance(arguments.depth, int) and arguments.depth < 1:
        raise EvenrankError(f"-k must be a whole number from 1, not {arguments.depth}.")
    sources = [*arguments.inputs, arguments.qrels, arguments.model, arguments.groups_from]
    options.check_apart([arguments.out, arguments.json], sources)


def _audit(arguments: argparse.Namespace) -> "Audit":
    from reranker.audit import audit_log, compare
    from reranker.audit.inputs import files

    policy = options.policy(arguments).options
    expected = [*(policy["protected"] or ()), *(policy["shares"] or ())]
    shared = {
        "k": policy["depth"],
        "attention": policy["attention"],
        "min_count": arguments.min_count,
    }
    if any(map(files.is_log, arguments.inputs)):
        for name in ("model", "constraint", "qrels", "url", "group", "groups_from"):
            if getattr(arguments, name):
                raise EvenrankError(
                    f"--{name.replace('_', '-')} does not apply to a log, which is audited as it "
                    "was recorded. Leave it out."
                )
        return audit_log(
            arguments.inputs, index=arguments.index, expected_groups=expected, **shared
        )

    path, *others = arguments.inputs
    if others:
        raise EvenrankError(
            f"Give one table, not {len(arguments.inputs)}. "
            "Judgments go after --qrels, and groups after --groups-from."
        )
    rerankers = _rerankers(arguments.model, policy)
    model = rerankers["model"].model if "model" in rerankers else None
    qrels = options.read_qrels(arguments)
    if arguments.index or arguments.url:
        topics = files.read_topics(path, dict(arguments.column))
        if qrels is None and {"docno", "label"} <= set(topics.columns):
            qrels = topics
        table = _retrieve(topics, model, arguments)
    else:
        has_groups = arguments.groups_from or arguments.groups_from_index
        if files.is_run(path) and not has_groups:
            raise EvenrankError(
                f"{path} is a TREC run, which names no groups. Give them with --groups-from FILE "
                "or --groups-from-index NAME."
            )
        features = model.feature_names if model else ()
        table = options.read_input(path, arguments, ("qid", "docno", "group"), features)
        if arguments.groups_from:
            expected += files.groups_in(arguments.groups_from, arguments.group)
    return compare(table, qrels, rerankers, expected_groups=expected, source=path.name, **shared)


def _rerankers(model_path: Path | None, policy: dict[str, Any]) -> dict[str, "Reranker"]:
    constrained = policy["constraint"] not in (None, "none")
    if not (model_path or constrained):
        return {}
    from reranker.fairness import make_policy
    from reranker.models import load_model
    from reranker.pipeline import Reranker

    model = load_model(model_path) if model_path else None
    stages = {"model": Reranker(model)} if model else {}
    return stages | ({"fair": Reranker(model, make_policy(**policy))} if constrained else {})


def _retrieve(
    topics: "pd.DataFrame", model: "Model | None", arguments: argparse.Namespace
) -> "pd.DataFrame":
    from reranker.config import IndexSettings
    from reranker.engine.retrieval import Retriever

    is_named = bool(arguments.index and arguments.group)  # so that it needs no settings
    settings = options.settings(arguments, required=not is_named)
    if is_named:
        settings.indices.setdefault(arguments.index, IndexSettings(group=arguments.group))
    name = settings.index_name(arguments.index)
    index = settings.indices[name]
    index.group = arguments.group or index.group
    index.features = index.features | model.provenance.definitions if model else {}
    table = Retriever.from_settings(settings, name).transform(topics)
    if table.empty:
        raise EvenrankError(f"No query found anything in {name!r}. Check the index and queries.")
    if unanswered := topics["qid"].nunique() - table["qid"].nunique():
        log.warning("Queries that found nothing, and are left out: %d.", unanswered)
    return table
