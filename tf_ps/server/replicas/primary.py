"""A copy that serves its partition for one term, and keeps the group's members."""

import itertools
import logging
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from tf_ps import _native
from tf_ps.errors import TableError
from tf_ps.protos import replication_pb2 as rb
from tf_ps.server.calls.handlers import Handlers
from tf_ps.server.replicas.context import Context
from tf_ps.server.replicas.copies import Copy, new_copy_id
from tf_ps.server.replicas.copying import Copying

logger = logging.getLogger("tf_ps")

# Pings that fail in a row. A backup needs more of them, so over a cut link the primary stays.
FAILURES_OF_BACKUP, FAILURES_OF_PRIMARY, _FAILURES_WHEN_CUT_OFF = 4, 5, 9
# A backup that answers pings may be busy with a large change, but also have a disk that hangs.
MOST_SILENCE = 30.0
# When a stream ends, an election may be under way, or all servers may be stopping together.
_AFTER_A_BREAK = 0.3
# Pushes wait for a new copy only once it is less than this behind.
_CLOSE_BEHIND = 0.3
_DRAIN_SECONDS = 0.2
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0


@dataclass
class _Member:
    copy: rb.Copy
    since: float
    has_failed: bool = False
    awaited_after: int = 0  # for a new copy: the last change that may not have waited for it


