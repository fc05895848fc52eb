"""Raw values reach each kind of model as they did in training."""

from contextlib import ExitStack

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import tf_ps
from tests.data.logs import write
from tests.support import train_randomly
from tf_ps.layers import EmbeddingCollection, FeatureKeys
from tf_ps.serving.server.inputs.keras_inputs import _leaves
from tf_ps.serving.server.loader import Loader
from tf_ps.serving.server.query import Query, Refusal
from tf_ps.serving.server.sources import KerasFile


def loaded(model, folder, layout=None, int8=False):
    model.save(folder / "model.keras")
    with ExitStack() as scratch:
        source = KerasFile(folder / "model.keras", layout, None, scratch)
        loader = Loader(source, tf_ps.embedded(), int8, poll_seconds=1)
        assert loader.refresh()
    return loader.current


def query(rows, **context):
    return Query(len(rows), {name: [row[name] for row in rows] for name in rows[0]}, context)


ROWS = [
    {"name": "ann", "item": 2**64 - 1, "seen": [1, 2, 0, 999], "tags": [3], "size": [0.5, 2]},
    {"name": None, "item": "5", "seen": [], "tags": [4, -1], "size": [1, -1]},
]


@pytest.fixture(scope="module")
def keras_model(tmp_path_factory):
    items, names = tf_ps.Table("items", 3, wide=True), tf_ps.Table("names", 2)
    train_randomly(items, keys=12)
    items.push([2**64 - 1], np.ones((1, 4)), click=1)
    names.assign(FeatureKeys("name")(tf.constant(["ann"])).numpy(), [[1, 2]])
    x = {
        "name": keras.Input((), dtype="string", name="name"),
        "item": keras.Input((), dtype="int64", name="item"),
        "seen": keras.Input((None,), dtype="int64", ragged=True, name="seen"),
        "tags": keras.Input((3,), dtype="int64", sparse=True, name="tags"),
        "size": keras.Input((2,), name="size"),
    }
    features = {"name": tf_ps.Feature(names), "item": tf_ps.Feature(items, cvm=True)}
    features |= {"seen": tf_ps.Feature(items, "mean"), "tags": tf_ps.Feature(items, "max")}
    ids = {name: x[name] for name in features} | {"name": FeatureKeys("name")(x["name"])}
    vectors = EmbeddingCollection(features, concatenate=True)(ids)
    odds = keras.layers.Dense(1)(keras.layers.Concatenate()([vectors, x["size"]]))
    model = keras.Model(x, {"odds": odds, "vectors": vectors})
    given = {"name": tf.constant(["ann", ""]), "item": tf.constant([-1, 5], tf.int64)}
    given |= {n: tf.ragged.constant([row[n] for row in ROWS], tf.int64) for n in ("seen", "tags")}
    given |= {
        "tags": tf.sparse.reset_shape(given["tags"].to_sparse(), [2, 3]),
        "size": tf.constant([[0.5, 2], [1, -1]]),
    }
    return loaded(model, tmp_path_factory.mktemp("keras")), model(given, training=False)


def test_a_keras_model_takes_text_lists_and_ids_of_either_sign(keras_model):
    release, expected = keras_model
    first = {name: value for name, value in ROWS[0].items() if name != "item"}
    ranking = query([{"item": -1}, {"item": str(2**64 - 1)}], **first)
    outputs, _ = release.predict([query(ROWS), ranking, query(ROWS[1:])])
    assert outputs.keys() == expected.keys()
    for name, found in outputs.items():
        assert_allclose(found, expected[name].numpy()[[0, 1, 0, 0, 1]], atol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"item": 2**64}, "'item' has a number that does not fit int64"),
        ({"item": 1e17}, "'item' has '1e\\+17', which is no exact whole number"),
        ({"item": None}, "'item' has null"),
        ({"seen": [[1]]}, "'seen' has a list"),
        ({"tags": [1, 2, 3, 4]}, "The model refuses"),
        ({"size": [1]}, "'size' needs 2 values"),
        ({"size": [1, "2"]}, "'size' must be float32"),
        ({"size": [1, None]}, "'odds' is NaN"),
    ],
)
def test_values_that_do_not_fit_a_keras_input_are_refused(keras_model, change, message):
    with pytest.raises(Refusal, match=message):
        keras_model[0].predict([query([ROWS[0] | change])])


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        (
            f"click:1 a:1 a:2 b:{2**64 - 1}\nclick:0 b:3\n",
            [{"a": [1, 2], "b": 2**64 - 1}, {"a": None, "b": ["3"]}],
        ),
        ("1 3:0.5 7:2\n0 4:1\n", [{"features": ["3:0.5", "7:2"]}, {"features": [4]}]),
        ("1 |a x y |n p:2\n0 |a y |n p:3\n", [{"a": ["x", "y"], "p": 2}, {"a": "y", "p": 3}]),
        (
            "click;tags;price\n1;['a', 'b'];2,5\n0;['b'];1.234\n0;['a', 'b'];1,234\n",
            [
                {"tags": "a,b", "price": "2,5"},
                {"tags": ["b"], "price": "1.234"},
                {"tags": "['a', 'b']", "price": 1.234},
            ],
        ),
    ],
    ids=["slots", "libsvm", "vw", "brackets and decimal commas"],
)
def test_a_logs_values_mean_the_same_whatever_stands_beside_them(tmp_path, text, rows):
    layout = tf_ps.data.detect(
        path := write(tmp_path / "log", text), decimal="," if ";" in text else None
    )
    x, _ = next(iter(tf_ps.data.read(path, layout, batch_size=3)))
    table, keys = tf_ps.Table("t", 2, wide=True), np.unique(x["ids"].flat_values)
    table.assign(keys, np.random.default_rng(0).normal(size=(len(keys), 3)))
    model = tf_ps.models.WideDeep(table, tower=[])
    model(x)
    model.tower.logits.kernel.assign(model.tower.logits.kernel * 1e-3 + 1e-3)
    expected = model(x, training=False)
    outputs, counts = loaded(model, tmp_path, layout).predict([query(rows)])
    assert_allclose(outputs["prediction"], expected, atol=1e-6)
    assert counts[:, 1].sum() == 0


def test_int8_rows_are_small_and_near_and_narrow_rows_smaller(tmp_path):
    table, keys = tf_ps.Table("t", 16, wide=True), np.arange(1, 100_001)
    weights = np.random.default_rng(0).normal(size=(len(keys), 17)).astype(np.float32)
    ids = keras.Input((), dtype="int64", name="ids")
    model = keras.Model(ids, tf_ps.layers.SparseEmbedding(table)(ids))

    def bytes_a_key():
        table.assign(keys, weights)
        release = loaded(model, tmp_path, int8=True)
        found = release.predict([Query(1000, {"ids": keys[:1000].tolist()}, {})])[0]["prediction"]
        vectors = weights[:1000, 1:]
        assert (abs(found - vectors) <= abs(vectors).max(1, keepdims=True) * 0.501 / 127).all()
        return next(iter(release.rows.values())).held.bytes / len(keys)

    assert bytes_a_key() < 36
    weights[:, 1:] = 0
    assert bytes_a_key() < 16


@pytest.mark.parametrize("dtype", [tf.int64, tf.uint64])
def test_a_key_has_the_same_bits_with_and_without_its_sign(dtype):
    assert _leaves([-1, 2**64 - 1], dtype).tobytes() == b"\xff" * 16
