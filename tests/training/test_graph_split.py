"""A functional tf_ps.Model finds its own split, and trains as Keras' own step would."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_ps
from tests.training.split_models import assert_same, clicks, outcome
from tf_ps import Pipeline
from tf_ps.graph.tracing import op_types_in
from tf_ps.layers import FeatureKeys, SparseEmbedding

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


IDS, LABELS = np.arange(1, 9)[:, None], np.float32(np.arange(8)[:, None] % 2)
QUIET = {"batch_size": 4, "shuffle": False, "verbose": 0}


def pooled(table):
    ids = keras.Input((1,), dtype="int64")
    return ids, tf_ps.layers.SparseEmbedding(table, "sum")(ids)


@pytest.mark.parametrize("pipeline", [None, tf_ps.Pipeline(0)])
def test_a_table_that_no_loss_reaches_is_not_trained(pipeline):
    used, idle = tf_ps.Table("used", 2), tf_ps.Table("idle", 2)
    ids, x = pooled(used)
    heads = {"p": keras.layers.Dense(1)(x), "q": tf_ps.layers.SparseEmbedding(idle, "sum")(ids)}
    model = tf_ps.Model(ids, heads, pipeline=pipeline)
    model.compile("sgd", {"p": "mse"})
    model.fit(IDS, {"p": LABELS}, **QUIET)
    assert (len(used), len(idle)) == (8, 0)


def test_a_pipeline_trains_a_weight_that_the_sparse_part_borrows():
    def trained(pipeline):
        keras.utils.set_random_seed(0)
        ids, number = keras.Input((1,), dtype="int64"), keras.Input((1,))
        owner = keras.layers.Dense(1)
        own = owner(number)
        weights = keras.layers.Lambda(lambda x: x @ owner.kernel, output_shape=(1,))(number)
        table = tf_ps.Table("t", 1, initializer="ones")
        outputs = own + tf_ps.layers.SparseEmbedding(table, "sum")(ids, weights)
        model = tf_ps.Model([ids, number], outputs, pipeline=pipeline)
        model.compile("sgd", "mse")
        model.fit([IDS, LABELS], LABELS, **QUIET)
        return owner.kernel.numpy()

    np.testing.assert_allclose(trained(tf_ps.Pipeline(0)), trained(None), atol=1e-6)


def test_micro_batches_refuse_a_lookup_in_the_loss():
    class TwoTowers(tf_ps.SplitModel):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return tf.reduce_mean(y_pred * self.items(y, training=training))

    users = tf_ps.Table("users", 2)
    embed, pipeline = SparseEmbedding(users, "sum"), Pipeline(0, micro_batch_size=2)
    model = TwoTowers(embed, layers.Dense(2), pipeline=pipeline)
    model.items = tf_ps.layers.SparseEmbedding(tf_ps.Table("items", 2), "sum")
    model.compile("sgd")
    with pytest.raises(ValueError, match="'items' is looked up after the model's split"):
        model.fit(IDS, IDS, **QUIET)
    assert len(users) == 0


def test_xla_keeps_a_layers_own_metric():
    class Measured(keras.Layer):
        def __init__(self):
            super().__init__()
            self.total = keras.metrics.Sum(name="total")

        def call(self, x):
            self.total.update_state(tf.ones_like(x))
            return x

    ids, x = pooled(tf_ps.Table("t", 1))
    model = tf_ps.Model(ids, Measured()(x))
    model.compile("sgd", "mse", jit_compile=True)
    assert model.fit(IDS, LABELS, **QUIET).history["total"] == [8]


def test_a_tower_that_xla_cannot_compile_trains_without_it():
    table, numbers = tf_ps.Table("t", 1), keras.Input((8,), sparse=True)
    ids, x = pooled(table)
    model = tf_ps.Model([ids, numbers], x + keras.layers.Dense(1)(numbers))
    model.compile("sgd", "mse", jit_compile=True)
    with pytest.warns(UserWarning, match="takes a sparse tensor"):
        model.fit([IDS, tf.sparse.eye(8)], LABELS, **QUIET)
    assert len(table) == 8


def test_a_subclass_may_change_what_its_call_gives():
    class Shifted(tf_ps.Model):
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **kwargs) + 3

    model = Shifted(*pooled(tf_ps.Table("t", 1, initializer="zeros")))
    model.compile("sgd", "mse")
    assert model.train_on_batch(IDS, 0 * LABELS) == 9
