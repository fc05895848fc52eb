"""Four clients push whole numbers through faults, and check every read and the final sums.

Under `own_network`: python -m tests.replication.counting FAULTS [SEED [NO_FENCE]]
"""

import json
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np

import tf_ps
from tests.jobs import wait_until
from tests.replication.clusters import Cluster
from tests.replication.faults import Faults
from tests.replication.network import CLIENT, ETCD, Network
from tests.servers import counting_table

CLIENTS, KEYS = 4, np.arange(1, 201)


class Counter:
    """Client i adds i + 1 to keys of its own, and 1 to the keys that all share."""

    def __init__(self, cluster):
        self._cluster, self.stop = cluster, threading.Event()
        self.begun, self.acknowledged = [0] * CLIENTS, [0] * CLIENTS
        self.wrong_reads, self.errors = 0, []

    def run(self, client):
        keys = np.concatenate([KEYS, KEYS + 1000 * (client + 1)])
        amounts = np.repeat([1.0, client + 1], len(KEYS))[:, None]
        while not self.stop.is_set():
            try:
                with self._cluster.connect() as connected:
                    table = counting_table(cluster=connected)
                    while not self.stop.is_set():
                        self.begun[client] += 1
                        table.push(keys, -amounts)
                        table.flush()
                        self.acknowledged[client] += 1
                        least = sum(self.acknowledged)
                        shared = table.lookup(KEYS)
                        self.wrong_reads += (
                            not least <= shared.min() <= shared.max() <= sum(self.begun)
                        )
                        time.sleep(0.005)
            except tf_ps.TableError as error:
                self.errors.append(str(error))

    def wrong_sums(self):
        with self._cluster.connect() as connected:
            table = counting_table(cluster=connected)
            wanted = [
                sum(self.acknowledged),
                *((i + 1) * n for i, n in enumerate(self.acknowledged)),
            ]
            found = [table.lookup(KEYS + 1000 * i) for i in range(CLIENTS + 1)]
        return [int(gap) for gap in np.unique(np.array(found)[..., 0] - np.c_[wanted]) if gap]


def depose_a_primary_that_clients_still_reach(cluster):
    """They hear of it late, since they cannot ask the others meanwhile.

    It has the only partition, or they would all be waiting for another one.
    """
    name = cluster.read().groups[0].primary
    others = [cluster.host_of(other) for other in cluster.servers if other != name]
    primary = cluster.host_of(name)
    pairs = [(other, end) for other in others for end in (primary, CLIENT)]
    cluster.network.cut([(primary, ETCD), (ETCD, CLIENT), *pairs])
    time.sleep(4)
    cluster.network.heal()
    cluster.settle()


def check(count, seed=0, no_fence=0):
    """Without a `count` of random faults, it makes the one that needs the fence."""
    environment = {"NO_FENCE": "1"} if no_fence else {}
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Network()) as network,
        Cluster(folder, 3 if count else 2, network=network, environment=environment) as cluster,
    ):
        counter, faults = Counter(cluster.create(2, 6 if count else 1)), Faults(cluster, seed)
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(counter.run, client) for client in range(CLIENTS)]
            try:
                wait_until(lambda: min(counter.acknowledged) > 10)
                if not count:
                    depose_a_primary_that_clients_still_reach(cluster)
                while faults.landed.total() - faults.landed["disks wiped"] < count:
                    faults.strike()
                so_far = max(counter.acknowledged)
                wait_until(lambda: min(counter.acknowledged) > so_far)
            finally:
                counter.stop.set()
        for client in clients:
            client.result()
        return {
            "failovers": len(cluster.events("failover")),
            "faults": dict(sorted(faults.landed.items())),
            "acknowledged": counter.acknowledged,
            "errors": counter.errors[:3],
            "wrong_reads": int(counter.wrong_reads),
            "wrong_sums": counter.wrong_sums(),
            "equal_copies": cluster.stop_and_compare_copies(),
        }


if __name__ == "__main__":
    print(json.dumps(check(*map(int, sys.argv[1:]))))
