"""Runs a table server until it is told to stop."""

import asyncio
import logging
import os
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tf_ps import _native
from tf_ps.errors import ServerUnavailableError
from tf_ps.rpc.binding import bind, bindable, raise_descriptor_limit
from tf_ps.rpc.credentials import Certificate, Tokens
from tf_ps.rpc.listening import reserving
from tf_ps.rpc.protocol import COORDINATOR, MESSAGE_OPTIONS, REPLICATION, SERVICE
from tf_ps.server.calls.data_connections import DataConnections
from tf_ps.server.calls.gate import Gate
from tf_ps.server.calls.host import Host
from tf_ps.server.limits import default_memory, most_connections

logger = logging.getLogger("tf_ps")

_OPTIONS = (
    *MESSAGE_OPTIONS,
    # Or a second server could bind a busy port, and clients would be split between two tables.
    ("grpc.so_reuseport", 0),
    # Clients ping during a long save, to tell a busy server from a frozen one.
    ("grpc.http2.min_ping_interval_without_data_ms", 100),
    ("grpc.http2.max_ping_strikes", 0),
    # A worker whose machine has gone closes no connection, and its job should not wait for it.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.server_handshake_timeout_ms", 10_000),
)
_GRACE_SECONDS = 5


def serve(
    host: Host,
    address: str,
    *,
    insecure: bool = False,
    tokens: Tokens | None = None,
    tls: Certificate | None = None,
    data_port: int | None = 0,
    metrics_address: str | None = None,
    memory: int | None = None,
    parent_pid: int | None = None,
    exit_after_job: bool = False,
    on_ready: Callable[[str], None],
) -> None:
    """Returns after SIGTERM or SIGINT, or when `parent_pid` is no longer this process's parent.

    With `exit_after_job`, also when the workers that joined it have finished. A `data_port` of 0
    picks a free one, and None offers no data connections.
    """

    def is_needed() -> bool:
        job_is_over = exit_after_job and host.jobs_are_over
        return parent_pid in (None, os.getppid()) and not job_is_over

    tokens = tokens or Tokens()
    may_be_public = insecure or bool(tokens and tls)
    ip, port = bindable(address, may_be_public)
    for_metrics = bindable(metrics_address, may_be_public) if metrics_address else None
    with reserving((ip, port), for_metrics or (ip, None)), ExitStack() as stack:
        raise_descriptor_limit()
        data_connections = DataConnections(ip, data_port, tls)
        stack.callback(data_connections.close)
        if for_metrics:
            from tf_ps.server.metrics import Endpoint, Metrics

            metrics = Metrics(host, data_connections)
            endpoint = Endpoint(*for_metrics, metrics, tokens, tls)
            stack.callback(endpoint.shutdown)
            fields = {"event": "metrics", "url": endpoint.url}
            logger.info("Metrics are at %s", endpoint.url, extra=fields)
        _native.keep_freed_memory()
        asyncio.run(
            _serve(
                host,
                tokens,
                data_connections,
                ip,
                port,
                tls,
                memory or default_memory(),
                is_needed,
                on_ready,
            )
        )


async def _serve(
    host: Host,
    tokens: Tokens,
    data_connections: DataConnections,
    ip: str,
    port: int,
    tls: Certificate | None,
    memory: int,
    is_needed: Callable[[], bool],
    on_ready: Callable[[str], None],
) -> None:
    options = *_OPTIONS, ("grpc.max_allowed_incoming_connections", most_connections())
    server = grpc.aio.server(handlers=[Gate(host, tokens, data_connections)], options=options)
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    services = (
        SERVICE.full_name,
        COORDINATOR.full_name,
        REPLICATION.full_name,
        health.SERVICE_NAME,
        reflection.SERVICE_NAME,
    )
    reflection.enable_server_reflection(services, server)
    data_connections.grpc_port = bind(server, ip, port, tls, "--listen")
    address = f"{ip}:{data_connections.grpc_port}"

    async def report(status: Any) -> None:
        for name in ("", SERVICE.full_name):
            await checks.set(name, status)

    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await report(health_pb2.HealthCheckResponse.NOT_SERVING)
    await server.start()
    try:
        recovery, stopped = (
            asyncio.create_task(host.recover(address)),
            asyncio.create_task(stop.wait()),
        )
        while not (recovery.done() or stop.is_set()) and is_needed():
            await asyncio.wait([recovery, stopped], timeout=1, return_when="FIRST_COMPLETED")
        if not recovery.done():
            host.stop_recovery()
            with suppress(ServerUnavailableError):
                await recovery
            return
        await recovery
        await report(health_pb2.HealthCheckResponse.SERVING)
        # Only now: a lower limit than before must not keep a server from recovering.
        _native.set_memory_limit(memory)
        host.open(data_connections)
        on_ready(address)

        while not stop.is_set() and is_needed():
            await asyncio.wait([stopped], timeout=1)
            await host.tidy()
    finally:
        await host.stop()
        await checks.enter_graceful_shutdown()
        await server.stop(_GRACE_SECONDS)
        host.close()
    logger.info("Stopped.", extra={"event": "stopped"})
