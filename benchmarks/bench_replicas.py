"""What replicas cost, and what a failure or a move does to W1's `fit`. It needs etcd.

speed    two servers: a fixed list, one copy under etcd, and two copies, in interleaved rounds
pause    the longest step when a server is killed, and when it hangs
resize   from 2 to 3 to 5 and back to 2 servers under training, with saves, beside a run in peace
"""

import argparse
import hashlib
import json
import os
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import bench_tf_ps
import numpy as np
import workload as w

import tf_ps
from tf_ps.placement import admin
from tf_ps.placement.local_etcd import name_of
from tf_ps.table import transfer

CLUSTERS = {
    "fixed list": {},
    "one copy": {"partitions": 12},
    "two copies": {"replicas": 2},
}


def make_model(args):
    import keras

    keras.utils.set_random_seed(0)
    table = tf_ps.Table("w1", w.DIM, wide=True, optimizer=bench_tf_ps.OPTIMIZERS["per_weight"]())
    options = argparse.Namespace(layers=False, tower=args.tower, steps_per_execution=1)
    return table, bench_tf_ps.build_model(table, options)


def make_dataset(steps):
    import tensorflow as tf

    keys, dense, label = map(np.stack, zip(*w.batches(steps), strict=True))
    return tf.data.Dataset.from_tensor_slices(((keys, dense), label))


def local(stack, args, **options):
    folder = stack.enter_context(tempfile.TemporaryDirectory()) if args.journal else None
    return stack.enter_context(tf_ps.local_cluster(2, data_dir=folder, **options))


def speed(args):
    dataset, steps = make_dataset(w.WARMUP + args.steps), {name: [] for name in CLUSTERS}
    for _ in range(args.rounds):
        for name, options in CLUSTERS.items():
            with ExitStack() as stack:
                pids = local(stack, args, **options).pids
                table, model = make_model(args)
                elapsed, _ = bench_tf_ps.timed_fit(model, dataset, args.steps, pids, table.flush)
                steps[name].append(1e3 * elapsed / args.steps)
    walls = {name: np.array(rounds)[:, 0] for name, rounds in steps.items()}
    for name, rounds in steps.items():
        wall, cpu = np.median(rounds, 0).round(1)
        ratios = walls["fixed list"] / walls[name]
        yield {
            "cluster": name,
            "ms_per_step": wall,
            "cpu_ms_per_step": cpu,
            "speed": np.median(ratios).round(2),
            "range": [ratios.min().round(2), ratios.max().round(2)],
        }


class Training:
    """A `fit` that lasts as long as `work(self)` does on another thread, or for `steps`."""

    def __init__(self, model, dataset, work=None, steps=10**9):
        import keras

        self.ends, self._thread, self._failure = [], None, None

        def run():
            try:
                work(self)
            except BaseException as error:
                self._failure = error

        def after(step, logs):
            self.ends.append(time.perf_counter())
            if work and step == w.WARMUP:
                self._thread = threading.Thread(target=run)
                self._thread.start()
            model.stop_training = bool(self._thread) and not self._thread.is_alive()

        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=after)]
        model.fit(
            dataset.repeat(), steps_per_epoch=steps, shuffle=False, verbose=0, callbacks=callbacks
        )
        if self._failure:
            raise self._failure

    def longest_step(self, during):
        """In seconds, of those that end while `during()` runs, or next after it."""
        first = len(self.ends) - 1
        during()
        last = len(self.ends)
        while len(self.ends) == last:
            time.sleep(0.01)
        return round(float(np.diff(self.ends[first:]).max()), 3)


def pause(args):
    pauses = {"killed": [], "hung": []}

    def strike(pid, kind):
        os.kill(pid, signal.SIGKILL if kind == "killed" else signal.SIGSTOP)
        time.sleep(2 if kind == "killed" else 6)
        if kind == "hung":
            os.kill(pid, signal.SIGCONT)
        cluster._replicas.await_settled()

    def work(training):
        for number in range(args.rounds):
            for kind, seconds in pauses.items():
                pid = cluster.pids[number % 2]
                seconds.append(training.longest_step(lambda: strike(pid, kind)))  # noqa: B023

    with ExitStack() as stack:
        cluster = local(stack, args, replicas=2)
        Training(make_model(args)[1], make_dataset(args.steps), work)
    for kind, seconds in pauses.items():
        yield {"server": kind, "median_s": np.median(seconds).round(2), "longest_s": max(seconds)}


