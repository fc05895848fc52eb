"""Runs a table server until it is told to stop."""

import asyncio
import ipaddress
import logging
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tf_ps import _native
from tf_ps.server.handlers import SERVICE, Handlers
from tf_ps.server.meeting import MEETING

logger = logging.getLogger("tf_ps")

MESSAGE_OPTIONS = (
    ("grpc.max_receive_message_length", 65 << 20),
    ("grpc.max_send_message_length", 65 << 20),
)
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
)
_GRACE_SECONDS = 5


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (port.isascii() and port.isdigit() and int(port) < 65536) or ":" not in address:
        raise ValueError(f"A server's address is HOST:PORT, but this one is {address!r}.")
    return host.strip("[]") or "127.0.0.1", int(port)


def _bindable(address: str, insecure: bool) -> tuple[str, int]:
    """One numeric address: given a name, gRPC is content to bind any one of its addresses."""
    host, port = split_address(address)
    try:
        found = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except OSError as error:
        raise OSError(f"Cannot listen on {address}: {error.strerror}.") from None
    ip = ipaddress.ip_address(found[4][0])
    if not ip.is_loopback and not insecure:
        raise ValueError(
            f"{address} can be reached from other machines, and anyone who reaches a server can "
            "read and change its tables. Add --insecure if the network is trusted."
        )
    return (f"[{ip}]" if ip.version == 6 else str(ip)), port


def serve(
    handlers: Handlers,
    address: str,
    *,
    insecure: bool = False,
    parent_pid: int | None = None,
    exit_after_job: bool = False,
    on_ready: Callable[[str], None],
) -> None:
    """Returns after SIGTERM or SIGINT, or when `parent_pid` is no longer this process's parent.

    With `exit_after_job`, also when the workers that joined it have finished.
    """

    def is_needed() -> bool:
        job_is_over = exit_after_job and handlers.meeting.jobs_are_over
        return parent_pid in (None, os.getppid()) and not job_is_over

    host, port = _bindable(address, insecure)
    _native.keep_freed_memory()
    asyncio.run(_serve(handlers, host, port, is_needed, on_ready))


async def _serve(
    handlers: Handlers,
    host: str,
    port: int,
    is_needed: Callable[[], bool],
    on_ready: Callable[[str], None],
) -> None:
    server = grpc.aio.server(handlers=handlers.for_grpc(), options=_OPTIONS)
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    services = (SERVICE.full_name, MEETING.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(services, server)
    try:
        port = server.add_insecure_port(f"{host}:{port}")
    except RuntimeError:
        raise OSError(
            f"Cannot listen on {host}:{port}: the port is in use, or the address is not this "
            "machine's. Choose another with --listen; port 0 picks a free one."
        ) from None

    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await checks.set(SERVICE.full_name, health_pb2.HealthCheckResponse.SERVING)
    await server.start()
    on_ready(f"{host}:{port}")

    while not stop.is_set() and is_needed():
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(stop.wait(), 1)
        await handlers.tidy()
    handlers.meeting.close()
    await checks.enter_graceful_shutdown()
    await server.stop(_GRACE_SECONDS)
    logger.info("Stopped.")
