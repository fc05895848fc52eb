"""Finds the primaries of a cluster under etcd, and follows them.

The map comes from the servers, so clients put no load on etcd, and can connect while it is away.
"""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress

from tf_ps.errors import ServerUnavailableError, TableError
from tf_ps.placement import cluster_map
from tf_ps.placement.etcd import is_etcd_address
from tf_ps.placement.store import Store
from tf_ps.protos import replication_pb2 as rb
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.rpc.credentials import Credentials
from tf_ps.rpc.servers import Servers

logger = logging.getLogger("tf_ps")

_QUIET_ATTEMPTS = 3
_ASK_SECONDS, _PURGE_SECONDS = 0.5, 6 * 3600
_FIRST_PAUSE, _URGENT_PAUSE, _CALM_PAUSE = 0.01, 0.2, 1.0


class Routes:
    """Thread-safe. A `map` is replaced, and never changed."""

    def __init__(self, found: rb.ClusterMap, servers: Servers, store: Store | None) -> None:
        self.map, self._servers, self._store = found, servers, store
        self._turns, self._failures = itertools.count(), 0
        self._lock, self._hurry, self._closed = threading.Lock(), threading.Event(), False
        self._on_move: Callable[[int, str], None] = lambda *_: None
        self._thread: threading.Thread | None = None

    @classmethod
    def find(
        cls, addresses: Sequence[str], credentials: Credentials, timeout: float
    ) -> "Routes | None":
        """None unless `addresses` are etcd's, or one of them answers as a server under etcd."""
        servers, deadline = Servers(credentials), time.monotonic() + timeout
        store = Store(",".join(addresses)) if is_etcd_address(addresses[0]) else None
        for attempt in itertools.count():
            try:
                if (found := store.read() if store else _ask_any(servers, addresses)) is None:
                    break
                if found.HasField("cluster"):
                    return cls(found, servers, store)
                raise ServerUnavailableError(
                    f"There is no cluster at {','.join(addresses)} yet. Start its servers with "
                    "--etcd, and run `tf-ps cluster create`."
                )
            except ServerUnavailableError as error:
                if (left := deadline - time.monotonic()) < 0:
                    raise
                if attempt == _QUIET_ATTEMPTS:
                    logger.warning("Waiting for up to %.0f s more. %s", left, error)
            time.sleep(_URGENT_PAUSE)
        servers.close()
        return None

    def addresses(self) -> list[str]:
        return list(cluster_map.addresses_of(self.map).values())

    def primaries(self) -> list[str]:
        """For each partition, the address of its primary, or of who was or will be that."""
        return [
            _primary_of(self.map, partition)[0] for partition in range(len(self.map.cluster.plan))
        ]

    def follow(self, on_move: Callable[[int, str], None], is_stalled: Callable[[], bool]) -> None:
        """`on_move` gets a partition and its address whenever it has a new term or address."""
        self._on_move = on_move
        self._thread = threading.Thread(
            target=self._run, args=[is_stalled], name="tf_ps_routes", daemon=True
        )
        self._thread.start()

    def hurry(self) -> None:
        self._hurry.set()

    def loss_in(self, partition: int) -> str:
        return cluster_map.loss_in(self.map, partition)

    def absence_of(self, partition: int) -> str:
        holders = ", ".join(cluster_map.holders_of(self.map, partition)) or "no server yet"
        return (
            f"No copy of partition {partition} can serve. It is on {holders}: start those servers "
            "if they are down. A backup can take over only while etcd answers."
        )

    def merge(self, found: rb.ClusterMap) -> None:
        """A server may be behind, so each record counts only if it is newer than the known one."""
        with self._lock:
            old = self.map
            if found.cluster.id != old.cluster.id or self._closed:
                return
            new, other = rb.ClusterMap(), found if found.revision < old.revision else old
            new.CopyFrom(old if other is found else found)
            for partition, group in other.groups.items():
                if group.revision > new.groups[partition].revision:
                    new.groups[partition].CopyFrom(group)
            self.map = new
            for partition in new.groups:
                now, before = _primary_of(new, partition), _primary_of(old, partition)
                if now != before and (now[0] != before[0] or not new.groups[partition].is_electing):
                    self._on_move(partition, now[0])

    def purge(self) -> None:
        """On every server, since backups have the rows too."""
        self._refresh()
        with ThreadPoolExecutor(64) as pool:
            calls = [
                pool.submit(self._servers.call, each, "Purge", pb.Empty(), pb.Empty, _PURGE_SECONDS)
                for each in self.addresses()
            ]
        for call in calls:
            call.result()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self.hurry()
        self._servers.close()

    def _run(self, is_stalled: Callable[[], bool]) -> None:
        asked, pause = time.monotonic(), _FIRST_PAUSE
        while not self._closed:
            is_urgent = self._hurry.is_set() or is_stalled()
            self._hurry.clear()
            if is_urgent or time.monotonic() > asked + _CALM_PAUSE:
                before, asked = self.map.groups, time.monotonic()
                self._refresh()
                pause = (
                    _FIRST_PAUSE if self.map.groups != before else min(1.3 * pause, _URGENT_PAUSE)
                )
            if is_urgent:
                time.sleep(pause)
            else:
                pause = _FIRST_PAUSE
                self._hurry.wait(_URGENT_PAUSE)

    def _refresh(self) -> None:
        """In turn, so that no server that is cut off or behind is all that it hears."""
        addresses = self.addresses()
        address = addresses[next(self._turns) % len(addresses)]
        self._failures += 1
        with suppress(TableError):
            if self._store and self._failures > len(addresses):
                self._failures = 0
                return self.merge(self._store.read())
            self.merge(
                self._servers.call(address, "Map", rb.Nothing(), rb.ClusterMap, _ASK_SECONDS)
            )
            self._failures = 0


def _primary_of(found: rb.ClusterMap, partition: int) -> tuple[str, int]:
    """Its address, and its term unless that has yet to begin."""
    group = found.groups.get(partition)
    name = group.primary if group else found.cluster.plan[partition].servers[0]
    # The record of a server that has just joined may be newer than the rest of the map.
    server = found.servers.get(name) or found.servers[found.cluster.planned_for[0]]
    return server.address, group.term if group and not group.is_electing else 0


def _ask_any(servers: Servers, addresses: Sequence[str]) -> rb.ClusterMap | None:
    """The first answer decides."""

    def ask(address: str) -> rb.ClusterMap:
        return servers.call(address, "Map", rb.Nothing(), rb.ClusterMap, 2 * _ASK_SECONDS)

    pool = ThreadPoolExecutor(len(addresses))
    try:
        for call in as_completed([pool.submit(ask, address) for address in addresses]):
            if not isinstance(error := call.exception(), ServerUnavailableError):
                return None if error else call.result()
        return None
    finally:
        pool.shutdown(wait=False)
