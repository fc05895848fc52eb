import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_ps
from tests.support import column
from tf_ps.optimizers import SGD


def counting_table():
    """Each step adds 1 to key 1, so a row's value tells how many updates it has seen."""
    return tf_ps.Table("t", 1, optimizer=SGD(1.0), initializer="zeros")


def read_and_add_one(table, ids):
    pulled = tf_ps.ops.pull(table, ids)
    tf_ps.ops.push(pulled, -tf.ones_like(pulled.rows))
    return int(pulled.rows[0, 0])


def batches(count):
    return tf.data.Dataset.range(2, count + 2).map(
        lambda i: tf.stack([tf.ones_like(i), i, i + 100])
    )


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("part", [3, 2], ids=["whole batches", "a replica's share"])
def test_rows_are_stale_within_the_bound_and_no_update_is_lost(cluster, depth, part):
    table = counting_table()
    dataset = tf_ps.data.prefetch_rows(batches(30), table, depth=depth)
    seen = [read_and_add_one(table, ids[:part]) for ids in dataset]
    assert all(0 <= step - value <= depth + 1 for step, value in enumerate(seen))
    assert table.lookup([1]) == 30
    assert table.stats()["prefetch_hits"] == 30


def test_a_hint_makes_no_row_and_overtaken_rows_are_not_used(cluster):
    table = counting_table()
    hinted = list(tf_ps.data.prefetch_rows(batches(2), table))
    assert len(table) == 0
    for _ in range(3):
        table.push([1], [[-1]])
    assert read_and_add_one(table, hinted[0]) == 3
    for change in (lambda: table.assign([1], [[50]]), table.clear):
        (ids,) = tf_ps.data.prefetch_rows(batches(1), table)
        change()
        assert table.lookup([1]) == read_and_add_one(table, ids)
    assert table.stats()["prefetch_hits"] == 0


def test_fit_uses_prefetched_rows_with_cvm_and_ragged_ids(cluster):
    table = tf_ps.Table("t", 4, wide=True)
    model = tf_ps.models.WideDeep(table, tower=[], cvm=True, slots=1)
    model.compile(keras.optimizers.SGD(), "bce")
    ids = tf.ragged.constant([[1, i + 2] for i in range(40)], tf.int64)
    dataset = tf.data.Dataset.from_tensor_slices(({"ids": ids}, np.ones((40, 1), "float32"))).batch(
        2
    )
    model.fit(tf_ps.data.prefetch_rows(dataset, table), verbose=0, shuffle=False)
    assert column(table, "click")[1] == 40
    assert (
        table.stats()["prefetch_hits"] >= 17
    )  # the first hints precede the layer's wish for counts
