"""W2 on tf_ps: a functional `tf_ps.Model` with 27 named inputs, under `model.fit`."""

import argparse
from contextlib import nullcontext

import keras
import one_server
import tensorflow as tf
import workload as w
import workload2 as w2
from bench_tf_ps import timed_fit

import tf_ps


def build_model(layers):
    tables = [tf_ps.Table(f"t{i}", width) for i, width in enumerate(w2.WIDTHS)]
    features = {f"f{i}": tf_ps.Feature(table) for i, table in enumerate(tables)}
    features["history"] = tf_ps.Feature(tables[w2.SHARED], combiner="sum")
    inputs = {
        name: keras.Input((w2.HISTORY,) if feature.combiner else (), dtype="int64", name=name)
        for name, feature in features.items()
    }
    if layers:
        x = keras.layers.concatenate(
            [
                tf_ps.layers.SparseEmbedding(feature.table, feature.combiner)(inputs[name])
                for name, feature in features.items()
            ]
        )
    else:
        x = tf_ps.layers.EmbeddingCollection(features, concatenate=True)(inputs)
    model = tf_ps.Model(inputs, keras.layers.Dense(1, "sigmoid")(x))
    model.compile(keras.optimizers.Adam(w.DENSE_LR), "binary_crossentropy")
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=("embedded", "server"))
    parser.add_argument("--layers", action="store_true", help="a layer each, not one collection")
    one_server.add_options(parser)
    args = parser.parse_args()
    keras.utils.set_random_seed(0)
    keys, history, label = w2.batches()
    inputs = {f"f{i}": keys[..., i] for i in range(w.SLOTS)} | {"history": history}
    dataset = tf.data.Dataset.from_tensor_slices((inputs, label))
    with one_server.one_server(args) if args.mode == "server" else nullcontext() as server:
        model, pids = build_model(args.layers), [server.pid] if server else []

        def flush():
            for table in model.tables:
                table.flush()

        elapsed, loss = timed_fit(model, dataset, w2.STEPS, pids, flush, w2.WARMUP)
    print(w2.result(f"tf_ps_{args.mode}", elapsed, loss))


if __name__ == "__main__":
    main()
