"""A server's journal: its recovery, its snapshots, and the entries of all changes but pushes.

cc/server/journal.h has the order of the changes, and the appending.
"""

import errno
import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tf_ps import _native
from tf_ps.errors import AllocationError, ServerUnavailableError, TableError
from tf_ps.protos import journal_pb2 as jb
from tf_ps.server.service import Service
from tf_ps.server.wal import log, snapshot
from tf_ps.server.wal.calls import Calls
from tf_ps.server.wal.compactor import Compactor
from tf_ps.server.wal.directory import Directory
from tf_ps.server.wal.replay import SHARD_BY_SHARD, end_replay, replay

logger = logging.getLogger("tf_ps")

_OUTCOME_BYTES = 16 << 10  # room for a frame's own bytes, and for what an entry gains meanwhile


class Journal:
    def __init__(self, service: Service, directory: Directory, sync: bool, floor: int) -> None:
        self.directory, self.calls = directory, Calls()
        self.native = _native.Journal(service.hosted.native, os.fsencode(directory.path), sync)
        self.compactor = Compactor(
            self.compact, lambda: self.native.work, _native.memory_in_use, floor
        )
        self._service, self._sync = service, sync
        self._snapshot_lock, self._shard_lock = threading.Lock(), _native.FairLock()

    def check_lsn(self, lsn: str) -> None:
        """The client was told that the changes up to this log sequence number are safe."""
        run, _, position = lsn.partition(".")
        numbers = int(run, 16), int(position)
        if not all(0 <= number < 2**64 for number in numbers):
            raise ValueError("This is no log sequence number.")
        self.native.check_lsn(*numbers)

    def recover(self) -> None:
        began, directory, hosted = time.monotonic(), self.directory, self._service.hosted
        position = start = whole_at = max(directory.positions("snapshot"), default=0)
        try:
            if start:
                path = directory.file("snapshot", start)
                whole_at = snapshot.read(path, hosted, self.native, self.calls)
                self.compactor.snapshot_bytes = path.stat().st_size
            for frame in log.read(directory, start, whole_at):
                self.native.check_not_stopping()
                (fields, *payloads), position = frame.parts, frame.position
                replay(self._service, entry := jb.Entry.FromString(fields), payloads, position)
                self.native.note(position, fields, payloads)
                self.calls.note(entry, payloads[0])
        except ServerUnavailableError:
            raise
        except (TableError, ValueError) as error:
            raise TableError(
                f"Cannot recover from {directory.path}: {error} Put back a whole copy of it, or "
                "start all servers on empty directories and load a checkpoint."
            ) from None
        end_replay(self._service)
        directory.upgrade()
        last = max(directory.positions("journal"), default=position + 1)
        self.native.switch_to(log.open_file(directory, last, self._sync), position)
        self.native.commit()  # those who ask again are about to be told that it is safe
        if directory.positions("journal")[0] <= start:  # the last run died before it had tidied
            directory.sync()
            directory.remove_before(start)
        rows = 0
        for table in hosted.tables.values():
            info = table.info()
            rows, table.evictions_reported = rows + info.rows, info.evicted_for_memory
            table.evicted_by_shrink = 0
        if position:
            seconds, changes = round(time.monotonic() - began, 3), position - start
            facts = {"event": "recovered", "rows": rows, "changes": changes, "seconds": seconds}
            logger.info("Recovered %d rows in %.1f s.", rows, seconds, extra=facts)
        self.compactor.start()

    @contextmanager
    def recording(self, entry: jb.Entry, payloads: list[bytes], extra: int = 0) -> Iterator[None]:
        """The block makes the change. It may amend both arguments, by up to `extra` bytes.

        The change is safe after the next `native.commit`.
        """
        local = entry.method in SHARD_BY_SHARD
        with self._shard_lock if local else self._snapshot_lock, self.native.write_lock:
            self.native.reserve(sum(map(len, payloads)) + extra + _OUTCOME_BYTES)
            try:
                yield
            except (AllocationError, MemoryError) as error:
                self.native.halt(str(error))
            self.native.append(entry.SerializeToString(), payloads)
            self.calls.note(entry, payloads[0])

    def compact(self) -> None:
        directory, native, began = self.directory, self.native, time.monotonic()
        with self._snapshot_lock:
            # Or the attempt would fill the disk, and changes would be refused meanwhile.
            if directory.free_bytes() < _native.memory_in_use():
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(directory.path))
            if self._sync:
                native.flush()  # so that little is left to flush under the lock
            with native.write_lock:
                native.check_not_stopping()
                taken, work = (
                    snapshot.Snapshot(self._service.hosted, native, self.calls),
                    native.work,
                )
                if self._sync:
                    native.flush()
                old = self._start_file(taken.position)
            log.close_file(*old)
            try:
                taken.write(directory.draft, self._shard_lock)
                native.flush()  # the shards are whole only with these changes
                size = directory.draft.stat().st_size
                directory.sync()
                directory.draft.rename(directory.file("snapshot", taken.position))
            finally:
                directory.draft.unlink(missing_ok=True)
        directory.sync()
        directory.remove_before(taken.position)
        native.add_work(-work)
        self.compactor.snapshot_bytes, self.compactor.state_bytes = size, taken.state_bytes
        seconds = round(time.monotonic() - began, 3)
        fields = {"event": "snapshot", "bytes": size, "seconds": seconds}
        logger.info("Wrote a snapshot of %d bytes in %.1f s.", size, seconds, extra=fields)

    def _start_file(self, position: int) -> tuple[int, int]:
        """Later changes go to a new file, unless the present one is empty. Gives the old one."""
        if self.directory.file("journal", position + 1).exists():
            return -1, 0
        file = log.open_file(self.directory, position + 1, self._sync)
        return self.native.switch_to(file, position)

    def stop(self) -> None:
        """Refuses further changes, and gives up a recovery or a snapshot that is under way."""
        self.native.stop()

    def close(self) -> None:
        self.stop()
        self.compactor.close()
        with self.native.write_lock:
            self.native.flush()
            log.close_file(*self.native.switch_to(-1, self.native.position))
            self.directory.close()
