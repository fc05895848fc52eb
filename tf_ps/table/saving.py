"""Writes a table's checkpoints and serving exports."""

import itertools
import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from tf_ps import _native
from tf_ps.client.connection import PlacedTable, in_parallel
from tf_ps.client.maintenance import locked
from tf_ps.config.checks import integer, number
from tf_ps.config.table_settings import TableSettings, check_name
from tf_ps.errors import PrimaryChangedError, TableError
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.storage import files, paddle, parts, records, streaming
from tf_ps.storage.folder import Folder
from tf_ps.storage.manifest import File, Halvings, Manifest
from tf_ps.storage.records import Records
from tf_ps.table import transfer
from tf_ps.table.handle import Handle

_PART_BYTES = 256 << 20
_MOST_RESTARTS = 20  # of one part
_PARTS_AT_ONCE = 2  # for each process that does the work; each holds a few blocks


def servers_reach(table: PlacedTable, folder: Folder) -> bool:
    answers = table.connection.each("CanReach", lambda _: pb.CanReachRequest(path=folder.path))
    return all(answer.reachable for answer in answers)


def parts_at_once(table: PlacedTable, on_servers: bool) -> int:
    return _PARTS_AT_ONCE * (len(table.connection.processes()) if on_servers else 1)


def live_rows(min_score: float, max_unseen_days: int | None, **fields: Any) -> pb.Selection:
    days = 2**32 - 1 if max_unseen_days is None else max_unseen_days
    return pb.Selection(
        min_score=number("min_score", min_score),
        max_unseen_days=integer("max_unseen_days", days, 0, 2**32 - 1),
        **fields,
    )


def save_checkpoint(source: Handle, folder: Folder, chosen_id: str = "") -> None:
    table = source.placed
    with locked("save", table):
        infos = source.describe()  # first, so that a table that has gone leaves no empty folder
        with folder.saving(table.name, "checkpoint", save_id=chosen_id) as save_id:
            written, _, halvings = _write_parts(source, folder, save_id, infos, pb.Selection())
            manifest = Manifest(
                "checkpoint",
                save_id,
                table.name,
                source.settings,
                parts=written,
                deletions=write_deletions(folder, save_id, _read_deletions(table, "")),
                step=max(table.transport.steps, *(info.step for info in infos)),
                last_export=common_id(info.last_export for info in infos),
                last_applied=common_id(info.last_applied for info in infos),
                halvings=halvings,
            )
            folder.commit(manifest)


def publish(source: Handle, folder: Folder, selection: pb.Selection, chosen_id: str = "") -> None:
    """Writes a base or a delta, and only then lets the table note what serving has."""
    if selection.min_score or selection.min_delta_score:
        source.settings.check_counts("`min_score` or `min_delta_score`")
    with locked("export", source.placed):
        _publish(source, folder, selection, chosen_id)


def _publish(source: Handle, folder: Folder, selection: pb.Selection, chosen_id: str) -> None:
    table, infos, settings = source.placed, source.describe(), source.settings
    kind = "delta" if selection.kind == pb.Selection.DELTA else "base"
    parent = common_id(info.last_export for info in infos) if kind == "delta" else ""
    if kind == "delta" and not parent:
        raise TableError(f"Table '{table.name}' has no base for a delta to follow. Save one first.")
    with folder.saving(table.name, kind, parent, chosen_id) as save_id:
        selection.export_id = save_id
        table.each("BeginExport", pb.ExportRequest, id=save_id)
        written, withdrawn, halvings = _write_parts(source, folder, save_id, infos, selection)
        gone = withdrawn + _read_deletions(table, save_id) if kind == "delta" else b""
        deletions = write_deletions(folder, save_id, gone)
        manifest = Manifest(
            kind,
            save_id,
            table.name,
            settings,
            parts=written,
            deletions=deletions,
            parent=parent,
            halvings=halvings,
        )
        folder.commit(manifest)
    table.each("CommitExport", pb.ExportRequest, id=save_id)


def save_hot(source: Handle, folder: Folder, count: int) -> None:
    with locked("export", source.placed):
        source.describe()  # for the policy
        live = live_rows(0, None, kind=pb.Selection.LIVE)
        rows = transfer.most_shown(source.placed, count, live)
        step = records.BLOCK_BYTES // rows.itemsize
        blocks = (rows[start : start + step] for start in range(0, len(rows), step))
        save_blocks(folder, "hot", source.placed.name, source.settings, blocks)


