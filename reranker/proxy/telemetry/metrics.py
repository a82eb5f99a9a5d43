"""Prometheus metrics. They name groups, so only the operator's port serves them."""

import os
from collections.abc import Mapping
from functools import cache
from typing import Any

import prometheus_client as prometheus
from prometheus_client.multiprocess import MultiProcessCollector

from reranker.proxy.indices.ranker import Ranked

MOST_GROUPS = 200  # series per worker; further groups are summed as "(other)"
SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
SHARES = (0, 0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5)


class Metrics:
    def __init__(self) -> None:
        self._registry = prometheus.CollectorRegistry()
        by_group = ("index", "attribute", "group")
        self._searches = self._counter("searches", "Searches", "index", "status", "reason")
        self._exposure = self._counter("exposure", "Expected exposure", *by_group)
        self._documents = self._counter("window_documents", "Documents in windows", *by_group)
        self.impressions = self._counter("impressions", "Log records", "result")
        self.reloads = self._counter("reloads", "Reloads, by each worker", "result")
        self.refusals = self._counter("refusals", "Errors that the proxy gave", "reason")
        self._seconds = self._histogram("stage_seconds", "Time by stage", SECONDS, "index", "stage")
        self._cost = self._histogram(
            "cost_of_fairness", "Share of the best utility given up", SHARES, "index"
        )
        self._groups: set[tuple[str, str, str]] = set()

    def render(self) -> bytes:
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            return prometheus.generate_latest(self._registry)
        every_worker = prometheus.CollectorRegistry()
        MultiProcessCollector(every_worker)  # type: ignore[no-untyped-call]
        return prometheus.generate_latest(every_worker)

    def count(self, index: str, status: str, reason: str | None, policy: str = "default") -> None:
        self._searches(index, status, reason or "").inc()

    def observe(
        self, index: str, ranked: Ranked, seconds: Mapping[str, float], policy: str = "default"
    ) -> None:
        for stage, elapsed in seconds.items():
            self._seconds(index, stage).observe(elapsed)
        plan = ranked.plan
        cost = plan.cost_of_fairness
        self._cost(index).observe(cost and cost / (abs(plan.utility) + cost))
        exposure = plan.exposure.tolist()
        for attribute, values in ranked.candidates.groups.items():
            totals = dict.fromkeys(values, 0.0)
            for value, attention in zip(values, exposure, strict=True):
                totals[value] += attention
            for value, total in totals.items():
                for group in value if isinstance(value, tuple) else (value or "(unknown)",):
                    labels = self._bounded((index, attribute, group.casefold()))
                    self._exposure(*labels).inc(total)
                    self._documents(*labels).inc(values.count(value))

    def _bounded(self, labels: tuple[str, str, str]) -> tuple[str, str, str]:
        if len(self._groups) < MOST_GROUPS:
            self._groups.add(labels)
        return labels if labels in self._groups else (*labels[:2], "(other)")

    def _counter(self, name: str, summary: str, *labels: str) -> Any:
        counter = prometheus.Counter(f"evenrank_{name}", summary, labels, registry=self._registry)
        return cache(counter.labels)

    def _histogram(self, name: str, summary: str, buckets: tuple[float, ...], *labels: str) -> Any:
        histogram = prometheus.Histogram(
            f"evenrank_{name}", summary, labels, registry=self._registry, buckets=buckets
        )
        return cache(histogram.labels)
