"""A functional tf_ps.Model finds its own split, and trains as Keras' own step would."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_ps
from tests.training.split_models import assert_same, clicks, outcome
from tf_ps import Pipeline
from tf_ps.layers import FeatureKeys, SparseEmbedding
from tf_ps.ops.tracing import op_types_in

pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True`")


class Unsplit(tf_ps.Model):
    """The same graph under Keras' own step."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.graph = keras.Model(inputs, outputs)

    def call(self, x, training=None):
        return self.graph(x, training=training)


def tangled(kind, learnt_weights=False, **options):
    """Strings, a mask, nested models, a shared layer, a regulariser and a skipped lookup."""
    keras.utils.set_random_seed(0)
    table, words = tf_ps.Table("a", 4, initializer="normal"), tf_ps.Table("b", 2)
    x = {
        "ids": keras.Input((3,), dtype="int64"),
        "word": keras.Input((1,), dtype="string"),
        "price": keras.Input((1,)),
    }
    sequence = SparseEmbedding(table, activity_regularizer="l2")(x["ids"])
    recent = layers.GlobalAveragePooling1D()(layers.Dense(3, "tanh")(sequence))
    shared = SparseEmbedding(table, "sum", cvm=True)
    inner = keras.Input((3,), dtype="int64")
    tower = keras.Model(inner, layers.Dense(2)(shared(inner)), name="nested")
    word = keras.Sequential(
        [keras.Input((1,), dtype="string"), FeatureKeys("word"), SparseEmbedding(words, "sum")]
    )
    weights = layers.Dense(3)(x["price"]) if learnt_weights else None
    parts = [recent, tower(x["ids"]), shared(x["ids"] // 2, weights), word(x["word"]), x["price"]]
    hidden = layers.BatchNormalization()(layers.Concatenate()(parts))
    return kind(x, layers.Dense(1, "sigmoid")(hidden), **options)


def data():
    ids, labels = clicks(40)
    words = np.array([[f"w{n % 7}"] for n in range(40)], object)
    x = {"ids": ids, "word": words, "price": np.float32(ids[:, :1] / 60)}
    return tf.data.Dataset.from_tensor_slices((x, labels)).batch(16)


def trained(model, *callbacks, **options):
    model.compile(keras.optimizers.SGD(0.1), "bce", **options)
    history = model.fit(data(), callbacks=list(callbacks), verbose=0)
    found = outcome(model, history) | {"predictions": model.predict(data(), verbose=0)}
    return found | {"weights": np.sort(found["weights"])}


@pytest.fixture(scope="module")
def expected():
    return trained(tangled(Unsplit))


def lookups_in(model):
    x = next(iter(data()))[0]
    graph = tf.function(lambda: model(x, training=False)).get_concrete_function().graph
    return sum(op.type == "TfPsLookup" for op in graph.get_operations())


def test_all_lookups_become_one_and_masks_survive(expected):
    model, seen = tangled(tf_ps.Model), []
    assert_same(trained(model, tf_ps.callbacks.Fetch("nested", seen.append)), expected)
    assert (lookups_in(model), lookups_in(tangled(Unsplit))) == (1, 4)
    assert seen[0]["nested"].shape == (16, 2)


def test_it_gets_xla_and_a_pipeline_with_no_change_to_its_code(expected):
    model = tangled(tf_ps.Model, pipeline=Pipeline(0))
    assert_same(trained(model, jit_compile=True), expected)
    dense = model.train_function._traces._latest[1].dense.graph
    assert b"_XlaMustCompile" in dense.as_graph_def().SerializeToString()
    assert not any(op.startswith("TfPs") for op in op_types_in(dense))


@pytest.mark.slow
def test_a_lookup_that_depends_on_a_weight_is_made_in_its_turn():
    model = tangled(tf_ps.Model, learnt_weights=True, pipeline=Pipeline(2))
    with pytest.warns(UserWarning, match="do not overlap, because .* has no split"):
        assert_same(trained(model), trained(tangled(Unsplit, learnt_weights=True)))
    assert lookups_in(model) == 2


def test_a_layer_with_a_call_of_its_own_is_called():
    class Shifted(SparseEmbedding):
        def call(self, ids, weights=None, training=None):
            return super().call(ids + 1, weights, training)

    table, ids = tf_ps.Table("t", 1), keras.Input((1,), dtype="int64")
    model = tf_ps.Model(ids, Shifted(table, "sum")(ids) + SparseEmbedding(table, "sum")(ids))
    model.compile("sgd", "mse")
    model.train_on_batch(np.array([[5]]), np.ones((1, 1)))
    assert (table.rows()["key"].to_pylist(), table.stats()["steps"]) == ([5, 6], 1)


@pytest.mark.parametrize("kind", [keras.Model, tf_ps.Model])
def test_a_step_callback_patches_no_method_and_can_watch_a_ragged_output(kind):
    ids, patched = keras.Input((None,), dtype="int64", ragged=True), []

    class Pooled(keras.Layer):
        def compute_output_shape(self, shape):
            return shape[0], shape[-1]

        def call(self, x):
            for each in (model, *model.layers, model.optimizer):
                patched.extend(
                    name for name in vars(each) if callable(getattr(type(each), name, 0))
                )
            return tf.reduce_sum(x, 1)

    model = kind(ids, Pooled()(SparseEmbedding(tf_ps.Table("t", 1), name="rows")(ids)))
    model.compile("sgd", "mse")
    before = {name for each in (model, *model.layers, model.optimizer) for name in vars(each)}
    seen, batch = [], (tf.ragged.constant([[1, 2], [3]], tf.int64), tf.ones([2, 1]))
    watchers = [tf_ps.callbacks.Fetch("rows", seen.append), tf_ps.callbacks.StopOnNaN()]
    model.fit(tf.data.Dataset.from_tensors(batch), callbacks=watchers, verbose=0)
    assert seen[0]["rows"][1].tolist() == [0, 2, 3]
    assert set(patched) <= before
