"""A gRPC channel to a server whose name may come to mean another address."""

import threading
import time
import weakref
from collections.abc import Callable

import grpc

from tf_ps.rpc.protocol import COORDINATOR, SERVICE

_SECONDS_BETWEEN_LOOKUPS = 1.0


class Stub:
    """One channel's methods. grpcio closes the channel when nothing refers to them any more."""

    def __init__(self, channel: grpc.Channel) -> None:
        self.channel, self.created = channel, time.monotonic()
        self.methods = {
            method.name: channel.unary_unary(f"/{service.full_name}/{method.name}")
            for service in (SERVICE, COORDINATOR)
            for method in service.methods
        }


class RenewableChannel:
    """Only a new channel looks a name up at once.

    An old one waits 30 s between look-ups, and up to 120 s after some that found nothing, which is
    what Kubernetes answers while a pod is away. No option shortens the latter.
    """

    def __init__(self, open_channel: Callable[[], grpc.Channel]) -> None:
        self._open_channel = open_channel
        self._lock, self._closed = threading.Lock(), False
        self.stub = Stub(open_channel())  # a caller keeps its own reference until its call ends
        self._in_use = weakref.WeakSet([self.stub])

    def renew(self) -> None:
        """Calls under way stay on their channel."""
        with self._lock:
            age = time.monotonic() - self.stub.created
            if not self._closed and age >= _SECONDS_BETWEEN_LOOKUPS:
                self.stub = Stub(self._open_channel())
                self._in_use.add(self.stub)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for stub in list(self._in_use):
            stub.channel.close()
