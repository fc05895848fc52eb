"""Writes a snapshot's frames past the page cache, whose pages would cost most of its CPU time."""

import errno
import fcntl
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tf_ps import _native

# Each is flushed, or the disk would flush gigabytes at the end and the journal would queue behind.
BUFFER_BYTES = 8 << 20


class SnapshotFile:
    """A draft, which is deleted at the end of its `with` block unless it has been renamed.

    One buffer fills while the disk takes the other, so a failure is raised by a later call.
    """

    def __init__(self, path: Path) -> None:
        self.position = self.size = 0
        self._path = path
        self._filling, self._spare = _aligned_buffer(), _aligned_buffer()
        self._writer = ThreadPoolExecutor(1, "tf_ps_snapshot")
        self._stored = self._writer.submit(lambda: None)
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        with suppress(OSError):
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_DIRECT)

    def write(self, position: int, parts: list[bytes]) -> None:
        self.position = self.position if self.size else position
        for data in (_native.frame_head(position, parts, 0), *parts):
            rest = memoryview(data)
            while rest:
                taken = self._filling.write(rest[: BUFFER_BYTES - self._filling.tell()])
                rest, self.size = rest[taken:], self.size + taken
                if self._filling.tell() == BUFFER_BYTES:
                    self._swap_buffers()

    def finish(self) -> None:
        """Returns when all is safe on the disk."""
        self._swap_buffers()
        self._stored.result()

    def __enter__(self) -> "SnapshotFile":
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.shutdown()
        os.close(self._descriptor)
        self._path.unlink(missing_ok=True)

    def _swap_buffers(self) -> None:
        self._stored.result()
        self._stored = self._writer.submit(self._store, self._filling)
        self._filling, self._spare = self._spare, self._filling

    def _store(self, buffer: mmap.mmap) -> None:
        rest = memoryview(buffer)[: buffer.tell()]
        while rest:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except OSError as error:  # EINVAL: not whole blocks, as at the end of the file
                is_direct = fcntl.fcntl(self._descriptor, fcntl.F_GETFL) & os.O_DIRECT
                if error.errno != errno.EINVAL or not is_direct:
                    raise
                fcntl.fcntl(self._descriptor, fcntl.F_SETFL, 0)
        os.fdatasync(self._descriptor)
        buffer.seek(0)


def _aligned_buffer() -> mmap.mmap:
    """For O_DIRECT. The disk takes a huge page in one request."""
    buffer = mmap.mmap(-1, BUFFER_BYTES, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # some builds of Python and of Linux lack it
        buffer.madvise(mmap.MADV_HUGEPAGE)
    return buffer
