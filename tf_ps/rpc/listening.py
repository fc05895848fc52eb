"""Sockets that take data connections, or hold a port for a server that is about to start."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

SECRET_BYTES = 16  # of a greeting, and of a key


def reserve_port(host: str, port: int = 0) -> socket.socket:
    """While the socket is open, a server can listen on its port, but only by naming it.

    Linux gives a port that is merely known to be free to the next socket that asks for any.
    """
    ip = host.strip("[]")
    held = socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET)
    try:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind((ip, port))
    except OSError:
        held.close()
        raise
    return held


@contextmanager
def reserving(*addresses: tuple[str, int | None]) -> Iterator[None]:
    """Keeps the named ports of a process's servers from those of its sockets that pick any.

    A port that is taken already is left for its server to report.
    """
    with ExitStack() as held:
        for host, port in addresses:
            if port:
                with suppress(OSError):
                    held.enter_context(reserve_port(host, port))
        yield


def listening_socket(host: str, port: int) -> socket.socket:
    """`host` is numeric."""
    ip = host.strip("[]")
    if everywhere := ip in ("0.0.0.0", "::"):  # for gRPC, either means both kinds of address
        ip = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    try:
        return socket.create_server(
            (ip, port), family=family, backlog=1024, dualstack_ipv6=everywhere and ":" in ip
        )
    except OSError as error:
        raise OSError(
            f"Cannot listen for data connections on {host}:{port}: {os.strerror(error.errno or 0)}."
        ) from None
