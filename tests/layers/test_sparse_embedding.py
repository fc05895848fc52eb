import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_ps
from tests.support import column, everything
from tf_ps.layers import SparseEmbedding
from tf_ps.optimizers import SGD, ShowAdagrad

IDS = np.random.default_rng(0).integers(1, 30, (64, 3))
LABELS = (IDS[:, :1] % 2).astype("float32")


def head(x):
    start = keras.initializers.Constant(0.5)
    return keras.layers.Dense(1, "sigmoid", kernel_initializer=start, dtype="float32")(x)


def functional(table, model_type=keras.Model, **options):
    ids = keras.Input((3,), dtype="int64")
    return model_type(ids, head(SparseEmbedding(table, "sum", **options)(ids)))


def fit(model, optimizer="sgd", **options):
    model.compile(optimizer, "binary_crossentropy", **options)
    return model.fit(IDS, LABELS, batch_size=8, shuffle=False, verbose=0)


def rows_after(build, *arguments, **options):
    table = tf_ps.Table("t", 4, optimizer=SGD(0.5))
    fit(build(table), *arguments, **options)
    assert table.stats()["steps"] == 8
    assert table.stats()["show"] == IDS.size
    return table.lookup(np.arange(30))


def subclass(base, wrap=lambda layer, ids: layer(ids)):
    class Subclass(base):
        def __init__(self, table):
            super().__init__()
            self.embedding = SparseEmbedding(table, "sum")
            self.head = keras.layers.Dense(
                1, "sigmoid", kernel_initializer=keras.initializers.Constant(0.5)
            )

        def call(self, ids, training=None):
            return self.head(wrap(self.embedding, ids))

    return Subclass


def in_cond(layer, ids):
    return tf.cond(tf.size(ids) > 0, lambda: layer(ids), lambda: tf.zeros([tf.shape(ids)[0], 4]))


def sequential(table):
    dense = keras.layers.Dense(1, "sigmoid", kernel_initializer=keras.initializers.Constant(0.5))
    return keras.Sequential(
        [keras.Input((3,), dtype="int64"), SparseEmbedding(table, "sum"), dense]
    )


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (sequential, {}),
        (subclass(keras.Model), {}),
        (subclass(tf_ps.Model), {}),
        (subclass(keras.Model, in_cond), {}),
        (subclass(tf_ps.Model, in_cond), {}),
        (subclass(tf_ps.Model, lambda layer, ids: tf.function(layer)(ids)), {}),
        (functional, {"run_eagerly": True}),
        (functional, {"steps_per_execution": 3}),
        (functional, {"jit_compile": True}),
        (lambda table: functional(table, tf_ps.Model), {"run_eagerly": True}),
        (lambda table: functional(table, tf_ps.Model), {"steps_per_execution": 3}),
    ],
)
def test_every_way_of_building_and_running_a_model_trains_alike(build, options):
    np.testing.assert_allclose(rows_after(build, **options), rows_after(functional), atol=1e-6)


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "Lion", "Lamb", "Ftrl", "RMSprop"])
def test_any_keras_optimiser_can_train_the_tower(name):
    assert rows_after(functional, getattr(keras.optimizers, name)()).any()


def test_a_model_whose_call_has_no_training_argument_still_trains():
    class Plain(subclass(keras.Model)):
        def call(self, ids):
            return self.head(self.embedding(ids))

    assert rows_after(Plain).any()


def test_xla_is_not_chosen_where_a_gpu_would_turn_it_on(monkeypatch):
    model = functional(tf_ps.Table("t", 4))
    gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda *_: [gpu])
    model.compile("sgd", "mse", jit_compile="auto")
    stock = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    stock.compile("sgd", "mse", jit_compile="auto")
    assert (stock.jit_compile, model.jit_compile) == (True, False)


def test_evaluate_predict_and_frozen_layers_change_nothing(cluster):
    table = tf_ps.Table("t", 4)
    model = functional(table)
    fit(model)
    before = everything(table)
    model.evaluate(IDS + 20, LABELS, verbose=0)
    assert np.ptp(model.predict(IDS + 100, verbose=0)) == 0
    model.layers[1].trainable = False
    fit(model)
    fit(functional(tf_ps.Table.attach("t", read_only=True))) if cluster.addresses else None
    assert everything(table) == before


@pytest.mark.parametrize("model_type", [keras.Model, tf_ps.Model])
@pytest.mark.parametrize("scaling", ["mixed_float16", "mixed_bfloat16", "fixed factor"])
def test_scaled_and_half_gradients_reach_the_table_unscaled(model_type, scaling, dtype_policy):
    expected = rows_after(functional)
    optimizer = keras.optimizers.SGD(loss_scale_factor=128 if scaling == "fixed factor" else None)
    if scaling != "fixed factor":
        dtype_policy(scaling)
        assert SparseEmbedding(tf_ps.Table("t", 2))(IDS).dtype == scaling.removeprefix("mixed_")
    rows = rows_after(lambda table: functional(table, model_type), optimizer)
    np.testing.assert_allclose(rows, expected, atol=0.02 * np.abs(expected).max())


@pytest.mark.parametrize("model_type", [keras.Model, tf_ps.Model])
def test_an_overflowing_step_only_counts_and_lowers_the_scale(model_type, dtype_policy):
    dtype_policy("mixed_float16")
    table = tf_ps.Table("t", 4, optimizer=SGD(0.5), initializer="zeros")
    model = functional(table, model_type)
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**40)
    fit(model, optimizer)
    stats = table.stats()
    assert (stats["skipped_steps"], stats["show"]) == (8, IDS.size)
    assert not table.lookup(IDS).any()
    assert (model.layers[-1].kernel.numpy() == 0.5).all()
    assert float(optimizer.dynamic_scale) == 2.0**32


