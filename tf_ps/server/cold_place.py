"""Where the rows of a process's tables go when they leave its memory."""

import os
from dataclasses import dataclass

from tf_ps import _native
from tf_ps.config.tiering import Tiering


@dataclass(frozen=True)
class ColdPlace:
    durable_directory: str | None = None  # under a data directory, whose snapshots name its files
    follows_tables: bool = False  # no client chooses where a server writes

    def configure(self, table: _native.Table, tiering: Tiering | None, servers: int) -> None:
        share = None if tiering is None else tiering.memory_bytes // servers
        # Not /tmp, which is often in memory itself.
        directory = self.durable_directory or os.environ.get("TMPDIR") or "/var/tmp"
        if self.follows_tables and tiering and tiering.directory:
            directory = os.fspath(tiering.directory)
            _check_writable(directory)
        table.set_tiering(share, os.fsencode(directory), self.durable_directory is not None)


def _check_writable(directory: str) -> None:
    try:
        os.makedirs(directory, exist_ok=True)
    except OSError as error:
        raise OSError(f"Cannot keep rows in {directory}: {error.strerror}.") from None
    if not os.access(directory, os.W_OK | os.X_OK):
        raise OSError(f"Cannot keep rows in {directory}: it may not be written to.")
