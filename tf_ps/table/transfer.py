"""Whole rows, read from and written to a table's servers."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from tf_ps import _native
from tf_ps.cluster.connection import PlacedTable, in_parallel
from tf_ps.errors import TableError
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.server import streaming
from tf_ps.storage import records, saved_rows
from tf_ps.storage.records import Keys, Records


def scan(table: PlacedTable, with_state: bool, selection: Any = None) -> Iterator[Records]:
    """Blocks of all selected rows. The caller may raise `selection.min_show` between blocks."""
    for server, info in enumerate(table.describe()):
        request = pb.ReadRowsRequest(
            table=table.ref(server),
            epoch=info.epoch,
            with_state=with_state,
            end=_native.END_OF_SCAN,
            selection=selection,
        )
        read_rows = partial(table.connection.call, server, "ReadRows")
        for block in streaming.scan(read_rows, request, table.settings):
            yield block
            if selection:
                request.selection.min_show = selection.min_show


def read(table: PlacedTable, keys: Keys, with_state: bool) -> Iterator[Records]:
    """Blocks of the rows that these keys have."""
    table.flush()
    dtype = records.record_type(table.settings, with_state)
    for server, chunk in by_server(table, np.unique(keys), dtype.itemsize):
        request = pb.ReadRowsRequest(
            table=table.ref(server), with_state=with_state, keys=chunk.tobytes()
        )
        yield np.frombuffer(table.connection.call(server, "ReadRows", request).records, dtype)


def most_shown(table: PlacedTable, count: int, selection: pb.Selection) -> Records:
    dtype = records.record_type(table.settings, False)
    return saved_rows.most_shown(scan(table, False, selection), dtype, count, selection)


def by_server(table: PlacedTable, items: Any, item_bytes: int) -> Iterator[tuple[int, Any]]:
    """Keys or records in their order, as (server, chunk) pairs that each fit a request."""
    servers, step = table.connection.servers, records.BLOCK_BYTES // item_bytes * 2
    keys = items["key"] if items.dtype.names else items
    routes = records.servers_of(keys, servers) if servers > 1 else None
    for server in range(servers):
        mine = items if routes is None else records.select(items, routes == server)
        for start in range(0, len(mine), step):
            yield server, mine[start : start + step]


def write(table: PlacedTable, rows: Records, epoch: int, mode: Any, with_state: bool) -> None:
    chunks: dict[int, list[Records]] = {}
    for server, chunk in by_server(table, rows, rows.itemsize):
        chunks.setdefault(server, []).append(chunk)

    def send(server: int) -> None:
        for chunk in chunks[server]:
            request = pb.WriteRowsRequest(
                table=table.ref(server),
                epoch=epoch,
                mode=mode,
                with_state=with_state,
                records=chunk.tobytes(),
            )
            table.connection.call(server, "WriteRows", request)

    in_parallel(send, chunks)


def note_deletions(table: PlacedTable, keys: Keys, epoch: int) -> None:
    """Adds to the keys that the table's next delta deletes."""
    for server, chunk in by_server(table, keys, 8):
        request = pb.WriteRowsRequest(
            table=table.ref(server), epoch=epoch, pending_deletions=chunk.tobytes()
        )
        table.connection.call(server, "WriteRows", request)


@contextmanager
def replacing_rows(table: PlacedTable, **ending: Any) -> Iterator[int]:
    """Empties the table and gives its new epoch. Requests wait until the block has refilled it.

    If the block fails, the table refuses requests: half of its rows would be a silent wrong result.
    """
    epoch = table.reset(loading=True)
    try:
        yield epoch
    except BaseException:
        with suppress(TableError):
            table.each("EndLoad", pb.EndLoadRequest, epoch=epoch, complete=False)
        raise
    table.each("EndLoad", pb.EndLoadRequest, epoch=epoch, complete=True, **ending)
    table.transport.steps = ending.get("step", 0)
