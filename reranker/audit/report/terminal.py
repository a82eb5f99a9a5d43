"""An audit as text."""

import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from reranker.audit.measures.concentration import losers
from reranker.audit.measures.estimates import DEPTHS
from reranker.audit.report.findings import Finding
from reranker.audit.result import Result
from reranker.audit.wording import change, isolated, number, percent, ratio_text

GROUPS_PRINTED = 20
NAME_WIDTH = 32  # a longer name gets a line of its own


def render(result: Result, findings: Mapping[str, Finding], notes: Sequence[str]) -> str:
    shown = [findings[stage] for stage in filter(None, [result.real, *result.what_ifs])]
    parts = [_wrapped([finding.headline, *finding.details]) for finding in shown]
    stage = result.real or result.audited
    title = f"{result.volume}. " + ("As ranked:" if result.real else f"What-if {isolated(stage)}:")
    parts += [title, *(_group_table(result, stage, name) for name in result.attributes)]
    parts += [_stage_table(result), _depth_table(result)]
    for stage, counts in result.statuses.items():
        statuses = ", ".join(f"{isolated(status)} {n:,}" for status, n in counts.items())
        parts.append(f"Statuses of {isolated(stage)}: {statuses}")
    return "\n\n".join(filter(None, [*parts, _wrapped(notes)]))


def _group_table(result: Result, stage: str, attribute: str) -> str:
    groups = result.groups(stage, attribute)
    if attribute in result.crowded:
        header = ["results", "due", "received", "of its due"]
        rows = [
            [
                name,
                f"{row['count']:,}",
                number(row["due"], 1),
                number(row["received"], 1),
                percent(row["received"] / row["due"]),
            ]
            for name, row in losers(groups, GROUPS_PRINTED // 2).to_dict("index").items()
        ]
    else:
        header = ["results", "share", "exposure", "exposure ratio", f"in {result.top}"]
        header += ["impact ratio", ""]
        lowest = groups.sort_values("exposure_ratio", kind="stable").head(GROUPS_PRINTED)
        rows = [
            [
                name,
                f"{row['count']:,}",
                percent(row["share"]),
                percent(row["exposure_share"]),
                ratio_text(row["exposure_ratio"]),
                percent(row["selection_rate"]),
                ratio_text(row["impact_ratio"]),
                _remark(row),
            ]
            for name, row in lowest.to_dict("index").items()
        ]
    if len(groups) > len(rows):
        rows.append([f"({len(groups) - len(rows):,} more)", *[""] * len(header)])
    unknown = result.part(result.unknown, stage, attribute)["count"].item()
    if unknown:
        rows.append(["(unknown)", f"{unknown:,}", *[""] * (len(header) - 1)])
    return _aligned([[attribute, *header], *rows])


def _remark(group: Mapping[Any, Any]) -> str:
    if not group["compared"]:
        return "not compared"
    return "below 0.80" if group["flagged"] else ""


def _stage_table(result: Result) -> str:
    columns: dict[str, tuple[str, Callable[[float], str]]] = {
        "ndcg": (result.ndcg_name, lambda value: number(value, 3)),
        "precision": ("precision", lambda value: number(value, 3)),
        "clicks_change": ("clicks", change),
        "exposure_ratio": ("exposure ratio", ratio_text),
        "within_query_ratio": ("within query", ratio_text),
        "impact_ratio": ("impact ratio", ratio_text),
        "relative_cost": ("cost", percent),
    }
    return _by_stage(result, "stage", columns)


def _depth_table(result: Result) -> str:
    columns = {name: (f"top {depth}", ratio_text) for depth, name in DEPTHS.items()}
    return _by_stage(result, "impact ratio in the", columns)


def _by_stage(
    result: Result, corner: str, columns: Mapping[str, tuple[str, Callable[[float], str]]]
) -> str:
    shown = {key: how for key, how in columns.items() if result.overall[key].notna().any()}
    rows = [
        [
            f"{stage}{'' if stage == result.real else ' (what-if)'}",
            *(text(row[key]) for key, (_, text) in shown.items()),
        ]
        for stage, row in result.overall.iterrows()
    ]
    return _aligned([[corner, *(title for title, _ in shown.values())], *rows]) if shown else ""


def _aligned(rows: Sequence[Sequence[object]]) -> str:
    """The first column holds users' text."""
    names = [isolated(row[0]) for row in rows]
    cells = [list(map(str, row[1:])) for row in rows]
    name_width = max((len(name) for name in names if len(name) <= NAME_WIDTH), default=0)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for name, row in zip(names, cells, strict=True):
        start = name.ljust(name_width) if len(name) <= NAME_WIDTH else f"{name}\n{' ' * name_width}"
        lines.append("  ".join([start, *map(str.rjust, row, widths)]).rstrip())
    return "\n".join(lines)


def _wrapped(sentences: Iterable[str]) -> str:
    wrapper = textwrap.TextWrapper(
        100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(map(wrapper.fill, sentences))
