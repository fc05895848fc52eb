"""Many workers on one machine.

scaling            CPU time and bytes for each example of W1, with 1, 2, 4 and 8 servers and workers
quality TRAIN TEST the mean AUC over five seeds in one process, and with 2 servers and 2 workers
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import loopback
import numpy as np
import workload as w

import tf_ps

SEEDS, WARMUP = range(5), 5
SIZES = ("1x1", "2x2", "4x4", "8x8")
MODES = ("one_process", "asynchronous", "synchronous", "parameter_server")


def loopback_bytes():
    """All that was sent in this network namespace, headers and acknowledgements included."""
    (line,) = [line for line in Path("/proc/net/dev").read_text().splitlines() if "lo:" in line]
    return int(line.split()[1])


def scaling_worker(args):
    with tf_ps.distribute.join() as job:
        synchronous = args.mode == "synchronous"
        strategy = tf_ps.distribute.synchronous_strategy() if synchronous else None
        import keras
        import tensorflow as tf

        with strategy.scope() if strategy else contextlib.nullcontext():
            model = tf_ps.models.WideDeep(tf_ps.Table("w1", w.DIM, wide=True))
            adam = keras.optimizers.Adam(w.DENSE_LR)
            # Also for one worker, so that every size does the same work.
            model.compile(adam if strategy else tf_ps.distribute.SharedOptimizer(adam), "bce")
        batches = w.batches(WARMUP + args.steps, seed=job.index)
        keys, dense, label = map(np.stack, zip(*batches, strict=True))
        dataset = tf.data.Dataset.from_tensor_slices(((keys, dense), label))
        servers = [int(pid) for pid in args.server_pids.split(",")] if job.is_chief else []
        marks = []

        def mark(step, logs):
            if step + 1 in (WARMUP, WARMUP + args.steps):
                job.barrier()
                own = w.clock()[1]
                marks.append([own, w.clock(*servers)[1] - own, job.is_chief * loopback_bytes()])
                job.barrier()

        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=mark)]
        data = (lambda _: dataset) if strategy else dataset
        model.fit(data, shuffle=False, verbose=0, callbacks=callbacks)
        spent = job.sum("spent", np.subtract(marks[1], marks[0]))
        workers, on_servers, sent = spent / (job.workers * args.steps * w.BATCH)
        if job.is_chief:
            figures = {"worker_cpu_us": 1e6 * workers, "server_cpu_us": 1e6 * on_servers}
            figures = {name: round(value, 2) for name, value in figures.items()}
            print(
                json.dumps(
                    {
                        "mode": args.mode,
                        "size": f"{len(servers)}x{job.workers}",
                        **figures,
                        "bytes": round(sent),
                    }
                )
            )
        job.barrier("reported")


def scaling(args):
    for mode in args.modes or ("asynchronous", "synchronous"):
        for servers, size in (map(int, each.split("x")) for each in args.sizes):
            with tf_ps.local_cluster(servers) as cluster:
                flags = [f"--mode={mode}", f"--steps={max(args.steps // size, 15)}"]
                flags.append(f"--server-pids={','.join(map(str, cluster.pids))}")
                command = [sys.executable, __file__, "scaling_worker", *flags]
                place = {"servers": cluster.addresses, "workers": size}
                if status := tf_ps.distribute.launch(command, **place, plain_chief=True):
                    sys.exit(status)


def quality_worker(args):
    """The model and the batch size of `tf-ps train`."""
    with tf_ps.distribute.join() as job:
        import tensorflow as tf

        strategy = None
        if args.mode == "synchronous":
            strategy = tf_ps.distribute.synchronous_strategy()
        elif args.mode == "parameter_server":
            resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
            strategy = tf.distribute.ParameterServerStrategy(resolver)
        from tf_ps.config.recipe import Recipe
        from tf_ps.models.runs import building

        training, validation = args.files
        layout, aucs = tf_ps.data.detect(training), []
        for seed in SEEDS:
            with strategy.scope() if strategy else contextlib.nullcontext():
                recipe = Recipe(table=f"seed{seed}", seed=seed)
                click = building.build(recipe, layout, job.cluster, None)
            (table,) = click.tables
            share = {"worker": job.index, "workers": job.workers, "seed": seed}
            batches = tf_ps.data.read(
                training, layout, batch_size=256, shuffle_buffer=100_000, **share
            )
            own = (lambda _, own=batches: own) if args.mode == "synchronous" else batches
            click.model.fit(own, shuffle=False, verbose=0)
            job.barrier("trained")
            if job.is_chief:
                click.take_shared_weights()
                held_out = tf_ps.data.read(validation, layout, batch_size=4096)
                aucs.append(click.evaluate(held_out).result()["auc"])
                everything = tf_ps.data.read(training, layout, batch_size=4096)
                ids = (click.model.embed.features(x)["ids"] for x, _ in everything)
                read, shown = (
                    sum(int(tf.math.count_nonzero(each)) for each in ids),
                    table.stats()["show"],
                )
                if shown != read:
                    sys.exit(f"{args.mode}: {read} ids were read, but the table has {shown} shows.")
            job.barrier("scored")
        if job.is_chief:
            found = {
                "mean_auc": round(statistics.mean(aucs), 4),
                "aucs": np.round(aucs, 4).tolist(),
            }
            print(json.dumps({"mode": args.mode, **found, "ids_read": read, "shows": shown}))


def under_parameter_server_strategy(command):
    tasks = {"chief": [0], "worker": [1, 2], "ps": [3]}  # the namespace has no other ports in use
    tasks = {kind: [f"127.0.0.1:{7500 + i}" for i in each] for kind, each in tasks.items()}
    with tf_ps.local_cluster(2) as cluster, contextlib.ExitStack() as ending:
        started = []
        for kind, index in (("chief", 0), ("worker", 0), ("worker", 1), ("ps", 0)):
            config = json.dumps({"cluster": tasks, "task": {"type": kind, "index": index}})
            given = {"TF_CONFIG": config, "TF_PS_SERVERS": ",".join(cluster.addresses)}
            started.append(subprocess.Popen(command, env=os.environ | given))
            ending.callback(started[-1].kill)
        return started[0].wait()


def quality(args):
    for mode in args.modes or MODES:
        command = [sys.executable, __file__, "quality_worker", *args.files, f"--mode={mode}"]
        if mode == "one_process":
            status = subprocess.call(command)
        elif mode == "parameter_server":
            status = under_parameter_server_strategy(command)
        else:
            status = tf_ps.distribute.launch(command, servers=2, workers=2, plain_chief=True)
        if status:
            sys.exit(status)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (scaling, quality, scaling_worker, quality_worker)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("files", nargs="*")
    parser.add_argument("--modes", nargs="+", choices=MODES)
    parser.add_argument("--sizes", nargs="+", default=SIZES, metavar="SERVERSxWORKERS")
    parser.add_argument(
        "--steps", type=int, default=320, help="timed steps of all workers together"
    )
    parser.add_argument("--mode", help=argparse.SUPPRESS)
    parser.add_argument("--server-pids", help=argparse.SUPPRESS)
    args = parser.parse_args()
    loopback.isolate()
    parts[args.part](args)
