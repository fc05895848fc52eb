"""A table with a tenth of its rows in memory. Its disk is read directly, past the page cache.

train      W1's `fit` on a table that has all 34M keys, beside the same in memory
rocksdb    lookups with updates on W1's keys, beside RocksDB with as much memory (needs rocksdict)
large      --keys on a server with a journal: its memory, a shrink beside steps, and a kill
overwrite  the disk's bytes through ten overwrites
disk       random reads of 4 KiB a second, at the depth that the table uses (needs fio)
"""

import argparse
import json
import os
import signal
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import bench_tf_ps
import numpy as np
import workload as w

import tf_ps

ROW_BYTES, WIDTH = 112, w.DIM + 1  # with the default optimiser
ALL_KEYS = sum(w.CARDINALITIES)


def new_table(memory=None, folder=None, **options):
    tiering = memory and tf_ps.Tiering(memory, folder)
    return tf_ps.Table("w1", w.DIM, wide=True, tiering=tiering, **options)


def chunks(counts):
    for slot, count in enumerate(counts):
        for first in range(0, count, w.TABLE_CHUNK):
            yield w.mix(slot, np.arange(first, min(first + w.TABLE_CHUNK, count)))


def fill(table, counts=w.CARDINALITIES):
    for keys in chunks(counts):
        table.push(keys, np.zeros((len(keys), WIDTH), np.float32))
    table.flush()
    return table


def batches(count, seed):
    return [np.unique(keys) for keys, _, _ in w.batches(count, seed)]


def update(table, keys):
    table.push(keys, 0.01 * table.lookup(keys, training=True))


def pulls(table):
    (info,) = table._placed.describe()
    return np.array([info.memory_hits, info.disk_hits])


def warm(table, args):
    """Until its memory has the often-used rows, and not those that were filled in last."""
    for first in range(0, args.warm_steps, 100):
        for keys in batches(100, 1000 + first):
            update(table, keys)


