"""Tables in this process."""

import time
import weakref
from typing import Any

from google.protobuf.message import Message

from tf_ps import _native
from tf_ps.client.connection import Connection, PlacedTable, new_id
from tf_ps.config.table_settings import TableSettings
from tf_ps.errors import ServerUnavailableError, TableError
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.server.cold_place import ColdPlace
from tf_ps.server.service import Service


class EmbeddedConnection(Connection):
    """Here a table owns its rows: a name can be used again, and rows go with their last handle."""

    def __init__(self) -> None:
        self._service = Service()
        self._service.hosted.identity = pb.Identity(cluster_id=new_id(), count=1, complete=True)
        self._service.hosted.cold_place = ColdPlace(follows_tables=True)
        self._placed: weakref.WeakValueDictionary[int, PlacedTable] = weakref.WeakValueDictionary()

    def call(self, server: int, method: str, request: Message) -> Any:
        while True:
            try:
                return self._service.call(method, request)
            except ServerUnavailableError:  # another thread is loading the table
                if method != "DescribeTable":
                    raise
                time.sleep(0.002)

    def open(self, name: str, settings: TableSettings | None) -> PlacedTable:
        if settings is None:
            raise TableError(
                f"Cannot attach to '{name}' by name: no servers are connected. Call "
                "tf_ps.connect(...) first."
            )
        hosted = self._service.hosted
        table = hosted.add(new_id(), name, settings)
        placed = PlacedTable(self, table.info(), _native.Transport.embedded(table.native))
        weakref.finalize(placed, hosted.drop, table.id).atexit = False
        self._placed[table.id] = placed
        return placed

    def tables(self) -> list[PlacedTable]:
        hosted = self._service.hosted.tables
        return [table for table in self._placed.values() if table.id in hosted]

    def identity(self, server: int) -> pb.Identity:
        return self._service.hosted.identity

    def serving_transport(self, rows_id: int, name: str, width: int) -> _native.Transport:
        return self._service.serving.rows[rows_id].transport()

    def after_flush(self, table: PlacedTable) -> None:
        self._service.hosted[table.ref(0)].report_evictions()

    def flush(self) -> None:
        for table in self.tables():
            table.flush()

    def close(self) -> None:
        self.flush()
