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
FAILURES_PRINTED = 20

Rerankers = dict[str, "Reranker"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        type=Path,
        metavar="TABLE|LOG|QUERIES",
        help="a table or TREC run; the proxy's log and any UBI events; or, with --index, queries",
    )
    add("--out", type=Path, metavar="REPORT.html", help="write the report")
    add("--json", type=Path, metavar="FILE", help="write every figure as JSON")
    add("--qrels", "--judgments", type=Path, metavar="FILE", help="labels, if the table has none")
    add(
        "--model",
        type=Path,
        action="append",
        default=[],
        help="measure this model's order as a what-if; repeatable",
    )
    add("--outcome", metavar="COLUMN", help="a real decision to compare too, such as `hired`")
    add("-k", "--k", dest="depth", type=int, metavar="N", help="the same as --depth")
    add("--index", metavar="NAME", help="the index to send the queries to, or to pick from a log")
    add("--url", help="the cluster or proxy to send the queries to (default: from the settings)")
    add("--min-count", type=int, default=0, metavar="N", help="do not compare smaller groups")
    add(
        "--unknown",
        action="append",
        default=[],
        metavar="LABEL",
        help="a label that means unknown, such as 'Prefer not to say'; repeatable",
    )
    add(
        "--ignore-unknown",
        action="store_true",
        help="allow a pass even if missing labels could hide a gap",
    )
    gate = parser.add_argument_group(f"the gate, which exits with {GATE_FAILED}").add_argument
    gate(
        "--fail-under",
        type=float,
        metavar="RATIO",
        help="fail if a group's ratio is under this, or undefined",
    )
    gate(
        "--fail-on",
        choices=[f"{name}_ratio" for name in GATES],
        default="impact_ratio",
        metavar="MEASURE",
        help="the ratio for --fail-under: %(choices)s (default: %(default)s)",
    )
    gate(
        "--min-coverage",
        type=float,
        metavar="SHARE",
        help="fail if a smaller share of a log's searches got a fair page",
    )
    options.add_table_options(parser)
    options.add_policy_options(parser, constraint=None)


def run(arguments: argparse.Namespace) -> int | None:
    _check(arguments)
    if not arguments.constraint and (arguments.scope != "query" or arguments.max_cost is not None):
        arguments.constraint = "demographic_parity"  # these two mean nothing without one
    rerankers = _rerankers(arguments)
    audit = _audit(arguments, rerankers)
    if arguments.out or arguments.json:
        _add_provenance(audit, arguments)
    for path, write in ((arguments.out, audit.to_html), (arguments.json, audit.to_json)):
        if path:
            write(path)
            log.info("Wrote %s", path)
    print(audit)
    # Under a constraint, a model by itself is only a step on the way.
    constrained = [name for name, reranker in rerankers.items() if reranker.policy is not None]
    gated = constrained or list(rerankers) or [audit.audited]
    passed = [_gate_ratios(audit, gated, arguments), _gate_coverage(audit, arguments.min_coverage)]
    return None if all(passed) else GATE_FAILED


def _check(arguments: argparse.Namespace) -> None:
    if arguments.fail_under is not None and not 0 < arguments.fail_under <= 1:
        raise EvenrankError("--fail-under takes a ratio above 0 and at most 1, such as 0.8.")
    if arguments.min_coverage is not None and not 0 <= arguments.min_coverage <= 1:
        raise EvenrankError("--min-coverage takes a share from 0 to 1, such as 0.9.")
    if isinstance(arguments.depth, int) and arguments.depth < 1:
        raise EvenrankError(f"-k must be a whole number from 1, not {arguments.depth}.")
    if arguments.url:  # this refuses a password in it, which the report would quote
        options.settings(arguments, required=False)
    options.check_apart([arguments.out, arguments.json], [*arguments.inputs, *_others(arguments)])


def _others(arguments: argparse.Namespace) -> list[Path]:
    """The files that options name."""
    files = [arguments.qrels, arguments.groups_from, *arguments.model, arguments.config]
    if str(arguments.attention).lower().endswith(".json"):
        files.append(Path(arguments.attention))
    return [file for file in files if file]


