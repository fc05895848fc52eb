"""A collection is its features as separate layers, in one lookup."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_ps
from tests.support import column, everything
from tf_ps import Feature
from tf_ps.layers import EmbeddingCollection, FeatureKeys, SparseEmbedding

pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True`")

BATCH = 8


def features(prefix, cvm=True):
    """Three of them share a table, whose gradients must then add up in any order."""
    items = tf_ps.Table(f"{prefix}items", 4, initializer="truncated_normal")
    users = tf_ps.Table(f"{prefix}users", 3, wide=True, optimizer="adam")
    return {
        "user": Feature(users, cvm=cvm, slots=7),
        "item": Feature(items),
        "history": Feature(items, "mean"),
        "tags": Feature(users, "max", cvm=cvm),
        "scored": Feature(items, "sqrtn"),
    }


def batches(count=3):
    random = np.random.default_rng(0)
    ids = lambda *shape: random.integers(0, 12, (count * BATCH, *shape))  # noqa: E731
    x = {
        "user": ids(),
        "item": ids(1),
        "history": tf.RaggedTensor.from_tensor(ids(5), lengths=ids() % 6),
        "tags": tf.sparse.from_dense(ids(4) * (ids(4) % 2)),
        "scored": ids(3),
        "scores": np.float32(random.random((count * BATCH, 3))),
    }
    return tf.data.Dataset.from_tensor_slices((x, np.float32(ids(1) % 2))).batch(BATCH)


def inputs():
    return {
        "user": keras.Input((), dtype="int64"),
        "item": keras.Input((1,), dtype="int64"),
        "history": keras.Input((None,), dtype="int64", ragged=True),
        "tags": keras.Input((4,), dtype="int64", sparse=True),
        "scored": keras.Input((3,), dtype="int64"),
        "scores": keras.Input((3,)),
    }


class Joined(keras.Layer):
    """Side by side, and without a mask."""

    supports_masking = True

    def compute_mask(self, *_):
        return None

    def call(self, parts):
        return tf.concat([tf.reshape(part, [-1, part.shape[-1]]) for part in parts], 1)


def embedded(how, wanted):
    """From a dict of inputs to `[batch, total]`."""
    join, names = Joined(), list(wanted)
    if how == "separate":
        layers = {
            name: SparseEmbedding(one.table, one.combiner, one.cvm, slots=one.slots)
            for name, one in wanted.items()
        }
        weights = lambda x, name: x["scores"] if name == "scored" else None  # noqa: E731
        return layers, lambda x: join([layers[n](x[n], weights=weights(x, n)) for n in names])
    layer = EmbeddingCollection(wanted, concatenate=how == "concatenated")

    def embed(x):
        found = layer({name: x[name] for name in names}, weights={"scored": x["scores"]})
        return found if layer.concatenate else join([found[name] for name in names])

    return layer, embed


def head():
    return keras.layers.Dense(1, "sigmoid", kernel_initializer=keras.initializers.HeUniform(0))


class Subclassed(tf_ps.Model):
    def __init__(self, how, wanted):
        super().__init__()
        (self.lookups, self.embed), self.head = embedded(how, wanted), head()

    def call(self, x, training=None):
        return self.head(self.embed(x))


def functional(how, wanted, kind=tf_ps.Model):
    given = inputs()
    return kind(given, head()(embedded(how, wanted)[1](given)))


def trained(model, wanted):
    model.compile("sgd", "bce")
    model.fit(batches(), verbose=0)
    tables = dict.fromkeys(feature.table for feature in wanted.values())
    return [everything(table) for table in tables], model.predict(batches(), verbose=0).tobytes()


@pytest.fixture(scope="module")
def expected():
    """Each layer makes a lookup of its own here."""
    with tf_ps.embedded():
        wanted = features("")
        return trained(Subclassed("separate", wanted), wanted)


@pytest.mark.parametrize(
    ("how", "servers"),
    [
        ("dict", 0),
        ("concatenated", 3),
        ("separate", 3),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("dict", 3), ("separate", 0)]),
    ],
)
def test_a_collection_gives_the_bits_of_separate_layers(expected, on_servers, how, servers):
    on_servers(servers)
    wanted = features("")
    assert trained(functional(how, wanted), wanted) == expected
    assert wanted["user"].table.stats()["steps"] == 3


def test_under_a_plain_model_it_trains_saves_clones_and_exports(tmp_path, on_servers):
    on_servers(1)
    wanted, twins = features("", cvm=False), features("twin_", cvm=False)
    model = functional("concatenated", wanted, keras.Model)
    assert trained(model, wanted)[1] == trained(functional("dict", twins), twins)[1]
    x = next(iter(batches()))[0]
    predicted = model(x, training=False)

    (clone,) = [one for one in keras.models.clone_model(model).layers if hasattr(one, "features")]
    assert list(clone.features) == list(wanted)
    assert clone.features["item"].table is clone.features["history"].table
    assert [len(feature.table) for feature in clone.features.values()] == [0] * 5

    tf_ps.export(model, tmp_path / "exported")
    exported = tf.saved_model.load(tmp_path / "exported")
    np.testing.assert_allclose(exported.serve(x), predicted, atol=1e-6)

    weights = model.get_weights()
    model.save(tmp_path / "model.keras")
    wanted["item"].table.cluster.clear()
    assert np.array_equal(keras.models.load_model(tmp_path / "model.keras")(x), model(x))
    assert np.array_equal(model(x, training=False), predicted)
    wanted["item"].table.clear()
    model.set_weights(weights)
    assert np.array_equal(model(x, training=False), predicted)


def ids_of(*values):
    return tf.constant(values, tf.int64)


def test_a_sequence_keeps_its_axis_and_its_mask_and_a_wide_weight_comes_apart():
    table = tf_ps.Table("t", 2, wide=True)
    table.assign([5], [[9, 1, 2]])
    layer = EmbeddingCollection({"b": Feature(table, return_wide=True), "a": Feature(table, "sum")})
    found = layer({"a": ids_of([5, 5]), "b": ids_of([5, 0])}, training=False)
    assert found["a"].numpy().tolist() == [[2, 4]]
    assert getattr(found["a"], "_keras_mask", None) is None
    assert [part.numpy().tolist() for part in found["b"]] == [[[[1, 2], [0, 0]]], [[[9], [0]]]]
    assert [part._keras_mask.numpy().tolist() for part in found["b"]] == [[[True, False]]] * 2


@pytest.mark.parametrize("in_graph", [False, True])
def test_a_feature_that_the_loss_does_not_use_is_neither_trained_nor_counted(in_graph):
    used, unused = tf_ps.Table("used", 2), tf_ps.Table("unused", 2)
    layer = EmbeddingCollection({"used": Feature(used), "unused": Feature(unused)})

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer({"used": ids_of(1), "unused": ids_of(2)})["used"])
        return tape.gradient(loss, layer.trainable_weights)

    (tf.function(step) if in_graph else step)()
    assert (len(used), len(unused)) == (1, 0)


@pytest.mark.parametrize("concatenate", [False, True])
def test_the_gradients_of_maxima_and_of_weights_are_those_of_stock_ops(concatenate):
    table = tf_ps.Table("t", 3, optimizer=tf_ps.optimizers.SGD(1.0))
    rows = tf.Variable([[0, 0, 0], [1, -2, 5], [1, -3, 6], [-4, -1, 0]], dtype=tf.float32)
    table.assign([1, 2, 3], rows[1:].numpy())
    ids, scores = ids_of([1, 2, 0], [3, 3, 1], [0, 0, 0]), tf.Variable(np.float32([[1, 2, 3]] * 3))
    layer = EmbeddingCollection(
        {"max": Feature(table, "max"), "sum": Feature(table, "sum")}, concatenate
    )
    factors = tf.reshape(tf.range(18.0), [3, 6])
    with tf.GradientTape(persistent=True) as tape:
        found = layer({"max": ids, "sum": ids}, weights={"sum": scores * 1}, training=True)
        found = found if concatenate else tf.concat([found["max"], found["sum"]], 1)
        picked, present = tf.gather(rows, ids), tf.not_equal(ids, 0)[..., None]
        maxima = tf.reduce_max(tf.where(present, picked, -99), 1)
        sums = tf.reduce_sum(picked * scores[..., None], 1)
        stock = tf.concat([tf.where(tf.reduce_any(present, 1), maxima, 0), sums], 1)
        losses = [tf.reduce_sum(factors * each) for each in (found, stock)]
    assert np.array_equal(found, stock)
    d_scores, _ = tape.gradient(losses[0], [scores, layer.anchor])
    d_rows, expected = tape.gradient(losses[1], [rows, scores])
    assert np.array_equal(d_scores, expected)
    assert np.array_equal(table.lookup([1, 2, 3]), (rows - tf.convert_to_tensor(d_rows))[1:])


def test_one_of_its_tables_can_be_frozen_or_read_only():
    tables = [tf_ps.Table("a", 2), tf_ps.Table("b", 2), tf_ps.Table("c", 2, read_only=True)]
    given = {table.name: keras.Input((1,), dtype="int64") for table in tables}
    layer = EmbeddingCollection({table.name: Feature(table) for table in tables}, True)
    model = tf_ps.Model(given, head()(layer(given)))
    model.compile("sgd", "bce")
    x = dict.fromkeys(given, np.array([[1], [2]]))
    model.fit(x, np.ones(2), callbacks=[tf_ps.callbacks.Freeze(tables=["b"])], verbose=0)
    assert [len(table) for table in tables] == [2, 0, 0]


GOOD = {"one": [1, 2], "many": [[1, 2], [3, 0]]}


@pytest.mark.parametrize(
    ("change", "weights", "message"),
    [
        ({"many": None}, None, "lacks the feature 'many'"),
        ({"other": [1, 2]}, None, "unknown feature 'other'"),
        ({}, {"other": [1.0]}, "`weights` has the unknown feature 'other'"),
        ({"many": [[1.0], [2.0]]}, None, "Feature 'many': `ids` must be int64"),
        ({"one": [[1, 2], [3, 4]]}, None, r"Feature 'one': .* cannot be concatenated"),
        ({"many": [1, 2]}, None, "Feature 'many': A combiner pools"),
        ({"many": [[1, 2]]}, None, "Feature 'many': it has 1 examples"),
        ({}, {"many": [[1.0], [2.0]]}, "Feature 'many': the weights must have the shape"),
    ],
)
def test_bad_input_names_its_feature_and_changes_no_row(change, weights, message):
    table = tf_ps.Table("t", 2)
    layer = EmbeddingCollection({"one": Feature(table), "many": Feature(table, "sum")}, True)
    given = {name: np.array(ids) for name, ids in (GOOD | change).items() if ids is not None}
    weights = weights and {name: np.float32(values) for name, values in weights.items()}
    with (
        pytest.raises((TypeError, ValueError, tf.errors.InvalidArgumentError), match=message),
        tf.GradientTape() as tape,
    ):
        tape.gradient(layer(given, weights, training=True), layer.trainable_weights)
    assert len(table) == 0


def test_a_bad_gradient_for_one_table_changes_no_row_of_any(cluster):
    tables = {name: tf_ps.Table(name, 1) for name in "ab"}
    layer = EmbeddingCollection({name: Feature(table) for name, table in tables.items()})
    with tf.GradientTape() as tape:
        found = layer({"a": ids_of(1), "b": ids_of(1)}, training=True)
        loss = found["a"] + np.nan * found["b"]
    with pytest.raises(tf.errors.InvalidArgumentError, match="table 'b' is NaN"):
        tape.gradient(loss, layer.trainable_weights)
    assert [len(table) for table in tables.values()] == [0, 0]


@pytest.mark.parametrize("chained", [False, True], ids=["a collection", "a call for each table"])
def test_the_rows_of_many_tables_are_prefetched(cluster, chained):
    tables = [tf_ps.Table(f"t{number}", 2) for number in range(12)]
    layer = EmbeddingCollection({table.name: Feature(table) for table in tables}, True)
    given = {table.name: keras.Input((), dtype="int64") for table in tables}
    model = tf_ps.Model(given, head()(layer(given)))
    model.compile("sgd", "bce")
    x = dict.fromkeys(given, np.arange(1, 21))
    data = tf.data.Dataset.from_tensor_slices((x, np.ones(20))).batch(1)
    for table in tables if chained else [layer]:
        data = tf_ps.data.prefetch_rows(
            data, table, (lambda x, t=table: x[t.name]) if chained else None
        )
    model.fit(data, verbose=0)
    assert [table.stats()["prefetch_hits"] for table in tables] == [20] * 12
    assert set(column(tables[0], "show").values()) == {1}


@pytest.mark.parametrize("values", [[[5, 0]], [["5", "0"]]])
def test_a_mask_value_stays_padding(values):
    plain, masking = FeatureKeys("history"), FeatureKeys("history", mask_value=0)
    keys = FeatureKeys.from_config(masking.get_config())(tf.constant(values))
    assert keys.numpy().tolist() == [[plain(tf.constant(values))[0, 0], 0]]
    assert plain(tf.constant(values))[0, 1] != 0


def test_truncated_normal_rows_are_distributed_as_keras_draws_them():
    initializer = keras.initializers.TruncatedNormal(1, 0.5, seed=3)
    rows = tf_ps.Table("t", 7, initializer=initializer).lookup(np.arange(1, 20_001), training=True)
    levels = [0, 0.01, 0.2, 0.5, 0.8, 0.99, 1]
    expected = np.quantile(initializer(rows.shape), levels)
    np.testing.assert_allclose(np.quantile(rows, levels), expected, atol=0.01)


def two_features(order):
    tables = {name: tf_ps.Table(name, 1, initializer="zeros") for name in order}
    x = {name: keras.Input((), dtype="int64") for name in order}
    found = EmbeddingCollection({name: Feature(table) for name, table in tables.items()})(x)
    return tf_ps.Model(x, keras.layers.add([found["user"], found["item"]])), tables


def test_weights_load_whatever_the_order_of_the_features(tmp_path):
    model, tables = two_features(["user", "item"])
    tables["user"].assign([1], [[5]])
    model.save_weights(tmp_path / "model.weights.h5")
    model, tables = two_features(["item", "user"])
    model.load_weights(tmp_path / "model.weights.h5")
    assert (len(tables["item"]), tables["user"].lookup([1]).tolist()) == (0, [[5]])


def test_an_example_whose_single_ids_are_missing_still_has_a_loss():
    model, _ = two_features(["user", "item"])
    model.compile("sgd", "mse")
    ids = np.array([0, 1])
    assert model.evaluate({"user": ids, "item": ids}, np.float32([[4], [0]]), verbose=0) == 8
