"""The client's end of one data connection. The native `DataConnections` carries its traffic."""

import logging
import socket
import threading
import time
from collections.abc import Callable

from tf_ps import _native
from tf_ps.errors import ServerUnavailableError, TableError
from tf_ps.protos.tf_ps_pb2 import LineOffer
from tf_ps.rpc.addresses import split_address

logger = logging.getLogger("tf_ps")

DIAL_SECONDS = 1.0
_SHORT_PAUSE, _LONG_PAUSE = 1.0, 60.0


class DataConnection:
    def __init__(self, channel: _native.Channel, server: int, address: str, has_tls: bool) -> None:
        self._channel, self._server, self.address = channel, server, address
        self._has_tls, self._dialling = has_tls, threading.Lock()
        self._next_dial, self._has_warned = 0.0, False
        self._pause_after_failure = _LONG_PAUSE
        self._moving, self._moves = threading.Lock(), 0

    @property
    def is_open(self) -> bool:
        return self._channel.has_connection(self._server)

    @property
    def longest_wait(self) -> float:
        return self._channel.longest_wait_on_connection(self._server)

    @property
    def lsn(self) -> str:
        return self._channel.lsn_from_connection(self._server)

    def drop(self) -> None:
        """What was under way on it goes through gRPC."""
        self._channel.drop_connection(self._server)

    def move_to(self, address: str) -> None:
        with self._moving:
            self.address, self._moves, self._next_dial = address, self._moves + 1, 0.0
            self.drop()

    def open_if_due(self, ask: Callable[[], LineOffer | None]) -> None:
        """`ask` returns None if the server could not be asked just now."""
        if time.monotonic() < self._next_dial or not self._dialling.acquire(blocking=False):
            return
        try:
            moves = self._moves
            offer = None if self.is_open else ask()
            pause = _SHORT_PAUSE if offer is None else self._dial(offer, moves)
            self._next_dial = time.monotonic() + pause * (moves == self._moves)
        finally:
            self._dialling.release()

    def _dial(self, offer: LineOffer, moves: int) -> float:
        """Returns the seconds before another attempt is worth making."""
        host, port = split_address(self.address)
        offered = offer.tls_port if self._has_tls else offer.port
        # Behind a proxy or a mapped port, the offered port of this host is not the server's.
        if not offered or offer.grpc_port != port or (self._has_tls and not _native.has_tls()):
            return _LONG_PAUSE
        try:
            connection = socket.create_connection((host, offered), DIAL_SECONDS)
            secret = offer.greeting, offer.key, offer.fingerprint
            dialled = _native.dial(connection.detach(), *secret, DIAL_SECONDS)
            with self._moving:
                if moves == self._moves:
                    self._channel.open_connection(self._server, dialled)
        except ServerUnavailableError:  # the server is busy, or has just gone
            return _SHORT_PAUSE
        except (OSError, TableError) as error:
            if moves != self._moves:
                return _SHORT_PAUSE
            # If it has worked before, the server may have moved, and a cache of names not know yet.
            if (pause := self._pause_after_failure) < _LONG_PAUSE:
                self._pause_after_failure *= 2
                return pause
            if not self._has_warned:
                logger.warning(
                    "Cannot reach port %d of the table server at %s (%s), so pulls and pushes go "
                    "through gRPC, which is slower. Give the server a --line-port that is open.",
                    *(offered, self.address, error),
                )
            self._has_warned = True
            return _LONG_PAUSE
        self._pause_after_failure = _SHORT_PAUSE
        return _SHORT_PAUSE
