"""DataNorm and the callbacks under a strategy, in a process of its own."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_ps
from tests import jobs
from tests.distribute.test_strategies import two_replicas
from tests.support import column
from tf_ps import callbacks


def train(name):
    keras.utils.set_random_seed(0)
    table = tf_ps.Table(name, 2, wide=True)
    table.push(np.arange(1, 10), np.zeros((9, 3)), show=np.arange(9))
    norms = [
        tf_ps.layers.DataNorm(4, slots=3, per_batch=True, initial_size=1, decay=0.9),
        tf_ps.layers.DataNorm(initial_size=10, decay=0.9),
    ]
    model = tf_ps.models.WideDeep(table, tower=keras.Sequential(norms), cvm=True)
    model.compile("sgd", "binary_crossentropy")
    random = np.random.default_rng(0)
    # The last batch leaves one replica with nothing.
    x = {"ids": random.integers(1, 20, (17, 3)), "dense": np.float32(random.random((17, 1)))}
    y, copy = np.float32(random.integers(0, 2, (17, 1))), tf_ps.Table("copy", 2, wide=True)
    used = [
        callbacks.Freeze(slots=[1]),
        callbacks.WeighRareItems(table, 0, threshold=5, ratio=20),
        callbacks.StopOnNaN("dense"),
        callbacks.Dump(name, "dense"),
        callbacks.CopyTables([(table, copy)]),
    ]

    def fit():
        batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(8)
        model.fit(batches, callbacks=used, verbose=0, shuffle=False)
        arrays = [*column(table, "weights").values(), *column(copy, "weights").values()]
        return np.concatenate([*arrays, *(each.numpy() for n in norms for each in n.weights)])

    result = fit()
    x["dense"][7], steps = np.nan, table.stats()["steps"]  # on the second replica only
    with pytest.raises(FloatingPointError, match="'dense' holds NaN"):
        fit()
    assert table.stats()["steps"] == steps
    lines = Path(name, "part-000-00000").read_text().splitlines()
    return result, sorted(line.split("\t")[1] for line in lines)


def compare():
    strategy = two_replicas()
    expected, dumped = train("alone")
    with strategy.scope():
        result, dumped_by_replicas = train("mirrored")
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)
    assert len(dumped) == 17 and dumped_by_replicas == dumped


@pytest.mark.slow
def test_two_replicas_match_one_device(tmp_path):
    jobs.run(jobs.command_for(compare), cwd=tmp_path)
