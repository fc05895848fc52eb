"""An export takes tf.train.Examples, and converts to ONNX and LiteRT."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import tf_ps
from tests.data.logs import example, write, write_records
from tests.serving.served import command, predicted
from tests.support import EDGE_KEYS, train_randomly
from tf_ps.data.raw_inputs import features_of_lists, list_signature
from tf_ps.layers import EmbeddingCollection
from tf_ps.ops.stock.bucket_keys import bucket_keys, convertible_bucket_keys
from tf_ps.ops.stock.examples import parse
from tf_ps.ops.stock.feature_keys import column_salts


@pytest.mark.slow
def test_a_model_folders_export_takes_examples_with_ids_of_either_type(trained, tmp_path):
    command("export", trained.folder, tmp_path, "--inputs=examples")
    loaded = tf.saved_model.load(str(tmp_path))

    def serve(*records):
        return loaded.signatures["serving_default"](examples=tf.constant(records))["output_0"]

    def record(row, join):
        history = list(map(str, row["history"] or ()))
        texts = {"item": row["item"] and str(row["item"]), "history": join(history)}
        return example(row | texts)

    for join in (list, "|".join):
        found = serve(*(record(row, join) for row in trained.rows))
        assert_allclose(found, trained.predictions, atol=1e-6)
    row = {"user": 'u"3, é', "item": str(2**64 - 3), "price": 2.0}
    parts = example({"user": row["user"], "price": 9.0}) + example(row | {"user": None, "price": 2})
    assert np.ptp(serve(example(row), parts)) == 0
    for bad, message in [
        (example(row | {"item": 1.0}), "`item` must be a bytes_list or an int64_list"),
        (example(row | {"price": "2"}), "`price` must be a float_list or an int64_list"),
        (example(row | {"user": ["a", "b"]}), "`user` must have 1 value"),
        (tf.train.SequenceExample(feature_lists={"feature_list": {"a": {}}}), "SequenceExample"),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            serve(bad if isinstance(bad, bytes) else bad.SerializeToString())


def test_a_vector_in_an_example_is_whole_or_absent(tmp_path):
    rows = [{"click": i % 2, "user": i % 3, "vec": [0.5, float(i), 2.5]} for i in range(20)]
    layout = tf_ps.data.detect(write_records(tmp_path / "log", rows))

    def dense(*vectors):
        records = tf.constant([example({"user": 1, "vec": each}) for each in vectors])
        return features_of_lists(layout, parse(records, list_signature(layout)))["dense"]

    np.testing.assert_equal(dense(None, [1.0, 2.0, 3.0]).numpy(), [[np.nan] * 3, [1, 2, 3]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="`vec` must have 3 values"):
        dense([1.0, 2.0], [3.0, 4.0, 5.0, 6.0])


def test_a_keras_models_export_takes_examples(tmp_path):
    table = tf_ps.Table("t", 2)
    train_randomly(table, keys=12)
    table.assign(tf_ps.layers.FeatureKeys("name")(tf.constant(["7"])).numpy(), [[1, 2]])
    x = {"name": keras.Input((), dtype="string"), "pair": keras.Input((2,), dtype="int64")}
    x["seen"] = keras.Input((None,), dtype="int64", ragged=True)
    features = {"name": tf_ps.Feature(table), "pair": tf_ps.Feature(table, "sum")}
    features["seen"] = tf_ps.Feature(table, "mean")
    ids = x | {"name": tf_ps.layers.FeatureKeys("name")(x["name"])}
    model = keras.Model(x, EmbeddingCollection(features, concatenate=True)(ids))
    tf_ps.export(model, tmp_path, examples=True)
    loaded = tf.saved_model.load(str(tmp_path))
    rows = [{"name": 7, "pair": [1, 2], "seen": [3, 4, 5]}, {"name": "7", "pair": [3, 0]}]
    given = {"name": tf.constant(["7", "7"]), "pair": tf.constant([[1, 2], [3, 0]], tf.int64)}
    expected = model(given | {"seen": tf.ragged.constant([[3, 4, 5], []], tf.int64)})
    assert_allclose(loaded.serve(list(map(example, rows))), expected, atol=1e-6)
    with pytest.raises(tf.errors.InvalidArgumentError, match="`pair` must have 2 values"):
        loaded.serve([example({"name": 7})])


@pytest.mark.parametrize("bits", [0, 1, 5, 23])
def test_convertible_bucket_keys_are_the_same_keys(bits):
    powers = np.arange(1, 255, dtype=np.int32) << 23
    patterns = np.random.default_rng(0).integers(1 << 23, 255 << 23, 20_000, dtype=np.int32)
    sizes = np.concatenate([[0], patterns, powers, powers + 1, powers + (1 << 23) - 1], dtype="i4")
    numbers = np.tile(np.append(sizes.view("f4"), -sizes[1:].view("f4"))[:, None], 4)
    missing = np.random.default_rng(1).random(numbers.shape) < 0.05
    given = tf.where(missing, 0.0, numbers), missing, column_salts("abcd"), bits
    assert np.array_equal(convertible_bucket_keys(*given), bucket_keys(*given))


def from_litert(folder, inputs):
    from ai_edge_litert.interpreter import Interpreter

    content = tf.lite.TFLiteConverter.from_saved_model(str(folder)).convert()
    return Interpreter(model_content=content).get_signature_runner()(**inputs)["output_0"]


def from_onnx(folder, inputs):
    import onnxruntime

    convert = [sys.executable, "-m", "tf2onnx.convert", "--opset=18", "--saved-model", folder]
    done = subprocess.run([*convert, "--output", folder / "m.onnx"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return onnxruntime.InferenceSession(folder / "m.onnx").run(None, inputs)[0]


@pytest.mark.slow
def test_a_model_folders_export_of_keys_converts_and_gives_what_predict_gives(tmp_path):
    random = np.random.default_rng(0)
    lines = [
        f"{int(random.random() < 0.2 + 0.6 * (item % 2))},u{user},i{item},"
        + ("" if user % 9 == 0 else f"{random.normal() * 100:.1f}")
        for user, item in random.integers(0, [300, 20], (1000, 2))
    ]
    log = write(tmp_path / "log.csv", "\n".join(["click,user,item,price", *lines]))
    command("train", log, "--epochs=2", "--tower=8", "--batch-size=50", "--out", tmp_path / "m")
    command("export", tmp_path / "m", tmp_path / "keys", "--inputs=keys")
    layout = tf_ps.data.Layout.from_json((tmp_path / "m/layout.json").read_text())
    (x,) = tf_ps.data.read(log, layout, batch_size=1000, labels=False).as_numpy_iterator()
    expected = predicted(tmp_path / "m", log)
    assert np.ptp(expected) > 0.1
    for run in (from_onnx, from_litert):
        assert_allclose(run(tmp_path / "keys", x), expected, atol=1e-5)


@pytest.mark.slow
def test_pooling_counts_narrow_rows_and_64_bit_keys_convert(tmp_path):
    table = tf_ps.Table("t", 3, wide=True, admission=tf_ps.admission.ScoreThreshold(1.0))
    train_randomly(table, keys=600)
    table.push(EDGE_KEYS * 3, np.ones((12, 4)), click=1)
    assert {1, 2} <= set(table.rows()["stage"].to_pylist())
    features = {name: tf_ps.Feature(table, name) for name in ("sum", "mean", "sqrtn", "max")}
    features["counted"] = tf_ps.Feature(table, "sum", cvm=True)
    ids = keras.Input((4,), dtype="int64", name="ids")
    output = EmbeddingCollection(features, concatenate=True)(dict.fromkeys(features, ids))
    tf_ps.export(model := keras.Model(ids, output), tmp_path)
    edges = np.array(EDGE_KEYS, np.uint64).astype(np.int64)
    given = np.vstack([np.arange(700).reshape(-1, 4), edges, edges - 1, [0] * 4, [1, 1, 0, 2]])
    for run in (from_onnx, from_litert):
        assert_allclose(run(tmp_path, {"ids": given}), model(given), atol=1e-5)


@pytest.mark.slow
def test_a_model_folder_with_lists_a_sequence_and_two_tables_converts(trained, tmp_path):
    command("export", trained.folder, tmp_path, "--inputs=keys")
    layout = tf_ps.data.Layout.from_json((trained.folder / "layout.json").read_text())
    (x,) = tf_ps.data.read(trained.file, layout, batch_size=1000, labels=False)
    given = {"ids_values": x["ids"].flat_values, "ids_row_splits": x["ids"].values.row_splits}
    given = {name: each.numpy() for name, each in (given | {"dense": x["dense"]}).items()}
    for run in (from_onnx, from_litert):
        assert_allclose(run(tmp_path, given), trained.predictions, atol=1e-5)


@pytest.mark.slow
def test_ragged_ids_with_weights_convert(tmp_path):
    table = tf_ps.Table("t", 3, wide=True)
    train_randomly(table, keys=12)
    values, splits = np.array([1, 2, 0, 777, 3, 3, 5]), np.array([0, 3, 4, 4, 7])
    ids = tf.RaggedTensor.from_uniform_row_length(
        tf.RaggedTensor.from_row_splits(values, splits), 2
    )
    weights = np.linspace(0.5, 2, 7, dtype=np.float32)
    model = tf_ps.models.WideDeep(table, tower=[4], combiner="mean")
    expected = model({"ids": ids, "id_weights": ids.with_flat_values(weights)}, training=False)
    tf_ps.export(model, tmp_path)
    given = {"ids_values": values, "id_weights_values": weights}
    given |= {"ids_row_splits": splits, "id_weights_row_splits": splits}
    for run in (from_onnx, from_litert):
        assert_allclose(run(tmp_path, given), expected, atol=1e-5)
