"""Rows that are gathered beside a table, and that each server then shows atomically."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tf_ps.client.connection import PlacedTable
from tf_ps.client.maintenance import locked
from tf_ps.errors import TableError
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.rpc.protocol import staging_name


@contextmanager
def staging(
    table: PlacedTable, applied: str, replace: bool, halvings: pb.Halvings | None = None
) -> Iterator[tuple[PlacedTable, int]]:
    """Gives an empty table and its generation. If the block succeeds, `table` swaps its rows in.

    That is its rows, which `replace` or join the table's, its pending deletions, and its
    decay's clock, which starts at `halvings`.
    """
    connection = table.connection
    with locked("apply", table), _staging_table(table) as incoming:
        generation = 1 + max(info.epoch for info in (*table.describe(), *incoming.describe()))
        incoming.each("Reset", pb.ResetRequest, epoch=generation, halvings=halvings)
        yield incoming, generation
        fields: dict[str, Any] = {"epoch": generation, "replace": replace, "applied": applied}
        connection.each(
            "TakeRows",
            lambda i: pb.TakeRowsRequest(table=table.ref(i), source=incoming.ref(i), **fields),
        )
        table.describe()  # learns the generation


@contextmanager
def _staging_table(table: PlacedTable) -> Iterator[PlacedTable]:
    incoming = table.connection.open(staging_name(table.id), table.settings)
    try:
        # Under its own lock too: a holder that has been replaced must not touch its successor's.
        with locked("apply", incoming):
            try:
                yield incoming
            finally:
                with suppress(TableError):
                    table.connection.each("DropTable", incoming.ref)
    finally:
        table.connection.forget(incoming)
