"""Data connections between two workers."""

import secrets
import socket

from tf_ps import _native
from tf_ps.protos.tf_ps_pb2 import LineOffer
from tf_ps.rpc.listening import SECRET_BYTES, listening_socket

SECONDS_TO_CLOSE = 2.0
_MOST_HANDSHAKES = 64


class Listener:
    """Admits those who know its `offer`. With `tls`, it makes a certificate for them."""

    def __init__(self, host: str, tls: bool) -> None:
        greeting, key = (secrets.token_bytes(SECRET_BYTES) for _ in range(2))
        certificate = _native.Tls.self_signed() if tls else None
        listening = listening_socket(host, 0)
        port, line = listening.getsockname()[1], LineOffer(greeting=greeting, key=key)
        if certificate:
            line.tls_port, line.fingerprint = port, certificate.fingerprint
        else:
            line.port = port
        self.offer = f"{host} ".encode() + line.SerializeToString()
        settings = _native.ListenerSettings(greeting, [key], certificate, _MOST_HANDSHAKES)
        self._native = _native.PipeListener(listening.detach(), settings)

    def accept(self) -> _native.Pipe | None:
        """None after `close`."""
        return self._native.accept()

    def close(self) -> None:
        self._native.close()


def read_offer(offer: bytes) -> tuple[str, LineOffer]:
    host, _, line = offer.partition(b" ")
    return host.decode(), LineOffer.FromString(line)


def dial(offer: bytes, seconds: float) -> _native.Pipe:
    """Raises OSError or TableError."""
    host, line = read_offer(offer)
    connection = socket.create_connection((host.strip("[]"), line.tls_port or line.port), seconds)
    secret = line.greeting, line.key, line.fingerprint
    return _native.Pipe(_native.dial(connection.detach(), *secret, seconds))
