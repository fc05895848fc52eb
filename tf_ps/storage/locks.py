"""Locks that end with their holder's process.

They are always on files. NFS passes a file's lock to its server, but keeps a folder's on one host.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def holding(path: str, operation: int, create: bool = False) -> Iterator[int | None]:
    """`flock` on a file. Gives its descriptor, or None if there is no such file or no locks.

    A holder may delete the file. Whoever waited for it then locks the next one of that name.
    """
    while (descriptor := _open(path, operation, create)) is not None:
        try:
            is_locked = _flock(descriptor, operation)
            if not is_locked or _is_at(descriptor, path):
                yield descriptor if is_locked else None
                return
        finally:
            with suppress(OSError):  # closing alone would leave the lock with a forked child
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)
    yield None


def _open(path: str, operation: int, create: bool) -> int | None:
    # NFS gives an exclusive lock only on a file that is open for writing.
    access = os.O_RDWR if operation & fcntl.LOCK_EX else os.O_RDONLY
    flags = os.O_NONBLOCK | (os.O_CREAT if create else 0)
    try:
        try:
            return os.open(path, access | flags, 0o666)
        except PermissionError:  # another user's file, in a folder that we share
            return os.open(path, os.O_RDONLY | flags, 0o666)
    except (FileNotFoundError, PermissionError):
        if create:
            raise
        return None


def _flock(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation)
    except BlockingIOError:
        raise
    except OSError:  # some network file systems have no locks
        return False
    return True


def _is_at(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except OSError:  # deleted, which NFS reports as a stale handle
        return False
