"""A one-worker `fit` whose servers are killed, beside one that is left in peace.

python -m tests.system.killed_fit KILLS [SEED [MEMORY]]
"""

import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tf_ps
from tests.support import everything
from tf_ps.client.processes import ServerProcesses

SERVERS, BATCH, SLOTS, STEPS_A_KILL, STEPS_AN_EPOCH = 2, 256, 8, 10, 20
MOMENTS = ("any moment", "a snapshot", "any moment", "a recovery", "a snapshot")


def train(steps, callbacks=(), batches=None, tiering=None):
    """With all that depends on more than the push at hand: draws, a budget, and shrinks."""
    keras.utils.set_random_seed(0)
    table = tf_ps.Table(
        "t",
        8,
        wide=True,
        optimizer="adam",
        precision="bfloat16",
        admission=tf_ps.admission.Probability(0.7),
        retention=tf_ps.Retention(decay=0.9, max_unseen_days=3, max_bytes=1_500_000),
        tiering=tiering,
    )
    rng = np.random.default_rng(0)
    keys = rng.zipf(1.1, ((batches or steps) * BATCH, SLOTS)) % 2**40 + 1
    labels = (keys[:, :1] % 2).astype(np.float32)
    model = tf_ps.models.WideDeep(table, tower=[16])
    model.compile("adam", "binary_crossentropy")
    shrink = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: table.shrink())
    model.fit(
        tf.data.Dataset.from_tensor_slices((keys, labels)).batch(BATCH).repeat(),
        epochs=steps // STEPS_AN_EPOCH,
        steps_per_epoch=STEPS_AN_EPOCH,
        callbacks=[shrink, *callbacks],
        shuffle=False,
        verbose=0,
    )
    tower = b"".join(weight.numpy().tobytes() for weight in model.trainable_weights)
    assert table.stats()["evicted_for_memory"] > 0
    return everything(table), tower


class Killer(keras.callbacks.Callback):
    """A seeded step arms each kill, which then comes from another thread while training goes on."""

    def __init__(self, servers, folder, kills, seed):
        self._servers, self._folder, self._random = servers, Path(folder), random.Random(seed)
        self._moments = [MOMENTS[number % len(MOMENTS)] for number in range(kills)]
        self._step, self._due, self._thread = 0, STEPS_A_KILL, None
        self._hurry = threading.Event()
        self.landed = Counter()

    def on_train_batch_end(self, batch, logs=None):
        self._step += 1
        if self._step >= self._due:
            self.on_train_end()
            self._due += self._random.randint(STEPS_A_KILL // 2, STEPS_A_KILL)
            if self._moments:
                self._hurry.clear()
                choice = self._random.randrange(SERVERS), self._random.uniform(0, 0.02)
                self._thread = threading.Thread(target=self._strike, args=[self._next(), *choice])
                self._thread.start()

    def on_train_end(self, logs=None):
        self._hurry.set()
        if self._thread:
            self._thread.join()

    def _next(self):
        count = 2 if self._moments[1:2] == ["a recovery"] else 1
        taken, self._moments = self._moments[:count], self._moments[count:]
        return taken

    def _strike(self, moments, index, delay):
        draft = self._folder / f"server-{index}" / "draft"
        if moments[0] == "a snapshot":
            while not draft.exists() and not self._hurry.wait(0.0005):
                pass
        else:
            self._hurry.wait(delay)
        self._kill(index)
        self.landed["during a snapshot" if draft.exists() else "at work"] += 1
        if len(moments) > 1:  # the next process, as soon as it has taken the directory
            while not self._holds_directory(index):
                time.sleep(0.001)
            time.sleep(delay)
            self._kill(index)
            self.landed["while starting again"] += 1

    def _kill(self, index):
        while (process := self._servers.processes[index]).poll() is not None:
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL

    def _holds_directory(self, index):
        files = Path(f"/proc/{self._servers.processes[index].pid}/fd")
        try:
            return str(self._folder / f"server-{index}") in map(os.readlink, files.iterdir())
        except OSError:
            return False


def compare(kills, seed=0, memory=0):
    """With `memory`, the rows beyond that are on the disks of the servers that are killed."""
    tf.config.experimental.enable_op_determinism()
    steps = -(-(kills + 2) * STEPS_A_KILL // STEPS_AN_EPOCH) * STEPS_AN_EPOCH
    with tf_ps.local_cluster(SERVERS):
        undisturbed = train(steps)
    with tempfile.TemporaryDirectory() as scratch:
        folder = os.path.realpath(scratch)
        servers = ServerProcesses(SERVERS, ["--compact-after=1"], folder)
        try:
            with tf_ps.connect(servers.addresses, timeout=300):
                killer = Killer(servers, folder, kills, seed)
                disturbed = train(
                    steps, [killer], tiering=tf_ps.Tiering(memory) if memory else None
                )
        finally:
            servers.stop()
    same = [ours == theirs for ours, theirs in zip(disturbed, undisturbed, strict=True)]
    return {"steps": steps, "kills": killer.landed, "same_table": same[0], "same_tower": same[1]}


if __name__ == "__main__":
    result = compare(*map(int, sys.argv[1:]))
    print(json.dumps(result))
    sys.exit(not (result["same_table"] and result["same_tower"]))
