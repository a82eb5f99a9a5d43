"""An audit, and the forms it is read in: the terminal, JSON and HTML."""

import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from indexer.basics.atomic import write_text
from reranker.audit.report.findings import Finding, finding
from reranker.audit.report.page import render
from reranker.audit.result import Result
from reranker.audit.wording import number, percent, ratio_text, shortened

FORMAT_VERSION = 1
GROUPS_PRINTED = 20


class Audit(Result):
    """Who gets seen at each stage. See `overall`, `by_group` and `by_query`, or print it."""

    @cached_property
    def finding(self) -> Finding:
        return finding(self)

    def to_html(self, path: str | Path | None = None) -> str:
        """The report, as one self-contained page; also written to `path`, if given."""
        return _saved(render(self, self.finding), path)

    def to_json(self, path: str | Path | None = None) -> str:
        """Every figure, with null for undefined; also written to `path`, if given."""
        stages = {stage: self._stage(stage) for stage in self.stages}
        timeline = self.timeline
        document = {
            "format": FORMAT_VERSION,
            "source": self.source,
            "k": self.k,
            "queries": self.queries,
            "rows": self.rows,
            "finding": asdict(self.finding),
            "audited": self.audited,
            **stages[self.audited],
            "stages": stages,
            "timeline": None if timeline is None else timeline.to_dict("records"),
            "notes": self.notes,
        }
        encoded = msgspec.json.encode(document, enc_hook=_plain)  # NaN becomes null
        return _saved(msgspec.json.format(encoded).decode() + "\n", path)

    def _stage(self, stage: str) -> dict[str, Any]:
        attributes = {
            attribute: {
                "groups": self.groups(stage, attribute).to_dict("index"),
                "unknown": self.part(self.unknown, stage, attribute).to_dict("records")[0],
            }
            for attribute in self.attributes
        }
        return {
            "overall": self.overall.loc[stage].to_dict(),
            **attributes[self.attribute],
            **({"attributes": attributes} if len(attributes) > 1 else {}),
            "statuses": self.statuses.get(stage, {}),
            "worst_queries": self.worst_queries(stage).to_dict("records"),
        }

    def __repr__(self) -> str:
        sentences = [self.finding.headline, *self.finding.details]
        parts = [_wrapped(sentences), *map(self._group_table, self.attributes), self._stage_table()]
        for stage, counts in self.statuses.items():
            listed = ", ".join(f"{shortened(status)} {n:,}" for status, n in counts.items())
            parts.append(f"Statuses of {shortened(stage)}: {listed}")
        return "\n\n".join(filter(None, [*parts, _wrapped(self.notes)]))

    def _group_table(self, attribute: str) -> str:
        groups = self.groups(attribute=attribute).sort_values("exposure_ratio", kind="stable")
        rows = [
            [
                shortened(name, 30),
                f"{row['count']:,}",
                percent(row["share"]),
                percent(row["exposure_share"]),
                ratio_text(row["exposure_ratio"]),
                percent(row["selection_rate"]),
                ratio_text(row["impact_ratio"]),
                "below 0.80" if row["flagged"] else "",
            ]
            for name, row in groups.head(GROUPS_PRINTED).to_dict("index").items()
        ]
        if len(groups) > len(rows):
            rows.append([f"({len(groups) - len(rows):,} more)", *[""] * 7])
        if unknown := self.part(self.unknown, attribute=attribute)["count"].item():
            rows.append(["(unknown)", f"{unknown:,}", *[""] * 6])
        header = [shortened(attribute, 30), "results", "share", "exposure", "exposure ratio"]
        return _aligned([[*header, f"in {self.top}", "impact ratio", ""], *rows])

    def _stage_table(self) -> str:
        columns: dict[str, tuple[str, Callable[[float], str]]] = {
            "ndcg": (self.ndcg_name, lambda value: number(value, 3)),
            "precision": ("precision", lambda value: number(value, 3)),
            "exposure_ratio": ("exposure ratio", ratio_text),
            "within_query_ratio": ("within query", ratio_text),
            "impact_ratio": ("impact ratio", ratio_text),
            "relative_cost": ("cost", percent),
        }
        shown = {key: how for key, how in columns.items() if self.overall[key].notna().any()}
        rows = [
            [shortened(stage, 30), *(text(row[key]) for key, (_, text) in shown.items())]
            for stage, row in self.overall.iterrows()
        ]
        return (
            _aligned([["stage", *(title for title, _ in shown.values())], *rows]) if shown else ""
        )


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    )


def _wrapped(sentences: Iterable[str]) -> str:
    return "\n".join(textwrap.fill(text, 100, subsequent_indent="  ") for text in sentences)


def _plain(value: object) -> str:
    if isinstance(value, pd.Timestamp):
        return value.isoformat()
    raise NotImplementedError(type(value))


def _saved(text: str, path: str | Path | None) -> str:
    if path is not None:
        write_text(path, text)
    return text
