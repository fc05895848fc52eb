"""What is saved with a model, and the stock ops that an export runs in the reader's place."""

import csv
import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.logs import as_lists, key, parse, write
from tf_ps import data
from tf_ps.data import Column, Layout, NumericFeatures
from tf_ps.data.formats.native_parsers import parse_cells
from tf_ps.ops.stock.feature_keys import column_salts, feature_keys

VERSION_1 = """{"version": 1, "format": "csv", "ragged": true, "positive": "buy",
"negative": "skip",
"header": true, "leading": null, "ignore_other_slots": false, "separator": "/", "delimiter": ";",
"decimal": ",", "encoding": "gbk", "quotes": false, "columns": [
{"name": "y", "role": "label", "width": 1, "multi_value": false},
{"name": "tags", "role": "slot", "width": 1, "multi_value": true},
{"name": "v", "role": "dense", "width": 2, "multi_value": true}]}"""


def test_first_version_of_the_saved_form_still_loads():
    layout = Layout.from_json(VERSION_1)
    assert (layout.label, layout.slots, layout.dense) == ("y", ("tags",), ("v[0]", "v[1]"))
    assert (layout.separator, layout.encoding, layout.quotes) == ("/", "gbk", False)
    assert Layout.from_json(layout.to_json()) == layout
    assert "y (positive: buy)" in layout.describe()


@pytest.mark.parametrize("text", ["", "[]", "{}", VERSION_1.replace(": 1,", ": 3,", 1)])
def test_damaged_or_newer_layout_is_refused(text):
    with pytest.raises(ValueError, match="Cannot read the layout"):
        Layout.from_json(text)


def test_native_keys_are_the_stock_keys_at_every_length():
    random = np.random.default_rng(0)
    cells = [b"x" * (n > 0) + random.bytes(n)[2:] + b"x" * (n > 1) for n in [*range(400)] * 3]
    offsets, salts = np.cumsum([0, *map(len, cells)], dtype=np.int32), column_salts(["a"])
    keys, _ = parse_cells(np.frombuffer(b"".join(cells), np.uint8), offsets, [len(cells)], salts)
    assert np.array_equal(keys, feature_keys(tf.constant(cells), salts))


@pytest.mark.parametrize(
    ("offsets", "sizes"), [([0, 9], [1]), ([2, 1], [1]), ([0, 1], [2]), ([], [0])]
)
def test_op_refuses_offsets_outside_its_text(offsets, sizes):
    with pytest.raises(tf.errors.InvalidArgumentError):
        parse_cells(np.zeros(4, np.uint8), np.array(offsets, np.int32), sizes, column_salts(["a"]))


PIECES = ["7", "0", "00", "-", ".", ",", " ", "\t", "\n", "\xa0", "à", "|", '"', "True", "FALSE"]
CELLS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=20), st.booleans())
def test_stock_ops_give_the_readers_ids(tmp_path_factory, rows, multi_value):
    columns = Column("y", "label"), Column("a"), Column("b", multi_value=multi_value)
    layout = Layout("csv", columns, ragged=multi_value)
    path = tmp_path_factory.mktemp("raw") / "log"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(["yab", *([1, *row] for row in rows)])
    raw = {
        name: tf.constant(cells) for name, cells in zip("ab", zip(*rows, strict=True), strict=True)
    }
    assert as_lists(layout.features(raw)["ids"]) == parse(path, layout)["ids"]


@pytest.mark.parametrize("tags", ["p", "p|q"])
def test_features_export_as_stock_ops(tmp_path, tags):
    path = write(tmp_path / "log", f"click,Site ID,tags,price\n1,7.0,{tags},0.5\n0,,,\n")
    layout = data.detect(path)
    module = tf.Module()
    module.features = tf.function(layout.features, input_signature=[layout.input_signature()])
    options = tf.saved_model.SaveOptions(namespace_whitelist=[])
    tf.saved_model.save(module, str(tmp_path / "saved"), options=options)
    assert b"TfPs" not in (tmp_path / "saved" / "saved_model.pb").read_bytes()
    raw = {"Site ID": ["7", ""], "tags": [tags, ""], "price": [0.5, np.nan]}
    raw = {name: tf.constant(values) for name, values in raw.items()}
    features = tf.saved_model.load(str(tmp_path / "saved")).features(raw)
    assert {name: as_lists(x) for name, x in features.items()} == parse(path, labels=False)
    assert features["ids"].shape[1] == 2


