"""A server's membership, and what it last heard from etcd."""

import logging
import secrets
import threading
import time

from tf_ps.errors import TableError
from tf_ps.placement import admin, cluster_map
from tf_ps.placement.store import Store
from tf_ps.protos import replication_pb2 as rb

logger = logging.getLogger("tf_ps")

_RENEWALS_PER_LEASE = 5
# When etcd comes back, the others need this long to say that they are alive too.
_STEADY_AFTER = 3.0


class View:
    """Thread-safe, but only one thread may `keep_up`. A `map` is replaced, and never changed."""

    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name, self.instance = store, name, secrets.randbits(63) + 1
        self.map = rb.ClusterMap()
        self.last_heard = time.monotonic()
        self._lock = threading.Lock()
        self._lease, self._lease_seconds, self._renewed = "", 0, 0.0
        self._registered_at = 0
        self._in_touch_since: float | None = None
        self._has_complained = False

    @property
    def is_steady(self) -> bool:
        """Whether a server that etcd does not list as alive has only itself to blame."""
        since = self._in_touch_since
        return since is not None and time.monotonic() > since + _STEADY_AFTER

    @property
    def is_replaced(self) -> bool:
        """Another process has registered under this name."""
        is_known = self.map.revision >= self._registered_at and self.name in self.map.servers
        return is_known and self.map.servers[self.name].instance != self.instance

    def group(self, partition: int) -> rb.Group | None:
        return self.map.groups.get(partition)

    def planned(self, partition: int) -> list[str]:
        return list(self.map.cluster.plan[partition].servers)

    def is_alive(self, name: str) -> bool:
        return name in self.map.servers and self.map.servers[name].is_alive

    def register(self, server: rb.Server) -> None:
        self._registered_at = self.store.register(self.name, server)
        self._renew()
        self.refresh()

    def keep_up(self) -> None:
        """Call it a few times a second."""
        try:
            self._renew()
            self.refresh()
            if (
                self.is_steady
                and self.map.cluster.plan
                and (new := cluster_map.replanned(self.map))
            ):
                self._adopt_plan(new)
        except TableError as error:
            if not self._has_complained:
                logger.warning(
                    "%s Training goes on, but no failure can be mended until etcd is back.",
                    *(str(error).rstrip(".") + ".",),
                    extra={"event": "etcd_away"},
                )
            self._in_touch_since, self._has_complained = None, True
        else:
            if self._has_complained:
                logger.warning("etcd answers again.", extra={"event": "etcd_back"})
            self._in_touch_since = self._in_touch_since or time.monotonic()
            self._has_complained = False

    def refresh(self) -> None:
        found = self.store.read()
        with self._lock:
            known = self.map
            if known.cluster.id not in (0, found.cluster.id):
                raise TableError(f"etcd has lost cluster '{self.store.address.cluster}'")
            self.last_heard = time.monotonic()
            if found.revision >= known.revision:
                for partition, group in known.groups.items():
                    if group.revision > found.revision:
                        found.groups[partition].CopyFrom(group)
                self.map = found

    def note(self, group: rb.Group) -> None:
        """Takes in a record that is in etcd, unless a later one is known."""
        with self._lock:
            if (known := self.group(group.partition)) is None or known.revision < group.revision:
                changed = rb.ClusterMap()
                changed.CopyFrom(self.map)
                changed.groups[group.partition].CopyFrom(group)
                self.map = changed

    def swap(self, group: rb.Group) -> rb.Group | None:
        """None if another server has changed it first. If this raises, it may still be made."""
        if stored := self.store.swap(group):
            self.note(stored)
        else:
            self.refresh()
        return stored

    def _adopt_plan(self, cluster: rb.Cluster) -> None:
        if self.store.swap(cluster):
            servers = list(cluster.planned_for)
            fields = {"event": "planned", "servers": servers}
            logger.info("Spreading the partitions over %s.", ", ".join(servers), extra=fields)
        self.refresh()

    def _renew(self) -> None:
        now, seconds = time.monotonic(), self.map.cluster.replace_after or admin.REPLACE_AFTER
        is_current = seconds == self._lease_seconds
        if is_current and now < self._renewed + seconds / _RENEWALS_PER_LEASE:
            if self.is_alive(self.name):
                return
        elif is_current and self.store.renew(self._lease):
            self._renewed = now
            return
        self._lease = self.store.declare_alive(self.name, seconds)
        self._lease_seconds, self._renewed = seconds, now
