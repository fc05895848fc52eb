"""Speed and memory of the readers beside stock `tf.data` pipelines, on generated logs.

    python benchmarks/bench_readers.py [speed] [ratio] [memory] [training]

Each measurement runs in a process of its own and prints one JSON line. `speed` and `ratio` use
one core.
"""

import argparse
import gzip
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np

BATCH = 4096
ROWS = 20_000
COUNTS = [f"I{i}" for i in range(1, 14)]
CATEGORIES = [f"C{i}" for i in range(1, 27)]
FORMATS = ("criteo", "criteo.gz", "parquet", "multislot", "slot-value", "value-slot", "libsvm")
FORMATS += ("tfrecord", "jsonl")


def generate(folder: Path, name: str, copies: int) -> Path:
    """`copies` times the same rows, which are shaped like Criteo's."""
    random = np.random.default_rng(0)
    labels = (random.random(ROWS) < 0.25).astype(int).tolist()
    counts = random.lognormal(2, 2, (ROWS, 13)).astype(int).tolist()
    ranks = random.zipf(1.2, (ROWS, 26)).astype(np.uint64) * np.uint64(26)
    keys = ((ranks + np.arange(26, dtype=np.uint64)) * np.uint64(0x9E3779B97F4A7C15)).tolist()
    empty = (random.random((ROWS, 39)) < 0.1).tolist()

    def criteo(label, numbers, ids, gaps):
        cells = [*map(str, numbers), *(f"{key >> 32:08x}" for key in ids)]
        return "\t".join([str(label), *("" if g else c for c, g in zip(cells, gaps, strict=True))])

    def multislot(label, numbers, ids, _):
        floats = " ".join(f"{x / 100}" for x in numbers)
        return f"1 {label} 13 {floats} " + " ".join(f"1 {key}" for key in ids)

    def slot_value(label, numbers, ids, _):
        tokens = [f"dense:{x / 100}" for x in numbers]
        tokens += [f"{slot}:{key % 1_000_001}" for slot, key in enumerate(ids, 1)]
        return f"click:{label} " + " ".join(tokens)

    def value_slot(label, _, ids, __):
        return f"{label}:1 " + " ".join(f"{key}:{slot}" for slot, key in enumerate(ids, 2))

    def libsvm(label, _, ids, __):
        return f"{label} " + " ".join(f"{index}:1" for index in sorted(k >> 40 for k in ids))

    writers = {"multislot": multislot, "slot-value": slot_value, "value-slot": value_slot}
    write = (writers | {"libsvm": libsvm}).get(name, criteo)
    rows = zip(labels, counts, keys, empty, strict=True)
    text = "".join(write(*row) + "\n" for row in rows).encode()
    path = folder / f"{copies}.{name}"
    if name == "parquet":
        write_parquet(text, path, copies)
        return path
    if name in ("tfrecord", "jsonl"):
        text = with_names(text, path)
    text = gzip.compress(text, 6) if name.endswith(".gz") else text
    with path.open("wb") as file:
        for _ in range(copies):
            file.write(text)
    return path


def write_parquet(criteo: bytes, path: Path, copies: int) -> None:
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    table = pyarrow.csv.read_csv(
        pa.BufferReader(criteo),
        pyarrow.csv.ReadOptions(column_names=["label", *COUNTS, *CATEGORIES]),
        pyarrow.csv.ParseOptions(delimiter="\t"),
    )
    pyarrow.parquet.write_table(pa.concat_tables([table] * copies), path)


def with_names(criteo: bytes, path: Path) -> bytes:
    """The same rows as TFRecord or JSON Lines, without their empty cells."""
    kinds = {"label": int, **dict.fromkeys(COUNTS, float), **dict.fromkeys(CATEGORIES, str)}
    rows = [
        {
            name: kinds[name](cell)
            for name, cell in zip(kinds, line.split("\t"), strict=True)
            if cell
        }
        for line in criteo.decode().splitlines()
    ]
    if path.suffix == ".jsonl":
        return "".join(json.dumps(row) + "\n" for row in rows).encode()
    import tensorflow as tf

    lists = {int: "int64_list", float: "float_list", str: "bytes_list"}
    with tf.io.TFRecordWriter(str(path)) as writer:
        for row in rows:
            example = tf.train.Example()
            for name, value in row.items():
                values = getattr(example.features.feature[name], lists[type(value)]).value
                values.append(value.encode() if isinstance(value, str) else value)
            writer.write(example.SerializeToString())
    return path.read_bytes()


