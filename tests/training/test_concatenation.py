"""Layers that lead to a Concatenate are written side by side, and train as they would apart."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_ps
from tests.training.split_models import assert_same, clicks, outcome
from tests.training.test_graph_split import Unsplit
from tf_ps.callbacks import Fetch, Freeze
from tf_ps.layers import SparseEmbedding

pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True`")


def inputs(ragged=False):
    return {
        "one": keras.Input((), dtype="int64", name="one"),
        "other": keras.Input((), dtype="int64", name="other"),
        "three": keras.Input((3,), dtype="int64", name="three"),
        "bag": keras.Input((None,), dtype="int64", ragged=ragged, name="bag"),
        "weights": keras.Input((3,), name="weights"),
    }


def data(ragged=False):
    ids, labels = clicks(40)
    bag = tf.ragged.boolean_mask(ids, ids % 4 > 0) if ragged else ids[:, ::-1]
    # Some examples have padding in one of the single ids, and some in both.
    x = {"one": ids[:, 2], "other": ids[:, 1] * (ids[:, 0] % 2), "three": ids, "bag": bag}
    x["weights"] = np.float32(ids / 60)
    return tf.data.Dataset.from_tensor_slices((x, labels)).batch(16)


def only_single_ids(x, a, b):
    """Its mask takes the examples without any id out of the loss."""
    return [SparseEmbedding(a)(x["one"]), SparseEmbedding(b)(x["other"])]


def every_kind(x, a, b):
    fixed = SparseEmbedding(a, "max", trainable=False)
    return [
        SparseEmbedding(a, name="watched", slots=4)(x["one"]),
        layers.Flatten(name="flat")(SparseEmbedding(b, cvm=True, slots=[1, 2, 3])(x["three"])),
        SparseEmbedding(a, "mean")(x["three"], x["weights"]),
        fixed(x["bag"]),
        SparseEmbedding(b, "sqrtn")(x["bag"]),
    ]


def two_runs_among_others(x, a, b):
    shared, twice = SparseEmbedding(a), SparseEmbedding(b, "sum")(x["bag"])
    first = [shared(x["one"]), shared(x["other"])]
    second = [SparseEmbedding(b)(x["one"]), SparseEmbedding(a, "sum")(x["three"])]
    return [*first, x["weights"], twice, *second, layers.Dense(2)(twice)]


def wide_weights_and_an_input(x, a, b):
    deep, x["wide"] = SparseEmbedding(b, return_wide=True)(x["three"])
    return [SparseEmbedding(a)(x["one"]), layers.Flatten()(deep), x["weights"]]


def weighted_wide_weights(x, a, b):
    deep, x["wide"] = SparseEmbedding(b, return_wide=True)(x["three"], x["weights"])
    return [SparseEmbedding(a)(x["one"]), layers.Flatten()(deep), x["weights"]]


def make(kind, parts, ragged=False, **options):
    keras.utils.set_random_seed(0)
    a, b = tf_ps.Table("a", 4, initializer="normal"), tf_ps.Table("b", 3, wide=True)
    x = inputs(ragged)
    joined = layers.Concatenate(name="joined")(parts(x, a, b))
    output = layers.Dense(1, "sigmoid", dtype="float32")(joined)
    if "wide" in x:
        output *= keras.ops.sigmoid(x.pop("wide")[..., 0] @ np.float32([[1], [2], [-3]]))
    if parts is only_single_ids:
        return kind({name: x[name] for name in ("one", "other")}, output, **options)
    return kind(x, output, **options)


def trained(model, ragged=False, callbacks=()):
    names = getattr(model, "graph", model).input
    batches = data(ragged).map(lambda x, y: ({name: x[name] for name in names}, y))
    model.compile(keras.optimizers.SGD(0.1), "bce")
    history = model.fit(batches, callbacks=list(callbacks), verbose=0)
    found = outcome(model, history) | {"predictions": model.predict(batches, verbose=0)}
    second = model.tables[1].rows().sort_by("key")
    more = {"b": model.tables[1].lookup(second["key"].to_numpy()), "slots": second["slot"]}
    return found | more | {"weights": np.sort(found["weights"])}


def outputs_of_the_lookup(model, ragged=False):
    x = {name: next(iter(data(ragged)))[0][name] for name in model.input}
    graph = tf.function(lambda: model(x, training=False)).get_concrete_function().graph
    (lookup,) = [op for op in graph.get_operations() if op.type == "TfPsLookup"]
    return lookup.get_attr("D")


@pytest.mark.parametrize(
    "parts, ragged, tensors",
    [
        (only_single_ids, False, 1),
        (every_kind, True, 1),
        (two_runs_among_others, False, 3),
        (wide_weights_and_an_input, False, 1),
        (weighted_wide_weights, False, 2),
    ],
)
def test_it_trains_as_separate_layers_do(parts, ragged, tensors):
    model = make(tf_ps.Model, parts, ragged)
    assert_same(trained(model, ragged), trained(make(Unsplit, parts, ragged), ragged), 1e-6)
    assert outputs_of_the_lookup(model, ragged) == tensors


@pytest.mark.slow
@pytest.mark.parametrize("pipeline", [None, tf_ps.Pipeline(0)])
def test_callbacks_still_see_each_layer_and_can_freeze_a_slot(pipeline):
    def run(kind, **options):
        seen = []
        callbacks = [Fetch(["watched", "flat", "joined"], seen.append), Freeze(slots=[2, 4])]
        found = trained(make(kind, every_kind, **options), callbacks=callbacks)
        return found | {name: seen[-1][name] for name in ("watched", "flat", "joined")}

    assert_same(run(tf_ps.Model, pipeline=pipeline), run(Unsplit), 1e-6)


@pytest.mark.slow
def test_in_mixed_precision():
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        model, apart = make(tf_ps.Model, only_single_ids), make(Unsplit, only_single_ids)
    finally:
        keras.config.set_dtype_policy("float32")
    assert_same(trained(model), trained(apart), 1e-6)
    assert outputs_of_the_lookup(model) == 1


@pytest.mark.slow
@pytest.mark.parametrize("parts", [every_kind, wide_weights_and_an_input])
def test_an_export_predicts_the_same(tmp_path, parts):
    model = make(tf_ps.Model, parts)
    expected = trained(model)["predictions"][:16]
    tf_ps.export(model, tmp_path / "export")
    loaded = tf.saved_model.load(tmp_path / "export")
    np.testing.assert_allclose(loaded.serve(next(iter(data()))[0]), expected, 1e-5)


@pytest.mark.parametrize("parts", [every_kind, wide_weights_and_an_input])
def test_the_inputs_still_have_their_gradient(parts):
    def gradient(model):
        x = next(iter(data()))[0]
        with tf.GradientTape() as tape:
            tape.watch(x["weights"])
            total = tf.reduce_sum(model(x, training=True))
        return tape.gradient(total, x["weights"])

    expected = gradient(make(Unsplit, parts))
    assert np.any(expected)
    np.testing.assert_allclose(gradient(make(tf_ps.Model, parts)), expected, 1e-5, 1e-9)


@pytest.mark.parametrize("reached_by", ["its wide weight", "its regulariser"])
def test_a_layer_that_the_loss_reaches_does_not_train_its_neighbour(reached_by):
    used, unused = tf_ps.Table("used", 2, wide=True), tf_ps.Table("unused", 2)
    ids, regularizer = keras.Input((), dtype="int64"), "l2" if "reg" in reached_by else None
    deep, wide = SparseEmbedding(used, return_wide=True, activity_regularizer=regularizer)(ids)
    joined = layers.concatenate([deep, SparseEmbedding(unused)(ids)])
    model = tf_ps.Model(ids, [joined, wide])
    with tf_ps.step():
        with tf.GradientTape() as tape:
            _, found = model(tf.constant([5, 6], tf.int64), training=True)
            loss = sum(model.losses) if regularizer else tf.reduce_sum(found)
        tape.gradient(loss, model.trainable_weights)
    assert (len(used), len(unused)) == (2, 0)


def summed_with_an_input(table):
    ids, numbers = keras.Input((), dtype="int64"), keras.Input((2,))
    joined = layers.concatenate([SparseEmbedding(table)(ids), numbers])
    return tf_ps.Model([ids, numbers], joined @ np.float32([[1], [2], [3]]))


@pytest.mark.parametrize("make", [summed_with_an_input, tf_ps.models.WideDeep])
def test_a_symbolic_gradient_towards_an_input_trains_no_table(make):
    model = make(table := tf_ps.Table("t", 1, wide=True))
    ids = tf.constant([5] if make is summed_with_an_input else [[5]], tf.int64)
    model([ids, tf.ones([1, 2])])
    (found,) = tf.function(lambda x: tf.gradients(model([ids, x]), x))(tf.ones([1, 2]))
    assert (found.shape, len(table)) == ((1, 2), 0)

    @tf.function
    def towards_the_weights(x):
        return tf.gradients(model([ids, x]), [each.value for each in model.trainable_weights])

    towards_the_weights(tf.ones([1, 2]))
    assert len(table) == 1


def test_an_input_has_a_forward_gradient():
    model, numbers = summed_with_an_input(tf_ps.Table("t", 1)), tf.ones([1, 2])
    with tf.autodiff.ForwardAccumulator(numbers, tf.constant([[1.0, 10.0]])) as forward:
        output = model([tf.constant([5], tf.int64), numbers], training=False)
    assert forward.jvp(output).numpy().tolist() == [[32]]


def test_ids_that_come_sparse_are_concatenated_afterwards():
    ids, table = keras.Input((2,), dtype="int64", sparse=True), tf_ps.Table("t", 1)
    parts = [layers.Flatten()(SparseEmbedding(table)(ids)), SparseEmbedding(table, "sum")(ids)]
    model = tf_ps.Model(ids, layers.concatenate(parts))
    table.assign([1, 2], [[10.0], [20.0]])
    found = model(tf.sparse.from_dense(tf.constant([[0, 1], [2, 1]], tf.int64)), training=False)
    assert found.numpy().tolist() == [[0, 10, 10], [20, 10, 30]]
