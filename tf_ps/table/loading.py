"""Reads checkpoints and serving exports into a table. All is verified before a row changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tf_ps.cluster.connection import PlacedTable, in_parallel
from tf_ps.errors import TableError
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.storage import files, paddle, parts, records
from tf_ps.storage.folder import Folder
from tf_ps.storage.manifest import File, Manifest
from tf_ps.table import transfer
from tf_ps.table.saving import parts_at_once, servers_reach
from tf_ps.table.staging import staging

RESTORE, MERGE = pb.WriteRowsRequest.RESTORE, pb.WriteRowsRequest.MERGE


def load(table: PlacedTable, folder: Folder, weights_only: bool) -> None:
    manifest = folder.manifest()
    if manifest.kind == "delta" or (manifest.kind != "checkpoint" and not weights_only):
        raise TableError(
            f"{folder.path} is a {manifest.kind} export for serving, not a checkpoint. Use `apply`."
        )
    source = _Source(table, folder, manifest, with_state=not weights_only)
    ending: dict[str, Any] = {}
    if not weights_only:
        ending = {name: getattr(manifest, name) for name in ("step", "last_export", "last_applied")}
    with transfer.replacing_rows(table, **ending) as epoch:
        source.write_rows(epoch, RESTORE)
        transfer.note_deletions(table, source.deletions, epoch)


@contextmanager
def applying(table: PlacedTable, folder: Folder, side_by_side: bool) -> Iterator[None]:
    """Reads an export before the block, and shows it after. Nested, several show in a moment."""
    manifest = folder.manifest()
    if manifest.kind == "checkpoint":
        raise TableError(f"{folder.path} is a checkpoint, not a serving export. Use `load`.")
    is_delta = manifest.kind == "delta"
    if is_delta:
        _check_turn(table, folder, manifest)
    elif not side_by_side:
        source = _Source(table, folder, manifest, with_state=False)
        with transfer.replacing_rows(table, last_applied=manifest.id) as epoch:
            source.write_rows(epoch, RESTORE)
        yield
        return
    source = _Source(table, folder, manifest, with_state=False)
    with staging(table, manifest.id, replace=not is_delta) as (incoming, epoch):
        source.write_rows(epoch, MERGE if is_delta else RESTORE, into=incoming)
        transfer.note_deletions(incoming, source.deletions, epoch)
        yield


def _check_turn(table: PlacedTable, folder: Folder, manifest: Manifest) -> None:
    applied = {info.last_applied for info in table.describe()}
    # Both ids at once mean that applying this delta was cut short. Applying it again is harmless.
    if manifest.parent not in applied or applied - {manifest.parent, manifest.id}:
        state = "this very delta" if applied == {manifest.id} else f"export {max(applied)}"
        raise TableError(
            f"The delta {folder.path} follows export {manifest.parent}, but table '{table.name}' "
            f"last took {state if any(applied) else 'no base'}. Apply the base and then every "
            "delta, once each and in order."
        )


def load_paddle(table: PlacedTable, saved: paddle.SavedTable) -> None:
    for _ in saved.blocks():  # a first reading, so that a bad line changes nothing
        pass
    with transfer.replacing_rows(table) as epoch:
        for block in saved.blocks():
            transfer.write(table, block, epoch, RESTORE, saved.with_state)


class _Source:
    """A saved table that has been checked against the table that it is to go into."""

    def __init__(self, table: PlacedTable, folder: Folder, manifest: Manifest, with_state: bool):
        self._table, self._folder, self._with_state = table, folder, with_state
        needed = () if with_state else ("dim", "wide")
        if difference := manifest.settings.schema_difference(table.settings, needed):
            same_width = not manifest.settings.schema_difference(table.settings, ("dim", "wide"))
            raise ValueError(
                f"{folder.path} has another schema than table '{table.name}': its {difference}."
                + " Pass weights_only=True for a warm start." * same_width
            )
        if manifest.kind != "delta":  # its base has said so
            table.settings.warn_if_hiding(manifest.settings, table.name)
        self._on_servers = servers_reach(table, folder)
        servers = table.connection.servers
        self._reads: list[tuple[File, int]] = [
            (file, server)
            for file in manifest.parts
            for server in (range(servers) if self._on_servers else [0])
            if not self._on_servers or file.overlaps(server, servers)
        ]
        self._threads = parts_at_once(table, self._on_servers)
        in_parallel(self._verify, self._reads, self._threads)

        self.deletions = np.zeros(0, np.uint64)
        if (file := manifest.deletions) and (with_state or manifest.kind == "delta"):
            files.verify(folder.file(file.name), file.bytes, file.sha256, folder.options)
            self.deletions = records.unpack_keys(files.read(folder.file(file.name), folder.options))

    def write_rows(self, epoch: int, mode: Any, into: PlacedTable | None = None) -> None:
        table, with_state = into or self._table, self._with_state

        def write(read: tuple[File, int]) -> None:
            request = self._request(table, *read, epoch=epoch, mode=mode)
            if self._on_servers:
                table.connection.call(read[1], "LoadPart", request)
                return
            path, options = request.part.path, self._folder.options
            for block in parts.read(path, table.settings, with_state, options):
                transfer.write(table, block, epoch, mode, with_state)

        in_parallel(write, self._reads, self._threads)

    def _verify(self, read: tuple[File, int]) -> None:
        request = self._request(self._table, *read)
        if self._on_servers:
            self._table.connection.call(read[1], "VerifyPart", request)
        else:
            parts.verify(request.part, self._table.settings, self._with_state, self._folder.options)

    def _request(
        self, table: PlacedTable, file: File, server: int, **fields: Any
    ) -> pb.PartRequest:
        ref, path = table.ref(server), self._folder.file(file.name)
        return pb.PartRequest(
            write=pb.WriteRowsRequest(table=ref, with_state=self._with_state, **fields),
            part=pb.Part(path=path, rows=file.rows, bytes=file.bytes, sha256=file.sha256),
        )
