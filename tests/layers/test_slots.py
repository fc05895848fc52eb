import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_ps
from tests.support import column
from tf_ps.storage.folder import Folder
from tf_ps.storage.saved_rows import SavedRows

BAGS = [[[1, 2], [], [3]], [[4], [5, 0], [6, 7]]]
SLOT_OF = {1: 10, 2: 10, 4: 10, 5: 20, 3: 30, 6: 30, 7: 30}
KINDS = {
    "ragged": lambda: tf.ragged.constant(BAGS, tf.int64),
    "dense": lambda: tf.ragged.constant(BAGS, tf.int64).to_tensor(),
    "sparse": lambda: tf.ragged.constant(BAGS, tf.int64).to_sparse(),
}


def step(layer, ids):
    with tf.GradientTape() as tape:
        output = layer(ids, training=True)
        loss = tf.reduce_sum(output)
    tape.gradient(loss, layer.trainable_weights)
    return output.numpy()


@pytest.mark.parametrize("kind", KINDS)
def test_rows_record_the_slot_that_their_id_was_in(kind, cluster, tmp_path):
    table = tf_ps.Table("slotted", 2)
    table.push([99], [[1, 1]])
    step(tf_ps.layers.SparseEmbedding(table, "sum", slots=[10, 20, 30]), KINDS[kind]())
    assert column(table, "slot") == {**SLOT_OF, 99: -1}
    table.save(tmp_path)
    for rows in (table, SavedRows(Folder(tmp_path))):
        assert rows.stats()["rows_by_slot"] == {-1: 1, 10: 3, 20: 1, 30: 3}


def test_layers_that_share_a_table_each_give_their_slot_and_keep_it_in_their_config():
    table = tf_ps.Table("shared", 2)
    user, item = keras.Input((), dtype="int64"), keras.Input((), dtype="int64")
    layers = [tf_ps.layers.SparseEmbedding(table, slots=slot) for slot in (7, 8)]
    joined = keras.layers.Concatenate()([layers[0](user), layers[1](item)])
    model = tf_ps.Model([user, item], keras.layers.Dense(1)(joined))
    model.compile("sgd", "mse")
    model.fit([np.array([1, 2]), np.array([3, 3])], np.ones(2), verbose=0)
    assert column(table, "slot") == {1: 7, 2: 7, 3: 8}
    assert tf_ps.layers.SparseEmbedding.from_config(layers[1].get_config()).slot_labels == (8,)


def test_wide_deep_numbers_its_slots_from_zero():
    table = tf_ps.Table("numbered", 2, wide=True)
    model = tf_ps.models.WideDeep(table, tower=[2])
    model.compile("sgd", "binary_crossentropy")
    model.fit(np.array([[1, 2, 3], [4, 0, 3]]), np.ones((2, 1)), verbose=0)
    assert column(table, "slot") == {1: 0, 4: 0, 2: 1, 3: 2}


@pytest.mark.parametrize("kind", KINDS)
def test_a_frozen_slot_is_read_but_neither_trained_nor_counted(kind):
    table = tf_ps.Table("partly", 1, optimizer=tf_ps.optimizers.SGD(1.0), initializer="ones")
    table.assign([3], [[5]])
    layer = tf_ps.layers.SparseEmbedding(table, "sum", slots=[10, 20, 30])
    layer.frozen_slots = frozenset([30])
    # 6 and 7 have no rows, and will get none: they read as they do in serving.
    assert step(layer, KINDS[kind]())[..., 0].tolist() == [[2, 0, 5], [1, 1, 0]]
    assert column(table, "weights") == {1: [0], 2: [0], 4: [0], 5: [0], 3: [5]}
    assert column(table, "show")[3] == 0


def test_a_key_in_a_frozen_and_a_learning_slot_learns_from_the_second_alone():
    table = tf_ps.Table("both", 1, optimizer=tf_ps.optimizers.SGD(1.0), padding_id=None)
    table.assign([0], [[5]])
    layer = tf_ps.layers.SparseEmbedding(table, slots=[1, 2])
    layer.frozen_slots = frozenset([2])
    step(layer, tf.constant([[0, 0]], tf.int64))
    assert (column(table, "weights"), column(table, "show")) == ({0: [4]}, {0: 1})


def test_slots_that_do_not_fit_the_ids_are_refused():
    layer = tf_ps.layers.SparseEmbedding(tf_ps.Table("unfit", 2), slots=[1, 2])
    with pytest.raises(ValueError, match=r"`slots` has 2 numbers.*\(1, 3\)"):
        step(layer, tf.constant([[1, 2, 3]], tf.int64))


def test_a_row_keeps_its_slot_when_only_a_layer_without_slots_has_it(cluster):
    table = tf_ps.Table("slotted", 2)
    features = {"with": tf_ps.Feature(table, slots=5), "without": tf_ps.Feature(table)}
    layer = tf_ps.layers.EmbeddingCollection(features, concatenate=True)
    for first, second in ((1, 2), (3, 1)):
        step(layer, {"with": np.array([first]), "without": np.array([second])})
    assert column(table, "slot") == {1: 5, 2: -1, 3: 5}
