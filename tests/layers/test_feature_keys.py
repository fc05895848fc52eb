import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_ps.layers import FeatureKeys


def key(column, value):
    return int(FeatureKeys(column)(tf.constant([value]))[0])


def test_keys_never_change_between_releases():
    pairs = [("user", "5"), ("item", "5"), ("C1", "68fd1e64"), ("città", "東京"), ("user", "0")]
    assert [key(*pair) for pair in pairs] == [
        1390641446630512795,
        8435551486458535422,
        -8344001317688677212,
        -366804398934967178,
        -4041487881864081329,
    ]


def test_a_number_is_its_text_and_only_the_empty_value_is_padding():
    assert key("user", 7) == key("user", "7")
    assert key("user", "") == 0 != key("user", 0)
    assert key("a", "b") != key("b", "a")
    assert key("a", "a") != 0
    biggest = FeatureKeys("user")(tf.constant([2**64 - 1], tf.uint64))
    assert int(biggest[0]) == key("user", str(2**64 - 1))


def test_every_form_of_input_gives_the_same_keys():
    expected = [[key("b", 1), key("a", 2)], [key("b", 3), key("a", 1)]]
    layer, values = FeatureKeys(["b", "a"]), tf.constant([[1, 2], [3, 1]])
    by_name = {"a": tf.constant([["2"], ["1"]]), "b": tf.constant([1, 3])}
    ragged = tf.ragged.constant([[[1], [2, 2]], [[], [1]]])
    assert layer(values).numpy().tolist() == layer(by_name).numpy().tolist() == expected
    assert tf.sparse.to_dense(layer(tf.sparse.from_dense(values))).numpy().tolist() == expected
    assert layer(ragged).to_list() == [[[key("b", 1)], [key("a", 2)] * 2], [[], [key("a", 1)]]]
    assert FeatureKeys()(by_name).numpy()[:, ::-1].tolist() == expected


def test_it_predicts_saves_and_reloads(tmp_path):
    inputs = {name: keras.Input((), dtype="string", name=name) for name in ("user", "item")}
    keras.Model(inputs, FeatureKeys(["user", "item"])(inputs)).save(tmp_path / "m.keras")
    data = tf.data.Dataset.from_tensors({"user": ["5"], "item": ["x"]})
    keys = keras.models.load_model(tmp_path / "m.keras").predict(data, verbose=0)
    assert keys.tolist() == [[key("user", 5), key("item", "x")]]


@pytest.mark.parametrize(
    ("columns", "values", "message"),
    [
        ("a", np.ones((2, 1)), "7 and 7.0"),
        (["a", "b"], np.ones((2, 3), int), "2 columns"),
        (["a", "b"], {"a": np.ones(2, int)}, r"\['b'\] are missing"),
        (["a"], {"a": np.ones((2, 3), int)}, "one value for each example"),
        (None, np.ones((2, 3), int), "Name the columns"),
    ],
)
def test_bad_values_are_named(columns, values, message):
    with pytest.raises((TypeError, ValueError), match=message):
        FeatureKeys(columns)(values)
