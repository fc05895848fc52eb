"""The other servers: calls to them, and whether they answer."""

import logging
import socket
import threading
import time
from collections import deque
from typing import TypeVar

from google.protobuf.message import Message

from tf_ps import _native
from tf_ps.errors import ServerUnavailableError, TableError
from tf_ps.protos import replication_pb2 as rb
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.rpc.addresses import split_address
from tf_ps.rpc.servers import Servers
from tf_ps.server.replicas.view import View

logger = logging.getLogger("tf_ps")

M = TypeVar("M", bound=Message)

_PING_SECONDS, _BETWEEN_PINGS, _AFTER_A_FAILURE = 0.5, 0.25, 0.05
_CALL_SECONDS = 1.0
_REMEMBERED_FAILURES = 16
_FORGET_AFTER = 5.0  # seconds in which nobody has asked about it


class _Pings:
    """Failures are counted, not timed. A dead server then fails them faster than a silent one, and
    a pause of this process makes no other seem silent."""

    def __init__(self) -> None:
        self.asked = time.monotonic()
        self.failed: deque[float] = deque(maxlen=_REMEMBERED_FAILURES)  # when each began, in a row
        self.answered = 0.0, 0  # when the last that was answered began, and by which instance


class Peers:
    """Thread-safe."""

    def __init__(self, view: View, servers: Servers) -> None:
        self._view, self._servers = view, servers
        self._pings: dict[str, _Pings] = {}
        self._lock, self._closed = threading.Lock(), threading.Event()

    def is_gone(self, name: str, instance: int, since: float, failures: int) -> bool:
        """Whether, of the pings `since` then, so many in a row have failed, or another process
        has answered one."""
        with self._lock:
            pings = self._pings_of(name)
            began, answerer = pings.answered
            is_replaced = began > since and answerer != instance
            return is_replaced or sum(each > since for each in pings.failed) >= failures

    def answers(self, name: str, instance: int, since: float) -> bool:
        """Whether that process has answered the last ping, which began after `since`."""
        with self._lock:
            pings = self._pings_of(name)
            began, answerer = pings.answered
            return began > since and answerer == instance and not pings.failed

    @property
    def is_cut_off(self) -> bool:
        """Several servers are silent, and none answers: the fault is more likely here."""
        with self._lock:
            return len(self._pings) > 1 and all(pings.failed for pings in self._pings.values())

    def announce(self, name: str, group: rb.Group) -> rb.Copy:
        news = rb.Announcement(cluster_id=self._view.map.cluster.id, server=name, group=group)
        return self._call(name, "Announce", news, rb.Copy)

    def dial(self, name: str) -> _native.Dialled:
        offer = self._call(name, "OpenLine", pb.Empty(), pb.LineOffer)
        host, _ = split_address(self._view.map.servers[name].address)
        try:
            opened = socket.create_connection((host, offer.tls_port or offer.port), _CALL_SECONDS)
        except OSError as error:
            raise ServerUnavailableError(f"its --line-port cannot be reached: {error}") from None
        secret = offer.greeting, offer.key, offer.fingerprint
        return _native.dial(opened.detach(), *secret, _CALL_SECONDS)

    def close(self) -> None:
        self._closed.set()
        self._servers.close()

    def _pings_of(self, name: str) -> _Pings:
        """The first question about a server starts them."""
        if (pings := self._pings.get(name)) is None:
            pings = self._pings[name] = _Pings()
            threading.Thread(
                target=self._ping, args=[name, pings], name="tf_ps_ping", daemon=True
            ).start()
        pings.asked = time.monotonic()
        return pings

    def _call(
        self,
        name: str,
        method: str,
        request: Message,
        kind: type[M],
        seconds: float = _CALL_SECONDS,
    ) -> M:
        if (server := self._view.map.servers.get(name)) is None:
            raise ServerUnavailableError(f"etcd has no address of {name}.")
        return self._servers.call(server.address, method, request, kind, seconds)

    def _ping(self, name: str, pings: _Pings) -> None:
        pause = 0.0
        while not self._closed.wait(pause):
            began, instance = time.monotonic(), 0
            try:
                instance = self._call(name, "Ping", rb.Nothing(), rb.Server, _PING_SECONDS).instance
            except TableError as error:
                is_needed = pings.asked > began - _BETWEEN_PINGS
                if is_needed and len(pings.failed) == _REMEMBERED_FAILURES - 1:
                    fields = {"event": "unreachable", "server": name}
                    logger.warning("Cannot reach %s. %s", name, error, extra=fields)
            with self._lock:
                if instance:
                    pings.failed.clear()
                    pings.answered = began, instance
                else:
                    pings.failed.append(began)
                is_in_doubt = 0 < len(pings.failed) < _REMEMBERED_FAILURES
                pause = _AFTER_A_FAILURE if is_in_doubt else _BETWEEN_PINGS
                if began > pings.asked + _FORGET_AFTER:
                    del self._pings[name]
                    return
