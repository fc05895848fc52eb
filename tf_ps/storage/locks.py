"""Locks that end with their holder's process.

They are always on files. NFS passes a file's lock to its server, but keeps a folder's on one host.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def holding(path: str, operation: int) -> Iterator[bool]:
    """`flock` on a file. Gives False if there is no such file, or its file system has no locks."""
    # NFS gives an exclusive lock only on a file that is open for writing.
    writes = operation & fcntl.LOCK_EX and os.access(path, os.W_OK)
    try:
        descriptor = os.open(path, (os.O_RDWR if writes else os.O_RDONLY) | os.O_NONBLOCK)
    except (FileNotFoundError, PermissionError):
        descriptor = None
    if descriptor is None:
        yield False
        return
    try:
        yield _flock(descriptor, operation)
    finally:
        _release(descriptor)


def _flock(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation)
    except BlockingIOError:
        raise
    except OSError:  # some network file systems have no locks
        return False
    return True


def _release(descriptor: int) -> None:
    with suppress(OSError):  # closing alone would leave the lock with a forked child
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)
