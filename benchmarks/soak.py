"""Trains on keys that keep changing, and samples the memory, threads and files of every process.

Two servers with journals, tokens and metrics. One table has a budget and the other is shrunk.
Deltas are exported, and short-lived clients come and go.
"""

import argparse
import json
import logging
import os
import secrets
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import workload as w

import tf_ps
from tf_ps.client.processes import ServerProcesses

KEYS_A_STEP, NEW_A_STEP, STEPS_A_DAY, LIVE_KEYS = 5000, 1000, 100, 100_000


def sample(pids, folder):
    values = {}
    for name, pid in pids.items():
        values[f"{name} MiB"] = w.rss_bytes(pid) >> 20
        values[f"{name} threads"] = len(os.listdir(f"/proc/{pid}/task"))
        values[f"{name} files"] = len(os.listdir(f"/proc/{pid}/fd"))
    size = 0
    for file in folder.glob("data/*/*"):
        with suppress(FileNotFoundError):
            size += file.stat().st_size
    return values | {"disk MiB": size >> 20}


def soak(minutes, folder):
    os.environ["TF_PS_TOKEN"] = secrets.token_hex()
    flags = ["--metrics=127.0.0.1:0", f"--root={folder}/exports"]
    servers = ServerProcesses(2, flags, folder / "data")
    random, samples, step = np.random.default_rng(0), [], 0
    gradients = random.standard_normal((KEYS_A_STEP, w.DIM), np.float32)
    with tf_ps.connect(servers.addresses, timeout=300):
        tables = [
            tf_ps.Table("budget", w.DIM, retention=tf_ps.Retention(max_bytes=20 << 20)),
            tf_ps.Table("shrunk", w.DIM, retention=tf_ps.Retention(max_unseen_days=1)),
        ]
        pids = {"client": os.getpid()} | {
            f"server {i}": p.pid for i, p in enumerate(servers.processes)
        }
        began = time.monotonic()
        while (elapsed := time.monotonic() - began) < 60 * minutes:
            for _ in range(STEPS_A_DAY):
                step += 1
                keys = w.mix(0, step * NEW_A_STEP + random.integers(LIVE_KEYS, size=KEYS_A_STEP))
                for table in tables:
                    table.lookup(keys, training=True)
                    table.push(keys, gradients)
            tables[1].shrink()
            for table in tables:
                (table.save_delta if samples else table.save_base)(folder / "exports" / table.name)
            shutil.rmtree(folder / "exports")
            with tf_ps.connect(servers.addresses, timeout=300):
                tf_ps.Table.attach("shrunk").push(keys, gradients)
            samples.append((elapsed, sample(pids, folder)))
            print(round(elapsed), samples[-1][1], file=sys.stderr)
        rows = [len(table) for table in tables]
    servers.stop()
    quarters = [[v for at, v in samples if int(at / minutes / 15) == n] for n in range(4)]
    medians = {
        name: [statistics.median(v[name] for v in q) for q in quarters] for name in samples[0][1]
    }
    return {"steps": step, "keys_seen": step * NEW_A_STEP, "rows": rows, "by_quarter": medians}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    logging.getLogger("tf_ps").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(soak(parser.parse_args().minutes, Path(folder))))


if __name__ == "__main__":
    main()
