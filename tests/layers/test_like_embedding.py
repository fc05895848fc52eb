"""Where keras.layers.Embedding works, the layer works alike, or says what to do."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_ps
from tf_ps.layers import DataNorm, FeatureKeys, SparseEmbedding
from tf_ps.optimizers import SGD

IDS = np.random.default_rng(0).integers(1, 9, (4, 3, 2))
START = np.random.default_rng(1).normal(size=(9, 2)).astype("float32")


def pair():
    """Keras' layer and ours, with the same rows."""
    table = tf_ps.Table("t", 2, optimizer=SGD(0.1), padding_id=None)
    table.assign(np.arange(9), START)
    stock = keras.layers.Embedding(9, 2, embeddings_initializer=keras.initializers.Constant(START))
    return stock, SparseEmbedding(table)


def rows_of(layer):
    is_ours = isinstance(layer, SparseEmbedding)
    return layer.table.lookup(np.arange(9)) if is_ours else layer.embeddings.numpy()


class Holding(keras.Layer):
    def __init__(self, layer, run):
        super().__init__()
        self.held, self.run = {"in": [layer]}, run

    def build(self, shape):
        self.held["in"][0].build(shape)

    def call(self, ids):
        return self.run(self.held["in"][0], ids)


class Cell(keras.Layer):
    state_size = 2

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def build(self, shape):
        self.layer.build(shape)

    def call(self, ids, states):
        state = keras.ops.tanh(states[0] + self.layer(keras.ops.cast(ids, "int64"))[:, 0])
        return state, [state]


def inner_model(layer):
    return keras.Sequential([keras.Input((2,), dtype="int64"), layer, keras.layers.Flatten()])


WRAPPERS = {
    "TimeDistributed": keras.layers.TimeDistributed,
    "around a model": lambda layer: keras.layers.TimeDistributed(inner_model(layer)),
    "Pipeline": lambda layer: keras.layers.Pipeline([layer]),
    "RNN cell": lambda layer: keras.layers.RNN(Cell(layer)),
    "map": lambda layer: Holding(
        layer, lambda f, x: tf.map_fn(f, x, fn_output_signature="float32")
    ),
    "remat": lambda layer: Holding(layer, lambda f, x: keras.remat(f)(x)),
}


@pytest.mark.parametrize("model_type", [keras.Model, tf_ps.Model])
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_wrappers_and_containers_train_alike(wrap, model_type):
    found = []
    for layer in pair():
        ids = keras.Input((3, 2), dtype="int64")
        model = model_type(ids, wrap(layer)(ids))
        model.compile(keras.optimizers.SGD(0.1), loss=lambda _, y: -keras.ops.mean(y * 5))
        model.train_on_batch(IDS, np.ones(4))
        found.append((model.output_shape, rows_of(layer)))
    assert found[0][0] == found[1][0]
    assert np.abs(found[0][1] - START).max() > 1e-3
    np.testing.assert_allclose(found[1][1], found[0][1], atol=1e-5)


def test_time_distributed_over_an_unknown_length_says_what_to_do():
    ids = keras.Input((None, 2), dtype="int64")
    wrapped = keras.Model(ids, keras.layers.TimeDistributed(pair()[1])(ids))
    with pytest.raises(ValueError, match="Call it directly"):
        tf.function(wrapped).get_concrete_function(tf.TensorSpec([None, None, 2], tf.int64))


def test_shapes_are_known_without_a_call():
    table = tf_ps.Table("t", 4, wide=True)
    pooled = SparseEmbedding(table, "sum", cvm=True, return_wide=True)
    assert pooled.compute_output_shape((None, 3, 5)) == ((None, 3, 6), (None, 3, 1))
    assert FeatureKeys().compute_output_shape({"a": (8,), "b": (8, 1)}) == (8, 2)
    assert FeatureKeys("a").compute_output_shape((8, 3)) == (8, 3)


def in_cond(layer, ids):
    return tf.cond(tf.reduce_max(ids) > 0, lambda: layer(ids), lambda: tf.zeros([*ids.shape, 2]))


