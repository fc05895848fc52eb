"""A server process under etcd."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import TYPE_CHECKING, TypeVar

from google.protobuf.message import DecodeError

from tf_ps import _native
from tf_ps.errors import PostponedError, ServerUnavailableError, TableError
from tf_ps.placement import cluster_map
from tf_ps.placement.store import Store
from tf_ps.protos import replication_pb2 as rb
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.rpc.addresses import split_address
from tf_ps.rpc.credentials import Denied, Right
from tf_ps.rpc.protocol import PARTITION
from tf_ps.rpc.servers import Servers
from tf_ps.server.calls.data_connections import DataConnections
from tf_ps.server.calls.handlers import Handlers
from tf_ps.server.hosted import Hosted
from tf_ps.server.replicas import adoption
from tf_ps.server.replicas.context import Context
from tf_ps.server.replicas.copies import Copies, Copy, MakeService
from tf_ps.server.replicas.options import NodeOptions
from tf_ps.server.replicas.peers import Peers
from tf_ps.server.replicas.replica import Replica
from tf_ps.server.replicas.view import View
from tf_ps.server.wal.directory import Directory
from tf_ps.server.wal.journal import Journal

if TYPE_CHECKING:
    from prometheus_client import Metric

logger = logging.getLogger("tf_ps")

T = TypeVar("T")

_POLL_SECONDS, _GLANCE, _HELLO_SECONDS, _PING_SECONDS = 0.5, 0.05, 5.0, 1.0


class Node:
    """The Host of tf_ps/server/calls/host.py."""

    has_partitions, jobs_are_over = True, False

    def __init__(self, options: NodeOptions, make_service: MakeService) -> None:
        self.stats, self.is_open = _native.RequestStats(), False
        self._options, self._make_service = options, make_service
        self._store = Store(options.etcd)
        self._directory = Directory(options.data_dir, under_etcd=True) if options.data_dir else None
        folder = self._directory.path if self._directory else None
        self._copies = Copies(make_service, folder, options.sync)
        self._view: View | None = None
        self._context: Context | None = None  # once it takes part in partitions
        self._to_adopt: Hosted | None = None
        self._recovered: dict[int, Copy] = {}
        self._replicas: dict[int, Replica] = {}
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._threads: list[threading.Thread] = []
        self._failure: Exception | None = None
        self._pool = ThreadPoolExecutor(64, "tf_ps_node")

    def handlers_for(self, metadata: Mapping[str, str]) -> Handlers | None:
        if PARTITION not in metadata:
            return None
        self._check_taking_part()
        replica = self._replicas.get(int(metadata[PARTITION]))
        if replica and (primary := replica.primary) and (handlers := primary.handlers):
            return handlers
        raise PostponedError("This server is not the partition's primary just now", pb.NOT_PRIMARY)

    async def answer(self, method: str, right: Right, message: bytes) -> bytes:
        if method == "Map":
            return (self._view.map if self._view else rb.ClusterMap()).SerializeToString()
        if method == "Ping" and self._view:
            return rb.Server(instance=self._view.instance).SerializeToString()
        if method not in ("Ping", "Announce", "OpenLine", "Purge"):
            raise TableError(
                "This server is one of a cluster under etcd, which this client is too old for. "
                "Upgrade tf_ps there."
            )
        if right != Right.WRITE:
            raise Denied(right, method)
        context = self._check_taking_part()
        if method == "OpenLine":
            return context.data_connections.offer_to_servers().SerializeToString()
        if method == "Purge":
            for replica in list(self._replicas.values()):
                await self._off_loop(replica.purge)
            return b""
        news, view = rb.Announcement.FromString(message), context.view
        if (news.cluster_id, news.server) != (view.map.cluster.id, view.name):
            raise TableError("Another server than the one that was meant answers at this address.")
        group = news.group
        announce = self._replica(context, group.partition).announce
        return (await self._off_loop(lambda: announce(group))).SerializeToString()

    async def recover(self, address: str) -> None:
        await self._off_loop(lambda: self._recover(address))

    def stop_recovery(self) -> None:
        self._stopped.set()
        self._copies.stop_recovery()

    def open(self, data_connections: DataConnections) -> None:
        assert self._view
        peers = Peers(self._view, Servers(self._options.credentials))
        loop = asyncio.get_running_loop()
        context = Context(self._view, peers, self._copies, data_connections, self.stats, loop)
        self._start(lambda: self._take_part(context))
        self.is_open = True

    async def tidy(self) -> None:
        if self._failure:
            raise self._failure
        for handlers in self.serving():
            await handlers.tidy()

    async def stop(self) -> None:
        await self._off_loop(self._stop)

    def close(self) -> None:
        for copy in self._recovered.values():
            copy.close()
        if self._directory:
            self._directory.close()

    def serving(self) -> list[Handlers]:
        primaries = (replica.primary for replica in list(self._replicas.values()))
        return [handlers for primary in primaries if primary and (handlers := primary.handlers)]

    def journals(self) -> list[Journal]:
        return [copy.journal for replica in list(self._replicas.values()) if (copy := replica.copy)]

    def metrics(self) -> Iterator["Metric"]:
        from tf_ps.server.replicas.metrics import metrics_of

        return (
            metrics_of(self._context, list(self._replicas.values())) if self._context else iter(())
        )

    def _recover(self, address: str) -> None:
        address = self._options.advertise or address
        if split_address(address)[0] in ("0.0.0.0", "::"):
            raise ValueError("Say with --advertise HOST:PORT where others reach this server.")
        view = View(self._store, self._options.name or address)
        me = rb.Server(address=address, instance=view.instance)
        if old := self._recover_without_etcd():
            place = old.identity
            me.cluster_id, me.index, me.count = place.cluster_id, place.index, place.count
        self._when_etcd_answers(view.refresh)
        self._copies.server = view.name
        self._check_directory(view)
        self._check_name_is_free(view)
        self._when_etcd_answers(lambda: view.register(me))
        self._view = view
        self._start(lambda: self._keep_up(view))
        if not old:
            self._recovered = self._copies.recover()

    def _recover_without_etcd(self) -> Hosted | None:
        """The tables of the fixed list of servers that this one was in, if it was."""
        if self._directory and not self._directory.has_copies:
            path, service = self._directory.path, self._make_service(self._directory)
            try:
                self._copies.recover_service(service)
                service.finish_passes()
            finally:
                self._directory = None
                service.journal.close()
            self._directory = Directory(path, under_etcd=True)
            self._to_adopt = service.hosted if service.hosted.identity.cluster_id else None
        if self._directory and not self._to_adopt:
            self._directory.keep_only_copies()
        return self._to_adopt

    def _check_directory(self, view: View) -> None:
        if self._to_adopt:
            if view.map.HasField("cluster"):
                adoption.partitions_to_adopt(self._to_adopt, view.map, view.name)
            return
        for cluster_id, name in self._copies.owners_on_disk():
            if cluster_id != view.map.cluster.id:
                raise TableError(
                    f"{self._options.data_dir} has partitions of a cluster that is not "
                    f"'{view.store.address.cluster}' in this etcd. Check --etcd, or give the "
                    "server an empty --data-dir."
                )
            if name != view.name:
                raise TableError(
                    f"{self._options.data_dir} belongs to the server {name!r}, and this one is "
                    f"{view.name!r}. Give it that --name, or its own --data-dir."
                )

    def _check_name_is_free(self, view: View) -> None:
        if (other := view.map.servers.get(view.name)) is None:
            return
        with closing(Servers(self._options.credentials)) as servers:
            try:
                answer = servers.call(other.address, "Ping", rb.Nothing(), rb.Server, _PING_SECONDS)
            except TableError:
                return
        if answer.instance == other.instance:
            raise TableError(
                f"A server named {view.name!r} is running already, at {other.address}. Give each "
                "its own --name."
            )

    def _when_etcd_answers(self, call: Callable[[], None]) -> None:
        has_complained = False
        while True:
            try:
                return call()
            except ServerUnavailableError as error:
                if not has_complained:
                    logger.warning("Waiting: %s", error, extra={"event": "etcd_away"})
                has_complained = True
                if self._stopped.wait(_POLL_SECONDS):
                    raise

    def _keep_up(self, view: View) -> None:
        while not self._stopped.wait(
            _POLL_SECONDS if view.map.HasField("cluster") else 2 * _GLANCE
        ):
            view.keep_up()
            if view.is_replaced:
                raise TableError(
                    f"Another server has started under the name {view.name!r}, so this one stops. "
                    "Give each its own --name."
                )

    def _take_part(self, context: Context) -> None:
        view = context.view
        if not view.map.HasField("cluster"):
            logger.info("Waiting for `tf-ps cluster create`.", extra={"event": "waiting"})
        while not view.map.HasField("cluster"):
            if self._stopped.wait(_GLANCE):
                return
        self._adopt(view)
        context.data_connections.listen(len(view.map.cluster.plan), for_servers=True)
        for partition in list(self._recovered):
            self._replica(context, partition)
        self._context = context
        self._start(lambda: self._accept_streams(context))
        looked_at = None
        while not self._stopped.wait(_GLANCE):
            if looked_at is not (looked_at := view.map):
                for partition, placement in enumerate(looked_at.cluster.plan):
                    if view.name in (
                        *placement.servers,
                        *cluster_map.holders_of(looked_at, partition),
                    ):
                        self._replica(context, partition)

    def _adopt(self, view: View) -> None:
        if old := self._to_adopt:
            assert self._directory
            began, partitions = (
                time.monotonic(),
                adoption.partitions_to_adopt(old, view.map, view.name),
            )
            self._recovered = adoption.adopt(old, view.map.cluster, partitions, self._copies)
            self._directory.keep_only_copies()
            self._to_adopt = None
            fields = {"event": "adopted", "seconds": round(time.monotonic() - began, 3)}
            logger.info("Divided the rows into %d partitions.", len(partitions), extra=fields)

    def _accept_streams(self, context: Context) -> None:
        def accept(follower: _native.Follower) -> None:
            try:
                hello = rb.Hello.FromString(follower.read_hello(_HELLO_SECONDS))
                if hello.cluster_id == context.view.map.cluster.id:
                    self._replica(context, hello.partition).follow(follower, hello)
            except ServerUnavailableError:
                pass
            except (TableError, OSError, ValueError, DecodeError) as error:
                logger.error("Cannot take a copy: %s", error, extra={"event": "backup_failed"})

        for dialled in context.data_connections.of_servers():
            self._pool.submit(accept, _native.Follower(dialled))

    def _replica(self, context: Context, partition: int) -> Replica:
        if partition >= len(context.view.map.cluster.plan):
            raise ValueError(f"This cluster has no partition {partition}.")
        with self._lock:
            if self._stopped.is_set():
                raise ServerUnavailableError("This server is stopping")
            if partition not in self._replicas:
                copy = self._recovered.pop(partition, None)
                self._replicas[partition] = Replica(context, partition, copy)
            return self._replicas[partition]

    def _check_taking_part(self) -> Context:
        if self._context is None:
            raise PostponedError("This server is recovering", pb.RECOVERING)
        return self._context

    def _stop(self) -> None:
        with self._lock:
            self._stopped.set()
        # All at once, or the last would take the others' end for a failure, and go on alone.
        list(self._pool.map(Replica.stop, self._replicas.values()))
        if self._context:
            self._context.peers.close()
            self._context.data_connections.close()
        for thread in self._threads:
            thread.join()
        for replica in self._replicas.values():
            replica.close()
        if (view := self._view) and not (view.map.HasField("cluster") or view.is_replaced):
            with suppress(TableError):  # or `create` would count it in
                view.store.withdraw(view.name)

    def _start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:
                self._failure = self._failure or error

        self._threads.append(thread := threading.Thread(target=run, name="tf_ps_node", daemon=True))
        thread.start()

    def _off_loop(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        return asyncio.get_running_loop().run_in_executor(self._pool, work)
