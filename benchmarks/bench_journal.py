"""What a data directory costs.

cost      W1 under `model.fit` against one server: without a journal, with one, and with --sync
recovery  the seconds from starting a server to its first answer, at the worst moment for a kill
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import workload as w
from bench_tf_ps import OPTIMIZERS, build_model, key_chunks

import tf_ps
from tf_ps.client.processes import ServerProcesses
from tf_ps.server.wal.compactor import JOURNAL_TO_ROWS

STEPS_A_TURN = 50


def cost(args, folder):
    """The three take turns in one process, so that a slow spell of the machine hits all alike."""
    import keras
    import tensorflow as tf

    args.layers, args.steps_per_execution = False, 1
    flags = {"plain": [], "journal": [], "sync": ["--sync"]}
    servers = {
        name: ServerProcesses(1, extra, None if name == "plain" else folder / name)
        for name, extra in flags.items()
    }
    runs, seconds, idle = {}, {name: [] for name in flags}, dict.fromkeys(flags, 0.0)
    for name, processes in servers.items():
        keras.utils.set_random_seed(0)
        tf_ps.connect(processes.addresses)
        table = tf_ps.Table("w1", w.DIM, wide=True, optimizer=OPTIMIZERS["per_weight"]())
        runs[name] = table, build_model(table, args)
    # With the tuner on, a `fit` can end by waiting for its thread: up to as long again.
    untuned = tf.data.Options()
    untuned.autotune.enabled = False
    batches, snapshots = w.batches(STEPS_A_TURN * (args.turns + 1)), set()
    for turn in range(args.turns + 1):
        mine = batches[turn * STEPS_A_TURN : (turn + 1) * STEPS_A_TURN]
        keys, dense, label = map(np.stack, zip(*mine, strict=True))
        dataset = tf.data.Dataset.from_tensor_slices(((keys, dense), label)).with_options(untuned)
        for name, (table, model) in list(runs.items())[:: (-1) ** turn]:
            began = time.perf_counter()
            model.fit(dataset, shuffle=False, verbose=0)
            table.flush()
            trained = time.perf_counter()
            while (folder / name / "server-0" / "draft").exists():  # it pays for its own snapshot
                time.sleep(0.002)
            seconds[name].append(time.perf_counter() - began)
            idle[name] += bool(turn) * (time.perf_counter() - trained)
        snapshots.update(folder.glob("journal/*/snapshot-*"))
    rows = len(table)
    for name, processes in servers.items():
        runs[name][0].cluster.close()
        processes.stop()
    totals = {name: sum(times[1:]) for name, times in seconds.items()}  # the first turn warms up
    examples = args.turns * STEPS_A_TURN * w.BATCH
    return {
        "tower": args.tower,
        "rows": rows,
        "snapshots": len(snapshots),
        "examples_per_s": {name: round(examples / total) for name, total in totals.items()},
        "time_against_plain": {n: round(total / totals["plain"], 3) for n, total in totals.items()},
        "of_which_idle": {n: round(waited / totals["plain"], 3) for n, waited in idle.items()},
    }


def recovery(args, folder):
    def start(address):
        command = [sys.executable, "-m", "tf_ps", "server", f"--listen={address}"]
        process = subprocess.Popen([*command, f"--data-dir={folder}"], stdout=subprocess.PIPE)
        return process, process.stdout.readline().split()[-1].decode()

    def size(kind):
        return sum(file.stat().st_size for file in folder.glob(f"{kind}-*"))

    def push(keys):
        began = time.perf_counter()
        table.push(keys, gradients)
        table.flush()
        return time.perf_counter() - began

    process, address = start("127.0.0.1:0")
    try:
        with tf_ps.connect(address), ThreadPoolExecutor(1) as pool:
            table = tf_ps.Table("t", w.DIM, wide=True, optimizer=OPTIMIZERS["per_weight"]())
            gradients = np.ones((25_000, w.DIM + 1), np.float32)
            for keys in (chunks := key_chunks(args.keys, 0).reshape(-1, len(gradients))):
                push(keys)
            again = iter(np.tile(chunks, (20, 1)))
            draft, usual, meanwhile = folder / "draft", [], []
            while not draft.exists():
                usual.append(push(next(again)))
            while draft.exists():
                meanwhile.append(push(next(again)))
            time.sleep(2)  # for the old files to go
            # Just short of the next compaction.
            while size("journal") < 0.99 * JOURNAL_TO_ROWS * size("snapshot"):
                push(next(again))
            result = {"journal_mb": size("journal") >> 20, "snapshot_mb": size("snapshot") >> 20}
            before, seconds = table.stats(), []
            for _ in range(3):
                process.kill()
                process.wait()
                forget_cached(folder)
                began = time.perf_counter()
                started = pool.submit(start, address)
                table.lookup([1])
                seconds.append(round(time.perf_counter() - began, 1))
                process = started.result()[0]
                after = table.stats()
                assert (after["rows"], after["show"]) == (args.keys, before["show"])
            began = time.perf_counter()
            table.shrink()
            shrink = time.perf_counter() - began
    finally:
        process.kill()
    return result | {
        "rows": args.keys,
        "seconds_to_first_answer": seconds,
        "median_push_ms": round(1e3 * statistics.median(usual), 1),
        "slowest_push_during_snapshot_ms": round(1e3 * max(meanwhile), 1),
        "shrink_s": round(shrink, 2),
    }


def forget_cached(folder):
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mode", choices=("cost", "recovery"))
    parser.add_argument("--tower", choices=w.TOWERS, default="full")
    parser.add_argument("--turns", type=int, default=10, help=f"of {STEPS_A_TURN} steps each")
    parser.add_argument("--keys", type=int, default=w.TABLE_KEYS)
    parser.add_argument("--under", help="a folder on the disk to measure")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.under) as folder:
        print(json.dumps({"cost": cost, "recovery": recovery}[args.mode](args, Path(folder))))


if __name__ == "__main__":
    main()
