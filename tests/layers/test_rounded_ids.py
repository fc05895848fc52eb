import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tf_ps
from tf_ps.graph.tracing import op_types_in
from tf_ps.layers import FeatureKeys, SparseEmbedding

LARGE = 2**24 + np.arange(1, 17).reshape(8, 2)
LABELS = np.ones((8, 1), "float32")
ROUNDED = pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="would share a row")


def model_of(before=lambda ids: ids, dtype="int64", model_type=keras.Model, **options):
    table, ids = tf_ps.Table("t", 2), keras.Input((2,), dtype=dtype)
    model = model_type(ids, keras.layers.Dense(1)(SparseEmbedding(table, "sum")(before(ids))))
    model.compile("sgd", "mse", **options)
    return model, table


def batches(x):
    return tf.data.Dataset.from_tensors((x, LABELS))


def mixed_frame():
    return pd.DataFrame({"a": LARGE[:, 0] + 2**60, "b": LARGE[:, 1].astype("uint64") + 2**63})


USES = {
    "fit": lambda model, x: model.fit(x, LABELS, verbose=0),
    "predict": lambda model, x: model.predict(x, verbose=0),
    "dataset": lambda model, x: model.fit(batches(np.asarray(x)), shuffle=False, verbose=0),
    "call": lambda model, x: model(np.asarray(x)),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("x", [LARGE.astype("float32"), mixed_frame()], ids=["floats", "frame"])
def test_ids_that_floats_have_rounded_are_refused(use, x):
    model, table = model_of()
    with ROUNDED:
        use(model, x)
    assert len(table) == 0


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": tf_ps.Model, "steps_per_execution": 2},
        {"run_eagerly": True},
        {"before": lambda ids: ids[:, :1] + 1},
        {"before": FeatureKeys("user")},
        {"before": lambda ids: keras.ops.cast(ids[:, 1:], "int64"), "dtype": "float32"},
    ],
)
def test_they_are_found_behind_other_layers(options):
    model, table = model_of(**options)
    with ROUNDED:
        model.fit(LARGE.astype("float64"), LABELS, verbose=0)
    assert len(table) == 0


def test_a_missing_value_and_a_detour_through_floats_are_refused():
    with ROUNDED:
        model_of()[0].predict(np.array([[1, np.nan]]), verbose=0)
    detour = model_of(lambda ids: keras.ops.cast(keras.ops.cast(ids, "float32"), "int64"))[0]
    with ROUNDED:
        detour.predict(LARGE, verbose=0)


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_exact_floats_large_dense_features_and_the_advice_all_work(run_eagerly):
    table = tf_ps.Table("t", 2)
    ids, dense = keras.Input((2,), dtype="int64"), keras.Input((2,))
    model = keras.Model([ids, dense], SparseEmbedding(table, "sum")(ids) + 0 * dense)
    model.compile("sgd", "mse", run_eagerly=run_eagerly)
    for x in ((LARGE - 2**24).astype("float64"), mixed_frame().astype("int64"), LARGE):
        table.clear()
        model.fit([x, LARGE.astype("float32")], LABELS, verbose=0)
        assert len(table) == 16


def test_integer_ids_and_computed_buckets_add_no_op():
    layer = SparseEmbedding(tf_ps.Table("t", 2))
    for dtype, call in (
        (tf.int64, layer),
        (tf.float32, lambda x: layer(tf.cast(x * 1e9, "int64"))),
    ):
        graph = tf.function(call).get_concrete_function(tf.TensorSpec([None], dtype)).graph
        assert "Assert" not in op_types_in(graph)
