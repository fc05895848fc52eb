"""Thresholds, regressions and several labels; shared keys, sequences and named features."""

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import tensorflow as tf

import tf_ps
from tf_ps import data
from tf_ps.layers import EmbeddingCollection, FeatureKeys

LOG = """user,item,history,price,click,rating
7,5,1|2|5,0.50,1,4.1
8,2,,1.5,0,2
7,9,5,,0,5
"""
SLOTS = """click:1 rating:4.1 user:7 history:1 history:2 history:5 price:0.5
click:0 rating:2 user:8 price:1.5
click:0 rating:5 user:18446744073709551615 history:5
"""


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log.csv").write_text(LOG)
    return tmp_path / "log.csv"


def batch(path, layout, **options):
    (only,) = data.read(path, layout, batch_size=10_000, **options)
    return only


def refusal(path, layout):
    with pytest.raises(tf.errors.InvalidArgumentError) as raised:
        list(data.read(path, layout, batch_size=10))
    return data.error_message(raised.value)


@pytest.mark.parametrize("text", [LOG, SLOTS], ids=["csv", "slots"])
@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ({"label": "rating", "label_threshold": 4.1}, [[1], [0], [1]]),
        ({"label": "rating", "task": "regression"}, [[4.1], [2], [5]]),
        ({"label": ["rating", "click"], "label_threshold": 5}, [[0, 1], [0, 0], [1, 0]]),
        (
            {"label": ["click", "rating"], "task": {"Rating": "regression"}},
            [[1, 4.1], [0, 2], [0, 5]],
        ),
    ],
)
def test_labels_come_in_the_order_and_the_kind_that_was_asked_for(log, text, options, labels):
    log.write_text(text)
    layout = data.Layout.from_json(data.detect(log, **options).to_json())
    assert np.array_equal(batch(log, layout)[1], np.float32(labels))


def test_a_regression_reads_decimal_commas_and_knows_its_scale(log):
    log.write_text("user;minutes\na;1,5\nb;4,5\n")
    layout = data.detect(log, label="minutes", task="regression")
    assert (layout.column("minutes").mean, layout.column("minutes").scale) == (3, 1.5)
    assert batch(log, layout)[1].numpy().tolist() == [[1.5], [4.5]]


@pytest.mark.parametrize("cell", ["", "NA", "good", "1e99", "inf"])
def test_a_numeric_label_that_is_no_number_is_refused_with_its_line(log, cell):
    log.write_text(f"user,y\na,1\nb,2\nc,{cell}\n")
    assert "line 4: column 'y'" in refusal(log, data.detect(log, task="regression"))


@pytest.mark.parametrize("options", [{}, {"positive": "5"}])
def test_ratings_get_the_advice_of_a_threshold_and_not_that_of_skipping(log, options):
    log.write_text("user,rating\n" + "".join(f"u{i % 7},{'45433'[i % 5]}\n" for i in range(100)))
    message = refusal(log, data.detect(log, label="rating", **options))
    assert "--label-threshold" in message and "--task regression" in message
    assert "--skip-bad-lines" not in message


@pytest.mark.parametrize(("bad", "advised"), [(1, True), (10, True), (60, False), (100, False)])
def test_skipping_is_advised_only_where_few_lines_would_go(log, bad, advised):
    log.write_text("click,a,b\n1,x,y\n")
    layout = data.detect(log)
    log.write_text("click,a,b\n" + "1,x,y\n" * (100 - bad) + "1,x,y,z,z\n" * bad)
    assert ("--skip-bad-lines" in refusal(log, layout)) == advised


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "rating", "task": "regression", "label_threshold": 4}, "one of the two"),
        ({"label": "rating", "label_threshold": float("nan")}, "finite"),
        ({"label": "rating", "label_threshold": 4, "positive": "5"}, "--positive does not go"),
        ({"task": {"price": "regression"}}, "'price', which is no label"),
        ({"task": "ranking"}, "'ranking'"),
        ({"share": ["item"]}, "two or more"),
        ({"share": [["item", "history"], ["user", "item"]]}, "twice"),
        ({"share": ["item", "absent"]}, "no column 'absent'"),
        ({"share": ["item", "price"], "numeric": "price"}, "both as"),
        ({"sequence": {"history": 0}}, "length from 1"),
        ({"sequence": {"history": 10**9}}, "length from 1"),
    ],
)
def test_options_that_contradict_each_other_are_refused(log, options, message):
    with pytest.raises(ValueError, match=message):
        data.detect(log, **options)


def test_each_binary_label_needs_both_classes(log):
    progress = data.Progress()
    batch(log, data.detect(log, label=["click", "rating"], label_threshold=1), progress=progress)
    with pytest.raises(ValueError, match="positive in 'rating'"):
        progress.require_both_classes()
    batch(log, data.detect(log, label="rating", task="regression"), progress=progress)
    progress.require_both_classes()


