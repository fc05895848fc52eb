"""Puts a server's changes in one order, and each on disk before it is acknowledged."""

import errno
import logging
import os
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NoReturn

from tf_ps import _native
from tf_ps.errors import AllocationError, ServerUnavailableError, TableError
from tf_ps.protos import journal_pb2 as jb
from tf_ps.server.service import Service
from tf_ps.server.wal import frames, log, snapshot
from tf_ps.server.wal.compactor import Compactor
from tf_ps.server.wal.directory import Directory
from tf_ps.server.wal.replay import SHARD_BY_SHARD, end_replay, replay
from tf_ps.server.wal.session_state import SessionState

logger = logging.getLogger("tf_ps")

_OUTCOME_BYTES = 16 << 10  # room for what an entry gains while its change is made
_LEAST_WORK = 8 << 10  # replaying any entry takes as long as reading this many bytes
_PASSES = {"Shrink", "BeginExport", "CommitExport"}  # over every row of their table


class Journal:
    """A change is made in memory and then written, with its outcome, in room reserved before.

    So a refused change leaves no trace, and a replay never meets a request that it cannot apply.
    """

    def __init__(self, service: Service, directory: Directory, sync: bool, floor: int) -> None:
        self.directory, self.session_state = directory, SessionState()
        self.compactor = Compactor(self.compact, _native.memory_in_use, floor)
        self._service, self._sync = service, sync
        self._write_lock, self._snapshot_lock = threading.Lock(), threading.Lock()
        self._run = secrets.randbits(63) + 1
        self._log: log.Log | None = None
        self._safe, self._safe_lock = (0, 0), threading.Lock()  # position and run
        self._written = self._safe
        self._stopping = self._full = False

    @property
    def lsn(self) -> str:
        """The log sequence number of the last change that is safe: its run and its position."""
        position, run = self._safe
        return f"{run:x}.{position}"

    def recover(self) -> None:
        began, directory, hosted = time.monotonic(), self.directory, self._service.hosted
        position = start = whole_at = max(directory.positions("snapshot"), default=0)
        try:
            if start:
                path = directory.file("snapshot", start)
                whole_at = snapshot.read(path, hosted, self.session_state, self._go_on)
                self.compactor.snapshot_bytes = path.stat().st_size
            for frame in log.read(directory, start, whole_at):
                self._go_on()
                entry, position = jb.Entry.FromString(frame.parts[0]), frame.position
                replay(self._service, entry, frame.parts[1:], position)
                self._note(entry, frame.parts[1:], position)
        except ServerUnavailableError:
            raise
        except (TableError, ValueError) as error:
            raise TableError(
                f"Cannot recover from {directory.path}: {error} Put back a whole copy of it, or "
                "start all servers on empty directories and load a checkpoint."
            ) from None
        end_replay(self._service)
        self._log = log.Log(directory, position, self._sync)
        self._safe = self._written = position, self.session_state.run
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
            fields = {"event": "recovered", "rows": rows, "changes": changes, "seconds": seconds}
            logger.info("Recovered %d rows in %.1f s.", rows, seconds, extra=fields)
        self.compactor.start()

    @contextmanager
    def committing(self) -> Iterator[None]:
        """What the block has recorded is safe when it ends, however it ends, for one flush."""
        try:
            yield
        finally:
            written = self._written
            if written > self._safe:
                if self._sync:
                    self._flush(written[0])
                with self._safe_lock:
                    self._safe = max(self._safe, written)

    @contextmanager
    def recording(self, entry: jb.Entry, payloads: list[bytes], extra: int = 0) -> Iterator[None]:
        """The block makes the change. It may amend both arguments, by up to `extra` bytes.

        Use it inside `committing`.
        """
        local = entry.method in SHARD_BY_SHARD
        with nullcontext() if local else self._snapshot_lock, self._write_lock:
            self._go_on()
            assert self._log
            self._reserve(frames.size_of(payloads) + entry.ByteSize() + extra + _OUTCOME_BYTES)
            try:
                yield
            except (AllocationError, MemoryError) as error:
                _halt(error)
            try:
                self._add_evictions(entry)
                entry.run = self._run if self.session_state.run != self._run else 0
                self._log.append([entry.SerializeToString(), *payloads])
                self._note(entry, payloads, position := self._log.position)
            except Exception as error:
                _halt(error)
            self._written = position, self._run

    def compact(self) -> None:
        assert self._log
        directory, began = self.directory, time.monotonic()
        with self._snapshot_lock:
            # Or the attempt would fill the disk, and changes would be refused meanwhile.
            if directory.free_bytes() < _native.memory_in_use():
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(directory.path))
            if self._sync:
                self._flush(self._log.position)
            with self._write_lock:
                taken = snapshot.Snapshot(self._service.hosted, self.session_state, self._now())
                work = self.compactor.work
                if self._sync:
                    self._flush(taken.position)
                self._log.start_file()
            try:
                taken.write(directory.draft, self._write_lock, self._now)
                self._flush(self._log.position)  # the shards are whole only with these changes
                size = directory.draft.stat().st_size
                directory.sync()
                directory.draft.rename(directory.file("snapshot", taken.position))
            finally:
                directory.draft.unlink(missing_ok=True)
        directory.sync()
        directory.remove_before(taken.position)
        with self._write_lock:
            self.compactor.work -= work
            self.compactor.snapshot_bytes, self.compactor.state_bytes = size, taken.state_bytes
        seconds = round(time.monotonic() - began, 3)
        fields = {"event": "snapshot", "bytes": size, "seconds": seconds}
        logger.info("Wrote a snapshot of %d bytes in %.1f s.", size, seconds, extra=fields)

    def stop(self) -> None:
        """Refuses further changes, and gives up a recovery or a snapshot that is under way."""
        self._stopping = True

    def close(self) -> None:
        self.stop()
        self.compactor.close()
        with self._write_lock:
            if self._log:
                self._flush(self._log.position)
                self._log.close()
            self.directory.close()

    def _go_on(self) -> None:
        if self._stopping:
            raise ServerUnavailableError("This server is stopping")

    def _now(self) -> int:
        self._go_on()
        assert self._log
        return self._log.position

    def _flush(self, position: int) -> None:
        assert self._log
        try:
            self._log.sync(position)
        except OSError as error:  # the kernel may have dropped the pages: trying again would lie
            _halt(error)

    def _reserve(self, size: int) -> None:
        assert self._log
        try:
            self._log.reserve(size)
        except OSError as error:
            message = (
                f"The disk of {self.directory.path} is full or failing ({error.strerror}), so this "
                "server refuses changes. It still serves reads, and goes on once there is room."
            )
            if not self._full:
                logger.error("%s", message, extra={"event": "disk_full"})
            self._full = True
            raise TableError(message) from None
        self._full = False

    def _add_evictions(self, entry: jb.Entry) -> None:
        table = self._service.hosted.tables.get(entry.table_id)
        if table and table.has_budget:
            for number, cutoff in _native.Replayable(table.native).take_evictions():
                entry.evictions.add(round=number, cutoff=cutoff)

    def _note(self, entry: jb.Entry, payloads: list[bytes], position: int) -> None:
        self.session_state.note(entry, payloads[0], position)
        work = max(sum(map(len, payloads)), _LEAST_WORK)
        table = self._service.hosted.tables.get(entry.table_id)
        if table and (entry.evictions or entry.method in _PASSES):
            work += table.native.allocated_bytes // 8
        self.compactor.add(work)


def _halt(error: BaseException) -> NoReturn:
    """Memory now has what the disk has not. A restart puts that right, and clients then resend."""
    logger.critical(
        "Stopping, because a change could not be both made and journaled: %s. Nothing that was "
        "acknowledged is lost; start the server again.",
        error,
        extra={"event": "halted"},
    )
    os._exit(os.EX_IOERR)
