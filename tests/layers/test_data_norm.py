import json
import math
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_ps
from tf_ps.layers import DataNorm

GOLDEN = Path(__file__).parents[1] / "golden"
CASES = json.loads((GOLDEN / "op_data_norm.json").read_text())["cases"]
NAMES = ("batch_size", "batch_sum", "batch_square_sum")


def recorded_layer(record, columns, **options):
    layer = DataNorm(epsilon=record["config"]["epsilon"], **options)
    layer.build((None, columns))
    names = {"batch_square": "batch_square_sum", "scale_w": "scale"}
    for name, value in record["initial_state"].items():
        getattr(layer, names.get(name, name)).assign(np.full(columns, value))
    return layer


def statistics(layer):
    return np.array([getattr(layer, name).numpy() for name in NAMES])


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("case", CASES, ids=["plain", "slots", "scale_and_shift"])
def test_one_step_matches_paddle(case):
    config, expected = case["config"], {k: np.array(v) for k, v in case["outputs"].items()}
    slot_dim = config["slot_dim"] if config["slot_dim"] > 0 else None
    # With slots, Paddle's CPU op always adds a batch's means.
    options = dict(slot_dim=slot_dim, per_batch=bool(slot_dim), decay=1)
    layer = recorded_layer(case, 6, scale_and_shift=config["enable_scale_and_shift"], **options)
    x, before = tf.constant(case["inputs"]["x"]), statistics(layer)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x, training=True)
        loss = tf.reduce_sum(y * case["inputs"]["dy"])
    dx, *d_weights = tape.gradient(loss, [x, *layer.trainable_weights])

    if slot_dim:
        # On purpose: Paddle lets gradients through zeroed blocks, and adds epsilon n times.
        shown = np.repeat(np.abs(x.numpy()[:, ::slot_dim]) >= 1e-7, slot_dim, axis=1)
        assert np.abs(expected["dx"][~shown]).max() > 0
        expected["dx"] *= shown
        expected["d_batch_square_sum"] -= (shown.sum(0) - 1) * config["epsilon"]
    close(y, expected["y"])
    close(dx, expected["dx"])
    close(statistics(layer) - before, [expected[f"d_{name}"] for name in NAMES])
    close(d_weights, [expected[name] for name in ("d_scale_w", "d_bias") if name in expected])


def test_updates_match_those_of_paddles_server():
    record = json.loads((GOLDEN / "op_data_norm_updates.json").read_text())
    # The server ignores the recorded `summary_decay_rate`, and uses our default.
    layer = recorded_layer(record, 3)
    for step in record["steps"]:
        close(layer(tf.constant(step["inputs"]["x"]), training=True), step["outputs"]["y"])
        close(statistics(layer), [step["outputs"][name] for name in NAMES])


def test_only_training_changes_the_statistics_and_once_a_step():
    model = tf_ps.Model(
        x := keras.Input((2,)), keras.layers.Dense(1)((layer := DataNorm(decay=0.5))(x))
    )
    model.compile("sgd", "mse")
    data = np.ones((6, 2)), np.ones(6)
    model.fit(*data, batch_size=3, verbose=0)
    model.evaluate(*data, verbose=0)
    model.fit(*data, verbose=0, callbacks=[tf_ps.callbacks.Freeze(layers=[layer])])
    assert statistics(layer)[:2, 0].tolist() == [(1e4 * 0.5 + 3) * 0.5 + 3, 3 * 0.5 + 3]


@pytest.mark.slow
def test_micro_batches_add_up_to_their_batch():
    def statistics_after(pipeline):
        keras.utils.set_random_seed(0)
        layer = DataNorm(4, initial_size=1, decay=0.9)
        table = tf_ps.Table("normed", 2, wide=True)
        model = tf_ps.models.WideDeep(table, tower=layer, cvm=True, pipeline=pipeline)
        model.compile("sgd", "binary_crossentropy")
        ids = np.random.default_rng(0).integers(1, 9, (32, 2))
        model.fit(ids, ids[:, :1] % 2, batch_size=8, shuffle=False, verbose=0)
        return statistics(layer)

    whole = statistics_after(None)
    assert whole[0].min() > 10
    close(statistics_after(tf_ps.Pipeline(depth=0, micro_batch_size=3)), whole)


def test_counts_go_on_where_float32_would_stop():
    layer = DataNorm(initial_size=2**25, decay=1)
    layer(tf.ones([1, 1]), training=True)
    assert layer.batch_size.numpy().tolist() == [2**25 + 1]


@pytest.mark.parametrize("batch", [np.zeros((0, 2)), [[1, np.nan]], [[np.inf, 1]]], ids=repr)
@pytest.mark.parametrize("per_batch", [False, True])
def test_an_empty_or_bad_batch_adds_nothing(batch, per_batch):
    layer = DataNorm(decay=1, per_batch=per_batch)
    layer(tf.constant(batch, tf.float32), training=True)
    assert statistics(layer).tolist() == [[1e4] * 2, [0] * 2, [1e4] * 2]


def test_columns_after_the_blocks_are_never_zeroed_or_shifted():
    layer = DataNorm(2, slots=2, decay=1)
    y = layer(tf.constant([[0.0, 5, 1, 6, 0, 7]]), training=True)
    assert y.numpy().tolist() == [[0, 0, 1, 6, 0, 7]]
    assert (layer.batch_size.numpy() - 1e4).tolist() == [0, 0, 1, 1, 1, 1]
    means = layer.batch_sum.numpy() / layer.batch_size.numpy()
    layer.shift(0.98)
    moved = layer.batch_sum.numpy() / layer.batch_size.numpy() - means
    close(moved, math.log(0.98) * np.array([1, 0, 1, 0, 0, 0]))


def test_it_survives_saving_and_export_under_mixed_precision(tmp_path, dtype_policy):
    dtype_policy("mixed_float16")
    layer = DataNorm(2, slots=1, initial_size=1, scale_and_shift=True, per_batch=True)
    model = keras.Sequential([keras.Input((3,)), layer])
    x = np.float32([[1, 2, 3], [0, 5, 6]])
    assert model(x, training=True).dtype == tf.float16
    model.save(tmp_path / "model.keras")
    again = keras.models.load_model(tmp_path / "model.keras")
    assert again.layers[0].get_config() == layer.get_config()
    assert np.array_equal(statistics(again.layers[0]), statistics(layer))
    tf_ps.export(model, tmp_path / "exported")
    assert np.array_equal(tf.saved_model.load(str(tmp_path / "exported")).serve(x), model(x))


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (dict(slot_dim=3), "4 columns .* not 2 blocks of 3"),
        (dict(slot_dim=2, slots=3), "not 3 blocks of 2"),
        (dict(slots=2), "needs their width"),
        (dict(decay=0), "`decay` must be"),
    ],
)
def test_bad_settings_are_refused(options, problem):
    with pytest.raises(ValueError, match=problem):
        DataNorm(**options)(tf.ones([1, 4]))