def _add_provenance(audit: "Audit", arguments: argparse.Namespace) -> None:
    from reranker.audit.provenance import describe_files
    from reranker.config import DEFAULT_FILE

    if not audit.is_log:  # a log's audit has described its own files
        audit.provenance["inputs"] += describe_files(arguments.inputs, audit.provenance["period"])
    files = _others(arguments)
    if (arguments.index or arguments.groups_from_index) and not arguments.config:
        files.append(DEFAULT_FILE)
    audit.provenance["inputs"] += describe_files(files)
    given = {name: value for name, value in vars(arguments).items() if name != "run"}
    audit.provenance["options"] = given | {"depth": audit.k or "all"}


def _gate_ratios(audit: "Audit", gated: list[str], arguments: argparse.Namespace) -> bool:
    under = arguments.fail_under
    if under is None:
        return True
    measure = audit.gated_measure(arguments.fail_on)
    print()
    if measure != arguments.fail_on:
        print(f"About every result is in {audit.top}, so the gate uses the exposure ratio.")
    passed = True
    for stage in gated:
        label = "" if stage == audit.real else f" (what-if, {stage})"
        failures = audit.failures(under, measure, arguments.protected, stage)
        for failure in failures[:FAILURES_PRINTED]:
            print(f"FAILED{label}: {failure}")
        if len(failures) > FAILURES_PRINTED:
            print(f"FAILED{label}: and {len(failures) - FAILURES_PRINTED:,} more.")
        if not failures:
            print(f"PASSED{label}: no {measure.replace('_', ' ')} is under {under:g}.")
            if audit.findings[stage].verdict == "gap":
                print(f"The gate reads only that ratio. {audit.findings[stage].headline}")
        passed &= not failures
    if audit.simulated and audit.real:
        failures = audit.failures(under, measure, arguments.protected, audit.real)
        verdict = f"fails. {failures[0]}" if failures else "passes."
        print(f"The exit status is the what-if's. The real ranking {verdict}")
    return passed


def _gate_coverage(audit: "Audit", least: float | None) -> bool:
    if least is None or audit.coverage is None:
        return True
    passed = audit.coverage >= least
    verdict, side = ("PASSED", "at least") if passed else ("FAILED", "under")
    print(f"{verdict}: the coverage is {audit.coverage:.4g}, {side} {least:g}.")
    return passed


def _audit(arguments: argparse.Namespace, rerankers: Rerankers) -> "Audit":
    from reranker.audit.inputs import files

    policy = options.policy(arguments)
    rules = {
        "k": policy.seen_ranks,
        "attention": policy.attention,
        "expected_groups": arguments.protected or (),
        "shares": dict(arguments.share),
        "min_count": arguments.min_count,
        "unknown": arguments.unknown,
        "ignore_unknown": arguments.ignore_unknown,
    }
    logs, events = files.logs_and_events(arguments.inputs)
    if logs:
        return _audit_log(logs, events, rerankers, arguments, rules)
    if arguments.min_coverage is not None:
        raise EvenrankError("--min-coverage applies only to the proxy's log. Leave it out.")
    if len(arguments.inputs) > 1:
        raise EvenrankError(
            f"Give one table, not {len(arguments.inputs)}. "
            "Judgments go after --qrels, and groups after --groups-from."
        )
    return _audit_table(arguments.inputs[0], rerankers, arguments, rules)


def _audit_log(
    logs: list[Path],
    events: list[Path],
    rerankers: Rerankers,
    arguments: argparse.Namespace,
    rules: dict[str, Any],
) -> "Audit":
    from reranker.audit import audit_log

    group = None if arguments.groups_from else arguments.group  # then it names that file's column
    refused = {"qrels": arguments.qrels, "outcome": arguments.outcome, "group": group}
    for name, value in refused.items():
        if value:
            raise EvenrankError(
                f"--{name} does not apply to a log, which is audited as it was recorded. "
                "Leave it out."
            )

    def groups_of(index: str, ids: list[str]) -> "pd.DataFrame | None":
        """From the file or index that the options name, or else from the settings' own source."""
        from reranker.engine.retrieval import Retriever

        if arguments.groups_from:
            return options.read_groups(arguments)
        settings = options.settings(arguments, required=bool(arguments.groups_from_index))
        has_source = index in settings.indices and settings.indices[index].groups_from
        if not (has_source or arguments.groups_from_index):
            return None
        retriever = Retriever.from_settings(settings, arguments.groups_from_index or index)
        return retriever.groups_of(ids)

    return audit_log(
        logs, rerankers, events=events, index=arguments.index, groups_of=groups_of, **rules
    )