def test_downsampling_keeps_the_positives_of_every_label(log):
    layout = data.detect(log, label=["click", "rating"], label_threshold=5)
    _, labels, weights = batch(log, layout, negative_rate=1e-9)
    assert (labels.numpy().tolist(), weights.numpy().tolist()) == ([[1, 0], [0, 1]], [1, 1])
    with pytest.raises(ValueError, match="binary label"):
        batch(log, data.detect(log, label="rating", task="regression"), negative_rate=0.5)


def test_a_shared_sequence_has_the_items_keys_in_a_reader_and_in_an_export(log):
    layout = data.detect(log, share=["item", "history"], sequence={"history": 2}, ignore="rating")
    ids = batch(log, layout)[0]["ids"].to_list()
    item = dict(zip("259", FeatureKeys("item")(tf.constant([2, 5, 9])).numpy(), strict=True))
    assert [row[1:] for row in ids] == [
        [[item["5"]], [item["2"], item["5"]]],
        [[item["2"]], []],
        [[item["9"]], [item["5"]]],
    ]
    raw = {"user": ["7", "8", "7"], "item": ["5", "2", "9"], "history": ["1|2||5", "", "5"]}
    raw = {name: tf.constant(each) for name, each in raw.items()} | {"price": tf.zeros(3)}
    assert layout.features(raw)["ids"].to_list() == ids


def test_columns_without_lists_share_keys_too(log):
    log.write_text("click,from,to\n1,Oslo,Lima\n0,Lima,Oslo\n")
    ids = batch(log, data.detect(log, share=["from", "to"]))[0]["ids"].numpy()
    assert np.array_equal(ids[0], ids[1, ::-1]) and ids[0, 0] != ids[0, 1]


def test_a_slot_files_sequence_is_cut_too(log):
    log.write_text(SLOTS)
    whole, cut = (data.detect(log, sequence=each) for each in (None, {"history": 1}))
    ids = batch(log, cut)[0]["ids"].to_list()
    assert [row[cut.slots.index("history")] for row in ids] == [[5], [], [5]]
    assert cut.features(batch(log, whole)[0])["ids"].to_list() == ids


def test_named_features_train_a_collection(log):
    options = {"share": ["item", "history"], "sequence": {"history": 2}, "ignore": "rating"}
    layout = data.detect(log, **options)
    x, _ = batch(log, layout, named=True, text=["user"])
    assert x["text"]["user"].numpy().tolist() == [b"7", b"8", b"7"]
    assert np.array_equal(x["price"], [[0.5], [1.5], [np.nan]], equal_nan=True)
    five = int(x["item"][0])
    assert x["history"].numpy().tolist()[1:] == [[0, 0], [five, 0]]

    users, items = tf_ps.Table("users", 2), tf_ps.Table("items", 3)
    features = {"user": tf_ps.Feature(users), "item": tf_ps.Feature(items)}
    features["history"] = tf_ps.Feature(items, "mean")
    inputs = {name: keras.Input(x[name].shape[1:], dtype="int64", name=name) for name in features}
    vectors = EmbeddingCollection(features, concatenate=True)(inputs)
    model = tf_ps.Model(inputs, keras.layers.Dense(1, "sigmoid")(vectors))
    model.compile("sgd", "binary_crossentropy")
    examples = data.InMemoryDataset(
        log, data.detect(log, **options | {"ignore": ["rating", "price"]}), named=True
    )
    examples.load()
    model.fit(examples.batches(2), steps_per_epoch=2, shuffle=False, verbose=0)
    assert (len(users), len(items)) == (2, 3)


def test_any_column_can_be_carried_through_as_text(log, tmp_path):
    def text(path, *names, **options):
        x = batch(path, data.detect(path, **options), labels=False, text=names)
        return x["text"].numpy().astype(str).tolist()

    assert text(log, "price", "history", "click")[:2] == [["0.50", "1|2|5", "1"], ["1.5", "", "0"]]
    assert text(log, "price", "user", ignore="history")[0] == ["0.50", "7"]
    pa.parquet.write_table(pa.table({"click": [1, 0], "l": [[1, 2], None]}), tmp_path / "p")
    assert text(tmp_path / "p", "l") == [["1|2"], [""]]
    log.write_text(SLOTS)
    assert text(log, "user", "history", "price")[::2] == [
        ["7", "1|2|5", "0.5"],
        [str(2**64 - 1), "5", ""],
    ]


def test_a_column_of_distinct_values_gets_a_warning_unless_it_is_meant(log, caplog):
    log.write_text("click,user,at\n" + "".join(f"{i % 2},{i % 150},{i}\n" for i in range(300)))
    for meant in ({"categorical": "at"}, {"ignore": "at"}, {"numeric": "at"}, {}):
        assert not caplog.text
        data.detect(log, **meant)
    assert "values of 'at' are distinct" in caplog.text and "'user'" not in caplog.text
