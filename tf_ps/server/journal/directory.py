"""The files of a data directory, and the lock that gives it to one server."""

import fcntl
import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from tf_ps.errors import TableError
from tf_ps.storage import files
from tf_ps.storage.filesystem import resolve

VERSION = 1
_FORMAT = "tf_ps data directory"


class Directory:
    """`journal-N` holds the changes from position N on, and `snapshot-N` the state at N."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            self._descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise OSError(f"Cannot use {self.path} as --data-dir: {error.strerror}.") from None
        try:
            self._lock()
            self._check_format()
            self.draft.unlink(missing_ok=True)
        except BaseException:
            self.close()
            raise

    @property
    def draft(self) -> Path:
        return self.path / "draft"

    def file(self, kind: str, position: int) -> Path:
        return self.path / f"{kind}-{position:020d}"

    def positions(self, kind: str) -> list[int]:
        matches = (re.fullmatch(kind + r"-([0-9]{20})", name) for name in os.listdir(self.path))
        return sorted(int(match[1]) for match in matches if match)

    def bytes_of(self, kind: str) -> int:
        total = 0
        for position in self.positions(kind):
            with suppress(FileNotFoundError):  # a compaction has just removed it
                total += self.file(kind, position).stat().st_size
        return total

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.path).free

    def remove_before(self, snapshot: int) -> None:
        """Removes what the snapshot of this position has made needless."""
        for kind, first_needed in (("snapshot", snapshot), ("journal", snapshot + 1)):
            for position in self.positions(kind):
                if position < first_needed:
                    self.file(kind, position).unlink()

    def sync(self) -> None:
        os.fsync(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)

    def _lock(self) -> None:
        # On the directory itself: there is no file to delete, and the kernel frees it at a death.
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TableError(
                f"Another server is using {self.path}. Give each server a --data-dir of its own."
            ) from None

    def _check_format(self) -> None:
        marker = self.path / "format.json"
        if not marker.exists():
            if set(os.listdir(self.path)) - {"lost+found", self.draft.name}:
                raise TableError(
                    f"{self.path} has other files, and no {marker.name}, so it is not a server's "
                    "data directory. Give --data-dir a new or empty one."
                )
            with self.draft.open("w") as file:
                print(json.dumps({"format": _FORMAT, "version": VERSION}), file=file, flush=True)
                os.fsync(file.fileno())
            self.draft.rename(marker)
            self.sync()
            with suppress(PermissionError):
                files.sync(*resolve(self.path.parent))
        try:
            fields = json.loads(marker.read_bytes())
            name, version = fields["format"], fields["version"]
        except (ValueError, KeyError, TypeError):
            raise TableError(f"{marker} is damaged.") from None
        if (name, version) != (_FORMAT, VERSION):
            raise TableError(
                f"{self.path} is a {name} of version {version}, and this tf_ps reads version "
                f"{VERSION}. Use the release that wrote it, or a later one."
            )
