"""An audit, and the forms it is read in: the terminal, JSON and HTML."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from indexer.basics.atomic import write_text
from reranker.audit.inputs.batch import Source
from reranker.audit.measures.rates import SMALL, STRAY_DOCUMENTS
from reranker.audit.pricing import CostEstimate, estimate_cost
from reranker.audit.provenance import provenance
from reranker.audit.report import document, findings, page, terminal
from reranker.audit.report.findings import Finding
from reranker.audit.result import Result
from reranker.audit.wording import counted, listed, percent, quoted

FEW_JUDGED = 0.8


class Audit(Result):
    """Who gets seen at each stage. See `finding`, `overall` and `by_group`, or print it."""

    def __init__(self, source: Source, files: Iterable[Path], options: Mapping[str, Any]):
        super().__init__(source)
        self.provenance = provenance(files, {**options, **self.rules.given}, source.period)

    @cached_property
    def findings(self) -> dict[str, Finding]:
        """Each stage's verdict, in words."""
        return {stage: findings.finding(self, stage, self.cost_estimate) for stage in self.stages}

    @property
    def finding(self) -> Finding:
        """The verdict on the real ranking or, if there is none, on the audited what-if."""
        return self.findings[self.main_stage]

    @cached_property
    def cost_estimate(self) -> CostEstimate | None:
        """If the real ranking has a gap that no stage prices: what closing it would cost."""
        return estimate_cost(self)

    @cached_property
    def notes(self) -> list[str]:
        """What a reader must know about the data."""
        return [*self.measured.source.notes, *self._notes()]

    def failures(
        self,
        under: float | None = None,
        measure: str | None = None,
        only: Iterable[str] | None = None,
        stage: str | None = None,
    ) -> list[str]:
        """Why a stage (by default the audited one) does not pass; empty if its verdict is `no_gap`.

        `under`, `measure` and `only` replace the audit's `line`, `measure` and `protected`.
        """
        asked = {"line": under, "measure": measure, "protected": list(only or ())}
        changes = {name: value for name, value in asked.items() if value}
        verdict = self.judged(stage, **changes) if changes else self.verdicts[stage or self.audited]
        headline, *reasons = findings.told(self, verdict)
        return {"gap": [headline, *reasons], "undefined": reasons, "no_gap": []}[verdict.verdict]

    def to_html(self, path: str | Path | None = None) -> str:
        """The report, as one self-contained page; also written to `path`, if given."""
        return _saved(page.render(self), path)

    def to_json(self, path: str | Path | None = None) -> str:
        """Every figure, with null for undefined; also written to `path`, if given."""
        rest = {name: getattr(self, name) for name in ("cost_estimate", "notes", "provenance")}
        return _saved(document.render(self, self.findings, rest), path)

    def __repr__(self) -> str:
        return terminal.render(self, self.findings, self.notes)

    def _notes(self) -> Iterator[str]:
        rule = f"under {SMALL:.0%} of the documents and fewer than {STRAY_DOCUMENTS}"
        if self.rules.min_count:
            rule = f"fewer than {self.rules.min_count:,} results"
        for attribute in self.singles:
            groups = self.groups(attribute=attribute)
            small = groups.index[~groups["compared"] & (groups["count"] > 0)]
            if len(small) and attribute not in self.crowded:
                names = listed([quoted(name) for name in small], 20)
                yield f"Listed but not compared, for having {rule}: {names}."
        if self.rules.ignore_unknown and any(self.unknown(name)["count"] for name in self.singles):
            yield "The verdict covers only the results of known group (--ignore-unknown)."
        judged = self.overall["judged_share"].min()
        if judged < FEW_JUDGED:
            yield f"As little as {percent(judged)} of {self.top} is judged. The rest counts as 0."
        unrated = self.searches - self.overall["judged_queries"].iloc[0]
        if unrated and judged >= 0:
            searches = counted(unrated, "search", "searches")
            yield f"Relevance leaves out {searches} with nothing relevant."


def _saved(text: str, path: str | Path | None) -> str:
    if path is not None:
        write_text(path, text)
    return text
