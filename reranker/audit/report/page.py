"""Render an audit as one HTML page that needs no script, font or request."""

from functools import cache
from math import isnan

from jinja2 import Environment, PackageLoader, StrictUndefined

from reranker.audit import wording
from reranker.audit.measures.arms import action_key
from reranker.audit.report import charts
from reranker.audit.report.findings import told
from reranker.audit.result import Result


def render(audit: Result) -> str:
    return _environment().get_template("report.html").render(audit=audit)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("reranker.audit.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # a page is rendered once
    )
    environment.globals |= {"charts": charts, "words": wording, "told": told}
    environment.filters |= {
        "action_key": action_key,
        "change": wording.change,
        "number": wording.number,
        "percent": wording.percent,
        "ratio": wording.ratio_text,
        "text": wording.isolated,
    }
    environment.tests["nan"] = isnan
    return environment
