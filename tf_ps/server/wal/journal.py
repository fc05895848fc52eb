"""The order of a server's changes, and the entries of all changes but pushes.

cc/server/wal/journal.h has the appending, and the waiting for backups.
"""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

from tf_ps import _native
from tf_ps.errors import AllocationError, PostponedError
from tf_ps.protos import journal_pb2 as jb
from tf_ps.protos.tf_ps_pb2 import NOT_PRIMARY
from tf_ps.server.service import Service
from tf_ps.server.wal.calls import Calls
from tf_ps.server.wal.replay import SHARD_BY_SHARD, replay
from tf_ps.server.wal.snapshot import Snapshot, SnapshotReader

_OUTCOME_BYTES = 16 << 10  # room for a frame's own bytes, and for what an entry gains meanwhile
# On a thread that makes a client's call: the journal's `terms` when the call arrived.
term_of_call: ContextVar[int] = ContextVar("term_of_call")
# A primary waits for its backups, so they answer before they go over the rows.
_upkeep_of_backups = ThreadPoolExecutor(1, "tf_ps_upkeep")


class Journal:
    """By itself it is in memory alone, where it serves to keep backups in step."""

    def __init__(self, service: Service, path: str | os.PathLike[str] = "", sync: bool = False):
        self.calls = Calls()
        self.terms = 0  # that this process has had as its primary
        self.native = _native.Journal(service.hosted.native, os.fsencode(path), sync)
        self._service = service
        self._snapshot_lock, self._shard_lock = threading.Lock(), _native.FairLock()

    def check_lsn(self, lsn: str) -> None:
        """The client was told that the changes up to this log sequence number are safe."""
        run, _, position = lsn.partition(".")
        numbers = int(run, 16), int(position)
        if not all(0 <= number < 2**64 for number in numbers):
            raise ValueError("This is no log sequence number.")
        self.native.check_lsn(*numbers)

    def recover(self) -> None:
        """Call it before anything else, unless the state is to come from a primary."""

    @contextmanager
    def recording(self, entry: jb.Entry, payloads: list[bytes], extra: int = 0) -> Iterator[None]:
        """The block makes the change. It may amend both arguments, by up to `extra` bytes.

        The change is safe after the next `native.commit`.
        """
        with self._in_order(entry):
            if term_of_call.get(self.terms) != self.terms:  # its client has sent it again
                raise PostponedError("The term in which this call began has ended", NOT_PRIMARY)
            self.native.reserve(sum(map(len, payloads)) + extra + _OUTCOME_BYTES)
            try:
                yield
            except (AllocationError, MemoryError) as error:
                self.native.halt(str(error))
            self.native.append(entry.SerializeToString(), payloads)
            self.calls.note(entry, payloads[0])

    def follow(self, position: int, parts: list[bytes]) -> None:
        """Makes a change that the primary has made."""
        entry = jb.Entry.FromString(parts[0])
        with self._in_order(entry):
            self.native.reserve_room(sum(map(len, parts)) + _OUTCOME_BYTES)
            try:
                swept = replay(self._service, position, parts)
            except Exception as error:
                self.native.halt(str(error))
            self.native.write(parts)
            self.calls.note(entry, parts[1])
        if swept:
            _upkeep_of_backups.submit(swept.finish_upkeep)

    @contextmanager
    def snapshotting(self, at_start: Callable[[], None]) -> Iterator[Snapshot]:
        """No change comes between `at_start` and the snapshot's position."""
        with self._snapshot_lock:
            with self.native.write_lock:
                self.native.check_not_stopping()
                taken = Snapshot(self._service.hosted, self.native, self.calls, self._shard_lock)
                at_start()
            yield taken

    @contextmanager
    def receiving(self) -> Iterator[Callable[[int, list[bytes]], bool]]:
        """Gives what takes the frames of a primary's snapshot, and says if one was the last.

        The changes that were made meanwhile come between those frames.
        """
        reader = SnapshotReader(self._service.hosted, self.native, self.calls)

        def take(position: int, parts: list[bytes]) -> bool:
            is_last = reader.take(position, parts)
            if not self.native.position:
                self._begin_after(position)
            return is_last

        yield take

    def purge(self) -> None:
        """Takes the bytes of rows that have gone off the disk."""

    def stop(self) -> None:
        """Refuses further changes, and gives up a recovery or a snapshot that is under way."""
        self.native.stop()

    def close(self) -> None:
        self.stop()

    def _begin_after(self, position: int) -> None:
        self.native.switch_to(-1, position)

    @contextmanager
    def _in_order(self, entry: jb.Entry) -> Iterator[None]:
        local = entry.method in SHARD_BY_SHARD
        with self._shard_lock if local else self._snapshot_lock, self.native.write_lock:
            yield
