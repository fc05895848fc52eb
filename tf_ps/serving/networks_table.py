"""A release's networks and dense weights, kept on the serving cluster beside its tables.

A serving process then needs nothing but the servers. The files are one archive, in the rows of an
ordinary table, 16 bits to a float so that every value is finite and exact.
"""

import io
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from tf_ps.client.cluster import Cluster
from tf_ps.errors import TableError
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.storage import records
from tf_ps.table import transfer
from tf_ps.table.staging import staging
from tf_ps.table.table import Table, placed_of, settings_of

NAME = "online.networks"
_WIDTH = 4096
_ATTEMPTS, _PAUSE_SECONDS = 100, 0.05


def create(cluster: Cluster) -> Table:
    return Table(NAME, _WIDTH, optimizer="sgd", padding_id=None, read_only=True, cluster=cluster)


def version(table: Table) -> str:
    """Empty if there is none, or while the servers differ."""
    applied = {info.last_applied for info in placed_of(table).describe()}
    return applied.pop() if len(applied) == 1 else ""


@contextmanager
def replacing(table: Table, new_version: str, files: Mapping[str, bytes]) -> Iterator[None]:
    """Sends the files before the block, and shows them after."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    # An archive is read from its end, so the padding goes in front.
    padded = bytes(-packed.tell() % (2 * _WIDTH)) + packed.getvalue()
    values = np.frombuffer(padded, "<u2").reshape(-1, _WIDTH)
    rows = np.zeros(len(values), records.record_type(settings_of(table), False))
    rows["key"], rows["stage"], rows["weights"] = np.arange(len(rows)), records.STAGE_FULL, values
    with staging(placed_of(table), new_version, replace=True) as (incoming, generation):
        transfer.write(incoming, rows, generation, pb.WriteRowsRequest.RESTORE, with_state=False)
        yield


def read(table: Table) -> tuple[str, dict[str, bytes]]:
    """The version and the files, all of one release however many servers hold them."""
    for _ in range(_ATTEMPTS):
        if found := version(table):
            rows = table.lookup(np.arange(len(table)))
            if version(table) == found:
                with zipfile.ZipFile(io.BytesIO(rows.astype("<u2").tobytes())) as archive:
                    return found, {name: archive.read(name) for name in archive.namelist()}
        time.sleep(_PAUSE_SECONDS)
    raise TableError("These servers hold no whole release yet. Check that `tf-ps follow` runs.")
