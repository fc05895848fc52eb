"""Where a server may listen."""

import ipaddress
import resource
import socket

import grpc

from tf_ps.rpc.addresses import split_address
from tf_ps.rpc.credentials import Certificate, read_file


def bindable(address: str, may_be_public: bool) -> tuple[str, int]:
    """One numeric address: given a name, gRPC is content to bind any one of its addresses."""
    host, port = split_address(address)
    try:
        found = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except OSError as error:
        raise OSError(f"Cannot listen on {address}: {error.strerror}.") from None
    ip = ipaddress.ip_address(found[4][0])
    if not ip.is_loopback and not may_be_public:
        raise ValueError(
            f"{address} can be reached from other machines, so it needs both TLS (--tls-cert and "
            "--tls-key) and a token (--token-file or TF_PS_TOKEN). Or add --insecure if the "
            "network is trusted."
        )
    return (f"[{ip}]" if ip.version == 6 else str(ip)), port


def bind(server: grpc.aio.Server, host: str, port: int, tls: Certificate | None, flag: str) -> int:
    """Returns the port. `flag` is the one that chose it."""
    try:
        if tls is None:
            return server.add_insecure_port(f"{host}:{port}")
        tls.context()
        pair = read_file(tls.key, tls.key), read_file(tls.chain, tls.chain)
        return server.add_secure_port(f"{host}:{port}", grpc.ssl_server_credentials([pair]))
    except RuntimeError:
        raise cannot_listen(host, port, flag) from None


def cannot_listen(host: str, port: int, flag: str) -> OSError:
    return OSError(
        f"Cannot listen on {host}:{port}: the port is in use, or the address is not this "
        f"machine's. Choose another with {flag}; port 0 picks a free one."
    )


def raise_descriptor_limit() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
