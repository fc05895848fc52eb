import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_ps
from tests.support import column, everything, train_randomly
from tf_ps.layers import FeatureKeys, SparseEmbedding
from tf_ps.models import WideDeep

RANDOM = np.random.default_rng(0)
IDS = RANDOM.integers(0, 40, (512, 3, 2))
DENSE = RANDOM.normal(size=(512, 2)).astype("float32")
LABELS = (IDS[:, 0].sum(1) + 10 * DENSE[:, 0] > 40).astype("float32")[:, None]


def ragged(ids):
    return tf.RaggedTensor.from_uniform_row_length(
        tf.RaggedTensor.from_tensor(ids.reshape(-1, ids.shape[-1]), padding=0), ids.shape[1]
    )


def test_it_is_the_model_that_the_layers_would_make_forwards_and_backwards():
    tables = [tf_ps.Table("t", 4, wide=True) for _ in range(2)]
    for table in tables:
        train_randomly(table, keys=30)
    model = WideDeep(tables[0], tower=[], cvm=True, combiner="mean")
    model((IDS, DENSE))
    ids, dense = keras.Input((3, 2), dtype="int64"), keras.Input((2,))
    deep, wide = SparseEmbedding(tables[1], "mean", cvm=True, return_wide=True)(ids)
    head = keras.layers.Dense(1)
    logit = head(keras.layers.concatenate([keras.layers.Flatten()(deep), dense])) + keras.ops.sum(
        wide, 1
    )
    head.set_weights(model.tower.logits.get_weights())
    by_hand = tf_ps.Model((ids, dense), keras.activations.sigmoid(logit))
    for one in (model, by_hand):
        one.compile("sgd", "binary_crossentropy")
        one.fit((IDS, DENSE), LABELS, shuffle=False, verbose=0)
    np.testing.assert_allclose(*(table.lookup(np.arange(40)) for table in tables), atol=1e-5)
    np.testing.assert_allclose(model((IDS, DENSE)), by_hand((IDS, DENSE)), atol=1e-5)


def test_the_gradient_reaches_a_layer_that_makes_the_dense_features():
    model = WideDeep(tf_ps.Table("t", 4, wide=True), tower=[])
    dense = tf.constant(DENSE)
    with tf.GradientTape() as tape:
        tape.watch(dense)
        deep = model.embed((IDS, dense), training=False)["deep"] * np.arange(14)
    assert (tape.gradient(deep, dense).numpy() == [12, 13]).all()


def custom_tower():
    layers = keras.layers
    return keras.Sequential(
        [layers.Dense(8, "relu"), layers.BatchNormalization(momentum=0.5), layers.Dropout(0.1)]
    )


@pytest.mark.parametrize(
    ("options", "x"),
    [
        ({"tower": [8]}, {"ids": ragged(IDS), "dense": DENSE}),
        ({"tower": custom_tower, "wide_mode": "concat", "cvm": True}, (IDS, DENSE)),
        (
            {"tower": [8], "head": "softmax", "separate": True},
            {"ids": IDS, "dense": DENSE, "wide_ids": IDS[:, 0]},
        ),
        (
            {"tower": [], "slots": 3},
            {"ids": tf.ragged.constant(IDS.tolist(), tf.int64), "dense": DENSE},
        ),
        ({"tower": [8], "slots": 1}, {"ids": tf.sparse.from_dense(IDS[:, 0]), "dense": DENSE}),
        ({"tower": [8], "features": FeatureKeys(["a", "b"])}, tf.strings.as_string(IDS[:, 0])),
    ],
)
def test_each_variant_learns_saves_and_reloads(tmp_path, options, x):
    keras.utils.set_random_seed(0)
    options = dict(options)
    options["tower"] = options["tower"]() if callable(options["tower"]) else options["tower"]
    separate = options.pop("separate", False)
    tables = [tf_ps.Table("deep", 4, wide=not separate), *[tf_ps.Table("wide", 1)] * separate]
    model = WideDeep(*tables, **options)
    two_way = options.get("head") == "softmax"
    model.compile(keras.optimizers.Adam(0.02), "categorical_crossentropy" if two_way else "bce")
    y = np.hstack([1 - LABELS, LABELS]) if two_way else LABELS
    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(32)
    model.fit(data, epochs=4, verbose=0, shuffle=False)
    predictions = model.predict(data, verbose=0)
    assert ((predictions[:, -1:] > 0.5) == LABELS).mean() > 0.8
    assert all(max(column(table, "click").values()) > 0 for table in tables)

    model.save(tmp_path / "m.keras")
    reloaded = keras.models.load_model(tmp_path / "m.keras")
    assert list(map(everything, reloaded.tables)) == list(map(everything, tables))
    assert np.array_equal(reloaded.predict(data, verbose=0), predictions)
    assert int(reloaded.optimizer.iterations) == 64


def test_mixed_precision_keeps_the_head_in_float32(dtype_policy):
    dtype_policy("mixed_float16")
    model = WideDeep(tf_ps.Table("t", 4, wide=True), tower=[8])
    model.compile(keras.optimizers.Adam(0.02), "bce")
    losses = model.fit((IDS, DENSE), LABELS, epochs=3, verbose=0).history["loss"]
    assert losses[-1] < 0.7 * losses[0]
    assert (model.embed((IDS, DENSE))["deep"].dtype, model((IDS, DENSE)).dtype) == (
        "float16",
        "float32",
    )


def test_a_users_own_cut_saves_and_reloads(tmp_path):
    ids = keras.Input((3, 2), dtype="int64")
    embed = keras.Model(
        ids, keras.layers.Flatten()(SparseEmbedding(tf_ps.Table("t", 4), "sum")(ids))
    )
    model = tf_ps.SplitModel(embed, keras.Sequential([keras.layers.Dense(1, "sigmoid")]))
    model.compile("adam", "bce")
    model.fit(IDS, LABELS, verbose=0)
    model.save(tmp_path / "m.keras")
    assert np.array_equal(keras.models.load_model(tmp_path / "m.keras")(IDS), model(IDS))
    with pytest.raises(ValueError, match="has a table in it"):
        tf_ps.SplitModel(model.tower, embed)


@pytest.mark.parametrize(
    ("options", "x", "message"),
    [
        ({"head": "tanh"}, IDS, "`head`"),
        ({"wide_table": tf_ps.Table("w", 1)}, IDS, "neither table"),
        ({}, {"ids": IDS, "dence": DENSE}, "dence"),
        ({}, {"ids": IDS, "wide_ids": IDS}, "need a `wide_table`"),
        ({}, (IDS, DENSE[:5]), "each of 512 examples"),
        ({}, tf.ragged.constant([[1], [2, 3]], tf.int64), "`slots=`"),
        ({"slots": 2}, tf.ragged.constant([[[1]], [[2], [3], [4]]], tf.int64), "2 slots"),
    ],
)
def test_bad_options_and_inputs_are_named(options, x, message):
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=message):
        WideDeep(tf_ps.Table("t", 4, wide=True), **options)(x)
