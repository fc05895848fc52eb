"""Reads checkpoints and serving exports into a table. All is verified before a row changes."""

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

from tf_ps.client.connection import PlacedTable, in_parallel
from tf_ps.client.maintenance import locked
from tf_ps.errors import ServerUnavailableError, TableError
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.rpc.protocol import DECAY_SINCE
from tf_ps.storage import files, paddle, parts, records
from tf_ps.storage.folder import Folder
from tf_ps.storage.manifest import File, Manifest
from tf_ps.table import transfer
from tf_ps.table.saving import parts_at_once, servers_reach
from tf_ps.table.staging import staging

logger = logging.getLogger("tf_ps")

RESTORE = pb.WriteRowsRequest.RESTORE
_MOST_READINGS = 10


def load(table: PlacedTable, folder: Folder, weights_only: bool) -> None:
    def read(manifest: Manifest) -> None:
        if manifest.kind == "delta" or (manifest.kind != "checkpoint" and not weights_only):
            raise TableError(
                f"{folder.path} is a {manifest.kind} export for serving, not a checkpoint. Use "
                "`apply`."
            )
        source = _Source(table, folder, manifest, not weights_only, goes_on=not weights_only)
        source.write(table, refill.begin(source.halvings))
        if weights_only:
            refill.finish()
        else:
            refill.finish(manifest.step, manifest.last_export, manifest.last_applied)

    with locked("load", table), transfer.Refill(table) as refill:
        _read_newest(folder, read, refill)


@contextmanager
def applying(table: PlacedTable, folder: Folder, side_by_side: bool) -> Iterator[None]:
    """Reads an export before the block, and shows it after. Nested, several show in a moment."""

    def read(manifest: Manifest) -> None:
        if manifest.kind == "checkpoint":
            raise TableError(f"{folder.path} is a checkpoint, not a serving export. Use `load`.")
        if is_delta := manifest.kind == "delta":
            _check_order(table, folder, manifest)
        source = _Source(table, folder, manifest, with_state=False, goes_on=True)
        if not (is_delta or side_by_side):
            source.write(table, refill.begin(source.halvings))
            refill.finish(last_applied=manifest.id)
            return
        with ExitStack() as attempt:
            incoming = staging(table, manifest.id, not is_delta, source.halvings)
            source.write(*attempt.enter_context(incoming))
            showing.push(attempt.pop_all())

    with locked("apply", table), transfer.Refill(table) as refill, ExitStack() as showing:
        _read_newest(folder, read, refill)
        yield


def _read_newest(folder: Folder, read: Callable[[Manifest], None], refill: transfer.Refill) -> None:
    """On a store without locks, a save may delete the parts being read. Its own are read then."""
    for reading in itertools.count(1):
        with folder.reading() as manifest:
            try:
                return read(manifest)
            except (TableError, OSError, ValueError) as error:
                if isinstance(error, ServerUnavailableError) or not _is_replaced(folder, manifest):
                    raise
        # With the old rows gone, giving up would leave the table without any.
        if reading >= _MOST_READINGS and not refill.has_begun:
            raise TableError(
                f"{folder.path} was saved again during each of {reading} attempts to read it, so "
                "no row was changed. Save less often, or to a new folder each time."
            )
        logger.warning("%s was saved again while it was being read. Starting over.", folder.path)


def _is_replaced(folder: Folder, manifest: Manifest) -> bool:
    with suppress(TableError, OSError):
        return folder.manifest() != manifest
    return False


def _check_order(table: PlacedTable, folder: Folder, manifest: Manifest) -> None:
    applied = {info.last_applied for info in table.describe()}
    # Both ids at once mean that applying this delta was cut short. Applying it again is harmless.
    if manifest.parent not in applied or applied - {manifest.parent, manifest.id}:
        state = "this very delta" if applied == {manifest.id} else f"export {max(applied)}"
        raise TableError(
            f"The delta {folder.path} follows export {manifest.parent}, but table '{table.name}' "
            f"last took {state if any(applied) else 'no base'}. Apply the base and then every "
            "delta, once each and in order."
        )


def _check_servers_decay(table: PlacedTable, folder: Folder) -> None:
    """Older servers would ignore the clock, and serve rows that no longer decay."""
    identities = table.connection.each("Identify", lambda _: pb.Empty())
    if old := [each.index for each in identities if each.protocol < DECAY_SINCE]:
        raise TableError(
            f"{folder.path} is of a table with `dense_decay`, which server {old[0]} does not "
            "know. Upgrade tf_ps there."
        )


def load_paddle(table: PlacedTable, saved: paddle.SavedTable) -> None:
    for _ in saved.blocks():  # a first reading, so that a bad line changes nothing
        pass
    with transfer.replacing_rows(table) as generation:
        for block in saved.blocks():
            transfer.write(table, block, generation, RESTORE, saved.with_state)


class _Source:
    """A saved table that has been checked against the table that it is to go into.

    If it `goes_on`, its decay does so from the saved clock. Otherwise that starts afresh.
    """

    def __init__(
        self,
        table: PlacedTable,
        folder: Folder,
        manifest: Manifest,
        with_state: bool,
        goes_on: bool,
    ):
        clock = manifest.halvings if goes_on else None
        self.halvings = pb.Halvings(wide=clock.wide, vector=clock.vector) if clock else None
        self._with_stamps = clock is not None
        if clock:
            _check_servers_decay(table, folder)
        self._table, self._folder, self._with_state = table, folder, with_state
        needed = () if with_state else ("dim", "wide")
        if difference := manifest.settings.schema_difference(table.settings, needed):
            same_width = not manifest.settings.schema_difference(table.settings, ("dim", "wide"))
            raise ValueError(
                f"{folder.path} has another schema than table '{table.name}': its {difference}."
                + " For a warm start, use `Table.load(path, weights_only=True)`." * same_width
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

        self._deletions = np.zeros(0, np.uint64)
        if (file := manifest.deletions) and (with_state or manifest.kind == "delta"):
            files.verify(folder.file(file.name), file.bytes, file.sha256, folder.options)
            packed = files.read(folder.file(file.name), folder.options)
            self._deletions = records.unpack_keys(packed)

    def write(self, table: PlacedTable, generation: int) -> None:
        """Into an empty table: the one that it was checked against, or that one's staging table."""
        with_state = self._with_state

        def write(read: tuple[File, int]) -> None:
            request = self._request(table, *read, generation)
            if self._on_servers:
                table.connection.call(read[1], "LoadPart", request)
                return
            path, options = request.part.path, self._folder.options
            for block in parts.read(path, table.settings, with_state, options, self._with_stamps):
                transfer.write(table, block, generation, RESTORE, with_state)

        in_parallel(write, self._reads, self._threads)
        transfer.note_deletions(table, self._deletions, generation)

    def _verify(self, read: tuple[File, int]) -> None:
        request = self._request(self._table, *read)
        if self._on_servers:
            self._table.connection.call(read[1], "VerifyPart", request)
        else:
            settings, options = self._table.settings, self._folder.options
            parts.verify(request.part, settings, self._with_state, options, self._with_stamps)

    def _request(
        self, table: PlacedTable, file: File, server: int, generation: int = 0
    ) -> pb.PartRequest:
        ref, path = table.ref(server), self._folder.file(file.name)
        return pb.PartRequest(
            write=pb.WriteRowsRequest(
                table=ref,
                epoch=generation,
                mode=RESTORE,
                with_state=self._with_state,
                with_stamps=self._with_stamps,
            ),
            part=pb.Part(path=path, rows=file.rows, bytes=file.bytes, sha256=file.sha256),
        )
