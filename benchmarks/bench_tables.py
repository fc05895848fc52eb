"""What many tables cost.

latency   A step and a prediction with 1 and with 26 tables, behind a proxy that adds 10 ms.
many      The first step, save and get_weights of a model with 100 tables, and their memory.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

import numpy as np

import tf_ps

BATCH, STEPS = 256, 60


async def proxy(host, port, seconds):
    """Each way takes half of the time, and data in flight holds nothing else up."""
    loop = asyncio.get_running_loop()

    async def forward(reader, writer):
        while data := await reader.read(1 << 20):
            loop.call_later(seconds / 2, writer.write, data)
        loop.call_later(seconds / 2, writer.close)

    async def connect(near_reader, near_writer):
        far_reader, far_writer = await asyncio.open_connection(host, port)
        await asyncio.gather(forward(near_reader, far_writer), forward(far_reader, near_writer))

    listener = await asyncio.start_server(connect, "127.0.0.1", 0)
    print(f"127.0.0.1:{listener.sockets[0].getsockname()[1]}", flush=True)
    await listener.serve_forever()


@contextmanager
def announced(*arguments):
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as child:
        try:
            yield child.stdout.readline().split()[-1]
        finally:
            child.terminate()


def model_of(tables, how):
    import keras

    table_of = {f"f{i}": table for i, table in enumerate(tables)}
    x = {name: keras.Input((1,), dtype="int64", name=name) for name in table_of}
    if how == "collection":
        wanted = {name: tf_ps.Feature(table, "sum") for name, table in table_of.items()}
        joined = tf_ps.layers.EmbeddingCollection(wanted, concatenate=True)(x)
    else:
        pooled = [tf_ps.layers.SparseEmbedding(table_of[name], "sum")(x[name]) for name in x]
        joined = keras.layers.Concatenate()(pooled)
    model = tf_ps.Model(x, keras.layers.Dense(1, "sigmoid")(keras.layers.Dense(64, "relu")(joined)))
    model.compile("adam", "binary_crossentropy")
    return model


def batch_of(features, size=BATCH):
    random = np.random.default_rng(0)
    x = {f"f{i}": random.integers(0, 2**40, (size, 1)) for i in range(features)}
    return x, np.float32(random.random((size, 1)) < 0.3)


def latency():
    import tensorflow as tf

    def milliseconds(call, model):
        data = tf.data.Dataset.from_tensors(batch_of(len(model.tables))).repeat(STEPS)
        options = {"shuffle": False} if call == "fit" else {}
        start = time.perf_counter()
        getattr(model, call)(data, verbose=0, **options)
        return 1000 * (time.perf_counter() - start) / STEPS

    # A data connection would go round the proxy.
    serve = "-m", "tf_ps", "server", "--listen=127.0.0.1:0", "--line-port=off", "--quiet"
    with (
        announced(*serve) as server,
        announced(__file__, "proxy", server) as address,
        tf_ps.connect(address),
    ):
        for how in ("collection", "layers"):
            models = [
                model_of([tf_ps.Table(f"{how}{count}-{i}", 8) for i in range(count)], how)
                for count in (1, 26)
            ]
            for name in ("fit", "predict"):
                rounds = [[milliseconds(name, model) for model in models] for _ in range(6)]
                one, many = map(statistics.median, zip(*rounds[1:], strict=True))
                facts = {"ms_1": round(one, 1), "ms_26": round(many, 1)}
                print(
                    json.dumps({"how": how, "call": name, **facts, "ratio": round(many / one, 2)})
                )


def many(how, count=100, rows=5000):
    tables = [tf_ps.Table(f"t{i}", 16) for i in range(count)]
    model, facts = model_of(tables, how), {"how": how}
    for table in tables:
        table.assign(np.arange(rows), np.ones((rows, table.dim), np.float32))
    with tempfile.TemporaryDirectory() as folder:
        for name, work in (
            ("first_step", lambda: model.train_on_batch(*batch_of(count))),
            ("save", lambda: model.save(f"{folder}/model.keras")),
            ("get_weights", model.get_weights),
        ):
            start = time.process_time()
            work()
            facts[f"{name}_cpu_s"] = round(time.process_time() - start, 2)
    for name in ("row_bytes", "allocated_bytes"):
        facts[name] = sum(table.stats()[name] for table in tables)
    print(json.dumps(facts))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("latency")
    parts.add_parser("many").add_argument("how", choices=["layers", "collection"])
    parts.add_parser("proxy").add_argument("server")
    args = parser.parse_args()
    if args.part == "proxy":
        asyncio.run(proxy(*args.server.split(":"), 0.010))
    elif args.part == "many":
        many(args.how)
    else:
        latency()
