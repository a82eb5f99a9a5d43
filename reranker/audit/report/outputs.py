"""An audit, and the forms it is read in: the terminal, JSON and HTML."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from indexer.basics.atomic import write_text
from reranker.audit.measures.intervals import MIN_QUERIES
from reranker.audit.measures.rules import STRAY_DOCUMENTS, STRAY_SHARE
from reranker.audit.measures.tally import MAX_GROUPS_WITH_INTERVALS
from reranker.audit.pricing import CostEstimate, estimate_cost
from reranker.audit.report import findings, page, terminal
from reranker.audit.report.findings import Finding
from reranker.audit.result import Result
from reranker.audit.wording import counted, listed, percent, quoted

FORMAT_VERSION = 2
FEW_JUDGED = 0.8


class Audit(Result):
    """Who gets seen at each stage. See `overall`, `by_group` and `by_query`, or print it."""

    @cached_property
    def findings(self) -> dict[str, Finding]:
        """Each stage's verdict."""
        return {stage: findings.finding(self, stage, self.cost_estimate) for stage in self.stages}

    @cached_property
    def cost_estimate(self) -> CostEstimate | None:
        """If the real ranking has a gap that no stage prices: what closing it would cost."""
        return estimate_cost(self) if findings.has_ranking_gap(self) else None

    @property
    def finding(self) -> Finding:
        """The verdict on the real ranking or, if there is none, on the audited what-if."""
        return self.findings[self.real or self.audited]

    @cached_property
    def notes(self) -> list[str]:
        """What a reader must know about the data."""
        return [*self.data_notes, *self._notes()]

    def to_html(self, path: str | Path | None = None) -> str:
        """The report, as one self-contained page; also written to `path`, if given."""
        return _saved(page.render(self), path)

    def to_json(self, path: str | Path | None = None) -> str:
        """Every figure, with null for undefined; also written to `path`, if given."""
        stages = {stage: self._stage(stage) for stage in self.stages}
        document = {
            "format": FORMAT_VERSION,
            "source": self.source,
            "k": self.k,
            "queries": self.queries,
            "searches": self.searches,
            "rows": self.rows,
            "documents": self.documents,
            "coverage": self.coverage,
            "real": self.real,
            "audited": self.audited,
            **stages[self.audited],
            "finding": asdict(self.finding),
            "cost_estimate": self.cost_estimate,
            "stages": stages,
            "outcome": self._outcome(),
            "arms": None if self.arms is None else self.arms.to_dict("index"),
            "timeline": None if self.timeline is None else self.timeline.to_dict("records"),
            "notes": self.notes,
            "provenance": self.provenance,
        }
        encoded = msgspec.json.encode(document, enc_hook=_plain)  # NaN becomes null
        return _saved(msgspec.json.format(encoded).decode() + "\n", path)

    def __repr__(self) -> str:
        return terminal.render(self, self.findings, self.notes)

    def _stage(self, stage: str) -> dict[str, Any]:
        attributes = {
            attribute: {
                "groups": self.groups(stage, attribute).to_dict("index"),
                "unknown": self.part(self.unknown, stage, attribute).to_dict("records")[0],
                "concentration": self.spread(attribute, stage),
            }
            for attribute in self.attributes
        }
        examples = self.examples if stage == self.real else {}
        worst = self.worst_queries(stage).to_dict("records")
        return {
            "simulated": stage != self.real,
            "finding": asdict(self.findings[stage]),
            "overall": self.figures(stage),
            **attributes[self.attribute],
            **({"attributes": attributes} if len(attributes) > 1 else {}),
            "statuses": self.statuses.get(stage, {}),
            "worst_queries": [row | examples.get(_key(row), {}) for row in worst],
        }

    def _outcome(self) -> dict[str, Any] | None:
        if self.outcomes is None:
            return None
        attributes = {
            name: {"groups": rows.drop(columns="attribute").set_index("group").to_dict("index")}
            for name, rows in self.outcomes.groupby("attribute", sort=False)
        }
        several = {"attributes": attributes} if len(attributes) > 1 else {}
        return {"column": self.outcome, **attributes[self.attribute], **several}

    def _notes(self) -> Iterator[str]:
        groups = self.stage_rows()
        if len(self.groups()) > MAX_GROUPS_WITH_INTERVALS:
            yield f"Past {MAX_GROUPS_WITH_INTERVALS} groups, their ratios have no intervals."
        elif groups["exposure_low"].isna().all():
            yield f"There are no intervals: they need at least {MIN_QUERIES} distinct queries."
        small = groups[~groups["compared"] & (groups["count"] > 0)]
        if len(small):
            rule = f"under {STRAY_SHARE:.0%} of the documents and fewer than {STRAY_DOCUMENTS}"
            if self.rules.min_count:
                rule = f"fewer than {self.rules.min_count:,} results"
            names = listed([quoted(name) for name in small["group"]], 3 if self.crowded else 20)
            yield f"Listed but not compared, for having {rule}: {names}."
        if self.rules.ignore_unknown and self.unknown["count"].any():
            yield "The verdict covers only the results of known group (--ignore-unknown)."
        judged = self.overall["judged_share"].min()
        if judged < FEW_JUDGED:
            yield (
                f"As little as {percent(judged)} of the top results are judged. "
                "The others count as not relevant."
            )
        unrated = self.searches - self.overall["judged_queries"].iloc[0]
        if unrated and self.overall["judged_share"].notna().any():
            one = "query" if self.unit == "queries" else "search"
            yield f"Relevance leaves out {counted(unrated, one, self.unit)} with nothing relevant."


def _key(worst_query: dict[Any, Any]) -> str:
    return str(worst_query["qid"] if "qid" in worst_query else worst_query["query"])


def _plain(value: object) -> object:
    """What JSON has no type for: times, paths, and NumPy's numbers among the options."""
    if isinstance(value, pd.Timestamp):
        return value.isoformat()
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _saved(text: str, path: str | Path | None) -> str:
    if path is not None:
        write_text(path, text)
    return text
