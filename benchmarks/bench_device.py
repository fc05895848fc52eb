"""W1 with the tower on a GPU: each kind of step, with the table embedded and on two servers."""

import argparse
import json
import statistics

import keras
import numpy as np
import tensorflow as tf
import workload as w
from bench_tf_ps import timed_fit

import tf_ps

TOWERS = {"full": w.TOWERS["full"], "large": (4096, 4096, 2048, 1024)}


def examples_per_s(dataset, steps, tower, number, **options):
    table = tf_ps.Table(f"w1_{number}", w.DIM, wide=True)
    model = tf_ps.models.WideDeep(table, tower=tower, **options)
    model.compile(keras.optimizers.Adam(w.DENSE_LR), "binary_crossentropy")
    (seconds, _), loss = timed_fit(model, dataset, steps)
    return steps * w.BATCH / seconds, loss


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="GPU:0")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    keys, dense, label = map(np.stack, zip(*w.batches(w.WARMUP + args.steps), strict=True))
    with tf.device("CPU:0"):
        dataset = tf.data.Dataset.from_tensor_slices(((keys, dense), label))
    kinds = {"one graph": None, "pipeline": tf_ps.Pipeline(depth=2)}
    for servers in (0, 2):
        for name, tower in TOWERS.items():
            runs = {kind: [] for kind in kinds}
            with tf_ps.local_cluster(servers) if servers else tf_ps.embedded():
                for number, kind in enumerate(list(kinds) * args.rounds):
                    options = {"device": args.device, "pipeline": kinds[kind]}
                    runs[kind].append(examples_per_s(dataset, args.steps, tower, number, **options))
            for kind, each in runs.items():
                speeds = [round(speed) for speed, _ in each]
                found = {"median": statistics.median(speeds), "speeds": speeds, "loss": each[0][1]}
                print(
                    json.dumps({"servers": servers, "tower": name, "step": kind, **found}),
                    flush=True,
                )
