import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_ps
from tests.layers.test_against_keras import DIM, KEYS, decay, train
from tf_ps.layers import SparseEmbedding
from tf_ps.optimizers import SGD

ALL = np.arange(KEYS)
X, Y = np.array([[1, 2], [3, 4]]), np.array([[0.0], [1.0]])


@pytest.mark.parametrize("way", ["weight_decay", "L2"])
def test_a_table_decays_as_an_embedding_does(on_servers, way):
    on_servers(2 if way == "L2" else 0)
    optimizer = SGD(decay(), dense_decay=0.04)
    table = tf_ps.Table("t", DIM, optimizer=optimizer, initializer="normal", padding_id=None)
    stock = keras.layers.Embedding(
        KEYS,
        DIM,
        weights=[table.lookup(ALL, training=True)],
        embeddings_regularizer=keras.regularizers.L2(0.02) if way == "L2" else None,
    )
    towers = keras.optimizers.SGD(decay(), weight_decay=None if way == "L2" else 0.04)
    again = keras.optimizers.SGD.from_config(towers.get_config())
    train(stock, keras.Model, towers, every_key=False, repeats=False)
    train(SparseEmbedding(table), tf_ps.Model, again, every_key=False, repeats=False)
    np.testing.assert_allclose(table.lookup(ALL), stock.embeddings.numpy(), atol=1e-5)


def test_a_regularizer_is_refused_with_the_decay_that_matches_it():
    table = tf_ps.Table("t", 1)
    with pytest.raises(ValueError, match=r"dense_decay=0\.04\. Under SGD"):
        SparseEmbedding(table, embeddings_regularizer=keras.regularizers.L2(0.02))
    with pytest.raises(ValueError, match="Ftrl has L1"):
        SparseEmbedding(table, embeddings_regularizer=keras.regularizers.L1L2(1, 1))
    assert SparseEmbedding(table, embeddings_regularizer=None).table is table


def two_lookups(model_type=tf_ps.Model, optimizer="sgd"):
    """Key 9 is in no batch, and each update halves it."""
    table = tf_ps.Table("t", 1, optimizer=SGD(0.5, dense_decay=1))
    table.assign([9], [[64]])
    ids = keras.Input((2,), dtype="int64", name="ids")
    sums = [SparseEmbedding(table, "sum", slots=i, name=f"slot{i}")(ids) for i in (0, 1)]
    model = model_type(ids, keras.layers.Dense(1)(keras.layers.add(sums)))
    model.compile(optimizer, "mse")
    return model, table


@pytest.mark.slow
def test_keras_saves_and_exports_carry_the_decay(tmp_path):
    model, table = two_lookups()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*dense_decay")
        model.fit(X, Y, batch_size=1, verbose=0)
    assert table.lookup([9]).item() == 16
    probe = np.array([[9, 1]])
    weights, expected = model.get_weights(), model(probe, training=False).numpy()
    model.save(tmp_path / "model.keras")
    tf_ps.export(model, tmp_path / "exported")
    model.fit(X, Y, verbose=0)
    model.set_weights(weights)
    assert table.lookup([9]).item() == 16

    again = keras.models.load_model(tmp_path / "model.keras")
    for each in (model, again):
        each.fit(X, Y, shuffle=False, verbose=0)
    assert again.tables[0].rows().equals(table.rows()) and table.lookup([9]).item() == 8
    served = tf.saved_model.load(tmp_path / "exported")
    (found,) = served.signatures["serving_default"](ids=tf.constant(probe)).values()
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_a_step_that_overflows_does_not_decay():
    scaling = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
    model, table = two_lookups(optimizer=scaling)
    model.fit(X, Y, sample_weight=np.array([1e30, 1]), batch_size=1, shuffle=False, verbose=0)
    assert (table.lookup([9]).item(), table.stats()["skipped_steps"]) == (32, 1)


def test_only_a_wholly_frozen_table_stops_decaying():
    model, table = two_lookups()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*dense_decay")
        for whole in ({"tables": [table]}, {"layers": ["slot0", "slot1"]}):
            model.fit(X, Y, verbose=0, callbacks=[tf_ps.callbacks.Freeze(**whole)])
    assert table.lookup([9]).item() == 64
    for part in ({"slots": [0]}, {"layers": ["slot0"]}):
        with pytest.warns(UserWarning, match="also shrinks the rows of its frozen slots"):
            model.fit(X, Y, verbose=0, callbacks=[tf_ps.callbacks.Freeze(**part)])
    assert table.lookup([9]).item() == 16


def test_a_plain_model_that_updates_a_table_twice_is_warned():
    model, table = two_lookups(keras.Model)
    with pytest.warns(UserWarning, match="more than once in a step"):
        model.fit(X, Y, verbose=0)
    assert table.lookup([9]).item() == 16