@pytest.mark.filterwarnings("ignore:.*apart from its tape")
@pytest.mark.parametrize("call", [lambda layer, ids: layer(ids, training=True), in_cond])
@pytest.mark.parametrize("in_step", [False, True])
@pytest.mark.parametrize("run", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_only_a_gradient_towards_the_layer_trains_it(run, in_step, call):
    (_, layer), (_, other), w = pair(), pair(), tf.Variable(2.0)

    def gradients(ids):
        with tf.GradientTape(persistent=True) as tape:
            vectors = call(layer, ids)
            loss = tf.reduce_sum((vectors + call(other, ids)) * w)
        looked_at = tape.gradient(loss, w), tape.gradient(loss, {"attribution": vectors})
        return looked_at, tape.gradient(loss, [each.value for each in layer.trainable_weights])

    def step(ids):
        with tf_ps.step():
            return gradients(ids)

    run(step if in_step else gradients)(tf.constant([7], tf.int64))
    np.testing.assert_allclose(rows_of(layer)[7], START[7] - 0.2, atol=1e-6)
    assert (layer.table.stats()["show"], other.table.stats()["steps"]) == (1, 0)


def test_a_tape_around_a_traced_layer_cannot_tell_and_says_so():
    layer, ids = pair()[1], tf.constant([7], tf.int64)

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.function(lambda ids: layer(ids))(ids))
        return tape.gradient(loss, layer.trainable_weights)

    for run in (step, tf.function(step)):
        assert len(said("apart from its tape", run)) == 1
    np.testing.assert_allclose(rows_of(layer)[7], START[7] - 0.2, atol=1e-6)


def test_a_branch_trains_in_a_pipeline_whose_embed_has_weights():
    layer, dense = pair()[1], keras.layers.Dense(2)

    def run(layer, ids):
        nothing = tf.zeros([tf.shape(ids)[0], 2])
        return tf.cond(tf.reduce_max(ids) > 0, lambda: layer(ids[:, 0]), lambda: nothing)

    embed = keras.Sequential([keras.Input((2,), dtype="int64"), Holding(layer, run), dense])
    model = tf_ps.SplitModel(embed, keras.layers.Dense(1), pipeline=tf_ps.Pipeline(0))
    model.compile("sgd", "mse")
    fit(model)()
    assert layer.table.stats()["show"] == 4


def test_a_layer_that_its_model_does_not_track_trains_with_it():
    layer, ids = pair()[1], keras.Input((2,), dtype="int64")
    hidden = keras.layers.Lambda(lambda ids: layer(ids)[:, 0], output_shape=(2,))
    model = keras.Model(ids, keras.layers.Dense(1)(hidden(ids)))
    model.compile("sgd", "mse")
    fit(model)()
    assert layer.table.stats()["steps"] == 1


def test_flattening_padded_ids_gives_no_warning_but_losing_their_mask_does():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ids = keras.Input((3,), dtype="int64")
        vectors = SparseEmbedding(tf_ps.Table("t", 2))(ids)
        flat = [keras.layers.Flatten()(vectors), keras.layers.Reshape((6,))(vectors)]
        keras.Model(ids, flat)(IDS[..., 0])
        with pytest.raises(UserWarning, match="mask"):
            keras.layers.Conv1D(1, 2)(vectors)


def small_model(table, model_type=keras.Model, outputs=1, **options):
    ids = keras.Input((2,), dtype="int64")
    x = SparseEmbedding(table, "sum")(ids)
    heads = [keras.layers.Dense(1)(x) for _ in range(outputs)]
    model = model_type(ids, heads if outputs > 1 else heads[0], **options)
    model.compile("sgd", ["mse"] * outputs if outputs > 1 else "mse")
    return model


def said(about, work):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        work()
    return [str(one.message) for one in seen if about in str(one.message)]


def fit(model, y=None, **options):
    return lambda: model.fit(IDS[:, 0], np.ones(4) if y is None else y, verbose=0, **options)


@pytest.mark.parametrize("model_type", [keras.Model, tf_ps.Model])
def test_a_callback_that_cannot_reach_the_table_is_warned_of_once(model_type):
    halving = [keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)]
    first, later = (small_model(tf_ps.Table("t", 2), model_type) for _ in range(2))
    assert len(said("does not reach table 't'", fit(first, callbacks=halving))) == 1
    assert not said("does not reach", fit(first, callbacks=halving, epochs=2))
    assert float(first.optimizer.learning_rate) == pytest.approx(0.01 / 8)

    def lower(epoch, logs):
        later.optimizer.learning_rate = 0.005 / (epoch + 1)

    assert not said("does not reach", fit(later))
    own = [keras.callbacks.LambdaCallback(on_epoch_end=lower)]
    assert len(said("does not reach", fit(later, callbacks=own, epochs=3))) == 1


def test_a_table_with_a_schedule_of_its_own_is_not_warned_of():
    table = tf_ps.Table("t", 2)
    table.learning_rate = keras.optimizers.schedules.CosineDecay(0.1, 10)
    halving = [keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)]
    assert not said("does not reach", fit(small_model(table), callbacks=halving, epochs=2))


