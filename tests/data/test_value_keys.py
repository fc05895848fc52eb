"""`keys_of` gives the keys that training used, in the type that joins with a table's rows."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tf_ps
from tests.data.logs import write
from tf_ps.data import Column, Layout, keys_of, read

LAYOUT = Layout(
    "csv",
    [Column("item"), Column("history", multi_value=True, key_space="item"), Column("n", "dense")],
    ragged=True,
)


def keys_read(path, layout):
    (batch,) = read(path, layout, batch_size=100, labels=False)
    return [[[key % 2**64 for key in slot] for slot in row] for row in batch["ids"].to_list()]


def test_a_merge_with_the_rows_keeps_every_id():
    users = pd.DataFrame({"user": np.arange(-5, 200)})
    table = tf_ps.Table("users", 1)
    table.assign(tf_ps.layers.FeatureKeys("user")(users["user"].values).numpy(), users[["user"]])
    users["key"] = keys_of("user", users["user"])
    joined = users.merge(table.rows().to_pandas(), on="key")
    assert [weights[0] for weights in joined["weights"]] == list(range(-5, 200))


def test_without_a_layout_the_keys_are_those_of_the_layer():
    texts = ["7", "7.0", " a", "", "ü", str(2**64 - 1)]
    expected = tf_ps.layers.FeatureKeys("c")(tf.constant(texts)).numpy().view(np.uint64)
    assert keys_of("c", texts).tolist() == expected.tolist()
    assert keys_of("c", [7, None, 2**64 - 1]).tolist() == expected[[0, 3, 5]].tolist()
    assert keys_of("c", pd.Series([7, None], dtype="Int64")).tolist() == expected[[0, 3]].tolist()
    assert keys_of("c", []).dtype == np.uint64


@pytest.mark.parametrize(
    "values",
    [
        [7, 8],
        ["7.0", " 8 "],
        np.array([7.0, 8.0]),
        pd.Series(["7", "8"]),
        pd.Series([7, 8], dtype="category"),
    ],
)
def test_with_a_layout_the_keys_are_the_readers_and_shared_columns_agree(tmp_path, values):
    ((item, history),) = keys_read(write(tmp_path / "a.csv", "item,history,n\n7,7|8,1\n"), LAYOUT)
    assert keys_of("history", values, LAYOUT).tolist() == history
    assert keys_of("item", values, LAYOUT).tolist() == history == [*item, history[1]]


@pytest.mark.parametrize(
    ("format", "line", "ids"),
    [
        ("slot:value", f"a:5 a:-3 a:{2**64 - 2}", [5, "-3", 2**64 - 2]),
        ("libsvm", "1 0:1 5:1", [0, 5]),
    ],
)
def test_the_ids_of_slot_files_are_their_own_keys(tmp_path, format, line, ids):
    label = [Column("label", "label")] * (format == "libsvm")
    leading = "label" if label else None
    layout = Layout(format, [*label, Column("a")], ragged=True, leading=leading)
    assert [[keys_of("a", ids, layout).tolist()]] == keys_read(write(tmp_path / "a", line), layout)


@pytest.mark.parametrize(
    ("column", "values", "layout", "message"),
    [
        ("n", [1], LAYOUT, "No column 'n' has keys. Those that do are item, history"),
        ("item", ["1", "1.23457E+17"], LAYOUT, "In value 2, column 'item' has .* rounded"),
        ("item", np.array([2.0**60]), LAYOUT, "rounded"),
        ("item", "196", LAYOUT, "Put it in brackets"),
        ("item", [[1, 2]], LAYOUT, "has lists"),
        ("item", np.array([7.0]), None, "are floats"),
        ("a", ["x"], Layout("slot:value", [Column("a")]), "whole numbers, but one is 'x'"),
        ("a", [2**64], Layout("slot:value", [Column("a")]), "does not fit in 64 bits"),
    ],
)
def test_what_has_no_sure_key_is_refused(column, values, layout, message):
    with pytest.raises((TypeError, ValueError), match=message):
        keys_of(column, values, layout)
