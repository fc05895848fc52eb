"""The socket on which a process takes data connections."""

import os
import socket

SECRET_BYTES = 16  # of a greeting, and of a key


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
