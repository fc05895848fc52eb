"""Single attempts at calls to whichever server of a cluster under etcd."""

import threading
from typing import TypeVar

import grpc
from google.protobuf.message import Message

from tf_ps.errors import PostponedError, ServerUnavailableError, TableError
from tf_ps.rpc.credentials import Credentials
from tf_ps.rpc.grpc_channel import RenewableChannel
from tf_ps.rpc.protocol import REASON

M = TypeVar("M", bound=Message)

_SILENCE_SECONDS = 10.0
_UNANSWERED = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
)


class Servers:
    """Keeps a channel to each that it has called. Thread-safe."""

    def __init__(self, credentials: Credentials) -> None:
        self.credentials = credentials
        self._channels: dict[str, RenewableChannel] = {}
        self._lock = threading.Lock()

    def call(self, address: str, method: str, request: Message, kind: type[M], seconds: float) -> M:
        """Raises ServerUnavailableError if it may work later, and otherwise TableError."""
        with self._lock:
            if (channel := self._channels.get(address)) is None:
                channel = RenewableChannel(address, self.credentials.authorities, _SILENCE_SECONDS)
                self._channels[address] = channel
        stub, metadata = channel.stub, tuple(self.credentials.metadata.items())
        try:
            return kind.FromString(
                stub.methods[method](request.SerializeToString(), seconds, metadata)
            )
        except grpc.RpcError as error:
            message = f"Server {address}: {error.details()}"
            if error.code() not in _UNANSWERED:
                raise TableError(message) from None
            if reason := int(dict(error.trailing_metadata() or ()).get(REASON, 0)):
                raise PostponedError(message, reason) from None
            channel.renew()
            raise ServerUnavailableError(message) from None
        except ValueError:  # grpcio's word for a channel that has been closed meanwhile
            raise ServerUnavailableError(f"The channel to {address} is closed.") from None

    def close(self) -> None:
        with self._lock:
            channels, self._channels = self._channels, {}
        for channel in channels.values():
            channel.close()
