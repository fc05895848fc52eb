"""The prediction server's figures, for Prometheus."""

import time
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import Any

import numpy as np
import prometheus_client as prometheus
from numpy.typing import NDArray
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tf_ps.serving.server.loader import Loader

_SECONDS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5)
_SIZES = [2**power for power in range(14)]


class Metrics(Collector):
    def __init__(self, loader: Loader) -> None:
        self._loader, self.registry = loader, prometheus.CollectorRegistry()
        self._keys: dict[Sequence[str], NDArray[np.int64]] = {}  # by a network's features
        self._seconds = prometheus.Histogram(
            "tf_ps_serve_request_seconds",
            "From the arrival of a request for predictions to its answer.",
            ["protocol", "status"],
            buckets=_SECONDS,
            registry=self.registry,
        )
        self._requests, self._rows = (
            prometheus.Histogram(
                f"tf_ps_serve_batch_{unit}", "In one batch.", buckets=_SIZES, registry=self.registry
            )
            for unit in ("requests", "rows")
        )
        prometheus.ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def count_request(self, protocol: str, status: HTTPStatus, seconds: float) -> None:
        self._seconds.labels(protocol, status.value).observe(seconds)

    def count_batch(
        self, requests: int, rows: int, features: Sequence[str], keys: NDArray[Any]
    ) -> None:
        self._requests.observe(requests)
        self._rows.observe(rows)
        self._keys[features] = keys.astype(np.int64) + self._keys.get(features, 0)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_keys()
        skipped = self._loader.skipped
        yield CounterMetricFamily("tf_ps_serve_skipped_releases", "That did not load.", skipped)
        if not (release := self._loader.current):
            return
        age = time.time() - release.published
        yield GaugeMetricFamily("tf_ps_serve_release_age_seconds", "Since it was written.", age)
        named = GaugeMetricFamily("tf_ps_serve_release", "1 if it can serve.", labels=["release"])
        named.add_metric([release.name], release.is_whole)
        memory = GaugeMetricFamily("tf_ps_serve_row_bytes", "With their index.", labels=["table"])
        by_name = dict[str, int]()  # embedded tables may share a name
        for table, rows in release.rows.items():
            by_name[table.name] = by_name.get(table.name, 0) + rows.held.bytes
        for name, size in by_name.items():
            memory.add_metric([name], size)
        yield from (named, memory)

    def _of_keys(self) -> Iterator[Metric]:
        totals: dict[str, Any] = {}
        for features, counts in list(self._keys.items()):
            for feature, pair in zip(features, counts, strict=True):
                totals[feature] = totals.get(feature, 0) + pair
        by = ["feature"]
        keys = CounterMetricFamily("tf_ps_serve_keys", "Looked up.", labels=by)
        unknown = CounterMetricFamily("tf_ps_serve_unknown_keys", "Without a row.", labels=by)
        share = GaugeMetricFamily("tf_ps_serve_unknown_key_share", "Since the start.", labels=by)
        for feature, (asked, missed) in totals.items():
            keys.add_metric([feature], asked)
            unknown.add_metric([feature], missed)
            share.add_metric([feature], missed / max(asked, 1))
        yield from (keys, unknown, share)
