"""Ragged slots with 0 to 20 ids each, sum-pooled, under a one-unit tower.

tf_ps   WideDeep under model.fit
stock   a hand-written step on 2^22 hashed rows: one unique, gather and sparse segment sum for all
        slots, and TensorFlow's sparse Adagrad
"""

import argparse
import json

import bench_tf_ps
import keras
import numpy as np
import tensorflow as tf
import workload as w

import tf_ps

BATCH, STEPS, RANKS = 256, 40, 100_000


def batches(slots, ids_per_slot):
    random = np.random.default_rng(0)
    cdf = np.cumsum(np.arange(1, RANKS + 1) ** -w.ZIPF)
    for _ in range(w.WARMUP + STEPS):
        lengths = random.integers(0, 2 * ids_per_slot + 1, BATCH * slots)
        ranks = np.searchsorted(cdf, random.random(lengths.sum()) * cdf[-1])
        # The slots share 30 vocabularies, so the distinct keys do not depend on `slots`.
        vocabulary = np.repeat(np.arange(BATCH * slots) % 30, lengths)
        lists = tf.RaggedTensor.from_row_lengths(w.mix(0, ranks + vocabulary * RANKS), lengths)
        label = tf.constant(random.random((BATCH, 1)) < 0.3, tf.float32)
        yield tf.RaggedTensor.from_uniform_row_length(lists, slots), label


def with_tf_ps(data, slots):
    table = tf_ps.Table("w2", w.DIM, wide=True, optimizer=bench_tf_ps.OPTIMIZERS["per_weight"]())
    model = tf_ps.models.WideDeep(table, tower=())
    model.compile("adam", "binary_crossentropy")
    dataset = tf.data.experimental.from_list(
        [(x.values.values, x.values.row_splits, y) for x, y in data]
    )

    def assemble(values, splits, label):
        lists = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
        return tf.RaggedTensor.from_uniform_row_length(lists, slots, validate=False), label

    return bench_tf_ps.timed_fit(model, dataset.map(assemble), STEPS, finish=table.flush)[0]


def with_stock(data, slots):
    from bench_stock import hashed_tables

    tables, head, adam = hashed_tables(), keras.layers.Dense(1), keras.optimizers.Adam()
    head.build((None, slots * w.DIM))
    adam.build(head.trainable_variables)

    @tf.function(reduce_retracing=True)
    def step(ids, label):
        rows, index = tf.unique(tf.cast(ids.flat_values & (w.HASH_ROWS - 1), tf.int32))
        bags = ids.values.value_rowids()
        distinct = [tf.gather(table, rows) for table, _ in tables]
        with tf.GradientTape() as tape:
            tape.watch(distinct)
            deep, wide = (
                tf.reshape(tf.sparse.segment_sum(x, index, bags, BATCH * slots), [BATCH, -1])
                for x in distinct
            )
            logit = head(deep) + tf.reduce_sum(wide, 1, keepdims=True)
            loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(label, logit))
        sparse, dense = tape.gradient(loss, (distinct, head.trainable_variables))
        adam.apply(dense)
        for (table, accumulator), gradient in zip(tables, sparse, strict=True):
            tf.raw_ops.ResourceSparseApplyAdagrad(
                var=table.handle,
                accum=accumulator.handle,
                lr=w.SPARSE_LR,
                grad=gradient,
                indices=rows,
            )

    for number, batch in enumerate(data):
        if number == w.WARMUP:
            start = w.clock()
        step(*batch)
    return w.clock() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=("tf_ps", "stock"))
    parser.add_argument("--slots", type=int, default=300)
    parser.add_argument("--ids-per-slot", type=int, default=10, help="their mean number")
    args = parser.parse_args()
    data = list(batches(args.slots, args.ids_per_slot))
    wall = (with_tf_ps if args.mode == "tf_ps" else with_stock)(data, args.slots)[0] / STEPS
    ids = BATCH * args.slots * args.ids_per_slot
    figures = {"examples_per_s": round(BATCH / wall), "ns_per_id": round(1e9 * wall / ids, 1)}
    print(json.dumps({"peer": f"ragged_{args.mode}", **figures}))