def detect(path: str):
    from tf_ps import data

    slots = ["click", "dense", *CATEGORIES] if path.endswith("multislot") else None
    return data.detect(path, slots=slots)


def ours(path: str, shuffle_buffer: int = 0):
    from tf_ps import data

    return data.read(path, detect(path), batch_size=BATCH, shuffle_buffer=shuffle_buffer)


def stock(path: str):
    """The same keys and numbers from stock ops, parsing whole batches."""
    import tensorflow as tf

    from tf_ps.ops.stock.feature_keys import column_salts, feature_keys

    def criteo(lines):
        defaults = [[0.0]] + [[np.nan]] * 13 + [[""]] * 26
        cells = tf.io.decode_csv(lines, defaults, "\t", use_quote_delim=False)
        ids = feature_keys(tf.stack(cells[14:], 1), column_salts(CATEGORIES))
        return {"ids": ids, "dense": tf.stack(cells[1:14], 1)}, cells[0][:, None]

    def slot_value(lines):
        # It relies on every line having the same tokens in the same order, which ours does not.
        tokens = tf.strings.split(tf.strings.split(lines, " ").flat_values, ":").flat_values
        values = tf.reshape(tokens[1::2], [-1, 40])
        numbers = tf.strings.to_number(values[:, :14])
        ids = tf.strings.to_number(values[:, 14:], tf.int64)
        return {"ids": ids, "dense": numbers[:, 1:]}, numbers[:, :1]

    def packed(columns):
        ids = feature_keys(tf.stack([columns[n] for n in CATEGORIES], 1), column_salts(CATEGORIES))
        dense = tf.stack([columns[name] for name in COUNTS], 1)
        return {"ids": ids, "dense": dense}, tf.cast(columns["label"], tf.float32)[:, None]

    features = {"label": tf.io.FixedLenFeature([], tf.int64)}
    features |= dict.fromkeys(COUNTS, tf.io.FixedLenFeature([], tf.float32, np.nan))
    features |= dict.fromkeys(CATEGORIES, tf.io.FixedLenFeature([], tf.string, ""))
    if path.endswith("tfrecord"):
        records = tf.data.TFRecordDataset(path, buffer_size=2 << 20).batch(BATCH)
        return records.map(lambda each: packed(tf.io.parse_example(each, features))).prefetch(2)
    if path.endswith("jsonl"):

        def blocks():
            for batch in json_batches(path):
                texts = {name: batch[name].fill_null(b"") for name in CATEGORIES}
                columns = {name: texts.get(name, batch[name]) for name in features}
                yield {name: x.to_numpy(zero_copy_only=False) for name, x in columns.items()}

        spec = {name: tf.TensorSpec([None], each.dtype) for name, each in features.items()}
        columns = tf.data.Dataset.from_generator(blocks, output_signature=spec)
        return columns.map(packed).rebatch(BATCH).prefetch(2)
    parse = criteo if path.endswith("criteo") else slot_value
    return tf.data.TextLineDataset(path).batch(BATCH).map(parse).prefetch(2)


def json_batches(path: str):
    """pyarrow's streaming reader, told the types."""
    import pyarrow as pa
    import pyarrow.json

    types = dict.fromkeys(COUNTS, pa.float32()) | dict.fromkeys(CATEGORIES, pa.binary())
    return pyarrow.json.open_json(
        path,
        pyarrow.json.ReadOptions(use_threads=False, block_size=2 << 20),
        pyarrow.json.ParseOptions(pa.schema({"label": pa.int64(), **types})),
    )


def timed(run, clock=time.perf_counter) -> float:
    start = clock()
    run()
    return clock() - start


def count_rows(dataset) -> int:
    return sum(len(labels) for _, labels in dataset)


