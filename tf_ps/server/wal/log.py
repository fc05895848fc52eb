"""The journal's files: appending to the last, and reading all of them back."""

import errno
import logging
import os
import resource
import threading
from collections.abc import Iterator, Sequence

from tf_ps import _native
from tf_ps.errors import TableError
from tf_ps.server.wal import frames
from tf_ps.server.wal.directory import Directory

logger = logging.getLogger("tf_ps")

_RESERVED_AT_ONCE = 4 << 20


def read(directory: Directory, after: int, at_least: int) -> Iterator[frames.Frame]:
    """The frames after a snapshot, whose last shard is of `at_least`. Cuts a torn tail off."""
    position = after
    starts = [start for start in directory.positions("journal") if start > after]
    for start in starts:
        if start != position + 1:
            break
        path = directory.file("journal", start)
        try:
            for frame in frames.read(path):
                if frame.position != (position := position + 1):
                    raise TableError(f"{path} lacks change {position}, so it has been altered.")
                yield frame
        except frames.Damage as damage:
            last = start == starts[-1] and position >= at_least
            if not (last and frames.is_torn_tail(damage, position + 1)):
                raise
            torn = path.stat().st_size - damage.offset
            os.truncate(path, damage.offset)
            logger.warning("Dropped a torn change of %d bytes at the end of %s.", torn, path)
    if starts[-1] > position + 1 or position < at_least if starts else after:
        raise TableError(
            f"The journal in {directory.path} lacks change {position + 1}: a file is missing or "
            "cut short."
        )


class Log:
    """Callers hold the write lock, except at `sync`."""

    def __init__(self, directory: Directory, position: int, synchronous: bool) -> None:
        self.position = position
        self._directory, self._synchronous = directory, synchronous
        self._syncing = threading.Lock()
        self._synced = self._end = self._reserved = 0
        self._open(max(directory.positions("journal"), default=position + 1))
        if synchronous:  # what was recovered is about to be acknowledged to those who ask again
            self.sync(position)

    def reserve(self, size: int) -> None:
        """Raises OSError unless the disk has room for `size` more bytes."""
        end = self._end + size
        if 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < end:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
        if end <= self._reserved:
            return
        for wanted in (size + _RESERVED_AT_ONCE, size):
            failure = _native.reserve_disk(self._descriptor, self._end, wanted)
            if failure == errno.EOPNOTSUPP:
                failure = errno.ENOSPC if self._directory.free_bytes() < 2 * wanted else 0
            if not failure:
                self._reserved = self._end + wanted
                return
        os.ftruncate(self._descriptor, self._end)  # a failed attempt keeps the blocks that it got
        self._reserved = self._end
        raise OSError(failure, os.strerror(failure))

    def append(self, parts: Sequence[bytes]) -> None:
        safe = self._synced if self._synchronous else self.position
        self._end += frames.write(self._descriptor, self.position + 1, parts, safe)
        self.position += 1

    def sync(self, position: int) -> None:
        """Those who wait here together share one flush of the disk."""
        with self._syncing:
            if position > self._synced:
                written = self.position
                os.fdatasync(self._descriptor)
                self._synced = written

    def start_file(self) -> None:
        """Later changes go to a new file. If this raises, they still go to the old one."""
        if self._synchronous:
            self.sync(self.position)
        with self._syncing:
            old, end = self._descriptor, self._end
            self._open(self.position + 1)
            os.ftruncate(old, end)  # gives back what was reserved
            os.close(old)

    def close(self) -> None:
        os.ftruncate(self._descriptor, self._end)
        os.close(self._descriptor)

    def _open(self, start: int) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        self._descriptor = os.open(self._directory.file("journal", start), flags, 0o600)
        self._end = self._reserved = os.fstat(self._descriptor).st_size
        if self._synchronous:
            self._directory.sync()
