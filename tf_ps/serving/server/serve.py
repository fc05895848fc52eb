"""Runs the prediction server until it is told to stop."""

import asyncio
import gc
import logging
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import NamedTuple

import grpc
from aiohttp import http, web

from tf_ps.rpc.binding import bind, cannot_listen, raise_descriptor_limit
from tf_ps.rpc.credentials import Certificate
from tf_ps.rpc.listening import reserving
from tf_ps.serving.server.protocols.grpc_routes import GrpcRoutes
from tf_ps.serving.server.protocols.http_routes import HttpRoutes
from tf_ps.serving.server.service import Service

logger = logging.getLogger("tf_ps")

_GRACE_SECONDS = 25.0  # within the 30 that Kubernetes allows by default


class Addresses(NamedTuple):
    """A port of 0 is any free one."""

    host: str
    http_port: int
    grpc_port: int | None


def serve(
    service: Service,
    wanted: Addresses,
    tls: Certificate | None,
    on_ready: Callable[[Addresses], object],
) -> None:
    """Returns after SIGTERM or SIGINT, once the requests under way have their answers."""
    raise_descriptor_limit()
    # A malformed request gets its 400, and is no news.
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    with reserving((wanted.host, wanted.grpc_port)):
        asyncio.run(_serve(service, wanted, tls, on_ready))
    logger.info("Stopped.")


async def _serve(
    service: Service,
    wanted: Addresses,
    tls: Certificate | None,
    on_ready: Callable[[Addresses], object],
) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, service.loader.stop)
    async with AsyncExitStack() as stack:
        runner = web.AppRunner(HttpRoutes(service).application(), access_log=None)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        host, context = wanted.host, tls.context() if tls else None
        site = web.TCPSite(
            runner, host.strip("[]"), wanted.http_port, ssl_context=context, backlog=1024
        )
        try:
            await site.start()
        except OSError:
            raise cannot_listen(host, wanted.http_port, "--listen") from None
        bound = wanted._replace(http_port=runner.addresses[0][1])
        stopping = [site.stop]
        if wanted.grpc_port is not None:
            server = _grpc_server(service)
            bound = bound._replace(
                grpc_port=bind(server, host, wanted.grpc_port, tls, "--grpc-port")
            )
            await server.start()
            stopping.append(lambda: server.stop(_GRACE_SECONDS))

        def become_ready() -> None:
            gc.freeze()  # or each full collection would walk TensorFlow's objects, for 0.1 s
            on_ready(bound)

        try:
            await asyncio.to_thread(service.loader.run, become_ready)
        finally:
            service.is_stopping = True
            await asyncio.gather(_finish_requests(service), *(stop() for stop in stopping))


def _grpc_server(service: Service) -> grpc.aio.Server:
    options = {
        "grpc.max_receive_message_length": min(service.limits.request_bytes, 2**31 - 1),
        "grpc.so_reuseport": 0,  # or two servers could share a port unnoticed
        "grpc.server_handshake_timeout_ms": 10_000,
        "grpc.keepalive_time_ms": 30_000,  # a client that has gone gives up its requests' places
    }
    return grpc.aio.server(handlers=[GrpcRoutes(service).handler()], options=options.items())


async def _finish_requests(service: Service) -> None:
    """aiohttp's own shutdown stops reading, also the rest of a body that is on its way."""
    now = asyncio.get_running_loop().time
    deadline = now() + _GRACE_SECONDS
    await asyncio.sleep(0.05)  # for the requests that sockets hold already
    while service.under_way and now() < deadline:
        await asyncio.sleep(0.01)


def _is_our_fault(record: logging.LogRecord) -> bool:
    error = record.exc_info and record.exc_info[1]
    return not isinstance(error, http.HttpProcessingError | web.RequestPayloadError)