def measure_speed(path: str, reader: str) -> dict:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    dataset = ours(path) if reader == "tf_ps" else stock(path)
    rows = count_rows(dataset)
    seconds = np.median([timed(lambda: count_rows(dataset)) for _ in range(5)])
    megabytes = os.path.getsize(path) / 1e6
    return {"rows_per_s": round(rows / seconds), "mb_per_s": round(megabytes / seconds)}


def measure_ratio(path: str, _: str) -> dict:
    """CPU time of passes that take turns, so that other work on the machine affects all alike."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    passes = {"tf_ps": partial(count_rows, ours(path)), "stock": partial(count_rows, stock(path))}
    if path.endswith("jsonl"):
        passes["pyarrow_without_keys"] = lambda: sum(map(len, json_batches(path)))
    (rows,) = {run() for run in passes.values()}
    times = np.array([[timed(run, time.process_time) for run in passes.values()] for _ in range(5)])
    ratios = dict(zip(passes, np.median(times / times[:, :1], axis=0).round(2), strict=True))
    return {"rows_per_cpu_s": round(rows / np.median(times[:, 0])), "cpu_time": ratios}


def measure_memory(path: str, _: str) -> dict:
    rows = count_rows(ours(path, shuffle_buffer=100_000))
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return {"rows": rows, "peak_mb": int(peak[1]) // 1024}


def measure_training(path: str, _: str) -> dict:
    """Epochs of `tf-ps train`'s model, by turns from the file and from batches in memory."""
    import tf_ps
    from tf_ps import data
    from tf_ps.config.recipe import Recipe
    from tf_ps.models.runs import building

    warnings.filterwarnings("ignore", "Your input ran out of data")
    layout = detect(path)
    model = building.build(Recipe(), layout, tf_ps.embedded(), None).model
    disk = data.read(path, layout, batch_size=BATCH, shuffle_buffer=100_000)
    memory = disk.cache()
    rows = count_rows(memory)

    def speed(dataset) -> float:
        return rows / timed(lambda: model.fit(dataset, shuffle=False, verbose=0))

    speed(memory)
    from_disk, in_memory = np.median([(speed(disk), speed(memory)) for _ in range(3)], axis=0)
    ratio = round(from_disk / in_memory, 2)
    return {
        "disk_rows_per_s": round(from_disk),
        "memory_rows_per_s": round(in_memory),
        "ratio": ratio,
    }


def run(kind: str, path: Path, reader: str = "tf_ps") -> None:
    command = [sys.executable, __file__, "--measure", kind, str(path), reader]
    quiet = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3"}
    result = subprocess.run(command, env=quiet, check=True, stdout=subprocess.PIPE, text=True)
    name = path.name.partition(".")[2]
    print(json.dumps({"kind": kind, "format": name, "reader": reader, **json.loads(result.stdout)}))


def main() -> None:
    measures = {"speed": measure_speed, "memory": measure_memory, "training": measure_training}
    measures["ratio"] = measure_ratio
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"any of {', '.join(measures)}; by default all")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        kind, path, reader = arguments.measure
        print(json.dumps(measures[kind](path, reader)))
        return
    if unknown := set(arguments.kinds) - set(measures):
        parser.error(f"unknown: {', '.join(unknown)}")

    kinds = arguments.kinds or list(measures)
    for name in arguments.formats:
        with tempfile.TemporaryDirectory() as folder:
            if "speed" in kinds:
                path = generate(Path(folder), name, 50)
                run("speed", path)
            if "speed" in kinds and name in ("criteo", "slot-value"):
                run("speed", path, "stock")
            if "ratio" in kinds and name in ("tfrecord", "jsonl"):
                run("ratio", generate(Path(folder), name, 10))
            if "memory" in kinds and name in (
                "criteo",
                "parquet",
                "multislot",
                "tfrecord",
                "jsonl",
            ):
                for copies in (25, 250):
                    run("memory", generate(Path(folder), name, copies))
            if "training" in kinds and name == "criteo":
                run("training", generate(Path(folder), name, 25))


if __name__ == "__main__":
    main()
