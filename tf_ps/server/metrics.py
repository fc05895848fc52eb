"""A server's figures, in Prometheus' format over HTTP."""

import socket
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler

import grpc
import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.registry import Collector

from tf_ps import _native
from tf_ps.rpc.credentials import Certificate, Tokens
from tf_ps.server.calls.data_connections import DataConnections
from tf_ps.server.calls.handlers import Handlers

_SECONDS = [factor * 10.0**power for power in range(-4, 2) for factor in (1, 2.5, 5)]
_STATUSES = {status.value[0]: status.name for status in grpc.StatusCode}
_OF_TABLES = (
    (GaugeMetricFamily, "rows", "rows", "Rows."),
    (GaugeMetricFamily, "row_bytes", "row_bytes", "Bytes of the rows themselves."),
    (GaugeMetricFamily, "allocated_bytes", "allocated_bytes", "Bytes for rows and index."),
    (CounterMetricFamily, "budget_evictions", "evicted_for_memory", "Rows evicted for memory."),
)


class Metrics(Collector):
    def __init__(self, handlers: Handlers, data_connections: DataConnections | None) -> None:
        self.serving = False
        self._handlers, self._data_connections = handlers, data_connections
        self.registry = registry = prometheus.CollectorRegistry()
        self._requests = prometheus.Counter(
            "tf_ps_requests", "Requests that have ended.", ["method", "status"], registry=registry
        )
        self._bundled = prometheus.Counter(
            "tf_ps_bundled_requests",
            "Pulls and pushes that came in bundles.",
            ["method", "status"],
            registry=registry,
        )
        self._latency = prometheus.Histogram(
            "tf_ps_request_seconds",
            "From a request's arrival to its answer.",
            ["method"],
            buckets=[round(bound, 6) for bound in _SECONDS],
            registry=registry,
        )
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)

    def observe(self, method: str, status: str, seconds: float) -> None:
        self._requests.labels(method, status).inc()
        self._latency.labels(method).observe(seconds)

    def count_bundled(self, method: str, codes: list[int]) -> None:
        for code, count in Counter(codes).items():
            self._bundled.labels(method, _STATUSES[code]).inc(count)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("tf_ps_serving", "0 during recovery.", self.serving)
        yield GaugeMetricFamily("tf_ps_sessions", "Clients known.", len(self._handlers.sessions))
        yield GaugeMetricFamily(
            "tf_ps_lines", "Clients with a data connection.", len(self._data_connections or ())
        )
        in_use = _native.memory_in_use()
        yield GaugeMetricFamily("tf_ps_memory_bytes", "What --max-memory limits.", in_use)
        if journal := self._handlers.journal:
            for kind in ("journal", "snapshot"):
                size = journal.directory.bytes_of(kind)
                yield GaugeMetricFamily(f"tf_ps_{kind}_bytes", f"The {kind} on disk.", size)
            done, failed = journal.compactor.done, journal.compactor.failed
            yield CounterMetricFamily("tf_ps_snapshots", "Snapshots written.", done)
            yield CounterMetricFamily("tf_ps_snapshot_failures", "Snapshots not written.", failed)
        if self.serving:
            yield from self._of_tables()

    def _of_tables(self) -> Iterator[Metric]:
        tables = list(self._handlers.service.hosted.tables.values())
        described = [(table.name, table.native.describe(False)) for table in tables]
        for kind, name, field, meaning in _OF_TABLES:
            family = kind(f"tf_ps_{name}", meaning, labels=["table"])
            for table_name, fields in described:
                family.add_metric([table_name], fields[field])
            yield family
        shrunk = CounterMetricFamily(
            "tf_ps_shrink_evictions", "Rows evicted by shrink.", labels=["table"]
        )
        for table in tables:
            shrunk.add_metric([table.name], table.evicted_by_shrink)
        yield shrunk


class _Handler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *arguments: Any) -> None:
        pass


class Endpoint(ThreadingWSGIServer):
    """Behind the server's own TLS and tokens, since the figures name its tables."""

    def __init__(
        self, host: str, port: int, metrics: Metrics, tokens: Tokens, tls: Certificate | None
    ) -> None:
        self.address_family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        try:
            super().__init__((host.strip("[]"), port), _Handler)
        except OSError as error:
            raise OSError(f"Cannot serve metrics on {host}:{port}: {error.strerror}.") from None
        if tls:  # each handshake happens on its own connection's thread
            self.socket = tls.context().wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )
        report = prometheus.make_wsgi_app(metrics.registry)

        def answer(environment: dict[str, Any], respond: Any) -> Iterable[bytes]:
            if tokens.right_of(environment.get("HTTP_AUTHORIZATION", "")):
                return report(environment, respond)
            respond("401 Unauthorized", [("WWW-Authenticate", "Bearer")])
            return [b"This needs one of the server's tokens.\n"]

        self.set_app(answer)
        self.url = f"http{'s' * bool(tls)}://{host}:{self.server_address[1]}/metrics"
        threading.Thread(target=self.serve_forever, name="tf_ps_metrics", daemon=True).start()

    def server_bind(self) -> None:
        """As its parents', without their look-up of the host's name, which can take seconds."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()
        self.server_name, self.server_port = str(self.server_address[0]), self.server_address[1]
        self.setup_environ()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A failed handshake or a silent client is no news."""