def test_a_float16_loop_that_hides_its_scale_is_refused(dtype_policy):
    dtype_policy("mixed_float16")
    layer = SparseEmbedding(tf_ps.Table("t", 1, optimizer=SGD(1.0), initializer="zeros"))

    def step():
        with tf.GradientTape() as tape:
            loss = 64 * tf.reduce_sum(layer(tf.constant([7], tf.int64), training=True))
        tape.gradient(loss, layer.trainable_weights)

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"tf_ps.step\(loss_scale"):
        step()
    with tf_ps.step(loss_scale=64):
        step()
    assert layer.table.lookup([7]) == -1


def test_a_nan_gradient_raises_and_changes_no_row(cluster):
    table = tf_ps.Table("t", 4)
    model = functional(table)
    model.compile("sgd", "mse")
    with pytest.raises(tf.errors.InvalidArgumentError, match="table 't' is NaN"):
        model.train_on_batch(IDS, LABELS * np.nan)
    assert len(table) == 0


@pytest.mark.parametrize("batch", [1, 64])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_show_adagrad_steps_do_not_depend_on_the_batch_size(batch, reduction):
    options = {"optimizer": ShowAdagrad(0.1), "wide_optimizer": SGD(1.0), "initializer": "zeros"}
    table = tf_ps.Table("t", 1, wide=True, **options)
    layer = SparseEmbedding(table, return_wide=True, loss_reduction=reduction)
    with tf.GradientTape() as tape:
        losses = sum(layer(np.arange(1, batch + 1), training=True))
        loss = tf.reduce_mean(losses) if reduction == "mean" else tf.reduce_sum(losses)
    tape.gradient(loss, layer.trainable_weights)
    wide_step = 1 / batch if reduction == "mean" else 1
    np.testing.assert_allclose(table.lookup([1]), [[-wide_step, -0.1]], 1e-6)


def test_padding_is_masked_for_later_layers(tmp_path):
    table = tf_ps.Table("t", 2, padding_id=2**64 - 1)
    table.assign([0, 5], [[1, 2], [3, 4]])
    ids = keras.Input((None,), dtype="int64")
    model = keras.Model(ids, keras.layers.GlobalAveragePooling1D()(SparseEmbedding(table)(ids)))
    model.save(tmp_path / "m.keras")
    for each in (model, keras.models.load_model(tmp_path / "m.keras")):
        assert each.predict(np.array([[0, -1, 5, -1]]), verbose=0).tolist() == [[2, 3]]


@pytest.mark.parametrize("kind", ["ragged", "sparse"])
def test_ragged_and_sparse_inputs_with_learned_weights_train(kind):
    table = tf_ps.Table("t", 4)
    ids = keras.Input((None,), dtype="int64", **{kind: True})
    weights = keras.Input((None,), **{kind: True})
    model = keras.Model([ids, weights], head(SparseEmbedding(table, "mean")(ids, weights)))
    model.compile("sgd", "binary_crossentropy")
    x = [tf.ragged.constant([[1, 2], [], [3]], dtype) for dtype in (tf.int64, tf.float32)]
    x = tuple(one.to_sparse() if kind == "sparse" else one for one in x)
    history = model.fit(tf.data.Dataset.from_tensors((x, tf.ones([3, 1]))), epochs=2, verbose=0)
    assert history.history["loss"][1] < history.history["loss"][0]
    assert column(table, "show") == {1: 2, 2: 2, 3: 2}


def test_ids_that_keras_has_made_floats_are_refused():
    table = tf_ps.Table("t", 4)
    ids = keras.Input((3,))
    no_dtype = keras.Model(ids, head(SparseEmbedding(table, "sum")(ids)))
    for model in (
        no_dtype,
        keras.Sequential([SparseEmbedding(table, "sum"), keras.layers.Dense(1)]),
    ):
        with pytest.raises(TypeError, match='dtype="int64"'):
            fit(model)
    with pytest.warns(UserWarning, match="int32"):
        SparseEmbedding(table)(keras.Input((3,), dtype="int32"))
    assert len(table) == 0


@pytest.mark.parametrize(
    "options", [{"combiner": "median"}, {"return_wide": True}, {"loss_reduction": "none"}]
)
def test_an_option_that_cannot_be_honoured_raises(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SparseEmbedding(tf_ps.Table("t", 4), **options)


def test_the_config_makes_an_equal_layer_on_a_new_table():
    schedule = keras.optimizers.schedules.CosineDecay(0.5, 10)
    table = tf_ps.Table(
        "t", 4, wide=True, optimizer=SGD(schedule), admission=tf_ps.admission.Count(2)
    )
    config = SparseEmbedding(table, "mean", True, True).get_config()
    copies = [SparseEmbedding.from_config(config) for _ in range(2)]
    again = copies[0].get_config()
    for identity in ("id", "user"):
        assert again["table"].pop(identity) != config["table"].pop(identity)
    assert again == config
    assert copies[0].table is not copies[1].table


def test_a_summed_loss_is_seen_beside_an_output_without_one():
    table = tf_ps.Table("t", 1, optimizer=ShowAdagrad(0.1), initializer="zeros")
    ids = keras.Input((), dtype="int64")
    vectors = SparseEmbedding(table)(ids)
    model = keras.Model(ids, [vectors, vectors * 2])
    model.compile("sgd", [keras.losses.MeanAbsoluteError(reduction="sum"), None])
    model.fit(np.arange(1, 9), [np.ones((8, 1))] * 2, verbose=0)
    np.testing.assert_allclose(table.lookup([1]), [[0.1]], 1e-6)