def convert_paddle(
    source: str,
    path: str,
    options: files.StorageOptions,
    *,
    name: str,
    dim: int,
    rule: str,
    wide_rule: str | None,
    accessor: str | None,
    padding_id: int | None,
) -> None:
    """Makes a checkpoint of PaddlePaddle's sparse table, a block at a time."""
    settings = paddle.settings_for(dim, rule, wide_rule or rule, padding_id)
    saved = paddle.SavedTable(source, settings, rule, wide_rule, options, accessor)
    save_blocks(Folder(path, options), "checkpoint", check_name(name), settings, saved.blocks())


def save_blocks(
    folder: Folder, kind: str, name: str, settings: TableSettings, blocks: Iterable[Records]
) -> None:
    """Saves rows that are at hand, as one part."""
    with folder.saving(name, kind) as save_id:
        file_name, with_state = part_name(save_id, 0), kind == "checkpoint"
        part = parts.write(folder.draft(file_name), blocks, settings, with_state, folder.options)
        file = File(file_name, part.rows, part.bytes, part.sha256)
        folder.commit(Manifest(kind, save_id, name, settings, parts=[file]))


def common_id(ids: Iterable[str]) -> str:
    """Servers differ if an export's commit reached only some. The chain then starts anew."""
    distinct = set(ids)
    return distinct.pop() if len(distinct) == 1 else ""


def part_name(save_id: str, number: int) -> str:
    return f"part-{save_id}-{number:05d}.parquet"


def _write_parts(
    source: Handle,
    folder: Folder,
    save_id: str,
    infos: list[pb.TableInfo],
    selection: pb.Selection,
) -> tuple[list[File], bytes, Halvings | None]:
    """Returns the parts, the keys that a delta withdraws, and the clock of the parts' stamps."""
    table = source.placed
    with_stamps = source.settings.has_dense_decay or any(i.HasField("halvings") for i in infos)
    connection, on_servers = table.connection, servers_reach(table, folder)
    count = math.ceil(max(info.row_bytes for info in infos) / _PART_BYTES) or 1
    spare_numbers = itertools.count(count * connection.servers)

    def write_on_server(scan: pb.ReadRowsRequest, number: int) -> tuple[str, pb.SavePartResponse]:
        """Each attempt has a file of its own, which a deposed primary cannot write over."""
        given_up: list[str] = []
        while True:
            name = part_name(save_id, next(spare_numbers) if given_up else number)
            request = pb.SavePartRequest(scan=scan, path=folder.draft(name))
            try:
                saved = connection.call(scan.table.server, "SavePart", request)
            except PrimaryChangedError:
                if len(given_up) == _MOST_RESTARTS:
                    raise
                given_up.append(name)
            else:
                folder.discard_drafts(given_up)
                return name, saved

    def write(number: int) -> tuple[File, bytes]:
        # Neighbouring numbers are on different servers, so that all are busy at once.
        piece, server = divmod(number, connection.servers)
        scan = pb.ReadRowsRequest(
            table=table.ref(server),
            epoch=infos[server].epoch,
            with_state=selection.kind == pb.Selection.ALL,
            with_stamps=with_stamps,
            cursor=_native.END_OF_SCAN * piece // count,
            end=_native.END_OF_SCAN * (piece + 1) // count,
            selection=selection,
        )
        if on_servers:
            name, saved = write_on_server(scan, number)
        else:
            name = part_name(save_id, number)
            request = pb.SavePartRequest(scan=scan, path=folder.draft(name))
            read_rows = partial(connection.call, server, "ReadRows")
            saved = streaming.save_part(read_rows, request, table.settings, folder.options)
        part = saved.part
        file = File(name, part.rows, part.bytes, part.sha256, server, connection.servers)
        return file, saved.withdrawn

    done = in_parallel(write, range(count * connection.servers), parts_at_once(table, on_servers))
    halvings = _halvings(table) if with_stamps else None
    return [file for file, _ in done], b"".join(withdrawn for _, withdrawn in done), halvings


def _halvings(table: PlacedTable) -> Halvings:
    """Read after the rows, it is behind none of their stamps, however training has gone on."""
    clocks = [info.halvings for info in table.describe()]
    return Halvings(max(clock.wide for clock in clocks), max(clock.vector for clock in clocks))


def _read_deletions(table: PlacedTable, export_id: str) -> bytes:
    pages = []
    for server in range(table.connection.servers):
        request = pb.ReadDeletionsRequest(table=table.ref(server), export_id=export_id)
        while page := table.connection.call(server, "ReadDeletions", request).keys:
            pages.append(page)
            request.offset += len(page) // 8
    return b"".join(pages)


def write_deletions(folder: Folder, save_id: str, packed: bytes) -> File | None:
    if not packed:
        return None
    name, keys = f"_deleted-{save_id}.keys", np.unique(records.unpack_keys(packed))
    with files.create(folder.draft(name), folder.options) as file:
        file.write(keys.tobytes())
    return File(name, len(keys), file.size, file.sha256)
