"""An audit as text."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence

import pandas as pd

from reranker.audit.report.findings import Finding, told
from reranker.audit.result import Result
from reranker.audit.wording import UNDEFINED, isolated, ratio_text

ROWS_PRINTED = 20
STAGE_COLUMNS = ["ndcg", "clicks_change", "within_query_ratio", "exposure_ratio", "impact_ratio"]


def render(result: Result, findings: Mapping[str, Finding], notes: Sequence[str]) -> str:
    shown = [findings[stage] for stage in filter(None, [result.real, *result.what_ifs])]
    parts = [_wrapped([finding.headline, *finding.details]) for finding in shown]
    if result.statement:
        weeks = pd.DataFrame(result.statement["by_week"], columns=["week", "due", "received"])
        return f"{parts[0]}\n\n{_table(weeks.set_index('week').tail(ROWS_PRINTED))}"
    segments = result.verdicts[result.main_stage].segments.items()
    parts.append(_wrapped(f"{isolated(n)}: {told(result, one)[0]}" for n, one in segments))
    parts += [f"{result.volume}.", *(_groups(result, name) for name in result.attributes)]
    stages = result.overall[STAGE_COLUMNS].dropna(axis=1, how="all")
    parts.append(_table(stages.rename(lambda name: name + " (what-if)" * (name != result.real))))
    for stage, counts in result.statuses.items():
        statuses = ", ".join(f"{isolated(status)} {n:,}" for status, n in counts.items())
        parts.append(f"Statuses of {isolated(stage)}: {statuses}")
    return "\n\n".join(filter(None, [*parts, _wrapped(notes)]))


def _groups(result: Result, attribute: str) -> str:
    """The ratios that the verdict read or, of many groups, those who are short."""
    if attribute in result.crowded:
        return _table(result.short(attribute, result.main_stage)[["due", "received"]], "short")
    measures, rows = result.comparisons(attribute)
    cells = [[" gap" * gap + f" {ratio_text(c.ratio)}" for c, gap in row] for row in rows.values()]
    return _table(pd.DataFrame(cells, list(rows), list(map(result.title, measures))), attribute)


def _table(rows: pd.DataFrame, corner: str = "") -> str:
    """The index holds users' text."""
    shown = rows.head(ROWS_PRINTED).rename(isolated).rename_axis(None)
    with pd.option_context("display.max_colwidth", None):
        text = shown.round(3).rename_axis(columns=isolated(corner)).to_string(na_rep=UNDEFINED)
    more = f"\n({len(rows) - len(shown):,} more)" * (len(rows) > len(shown))
    return "" if rows.empty else text + more


def _wrapped(sentences: Iterable[str]) -> str:
    wrapper = textwrap.TextWrapper(
        100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(map(wrapper.fill, sentences))
