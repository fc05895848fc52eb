"""Seeded faults for a cluster on a network. None takes the last copy of a partition with it."""

import itertools
import random
import signal
import time
from collections import Counter

from tests.jobs import wait_until
from tests.replication.faulty_server import PHASES
from tests.replication.network import CLIENT, ETCD
from tf_ps.placement import admin, cluster_map

PAST_THE_TIMEOUT = 3.2
KINDS = ("kill", "wipe", "pause", "cut", "second failure", "move", "etcd")
_ODDS = (2, 3, 2, 4, 4, 4, 1)


class Faults:
    def __init__(self, cluster, seed):
        self.landed = Counter()
        self._cluster, self._random = cluster, random.Random(seed)
        self._phases = itertools.cycle(self._random.sample(PHASES, len(PHASES)))

    def strike(self, kind=None):
        """Returns when the cluster has settled again."""
        kind = kind or self._random.choices(KINDS, _ODDS)[0]
        getattr(self, "_" + kind.replace(" ", "_"))()
        self._cluster.settle()

    def _victim(self, but=None):
        return self._random.choice(sorted(set(self._cluster.read().cluster.planned_for) - {but}))

    def _kill(self, name=None, wipes=False, counted_as=""):
        name = name or self._victim()
        self._cluster.servers[name].kill()
        if wipes := wipes and not self._cluster.has_last_copy(name):
            self._cluster.wipe(name)
        self.landed[counted_as or ("wipe" if wipes else "kill")] += 1
        self.landed["disks wiped"] += wipes
        time.sleep(self._random.choice([0, 0, 1.2]))
        self._cluster.servers[name].start()

    def _wipe(self, name=None):
        self._kill(name, wipes=True)

    def _pause(self, name=None, counted_as="pause"):
        name = name or self._victim()
        self._cluster.signal(name, signal.SIGSTOP)
        time.sleep(self._random.uniform(PAST_THE_TIMEOUT, PAST_THE_TIMEOUT + 0.5))
        self._cluster.signal(name, signal.SIGCONT)
        self.landed[counted_as] += 1

    def _cut(self, name=None, counted_as=""):
        name = name or self._victim()
        others = [self._cluster.host_of(other) for other in self._cluster.servers if other != name]
        whom, ends = self._random.choice(
            [
                ("all", [*others, ETCD, CLIENT]),
                ("all but clients", [*others, ETCD]),
                ("servers", others),
                ("one server", [self._cluster.host_of(self._victim(name))]),
            ]
        )
        pairs = [
            (self._cluster.host_of(name), end)[:: self._random.choice([1, -1])] for end in ends
        ]
        self._cluster.network.cut(pairs)
        time.sleep(self._random.uniform(PAST_THE_TIMEOUT, PAST_THE_TIMEOUT + 0.5))
        self._cluster.network.heal()
        self.landed[counted_as or f"cut from {whom}"] += 1

    def _second_failure(self):
        """While the first server is being replaced, or is getting its copies back."""
        first, counted_as = self._victim(), "second failure"
        second = self._victim(first)
        if self._random.random() < 0.4:
            self._cluster.servers[first].kill()
            self._cluster.wipe(first)
            self.landed.update(["wipe", "disks wiped"])
            time.sleep(self._random.uniform(0, 1.2))
            self._kill(second, True, counted_as)
            self._cluster.servers[first].start()
            return
        self._wipe(first)
        wait_until(lambda: list((self._cluster.folder / first).glob("partition-*")))
        if not cluster_map.partitions_to_settle(self._cluster.read()):
            counted_as = ""
        self._random.choice(
            [
                lambda: self._kill(second, True, counted_as),
                lambda: self._pause(second, counted_as or "pause"),
                lambda: self._cut(second, counted_as),
            ]
        )()

    def _move(self):
        cluster, phase = self._cluster, next(self._phases)
        (cluster.triggers / phase).touch()
        for _ in range(10):  # a drain and its undoing reach every phase between them
            if drained := list(cluster.read().cluster.drained):
                admin.grow(cluster.store, drained)
            else:
                admin.drain(cluster.store, [self._victim()])
            wait_until(
                lambda: (
                    not (cluster.triggers / phase).exists()
                    or not cluster_map.partitions_to_settle(cluster.read())
                )
            )
            time.sleep(0.6 * (phase == "discarding"))
            if not (cluster.triggers / phase).exists():
                break
        (mark,) = cluster.triggers.glob("died-*")
        mark.unlink()
        (name,) = (n for n, s in cluster.servers.items() if mark.name == f"died-{s.process.pid}")
        self._kill(name, self._random.random() < 0.5, f"move: {phase}")

    def _etcd(self):
        """Alone, or while a server dies, whose partitions must then wait for it."""
        name = self._victim()
        self._cluster.etcd.kill()
        if both := self._random.random() < 0.5:
            self._cluster.servers[name].kill()
        time.sleep(1.5)
        self._cluster.etcd.start()
        if both:
            self._cluster.servers[name].start()
        self.landed["etcd and a server" if both else "etcd"] += 1
