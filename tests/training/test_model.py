import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_ps
from tests.support import column
from tf_ps.layers import SparseEmbedding
from tf_ps.optimizers import SGD, Adagrad

IDS = np.array([[1, 2], [1, 3], [1, 0]])
LABELS = np.float32([[1], [0], [1]])


def pooled_model(table, model_type=tf_ps.Model, cvm=False, outputs=1, **options):
    ids = keras.Input((2,), dtype="int64")
    x = keras.layers.Dense(outputs)(SparseEmbedding(table, "sum", cvm=cvm)(ids))
    model = model_type(ids, x, **options)
    model.compile("sgd", "mse")
    return model


def test_labels_are_the_clicks(cluster):
    table = tf_ps.Table("t", 2)
    pooled_model(table, cvm=True).fit(IDS, LABELS, epochs=2, verbose=0)
    assert column(table, "show") == {1: 6, 2: 2, 3: 2}
    assert column(table, "click") == {1: 4, 2: 2, 3: 0}


def test_shows_and_clicks_can_be_chosen_from_the_batch_and_the_choice_is_saved(tmp_path):
    ids = keras.Input((2,), dtype="int64")
    x = SparseEmbedding(tf_ps.Table("t", 2), "sum", cvm=True)(ids)
    outputs = {name: keras.layers.Dense(1, name=name)(x) for name in ("buy", "tap")}
    model = tf_ps.Model(ids, outputs, show="sample_weight", click="tap")
    model.compile("sgd", {"buy": "mse", "tap": "mse"})
    model.save(tmp_path / "m.keras")
    model = keras.models.load_model(tmp_path / "m.keras")
    model.train_on_batch(IDS, {"buy": LABELS, "tap": 1 - LABELS}, np.float32([2, 3, 4]))
    assert column(model.tables[0], "show") == {1: 9, 2: 2, 3: 3}
    assert column(model.tables[0], "click") == {1: 1, 2: 0, 3: 1}
    with pytest.raises(ValueError, match="`click='tap'` is not in the batch"):
        pooled_model(tf_ps.Table("t", 2), click="tap").train_on_batch(IDS, LABELS)


@pytest.mark.parametrize(
    ("policy", "options"),
    [
        ({}, {"model_type": keras.Model, "cvm": True}),
        ({}, {"cvm": True, "outputs": 3}),
        ({"admission": tf_ps.admission.ScoreThreshold(1)}, {"model_type": keras.Model}),
        ({"retention": tf_ps.Retention(min_score=1)}, {"model_type": keras.Model}),
    ],
)
def test_training_that_needs_clicks_and_has_none_raises(policy, options):
    model = pooled_model(tf_ps.Table("t", 2, **policy), **options)
    labels = np.ones((3, options.get("outputs", 1)), "float32")
    assert np.isfinite(model.evaluate(IDS, labels, verbose=0))
    with pytest.raises(ValueError, match="needs clicks"):
        model.fit(IDS, labels, verbose=0)


def test_the_labels_of_an_eager_batch_of_arrays_are_its_clicks():
    table, ids = tf_ps.Table("t", 2), keras.Input((), dtype="int64")
    model = tf_ps.Model(ids, keras.layers.Dense(1)(tf_ps.layers.SparseEmbedding(table)(ids)))
    model.compile("sgd", "mse", run_eagerly=True)
    model.train_on_batch(np.array([1, 2, 2]), np.array([[1], [0], [1]]))
    assert table.stats()["click"] == 2


def test_labels_that_are_no_clicks_do_not_get_in_the_way():
    table = tf_ps.Table("t", 2)
    pooled_model(table, outputs=3).train_on_batch(IDS, np.ones((3, 3)))
    pooled_model(table).train_on_batch(IDS, np.float32([-5, 0, -1]))
    assert column(table, "click") == {1: 0, 2: 0, 3: 0}


@pytest.mark.parametrize(("model_type", "updates"), [(tf_ps.Model, 1), (keras.Model, 3)])
def test_layers_on_one_table_make_one_update_only_under_tf_ps_model(cluster, model_type, updates):
    table = tf_ps.Table("t", 1, optimizer=Adagrad(1.0, 0.0, 1e-30), initializer="zeros")
    shared, other = SparseEmbedding(table, "sum"), SparseEmbedding(table)
    a, b, c = (keras.Input(shape, dtype="int64") for shape in ((2,), (5,), ()))
    model = model_type([a, b, c], shared(a) + shared(b) + other(c))
    model.compile("sgd", lambda y, out: -out)
    model.train_on_batch(
        [np.array([[7, 0]]), np.array([[7, 0, 0, 0, 8]]), np.array([7])], np.ones(1)
    )
    assert table.lookup([7]) == pytest.approx(sum(n**-0.5 for n in range(1, updates + 1)))
    assert (table.stats()["steps"], column(table, "show")) == (updates, {7: 3, 8: 1})


def test_one_tables_bad_gradient_stops_the_others_too():
    good, bad = tf_ps.Table("good", 1), tf_ps.Table("bad", 1, initializer="zeros")
    ids = keras.Input((2,), dtype="int64")
    out = SparseEmbedding(good, "sum")(ids) + keras.ops.sqrt(SparseEmbedding(bad, "sum")(ids))
    model = tf_ps.Model(ids, out)
    model.compile("sgd", "mse")
    with pytest.raises(tf.errors.InvalidArgumentError, match="NaN"):
        model.train_on_batch(IDS, LABELS + 1)
    assert len(good) == len(bad) == 0


