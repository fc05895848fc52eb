"""Saves and loads a table of 16 + 1 weights with the default optimiser, pulling meanwhile."""

import argparse
import json
import tempfile
import threading
import time

import numpy as np
import workload as w

import tf_ps


def watched(action, pids, meanwhile=None):
    """Seconds, the most resident bytes, and the seconds of each call of `meanwhile`."""
    thread, peak, calls = threading.Thread(target=action), 0, []
    start = time.perf_counter()
    thread.start()
    while thread.is_alive():
        peak = max(peak, sum(map(w.rss_bytes, pids)))
        if meanwhile:
            before = time.perf_counter()
            meanwhile()
            calls.append(time.perf_counter() - before)
        thread.join(0.02)
    return time.perf_counter() - start, peak, calls


def measure(args, folder, pids):
    table = tf_ps.Table("saved", w.DIM, wide=True)
    gradients = np.random.default_rng(0).normal(size=(w.TABLE_CHUNK, w.DIM + 1)).astype("float32")
    for start in range(0, args.keys, w.TABLE_CHUNK):
        keys = w.mix(0, np.arange(start, start + w.TABLE_CHUNK))
        table.push(keys, gradients)
    sample = table.lookup(keys)
    resident = sum(map(w.rss_bytes, pids))
    saving, save_peak, pulls = watched(
        lambda: table.save(folder), pids, lambda: table.lookup(keys[:1000])
    )
    table.assign(keys, gradients)
    loading, load_peak, _ = watched(lambda: table.load(folder), pids)
    assert len(table) == args.keys
    assert np.array_equal(table.lookup(keys), sample)
    return {
        "peer": "tf_ps_checkpoint",
        "save_rows_per_s": round(args.keys / saving),
        "load_rows_per_s": round(args.keys / loading),
        "save_extra_mib": (save_peak - resident) >> 20,
        "load_extra_mib": (load_peak - resident) >> 20,
        "slowest_pull_ms": round(1e3 * max(pulls), 1),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=w.TABLE_KEYS)
    parser.add_argument("--server", action="store_true", help="which writes under its --root")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        tf_ps.local_cluster(1, root=folder) if args.server else tf_ps.embedded() as cluster,
    ):
        print(json.dumps(measure(args, folder, ["self", *cluster.pids])))
