"""Render an audit as one HTML page that needs no script, font or request."""

from functools import cache
from math import isnan
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from reranker.audit import wording
from reranker.audit.measures import concentration
from reranker.audit.measures.estimates import DEPTHS
from reranker.audit.measures.rules import FOUR_FIFTHS
from reranker.audit.report import charts
from reranker.audit.result import Result

MAX_FILES_LISTED = 1000


def render(audit: Result) -> str:
    template = _environment().get_template("report.html")
    stage = audit.real or audit.audited
    return template.render(audit=audit, stage=stage, pair=charts.compared_stages(audit))


def _option(value: Any) -> str:
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        parts = ["=".join(map(str, v)) if isinstance(v, tuple) else str(v) for v in value]
        return ", ".join(parts) or "none"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("reranker.audit.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "charts": charts,
        "concentration": concentration,
        "counted": wording.counted,
        "interval": wording.interval,
        "DEPTHS": DEPTHS,
        "LINE": FOUR_FIFTHS,
        "MAX_FILES_LISTED": MAX_FILES_LISTED,
        "MAX_QUERY": wording.MAX_QUERY,
    }
    environment.filters |= {
        "change": wording.change,
        "number": wording.number,
        "option": _option,
        "percent": wording.percent,
        "phrase": wording.stage_phrase,
        "ratio": wording.ratio_text,
        "text": wording.isolated,
    }
    environment.tests["nan"] = isnan
    return environment
