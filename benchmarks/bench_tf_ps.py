"""W1 on tf_ps, through its public API and `model.fit`.

embedded  the table in the training process
server    the table in one server process
table     no model: resident bytes per key and raw speed, embedded or with --server
decay     the speed of an embedded table with `dense_decay`, over that of one without
"""

import dataclasses
import json
import time

import numpy as np
import one_server
import workload as w

import tf_ps

TURNS, TURN = 61, 12  # and the timed steps of each
OPTIMIZERS = {
    "per_weight": lambda: tf_ps.optimizers.Adagrad(w.SPARSE_LR, w.INIT_ACCUMULATOR, epsilon=0),
    "per_row": tf_ps.optimizers.ShowAdagrad,
}


def optimizer_of(args):
    return OPTIMIZERS[args.accumulators]()


def build_model(table, args):
    import keras

    if not args.layers:
        model = tf_ps.models.WideDeep(table, tower=w.TOWERS[args.tower])
    else:
        keys, dense = keras.Input((w.SLOTS,), dtype="int64"), keras.Input((w.DENSE,))
        deep, wide = tf_ps.layers.SparseEmbedding(table, return_wide=True)(keys)
        x = keras.layers.concatenate([keras.layers.Flatten()(deep), dense])
        for size in w.TOWERS[args.tower]:
            x = keras.layers.Dense(size, "relu")(x)
        logit = keras.layers.Dense(1)(x) + keras.ops.sum(wide, 1)
        model = tf_ps.Model([keys, dense], keras.activations.sigmoid(logit))
    adam = keras.optimizers.Adam(w.DENSE_LR)
    model.compile(adam, "binary_crossentropy", steps_per_execution=args.steps_per_execution)
    return model


def timed_fit(model, dataset, steps, pids=(), finish=lambda: None, warmup=w.WARMUP):
    """Returns the clock over the steps after the warm-up, and the mean loss of the last ten."""
    import keras

    marks = {}

    def after(step, logs):
        done = step + 1
        if done in (warmup, warmup + steps):
            finish()
            marks[done] = w.clock(*pids)
        if done == warmup + steps - 10:
            model.reset_metrics()

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=after)
    history = model.fit(dataset, shuffle=False, verbose=0, callbacks=[callback])
    return marks[warmup + steps] - marks[warmup], round(history.history["loss"][0], 4)


def train(args, pids):
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    table = tf_ps.Table("w1", w.DIM, wide=True, optimizer=optimizer_of(args))
    keys, dense, label = map(np.stack, zip(*w.batches(w.WARMUP + args.steps), strict=True))
    dataset = tf.data.Dataset.from_tensor_slices(((keys, dense), label))
    if args.prefetch:
        dataset = tf_ps.data.prefetch_rows(dataset, table, depth=args.prefetch)
    elapsed, loss = timed_fit(build_model(table, args), dataset, args.steps, pids, table.flush)
    hits = table.stats()["prefetch_hits"]
    extra = {"final_loss": loss, "prefetch_hits": hits, "tensorflow": tf.__version__}
    return w.result(f"tf_ps_{args.mode}", args, elapsed, **extra)


def decay(args, _):
    """The two take turns in one process, since the machine drifts by more than they differ."""
    import tensorflow as tf

    optimizers = [dataclasses.replace(optimizer_of(args), dense_decay=d) for d in (0, 0.01)]
    tables = [tf_ps.Table(f"t{i}", w.DIM, wide=True, optimizer=o) for i, o in enumerate(optimizers)]
    models, seconds = [build_model(table, args) for table in tables], np.zeros((TURNS, 2))
    for turn in range(TURNS):
        keys, dense, label = map(np.stack, zip(*w.batches(2 + TURN, seed=turn), strict=True))
        dataset = tf.data.Dataset.from_tensor_slices(((keys, dense), label))
        for i in (0, 1) if turn % 2 else (1, 0):
            seconds[turn, i] = timed_fit(models[i], dataset, TURN, (), tables[i].flush, 2)[0][0]
    plain, decaying = seconds[1:].T
    ratios = {"median": np.median(plain / decaying), "of_totals": plain.sum() / decaying.sum()}
    return json.dumps({name: round(ratio, 3) for name, ratio in ratios.items()})


def key_chunks(count, seed):
    """As workload.table_chunks, for any number of keys."""
    return w.mix(0, np.random.default_rng(seed).permutation(count)).reshape(-1, w.TABLE_CHUNK)


def table_alone(args, pids):
    table = tf_ps.Table(
        "alone",
        w.DIM,
        wide=True,
        optimizer=optimizer_of(args),
        precision=args.precision,
        counts=not args.no_counts,
        admission=tf_ps.admission.ScoreThreshold(10) if args.short_rows else None,
    )
    gradients = np.ones((w.TABLE_CHUNK, w.DIM + 1), np.float32)
    first, again = key_chunks(args.keys, 0), key_chunks(args.keys, 1)[:50].copy()

    def update(keys):
        table.lookup(keys, training=True)
        table.push(keys, gradients)

    def rate(function, chunks):
        """Keys per second, and the slowest call in milliseconds."""
        times = [time.perf_counter()]
        for keys in chunks:
            function(keys)
            times.append(time.perf_counter())
        table.flush()
        per_second = chunks.size / (time.perf_counter() - times[0])
        return round(per_second), round(1e3 * np.diff(times).max(), 1)

    rate(update, first[[0] * 5])  # scratch buffers are not counted, as for the peers
    before = w.rss_bytes(*pids)
    inserts, slowest = rate(update, first[1:])
    grown = w.rss_bytes(*pids) - before
    assert len(table) == args.keys
    result = {
        "peer": "tf_ps_table",
        "keys": args.keys,
        "bytes_per_key": round(grown / first[1:].size, 1),
        "insert_keys_per_s": inserts,
        "slowest_growing_step_ms": slowest,
        "lookup_keys_per_s": rate(table.lookup, again)[0],
        "lookup_update_keys_per_s": rate(update, again)[0],
    }
    return json.dumps(result)


def main():
    parser = w.parser(__doc__, ("embedded", "server", "table", "decay"))
    parser.add_argument("--accumulators", choices=OPTIMIZERS, default="per_weight")
    parser.add_argument("--layers", action="store_true", help="SparseEmbedding in a tf_ps.Model")
    parser.add_argument("--steps-per-execution", type=int, default=1, choices=(1, 5, 10))
    parser.add_argument("--prefetch", type=int, default=0, help="the depth of prefetch_rows")
    parser.add_argument("--delay-ms", type=float, help="added to each pull and push by the server")
    parser.add_argument("--server", action="store_true", help="for `table`")
    one_server.add_options(parser)
    parser.add_argument("--keys", type=int, default=w.TABLE_KEYS, help="for `table`")
    parser.add_argument("--precision", default="float32", help="for `table`")
    parser.add_argument("--no-counts", action="store_true", help="for `table`")
    parser.add_argument("--short-rows", action="store_true", help="no key earns its vector")
    args = parser.parse_args()
    run = {"table": table_alone, "decay": decay}.get(args.mode, train)
    if args.delay_ms is not None:
        from delayed_server import delayed_server

        with delayed_server(args.delay_ms / 1e3) as (address, pid), tf_ps.connect(address):
            print(run(args, [pid]))
        return
    if args.mode == "server" or args.server:
        with one_server.one_server(args) as server:
            print(run(args, [server.pid]))
        return
    print(run(args, []))


if __name__ == "__main__":
    main()
