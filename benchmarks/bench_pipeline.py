"""How well a pipeline keeps its tower busy, whom the stage report blames, and what it costs.

overlap         Each stage in turn is slowed. The tower stands in for an accelerator: it waits
                without using the CPU. So do the reader and the table's server.
remote          The same with the tower in a heterogeneous worker.
cost            The stage report's share of a step, with a real tower on the CPU.
quality         The mean AUC of `tf-ps train` over five seeds. It needs TRAIN and TEST.
remote_quality  The same with a heterogeneous worker.
"""

import argparse
import contextlib
import io
import json
import statistics
import subprocess
import sys
import time

import loopback
import numpy as np
from delayed_server import delayed_server

import tf_ps

USUAL, SLOWED = 0.006, 0.030  # seconds
STEPS, BATCH, SLOTS = 120, 512, 26


def delays(slowed):
    return {
        stage: SLOWED if stage == slowed else USUAL for stage in ("read", "pull", "tower", "push")
    }


def waiting_tower(seconds):
    import keras
    import tensorflow as tf

    class Waits(keras.Layer):
        def call(self, x):
            with tf.control_dependencies(
                [tf.numpy_function(lambda _: time.sleep(seconds), [x[0]], [])]
            ):
                return tf.identity(x)

        def compute_output_shape(self, shape):
            return shape

    return Waits()


def batches(seconds, shape=(BATCH, SLOTS), keys=4000):
    import tensorflow as tf
    from tensorflow.python.data.experimental.ops.testing import sleep

    ids = np.random.default_rng(0).integers(1, keys, shape)
    labels = (ids.reshape(len(ids), -1)[:, :1] % 2).astype("float32")
    data = tf.data.Dataset.from_tensors((ids, labels)).repeat(STEPS)
    return data.apply(sleep(int(seconds * 1e6))).prefetch(2) if seconds else data


def report_of(model, data):
    report = tf_ps.callbacks.StageReport(verbose=False)
    model.compile("adam", "binary_crossentropy", steps_per_execution=4)
    model.fit(data, shuffle=False, verbose=0, callbacks=[report])
    return report.reports[0] if report.reports else None


def show(slowed, report, **more):
    stages = {name: round(stage["ms"], 1) for name, stage in report["stages"].items()}
    step, busiest = report["step_ms"], max(report["threads_ms"].values())
    facts = {"slowed": slowed, "named": report["bottleneck"], "step_ms": round(step, 1)}
    facts["over_that_stage"] = round(step / report["stages"][slowed]["ms"], 2)
    facts["over_busiest_thread"] = round(step / busiest, 2)
    print(json.dumps({**facts, **more, "ms": stages}), flush=True)


def waiting_model(name, seconds, pipeline, dim=16):
    table = tf_ps.Table(name, dim, wide=True)
    return tf_ps.models.WideDeep(table, tower=waiting_tower(seconds), pipeline=pipeline)


def overlap(depth):
    for slowed in ("read", "pull", "tower", "push"):
        wait = delays(slowed)
        server = delayed_server(wait["pull"], wait["push"], pushes_queue=True)
        with server as (address, _), tf_ps.connect(address):
            plain, piped = (
                report_of(waiting_model(name, wait["tower"], pipeline), batches(wait["read"]))
                for name, pipeline in (("plain", None), ("piped", tf_ps.Pipeline(depth)))
            )
        show(slowed, piped, plain_ms=round(plain["step_ms"], 1), plain_named=plain["bottleneck"])
    # These two can only be given more work: many keys with narrow rows, or few with wide ones.
    for slowed, dim, bag, keys in (("dedup", 1, 100, 150_000), ("fill", 128, 64, 1000)):
        model = waiting_model(slowed, USUAL, tf_ps.Pipeline(depth), dim)
        show(slowed, report_of(model, batches(0, (BATCH // 2, SLOTS, bag), keys)))


def remote(depth):
    loopback.isolate()
    for slowed in ("read", "pull", "tower", "push"):
        wait = delays(slowed)
        with delayed_server(wait["pull"], wait["push"], pushes_queue=True) as (address, _):
            command = [sys.executable, __file__, "member", slowed, f"--depth={depth}"]
            if tf_ps.distribute.launch(command, servers=address, heter_workers=1, plain_chief=True):
                sys.exit(1)


def member(slowed, depth):
    with tf_ps.distribute.join() as job:
        wait = delays(slowed)
        model = waiting_model("t", wait["tower"], tf_ps.Pipeline(depth))
        report = report_of(model, batches(wait["read"]))
        if job.is_chief:
            show(slowed, report)


def cost(depth, rounds=20):
    """Short epochs with and without the report take turns, so that noise meets both alike.

    In the process's CPU time, which other work on the machine disturbs least.
    """
    import keras

    class Timer(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.start = time.process_time()

        def on_epoch_end(self, epoch, logs=None):
            self.seconds = time.process_time() - self.start

    data = batches(0, (256, SLOTS)).take(64)
    for name, each, pipeline in (
        ("one step a call", 1, None),
        ("16 steps a call", 16, None),
        ("pipeline", 1, tf_ps.Pipeline(depth)),
    ):
        model = tf_ps.models.WideDeep(tf_ps.Table("t", 16, wide=True), pipeline=pipeline)
        model.compile("adam", "binary_crossentropy", steps_per_execution=each)
        report, timer, seconds = tf_ps.callbacks.StageReport(verbose=False), Timer(), ([], [])
        for turn in range(rounds + 1):
            for reporting in (turn % 2, 1 - turn % 2):
                model.fit(data, shuffle=False, verbose=0, callbacks=[report] * reporting + [timer])
                seconds[reporting].append(timer.seconds)
        ratios = [100 * (b / a - 1) for a, b in zip(*seconds, strict=True)][1:]
        facts = {
            "cpu_ms_a_step": 1000 * statistics.median(seconds[0]) / 64,
            "cost_percent": statistics.mean(ratios),
            "standard_error": statistics.stdev(ratios) / len(ratios) ** 0.5,
        }
        print(json.dumps({"mode": name} | {k: round(v, 2) for k, v in facts.items()}), flush=True)


def quality(training, validation, depth, remotely=False):
    loopback.isolate()
    from tf_ps.cli.train import train

    def auc(flags):
        arguments = [training, "--validation", validation, "--json", *flags]
        if remotely:
            command = [sys.executable, "-m", "tf_ps", "train", *arguments]
            out = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
            return json.loads(out.splitlines()[-1])["auc"]
        with contextlib.redirect_stdout(io.StringIO()) as out:
            train.main(arguments, standalone_mode=False)
        return json.loads(out.getvalue())["auc"]

    deep = f"--pipeline-depth={depth}"
    local = ["--pipeline-depth=0"], [deep], [deep, "--micro-batch-size=64"]
    for flags in [[deep, "--heter-workers=1"]] if remotely else local:
        aucs = [round(auc([*flags, f"--seed={seed}"]), 4) for seed in range(5)]
        mean = round(statistics.mean(aucs), 4)
        print(json.dumps({"flags": " ".join(flags), "mean_auc": mean, "aucs": aucs}), flush=True)


def remote_quality(training, validation, depth):
    quality(training, validation, depth, remotely=True)


if __name__ == "__main__":
    parts = {
        part.__name__: part for part in (overlap, remote, cost, quality, remote_quality, member)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("files", nargs="*", metavar="TRAIN TEST")
    parser.add_argument("--depth", type=int, default=2)
    args = parser.parse_args()
    parts[args.part](*args.files, args.depth)
