"""An audit as JSON."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import msgspec
import pandas as pd

from reranker.audit.measures.verdict import Ruling
from reranker.audit.report.findings import Finding, told
from reranker.audit.result import Result

FORMAT_VERSION = 3  # since 3, a verdict allows for chance, and groups have a steady reference
PLAIN_KEYS = (
    *("source", "k", "queries", "searches", "rows", "documents", "coverage", "real", "audited"),
    *("policy", "funnels", "selection", "periods", "statement"),
)
CHECK_KEYS = ("measure", "attribute", "group", "reference", "ratio", "low", "high", "segment")


def render(result: Result, findings: Mapping[str, Finding], rest: Mapping[str, Any]) -> str:
    stages = {stage: _stage(result, stage, findings[stage]) for stage in result.stages}
    document = {
        "format": FORMAT_VERSION,
        **{key: getattr(result, key) for key in PLAIN_KEYS},
        **stages[result.audited],
        "finding": stages[result.main_stage]["finding"],
        "stages": stages,
        "outcome": _outcome(result),
        "arms": _arms(result),
        "timeline": None if result.timeline is None else result.timeline.to_dict("records"),
        **rest,
    }
    encoded = msgspec.json.encode(document, enc_hook=_plain)  # NaN becomes null
    return msgspec.json.format(encoded).decode() + "\n"


def _stage(result: Result, stage: str, finding: Finding) -> dict[str, Any]:
    attributes = {
        attribute: {
            "groups": result.groups(stage, attribute),
            "unknown": result.unknown(attribute, stage),
            "concentration": result.spread(attribute, stage),
        }
        for attribute in result.attributes
    }
    return {
        "simulated": stage != result.real,
        "finding": _verdict(result, result.verdicts[stage]) | asdict(finding),
        "overall": result.figures(stage),
        **_by_attribute(attributes),
        "statuses": result.statuses.get(stage, {}),
        "worst_queries": result.with_examples(stage),
    }


def _verdict(result: Result, verdict: Ruling) -> dict[str, Any]:
    headline, *details = told(result, verdict)
    found: dict[str, Any] = {"verdict": verdict.verdict, "headline": headline, "details": details}
    for name, checks in (("gaps", verdict.gaps), ("unsettled", verdict.unsettled)):
        found[name] = [
            {key: getattr(one, key) for key in CHECK_KEYS}
            | {"queries": result.query_texts(one.queries)}
            for one in checks
        ]
    found |= {key: getattr(verdict, key) for key in ("line", "unjudged", "queries_needed")}
    return found | {"by": {name: _verdict(result, one) for name, one in verdict.segments.items()}}


def _outcome(result: Result) -> dict[str, Any] | None:
    if result.outcomes is None:
        return None
    attributes = {
        name: {"groups": rows.drop(columns="attribute").set_index("group")}
        for name, rows in result.outcomes.groupby("attribute", sort=False)
    }
    lowest: Any = result.outcomes[["impact_ratio", "within_query_ratio"]].min().to_dict()
    return {"column": result.outcome, **lowest, **_by_attribute(attributes)}


def _arms(result: Result) -> dict[Any, Any] | None:
    if (experiment := result.experiment) is None:
        return None
    rows: dict[Any, dict[Any, Any]] = experiment.table.to_dict("index")
    for arm, row in rows.items():
        row.update(
            finding=_verdict(result, experiment.verdicts[arm]), groups=experiment.groups[arm]
        )
    return rows


def _by_attribute(attributes: Mapping[Any, dict[str, Any]]) -> dict[str, Any]:
    """The last attribute stands for all. Of several, it is their intersection."""
    *others, last = attributes.values()
    return last | ({"attributes": attributes} if others else {})


def _plain(value: object) -> object:
    """What JSON has no type for: tables, times, paths, and NumPy's numbers."""
    if isinstance(value, pd.DataFrame):
        return value.to_dict("index")
    if isinstance(value, pd.Timestamp):
        return value.isoformat()
    return value.tolist() if hasattr(value, "tolist") else str(value)
