"""Divides the rows of a server without etcd into partitions.

Its equal range of the keys' hashes is exactly some whole partitions, so no row leaves the machine.
"""

import secrets

import numpy as np

from tf_ps import _native
from tf_ps.errors import TableError
from tf_ps.protos import journal_pb2 as jb
from tf_ps.protos import replication_pb2 as rb
from tf_ps.server.hosted import Hosted, HostedTable
from tf_ps.server.replicas.copies import Copies, Copy
from tf_ps.storage import records

_ALL_ROWS = _native.Selection(0, 0, 0, 0, 0)
_RESTORE = 0


def partitions_to_adopt(old: Hosted, found: rb.ClusterMap, name: str) -> range:
    cluster, place = found.cluster, old.identity
    share = len(cluster.plan) // place.count
    partitions = range(place.index * share, (place.index + 1) * share)
    is_expected = cluster.id == place.cluster_id and cluster.adopted[place.index :][:1] == [name]
    if not is_expected or any(partition in found.groups for partition in partitions):
        raise TableError(
            "This server's --data-dir has rows from a cluster without etcd, which the cluster in "
            "etcd is not waiting for. Give it an empty --data-dir, or another name after --etcd."
        )
    return partitions


def adopt(old: Hosted, cluster: rb.Cluster, partitions: range, maker: Copies) -> dict[int, Copy]:
    """`old` has no journal any more, and loses its rows as they are taken."""
    copies = {partition: maker.create_first(cluster, partition) for partition in partitions}
    for table in list(old.tables.values()):
        parts = {
            partition: copy.service.hosted.add(table.id, table.name, table.settings)
            for partition, copy in copies.items()
        }
        _divide(table, parts, len(cluster.plan))
        old.drop(table.id)
    for copy in copies.values():
        copy.journal.purge()  # a snapshot, since none of that was journaled
    return copies


def _divide(table: HostedTable, parts: dict[int, HostedTable], count: int) -> None:
    info, is_ready = table.info(), _native.Replayable(table.native).state == jb.Table.READY
    for part in parts.values():
        # In the order of an index of the same salt, the rows would pile up at one end of it.
        clock = info.halvings.wide, info.halvings.vector
        _native.Replayable(part.native).start(info.epoch, secrets.randbits(64), *clock)
        part.complete = table.complete
        part.last_export, part.last_applied = table.last_export, table.last_applied
    if is_ready:
        _move_rows(table, parts, count)
    for part in parts.values():
        part.native.end_load(is_ready, info.step)


def _move_rows(table: HostedTable, parts: dict[int, HostedTable], count: int) -> None:
    deletions = records.unpack_keys(table.native.pending_deletions())
    routes = records.servers_of(deletions, count)
    for partition, part in parts.items():
        part.native.add_pending_deletions(deletions[routes == partition])
    info, cursor = table.info(), 0
    extras = True, info.HasField("halvings")
    while cursor < _native.END_OF_SCAN:
        span = info.epoch, cursor, _native.END_OF_SCAN
        block, cursor, _ = table.native.scan(*span, records.BLOCK_BYTES, *extras, _ALL_ROWS)
        rows = np.frombuffer(block, records.record_type(table.settings, *extras))
        keys = np.ascontiguousarray(rows["key"])
        table.native.erase(keys)
        routes = records.servers_of(keys, count)
        for partition, part in parts.items():
            share = records.select(rows, routes == partition)
            part.native.write(info.epoch, share.tobytes(), *extras, _RESTORE)
