"""A cluster under etcd whose processes all run on this machine."""

import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack

from tf_ps.client.processes import ServerProcesses, data_dir_of
from tf_ps.errors import TableError
from tf_ps.placement import admin
from tf_ps.placement.local_etcd import LocalEtcd, name_of
from tf_ps.protos import replication_pb2 as rb


class LocalReplicas:
    def __init__(
        self,
        count: int,
        arguments: Sequence[str],
        data_dir: str | os.PathLike[str] | None,
        replicas: int,
        partitions: int | None,
    ) -> None:
        data_dir = None if data_dir is None else os.path.abspath(os.path.expanduser(data_dir))
        with ExitStack() as ending:
            self._etcd, self._data_dir = LocalEtcd(data_dir), data_dir
            ending.callback(self._etcd.stop)
            numbers = self._etcd.server_numbers(count)
            self.servers = ServerProcesses(numbers, arguments, data_dir, self._etcd)
            ending.callback(self.servers.stop)
            self._etcd.create_cluster(replicas, partitions)
            self.await_settled()
            self._ending, self._owner = ending.pop_all(), os.getpid()

    def add_server(self) -> rb.ClusterMap:
        self.servers.add(self._etcd.unused_server_number())
        admin.grow(self._etcd.store, [])
        return self.await_settled()

    def remove_server(self, index: int) -> rb.ClusterMap:
        number = self.servers.numbers[index]
        admin.drain(self._etcd.store, [name_of(number)])
        found = self.await_settled()
        self.servers.remove(number)
        if self._data_dir is not None:
            shutil.rmtree(data_dir_of(self._data_dir, number))
        return found

    def await_settled(self) -> rb.ClusterMap:
        def check_servers(_: rb.ClusterMap) -> None:
            if self.servers.given_up:
                raise TableError("A local table server keeps failing. Its message is above.")

        return admin.await_settled(self._etcd.store, check_servers)

    def stop(self) -> None:
        if os.getpid() == self._owner:
            self._ending.close()
