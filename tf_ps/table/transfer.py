"""Whole rows, read from and written to a table's servers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from tf_ps import _native
from tf_ps.client.connection import PlacedTable, in_parallel
from tf_ps.client.maintenance import locked
from tf_ps.errors import TableError
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.storage import records, saved_rows, streaming
from tf_ps.storage.records import Keys, Records


def scan(
    table: PlacedTable, with_state: bool, selection: pb.Selection | None = None
) -> Iterator[Records]:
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


def write(
    table: PlacedTable,
    rows: Records,
    generation: int,
    mode: pb.WriteRowsRequest.Mode,
    with_state: bool,
    written: list[int] | None = None,
) -> None:
    """`written` gets the number of rows of each request that succeeded."""
    chunks: dict[int, list[Records]] = {}
    for server, chunk in by_server(table, rows, rows.itemsize):
        chunks.setdefault(server, []).append(chunk)

    def send(server: int) -> None:
        for chunk in chunks[server]:
            request = pb.WriteRowsRequest(
                table=table.ref(server),
                epoch=generation,
                mode=mode,
                with_state=with_state,
                with_stamps="stamps" in (rows.dtype.names or ()),
                records=chunk.tobytes(),
            )
            table.connection.call(server, "WriteRows", request)
            if written is not None:
                written.append(len(chunk))

    in_parallel(send, chunks)


def overwrite(
    table: PlacedTable,
    blocks: Iterable[Records],
    mode: pb.WriteRowsRequest.Mode,
    with_state: bool,
) -> None:
    """Writes into a table that is in use. Each request is made or refused on its own."""
    written: list[int] = []
    generation = max(info.epoch for info in table.describe())
    try:
        for block in blocks:
            write(table, block, generation, mode, with_state, written)
    except TableError as error:
        if not written:
            raise
        raise type(error)(
            f"{error} The call was made in part: {sum(written)} rows of table '{table.name}' had "
            "been written by then."
        ) from None


def note_deletions(table: PlacedTable, keys: Keys, generation: int) -> None:
    """Adds to the keys that the table's next delta deletes."""
    for server, chunk in by_server(table, keys, 8):
        request = pb.WriteRowsRequest(
            table=table.ref(server), epoch=generation, pending_deletions=chunk.tobytes()
        )
        table.connection.call(server, "WriteRows", request)


class Refill:
    """Empties a table and fills it again. Requests wait from `begin` to `finish`.

    If the block is left between them, the table refuses requests: half of its rows would be a
    silent wrong result. The caller holds the table's lock.
    """

    def __init__(self, table: PlacedTable) -> None:
        self._table = table
        self._generation: int | None = None

    @property
    def has_begun(self) -> bool:
        return self._generation is not None

    def begin(self, halvings: pb.Halvings | None = None) -> int:
        """Returns the new generation. It can be called again, to start over."""
        self._generation = self._table.next_generation()
        self._table.reset(loading=True, generation=self._generation, halvings=halvings)
        return self._generation

    def finish(self, step: int = 0, last_export: str = "", last_applied: str = "") -> None:
        notes = {"step": step, "last_export": last_export, "last_applied": last_applied}
        self._table.each(
            "EndLoad", pb.EndLoadRequest, epoch=self._generation, complete=True, **notes
        )
        self._table.transport.steps, self._generation = step, None

    def __enter__(self) -> "Refill":
        return self

    def __exit__(self, *_: object) -> None:
        def give_up(server: int) -> None:
            request = pb.EndLoadRequest(table=self._table.ref(server), epoch=self._generation)
            with suppress(TableError):
                self._table.connection.call(server, "EndLoad", request)

        if self.has_begun:
            in_parallel(give_up, range(self._table.connection.servers))


@contextmanager
def replacing_rows(table: PlacedTable) -> Iterator[int]:
    """Empties the table and gives its new generation. Requests wait until the block refills it."""
    with locked("load", table), Refill(table) as refill:
        yield refill.begin()
        refill.finish()
