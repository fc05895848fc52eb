"""A server's copies of partitions, in memory and in its data directory."""

import json
import logging
import re
import secrets
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tf_ps import _native
from tf_ps.errors import ServerUnavailableError, TableError
from tf_ps.protos import replication_pb2 as rb
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.server.wal.directory import Directory
from tf_ps.server.wal.service import JournaledService
from tf_ps.storage import files
from tf_ps.storage.filesystem import resolve
from tf_ps.storage.json_text import parse_json

logger = logging.getLogger("tf_ps")

MakeService = Callable[[Directory | None], JournaledService]

# It is written last and deleted first, so a folder without it holds no copy.
_LABEL = "copy.json"
_BOOT = Path("/proc/sys/kernel/random/boot_id")


class Copy:
    """One partition's tables and journal on this server.

    Attributes:
        may_lack_tail: The machine has stopped with its latest changes only in the page cache.
    """

    def __init__(
        self, service: JournaledService, path: Path | None, sync: bool, server: str
    ) -> None:
        self.service, self.journal = service, service.journal
        self.id, self.is_whole, self.is_filling, self.may_lack_tail = 0, False, False, False
        self._path, self._sync, self._server = path, sync, server

    def keep(self, copy_id: int) -> None:
        """Call it when it is whole, or is to count as that, and before it acknowledges anything."""
        self.id = copy_id
        self._label("" if self._sync else _BOOT.read_text().strip())
        self.is_whole, self.is_filling, self.may_lack_tail = True, False, False

    def close(self) -> None:
        self.journal.close()
        if self.is_whole and not self.may_lack_tail:
            self._label("")

    def discard(self) -> None:
        self.is_whole = self.is_filling = False
        self.journal.close()
        for table_id in list(self.service.hosted.tables):
            self.service.hosted.drop(table_id)
        _native.release_freed_memory()
        _delete(self._path)

    def _label(self, unflushed_in_boot: str) -> None:
        if self._path:
            cluster_id = self.service.hosted.identity.cluster_id
            fields = {
                "cluster": cluster_id,
                "server": self._server,
                "copy": self.id,
                "unflushed_in_boot": unflushed_in_boot,
            }
            with files.create(str(draft := self._path / f"{_LABEL}.new"), None) as file:
                file.write(json.dumps(fields).encode())
            draft.rename(self._path / _LABEL)
            for folder in (self._path, self._path.parent):
                files.sync(*resolve(folder))


class Copies:
    """Makes them. Without a `folder` they are in memory alone."""

    def __init__(self, make_service: MakeService, folder: Path | None, sync: bool) -> None:
        self._make_service, self._folder, self._sync = make_service, folder, sync
        self.server = ""  # its name, once that is known
        self._recovering: JournaledService | None = None
        self._is_stopped = False
        self._filling: dict[Copy, int] = {}
        self._lock = threading.Lock()

    def owners_on_disk(self) -> set[tuple[int, str]]:
        """Clusters' ids, and servers' names."""
        return {(label["cluster"], label["server"]) for label in self._labels().values()}

    def recover(self) -> dict[int, Copy]:
        """One that is damaged counts as missing, and its files stay until it is replaced."""
        copies = {}
        for partition, label in self._labels().items():
            try:
                copy = self._open(self._path_of(partition))
            except TableError as error:
                self._report_damage(partition, error)
                continue
            try:
                self.recover_service(copy.service)
            except TableError as error:
                copy.close()
                if isinstance(error, ServerUnavailableError):
                    raise
                self._report_damage(partition, error)
                continue
            copy.journal.native.replicate()
            if label["unflushed_in_boot"] in ("", _BOOT.read_text().strip()):
                copy.keep(label["copy"])
            else:
                copy.id, copy.is_whole, copy.may_lack_tail = label["copy"], True, True
            copies[partition] = copy
        return copies

    def recover_service(self, service: JournaledService) -> None:
        self._recovering = service
        if self._is_stopped:
            service.journal.stop()
        try:
            service.journal.recover()
        finally:
            self._recovering = None

    def stop_recovery(self) -> None:
        self._is_stopped = True
        if service := self._recovering:
            service.journal.stop()

    def begin(self, partition: int, size: int = 0) -> Copy:
        """For a primary to fill with `size` bytes, beside those that others are filling."""
        with self._lock:
            self._filling = {copy: size for copy, size in self._filling.items() if copy.is_filling}
            _native.check_room(size + sum(self._filling.values()))
            copy = self._open_empty(partition)
            self._filling[copy], copy.is_filling = size, True
        copy.journal.native.replicate()
        return copy

    def create_first(self, cluster: rb.Cluster, partition: int) -> Copy:
        """The first copy of a partition, which has no tables yet."""
        copy = self._open_empty(partition)
        copy.service.recover()
        place = {"index": partition, "count": len(cluster.plan)}
        copy.service.make("Claim", pb.Identity(cluster_id=cluster.id, complete=True, **place))
        copy.journal.native.replicate()
        copy.keep(new_copy_id())
        return copy

    def _open_empty(self, partition: int) -> Copy:
        _delete(path := self._path_of(partition))
        return self._open(path)

    def _open(self, path: Path | None) -> Copy:
        return Copy(
            self._make_service(Directory(path) if path else None), path, self._sync, self.server
        )

    def _path_of(self, partition: int) -> Path | None:
        return self._folder / f"partition-{partition}" if self._folder else None

    def _labels(self) -> dict[int, dict[str, Any]]:
        labels = {}
        for path in sorted(self._folder.iterdir()) if self._folder else ():
            if not (match := re.fullmatch(r"partition-([0-9]+)", path.name)):
                continue
            try:
                label = parse_json((path / _LABEL).read_bytes())
                labels[int(match[1])] = {
                    n: label[n] for n in ("cluster", "server", "copy", "unflushed_in_boot")
                }
            except FileNotFoundError:
                _delete(path)
            except (ValueError, KeyError, TypeError) as error:
                self._report_damage(int(match[1]), TableError(f"{path / _LABEL}: {error!r}."))
        return labels

    def _report_damage(self, partition: int, error: Exception) -> None:
        fields = {"event": "damaged", "partition": partition}
        logger.error("The copy of partition %d is of no use. %s", partition, error, extra=fields)


def new_copy_id() -> int:
    return secrets.randbits(63) + 1


def _delete(path: Path | None) -> None:
    if path and path.exists():
        (path / _LABEL).unlink(missing_ok=True)
        files.sync(*resolve(path))
        shutil.rmtree(path)
