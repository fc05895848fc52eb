"""A server's offer of data connections. cc/server/data_service.cc serves them."""

import logging
import secrets

from tf_ps import _native
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.rpc.credentials import Certificate, Right
from tf_ps.rpc.listening import SECRET_BYTES, listening_socket
from tf_ps.server.limits import most_connections

logger = logging.getLogger("tf_ps")

_MOST_HANDSHAKES = 256


class DataConnections:
    """With a `port` of 0 it picks a free one, and with None it offers none."""

    def __init__(self, host: str, port: int | None, tls: Certificate | None) -> None:
        self._offer = pb.LineOffer(greeting=secrets.token_bytes(SECRET_BYTES))
        self._keys = {r: secrets.token_bytes(SECRET_BYTES) for r in (Right.READ, Right.WRITE)}
        self._certificate = tls
        if tls and port is not None and not _native.has_tls():
            logger.warning("There is no OpenSSL 3 or 1.1.1 here, so with TLS gRPC serves alone.")
            port = None
        try:
            self._socket = None if port is None else listening_socket(host, port)
        except OSError as error:
            raise OSError(f"{error} Choose another --line-port.") from None

    def listen(self, server: _native.Server, grpc_port: int) -> None:
        if self._socket is None:
            return
        offer, port, tls = self._offer, self._socket.getsockname()[1], None
        offer.grpc_port = grpc_port
        if self._certificate:
            tls = _native.Tls.of_server(*self._certificate.paths)
            offer.tls_port, offer.fingerprint = port, tls.fingerprint
        else:
            offer.port = port
        handshakes = min(_MOST_HANDSHAKES, most_connections() // 2)
        settings = _native.ListenerSettings(offer.greeting, [*self._keys.values()], tls, handshakes)
        server.listen(self._socket.detach(), settings, most_connections() - handshakes)

    def offer(self, right: Right) -> pb.LineOffer:
        offer = pb.LineOffer(key=self._keys[right])
        offer.MergeFrom(self._offer)
        return offer
