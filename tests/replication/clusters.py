"""A real etcd and real servers, each of which can be killed and started again."""

import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import tf_ps
from tests.jobs import ROOT, free_addresses, wait_until
from tests.replication import network as networks
from tests.server.history import clear_what_differs_between_copies, in_order, recovered
from tests.servers import Server
from tf_ps import _native
from tf_ps.placement import admin, cluster_map
from tf_ps.placement.store import Store
from tf_ps.storage.records import record_type

needs_etcd = pytest.mark.skipif(not shutil.which("etcd"), reason="it needs the program etcd")


class EtcdProcess:
    def __init__(self, folder, host="127.0.0.1", flags=(), scheme="http"):
        client, peer = free_addresses(2)
        self.endpoint = client.replace("127.0.0.1", host)
        self._log = Path(folder, "etcd.log")
        self._command = [
            *("etcd", f"--data-dir={folder}/etcd", f"--initial-cluster=default=http://{peer}"),
            *(f"--{f}-client-urls={scheme}://{self.endpoint}" for f in ("listen", "advertise")),
            *(f"--{f}-peer-urls=http://{peer}" for f in ("listen", "initial-advertise")),
            *("--heartbeat-interval=20", "--election-timeout=100", "--bcrypt-cost=4", *flags),
        ]
        self.start()

    def start(self):
        with self._log.open("a") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Cluster:
    """Its servers are named s0, s1... With a `network`, each is on a machine of its own."""

    def __init__(self, folder, servers, *, network=None, on_disk=True, flags=(), environment=()):
        self.folder, self.network, self.servers = Path(folder), network, {}
        self._on_disk, self._flags = on_disk, flags
        self.triggers = self.folder / "triggers"
        self.triggers.mkdir(exist_ok=True)
        path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
        self._environment = {"DIE_AT": str(self.triggers), "PYTHONPATH": path, **dict(environment)}
        self.etcd = EtcdProcess(folder, networks.ETCD if network else "127.0.0.1")
        self.address = f"etcd://{self.etcd.endpoint}/test"
        self.store = Store(self.address)
        try:
            self.add(*(f"s{number}" for number in range(servers)))
        except BaseException:
            self.close()
            raise

    def add(self, *names, flags=()):
        for name in names:
            host, prefix = self.network.add_machine() if self.network else ("127.0.0.1", ())
            own = [f"--etcd={self.address}", f"--name={name}", "--insecure", *self._flags]
            self.servers[name] = Server(
                *own,
                *flags,
                *[f"--data-dir={self.folder / name}"] * self._on_disk,
                address=f"{host}:{7470 if self.network else 0}",
                environment=self._environment,
                wrapper=prefix,
                main="tests.replication.faulty_server",
            )
            self.servers[name].spawn()
        for name in names:
            self.servers[name].await_ready()

    def create(self, replicas, partitions=4, replace_after=60):
        admin.create(self.store, replicas, partitions, replace_after)
        self.settle()
        return self

    def connect(self, timeout=120):
        return tf_ps.connect(self.address, timeout=timeout)

    def read(self):
        return wait_until(self._try_to_read)

    def settle(self, seconds=120):
        def is_settled():
            for name, server in self.servers.items():
                status = server.process.poll()
                assert status in (None, -signal.SIGKILL), (name, status, server.lines[-5:])
            return not cluster_map.partitions_to_settle(found := self.read()) and found

        try:
            return wait_until(is_settled, seconds)
        except AssertionError:
            print(self.read(), *(line for s in self.servers.values() for line in s.lines[-30:]))
            raise

    def host_of(self, name):
        return self.servers[name].address.rpartition(":")[0]

    def signal(self, name, number):
        self.servers[name].process.send_signal(number)

    def wipe(self, name):
        shutil.rmtree(self.folder / name)

    def has_last_copy(self, name):
        """Of a server that is dead. A change of its own may still be on its way to etcd."""
        time.sleep(0.1)
        return not all(
            any(self._label(other, index) == copy.id for other, copy in members if other != name)
            for index, group in self.read().groups.items()
            for members in [group.in_sync.items()]
        )

    def events(self, name):
        return [event for server in self.servers.values() for event in server.events(name)]

    def stop_and_compare_copies(self):
        """Returns how many copies there were, of which each must equal its partition's others."""
        groups = self.settle().groups
        self.etcd.kill()  # so that nobody takes the others' end for a failure
        for server in self.servers.values():
            server.process.terminate()
        assert [server.process.wait(60) for server in self.servers.values()] == [0] * len(
            self.servers
        )
        for index, group in groups.items():
            first, *others = (
                _contents(self.folder / n / f"partition-{index}") for n in group.in_sync
            )
            assert all(other == first for other in others), f"the copies of {index} differ"
        return sum(len(group.in_sync) for group in groups.values())

    def close(self):
        for server in self.servers.values():
            server.kill()
        self.etcd.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        assert not [line for s in self.servers.values() for line in s.lines if "Traceback" in line]

    def _try_to_read(self):
        with suppress(tf_ps.ServerUnavailableError):
            return self.store.read()

    def _label(self, name, partition):
        with suppress(FileNotFoundError):
            label = self.folder / name / f"partition-{partition}" / "copy.json"
            return json.loads(label.read_text())["copy"]


def _contents(path):
    service, seen = recovered(path), []
    for table in service.hosted.tables.values():
        info = table.info()
        clear_what_differs_between_copies(info)
        span = info.epoch, 0, _native.END_OF_SCAN
        rows = table.native.scan(*span, 1 << 26, True, True, _native.Selection(0, 0, 0, 0, 0))
        assert rows[1] == _native.END_OF_SCAN
        size = record_type(table.settings, True, True).itemsize
        deletions = np.frombuffer(table.native.pending_deletions(), "u8").tolist()
        seen.append((info, in_order(rows[0], size), deletions))
    position = service.journal.native.position
    service.journal.close()
    return position, seen
