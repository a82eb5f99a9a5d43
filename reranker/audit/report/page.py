"""Render an audit as one HTML page that needs no script, font or request."""

from functools import cache
from math import isnan

from jinja2 import Environment, PackageLoader, StrictUndefined

from reranker.audit import wording
from reranker.audit.measures.estimates import FOUR_FIFTHS
from reranker.audit.report import charts
from reranker.audit.report.findings import FEW_RESULTS, Finding
from reranker.audit.result import Result


def render(result: Result, finding: Finding) -> str:
    return (
        _environment()
        .get_template("report.html")
        .render(audit=result, finding=finding, pair=charts.compared_stages(result))
    )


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
        "counted": wording.counted,
        "interval": wording.interval,
        "LINE": FOUR_FIFTHS,
        "FEW_RESULTS": FEW_RESULTS,
    }
    environment.filters |= {
        "number": wording.number,
        "percent": wording.percent,
        "ratio": wording.ratio_text,
        "short": wording.shortened,
        "phrase": wording.stage_phrase,
    }
    environment.tests["nan"] = isnan
    return environment
