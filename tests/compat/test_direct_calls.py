import keras
import numpy as np
import tensorflow as tf

import tf_ps
from tf_ps.compat import direct_calls


def trained():
    """On datasets with a short last batch, with keys in another order, and with weights."""
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    ids, dense = random.integers(1, 30, (21, 3)), random.normal(size=(21, 2)).astype("float32")
    labels, table = ids[:, :1] % 2, tf_ps.Table("t", 2, wide=True)
    model, losses = tf_ps.models.WideDeep(table, tower=[4]), []
    model.compile("adam", "binary_crossentropy")
    for data, size in [
        (({"ids": ids, "dense": dense}, labels), 8),
        (({"dense": dense, "ids": ids}, labels, np.arange(21.0)), 5),
        (((ids, dense), labels), 8),
    ]:
        batches = tf.data.Dataset.from_tensor_slices(data).batch(size)
        options = {"validation_data": batches, "epochs": 2, "shuffle": False, "verbose": 0}
        losses.append(model.fit(batches, **options).history)
    return losses, table.lookup(np.arange(30)).tolist()


def test_direct_calls_train_as_keras_own_function_does(monkeypatch):
    calls, call_flat = [], direct_calls.call_flat
    monkeypatch.setattr(direct_calls, "call_flat", lambda *x: calls.append(1) or call_flat(*x))
    direct, count = trained(), len(calls)
    monkeypatch.setattr(direct_calls.DirectCalls, "_traces_for", lambda *_: None)
    assert trained() == direct and len(calls) == count > 20
