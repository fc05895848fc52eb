"""Sends a partition to a server that is to have a copy, while it is in use."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing

from tf_ps import _native
from tf_ps.errors import TableError
from tf_ps.protos import replication_pb2 as rb
from tf_ps.server.replicas.context import Context
from tf_ps.server.replicas.copies import Copy

logger = logging.getLogger("tf_ps")


class Copying:
    """It ends with the snapshot. The primary then takes the new copy in, or removes it."""

    def __init__(
        self,
        context: Context,
        copy: Copy,
        backups: _native.Backups,
        name: str,
        hello: rb.Hello,
        is_wanted: Callable[[], bool],
    ) -> None:
        self.name, self.hello, self.began = name, hello, time.monotonic()
        self.progress = 0.0
        self._context, self._copy, self._backups = context, copy, backups
        self._is_wanted = is_wanted
        self._thread = threading.Thread(target=self._run, name="tf_ps_copying", daemon=True)
        self._thread.start()

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def _run(self) -> None:
        with self._context.sending:
            try:
                if self._is_wanted():
                    self._send()
            except Exception as error:
                self._backups.remove(self.name)
                if self._is_wanted():
                    partition = self.hello.partition
                    fields = {"event": "copy_failed", "partition": partition, "server": self.name}
                    logger.warning(
                        "Cannot copy partition %d to %s: %s",
                        partition,
                        self.name,
                        error,
                        exc_info=not isinstance(error, TableError),
                        extra=fields,
                    )

    def _send(self) -> None:
        hosted, counts, name = self._copy.service.hosted, self._context.counts, self.name
        infos = [table.info() for table in list(hosted.tables.values())]
        rows, size = sum(info.rows for info in infos), sum(info.row_bytes for info in infos)
        self.hello.bytes, sent = hosted.allocated_bytes(), 0
        dialled, hello = self._context.peers.dial(name), self.hello.SerializeToString()
        with (
            self._copy.journal.snapshotting(
                lambda: self._backups.begin_copy(name, dialled, hello)
            ) as snapshot,
            closing(snapshot.frames()) as frames,
        ):
            counts["copied_rows"] += rows
            partition = self.hello.partition
            fields = {"event": "copying", "partition": partition, "server": name, "rows": rows}
            logger.info("Copying partition %d to %s.", partition, name, extra=fields)
            for position, parts in frames:
                self._backups.send_snapshot(name, position, parts)
                sent += sum(map(len, parts))
                self.progress = min(sent / max(size, 1), 1)
            self._backups.end_copy(name)