def test_clicks_from_a_label_that_is_not_0_or_1_are_warned_of_once_when_it_comes():
    model = small_model(table := tf_ps.Table("t", 2), tf_ps.Model)
    assert not said("click", fit(model, np.array([0.0, 1, 1, 0])))
    (warning,) = said("click", fit(model, np.array([0, 4.5, 1, 0]), epochs=2))
    assert "4.5" in warning
    assert table.stats()["click"] == 3 * 2 * 2


@pytest.mark.parametrize(("options", "count"), [({}, 1), ({"click": 0}, 0)])
def test_two_labels_are_warned_of_until_the_clicks_are_named(options, count):
    model = small_model(table := tf_ps.Table("t", 2), tf_ps.Model, outputs=2, **options)
    assert len(said("no clicks", fit(model, [np.ones(4)] * 2, batch_size=3))) == count
    assert table.stats()["click"] == 0
    assert model.get_config().get("click") == options.get("click")


def test_summary_counts_a_tables_weights():
    table = tf_ps.Table("ads", 4, wide=True)
    table.assign(np.arange(1, 248), np.ones((247, 5)))
    for model_type in (keras.Model, tf_ps.Model):
        lines = []
        small_model(table, model_type).summary(print_fn=lambda text: lines.append(text))  # noqa: B023
        assert "1,235" in lines[0]
    assert "'ads'" in lines[-1] and "1,235 params (247 rows of 5)" in lines[-1]


@pytest.mark.parametrize("restore", ["file", "arrays"])
def test_weights_load_into_a_table_with_another_optimiser(tmp_path, restore):
    old, new = (tf_ps.Table("t", 2, optimizer=optimizer) for optimizer in ("sgd", "adam"))
    old.assign([7], [[1, 2]])
    saved, model = small_model(old), small_model(new)
    saved.save_weights(path := tmp_path / "m.weights.h5")
    with pytest.warns(UserWarning, match="optimiser starts afresh"):
        model.load_weights(path) if restore == "file" else model.set_weights(saved.get_weights())
    assert new.lookup([7]).tolist() == [[1, 2]]


def test_the_advice_for_a_table_of_another_width_works(tmp_path):
    saved = small_model(tf_ps.Table("t", 2))
    saved.save_weights(path := tmp_path / "m.weights.h5")
    model = small_model(tf_ps.Table("t", 2, wide=True))
    with pytest.raises(ValueError, match="skip_mismatch=True"):
        model.load_weights(path)
    with pytest.warns(UserWarning, match="does not fit"):
        model.load_weights(path, skip_mismatch=True)
    np.testing.assert_array_equal(model.layers[-1].kernel, saved.layers[-1].kernel)


@pytest.mark.parametrize(
    "make",
    [
        lambda: SparseEmbedding(tf_ps.Table("t", 2)),
        lambda: tf_ps.Model(),
        lambda: tf_ps.metrics.ClickMetrics(),
        lambda: tf_ps.distribute.SharedOptimizer(),
        FeatureKeys,
        DataNorm,
    ],
)
def test_another_backend_is_refused(make, monkeypatch):
    monkeypatch.setattr(keras.config, "backend", lambda: "jax")
    with pytest.raises(RuntimeError, match="KERAS_BACKEND=tensorflow"):
        make()


class Late(keras.Model):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def build(self, shape):
        self.first, self.head = self.make(), keras.layers.Dense(1, "sigmoid")

    def call(self, ids):
        return self.head(keras.ops.cast(self.first(ids), "float32") * 1e-20)


def stock():
    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, "sigmoid")])


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: Late(lambda: SparseEmbedding(tf_ps.Table("t", 2), "sum")), dict),
        (lambda: Late(lambda: FeatureKeys("a")), dict),
        (stock, lambda: {"metrics": [tf_ps.metrics.ClickMetrics()]}),
        (stock, lambda: {"optimizer": tf_ps.distribute.SharedOptimizer("sgd")}),
    ],
)
def test_what_xla_cannot_compile_says_how_to_turn_it_off(make, options):
    def train(jit_compile):
        model = make()
        model.compile(loss="bce", jit_compile=jit_compile, **options())
        return fit(model)().history["loss"][0]

    with pytest.raises(ValueError, match="jit_compile=False"):
        train(True)
    assert np.isfinite(train(False))


def test_logits_show_in_click_metrics_where_xla_drops_the_check():
    metric = tf_ps.metrics.ClickMetrics(["auc"])
    tf.function(metric.update_state, jit_compile=True)(tf.constant([0, 1]), tf.constant([-2, 3.0]))
    assert np.isnan(metric.result()["auc"])