def train(args, folder):
    import keras
    import tensorflow as tf

    tables = {
        "memory": fill(new_table()),
        "tiered": fill(new_table(ALL_KEYS * ROW_BYTES // 10, folder)),
    }
    warm(tables["tiered"], args)
    options = argparse.Namespace(layers=False, tower=args.tower, steps_per_execution=1)
    rounds = {(name, depth): [] for name in tables for depth in (0, 2)}
    for number in range(args.rounds):
        for depth in (0, 2):  # each on batches that the table has not seen
            drawn = w.batches(w.WARMUP + args.steps, 2 * number + bool(depth))
            keys, dense, label = map(np.stack, zip(*drawn, strict=True))
            dataset = tf.data.Dataset.from_tensor_slices(((keys, dense), label))
            for name, table in tables.items():
                keras.utils.set_random_seed(0)
                model, before = bench_tf_ps.build_model(table, options), pulls(table)
                model.pipeline = tf_ps.Pipeline(depth) if depth else None
                (wall, _), _ = bench_tf_ps.timed_fit(model, dataset, args.steps, (), table.flush)
                hits, misses = (pulls(table) - before) / len(drawn)
                step = wall / args.steps
                rounds[name, depth].append(
                    [1e3 * step, misses / (hits + misses or 1), misses / step]
                )
    for depth in (0, 2):
        ours, theirs = np.array(rounds["tiered", depth]), np.array(rounds["memory", depth])
        step, miss_rate, reads = np.median(ours, 0)
        yield {
            "depth": depth,
            "ms_in_memory": np.median(theirs[:, 0]).round(1),
            "ms_tiered": step.round(1),
            "speed": np.median(theirs[:, 0] / ours[:, 0]).round(2),
            "miss_rate": miss_rate.round(3),
            "reads_per_s": round(reads),
        }


class RocksTable:
    """The same rows and rule, with direct reads, a bloom filter, and batched calls."""

    def __init__(self, folder, memory, args):
        import rocksdict as r

        options, blocks = r.Options(raw_mode=True), r.BlockBasedOptions()
        buffers = int(memory * args.write_share)
        blocks.set_block_cache(r.Cache(memory - buffers))
        blocks.set_bloom_filter(10, False)
        blocks.set_cache_index_and_filter_blocks(True)
        blocks.set_pin_l0_filter_and_index_blocks_in_cache(True)
        options.set_block_based_table_factory(blocks)
        options.set_write_buffer_size(buffers // 2)
        options.set_max_write_buffer_number(2)
        options.set_memtable_whole_key_filtering(True)
        options.set_memtable_prefix_bloom_ratio(0.02)
        options.set_compression_type(r.DBCompressionType.none())
        options.set_use_direct_reads(True)
        options.set_use_direct_io_for_flush_and_compaction(True)
        options.increase_parallelism(2)
        self._r, self._unlogged = r, r.WriteOptions()
        self._unlogged.disable_wal = True
        keys = np.sort(np.concatenate(list(chunks(w.CARDINALITIES)))).astype(">u8").view("V8")
        row, paths = bytes(ROW_BYTES - 8), []
        for number, part in enumerate(np.array_split(keys, 64)):
            paths.append(f"{folder}/{number}.sst")
            writer = r.SstFileWriter(options)
            writer.open(paths[-1])
            for key in part.tolist():
                writer[key] = row
            writer.finish()
        self._db, moving = r.Rdict(f"{folder}/db", options), r.IngestExternalFileOptions()
        moving.set_move_files(True)
        self._db.ingest_external_file(paths, moving)
        reading = r.ReadOptions()
        reading.set_async_io(True)
        self._db.set_read_options(reading)

    def update(self, keys):
        names = keys.astype(">u8").view("V8").tolist()
        rows = (
            np.frombuffer(b"".join(self._db.get(names)), np.float32).reshape(len(keys), -1).copy()
        )
        rows[:, :WIDTH] -= 0.001 * rows[:, :WIDTH] + 0.001
        batch = self._r.WriteBatch(raw_mode=True)
        for name, row in zip(names, rows.view(f"V{ROW_BYTES - 8}")[:, 0].tolist(), strict=True):
            batch.put(name, row)
        self._db.write(batch, self._unlogged)


def rocksdb(args, folder):
    table = fill(new_table(ALL_KEYS * ROW_BYTES // 10, folder))
    warm(table, args)
    memory = table.stats()["allocated_bytes"]
    steps = {
        "tf_ps": lambda keys: update(table, keys),
        "rocksdb": RocksTable(folder, memory, args).update,
    }
    for keys in batches(args.rocksdb_warm_steps, 999):
        steps["rocksdb"](keys)
    rates = {name: [] for name in steps}
    for number in range(args.rounds):
        drawn = batches(args.steps, number)
        for name, step in steps.items():
            began = time.perf_counter()
            for keys in drawn:
                step(keys)
            table.flush()
            rates[name].append(sum(map(len, drawn)) / (time.perf_counter() - began))
    ratio = np.median(np.divide(rates["tf_ps"], rates["rocksdb"])).round(1)
    yield {"memory": memory, "ratio": ratio, **{k: np.round(v).tolist() for k, v in rates.items()}}


def large(args, folder):
    def peak_bytes():
        status = Path(f"/proc/{cluster.pids[0]}/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])

    def steps_until(done):
        random, times = np.random.default_rng(len(table)), []
        while not done(times):
            keys = w.mix(0, np.unique(random.zipf(1.05, 4096) % args.keys))
            began = time.perf_counter()
            update(table, keys)
            times.append(time.perf_counter() - began)
        return {"median_ms": round(1e3 * np.median(times)), "longest_ms": round(1e3 * max(times))}

    with tf_ps.local_cluster(1, data_dir=folder, timeout=120) as cluster:
        began, table = time.monotonic(), fill(new_table(args.memory), [args.keys])
        stats = table.stats()
        hot = stats["rows_in_memory"] * (ROW_BYTES + 9)
        yield {
            "fill_s": round(time.monotonic() - began),
            "peak_resident": peak_bytes(),
            "bytes_a_cold_key": round((stats["allocated_bytes"] - hot) / stats["rows_on_disk"], 1),
            **{name: stats[name] for name in ("rows", "rows_in_memory", "disk_bytes")},
        }
        yield {"steps": "quiet", **steps_until(lambda times: len(times) == 500)}
        # Of the keys that were only filled in, every other one has another show.
        for keys in chunks([args.keys // 50]):
            table.push(keys[::2], np.zeros((len(keys[::2]), WIDTH), np.float32))
        for retention in (
            tf_ps.Retention(decay=0.98, min_score=0.05),
            tf_ps.Retention(min_score=0.1),
        ):
            if retention.decay == 1:
                yield from recover(cluster, table)
            table.retention, evicted, began = retention, [], time.monotonic()
            with tf_ps.connect(cluster.addresses) as other:
                shrink = tf_ps.Table.attach("w1", cluster=other).shrink
                thread = threading.Thread(target=lambda: evicted.append(shrink()))  # noqa: B023
                thread.start()
                steps = steps_until(lambda _: not thread.is_alive())  # noqa: B023
            seconds = round(time.monotonic() - began)
            yield {"steps": "beside a shrink", **steps, "evicted": evicted[0], "shrink_s": seconds}
            if retention.decay != 1:
                yield {"peak_resident": peak_bytes()}


def recover(cluster, table):
    keys = w.mix(0, np.arange(0, 10**6, 100))
    before, began = (len(table), table.lookup(keys).tobytes()), time.monotonic()
    os.kill(cluster.pids[0], signal.SIGKILL)
    after = len(table), table.lookup(keys).tobytes()
    yield {"answers_after_s": round(time.monotonic() - began, 1), "same": before == after}


def overwrite(args, scratch):
    keys = w.mix(0, np.arange(args.overwritten))
    for where in ("journal", "embedded"):
        folder = tempfile.mkdtemp(dir=scratch)
        with tf_ps.local_cluster(1, data_dir=folder) if where == "journal" else tf_ps.embedded():
            table, sizes = new_table(len(keys) * ROW_BYTES // 10, folder), []
            for number in range(11):
                for batch in np.random.default_rng(number).permutation(keys).reshape(-1, 50_000):
                    table.push(batch, np.ones((len(batch), WIDTH), np.float32))
                    usage = subprocess.run(["du", "-sB1", folder], capture_output=True).stdout
                    sizes.append([table.stats()["disk_bytes"], int(usage.split()[0])])
            cold, whole = (np.max(sizes, 0) / table.stats()["row_bytes"]).round(2)
            yield {"table": where, "cold_files_to_rows": cold, "directory_to_rows": whole}


def disk(args, folder):
    flags = "--rw=randread --bs=4k --direct=1 --ioengine=libaio --iodepth=256 --size=2G --runtime=5"
    command = [
        "fio",
        "--name=reads",
        f"--directory={folder}",
        "--output-format=json",
        *flags.split(),
    ]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    yield {"reads_per_s": round(report["jobs"][0]["read"]["iops"])}


if __name__ == "__main__":
    parser = w.parser(__doc__, ("train", "rocksdb", "large", "overwrite", "disk"))
    parser.add_argument("--folder", default="/var/tmp", help="on the disk to use")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm-steps", type=int, default=600)
    parser.add_argument("--rocksdb-warm-steps", type=int, default=100)
    parser.add_argument("--write-share", type=float, default=0.5, help="of RocksDB's memory")
    parser.add_argument("--keys", type=int, default=100_000_000, help="for `large`")
    parser.add_argument("--overwritten", type=int, default=2_000_000, help="keys, for `overwrite`")
    parser.add_argument("--memory", type=int, default=600_000_000, help="for `large`")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        for result in globals()[arguments.mode](arguments, scratch):
            print(json.dumps(result), flush=True)
