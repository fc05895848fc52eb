"""The journal's files: opening the last, and reading all of them back."""

import logging
import os
from collections.abc import Iterator

from tf_ps.errors import TableError
from tf_ps.server.wal import frames
from tf_ps.server.wal.directory import Directory

logger = logging.getLogger("tf_ps")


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


def open_file(directory: Directory, start: int, synchronous: bool) -> int:
    """For appending the changes from position `start` on."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    descriptor = os.open(directory.file("journal", start), flags, 0o600)
    if synchronous:
        directory.sync()
    return descriptor


def close_file(descriptor: int, size: int) -> None:
    """-1 stands for none."""
    if descriptor >= 0:
        os.ftruncate(descriptor, size)  # gives back what was reserved
        os.close(descriptor)
