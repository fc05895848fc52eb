"""W1 on stock TensorFlow. Embeddings are hashed into 2^22 rows.

floor   the Keras tower alone on ready-made activations, with the gradients for them
fit     keras.layers.Embedding under model.fit
raw     custom step: unique, gather, fused sparse Adagrad kernel
remote  as raw, with the tables in one ps process
pss     ParameterServerStrategy: coordinator + 1 worker + 1 ps, every variable on the ps
"""

import itertools

import keras
import loopback
import numpy as np
import tensorflow as tf
import tf_common
import workload as w


def tower_step(args):
    """A function that trains the Keras tower and returns (loss, d deep, d wide)."""
    tower, adam = tf_common.keras_tower(keras, args.tower), keras.optimizers.Adam(w.DENSE_LR)
    adam.build(tower.trainable_variables)
    return differentiate(tower, tower.trainable_variables, adam.apply, args.xla)


def differentiate(tower, weights, apply, xla=False):
    @tf.function(jit_compile=xla)
    def step(deep, wide, dense, label):
        with tf.GradientTape() as tape:
            tape.watch([deep, wide])
            loss = tf_common.loss(tower, deep, wide, dense, label)
        d_deep, d_wide, *grads = tape.gradient(loss, [deep, wide, *weights])
        apply(grads)
        return loss, d_deep, d_wide

    return step


def hashed_tables():
    """(weights, Adagrad accumulator) for the deep and the wide table."""
    return [
        (
            tf.Variable(lambda: tf.random.uniform([w.HASH_ROWS, n], -w.INIT_RANGE, w.INIT_RANGE)),
            tf.Variable(lambda: tf.fill([w.HASH_ROWS, n], w.INIT_ACCUMULATOR)),
        )
        for n in (w.DIM, 1)
    ]


def sparse_step(tables, train_tower, keys, dense, label):
    rows, index = tf.unique(tf.cast(tf.reshape(keys, [-1]) & (w.HASH_ROWS - 1), tf.int32))
    activations = []
    for table, _ in tables:
        with tf.device(table.device):
            distinct = tf.gather(table, rows)
        activations.append(tf.gather(distinct, index))
    loss, *grads = train_tower(*activations, dense, label)
    for (table, accumulator), grad in zip(tables, grads, strict=False):
        grad = tf.math.unsorted_segment_sum(grad, index, tf.size(rows))
        with tf.device(table.device):
            tf.raw_ops.ResourceSparseApplyAdagrad(
                var=table.handle, accum=accumulator.handle, lr=w.SPARSE_LR, grad=grad, indices=rows
            )
    return loss


def floor(args):
    step = tower_step(args)
    deep, wide = (
        tf.random.uniform([w.BATCH, w.SLOTS * n], -w.INIT_RANGE, w.INIT_RANGE) for n in (w.DIM, 1)
    )
    tf_common.measure(
        args.peer, args, lambda _, *rest: step(deep, wide, *rest)[0], tf_common.tensors(args)
    )


def fit(args):
    keys, dense = keras.Input((w.SLOTS,), dtype="int64"), keras.Input((w.DENSE,))
    init = keras.initializers.RandomUniform(-w.INIT_RANGE, w.INIT_RANGE)
    deep, wide = (
        keras.layers.Embedding(w.HASH_ROWS, n, init, name=f"table{n}")(keys % w.HASH_ROWS)
        for n in (w.DIM, 1)
    )
    x = keras.layers.concatenate([keras.layers.Flatten()(deep), dense])
    model = keras.Model(
        [keys, dense], tf_common.keras_tower(keras, args.tower)(x) + keras.ops.sum(wide, 1)
    )
    optimizer = keras.optimizers.MultiOptimizer(
        keras.optimizers.OptimizerMap(
            keras.optimizers.Adam(w.DENSE_LR),
            {".*table.*": keras.optimizers.Adagrad(w.SPARSE_LR, w.INIT_ACCUMULATOR)},
        )
    )
    model.compile(
        optimizer, keras.losses.BinaryCrossentropy(from_logits=True), jit_compile=args.xla
    )
    k, d, y = map(np.stack, zip(*w.batches(w.WARMUP + args.steps), strict=False))
    ends = {}
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda i, logs: ends.update({i: w.clock()})
    )
    history = model.fit(
        tf.data.Dataset.from_tensor_slices(((k, d), y)), shuffle=False, verbose=0, callbacks=[clock]
    )
    print(
        w.result(
            args.peer,
            args,
            ends[len(y) - 1] - ends[w.WARMUP - 1],
            mean_loss=round(history.history["loss"][0], 4),
            tensorflow=tf.__version__,
        )
    )


