"""Takes keys out of a table, live or saved."""

import logging
from dataclasses import replace

import numpy as np
import pyarrow as pa

from tf_ps.client.connection import PlacedTable
from tf_ps.client.maintenance import locked
from tf_ps.errors import TableError
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.storage import files, parts, records
from tf_ps.storage.folder import Folder
from tf_ps.storage.manifest import File, Manifest
from tf_ps.storage.records import Keys
from tf_ps.storage.saved_rows import SavedRows
from tf_ps.table import saving, transfer

logger = logging.getLogger("tf_ps")


def remove(table: PlacedTable, keys: Keys) -> int:
    """Returns the number of rows that went."""
    removed = 0
    with locked("removal", table):
        table.flush()  # or a push that is still queued would make the row again
        for server, chunk in transfer.by_server(table, keys.reshape(-1), keys.itemsize):
            request = pb.EraseRowsRequest(table=table.ref(server), keys=chunk.tobytes())
            removed += table.connection.call(server, "EraseRows", request).count
    return removed


def remove_saved(folder: Folder, keys: Keys) -> int:
    """Rewrites a save without these rows, a block at a time, and returns how many went.

    It keeps its id, and so its place in a chain of deltas or in an online job.
    """
    saved = SavedRows(folder)
    # A removal that was killed may have left the old parts, which only a new save deletes.
    if not len(saved.rows(keys)) and not folder.leftovers():
        return 0
    old = saved.manifest
    with folder.saving(old.table, old.kind, old.parent, old.id):
        if folder.manifest() != old:
            raise TableError(f"{folder.path} was saved again meanwhile. Remove the keys again.")
        deletions = [_read_deletions(folder, old)]
        written = [
            _rewrite_part(folder, old, number, keys, deletions) for number in range(len(old.parts))
        ]
        listed = saving.write_deletions(folder, old.id, b"".join(deletions))
        folder.commit(new := replace(old, parts=written, deletions=listed))
    if left := folder.leftovers():
        logger.warning(
            "%s is from another save, and may still hold the rows.", folder.file(left[0])
        )
    return old.rows - new.rows


def _read_deletions(folder: Folder, manifest: Manifest) -> bytes:
    if not (file := manifest.deletions):
        return b""
    files.verify(folder.file(file.name), file.bytes, file.sha256, folder.options)
    return files.read(folder.file(file.name), folder.options)


def _rewrite_part(
    folder: Folder, manifest: Manifest, number: int, keys: Keys, deletions: list[bytes]
) -> File:
    """Adds to `deletions` the removed keys that serving may have."""

    def without_keys(rows: pa.Table) -> pa.Table:
        present = rows["key"].to_numpy()
        goes = np.isin(present, keys)
        if manifest.kind == "checkpoint":
            is_served = rows["marks"].to_numpy() & records.PUBLISHED > 0
            deletions.append(present[goes & is_served].tobytes())
        elif manifest.kind == "delta":  # or serving would keep the row of an earlier export
            deletions.append(present[goes].tobytes())
        return rows.filter(~goes)

    old, name = manifest.parts[number], saving.part_name(manifest.id, number)
    new = parts.rewrite(folder.file(old.name), folder.draft(name), without_keys, folder.options)
    return replace(old, name=name, rows=new.rows, bytes=new.bytes, sha256=new.sha256)
