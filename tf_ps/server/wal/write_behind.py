"""Flushes the journal in the background, and gives its pages back.

A disk's flush takes in all that any file has left in its cache, and can hold up the reads that the
file system needs to extend the journal. Frequent flushes are short ones. And appends then reuse
the pages, which is cheaper than fresh ones.
"""

import os
from contextlib import suppress
from pathlib import Path

from tf_ps import _native
from tf_ps._periodic import Periodic

_SECONDS = 0.05
_DROPPED_AT_ONCE = 4 << 20


class WriteBehind(Periodic):
    """It opens the file anew, so that no change and no snapshot waits for it."""

    def __init__(self, journal: _native.Journal, is_flushed_already: bool) -> None:
        super().__init__("tf_ps_write_behind", _SECONDS, self._catch_up)
        self.path: Path | None = None  # of the file that the journal appends to
        self._journal, self._is_flushed_already = journal, is_flushed_already
        self._position = 0

    def _catch_up(self) -> None:
        if not self.path or (position := self._journal.position) == self._position:
            return
        self._position = position
        # OSError: the file has gone, or there is no descriptor to spare.
        with suppress(OSError), self.path.open("rb", buffering=0) as file:
            if not self._is_flushed_already:
                self._flush(file.fileno())
            # Not the end, which the next append would have to read back.
            if settled := file.seek(0, os.SEEK_END) // _DROPPED_AT_ONCE * _DROPPED_AT_ONCE:
                os.posix_fadvise(file.fileno(), 0, settled, os.POSIX_FADV_DONTNEED)

    def _flush(self, descriptor: int) -> None:
        try:
            os.fdatasync(descriptor)
        except OSError as error:
            self._journal.halt(str(error))