def raw(args, worker="/CPU:0", ps="/CPU:0"):
    with tf.device(ps):
        tables = hashed_tables()
    with tf.device(worker):
        train_tower = tower_step(args)
        step = tf.function(lambda *batch: sparse_step(tables, train_tower, *batch))
        tf_common.measure(
            args.peer, args, step, tf_common.tensors(args), tf.test.experimental.sync_devices
        )


def remote(args):
    loopback.isolate()
    raw(args, *tf_common.connect_to_one_ps())


def pss(args):
    loopback.isolate()
    jobs = ("ps", "worker")
    for job in jobs:
        tf_common.spawn(job, jobs)
    strategy = tf.distribute.ParameterServerStrategy(
        tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf_common.cluster(*jobs), rpc_layer="grpc"
        )
    )
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    # Keras 3 does not support this strategy, so the tower and Adam are written out.
    sizes = (w.SLOTS * w.DIM + w.DENSE, *w.TOWERS[args.tower], 1)
    with tf.device("/job:ps/task:0"):
        tables, count, weights = hashed_tables(), tf.Variable(0.0), []
        for m, n in itertools.pairwise(sizes):
            kernel = tf.random.normal([m, n], 0, (2 / (m + n)) ** 0.5)
            weights += [tf.Variable(kernel), tf.Variable(tf.zeros(n))]
        moments = [[tf.Variable(tf.zeros_like(v)) for _ in "mv"] for v in weights]
    with tf.device("/job:worker/task:0"):  # the data lives in the worker's memory
        data = [
            tf.Variable(np.stack(x)) for x in zip(*w.batches(w.WARMUP + args.steps), strict=False)
        ]

    def tower(x):
        for i in range(0, len(weights), 2):
            x = tf.nn.bias_add((tf.nn.relu(x) if i else x) @ weights[i], weights[i + 1])
        return x

    def adam(grads):
        t = count.assign_add(1)
        for var, (m, v), grad in zip(weights, moments, grads, strict=False):
            tf.raw_ops.ResourceApplyAdam(
                var=var.handle,
                m=m.handle,
                v=v.handle,
                grad=grad,
                lr=w.DENSE_LR,
                beta1=0.9,
                beta2=0.999,
                beta1_power=0.9**t,
                beta2_power=0.999**t,
                epsilon=1e-7,
            )

    train_tower = differentiate(tower, weights, adam)
    step = tf.function(
        lambda i: strategy.run(
            lambda: sparse_step(tables, train_tower, *(tf.gather(x, i) for x in data))
        )
    )
    tf_common.measure(
        args.peer,
        args,
        lambda i: coordinator.schedule(step, (i,)),
        [(tf.constant(i),) for i in range(w.WARMUP + args.steps)],
        coordinator.join,
        lambda x: float(x.fetch()),
    )


if __name__ == "__main__":
    modes = {f.__name__: f for f in (floor, fit, raw, remote, pss)}
    parser = w.parser(__doc__, modes)
    parser.add_argument(
        "--xla", action="store_true", help="compile the tower with XLA (not for pss)"
    )
    args = parser.parse_args()
    args.peer = ("floor" if args.mode == "floor" else "stock_" + args.mode) + "_xla" * args.xla
    keras.utils.set_random_seed(0)
    modes[args.mode](args)
