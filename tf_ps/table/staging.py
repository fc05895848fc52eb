"""Rows that are gathered beside a table, and that each server then shows at one stroke."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tf_ps.cluster.connection import PlacedTable
from tf_ps.errors import TableError
from tf_ps.protos import tf_ps_pb2 as pb


@contextmanager
def staging(table: PlacedTable, applied: str, replace: bool) -> Iterator[tuple[PlacedTable, int]]:
    """Gives an empty table and its epoch. If the block succeeds, `table` takes what it wrote there.

    That is its rows, which `replace` or join the table's, and its pending deletions.
    """
    connection = table.connection
    # A fixed name, so that the next attempt clears what a killed one left.
    incoming = connection.open(f"incoming.{table.id:x}", table.settings)
    try:
        epoch = 1 + max(info.epoch for info in (*table.describe(), *incoming.describe()))
        incoming.each("Reset", pb.ResetRequest, epoch=epoch)
        yield incoming, epoch
        fields: dict[str, Any] = {"epoch": epoch, "replace": replace, "applied": applied}
        connection.each(
            "TakeRows",
            lambda i: pb.TakeRowsRequest(table=table.ref(i), source=incoming.ref(i), **fields),
        )
        table.describe()  # learns the epoch
    finally:
        with suppress(TableError):
            connection.each("DropTable", incoming.ref)
        connection.forget(incoming)
