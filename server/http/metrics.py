"""Counts, times and logs each request, and gives Prometheus those figures with the service's own."""

import time
from collections.abc import Callable, Iterator
from http import HTTPMethod

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from zyxc.server.protocol import Json
from zyxc.server.system.log import log

_BUCKETS = (0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5, 20, 60)
_COUNTERS = {
    "compiles": "Searches run.",
    "failures": "Jobs that failed.",
    "lookups": "Requests for a plan, each of which is a hit or a miss.",
    "hits": "Look-ups that a stored plan answered.",
    "misses": "Look-ups that found no plan.",
    "read_only_misses": "Those of the misses that could start no search, since their token is read-only.",
    "saved_seconds": "The compile time that hits have saved.",
}


class Metrics(Collector):
    def __init__(self, stats: Callable[[], Json]) -> None:
        self._stats = stats
        registry = self._registry = CollectorRegistry()
        self._requests = Counter(
            "zyxc_http_requests", "Requests answered.", ("method", "route", "status"), registry=registry
        )
        self._seconds = Histogram(
            "zyxc_http_request_seconds", "Time to answer.", ("route",), registry=registry, buckets=_BUCKETS
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"zyxc_{name}", meaning, stats[name])
        yield GaugeMetricFamily("zyxc_jobs", "Jobs waiting or running.", stats["jobs"])
        yield GaugeMetricFamily("zyxc_workers", "Workers that are known.", len(stats["workers"]))

    def record(self, scope: Scope, status: int, seconds: float) -> None:
        """A client chooses no label, so their number is bounded. Nor is a token in a wrong place logged."""
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
        route = scope["route"].path if "route" in scope else "other"
        self._requests.labels(method, route, status).inc()
        self._seconds.labels(route).observe(seconds)
        fields = {
            "method": method,
            "route": route,
            "path": scope["path"] if status < 400 else None,
            "status": status,
            "seconds": round(seconds, 6),
            "client": scope["client"][0] if scope.get("client") else None,
        }
        log.info("request", extra=fields)


class RecordRequests:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), 500

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, note_status)
        finally:
            self._metrics.record(scope, status, time.perf_counter() - started)
