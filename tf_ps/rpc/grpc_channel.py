"""A gRPC channel to a server whose name may come to mean another address."""

import threading
import time
import weakref

import grpc

from tf_ps.rpc.protocol import COORDINATOR, MESSAGE_OPTIONS, REPLICATION, SERVICE

_SECONDS_BETWEEN_LOOKUPS = 1.0


class Stub:
    """One channel's methods. grpcio closes the channel when nothing refers to them any more."""

    def __init__(self, channel: grpc.Channel) -> None:
        self.channel, self.created = channel, time.monotonic()
        self.methods = {
            method.name: channel.unary_unary(f"/{service.full_name}/{method.name}")
            for service in (SERVICE, COORDINATOR, REPLICATION)
            for method in service.methods
        }


class RenewableChannel:
    """Only a new channel looks a name up at once.

    An old one waits 30 s between look-ups, and up to 120 s after some that found nothing, which is
    what Kubernetes answers while a pod is away. No option shortens the latter.
    """

    def __init__(self, address: str, authorities: bytes | None, timeout: float) -> None:
        """With `authorities` it has TLS. If it goes silent, it ends half way through `timeout`."""
        self._address, self._authorities = address, authorities
        ping_ms = int(min(max(1000 * timeout / 6, 500), 2**29))
        self._options = (
            *MESSAGE_OPTIONS,
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            # Despite its name, how long an address that drops packets is dialled.
            ("grpc.min_reconnect_backoff_ms", min(max(ping_ms, 2000), 20_000)),
            ("grpc.max_reconnect_backoff_ms", 1000),
            ("grpc.keepalive_time_ms", ping_ms),
            ("grpc.keepalive_timeout_ms", 2 * ping_ms),
            ("grpc.http2.ping_timeout_ms", 2 * ping_ms),
            ("grpc.http2.max_pings_without_data", 0),
        )
        self._lock, self.is_closed = threading.Lock(), False
        self.stub = self._open()  # a caller keeps its own reference until its call ends
        self._in_use = weakref.WeakSet([self.stub])

    def renew(self) -> None:
        """Calls under way stay on their channel."""
        with self._lock:
            age = time.monotonic() - self.stub.created
            if not self.is_closed and age >= _SECONDS_BETWEEN_LOOKUPS:
                self.stub = self._open()
                self._in_use.add(self.stub)

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
        for stub in list(self._in_use):
            stub.channel.close()

    def _open(self) -> Stub:
        if self._authorities is None:
            return Stub(grpc.insecure_channel(self._address, self._options))
        trust = grpc.ssl_channel_credentials(self._authorities)
        return Stub(grpc.secure_channel(self._address, trust, self._options))
