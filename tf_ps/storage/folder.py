"""A folder that holds one saved table, and is replaced without a moment of being broken.

A save writes parts under new names, replaces the manifest in one step, and only then deletes the
old parts. Whenever it dies, the manifest names a whole set.

Saves take turns where there are locks, but do not rely on that. Each writes its manifest as a
draft, and gives up if the folder's manifest has changed since it began. So once a save is in place,
every save that began before it and has no such draft is over, and its files may go.
"""

import fcntl
import os
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

from pyarrow import fs

from tf_ps.errors import TableError
from tf_ps.storage import files, json_text, locks
from tf_ps.storage.files import StorageOptions
from tf_ps.storage.filesystem import has_folders, put_in_place, remove_if_empty, resolve
from tf_ps.storage.manifest import FILE_NAME, File, Manifest

# The tag is random, and the same for all files of one save.
_OURS = re.compile(
    r"\.?(part|_deleted|_manifest)-(?P<tag>[0-9a-f]{16})"
    r"(-\d+\.parquet|\.keys|\.json)(\.tmp)?"
)
_LOCK = ".tf_ps.lock"
_LOCK_ATTEMPTS = 5
_ABANDONED_SECONDS = 24 * 3600


@dataclass
class _Save:
    tag: str
    replaces: Manifest | None
    may_be_in_place: bool = False


