"""Small files and saved tables, on a disk or in an object store."""

import os
from collections.abc import Callable
from contextlib import suppress

from pyarrow import fs

from tf_ps.storage import files
from tf_ps.storage.files import StorageOptions
from tf_ps.storage.filesystem import remove_if_empty, resolve
from tf_ps.storage.folder import Folder
from tf_ps.storage.replacing import replacing, target_of


class Store:
    """
    Args:
        guard: Called before each change. It raises if the caller has lost its lock on the store.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        options: StorageOptions,
        guard: Callable[[], object] | None = None,
    ) -> None:
        self.options, self._guard = options, guard
        self._filesystem, self._inside = resolve(root, options)
        self.is_local = isinstance(self._filesystem, fs.LocalFileSystem)
        self.root = self._inside if self.is_local else os.fspath(root).rstrip("/")

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def guarded(self, guard: Callable[[], object]) -> "Store":
        return Store(self.root, self.options, guard)

    def within(self, name: str) -> "Store":
        return Store(self.path(name), self.options, self._guard)

    def table_folder(self, name: str) -> Folder:
        return Folder(self.path(name), self.options, self._guard)

    def exists(self, name: str = "") -> bool:
        return self._filesystem.get_file_info(self._in(name)).type != fs.FileType.NotFound

    def modified(self, name: str) -> float:
        """Seconds since the epoch."""
        return (self._filesystem.get_file_info(self._in(name)).mtime_ns or 0) / 1e9

    def names(self, folder: str = "") -> list[str]:
        selector = fs.FileSelector(self._in(folder), allow_not_found=True)
        return sorted(info.base_name for info in self._filesystem.get_file_info(selector))

    def read(self, name: str, at_most: int | None = None) -> bytes:
        """A file that is absent is empty."""
        try:
            with self._filesystem.open_input_stream(self._in(name), compression=None) as stream:
                return files.read_stream(stream, at_most)
        except FileNotFoundError:
            return b""

    def write(self, name: str, data: bytes) -> None:
        """Readers see the old content or the new."""
        with replacing(self.path(name), self.options, self._check) as stream:
            stream.write(data)
        # Up to the root, since any of these folders may be new.
        for depth in range(name.count("/")):
            files.sync(self._filesystem, self._in("/".join(name.split("/")[:depth])))

    def append(self, name: str, data: bytes) -> None:
        """A crash can leave part of `data` on a disk."""
        if not self.is_local:
            self.write(name, self.read(name) + data)
            return
        self._check()
        with open(self._in(name), "ab") as file:
            file.write(data)
        files.sync(self._filesystem, self._in(name))

    def delete(self, name: str) -> None:
        """One file. Nothing here deletes a folder with what is in it."""
        self._check()
        with suppress(FileNotFoundError):
            self._filesystem.delete_file(self._in(name))

    def delete_drafts(self, folder: str, is_ours: Callable[[str], bool]) -> None:
        """Of unfinished writes. A writer that has only stalled then cannot finish them."""
        for name in self.names(folder):
            if (target := target_of(name)) and is_ours(target):
                self.delete(os.path.join(folder, name))

    def delete_if_empty(self, folder: str = "") -> None:
        self._check()
        remove_if_empty(self._filesystem, self._in(folder))

    def _check(self) -> None:
        if self._guard:
            self._guard()

    def _in(self, name: str) -> str:
        return f"{self._inside}/{name}" if name else self._inside
