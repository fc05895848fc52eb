import gc
import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_ps
from tests.support import EDGE_KEYS, run_python, train_randomly
from tf_ps.layers import FeatureKeys, SparseEmbedding
from tf_ps.models import WideDeep
from tf_ps.ops.stock.frozen_table import FrozenTable

RAGGED = [[[1, 2, 0], [777]], [[], [-1, 2**63 - 1]], [[3, 3], [-(2**63)]]]

SERVE = """
    import json, sys
    sys.modules["tf_ps"] = None
    import tensorflow as tf
    for path, given in json.loads(sys.argv[1]):
        loaded = tf.saved_model.load(path)
        serve = loaded.signatures["serving_default"]
        specs = serve.structured_input_signature[1]
        outputs = serve(**{name: tf.constant(given[name], specs[name].dtype) for name in specs})
        print(outputs["output_0"].numpy().tolist())
"""


def trained_table(**options):
    table = tf_ps.Table("t", 3, wide=True, **options)
    train_randomly(table, keys=40)
    table.push(EDGE_KEYS, np.ones((4, 4)), click=1)
    return table


def test_exports_predict_the_same_in_a_process_without_tf_ps(on_servers, tmp_path):
    on_servers(2)
    table, cases, expected = trained_table(), [], []

    def add(model, x, given):
        expected.append(model(x, training=False))
        cases.append((str(tmp_path / str(len(cases))), given))
        tf_ps.export(model, cases[-1][0])

    ids = tf.ragged.constant(RAGGED, tf.int64).values
    dense = [[0.5], [1.0], [-2.0]]
    x = {"ids": tf.RaggedTensor.from_uniform_row_length(ids, 2), "dense": tf.constant(dense)}
    flat = {
        "ids_values": ids.values.numpy().tolist(),
        "ids_row_splits": ids.row_splits.numpy().tolist(),
    }
    add(WideDeep(table, tower=[4], cvm=True, combiner="sqrtn"), x, {**flat, "dense": dense})

    raw = {"user id": keras.Input((1,), dtype="string", name="user id")}
    raw["city"] = keras.Input((1,), dtype="string", name="city")
    keys = FeatureKeys(["user id"])(raw)
    table.assign(FeatureKeys("user id")(tf.constant(["ann"])).numpy(), [[1, 2, 3, 4]])
    city = keras.layers.StringLookup(vocabulary=["Oslo"], output_mode="one_hot")(raw["city"])
    joined = keras.layers.Concatenate()(
        [SparseEmbedding(table, "sum")(keys), keras.ops.cast(city, "float32")]
    )
    model = keras.Model(raw, keras.layers.Dense(1)(keras.layers.Dropout(0.5)(joined)))
    users, cities = [["ann"], ["bob"], [""]], [["Oslo"], ["Rome"], ["Oslo"]]
    x = {"user id": tf.constant(users), "city": tf.constant(cities)}
    add(model, x, {"user_id": users, "city": cities})

    padded = ids.to_tensor().numpy()
    inputs = keras.Input((3,), dtype="int64", name="ids")
    add(
        keras.Sequential([inputs, SparseEmbedding(table, cvm=True)]),
        padded,
        {"ids": padded.tolist()},
    )

    sparse = ids.to_sparse()
    inputs = keras.Input((None,), dtype="int64", sparse=True, name="ids")
    parts = {
        f"ids_{n}": getattr(sparse, n).numpy().tolist()
        for n in ("indices", "values", "dense_shape")
    }
    add(keras.Model(inputs, SparseEmbedding(table, "mean")(inputs)), sparse, parts)

    lines = run_python(SERVE, json.dumps(cases)).stdout.splitlines()
    for line, wanted in zip(lines, expected, strict=True):
        assert np.ptp(wanted) > 0
        np.testing.assert_allclose(json.loads(line), wanted, atol=1e-6)


def test_an_empty_table_and_an_empty_batch_export(tmp_path):
    model = WideDeep(tf_ps.Table("t", 3, wide=True), tower=[])
    model(np.ones((1, 2), "int64"))
    model.export(tmp_path)
    loaded = tf.saved_model.load(str(tmp_path))
    assert loaded.serve(tf.constant([[1, 2**63 - 1]])).numpy().tolist() == [[0.5]]
    assert loaded.serve(tf.zeros([0, 2], tf.int64)).shape == [0, 1]


