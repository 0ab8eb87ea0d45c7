"""Prometheus metrics. No label holds an id, a tenant or anything else that a caller chose."""

from __future__ import annotations

from collections import Counter as Tally
from collections.abc import Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from pinfold.service.core import Service
from pinfold.service.records.states import ENDED, Status

_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")


class Metrics(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)
        self._requests = Counter(
            "pinfold_requests", "Requests", ("method", "route", "status"), registry=registry
        )
        self._seconds = Histogram(
            "pinfold_request_seconds",
            "Time to the end of the answer",
            ("method", "route"),
            buckets=_SECONDS,
            registry=registry,
        )
        self.client_creates = Histogram(
            "pinfold_client_create_seconds",
            "Time to create a sandbox, as clients report it",
            ("success",),
            buckets=_SECONDS,
            registry=registry,
        )

    def request(self, method: str, route: str, status: int, seconds: float) -> None:
        method = method if method in _METHODS else "other"
        self._requests.labels(method, route, status).inc()
        self._seconds.labels(method, route).observe(seconds)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        counts = Tally(managed.record.state for managed in self._service.lifecycle.managed.values())
        gauge = GaugeMetricFamily("pinfold_sandboxes", "Sandboxes not yet ended", labels=["state"])
        for state in Status:
            if state not in ENDED:
                gauge.add_metric([state], counts[state])
        yield gauge
        most = self._service.settings.max_sandboxes
        yield GaugeMetricFamily("pinfold_sandboxes_max", "The setting max_sandboxes", most)

    def text(self) -> bytes:
        return generate_latest(self._registry)
