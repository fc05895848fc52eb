"""Writes a snapshot's frames past the page cache, whose pages would cost most of its CPU time."""

import errno
import fcntl
import mmap
import os
from contextlib import suppress
from pathlib import Path

from tf_ps import _native

_BUFFER_BYTES = 2 << 20  # a huge page, which the disk takes in one request
# Or the disk would flush gigabytes at the end, and the journal would queue behind.
_SYNC_BYTES = 16 << 20


class SnapshotFile:
    """A draft, which is deleted at the end of its `with` block unless it has been renamed."""

    def __init__(self, path: Path) -> None:
        self.position = self.size = 0
        self._path = path
        self._buffer = mmap.mmap(-1, _BUFFER_BYTES, mmap.MAP_PRIVATE)  # aligned, for O_DIRECT
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        with suppress(AttributeError, OSError):  # some builds of Python and of Linux lack it
            self._buffer.madvise(mmap.MADV_HUGEPAGE)
        with suppress(OSError):
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_DIRECT)

    def write(self, position: int, parts: list[bytes]) -> None:
        self.position = self.position if self.size else position
        for data in (_native.frame_head(position, parts, 0), *parts):
            rest = memoryview(data)
            while rest:
                taken = self._buffer.write(rest[: _BUFFER_BYTES - self._buffer.tell()])
                rest, self.size = rest[taken:], self.size + taken
                if self.size % _BUFFER_BYTES == 0:
                    self._empty_buffer()
                if self.size % _SYNC_BYTES == 0:
                    os.fdatasync(self._descriptor)

    def finish(self) -> None:
        self._empty_buffer()
        os.fsync(self._descriptor)

    def __enter__(self) -> "SnapshotFile":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)
        self._path.unlink(missing_ok=True)

    def _empty_buffer(self) -> None:
        rest = memoryview(self._buffer)[: self._buffer.tell()]
        while rest:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except OSError as error:  # EINVAL: not whole blocks, as at the end of the file
                is_direct = fcntl.fcntl(self._descriptor, fcntl.F_GETFL) & os.O_DIRECT
                if error.errno != errno.EINVAL or not is_direct:
                    raise
                fcntl.fcntl(self._descriptor, fcntl.F_SETFL, 0)
        self._buffer.seek(0)
