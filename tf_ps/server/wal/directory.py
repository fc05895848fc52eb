"""The files of a data directory, and the lock that gives it to one server."""

import fcntl
import json
import os
import re
import shutil
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from tf_ps.errors import TableError
from tf_ps.storage import files, locks
from tf_ps.storage.filesystem import resolve
from tf_ps.storage.json_text import MAX_BYTES, parse_json

VERSION = 2
_FORMAT, _OF_COPIES = "tf_ps data directory", "tf_ps directory of partitions"
_VERSIONS = {_FORMAT: VERSION, _OF_COPIES: 1}
_MARKER, _LOCK = "format.json", "lock"
_FREED_AT_ONCE, _PAUSE = 16 << 20, 0.002


class Directory:
    """`journal-N` holds the changes from position N on, and `snapshot-N` the state at N.

    Under etcd, a server's directory holds instead one such for each copy of a partition.
    """

    def __init__(self, path: str | os.PathLike[str], under_etcd: bool = False) -> None:
        self.path = Path(path).absolute()
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            self._descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise OSError(f"Cannot use {self.path} as --data-dir: {error.strerror}.") from None
        self._held = ExitStack()
        try:
            self._check_ours()
            self._lock()
            self._check_format(under_etcd)
            self.draft.unlink(missing_ok=True)
        except BaseException:
            self.close()
            raise

    @property
    def draft(self) -> Path:
        return self.path / "draft"

    @property
    def cold(self) -> Path:
        """The folder of the rows that are not in memory."""
        return self.path / "cold"

    def file(self, kind: str, position: int) -> Path:
        return self.path / f"{kind}-{position:020d}"

    def positions(self, kind: str) -> list[int]:
        matches = (re.fullmatch(kind + r"-([0-9]{20})", name) for name in os.listdir(self.path))
        return sorted(int(match[1]) for match in matches if match)

    def bytes_of(self, kind: str) -> int:
        total = 0
        for path in self.path.glob(f"{kind}-*"):
            with suppress(FileNotFoundError):  # a compaction has just removed it
                total += path.stat().st_size
        return total

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.path).free

    def remove_before(self, snapshot: int) -> None:
        """Removes what the snapshot of this position has made needless."""
        for kind, first_needed in (("snapshot", snapshot), ("journal", snapshot + 1)):
            for position in self.positions(kind):
                if position < first_needed:
                    _delete(self.file(kind, position))

    def upgrade(self) -> None:
        """Call it before writing anything: an older release would misread the new entries."""
        if self._version != VERSION:
            self._write_marker(_FORMAT)

    @property
    def has_copies(self) -> bool:
        return self._format == _OF_COPIES

    def keep_only_copies(self) -> None:
        """From the new marker on, its own journal counts for nothing."""
        if not self.has_copies:
            self._write_marker(_OF_COPIES)
        self.remove_before(2**64)
        shutil.rmtree(self.cold, ignore_errors=True)

    def sync(self) -> None:
        os.fsync(self._descriptor)

    def close(self) -> None:
        self._held.close()
        os.close(self._descriptor)

    def _check_ours(self) -> None:
        names = set(os.listdir(self.path))
        if _MARKER not in names and names - {"lost+found", self.draft.name, _LOCK}:
            raise TableError(
                f"{self.path} has other files, and no {_MARKER}, so it is not a server's "
                "data directory. Give --data-dir a new or empty one."
            )

    def _lock(self) -> None:
        # The directory's own lock cannot be deleted, but only a file's reaches other NFS hosts.
        at_once = fcntl.LOCK_EX | fcntl.LOCK_NB
        try:
            fcntl.flock(self._descriptor, at_once)
            self._held.enter_context(locks.holding(str(self.path / _LOCK), at_once, create=True))
        except BlockingIOError:
            raise TableError(
                f"Another server is using {self.path}. Give each server a --data-dir of its own."
            ) from None

    def _write_marker(self, name: str) -> None:
        self._format, self._version = name, _VERSIONS[name]
        with self.draft.open("w") as file:
            print(json.dumps({"format": name, "version": self._version}), file=file, flush=True)
            os.fsync(file.fileno())
        self.draft.rename(self.path / _MARKER)
        self.sync()

    def _check_format(self, under_etcd: bool) -> None:
        marker = self.path / _MARKER
        if not marker.exists():
            self._write_marker(_OF_COPIES if under_etcd else _FORMAT)
            with suppress(PermissionError):
                files.sync(*resolve(self.path.parent))
        try:
            fields = parse_json(files.read(str(marker), None, MAX_BYTES + 1))
            name, version = fields["format"], fields["version"]
        except (ValueError, KeyError, TypeError) as error:
            raise TableError(f"{marker} is damaged: {error!r}.") from None
        newest = _VERSIONS.get(str(name), VERSION)
        if str(name) not in _VERSIONS or version not in range(1, newest + 1):
            raise TableError(
                f"{self.path} is a {name} of version {version}, and this tf_ps reads up to version "
                f"{newest}. Use the release that wrote it, or a later one."
            )
        if name == _OF_COPIES and not under_etcd:
            raise TableError(
                f"{self.path} holds partitions of a cluster under etcd. Start its server with "
                "--etcd, or a local cluster with `replicas`."
            )
        self._format, self._version = name, version


def _delete(path: Path) -> None:
    """A file system holds up reads while it frees blocks, so a large file goes in pieces."""
    if not os.access(path, os.W_OK):
        return path.unlink()
    with path.open("r+b", buffering=0) as file:
        path.unlink()
        status = os.fstat(file.fileno())
        if status.st_nlink == 0:  # or a backup has a hard link to it
            # At whole blocks, since a cut within one has it read and written again.
            for size in reversed(range(_FREED_AT_ONCE, status.st_size, _FREED_AT_ONCE)):
                file.truncate(size)
                time.sleep(_PAUSE)
