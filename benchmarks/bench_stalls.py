"""The slowest pull, push and health check beside each operation that goes over a whole table.

The server has a journal. Another process pulls and pushes 1,000 keys without pause.
"""

import argparse
import json
import multiprocessing
import tempfile
import time

import grpc
import numpy as np
import workload as w
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tf_ps
from tf_ps.client.processes import ServerProcesses

KEYS, CALLS = 1000, ("pull", "push", "health")


def probe(address, rows, slowest, rounds, new_keys):
    random, gradients = np.random.default_rng(1), np.ones((KEYS, w.DIM + 1), np.float32)
    with tf_ps.connect(address), grpc.insecure_channel(address) as channel:
        table, health = tf_ps.Table.attach("t"), health_pb2_grpc.HealthStub(channel)
        while True:
            keys = w.mix(new_keys.value, random.integers(rows, size=KEYS))
            times = [time.perf_counter()]
            table.lookup(keys)
            times.append(time.perf_counter())
            table.push(keys, gradients)
            table.flush()
            times.append(time.perf_counter())
            health.Check(health_pb2.HealthCheckRequest())
            times.append(time.perf_counter())
            slowest[:] = np.maximum(slowest, np.diff(times))
            rounds.value += 1


def measure(args, folder, address):
    cluster = tf_ps.connect(address)
    # One row in ten has a single show, and goes at the shrink.
    retention = tf_ps.Retention(decay=0.9, min_score=0.12)
    table = tf_ps.Table("t", w.DIM, wide=True, retention=retention)
    gradients = np.ones((w.TABLE_CHUNK, w.DIM + 1), np.float32)
    for numbers in np.arange(args.rows).reshape(-1, w.TABLE_CHUNK):
        table.push(w.mix(0, numbers), gradients, show=1.0 + (numbers % 10 > 0))
    table.flush()

    spawn = multiprocessing.get_context("spawn")
    slowest, rounds, new_keys = spawn.RawArray("d", 3), spawn.RawValue("q"), spawn.RawValue("q")
    prober = spawn.Process(target=probe, args=(address, args.rows, slowest, rounds, new_keys))
    prober.start()

    def wait_for_rounds(count):
        last = rounds.value + count
        while rounds.value < last and prober.is_alive():
            time.sleep(0.01)

    def evict():
        """The probe's new keys keep the table at its budget."""
        table.retention = tf_ps.Retention(max_bytes=table.stats()["row_bytes"] + (1 << 20))
        new_keys.value = 1
        wait_for_rounds(1500)
        assert table.stats()["evicted_for_memory"] > 1000 * KEYS

    operations = {
        "nothing": lambda: wait_for_rounds(1000),
        "snapshot": cluster.purge,
        "base": lambda: table.save_base(f"{folder}/base"),
        "delta": lambda: table.save_delta(f"{folder}/delta"),
        "shrink": table.shrink,
        "evictions": evict,
    }
    result = {"rows": args.rows}
    try:
        wait_for_rounds(50)
        for name, operation in operations.items():
            slowest[:], began = [0] * len(CALLS), time.perf_counter()
            operation()
            result[f"{name}_s"] = round(time.perf_counter() - began, 1)
            wait_for_rounds(2)
            result |= {
                f"{name}_{c}_ms": round(1e3 * s) for c, s in zip(CALLS, slowest, strict=True)
            }
    finally:
        prober.kill()
        cluster.close()
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--under", help="a folder on the disk to measure")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.under) as folder:
        server = ServerProcesses(1, [f"--root={folder}", "--compact-after=1T"], f"{folder}/data")
        try:
            print(json.dumps(measure(args, folder, server.addresses[0])))
        finally:
            server.stop()


if __name__ == "__main__":
    main()
