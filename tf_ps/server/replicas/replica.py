"""One server's part in one partition: it does what the partition's record in etcd calls for."""

import logging
import threading
import time

from tf_ps import _native
from tf_ps.errors import ServerUnavailableError, TableError
from tf_ps.placement import cluster_map
from tf_ps.protos import replication_pb2 as rb
from tf_ps.protos.tf_ps_pb2 import Empty
from tf_ps.server.replicas.backup import Backup
from tf_ps.server.replicas.context import Context
from tf_ps.server.replicas.copies import Copy
from tf_ps.server.replicas.election import Election
from tf_ps.server.replicas.primary import FAILURES_OF_PRIMARY, Primary

logger = logging.getLogger("tf_ps")

_GLANCE, _AFTER_AN_ERROR = 0.05, 1.0
# An election that is open for longer has lost its server, and another finishes it.
_ELECTION_SECONDS, _BETWEEN_ELECTIONS, _BETWEEN_HANDOVERS = 3.0, 0.25, 2.0
# When all servers start together, the first would otherwise have every other copy made anew.
_START_SECONDS = 5.0


class Replica:
    """It has a thread of its own. `announce` and `follow` come from others."""

    def __init__(self, context: Context, partition: int, copy: Copy | None) -> None:
        self.partition, self.copy = partition, copy
        self._context, self._view = context, context.view
        self._election = Election(context, self.announce)
        self._lock, self._wake = threading.RLock(), threading.Event()
        self._role: Primary | Backup | None = None
        self._term = group.term if (group := self._view.group(partition)) else 0
        self._last_hello = 0, 0
        self._led_term = self._opened_term = 0
        self._next_handover = 0.0
        self._started = time.monotonic()
        self._has_had_role = self._is_closed = False
        self._lease_ends = (
            self._started + _native.LEASE_SECONDS
        )  # the last process may have given one
        self._seen, self._seen_since, self._next_election = (0, False), self._started, 0.0
        self._thread = threading.Thread(target=self._run, name="tf_ps_replica", daemon=True)
        self._thread.start()

    @property
    def primary(self) -> Primary | None:
        return role if isinstance(role := self._role, Primary) else None

    def announce(self, group: rb.Group) -> rb.Copy:
        self._view.note(group)
        with self._lock:
            self._check_not_closed()
            self._fence(group.term)
            self._wake.set()
            answer = rb.Copy(instance=self._view.instance)
            if (copy := self.copy) and copy.is_whole:
                answer.id, answer.position = copy.id, copy.journal.native.position
                answer.may_lack_tail = copy.may_lack_tail
                answer.lease_left = max(self._lease_ends - time.monotonic(), 0)
            return answer

    def follow(self, follower: _native.Follower, hello: rb.Hello) -> None:
        """Unless the stream is from an earlier term, or is meant for another copy than this."""
        with self._lock:
            self._check_not_closed()
            is_late = hello.term < self._term or (hello.term, hello.number) <= self._last_hello
            if is_late or hello.copy.instance != self._view.instance:
                return
            self._term, self._last_hello = hello.term, (hello.term, hello.number)
            self._leave_role()
            if not hello.copy.position:
                self._discard()
                self.copy = self._context.copies.begin(self.partition, hello.bytes)
            elif not self._has(hello.copy):
                return
            assert self.copy
            self._role, self._has_had_role = Backup(self.copy, follower, hello), True

    def purge(self) -> None:
        def is_in_sync(copy: Copy) -> bool:
            group = self._view.group(self.partition) or rb.Group()
            return copy.is_whole and group.in_sync.get(self._view.name, rb.Copy()).id == copy.id

        if (copy := self.copy) and not is_in_sync(copy):
            self._view.refresh()
            self._tidy(self._view.group(self.partition))
        if (copy := self.copy) is None:
            return
        if not is_in_sync(copy):
            raise TableError(
                f"Partition {self.partition} is being copied or dropped here. Purge again after "
                "`tf-ps cluster show --wait`."
            )
        copy.service.Purge(Empty())

    def stop(self) -> None:
        with self._lock:
            self._is_closed = True
            self._leave_role()

    def close(self) -> None:
        self._thread.join()
        if self.copy:
            self.copy.close()

    def _check_not_closed(self) -> None:
        if self._is_closed:
            raise ServerUnavailableError("This server is stopping")

    def _has(self, wanted: rb.Copy) -> bool:
        if (copy := self.copy) is None or not copy.is_whole or copy.may_lack_tail:
            return False
        return (copy.id, copy.journal.native.position) == (wanted.id, wanted.position)

    def _fence(self, term: int) -> None:
        with self._lock:
            if term > self._term:
                self._leave_role()
                self._term = term

    def _leave_role(self) -> None:
        role, self._role = self._role, None
        if isinstance(role, Backup):
            lease_left = role.close()
            self._lease_ends = max(self._lease_ends, time.monotonic() + lease_left)
        elif role:
            role.close()

    def _discard(self) -> None:
        copy, self.copy = self.copy, None
        if copy:
            copy.discard()

    def _run(self) -> None:
        while not self._is_closed:
            self._wake.clear()
            try:
                self._act()
            except ServerUnavailableError:  # etcd is away, which the view reports
                pass
            except Exception as error:
                logger.error(
                    "Partition %d: %s",
                    *(self.partition, error),
                    exc_info=not isinstance(error, TableError | OSError),
                    extra={"event": "failed", "partition": self.partition},
                )
                time.sleep(_AFTER_AN_ERROR)
            self._wake.wait(_GLANCE)

    def _act(self) -> None:
        if (group := self._view.group(self.partition)) is None:
            return self._create_group()
        if (group.term, group.is_electing) != self._seen:
            self._seen, self._seen_since = (group.term, group.is_electing), time.monotonic()
        # While an election is open the old primary serves on, until its fence comes.
        if not group.is_electing:
            self._fence(group.term)
        if group.term < self._term:
            return
        if self._view.name not in group.in_sync:
            self._tidy(group)
        elif group.is_electing:
            self._finish_election(group)
        elif primary := self.primary:
            if primary.maintain(group) and time.monotonic() > self._next_handover:
                self._next_handover = time.monotonic() + _BETWEEN_HANDOVERS
                self._elect(group)
        elif group.primary == self._view.name and self._lead(group):
            pass
        elif group.primary == self._view.name or self._is_primary_gone(group):
            self._elect(group)

    def _create_group(self) -> None:
        found, me = self._view.map, self._view.name
        adopted = cluster_map.holders_of(found, self.partition)
        if (adopted or self._view.planned(self.partition))[0] != me:
            return
        with self._lock:
            if self._role or self._is_closed:
                return
            if self.copy is None:
                if adopted:  # an empty copy must not stand in for the rows
                    raise TableError("its rows were to come from this server, which lacks them.")
                self.copy = self._context.copies.create_first(found.cluster, self.partition)
            member = rb.Copy(id=self.copy.id, instance=self._view.instance)
        self._view.swap(
            rb.Group(partition=self.partition, term=1, primary=me, in_sync={me: member})
        )
        self._wake.set()

    def _lead(self, group: rb.Group) -> bool:
        """A term is for one process, once. After a restart its backups may be ahead of it."""
        member = group.in_sync[self._view.name]
        with self._lock:
            copy, is_fresh = self.copy, self._led_term < group.term == self._term
            if not (copy and is_fresh) or (copy.id, self._view.instance) != (
                member.id,
                member.instance,
            ):
                return False
            self._check_not_closed()
            if copy.may_lack_tail:
                logger.error(
                    "Partition %d may have lost its last changes, in a power loss without --sync.",
                    self.partition,
                    extra={"event": "tail_in_doubt", "partition": self.partition},
                )
                copy.keep(copy.id)
            self._led_term, self._has_had_role = group.term, True
            self._role = Primary(self._context, copy, group)
            return True

    def _is_primary_gone(self, group: rb.Group) -> bool:
        # One that is cut off from etcd could not replace a backup, or follow a plan.
        is_out_of_touch = self._view.is_steady and not self._view.is_alive(group.primary)
        return self._is_primary_silent(group) or is_out_of_touch

    def _is_primary_silent(self, group: rb.Group) -> bool:
        instance, since = group.in_sync[group.primary].instance, self._seen_since
        return self._context.peers.is_gone(group.primary, instance, since, FAILURES_OF_PRIMARY)

    def _elect(self, group: rb.Group) -> None:
        if time.monotonic() > self._next_election:
            self._next_election = time.monotonic() + _BETWEEN_ELECTIONS
            is_given_up = group.primary != self._view.name and self._is_primary_silent(group)
            if opened := self._election.open(group):
                self._opened_term = opened.term
                self._finish(opened, group.primary if is_given_up and self._has_had_role else "")

    def _finish_election(self, group: rb.Group) -> None:
        now = time.monotonic()
        is_due = group.term == self._opened_term or now > self._seen_since + _ELECTION_SECONDS
        if is_due and now > self._next_election:
            self._next_election = now + _BETWEEN_ELECTIONS
            self._finish(group, "")

    def _finish(self, group: rb.Group, given_up: str) -> None:
        is_new = not self._has_had_role
        is_starting = is_new and time.monotonic() < self._started + _START_SECONDS
        self._election.finish(group, given_up, is_new, is_starting)
        if (now := self._view.group(self.partition)) and not now.is_electing:
            self._wake.set()

    def _tidy(self, group: rb.Group | None) -> None:
        """Frees a copy that is of no more use. A stale one stays until it is replaced."""

        def is_needless(group: rb.Group | None) -> bool:
            if not (self.copy and group) or (self._role and not _has_ended(self._role)):
                return False
            wanted = [*self._view.planned(self.partition), *group.in_sync]
            return not self.copy.is_whole or not (self._view.name in wanted or group.is_electing)

        if is_needless(group):
            self._view.refresh()
            with self._lock:
                if is_needless(self._view.group(self.partition)):
                    self._leave_role()
                    self._discard()


def _has_ended(role: Primary | Backup) -> bool:
    return isinstance(role, Backup) and role.has_ended
