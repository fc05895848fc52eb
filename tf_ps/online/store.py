"""Small files and whole folders, on a disk or in an object store."""

import os
from contextlib import suppress

from pyarrow import fs

from tf_ps.storage import files
from tf_ps.storage.files import StorageOptions
from tf_ps.storage.filesystem import resolve
from tf_ps.storage.folder import Folder
from tf_ps.storage.replacing import replacing


class Store:
    def __init__(self, root: str | os.PathLike[str], options: StorageOptions) -> None:
        self.options = options
        self._filesystem, self._inside = resolve(root, options)
        self.is_local = isinstance(self._filesystem, fs.LocalFileSystem)
        self._has_folders = self.is_local or isinstance(self._filesystem, fs.HadoopFileSystem)
        self.root = self._inside if self.is_local else os.fspath(root).rstrip("/")

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def within(self, name: str) -> "Store":
        return Store(self.path(name), self.options)

    def table_folder(self, name: str) -> Folder:
        return Folder(self.path(name), self.options)

    def exists(self, name: str = "") -> bool:
        return self._filesystem.get_file_info(self._in(name)).type != fs.FileType.NotFound

    def read(self, name: str) -> bytes:
        """A file that is absent is empty."""
        try:
            with self._filesystem.open_input_stream(self._in(name), compression=None) as stream:
                return stream.read()
        except FileNotFoundError:
            return b""

    def write(self, name: str, data: bytes) -> None:
        """Readers see the old content or the new."""
        if not self._has_folders:  # an object appears whole, and renaming it would copy it
            with files.create(self.path(name), self.options) as file:
                file.write(data)
            return
        self._filesystem.create_dir(self._in(name).rpartition("/")[0])
        with replacing(self.path(name), self.options) as stream:
            stream.write(data)
        # Up to the root, since any of these folders may be new.
        for depth in range(name.count("/")):
            files.sync(self._filesystem, self._in("/".join(name.split("/")[:depth])))

    def append(self, name: str, data: bytes) -> None:
        """A crash can leave part of `data` on a disk."""
        if not self.is_local:
            self.write(name, self.read(name) + data)
            return
        with open(self._in(name), "ab") as file:
            file.write(data)
        files.sync(self._filesystem, self._in(name))

    def delete(self, name: str) -> None:
        kind = self._filesystem.get_file_info(self._in(name)).type
        # An object store can list a folder for a while after its last object has gone.
        with suppress(FileNotFoundError):
            if kind == fs.FileType.Directory:
                self._filesystem.delete_dir(self._in(name))
            elif kind == fs.FileType.File:
                self._filesystem.delete_file(self._in(name))

    def delete_if_empty(self, name: str) -> None:
        if not self._filesystem.get_file_info(fs.FileSelector(self._in(name), True)):
            self.delete(name)

    def _in(self, name: str) -> str:
        return f"{self._inside}/{name}" if name else self._inside
