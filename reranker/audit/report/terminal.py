"""An audit as text."""

import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence

from reranker.audit.report.findings import Finding, told
from reranker.audit.result import Result
from reranker.audit.wording import change, isolated, number, percent, ratio_text

ROWS_PRINTED = 20
NAME_WIDTH = 32  # a longer name gets a line of its own


def render(result: Result, findings: Mapping[str, Finding], notes: Sequence[str]) -> str:
    shown = [findings[stage] for stage in filter(None, [result.real, *result.what_ifs])]
    parts = [_wrapped([finding.headline, *finding.details]) for finding in shown]
    if found := result.statement:
        weeks = [[x["week"], number(x["due"]), number(x["received"])] for x in found["by_week"]]
        return f"{parts[0]}\n\n{_aligned(['week of', 'due', 'received'], weeks)}"
    segments = result.verdicts[result.main_stage].segments.items()
    parts.append(_wrapped(f"{isolated(n)}: {told(result, one)[0]}" for n, one in segments))
    parts += [f"{result.volume}.", *(_groups(result, name) for name in result.attributes)]
    parts.append(_stages(result))
    for stage, counts in result.statuses.items():
        statuses = ", ".join(f"{isolated(status)} {n:,}" for status, n in counts.items())
        parts.append(f"Statuses of {isolated(stage)}: {statuses}")
    return "\n\n".join(filter(None, [*parts, _wrapped(notes)]))


def _groups(result: Result, attribute: str) -> str:
    """The ratios that the verdict read or, of many groups, those who are short."""
    if attribute in result.crowded:
        short = result.short(attribute, result.main_stage)[["due", "received"]]
        rows = [[name, *map(number, row)] for name, *row in short.itertuples()]
        return _aligned([f"{attribute} (short)", *short.columns], rows)
    measures, compared = result.comparisons(attribute)
    counts, rows = result.groups(result.main_stage, attribute)["count"], []
    for name, checks in compared.items():
        cells = [ratio_text(check.ratio) + ("*" if is_gap else " ") for check, is_gap in checks]
        rows.append([name, f"{counts[name]:,}", *cells])
    return _aligned(
        [attribute, "results", *(f"{result.title(m).lower()} " for m in measures)], rows
    )


def _stages(result: Result) -> str:
    columns: dict[str, tuple[str, Callable[[float], str]]] = {
        "ndcg": (result.ndcg_name, lambda value: number(value, 3)),
        "clicks_change": ("clicks", change),
        "exposure_ratio": ("exposure ratio", ratio_text),
        "within_query_ratio": ("within query", ratio_text),
        "impact_ratio": ("impact ratio", ratio_text),
        "relative_cost": ("cost", percent),
    }
    shown = {key: how for key, how in columns.items() if result.overall[key].notna().any()}
    rows = [
        [f"{stage}{' (what-if)' * (stage != result.real)}"]
        + [text(row[key]) for key, (_, text) in shown.items()]
        for stage, row in result.overall.iterrows()
    ]
    return _aligned(["stage", *(title for title, _ in shown.values())], rows)


def _aligned(header: list[str], rows: list[list[str]]) -> str:
    """The first column holds users' text."""
    table = [header, *rows[:ROWS_PRINTED]]
    names = [isolated(row[0]) for row in table]
    name_width = max((len(name) for name in names if len(name) <= NAME_WIDTH), default=0)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)][1:]
    lines = []
    for name, row in zip(names, table, strict=True):
        start = name.ljust(name_width) if len(name) <= NAME_WIDTH else f"{name}\n{' ' * name_width}"
        lines.append("  ".join([start, *map(str.rjust, row[1:], widths)]).rstrip())
    more = [f"({len(rows) - ROWS_PRINTED:,} more)"] if len(rows) > ROWS_PRINTED else []
    return "\n".join(lines + more) if rows else ""


def _wrapped(sentences: Iterable[str]) -> str:
    wrapper = textwrap.TextWrapper(
        100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(map(wrapper.fill, sentences))
