"""How well a pipeline keeps its tower busy, whom the stage report blames, and what it costs.

overlap         Each stage in turn is slowed. The tower stands in for an accelerator: it waits
                without using the CPU. So do the reader and the table's server. Dedup is slowed
                by keys that collide in it, and fill by wide rows and long lists.
crowded         Every stage of the CPU is given work at once, by many ids in the process's table.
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
STAGES = "read", "dedup", "pull", "fill", "tower", "push"
WAITING = "read", "pull", "tower", "push"


def delays(slowed):
    return {stage: SLOWED if stage == slowed else USUAL for stage in WAITING}


def ids_for(slowed):
    """A batch, and the width of its rows."""
    random = np.random.default_rng(0)
    if slowed == "fill":  # with few examples, or the copies of the activations would slow too
        return random.integers(1, 250, (BATCH // 16, SLOTS, 512)), 256
    keys = colliding_keys() if slowed == "dedup" else np.arange(1, 4000)
    return random.choice(keys, (BATCH, SLOTS)), 16


def colliding_keys():
    """Some 4,000 that all start their search in the first few slots of cc/embedding/key_set.cc."""
    mixed = np.arange(2**20, dtype=np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return np.flatnonzero(mixed % 2**14 < 64)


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


def batches(ids, seconds=0):
    import tensorflow as tf
    from tensorflow.python.data.experimental.ops.testing import sleep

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


def waiting_run(name, slowed, pipeline):
    wait, (ids, dim) = delays(slowed), ids_for(slowed)
    return report_of(waiting_model(name, wait["tower"], pipeline, dim), batches(ids, wait["read"]))


def waiting_model(name, seconds, pipeline, dim):
    table = tf_ps.Table(name, dim, wide=True)
    return tf_ps.models.WideDeep(table, tower=waiting_tower(seconds), pipeline=pipeline)


def server_for(slowed):
    wait = delays(slowed)
    return delayed_server(wait["pull"], wait["push"], pushes_queue=True)


def overlap(depth):
    for slowed in STAGES:
        with server_for(slowed) as (address, _), tf_ps.connect(address):
            plain = waiting_run("plain", slowed, None)
            piped = waiting_run("piped", slowed, tf_ps.Pipeline(depth))
        show(slowed, piped, plain_ms=round(plain["step_ms"], 1), plain_named=plain["bottleneck"])


def crowded(depth):
    data = batches(np.random.default_rng(0).integers(1, 150_000, (BATCH // 2, SLOTS, 100)))
    plain, piped = (
        report_of(waiting_model("t", USUAL, pipeline, 1), data)
        for pipeline in (None, tf_ps.Pipeline(depth))
    )
    show("dedup", piped, plain_ms=round(plain["step_ms"], 1))


def remote(depth):
    loopback.isolate()
    for slowed in STAGES:
        with server_for(slowed) as (address, _):
            command = [sys.executable, __file__, "member", slowed, f"--depth={depth}"]
            if tf_ps.distribute.launch(command, servers=address, heter_workers=1, plain_chief=True):
                sys.exit(1)


def member(slowed, depth):
    with tf_ps.distribute.join() as job:
        report = waiting_run("t", slowed, tf_ps.Pipeline(depth))
        if job.is_chief:
            show(slowed, report)


def cost(depth, steps=32):
    """Short epochs with and without the report take turns, so that noise meets both alike."""
    import keras

    class Timer(keras.callbacks.Callback):
        """The last callback, so the making of each epoch's report counts too."""

        def on_epoch_begin(self, epoch, logs=None):
            self.start = np.array([time.perf_counter(), time.process_time()])

        def on_epoch_end(self, epoch, logs=None):
            self.seconds = np.array([time.perf_counter(), time.process_time()]) - self.start

    def epoch(model, *callbacks):
        model.fit(data, shuffle=False, verbose=0, callbacks=[*callbacks, timer := Timer()])
        return timer.seconds

    data = batches(ids_for(None)[0][:256]).take(steps)
    for name, each, pipeline, seconds in (
        ("one step a call", 1, None, 80),
        ("16 steps a call", 16, None, 25),
        ("pipeline", 1, tf_ps.Pipeline(depth), 25),
    ):
        model = tf_ps.models.WideDeep(tf_ps.Table("t", 16, wide=True), pipeline=pipeline)
        model.compile("adam", "binary_crossentropy", steps_per_execution=each)
        report, rounds = tf_ps.callbacks.StageReport(verbose=False), []
        epoch(model), epoch(model, report)  # which trace
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            for order in ((0, 1), (1, 0)):
                times = {reports: epoch(model, *[report] * reports) for reports in order}
                rounds.append((times[0], times[1]))
        facts = {"mode": name, "rounds": len(rounds)}
        for clock, (plain, reporting) in zip(("wall", "cpu"), np.transpose(rounds), strict=True):
            percent = 100 * np.log(reporting / plain)
            facts[f"{clock}_ms_a_step"] = round(1000 * np.median(plain) / steps, 2)
            facts[f"{clock}_cost_percent"] = round(percent.mean(), 2)
            facts[f"{clock}_standard_error"] = round(percent.std() / len(percent) ** 0.5, 2)
        print(json.dumps(facts), flush=True)


def quality(training, validation, depth, remotely=False):
    loopback.isolate()
    from tf_ps.cli.train import train

    def auc(flags):
        arguments = [training, "--validation", validation, "--json", *flags]
        arguments += ["--epochs=1", "--decay=0"]  # what a heterogeneous worker's job does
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
        part.__name__: part
        for part in (overlap, crowded, remote, cost, quality, remote_quality, member)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("files", nargs="*", metavar="TRAIN TEST")
    parser.add_argument("--depth", type=int, default=2)
    args = parser.parse_args()
    parts[args.part](*args.files, args.depth)
