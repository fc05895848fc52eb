"""A folder that holds one saved table, and is replaced without a moment of being broken.

A save writes parts under new names, replaces the manifest in one step, and only then deletes the
old parts. Whenever it dies, the manifest names a whole set.
"""

import fcntl
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from pyarrow import fs

from tf_ps.errors import TableError
from tf_ps.storage import files, locks
from tf_ps.storage.files import StorageOptions
from tf_ps.storage.filesystem import resolve
from tf_ps.storage.manifest import FILE_NAME, Manifest

_OURS = re.compile(r"\.?(part|_deleted|_manifest)-(?P<id>[0-9a-f]{16})[-.].*")


class Folder:
    def __init__(self, path: str | os.PathLike[str], options: StorageOptions = None) -> None:
        self.options = options
        self._filesystem, self._inside = resolve(path, options)
        self._is_local = isinstance(self._filesystem, fs.LocalFileSystem)
        # An object appears whole or not at all, and renaming it would copy it.
        self._renames = self._is_local or isinstance(self._filesystem, fs.HadoopFileSystem)
        self.path = self._inside if self._is_local else os.fspath(path).rstrip("/")

    def file(self, name: str) -> str:
        return f"{self.path}/{name}"

    def draft(self, name: str) -> str:
        """Where to write `name` so that no reader of the folder meets it half written."""
        return self.file(f".{name}.tmp" if self._renames else name)

    def has_manifest(self) -> bool:
        return self._filesystem.get_file_info(f"{self._inside}/{FILE_NAME}").is_file

    def manifest(self) -> Manifest:
        if not self.has_manifest():
            raise TableError(
                f"{self.path} is not a saved table, or its save did not finish: it has no "
                f"{FILE_NAME}."
            )
        return Manifest.decode(files.read(self.file(FILE_NAME), self.options), self.file(FILE_NAME))

    @contextmanager
    def reading(self) -> Iterator[Manifest]:
        """Gives the manifest. Where there are locks, its files stay until the block ends.

        A reader never waits for a save. A save or a delete replaces the manifest at once, and then
        waits for the readers of the old one, so the block must not wait for either.
        """
        manifest = self.manifest()
        while True:
            with ExitStack() as stack:
                if self._is_local and manifest.parts:
                    first = self.file(manifest.parts[0].name)
                    stack.enter_context(locks.holding(first, fcntl.LOCK_SH))
                    locked, manifest = manifest, self.manifest()
                    if manifest != locked:
                        continue
                yield manifest
                return

    @contextmanager
    def saving(self, table: str, kind: str, parent: str = "", save_id: str = "") -> Iterator[str]:
        """Gives the new save's id. The block writes drafts, and ends with `commit`.

        A chosen `save_id` is 16 hexadecimal digits, and not that of what the folder holds.
        """
        if self._renames:
            self._filesystem.create_dir(self._inside)
        with self._lock():
            self._check_replaceable(table, kind, parent)
            try:
                yield save_id or secrets.token_hex(8)
            finally:
                self._delete_unlisted()

    def commit(self, manifest: Manifest) -> None:
        for file in [*manifest.parts, *filter(None, [manifest.deletions])]:
            draft = resolve(self.draft(file.name), self.options)[1]
            if self._filesystem.get_file_info(draft).size != file.bytes:
                raise TableError(
                    f"{self.draft(file.name)} was written, but is not there as seen from here. "
                    "A server's --root must be storage that its clients share."
                )
            self._publish(draft, file.name)
        self._sync()
        draft = self.draft(f"_manifest-{manifest.id}.json" if self._renames else FILE_NAME)
        with files.create(draft, self.options) as stream:
            stream.write(manifest.encode())
        self._publish(resolve(draft, self.options)[1], FILE_NAME)
        self._sync()

    def delete(self) -> None:
        """Removes the saved table, and the folder unless other files are in it."""
        if self.has_manifest():
            self._filesystem.delete_file(f"{self._inside}/{FILE_NAME}")
        self._delete_unlisted()
        if (
            not self.names()
            and self._filesystem.get_file_info(self._inside).type.name != "NotFound"
        ):
            self._filesystem.delete_dir(self._inside)

    def names(self) -> list[str]:
        listing = self._filesystem.get_file_info(fs.FileSelector(self._inside, True))
        return sorted(entry.base_name for entry in listing)

    def _publish(self, draft: str, name: str) -> None:
        if self._renames:
            self._filesystem.move(draft, f"{self._inside}/{name}")

    def _sync(self) -> None:
        files.sync(self._filesystem, self._inside)

    def _check_replaceable(self, table: str, kind: str, parent: str) -> None:
        if not self.has_manifest():
            return
        old = self.manifest()
        if (old.table, old.kind) != (table, kind) or old.id == parent:
            raise TableError(
                f"{self.path} holds a {old.kind} of table '{old.table}', which this {kind} of "
                f"'{table}' would destroy. Choose another folder, or delete that one."
            )

    def _delete_unlisted(self) -> None:
        # What cannot be deleted now goes at the next save, and must not hide why this one ended.
        with suppress(OSError, TableError):
            current = self.manifest().id if self.has_manifest() else None
            names = [n for n in self.names() if (m := _OURS.fullmatch(n)) and m["id"] != current]
            for name in names if self._is_local else ():
                with locks.holding(self.file(name), fcntl.LOCK_EX):  # waits for its readers
                    pass
            for name in names:
                self._filesystem.delete_file(f"{self._inside}/{name}")

    @contextmanager
    def _lock(self) -> Iterator[None]:
        """Two saves at once would delete each other's parts, so they take turns."""
        if not self._is_local:
            yield
            return
        descriptor = os.open(self._inside, os.O_RDONLY)
        try:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)