def _audit_table(
    path: Path, rerankers: Rerankers, arguments: argparse.Namespace, rules: dict[str, Any]
) -> "Audit":
    from indexer.basics.fields import name_key
    from indexer.basics.files import named_format
    from reranker.audit import compare
    from reranker.audit.inputs import files, runs
    from reranker.core.order import check_table_order
    from reranker.tables import by_query

    models = [reranker.model for reranker in rerankers.values() if reranker.model]
    qrels = options.read_qrels(arguments)
    named = options.columns_for_table(path, arguments)
    if arguments.index or arguments.url:
        topics = files.read_topics(path, named)
        if qrels is None and {"docno", "label"} <= set(topics.columns):
            qrels = topics
        table = _retrieve(topics, models, arguments)
    else:
        has_group_source = arguments.groups_from or arguments.groups_from_index
        if named_format(path) == "run" and not has_group_source:
            raise EvenrankError(
                f"{path} is a TREC run, which names no groups. Give them with --groups-from FILE "
                "or --groups-from-index NAME."
            )
        features = [name for model in models for name in model.feature_names]
        require = ["qid", "docno", "group", *filter(None, [arguments.outcome])]
        table = options.read_input(path, arguments, require, features)
        if "score" in named:
            check_table_order(table, *by_query(runs.one_qid_for_each_list(table)))
        # Raw clicks favour the order that was logged, so they must not pass for judgments.
        if name_key(named.get("label", "")) in (*runs.CLICK_NAMES, "clicks"):
            table = table.rename(columns={"label": "click"})
        if arguments.groups_from:
            rules["catalogue"] = files.group_sizes(options.read_groups(arguments))
    return compare(table, qrels, rerankers, source=path.name, outcome=arguments.outcome, **rules)


def _rerankers(arguments: argparse.Namespace) -> Rerankers:
    """Each model, followed by that model under the constraint."""
    is_constrained = arguments.constraint not in (None, "none")
    if not (arguments.model or is_constrained):
        return {}
    from reranker.models import load_model
    from reranker.pipeline import Reranker, build_policy

    def constrained(model: "Model | None") -> "Reranker":
        # Each stage needs a policy of its own, since a ledger remembers what it has ranked.
        return Reranker(model, build_policy(options.policy(arguments)))

    paths = list(dict.fromkeys(arguments.model))
    if not paths:
        return {"fair": constrained(None)}
    are_distinct = len({path.name for path in paths}) == len(paths)
    stages = {}
    for path in paths:
        name, fair = "model", "fair"
        if len(paths) > 1:
            name = path.name if are_distinct else str(path)
            fair = f"{name} + fair"
        stages[name] = Reranker(load_model(path))
        if is_constrained:
            stages[fair] = constrained(stages[name].model)
    return stages


def _retrieve(
    topics: "pd.DataFrame", models: "list[Model]", arguments: argparse.Namespace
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
    definitions: dict[str, Any] = {}
    for model in models:
        for feature, definition in model.provenance.definitions.items():
            if definitions.setdefault(feature, definition) != definition:
                raise EvenrankError(
                    f"The models define the feature {feature!r} differently. Audit them one by one."
                )
    index.features = index.features | definitions if models else {}
    table = Retriever.from_settings(settings, name).transform(topics)
    if table.empty:
        raise EvenrankError(f"No query found anything in {name!r}. Check the index and queries.")
    if unanswered := topics["qid"].nunique() - table["qid"].nunique():
        log.warning("Queries that found nothing, and are left out: %d.", unanswered)
    return table