@pytest.mark.parametrize("count", [1, 2, 16, 17, 256, 257, 5000])
def test_every_key_is_found_and_narrow_rows_stay_narrow(count):
    random, table = np.random.default_rng(count), tf_ps.Table("t", 8, wide=True, padding_id=None)
    keys, weights = random.integers(-(2**63), 2**63, count), random.normal(size=(count, 9))
    weights[1::2, 1:], keys[16:17] = 0, 2**63 - 1
    table.assign(keys, weights)
    copy = FrozenTable(table, with_counts=False)
    asked = np.concatenate([keys, keys - 1, keys + 1, [-(2**63), 0, 2**63 - 1]])
    assert np.array_equal(copy.rows_of(tf.constant(asked)), table.lookup(asked))
    assert copy.full.shape == (1 + (count + 1) // 2, 9)


def test_the_tower_alone_takes_the_pooled_embeddings(tmp_path):
    model, ids = WideDeep(trained_table(), tower=[4]), np.arange(8).reshape(4, 2)
    expected = model(ids)
    tf_ps.export(model, tmp_path, tower_only=True)
    loaded = tf.saved_model.load(str(tmp_path))
    served = loaded.signatures["serving_default"](**model.embed(ids, training=False))
    np.testing.assert_allclose(served["output_0"], expected, atol=1e-6)
    assert len(loaded.held) == 4


def test_what_cannot_be_exported_is_refused(tmp_path):
    table = trained_table()

    class Raw(keras.Model):
        def call(self, ids):
            return tf_ps.ops.pull(table, ids).rows

    with pytest.raises(ValueError, match="input_signature"):
        tf_ps.export(Raw(), tmp_path)
    signature = tf.TensorSpec([None], tf.int64)
    with pytest.raises(ValueError, match="TfPsPull"):
        tf_ps.export(Raw(), tmp_path, input_signature=signature)
    with pytest.raises(ValueError, match="a split model"):
        tf_ps.export(Raw(), tmp_path, input_signature=signature, tower_only=True)


def test_two_loads_of_an_export_and_a_session_each_have_their_rows(tmp_path):
    model, ids = WideDeep(trained_table(), tower=[]), np.arange(8).reshape(4, 2)
    expected = model(ids)
    tf_ps.export(model, tmp_path)
    first, second = (tf.saved_model.load(str(tmp_path)) for _ in range(2))
    del first
    gc.collect()
    np.testing.assert_allclose(second.serve(ids), expected, atol=1e-6)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:  # as TensorFlow Serving does
        loaded = tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path))
        names = loaded.signature_def["serving_default"]
        served = session.run(names.outputs["output_0"].name, {names.inputs["inputs"].name: ids})
    np.testing.assert_allclose(served, expected, atol=1e-6)


def test_a_folder_that_cannot_be_written_is_refused_before_the_rows_are_read(on_servers):
    cluster = on_servers(2)
    model = WideDeep(trained_table(), tower=[])
    model(np.ones((1, 2), "int64"))
    cluster.drop("t")
    with pytest.raises(OSError, match="Cannot write"):
        tf_ps.export(model, "/proc/self/fdinfo")


@pytest.mark.slow
@pytest.mark.soak
def test_an_export_above_2_gib_serves(tmp_path):
    table = tf_ps.Table("big", 512, optimizer="sgd")
    for start in range(1, 1_100_000, 100_000):
        keys = np.arange(start, start + 100_000)
        table.assign(keys, np.broadcast_to(keys[:, None], (len(keys), 512)))
    model = keras.Sequential(
        [keras.Input((1,), dtype="int64", name="ids"), SparseEmbedding(table, "sum")]
    )
    tf_ps.export(model, tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.glob("variables/*")) > 2 << 30
    ids = [[1], [555_555], [1_100_000], [1_100_001]]
    served = json.loads(run_python(SERVE, json.dumps([(str(tmp_path), {"ids": ids})])).stdout)
    assert served == [[value] * 512 for value in (1, 555_555, 1_100_000, 0)]
    for file in tmp_path.glob("variables/*"):
        file.unlink()


def test_a_stray_call_does_not_narrow_the_signature(tmp_path):
    model = WideDeep(trained_table(), tower=[])
    model(np.ones((4, 2, 3), "int64"))
    model(tf.ones((1, 2, 5), tf.int32))
    tf_ps.export(model, tmp_path)
    signature = tf.saved_model.load(str(tmp_path)).signatures["serving_default"]
    assert signature.structured_input_signature[1] == {
        "inputs": tf.TensorSpec([None, 2, None], tf.int64, "inputs")
    }
