"""A server's figures, in Prometheus' format over HTTP."""

import socket
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler

import grpc
import prometheus_client as prometheus
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.registry import Collector

from tf_ps import _native
from tf_ps.rpc.credentials import Certificate, Tokens
from tf_ps.server.calls.data_connections import DataConnections
from tf_ps.server.calls.host import Host
from tf_ps.server.hosted import HostedTable
from tf_ps.server.wal.disk_journal import DiskJournal

_MOST_SCRAPES = 16  # at once, so that idle connections here use up no descriptors
_BOUNDS = [*map(str, _native.LATENCY_BOUNDS), "+Inf"]
_STATUSES = {status.value[0]: status.name for status in grpc.StatusCode}
_OF_TABLES = (
    (GaugeMetricFamily, "rows", "rows", "Rows."),
    (GaugeMetricFamily, "row_bytes", "row_bytes", "Bytes of the rows themselves."),
    (GaugeMetricFamily, "allocated_bytes", "allocated_bytes", "Bytes for rows and index."),
    (GaugeMetricFamily, "rows_on_disk", "rows_on_disk", "Of the rows, those not in memory."),
    (GaugeMetricFamily, "disk_bytes", "disk_bytes", "Bytes of their files."),
    (CounterMetricFamily, "memory_hits", "memory_hits", "Pulled rows that were in memory."),
    (CounterMetricFamily, "disk_hits", "disk_hits", "Pulled rows that were read from the disk."),
    (CounterMetricFamily, "budget_evictions", "evicted_for_memory", "Rows evicted for memory."),
    (CounterMetricFamily, "shrink_evictions", "shrunk", "Rows evicted by shrink."),
)


class Metrics(Collector):
    def __init__(self, host: Host, data_connections: DataConnections) -> None:
        self._host, self._data_connections = host, data_connections
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        serving, connections = self._host.serving(), len(self._data_connections)
        sessions = max((handlers.steps.native.sessions for handlers in serving), default=0)
        yield GaugeMetricFamily("tf_ps_serving", "0 during recovery.", self._host.is_open)
        yield GaugeMetricFamily("tf_ps_sessions", "Clients known.", sessions)
        yield GaugeMetricFamily("tf_ps_lines", "Clients' data connections.", connections)
        yield from self._of_requests()
        in_use = _native.memory_in_use()
        yield GaugeMetricFamily("tf_ps_memory_bytes", "What --max-memory limits.", in_use)
        yield from self._of_directories()
        if self._host.is_open:
            yield from self._of_tables(
                [table for each in serving for table in list(each.service.hosted.tables.values())]
            )
        yield from self._host.metrics()

    def _of_directories(self) -> Iterator[Metric]:
        journals = [j for j in self._host.journals() if isinstance(j, DiskJournal)]
        if not journals:
            return
        for kind in ("journal", "snapshot"):
            size = sum(journal.directory.bytes_of(kind) for journal in journals)
            yield GaugeMetricFamily(f"tf_ps_{kind}_bytes", f"The {kind} on disk.", size)
        done = sum(journal.compactor.done for journal in journals)
        failed = sum(journal.compactor.failed for journal in journals)
        yield CounterMetricFamily("tf_ps_snapshots", "Snapshots written.", done)
        yield CounterMetricFamily("tf_ps_snapshot_failures", "Snapshots not written.", failed)

    def _of_requests(self) -> Iterator[Metric]:
        labels = ["method", "status"]
        alone = CounterMetricFamily("tf_ps_requests", "Requests that have ended.", labels=labels)
        bundled = CounterMetricFamily(
            "tf_ps_bundled_requests", "Pulls and pushes that came in bundles.", labels=labels
        )
        latency = HistogramMetricFamily(
            "tf_ps_request_seconds", "From a request's arrival to its answer.", labels=["method"]
        )
        for method, counts in self._host.stats.read().items():
            for family, by_code in ((alone, counts.alone), (bundled, counts.bundled)):
                for code, count in by_code.items():
                    family.add_metric([method, _STATUSES[code]], count)
            buckets = list(zip(_BOUNDS, accumulate(counts.buckets), strict=True))
            latency.add_metric([method], buckets, counts.seconds)
        yield from (alone, bundled, latency)

    def _of_tables(self, tables: list[HostedTable]) -> Iterator[Metric]:
        """Under etcd a table comes once for each partition that this server is the primary of."""
        described = [
            (table.name, {**table.native.describe(False), "shrunk": table.evicted_by_shrink})
            for table in tables
        ]
        for kind, name, field, meaning in _OF_TABLES:
            family, sums = kind(f"tf_ps_{name}", meaning, labels=["table"]), Counter[str]()
            for table_name, fields in described:
                sums[table_name] += fields[field]
            for table_name, total in sums.items():
                family.add_metric([table_name], total)
            yield family


class _Handler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *arguments: Any) -> None:
        pass


class Endpoint(ThreadingWSGIServer):
    """Behind the server's own TLS and tokens, since the figures name its tables."""

    def __init__(
        self, host: str, port: int, metrics: Metrics, tokens: Tokens, tls: Certificate | None
    ) -> None:
        self._places = threading.Semaphore(_MOST_SCRAPES)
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

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._places.acquire(blocking=False)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._places.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A failed handshake or a silent client is no news."""
