"""What the proxy counts, and its text for Prometheus."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from indexer.basics.groups import group_key
from reranker.core.candidates import GroupValue
from reranker.proxy.indices.ranker import Ranked
from reranker.proxy.telemetry.counters import Counters, SeriesName

MAX_GROUP_LABELS = 200  # for each attribute of an index; further groups are summed as "(other)"
MAX_REMEMBERED = 50_000
LONGEST_LABEL = 100
_BY_POLICY = ("index", "policy")
_BY_GROUP = (*_BY_POLICY, "attribute", "group")
COUNTERS = {
    "searches": ("Searches", (*_BY_POLICY, "status", "reason")),
    "shortfall": ("How far rankings fell short of the constraint, each from 0 to 1", _BY_POLICY),
    "exposure": ("Exposure in the rankings that were drawn", _BY_GROUP),
    "window_documents": ("Documents in windows", _BY_GROUP),
    "missing_groups": ("Windows with no document of a group with a share", (*_BY_POLICY, "group")),
    "impressions": ("Log records", ("result",)),
    "ledger_pages": ("Served pages, on their way to the ledger's books", ("result",)),
    "reloads": ("Reloads, by each worker", ("result",)),
    "refusals": ("Errors that the proxy gave", ("reason",)),
}
HISTOGRAMS = {
    "stage_seconds": ("Time by stage", ("index", "stage")),
    "cost_of_fairness": ("Share of the best utility given up", _BY_POLICY),
}
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_SHARES = (0, 0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5)
BOUNDS = {"stage_seconds": _SECONDS, "cost_of_fairness": _SHARES}
_BUCKETS = {name: [*map(floatToGoString, bounds), "+Inf"] for name, bounds in BOUNDS.items()}


class _Labels(dict[str | None, str]):
    """Each group's label. The first `MAX_GROUP_LABELS` to be seen have their own."""

    def __init__(self) -> None:
        self.taken: set[str] = set()

    def __missing__(self, group: str | None) -> str:
        label = group_key(group and group[:LONGEST_LABEL]) or "(unknown)"
        if len(self.taken) < MAX_GROUP_LABELS:
            self.taken.add(label)
        elif label not in self.taken:
            label = "(other)"
        if len(self) < MAX_REMEMBERED and len(group or "") <= LONGEST_LABEL:
            self[group] = label
        return label


class Metrics:
    def __init__(self, counters: Counters | None = None) -> None:
        self._counters = counters or Counters()
        self._series = self._counters.series
        self.impressions = partial(self._series, "impressions")
        self.ledger_pages = partial(self._series, "ledger_pages")
        self.reloads = partial(self._series, "reloads")
        self.refusals = partial(self._series, "refusals")
        self._labels: defaultdict[tuple[str, str], _Labels] = defaultdict(_Labels)
        for name, *labels in self._counters:  # of the worker that this one replaces
            if name == "exposure":
                index, _, attribute, group = labels
                self._labels[index, attribute].taken.add(group)

    def count(self, index: str, policy: str, status: str, reason: str | None) -> None:
        self._series("searches", index, policy, status, reason or "").inc()

    def observe(
        self, index: str, policy: str, ranked: Ranked, seconds: Mapping[str, float]
    ) -> None:
        """Count what one ranking took, cost, and gave each group."""
        for stage, elapsed in seconds.items():
            self._sample("stage_seconds", (index, stage), elapsed)
        plan = ranked.plan
        exposure = np.empty(len(ranked.order))
        exposure[ranked.order] = plan.attention
        cost = plan.cost_of(ranked.order)
        share_given_up = cost / (abs(float(plan.utilities @ exposure)) + cost) if cost else 0.0
        self._sample("cost_of_fairness", (index, policy), share_given_up)
        self._series("shortfall", index, policy).inc(ranked.shortfall)
        for group in plan.missing_groups:
            self._series("missing_groups", index, policy, self._labels[index, ""][group]).inc()
        for attribute, values in ranked.candidates.groups.items():
            self._count_groups((index, policy, attribute), values, exposure.tolist())

    def reloads_so_far(self) -> float:
        """Over all workers, whether they worked or failed."""
        totals = self._counters.totals()
        return sum(totals.get(("reloads", result), 0.0) for result in ("done", "failed"))

    def render(self, gauges: Iterable[Metric] = (), *, name_groups: bool = True) -> bytes:
        """Every worker's counts, and `gauges`. Without `name_groups`, groups are summed."""
        by_metric: dict[str, dict[SeriesName, float]] = defaultdict(dict)
        for series, value in self._counters.totals().items():
            by_metric[series[0]][series[1:]] = value
        families = [
            *(_counter(name, by_metric[name], name_groups) for name in COUNTERS),
            *(_histogram(name, by_metric[name]) for name in HISTOGRAMS),
            *gauges,
        ]
        return generate_latest(cast(Any, SimpleNamespace(collect=lambda: families)))

    def _count_groups(
        self, where: tuple[str, str, str], values: Sequence[GroupValue], exposure: list[float]
    ) -> None:
        """Sum first, since a window of sellers has a hundred groups and few of them a label."""
        index, _, attribute = where
        labels = self._labels[index, attribute]
        documents: dict[str, int] = defaultdict(int)
        received: dict[str, float] = defaultdict(float)
        for value, attention in zip(values, exposure, strict=True):
            for group in value if isinstance(value, tuple) else (value,):
                label = labels[group]
                documents[label] += 1
                received[label] += attention
        for label, count in documents.items():
            self._series("exposure", *where, label).inc(received[label])
            self._series("window_documents", *where, label).inc(count)

    def _sample(self, histogram: str, labels: tuple[str, str], value: float) -> None:
        bucket = _BUCKETS[histogram][bisect_left(BOUNDS[histogram], value)]
        self._series(histogram, *labels, bucket).inc()
        self._series(histogram, *labels, "sum").inc(value)


def _counter(name: str, values: Mapping[SeriesName, float], name_groups: bool) -> Metric:
    summary, all_labels = COUNTERS[name]
    labels = [label for label in all_labels if name_groups or label not in ("attribute", "group")]
    summed: dict[SeriesName, float] = defaultdict(float)  # the labels that were left out come last
    for series, value in values.items():
        summed[series[: len(labels)]] += value
    family = CounterMetricFamily(f"evenrank_{name}", summary, labels=labels)
    for series, value in summed.items():
        family.add_metric(series, value)
    return family


def _histogram(name: str, values: Mapping[SeriesName, float]) -> Metric:
    summary, labels = HISTOGRAMS[name]
    family = HistogramMetricFamily(f"evenrank_{name}", summary, labels=labels)
    for series in dict.fromkeys(series[:-1] for series in values):
        counts = accumulate(values.get((*series, bucket), 0.0) for bucket in _BUCKETS[name])
        buckets = list(zip(_BUCKETS[name], counts, strict=True))
        family.add_metric(series, buckets, values.get((*series, "sum"), 0.0))
    return family
