"""Flushes the journal in the background, and gives its pages back.

A disk's flush takes in all that any file has left in its cache, and can hold up the reads that the
file system needs to extend the journal. Frequent flushes are short ones. And appends then reuse
the pages, which is cheaper than fresh ones.
"""

import os
import threading
from contextlib import suppress

from tf_ps import _native
from tf_ps.server.wal.directory import Directory

_SECONDS = 0.05
_DROPPED_AT_ONCE = 4 << 20


class WriteBehind:
    """It opens the file anew, so that no change and no snapshot waits for it."""

    def __init__(self, directory: Directory, journal: _native.Journal) -> None:
        self._directory, self._journal = directory, journal
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tf_ps_write_behind", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        flushed = 0
        while not self._stop.wait(_SECONDS):
            if (position := self._journal.position) != flushed:
                with suppress(OSError):  # the file has gone, or there is no descriptor to spare
                    self._flush(max(self._directory.positions("journal"), default=0))
                flushed = position

    def _flush(self, start: int) -> None:
        with self._directory.file("journal", start).open("rb", buffering=0) as file:
            try:
                os.fdatasync(file)
            except OSError as error:
                self._journal.halt(str(error))
            # Not the end, which the next append would have to read back.
            if settled := file.seek(0, os.SEEK_END) // _DROPPED_AT_ONCE * _DROPPED_AT_ONCE:
                os.posix_fadvise(file.fileno(), 0, settled, os.POSIX_FADV_DONTNEED)
