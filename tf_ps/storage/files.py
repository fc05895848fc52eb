"""Files that are written whole or not at all, and checked when they are read."""

import hashlib
import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pyarrow import NativeFile, fs

from tf_ps.errors import TableError
from tf_ps.storage.filesystem import resolve

StorageOptions = Mapping[str, Any] | None

_WRITE_BEHIND_BYTES = 16 << 20

_scratch_folders: set[str] = set()


class DigestingWriter:
    """A binary file that knows the size and the SHA-256 of what it was given."""

    closed = False

    def __init__(self, stream: io.BufferedWriter | NativeFile) -> None:
        self._stream = stream
        self._digest = hashlib.sha256()
        self.size = 0

    def write(self, data: Any) -> int:
        self._digest.update(data)
        written = self._stream.write(data)
        self.size += written
        if (
            isinstance(self._stream, io.BufferedWriter)
            and self.size % _WRITE_BEHIND_BYTES < written
        ):
            # Or the last flush would take gigabytes, and hold up a journal on the same disk. Not
            # fsync, at which a mounted bucket would upload the whole file each time.
            os.posix_fadvise(self._stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return written

    @property
    def sha256(self) -> str:
        return self._digest.hexdigest()


@contextmanager
def create(path: str, options: StorageOptions) -> Iterator[DigestingWriter]:
    """When the block ends, the file is on the disk or in the store."""
    filesystem, inside = resolve(path, options)
    try:
        with (
            open(inside, "wb")
            if _is_for_a_disk(filesystem, inside)
            else filesystem.open_output_stream(inside, compression=None)
        ) as stream:
            yield DigestingWriter(stream)
        sync(filesystem, inside)
    except TableError:  # of the rows' source. One that is away is an OSError too.
        raise
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error}") from None


@contextmanager
def scratch(folder: str) -> Iterator[None]:
    """This process does not sync what it writes there, since nothing reads it after a crash."""
    _scratch_folders.add(folder := os.path.abspath(folder))
    try:
        yield
    finally:
        _scratch_folders.remove(folder)


def _is_for_a_disk(filesystem: fs.FileSystem, path: str) -> bool:
    is_scratch = path in _scratch_folders or os.path.dirname(path) in _scratch_folders
    return isinstance(filesystem, fs.LocalFileSystem) and not is_scratch


def sync(filesystem: fs.FileSystem, path: str) -> None:
    if _is_for_a_disk(filesystem, path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def verify(path: str, size: int, sha256: str, options: StorageOptions) -> None:
    filesystem, inside = resolve(path, options)
    found = filesystem.get_file_info(inside)
    if found.type != fs.FileType.File:
        raise TableError(f"{path} is missing.")
    if found.size != size:
        raise TableError(f"{path} is truncated or altered: it has {found.size} bytes, not {size}.")
    digest = hashlib.sha256()
    with filesystem.open_input_stream(inside, compression=None) as stream:
        while (chunk := stream.read_buffer(4 << 20)).size:
            digest.update(chunk)
    if digest.hexdigest() != sha256:
        raise TableError(f"{path} is damaged or altered: its checksum is not the manifest's.")


def read(path: str, options: StorageOptions, at_most: int | None = None) -> bytes:
    filesystem, inside = resolve(path, options)
    with filesystem.open_input_stream(inside, compression=None) as stream:
        return read_stream(stream, at_most)


def read_stream(stream: NativeFile, at_most: int | None) -> bytes:
    """In pieces, since pyarrow allocates all that it is asked for."""
    data = bytearray()
    while (at_most is None or len(data) < at_most) and (piece := stream.read(1 << 20)):
        data += piece
    return bytes(memoryview(data)[:at_most])
