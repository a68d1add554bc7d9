"""Prometheus metrics. Each worker writes to its own files in PROMETHEUS_MULTIPROC_DIR, and a scrape sums all files."""

import collections
import time
from collections.abc import Iterator
from functools import cache

import polars as pl
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector

from cuvee.server.model_reloader import ModelLoader

_LATENCY_BUCKETS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics:
    """The metrics of one worker, and the exposition of those of all workers."""

    def __init__(self, loader: ModelLoader) -> None:
        self._loader = loader
        requests = Counter("cuvee_requests", "HTTP requests.", ("route", "status"), registry=None)
        latency = Histogram(
            "cuvee_request_duration_seconds", "Request latency.", ("route",), registry=None, buckets=_LATENCY_BUCKETS
        )
        results = Counter("cuvee_results", "Predictions and lists by basis.", ("route", "basis"), registry=None)
        # A label lookup takes longer than the update itself.
        self._get_request_counter = cache(requests.labels)
        self._get_latency_histogram = cache(latency.labels)
        self._get_result_counter = cache(results.labels)
        self._registry = CollectorRegistry()
        MultiProcessCollector(self._registry)  # type: ignore[no-untyped-call]
        self._registry.register(self)

    def record_request(self, route: str, status: int, seconds: float) -> None:
        """Count a request and its latency."""
        self._get_request_counter(route, status).inc()
        self._get_latency_histogram(route).observe(seconds)

    def record_basis(self, route: str, table: pl.DataFrame) -> None:
        """Count the predictions or lists in `table` by their `basis`, which shows the fallbacks."""
        columns = table.columns
        if "basis" in columns and table["basis"].dtype != pl.Null:
            bases = table["basis"].to_list()
            if route != "/predict" and "rank" in columns:  # A list counts once.
                bases = [basis for basis, rank in zip(bases, table["rank"].to_list(), strict=True) if rank == 1]
            for basis, count in collections.Counter(bases).items():
                self._get_result_counter(route, basis).inc(count)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield the metrics that are computed during a scrape. prometheus-client calls this."""
        age = time.time() - self._loader.served.modified_at.timestamp()
        yield GaugeMetricFamily("cuvee_model_age_seconds", "Time since the served model's file was written.", age)

    def render_text(self) -> bytes:
        """Return the metrics of all workers in the Prometheus text format."""
        return generate_latest(self._registry)