def fill(table, rows):
    for first in range(0, rows, w.TABLE_CHUNK):
        keys = w.mix(w.SLOTS, np.arange(first, min(first + w.TABLE_CHUNK, rows)))
        table.push(keys, np.full((len(keys), w.DIM + 1), 0.01, np.float32))
    table.flush()


def digest(table, fields):
    """Of the rows in the order of their keys."""
    blocks = [block[fields] for block in transfer.scan(table._placed, "state" in fields)]
    rows = np.concatenate(blocks)
    order, total = np.argsort(rows["key"]), hashlib.sha256()
    for field in fields:
        total.update(np.ascontiguousarray(rows[field][order]))
    return total.hexdigest()


def resize(args):
    results, folder = [], Path((scratch := tempfile.TemporaryDirectory()).name)
    dataset, saves, saving, pool = make_dataset(args.steps), [], [], ThreadPoolExecutor(1)

    def change(count):
        """To `count` servers in one plan, as `tf-ps cluster` does it."""
        replicas = cluster._replicas
        servers, store = replicas.servers, replicas._etcd.store
        if (more := count - len(servers.numbers)) > 0:
            first = replicas._etcd.unused_server_number()
            servers.add(*range(first, first + more))
            admin.grow(store, [])
        else:
            admin.drain(store, [name_of(number) for number in servers.numbers[count:]])
        replicas.await_settled()
        servers.remove(*servers.numbers[count:])

    def save_meanwhile():
        number = len(saves)
        saves.append(len(table))
        table.save_delta(folder / f"delta-{number}")
        table.save(folder / f"checkpoint-{number}")
        saves[-1] = saves[-1], len(table)

    def work(training):
        results.append({"quiet_longest_step_s": training.longest_step(lambda: time.sleep(5))})
        for before, after in ((2, 3), (3, 5), (5, 2)):
            began, logged, rows = time.monotonic(), copied_rows(), len(table)

            def both():
                saving.append(pool.submit(save_meanwhile))
                change(after)  # noqa: B023

            longest = training.longest_step(both)
            seconds = round(time.monotonic() - began, 1)
            saving[-1].result()
            least = 2 * rows * abs(after - before) / max(before, after)
            moved = round((copied_rows() - logged) / least, 3)
            results.append(
                {
                    "servers": [before, after],
                    "s": seconds,
                    "longest_step_s": longest,
                    "moved": moved,
                }
            )

    def copied_rows():
        lines = (folder / "log").read_text().splitlines()
        events = [json.loads(line) for line in lines if line.startswith("{")]
        return sum(each["rows"] for each in events if each.get("event") == "copying")

    with scratch:
        with ExitStack() as stack:
            cluster = stack.enter_context(logging_cluster(folder, args))
            table, model = make_model(args)
            fill(table, args.rows)
            table.save_base(folder / "base")
            steps = len(Training(model, dataset, work).ends)
            table.save_delta(folder / f"delta-{len(saves)}")
            everything, served = digest(table, ALL), digest(table, SERVED)
        yield from results
        table, model = make_model(args)
        fill(table, args.rows)
        Training(model, dataset, steps=steps)
        yield {"steps": steps, "rows": len(table), "same_bits": digest(table, ALL) == everything}
        table.apply(folder / "base")
        for number in range(len(saves) + 1):
            table.apply(folder / f"delta-{number}")
        yield {"deltas_give_the_table": digest(table, SERVED) == served}
        for number, (fewest, most) in enumerate(saves):
            table.load(folder / f"checkpoint-{number}")
            yield {"checkpoint": number, "is_whole": fewest <= len(table) <= most}


ALL, SERVED = ["key", "show", "click", "weights", "state"], ["key", "weights"]


def logging_cluster(folder, args):
    """Its servers log every event to `folder`/log."""
    from tf_ps.client import processes

    start = processes.subprocess.Popen

    def logged(command, **options):
        if "--quiet" in command:
            command = [*(word for word in command if word != "--quiet"), "--log-format=json"]
            options["stderr"] = (folder / "log").open("a")
        return start(command, **options)

    processes.subprocess.Popen = logged
    return tf_ps.local_cluster(
        2, 2, root=folder, data_dir=folder / "data" if args.journal else None
    )


if __name__ == "__main__":
    parser = w.parser(__doc__, ("speed", "pause", "resize"))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--journal", action="store_true", help="with data directories")
    parser.add_argument("--rows", type=int, default=10_000_000, help="for `resize`")
    arguments = parser.parse_args()
    for result in globals()[arguments.mode](arguments):
        print(json.dumps(result), flush=True)
