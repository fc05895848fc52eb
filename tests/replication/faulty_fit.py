"""A one-worker `fit` on a cluster that suffers faults, beside one on a fixed list of servers.

unshare --map-root-user --net sh -c 'ip link set lo up &&
    python -m tests.replication.faulty_fit FAULTS REPLICAS [SEED [MEMORY]]'
"""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import keras
import tensorflow as tf

import tf_ps
from tests.replication.clusters import Cluster
from tests.replication.faults import KINDS, Faults
from tests.replication.network import Network
from tests.system.killed_fit import STEPS_AN_EPOCH, train

PARTITIONS, BATCHES = 4, 500


class Disturbing(keras.callbacks.Callback):
    """Training lasts as long as the faults do, which come from another thread."""

    def __init__(self, faults, count):
        self._faults, self._count, self._striking = faults, count, None
        self.steps = 0

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1
        self._striking = self._striking or ThreadPoolExecutor(1).submit(self._strike)
        time.sleep(0.01)  # the run beside it must take as many steps

    def on_epoch_end(self, epoch, logs=None):
        if self._striking.done():
            self._striking.result()
            self.model.stop_training = self.steps >= 5 * STEPS_AN_EPOCH

    def _strike(self):
        """Each kind once, and then any."""
        kinds, landed = iter(KINDS), self._faults.landed
        while (count := landed.total() - landed["disks wiped"]) < self._count:
            self._faults.strike(next(kinds, None))
            print(f"{count} faults, {self.steps} steps", file=sys.stderr, flush=True)


def compare(count, replicas, seed=0, memory=0):
    tf.config.experimental.enable_op_determinism()
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Network()) as network,
        Cluster(folder, replicas + 1, network=network, flags=["--compact-after=4M"]) as cluster,
    ):
        with cluster.create(replicas, PARTITIONS).connect():
            callback = Disturbing(faults := Faults(cluster, seed), count)
            disturbed = train(10**7, [callback], BATCHES, tf_ps.Tiering(memory) if memory else None)
        copies = cluster.stop_and_compare_copies()
    with tf_ps.local_cluster(PARTITIONS):
        undisturbed = train(callback.steps, batches=BATCHES)
    same = [ours == theirs for ours, theirs in zip(disturbed, undisturbed, strict=True)]
    return {
        "steps": callback.steps,
        "faults": dict(sorted(faults.landed.items())),
        "failovers": len(cluster.events("failover")),
        "equal_copies": copies,
        "same_table": same[0],
        "same_tower": same[1],
    }


if __name__ == "__main__":
    result = compare(*map(int, sys.argv[1:]))
    print(json.dumps(result))
    sys.exit(not (result["same_table"] and result["same_tower"]))