def test_a_step_that_the_optimiser_skips_for_the_towers_sake_moves_no_row():
    table = tf_ps.Table("t", 1, initializer="zeros")
    ids, dense = keras.Input((2,), dtype="int64"), keras.Input((1,))
    tower = keras.layers.Dense(1, kernel_initializer="zeros")
    model = tf_ps.Model([ids, dense], SparseEmbedding(table, "sum")(ids) + tower(dense))
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()), "mse")
    model.train_on_batch([IDS, np.full((3, 1), 1e38, "float32")], LABELS)
    assert (table.stats()["skipped_steps"], table.stats()["click"]) == (1, 3)
    assert not table.lookup(IDS).any()


def test_a_rate_set_by_a_callback_needs_no_new_trace_and_a_late_schedule_is_refused():
    table = tf_ps.Table("t", 1, optimizer=SGD(1.0), initializer="zeros")
    ids = keras.Input((1,), dtype="int64")
    model = tf_ps.Model(ids, SparseEmbedding(table, "sum")(ids))
    model.compile("sgd", lambda y, out: -out)

    def set_rate(epoch, logs):
        table.learning_rate = 10.0**epoch

    callback = keras.callbacks.LambdaCallback(on_epoch_begin=set_rate)
    model.fit(IDS[:1, :1], LABELS[:1], epochs=3, callbacks=[callback], verbose=0)
    assert table.lookup([1]) == 111
    table.learning_rate = keras.optimizers.schedules.PiecewiseConstantDecay([2], [5.0, 1000.0])
    with pytest.raises(tf.errors.FailedPreconditionError, match="compile"):
        model.fit(IDS[:1, :1], LABELS[:1], verbose=0)
    model.compile("sgd", model.loss)
    model.fit(IDS[:1, :1], LABELS[:1], verbose=0)
    assert table.lookup([1]) == 1111


def test_a_functional_subclass_leaves_other_subclasses_alone():
    class Graph(tf_ps.Model):
        def __init__(self, table):
            ids = keras.Input((2,), dtype="int64")
            super().__init__(
                ids, keras.layers.Dense(1)(SparseEmbedding(table, "sum", cvm=True)(ids))
            )

    for model in (
        Graph(tf_ps.Table("t", 2)),
        tf_ps.models.WideDeep(tf_ps.Table("t", 2, wide=True)),
    ):
        model.compile("sgd", "mse")
        model.fit(IDS, LABELS, verbose=0)
        assert column(model.tables[0], "click") == {1: 2, 2: 1, 3: 0}
    assert "Functional" not in [cls.__name__ for cls in tf_ps.Model.__mro__]


def test_a_hand_written_step_with_two_losses_counts_its_ids_once():
    table = tf_ps.Table("t", 1, optimizer=SGD(1.0), initializer="zeros")
    layer = SparseEmbedding(table, "sum")

    @tf.function
    def step(ids, labels):
        with tf_ps.step(click=labels):
            with tf.GradientTape(persistent=True) as tape:
                out = layer(ids)
                losses = [-out, -2 * out]
            for loss in losses:
                tape.gradient(loss, layer.trainable_weights)

    step(IDS, LABELS)
    assert table.rows([1]).select(["show", "click", "weights"]).to_pylist() == [
        {"show": 3, "click": 2, "weights": [9]}
    ]


def test_a_step_around_a_tf_function_is_never_silently_ignored():
    layer = SparseEmbedding(tf_ps.Table("t", 1), "sum")
    forward = tf.function(lambda: layer(tf.constant(IDS), training=True))
    with pytest.raises(ValueError, match=r"inside the tf\.function"), tf_ps.step(loss_scale=128.0):
        forward()
    forward()
    with pytest.warns(UserWarning, match="traced already"), tf_ps.step(loss_scale=128.0):
        forward()


def test_a_compiled_loss_that_sums_gives_the_same_steps_as_its_mean():
    rows = []
    for reduction in ("sum_over_batch_size", "sum"):
        table, ids = tf_ps.Table("t", 1), keras.Input((2,), dtype="int64")
        model = keras.Model(ids, SparseEmbedding(table, "sum")(ids))
        model.compile("sgd", keras.losses.MeanSquaredError(reduction=reduction))
        model.train_on_batch(IDS, LABELS)
        rows.append(table.lookup(IDS))
    np.testing.assert_allclose(*rows, rtol=1e-5)


def test_a_subclass_keeps_an_attribute_of_its_own_named_pipeline(tmp_path):
    class Own(tf_ps.Model):
        def __init__(self):
            super().__init__()
            self.pipeline = keras.layers.Dense(1)

        def call(self, x):
            return self.pipeline(x)

    x, trained, loaded = np.ones((4, 2)), Own(), Own()
    trained.compile("sgd", "mse")
    trained.fit(x, x[:, 0], verbose=0)
    trained.save_weights(tmp_path / "own.weights.h5")
    loaded(x)
    loaded.load_weights(tmp_path / "own.weights.h5")
    assert len(loaded.trainable_weights) == 2 and np.array_equal(loaded(x), trained(x))
