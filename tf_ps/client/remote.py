"""Tables on servers."""

import json
import logging
import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from google.protobuf.message import Message

from tf_ps import _native
from tf_ps.client import identity
from tf_ps.client.connection import Connection, PlacedTable, in_parallel, new_id
from tf_ps.client.routes import Routes
from tf_ps.client.rpc_thread import RpcThreads
from tf_ps.config.table_settings import TableSettings
from tf_ps.errors import ServerUnavailableError, TableError
from tf_ps.placement.etcd import is_etcd_address
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.rpc.addresses import split_address
from tf_ps.rpc.credentials import Credentials

logger = logging.getLogger("tf_ps")


def dial(addresses: Sequence[str], timeout: float, credentials: Credentials) -> "RemoteConnection":
    """To a fixed list of servers, or to a cluster under etcd by etcd's address or its servers'."""
    if not addresses:
        raise ValueError('Name at least one server, as in "host:port,host:port".')
    is_of_servers = not is_etcd_address(addresses[0])
    if is_of_servers and len({split_address(address) for address in addresses}) < len(addresses):
        raise ValueError(f"A server is listed twice in {','.join(addresses)}.")
    find_routes = partial(Routes.find, addresses, credentials, timeout)
    # A fixed list waits for its first server, which under etcd may be gone for good.
    if (len(addresses) > 1 or not is_of_servers) and (routes := find_routes()):
        return RemoteConnection(addresses, timeout, credentials, routes)
    try:
        return RemoteConnection(addresses, timeout, credentials, None)
    except TableError as error:
        if isinstance(error, ServerUnavailableError) or not (routes := find_routes()):
            raise
    return RemoteConnection(addresses, timeout, credentials, routes)


class RemoteConnection(Connection):
    def __init__(
        self,
        addresses: Sequence[str],
        timeout: float,
        credentials: Credentials,
        routes: Routes | None,
    ) -> None:
        self.addresses, self.routes = tuple(addresses), routes
        self.servers = len(routes.map.cluster.plan if routes else addresses)
        self.has_tls, self.timeout = credentials.authorities is not None, timeout
        self._rpc_threads = RpcThreads(self.homes(), timeout, credentials, routes)
        self._peers = self._rpc_threads.peers
        self._placed: dict[int, PlacedTable] = {}
        self._lock = threading.Lock()
        self._process, self._closed = os.getpid(), False
        try:
            if routes:
                self.cluster_id = routes.map.cluster.id
                self.call(0, "Identify", pb.Empty())  # a wrong token shows now, as without etcd
            else:
                self.cluster_id = identity.establish(self._peers)
        except BaseException:
            self._disconnect()
            raise

    def processes(self) -> Sequence[str]:
        return self.routes.addresses() if self.routes else self.addresses

    def homes(self) -> Sequence[str]:
        return self.routes.primaries() if self.routes else self.addresses

    def purge(self) -> None:
        self.routes.purge() if self.routes else super().purge()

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
            steps.callback(self._disconnect)
            if silent := sorted({peer.address for peer in self._peers if peer.waits.impatient}):
                logger.warning(
                    "Interrupted: updates for %s may not have arrived.", ",".join(silent)
                )
                return
            for table in self._placed.values():
                steps.callback(table.transport.flush)

    def serving_transport(self, rows_id: int, name: str, width: int) -> _native.Transport:
        return _native.Transport.remote(self._rpc_threads.channel, rows_id, name, width)

    def _disconnect(self) -> None:
        if self.routes:
            self.routes.close()
        self._rpc_threads.close()

    def _place(self, info: pb.TableInfo) -> PlacedTable:
        with self._lock:
            if info.id not in self._placed:
                width = TableSettings.from_json(json.loads(info.settings)).width
                channel = self._rpc_threads.channel
                transport = _native.Transport.remote(channel, info.id, info.name, width)
                self._placed[info.id] = PlacedTable(self, info, transport)
            return self._placed[info.id]
