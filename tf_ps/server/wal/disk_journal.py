"""A journal in a data directory: its recovery and its snapshots."""

import errno
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from tf_ps import _native
from tf_ps.errors import ServerUnavailableError, TableError
from tf_ps.protos import journal_pb2 as jb
from tf_ps.server.cold_place import ColdPlace
from tf_ps.server.service import Service
from tf_ps.server.wal import frames, log
from tf_ps.server.wal.compactor import Compactor
from tf_ps.server.wal.directory import Directory
from tf_ps.server.wal.journal import Journal
from tf_ps.server.wal.replay import end_replay, replay
from tf_ps.server.wal.snapshot import Snapshot, SnapshotReader
from tf_ps.server.wal.snapshot_file import SnapshotFile
from tf_ps.server.wal.write_behind import WriteBehind
from tf_ps.storage import files
from tf_ps.storage.filesystem import resolve

logger = logging.getLogger("tf_ps")

_READ_WORK = 4 << 10  # replaying this much of a journal takes as long as a read from the disk


class DiskJournal(Journal):
    def __init__(self, service: Service, directory: Directory, sync: bool, floor: int) -> None:
        super().__init__(service, directory.path, sync)
        self.directory, self._sync = directory, sync
        service.hosted.cold_place = ColdPlace(str(directory.cold))
        self._pins: list[_native.Pins] = []  # of each snapshot that a recovery might read
        self._disk_work_done: dict[tuple[int, int], int] = {}  # as of the last snapshot
        self.compactor = Compactor(self.compact, self._work, service.hosted.allocated_bytes, floor)
        self._write_behind = WriteBehind(self.native, sync)

    def recover(self) -> None:
        began, directory, hosted = time.monotonic(), self.directory, self._service.hosted
        position = start = max(directory.positions("snapshot"), default=0)
        try:
            whole_at = self._read_snapshot(start) if start else 0
            _native.remove_unused_files(os.fsencode(directory.cold))
            for frame in log.read(directory, start, whole_at):
                self.native.check_not_stopping()
                (fields, *payloads), position = frame.parts, frame.position
                if swept := replay(self._service, position, frame.parts):
                    swept.finish_upkeep()  # later changes may need the memory that it frees
                self.native.note(position, fields, payloads)
                self.calls.note(jb.Entry.FromString(fields), payloads[0])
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
        self._append_to(last, position)
        self.native.commit()  # those who ask again are about to be told that it is safe
        if directory.positions("journal")[0] <= start:  # the last run died before it had tidied
            directory.sync()
            directory.remove_before(start)
        hosted.restart_counts()
        if position:
            rows = sum(table.info().rows for table in hosted.tables.values())
            seconds, changes = round(time.monotonic() - began, 3), position - start
            facts = {"event": "recovered", "rows": rows, "changes": changes, "seconds": seconds}
            logger.info("Recovered %d rows in %.1f s.", rows, seconds, extra=facts)
        self._write_behind.start()
        self.compactor.start()

    def compact(self) -> None:
        directory, native, began = self.directory, self.native, time.monotonic()
        # Or the attempt would fill the disk, and changes would be refused meanwhile.
        if directory.free_bytes() < self._service.hosted.allocated_bytes():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(directory.path))
        work, old_file, disk_work = 0, (-1, 0), self._disk_work()

        def at_start() -> None:
            nonlocal work, old_file
            if self._sync:
                native.flush()
            work, old_file = native.work, self._start_file(native.position)

        if self._sync:
            native.flush()  # so that little is left to flush under the lock
        with self.snapshotting(at_start) as taken:
            log.close_file(*old_file)
            size = self._write(taken)
        directory.remove_before(taken.position)
        while len(self._pins) > 1:
            self._pins.pop(0).release()
        _native.remove_unused_files(os.fsencode(directory.cold))
        native.add_work(-work)
        self._disk_work_done = disk_work
        self.compactor.snapshot_bytes, self.compactor.state_bytes = size, taken.state_bytes
        seconds = round(time.monotonic() - began, 3)
        fields = {"event": "snapshot", "bytes": size, "seconds": seconds}
        logger.info("Wrote a snapshot of %d bytes in %.1f s.", size, seconds, extra=fields)

    @contextmanager
    def receiving(self) -> Iterator[Callable[[int, list[bytes]], bool]]:
        """What comes is just what `compact` would have written."""

        def take(position: int, parts: list[bytes]) -> bool:
            file.write(position, parts)
            if is_last := take_in_memory(position, parts):
                self.compactor.snapshot_bytes = self._keep(file)
            return is_last

        self._write_behind.start()
        with super().receiving() as take_in_memory, SnapshotFile(self.directory.draft) as file:
            yield take
        self.compactor.start()

    def purge(self) -> None:
        self.compactor.compact_now()
        for table in list(self._service.hosted.tables.values()):
            table.native.erase_freed_segments()
        self.directory.sync()  # or a power loss could bring the deleted files back

    def close(self) -> None:
        self.stop()
        self.compactor.close()
        self._write_behind.close()
        for table in list(self._service.hosted.tables.values()):
            table.native.freeze_files()
        self._pins.clear()
        with self.native.write_lock:
            self.native.flush()
            log.close_file(*self.native.switch_to(-1, self.native.position))
            try:  # a snapshot that was given up has left an older file that counts too
                for start in self.directory.positions("journal")[:-1]:
                    files.sync(*resolve(self.directory.file("journal", start)))
            finally:
                self.directory.close()

    def _read_snapshot(self, start: int) -> int:
        """Returns the position up to which the journal must be replayed to make the state whole."""
        path = self.directory.file("snapshot", start)
        reader = SnapshotReader(self._service.hosted, self.native, self.calls)
        self._pins.append(reader.pins)
        for frame in frames.read(path):
            if reader.take(frame.position, frame.parts):
                reader.pins.end_claims()
                self.compactor.snapshot_bytes = path.stat().st_size
                return frame.position
        raise TableError(f"{path} is cut short.")

    def _work(self) -> int:
        """A replay reads rows from the disk too, and a snapshot frees what the last one pinned."""
        done = self._disk_work_done
        since = sum(max(work - done.get(key, 0), 0) for key, work in self._disk_work().items())
        return self.native.work + since + sum(pins.dead_bytes() for pins in list(self._pins))

    def _disk_work(self) -> dict[tuple[int, int], int]:
        """By table and generation, each of which counts from zero."""
        return {
            (table.id, table.native.generation): _READ_WORK * table.native.disk_reads
            + table.native.disk_written_bytes
            for table in list(self._service.hosted.tables.values())
            if table.native.is_tiered
        }

    def _write(self, taken: Snapshot) -> int:
        pins = _native.Pins()
        try:
            with SnapshotFile(self.directory.draft) as file, closing(taken.frames(pins)) as pieces:
                for position, parts in pieces:
                    file.write(position, parts)
                pins.sync()
                return self._keep(file)
        finally:
            is_in_place = self.directory.file("snapshot", taken.position).exists()
            self._pins.append(pins) if is_in_place else pins.release()

    def _keep(self, file: SnapshotFile) -> int:
        """Makes a whole draft the newest snapshot, and returns its size."""
        file.finish()
        self.native.flush()  # the shards are whole only with these changes
        self.directory.sync()
        self.directory.draft.rename(self.directory.file("snapshot", file.position))
        self.directory.sync()
        return file.size

    def _begin_after(self, position: int) -> None:
        self._start_file(position)

    def _start_file(self, position: int) -> tuple[int, int]:
        """Later changes go to a new file, unless the present one is empty. Gives the old one."""
        if self.directory.file("journal", position + 1).exists():
            return -1, 0
        return self._append_to(position + 1, position)

    def _append_to(self, start: int, position: int) -> tuple[int, int]:
        file = log.open_file(self.directory, start, self._sync)
        self._write_behind.path = self.directory.file("journal", start)
        return self.native.switch_to(file, position)
