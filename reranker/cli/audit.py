"""`evenrank audit`: report who gets seen, and what fairness costs."""

import argparse
import logging
from collections.abc import Iterable
from functools import partial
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
# The options that only one kind of input can follow.
FOR_LOGS = ("action", "min_coverage")
FOR_TABLES = ("qrels", "outcome", "probability", "url")

Rerankers = dict[str, "Reranker"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    many = partial(add, action="append", default=[])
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
    many("--model", type=Path, help="measure this model's order as a what-if; repeatable")
    add("--outcome", metavar="COLUMN", help="a real decision to compare too, such as `hired`")
    add("-k", "--k", dest="depth", type=int, metavar="N", help="the same as --depth")
    add("--index", metavar="NAME", help="the index to send the queries to, or to pick from a log")
    add("--url", help="the cluster or proxy to send the queries to (default: from the settings)")
    add("--min-count", type=int, default=0, metavar="N", help="do not compare smaller groups")
    many("--unknown", metavar="LABEL", help="a label that means unknown; repeatable")
    add("--ignore-unknown", action="store_true", help="judge only the results of known group")
    add("--by", metavar="COLUMN", help="a verdict for each value, such as a job family")
    add("--reference", metavar="GROUP", help="whom the others are compared with")
    many(
        "--probability",
        type=options.pair,
        metavar="GROUP=COLUMN",
        help="a group's probability, in place of a column of groups; repeatable",
    )
    add("--since", metavar="DATE", help="the first day to audit; the period before is compared")
    add("--until", metavar="DATE", help="the last day to audit")
    many("--action", metavar="NAME", help="an event to compare arms on, as `purchase`; repeatable")
    add("--about", metavar="GROUP", help="a statement for one group, such as a seller")
    gate = parser.add_argument_group(f"the gate, which exits with {GATE_FAILED}").add_argument
    gate(
        "--fail-under",
        type=float,
        metavar="RATIO",
        help="draw the line here, and fail unless the verdict is no_gap",
    )
    gate(
        "--fail-on",
        choices=[f"{name}_ratio" for name in GATES],
        metavar="MEASURE",
        help="narrow the verdict to one of %(choices)s",
    )
    gate(
        "--min-coverage",
        type=float,
        metavar="SHARE",
        help="fail if a smaller share of a log's searches got a fair page",
    )
    options.add_table_options(parser)
    options.add_policy_options(parser)


def run(arguments: argparse.Namespace) -> int | None:
    _check(arguments)
    if arguments.scope != "query" or arguments.max_cost is not None or arguments.max_per_page:
        arguments.constraint = arguments.constraint or "proportional"  # they need one
    if arguments.constraint is None:
        _refuse(arguments, ["intersect", "alpha"], "needs --constraint")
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
    gated = (constrained or list(rerankers) or [audit.audited]) if arguments.fail_under else []
    passed = [_gate(audit, stage) for stage in gated]
    if gated and audit.simulated and audit.real:
        print(f"The exit status is the what-if's. The real verdict is {audit.finding.verdict}.")
    passed.append(_gate_coverage(audit, arguments.min_coverage))
    return None if all(passed) else GATE_FAILED


def _check(arguments: argparse.Namespace) -> None:
    if arguments.probability:
        sources = ["group", "groups_from", "groups_from_index", "index", "url"]
        _refuse(arguments, sources, "gives groups, and so does --probability")
    if arguments.min_coverage is not None and not 0 <= arguments.min_coverage <= 1:
        raise EvenrankError("--min-coverage takes a share from 0 to 1, such as 0.9.")
    if arguments.url:  # this refuses a password in it, which the report would quote
        options.settings(arguments, required=False)
    options.check_apart([arguments.out, arguments.json], [*arguments.inputs, *_others(arguments)])


def _refuse(arguments: argparse.Namespace, names: Iterable[str], why: str) -> None:
    for name in names:
        if getattr(arguments, name) not in (None, []) and getattr(arguments, name) is not False:
            raise EvenrankError(f"--{name.replace('_', '-')} {why}. Leave it out.")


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
        audit.provenance["inputs"] += describe_files(arguments.inputs)
    files = _others(arguments)
    if (arguments.index or arguments.groups_from_index) and not arguments.config:
        files.append(DEFAULT_FILE)
    audit.provenance["inputs"] += describe_files(files)
    defaults = argparse.ArgumentParser()
    add_arguments(defaults)
    usual = vars(defaults.parse_args(["-"]))
    given = {name: getattr(arguments, name) for name in usual.keys() - {"inputs", "out", "json"}}
    audit.provenance["options"] = {n: x for n, x in sorted(given.items()) if x != usual[n]}


def _gate(audit: "Audit", stage: str) -> bool:
    verdict = audit.verdicts[stage].verdict
    label = "" if stage == audit.real else f" (what-if, {stage})"
    reasons = " ".join(audit.failures(stage=stage)[: 1 if verdict == "gap" else 2])
    print(f"\n{'FAILED' if reasons else 'PASSED'}{label}: the verdict is {verdict}. {reasons}")
    return not reasons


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
    same_names = ("min_count", "unknown", "ignore_unknown", "by", "since", "until", "about", "due")
    rules = {name: getattr(arguments, name) for name in same_names} | {
        "k": {None: "auto", "all": None}.get(arguments.depth, arguments.depth),
        "attention": policy.attention,
        "measure": arguments.fail_on,
        # With a constraint it belongs to the what-if, and must not excuse the real ranking.
        "tolerance": None if arguments.constraint else arguments.tolerance,
        "protected": arguments.protected or (),
        "reference": arguments.reference,
        "shares": dict(arguments.share),
    }
    if arguments.fail_under is not None:
        rules["line"] = arguments.fail_under
    logs, events = files.logs_and_events(arguments.inputs)
    if logs:
        _refuse(arguments, FOR_TABLES, "does not apply to a log")
        return _audit_log(logs, events, rerankers, arguments, rules)
    _refuse(arguments, FOR_LOGS, "applies only to the proxy's log")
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

    table = key = None
    if arguments.groups_from:
        key = _logged_key(logs, arguments)
        arguments.column += [("docno", key)] if key else []
        table = options.read_groups(arguments)
    else:
        _refuse(arguments, ["column"], "does not apply to a log")

    def groups_of(index: str, ids: list[str]) -> "pd.DataFrame | None":
        """From the file or index that the options name, or else from the settings' own source."""
        from reranker.engine.retrieval import Retriever

        if table is not None:
            return table
        settings = options.settings(arguments, required=bool(arguments.groups_from_index))
        has_source = index in settings.indices and settings.indices[index].groups_from
        if not (has_source or arguments.groups_from_index):
            return None
        retriever = Retriever.from_settings(settings, arguments.groups_from_index or index)
        retriever.groups = arguments.group or retriever.groups
        return retriever.groups_of(ids)

    rules |= {"groups": arguments.group, "groups_of": groups_of, "groups_key": key}
    rules |= {"events": events, "index": arguments.index, "actions": arguments.action}
    audit = audit_log(logs, rerankers, **rules)
    if table is not None and not audit.measured.source.is_regrouped:
        log.warning("The log has these groups, so --groups-from fills in only hits with no window.")
    return audit


def _logged_key(logs: list[Path], arguments: argparse.Namespace) -> str | None:
    """The logged attribute, such as the seller, that --groups-from lists in place of ids."""
    from indexer.basics.fields import ID_NAMES, name_key
    from reranker.audit.inputs.log import logged_attributes
    from reranker.impressions import read_impressions
    from reranker.tables.reading import column_names

    columns = set(map(name_key, column_names(arguments.groups_from)))
    if "docno" in dict(arguments.column) or columns & set(map(name_key, ID_NAMES)):
        return None
    logged = logged_attributes(read_impressions(logs))
    return next((n for n in logged if name_key(n) in columns and n not in arguments.group), None)


def _audit_table(
    path: Path, rerankers: Rerankers, arguments: argparse.Namespace, rules: dict[str, Any]
) -> "Audit":
    from indexer.basics.fields import name_key
    from indexer.basics.files import named_format
    from reranker.audit import compare
    from reranker.audit.auditing import needed_columns
    from reranker.audit.inputs import files
    from reranker.audit.inputs.table import CLICK_NAMES, one_qid_for_each_list
    from reranker.core.order import check_table_order
    from reranker.tables import by_query

    models = [reranker.model for reranker in rerankers.values() if reranker.model]
    qrels = options.read_qrels(arguments)
    named = options.columns_for_table(path, arguments)
    if arguments.index or arguments.url:
        topics = files.read_topics(path, named)
        if qrels is None and {"docno", "label"} <= set(topics.columns):
            qrels = topics
        _refuse(arguments, ["groups_from", "groups_from_index"], "does not apply to queries")
        table = _retrieve(topics, models, arguments)
        if arguments.by in topics and arguments.by not in table:
            segments = topics.drop_duplicates("qid").set_index("qid")[arguments.by]
            table[arguments.by] = table["qid"].map(segments)
    else:
        has_group_source = arguments.groups_from or arguments.groups_from_index
        if named_format(path) == "run" and not has_group_source:
            raise EvenrankError(
                f"{path} is a TREC run, which names no groups. Give them with --groups-from FILE "
                "or --groups-from-index NAME."
            )
        if arguments.by in arguments.group:
            raise EvenrankError(
                f"--by divides searches, and --group their results. Give {arguments.by!r} to one."
            )
        features = [name for model in models for name in model.feature_names]
        require = needed_columns(arguments.outcome, arguments.by, dict(arguments.probability))
        table = options.read_input(path, arguments, require, features)
        if "score" in named:
            check_table_order(table, *by_query(one_qid_for_each_list(table)))
        # Raw clicks favour the order that was logged, so they must not pass for judgments.
        if name_key(named.get("label", "")) in (*CLICK_NAMES, "clicks"):
            table = table.rename(columns={"label": "click"})
        if arguments.groups_from:
            rules["catalogue"] = files.group_sizes(options.read_groups(arguments))
    rules |= {"outcome": arguments.outcome, "probabilities": dict(arguments.probability)}
    return compare(table, qrels, rerankers, source=path.name, **rules)


def _rerankers(arguments: argparse.Namespace) -> Rerankers:
    """Each model, followed by that model under the constraint."""
    is_constrained = arguments.constraint not in (None, "none") or arguments.max_per_page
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