class Folder:
    """
    Args:
        guard: From a caller that has the folder to itself by a lock of its own. It raises if that
            lock is lost, and is called before a change that others would see.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        options: StorageOptions = None,
        guard: Callable[[], object] | None = None,
    ) -> None:
        self.options = options
        self._filesystem, self._inside = resolve(path, options)
        self._is_local = isinstance(self._filesystem, fs.LocalFileSystem)
        # An object appears whole or not at all, and renaming it would copy it.
        self._renames = has_folders(self._filesystem)
        self.path = self._inside if self._is_local else os.fspath(path).rstrip("/")
        self._is_guarded, self._guard = guard is not None, guard or (lambda: None)
        self._saves: dict[str, _Save] = {}

    def file(self, name: str) -> str:
        return f"{self.path}/{name}"

    def draft(self, name: str) -> str:
        """Where to write `name` so that no reader of the folder meets it half written."""
        return self.file(self._draft_name(self._tagged(name)))

    def discard_drafts(self, names: Iterable[str]) -> None:
        self._remove(self._draft_name(self._tagged(name)) for name in names)

    def has_manifest(self) -> bool:
        return self._filesystem.get_file_info(self._in(FILE_NAME)).is_file

    def manifest(self) -> Manifest:
        if (manifest := self._current()) is None:
            raise TableError(
                f"{self.path} is not a saved table, or its save did not finish: it has no "
                f"{FILE_NAME}."
            )
        return manifest

    def names(self) -> list[str]:
        return sorted(info.base_name for info in self._listing())

    def leftovers(self) -> list[str]:
        """The files of other saves than the present one: under way, killed or not yet deleted."""
        listed = _listed_tags(self._current())
        return sorted(name for name in self._ours() if _tag(name) not in listed)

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

        A chosen `save_id` is 16 hexadecimal digits.
        """
        tag = secrets.token_hex(8)
        save_id = save_id or tag
        if self._renames:
            self._filesystem.create_dir(self._inside)
        with self._write_lock() as is_alone:
            save = self._saves[save_id] = _Save(tag, self._replaceable(table, kind, parent))
            try:
                if is_alone:  # the drafts of a killed save may be what fills the disk
                    drafts = [name for name in self._ours() if name.startswith(".")]
                    self._guard()
                    with suppress(OSError):
                        self._remove(drafts)
                yield save_id
            except BaseException:
                # What stays goes at the next save, and must not hide why this one ended.
                with suppress(OSError):
                    self._withdraw(save)
                raise
            finally:
                del self._saves[save_id]

    def commit(self, manifest: Manifest) -> None:
        save = self._saves[manifest.id]
        try:
            manifest = replace(
                manifest,
                parts=[self._publish(part) for part in manifest.parts],
                deletions=manifest.deletions and self._publish(manifest.deletions),
            )
            self._sync()
            with files.create(self.file(_manifest_draft(save.tag)), self.options) as stream:
                stream.write(manifest.encode())
        finally:  # also after an error, since a save that came first deletes this one's files
            self._guard()
            if self._current() != save.replaces:
                raise TableError(
                    f"Something else saved to or deleted {self.path} during this save, which was "
                    "given up. Save again, or give each writer a folder of its own."
                )
        earlier, save.may_be_in_place = self._ours(), True
        put_in_place(self._filesystem, self._in(_manifest_draft(save.tag)), self._in(FILE_NAME))
        self._sync()
        with suppress(OSError, TableError):  # what stays goes at the next save
            self._remove_superseded(earlier, save.tag)

    def delete(self) -> None:
        """Removes the saved table, and the folder unless other files are in it."""
        if self._filesystem.get_file_info(self._inside).type != fs.FileType.Directory:
            return
        with self._write_lock() as is_alone:
            found = self._ours()
            if not is_alone:
                with suppress(TableError):  # a damaged manifest spares nothing
                    live = _tags(found) - _abandoned(found) - _listed_tags(self._current())
                    found = {name: info for name, info in found.items() if _tag(name) not in live}
                # The manifest goes last, since only it shows that they belong to no running save.
                self._remove(found)
            self._guard()
            self._remove([FILE_NAME])
            if is_alone:
                self._remove(found)
        self._guard()
        remove_if_empty(self._filesystem, self._inside)

    def _current(self) -> Manifest | None:
        if not self.has_manifest():
            return None
        path = self.file(FILE_NAME)
        try:
            return Manifest.decode(files.read(path, self.options, json_text.MAX_BYTES + 1), path)
        except FileNotFoundError:
            return None

    def _replaceable(self, table: str, kind: str, parent: str) -> Manifest | None:
        old = self._current()
        if old and ((old.table, old.kind) != (table, kind) or old.id == parent):
            raise TableError(
                f"{self.path} holds a {old.kind} of table '{old.table}', which this {kind} of "
                f"'{table}' would destroy. Choose another folder, or delete that one."
            )
        return old

    def _publish(self, file: File) -> File:
        name = self._tagged(file.name)
        draft = self._in(self._draft_name(name))
        if self._filesystem.get_file_info(draft).size != file.bytes:
            raise TableError(
                f"{self.draft(file.name)} was written, but is not there as seen from here. "
                "A server's --root must be storage that its clients share."
            )
        if self._renames:
            self._filesystem.move(draft, self._in(name))
        return replace(file, name=name)

    def _withdraw(self, save: _Save) -> None:
        with suppress(FileNotFoundError):
            self._filesystem.delete_file(self._in(_manifest_draft(save.tag)))
            # So it was not renamed. But an object store may have copied it, or may yet.
            save.may_be_in_place &= not self._renames
        if not save.may_be_in_place:
            self._remove(name for name in self._ours() if _tag(name) == save.tag)

    def _remove_superseded(self, earlier: Iterable[str], own: str) -> None:
        """Of files that were there before this save was in place."""
        drafts = {n: info for n, info in self._ours().items() if n == _manifest_draft(_tag(n))}
        over = _abandoned(drafts) | ({own} & _tags(drafts))
        self._remove(map(_manifest_draft, over))
        # The manifest is read after the drafts, since a draft goes only once it is in place.
        needed = (_tags(drafts) - over) | _listed_tags(self.manifest())
        self._remove(name for name in earlier if _tag(name) not in needed)

    def _remove(self, names: Iterable[str]) -> None:
        paths = [self._in(name) for name in names]
        for path in paths if self._is_local else ():
            with locks.holding(path, fcntl.LOCK_EX):  # waits for its readers
                pass
        for path in paths:
            with suppress(FileNotFoundError):
                self._filesystem.delete_file(path)

    @contextmanager
    def _write_lock(self) -> Iterator[bool]:
        """Gives whether nothing else can be saving here."""
        if not self._is_local:
            yield self._is_guarded
            return
        with ExitStack() as stack:
            for attempts_left in reversed(range(_LOCK_ATTEMPTS)):
                try:
                    os.makedirs(self._inside, exist_ok=True)
                    lock = stack.enter_context(
                        locks.holding(self.file(_LOCK), fcntl.LOCK_EX, create=True)
                    )
                    break
                except OSError as error:  # a delete that we waited for can have taken the folder
                    if not attempts_left:
                        raise OSError(f"Cannot write to {self.path}: {error.strerror}.") from None
            try:
                yield lock is not None or self._is_guarded
            finally:
                with suppress(OSError):
                    os.unlink(self.file(_LOCK))

    def _tagged(self, name: str) -> str:
        """Two attempts at one chosen id must not write to the same files."""
        save = self._saves.get(save_id := _tag(name))
        return name.replace(save_id, save.tag) if save else name

    def _draft_name(self, name: str) -> str:
        return f".{name}.tmp" if self._renames else name

    def _listing(self) -> list[fs.FileInfo]:
        return self._filesystem.get_file_info(fs.FileSelector(self._inside, allow_not_found=True))

    def _ours(self) -> dict[str, fs.FileInfo]:
        listing = self._listing()
        return {info.base_name: info for info in listing if info.is_file and _tag(info.base_name)}

    def _in(self, name: str) -> str:
        return f"{self._inside}/{name}"

    def _sync(self) -> None:
        files.sync(self._filesystem, self._inside)


def _manifest_draft(tag: str) -> str:
    return f"._manifest-{tag}.json.tmp"


def _tag(name: str) -> str:
    """Empty for a file that no save wrote."""
    return ours["tag"] if (ours := _OURS.fullmatch(name)) else ""


def _tags(names: Iterable[str]) -> set[str]:
    return set(map(_tag, names))


def _listed_tags(manifest: Manifest | None) -> set[str]:
    listed = [*manifest.parts, manifest.deletions] if manifest else []
    return _tags(file.name for file in listed if file)


def _abandoned(found: dict[str, fs.FileInfo]) -> set[str]:
    """The saves that have written nothing for a day."""
    since = (time.time() - _ABANDONED_SECONDS) * 1e9
    return _tags(found) - _tags(name for name, info in found.items() if info.mtime_ns > since)