def test_any_column_name_can_be_served(tmp_path):
    names = ["a b", "a_b", "A_B", "7", "城市", "class", "C1"]
    layout, module = Layout("csv", [Column(name) for name in names]), tf.Module()
    module.features = tf.function(layout.features, input_signature=[layout.input_signature()])
    tf.saved_model.save(module, str(tmp_path))
    loaded, signature = tf.saved_model.load(str(tmp_path)), layout.input_signature()
    inputs = {signature[name].name: tf.constant([name]) for name in names}
    assert list(inputs) == ["a_b", "a_b_2", "A_B_3", "column_7", "column_5", "column_class", "C1"]
    ids = loaded.signatures["serving_default"](**inputs)["ids"]
    assert as_lists(ids) == [[key(name, name) for name in names]]


def test_numbers_are_scaled_and_bucketed():
    values = [np.nan, 0, -0.0, 1, 2, 3, 4, 5, 6, -5, 0.01, 0.011, 0.02, 1e9]
    inputs = {"ids": tf.fill([14, 1], np.int64(9)), "dense": tf.constant([[x, x] for x in values])}
    outputs = NumericFeatures(["a", "b"])(inputs)
    known = np.nan_to_num(values)
    np.testing.assert_allclose(outputs["dense"][:, 0], np.sign(known) * np.log1p(abs(known)), 1e-6)
    own, first, second = outputs["ids"].numpy().T.tolist()
    assert own == [9] * 14 and not {0, *first} & set(second)
    assert [first.index(k) for k in first] == [0, 1, 1, 3, 4, 5, 6, 6, 8, 9, 10, 10, 12, 13]
    # Stored rows depend on it.
    assert first[3] == int(column_salts(["a"])[0]) ^ 0b11111110


@pytest.mark.parametrize("ragged", [False, True])
def test_numeric_features_in_a_saved_model_under_mixed_precision(tmp_path, ragged):
    path = write(
        tmp_path / "log", "click:1 a:5 b:6 n:70000.5 f:1.0 f:3.0\nclick:0 b:7 f:0.5\nclick:0"
    )
    layout = dataclasses.replace(data.detect(path), ragged=ragged)
    x, _ = next(iter(data.read(path, layout, batch_size=3)))
    inputs = {
        name: keras.Input(
            spec.shape[1:], dtype=spec.dtype.name, name=name, ragged=spec.shape.rank == 3
        )
        for name, spec in layout.feature_spec().items()
    }
    layer = NumericFeatures(layout.dense + layout.floats, dtype="mixed_float16")
    symbolic = layer(inputs)
    assert (symbolic["ids"].shape[1], symbolic["dense"].shape) == (4, (None, 2))
    keras.Model(inputs, symbolic).save(tmp_path / "model.keras")
    outputs = tf.function(keras.saving.load_model(tmp_path / "model.keras"))(x)

    numbers = tf.constant([[70000.5, 2], [np.nan, 0.5], [np.nan, np.nan]])
    expected = layer({"ids": tf.constant([[5, 6], [0, 7], [0, 0]], tf.int64), "dense": numbers})
    ids = as_lists(expected["ids"])
    assert as_lists(outputs["ids"]) == (
        [[[k] * (k != 0) for k in r] for r in ids] if ragged else ids
    )
    assert as_lists(outputs["dense"]) == as_lists(expected["dense"])
    assert set(outputs) == {"ids", "dense"} and outputs["ids"].shape[1] == 4


def test_numeric_features_refuses_the_wrong_number_of_names():
    with pytest.raises(ValueError, match="has 1 column names"):
        NumericFeatures(["a"])({"ids": tf.ones((1, 1), tf.int64), "dense": tf.ones((1, 2))})