class Primary:
    """`maintain` is for one thread. `close` may come from any, and makes it harmless."""

    def __init__(self, context: Context, copy: Copy, group: rb.Group) -> None:
        self.term, self._partition = group.term, group.partition
        self.handlers: Handlers | None = None
        self.copying: Copying | None = None
        self._context, self._view, self._copy = context, context.view, copy
        self._members = {
            name: _Member(member, time.monotonic())
            for name, member in group.in_sync.items()
            if name != self._view.name
        }
        self._lock, self._is_closed = threading.Lock(), False
        self._hellos = itertools.count(1)
        self._last_failure, self._next_copying, self._pause = 0.0, 0.0, _FIRST_PAUSE
        copy.service.take_over()
        self.backups = _native.Backups(copy.journal.native, list(self._members))
        threading.Thread(
            target=self._open, args=[dict(self._members)], name="tf_ps_open", daemon=True
        ).start()

    def close(self) -> None:
        """After it, the copy's position stays as it is."""
        with self._lock:
            self._is_closed, handlers, self.handlers = True, self.handlers, None
        with self._copy.journal.native.write_lock:
            self.backups.end(_DRAIN_SECONDS)
        if handlers:
            self._context.data_connections.serve(self._partition, None)
            handlers.steps.native.stop()
            self._context.on_loop(handlers.close)
        self._copy.service.serving.forget_all()

    def maintain(self, group: rb.Group) -> bool:
        """Takes a step towards the plan. Returns whether another server should now take over."""
        journal = self._copy.journal.native
        if len(group.in_sync) > 1 and journal.seconds_in_write > MOST_SILENCE:
            journal.halt(
                f"its disk has not answered for {MOST_SILENCE:g} s"
            )  # so a backup takes over
        planned, states = self._view.planned(self._partition), self.backups.states()
        is_complete = set(planned) <= set(group.in_sync)
        is_last_step = is_complete and planned[0] == self._view.name
        failed = {name for name, state in states.items() if self._has_failed(name, state)}
        needless = {
            n for n in states if n not in planned and (is_last_step or n not in group.in_sync)
        }
        if self._is_closed:
            return False
        if failed or needless:
            self._remove(group, states, failed | needless, failed)
        elif self.copying:
            self._take_in(group, self.copying)
        elif not is_complete and self.handlers and time.monotonic() > self._next_copying:
            self._begin_copying([name for name in planned if name not in group.in_sync])
        else:
            can_hand_over = self.handlers is not None and self._view.is_alive(planned[0])
            return is_complete and not is_last_step and can_hand_over
        return False

    def _open(self, members: dict[str, _Member]) -> None:
        for name, member in members.items():
            try:
                dialled = self._context.peers.dial(name)
                hello = self._hello(member.copy).SerializeToString()
                self.backups.resume(name, dialled, hello, member.copy.position)
            except TableError:
                member.has_failed = True
        with suppress(TableError):  # the term has ended
            # This also waits for the backups: a client may be told of any change that is here.
            self._copy.service.finish_passes()
            with self._lock:
                if not self._is_closed:
                    handlers = Handlers(self._copy.service, self._context.stats, keeps_jobs=True)
                    self._context.on_loop(handlers.open)
                    self._context.data_connections.serve(self._partition, handlers.steps.native)
                    self.handlers = handlers

    def _hello(self, copy: rb.Copy) -> rb.Hello:
        return rb.Hello(
            cluster_id=self._view.map.cluster.id,
            partition=self._partition,
            term=self.term,
            number=next(self._hellos),
            copy=copy,
        )

    def _has_failed(self, name: str, state: _native.BackupState) -> bool:
        member, peers = self._members[name], self._context.peers
        failures = _FAILURES_WHEN_CUT_OFF if peers.is_cut_off else FAILURES_OF_BACKUP
        is_gone = peers.is_gone(name, member.copy.instance, member.since, failures)
        is_silent = state.silence > (_AFTER_A_BREAK if state.is_broken else MOST_SILENCE)
        return is_gone or is_silent or member.has_failed

    def _remove(
        self,
        group: rb.Group,
        states: dict[str, _native.BackupState],
        names: set[str],
        failed: set[str],
    ) -> None:
        # Also for one that the group lacks: a swap that would add it may still be on its way.
        if any(states[name].is_awaited for name in names):
            staying = {name: copy for name, copy in group.in_sync.items() if name not in names}
            if not self._swap(group, staying):
                return
        if failed:
            self._last_failure = time.monotonic()
        for name in names:
            self.backups.remove(name)
            if name in failed and name in group.in_sync:
                fields = {"event": "backup_lost", "partition": self._partition, "server": name}
                logger.warning(
                    "Partition %d goes on without its copy on %s.",
                    self._partition,
                    name,
                    extra=fields,
                )

    def _begin_copying(self, missing: list[str]) -> None:
        view, peers, now = self._view, self._context.peers, time.monotonic()
        # The one that was tried longest ago first, so that one which refuses holds up no other.
        missing.sort(key=lambda name: self._members[name].since if name in self._members else 0)
        for name in filter(view.is_alive, missing):
            instance = view.map.servers[name].instance
            if peers.answers(name, instance, self._last_failure):
                copy = rb.Copy(id=new_copy_id(), instance=instance)
                self._members[name] = _Member(copy, now)
                self.copying = Copying(
                    *(self._context, self._copy, self.backups, name, self._hello(copy)),
                    lambda: not self._is_closed and name in view.planned(self._partition),  # noqa: B023
                )
                return

    def _take_in(self, group: rb.Group, copying: Copying) -> None:
        if not copying.has_ended:
            return
        name = copying.name
        member, state = self._members[name], self.backups.states().get(name)
        if name in group.in_sync:
            self.copying, self._pause = None, _FIRST_PAUSE
            seconds = round(time.monotonic() - copying.began, 3)
            fields = {"event": "copied", "partition": self._partition, "server": name}
            logger.info(
                "%s has a copy of partition %d.",
                name,
                self._partition,
                extra=fields | {"seconds": seconds},
            )
        elif state is None:
            self.copying, self._next_copying = None, time.monotonic() + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        elif not state.is_awaited:
            if state.acknowledged and state.silence < _CLOSE_BEHIND:
                member.awaited_after = self.backups.begin_awaiting(name)
        elif state.acknowledged >= member.awaited_after:
            self._swap(group, {**group.in_sync, name: member.copy})

    def _swap(self, group: rb.Group, in_sync: dict[str, rb.Copy]) -> bool:
        changed = rb.Group(
            partition=self._partition,
            term=self.term,
            primary=group.primary,
            in_sync=in_sync,
            revision=group.revision,
        )
        return bool(self._view.swap(changed))
