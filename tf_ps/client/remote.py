"""Tables on servers."""

import json
import logging
import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from google.protobuf.message import Message

from tf_ps import _native
from tf_ps.client import identity
from tf_ps.client.connection import Connection, PlacedTable, in_parallel, new_id
from tf_ps.client.credentials import Credentials
from tf_ps.client.rpc_thread import RpcThreads
from tf_ps.config.table_settings import TableSettings
from tf_ps.errors import TableError
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.rpc.addresses import split_address

logger = logging.getLogger("tf_ps")


class RemoteConnection(Connection):
    def __init__(self, addresses: Sequence[str], timeout: float, credentials: Credentials) -> None:
        self.addresses, self.servers = tuple(addresses), len(addresses)
        self.has_tls = credentials.authorities is not None
        if not addresses:
            raise ValueError('Name at least one server, as in "host:port,host:port".')
        if len({split_address(address) for address in addresses}) < len(addresses):
            raise ValueError(f"A server is listed twice in {','.join(addresses)}.")
        self._rpc_threads = RpcThreads(addresses, timeout, credentials)
        self._peers = self._rpc_threads.peers
        self._placed: dict[int, PlacedTable] = {}
        self._lock = threading.Lock()
        self._process, self._closed = os.getpid(), False
        try:
            self.cluster_id = identity.establish(self._peers)
        except BaseException:
            self._rpc_threads.close()
            raise

    def call(self, server: int, method: str, request: Message) -> Any:
        self._rpc_threads.channel.check_process()
        if self._closed:
            raise TableError("The connection to the table servers is closed.")
        return self._peers[server].call(method, request)

    def open(self, name: str, settings: TableSettings | None) -> PlacedTable:
        def open_on(server: int, table_id: int, create: bool, text: str) -> pb.TableInfo:
            request = pb.OpenTableRequest(
                identity=self.identity(server),
                name=name,
                create=create,
                id=table_id,
                settings=text,
            )
            return self.call(server, "OpenTable", request)

        first = open_on(0, new_id(), True, json.dumps(settings.to_json()) if settings else "")
        infos = [
            first,
            *in_parallel(
                lambda server: open_on(server, first.id, not first.complete, first.settings),
                range(1, self.servers),
            ),
        ]
        if any(info.id != first.id for info in infos):
            raise TableError(f"Table '{name}' was dropped on some servers only. Drop it again.")
        table = self._place(first)
        if not first.complete:
            for server in reversed(range(self.servers)):
                self.call(server, "SetPolicy", pb.SetPolicyRequest(table=table.ref(server)))
        table.settings = TableSettings.from_json(json.loads(first.settings))
        step = max(info.step for info in infos)
        table.transport.follow(max(info.epoch for info in infos), step)
        table.transport.steps = max(table.transport.steps, step)
        table.rows_when_opened = sum(info.rows for info in infos)
        return table

    def tables(self) -> list[PlacedTable]:
        lists = self.each("ListTables", lambda i: pb.ListTablesRequest(identity=self.identity(i)))
        infos = {info.id: info for listed in lists for info in listed.tables}
        return [self._place(info) for info in infos.values()]

    def forget(self, table: PlacedTable) -> None:
        with self._lock:
            self._placed.pop(table.id, None)

    def flush(self) -> None:
        for table in list(self._placed.values()):
            table.flush()

    def close(self) -> None:
        """Waits for the queued pushes, and raises if one failed."""
        if self._closed or self._process != os.getpid():
            return
        self._closed = True
        with ExitStack() as steps:  # each runs, last first, whatever the others raise
            steps.callback(self._rpc_threads.close)
            if silent := [peer.address for peer in self._peers if peer.waits.impatient]:
                logger.warning(
                    "Interrupted: updates for %s may not have arrived.", ",".join(silent)
                )
                return
            for table in self._placed.values():
                steps.callback(table.transport.flush)

    def serving_transport(self, rows_id: int, name: str, width: int) -> _native.Transport:
        return _native.Transport.remote(self._rpc_threads.channel, rows_id, name, width)

    def _place(self, info: pb.TableInfo) -> PlacedTable:
        with self._lock:
            if info.id not in self._placed:
                width = TableSettings.from_json(json.loads(info.settings)).width
                channel = self._rpc_threads.channel
                transport = _native.Transport.remote(channel, info.id, info.name, width)
                self._placed[info.id] = PlacedTable(self, info, transport)
            return self._placed[info.id]
