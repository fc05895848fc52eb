"""A server's offer of data connections. cc/server/data_service.cc serves them."""

import logging
import secrets
from collections.abc import Iterator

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
        self.grpc_port = 0
        self._offer = pb.LineOffer(greeting=secrets.token_bytes(SECRET_BYTES))
        self._keys: list[bytes] = []
        self._certificate = tls
        self._native: _native.DataService | None = None
        if tls and port is not None and not _native.has_tls():
            logger.warning("There is no OpenSSL 3 or 1.1.1 here, so with TLS gRPC serves alone.")
            port = None
        try:
            self._socket = None if port is None else listening_socket(host, port)
        except OSError as error:
            raise OSError(f"{error} Choose another --line-port.") from None

    def __len__(self) -> int:
        return self._native.connections if self._native else 0

    def listen(self, partitions: int = 1, for_servers: bool = False) -> None:
        count = 2 * partitions + for_servers
        self._keys = [secrets.token_bytes(SECRET_BYTES) for _ in range(count)]
        if self._socket is None:
            return
        offer, port, tls = self._offer, self._socket.getsockname()[1], None
        offer.grpc_port = self.grpc_port
        if self._certificate:
            tls = _native.Tls.of_server(*self._certificate.paths)
            offer.tls_port, offer.fingerprint = port, tls.fingerprint
        else:
            offer.port = port
        handshakes = min(_MOST_HANDSHAKES, most_connections() // 2)
        settings = _native.ListenerSettings(offer.greeting, self._keys, tls, handshakes)
        most = most_connections() - handshakes
        self._native = _native.DataService(self._socket.detach(), settings, most)

    def serve(self, partition: int, server: _native.Server | None) -> None:
        if self._native:
            self._native.serve(partition, server)

    def offer(self, right: Right, partition: int) -> pb.LineOffer:
        return self._offer_with(self._keys[2 * partition + (right == Right.WRITE)])

    def offer_to_servers(self) -> pb.LineOffer:
        return self._offer_with(self._keys[-1])

    def of_servers(self) -> Iterator[_native.Dialled]:
        """Blocks for each stream that another server opens, until `close`."""
        while self._native and (dialled := self._native.accept_server()):
            yield dialled

    def close(self) -> None:
        if self._native:
            self._native.close()

    def _offer_with(self, key: bytes) -> pb.LineOffer:
        offer = pb.LineOffer(key=key)
        offer.MergeFrom(self._offer)
        return offer
