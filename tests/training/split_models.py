"""Split models that lean on what Keras keeps beside a layer's outputs, and their twins."""

import keras
import numpy as np
import tensorflow as tf

import tf_ps
from tests.support import column
from tf_ps.layers import SparseEmbedding
from tf_ps.ops.step import statistics, step_context

KEYS = np.arange(1, 60)


class Uncut(tf_ps.Model):
    """The same sparse and dense parts under Keras' own step."""

    def __init__(self, embed, tower, **kwargs):
        super().__init__(**kwargs)
        self.embed, self.tower = embed, tower

    def call(self, inputs, training=None):
        return self.tower(self.embed(inputs, training=training), training=training)


def awkward(kind=tf_ps.SplitModel, name="t", embed_weights=True, random=True):
    """A mask, added losses and dropout on both sides, and a sigmoid that is saturated."""
    keras.utils.set_random_seed(0)
    layers = keras.layers
    table = tf_ps.Table(name, 4, initializer=keras.initializers.RandomNormal(stddev=0.5))
    embed = [SparseEmbedding(table, cvm=True, activity_regularizer=keras.regularizers.L2(1e-2))]
    embed += [layers.Dropout(0.25, seed=1)]
    embed += [layers.Dense(5, "tanh", kernel_regularizer="l2")] * embed_weights
    tower = [layers.GlobalAveragePooling1D(), Centre()]
    tower += [layers.Dense(6, "tanh", activity_regularizer="l1", kernel_regularizer="l2")]
    tower += [layers.BatchNormalization(), layers.Dropout(0.25, seed=2)] * random
    tower += [layers.Dense(1, "sigmoid", bias_initializer=keras.initializers.Constant(20))]
    parts = keras.Sequential([keras.Input((3,), dtype="int64"), *embed]), keras.Sequential(tower)
    return kind(*parts)


class Centre(keras.Layer):
    """Keeps a decayed sum, as DataNorm does."""

    def build(self, shape):
        self.total = self.add_weight(shape[-1:], "zeros", trainable=False)
        statistics.declare(self.total, 0.5)

    def call(self, x, training=None):
        centred = x - 0.01 * self.total
        if training:
            step_context.accumulate(self.total, keras.ops.sum(keras.ops.stop_gradient(x), 0), 0.5)
        return centred


class Calls(keras.Layer):
    """Calls Python with what passes through it."""

    def __init__(self, forward=None, backward=None):
        super().__init__()
        self.hooks = forward, backward

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        def through(hook, value):
            done = [tf.numpy_function(hook, [value], [])] if hook else []
            with tf.control_dependencies(done):
                return tf.identity(value)

        forward, backward = self.hooks
        return tf.custom_gradient(lambda x: (through(forward, x), lambda d: through(backward, d)))(
            x
        )


def wide_deep(name="t", **options):
    keras.utils.set_random_seed(0)
    table = tf_ps.Table(name, 4, wide=True)
    return tf_ps.models.WideDeep(table, **{"tower": [8], "cvm": True, **options})


class Heads(keras.Layer):
    def __init__(self):
        super().__init__()
        self.click, self.value = keras.layers.Dense(1, "sigmoid"), keras.layers.Dense(1)

    def build(self, shape):
        self.click.build(shape)
        self.value.build(shape)

    def call(self, x):
        return {"click": self.click(x), "value": self.value(x)}


def two_heads_trained(name, pipeline):
    """In even batches: Keras weighs an output's own loss by the size only where that is static."""
    keras.utils.set_random_seed(0)
    embed = SparseEmbedding(tf_ps.Table(name, 4), "mean")
    model = tf_ps.SplitModel(embed, Heads(), click="click", pipeline=pipeline)
    model.compile("sgd", {"click": "bce", "value": "mse"}, {"click": 1.0, "value": 0.5})
    ids, labels = clicks()
    y = {"click": labels, "value": 3 * labels}
    return outcome(model, model.fit(ids, y, batch_size=10, shuffle=False, verbose=0))


def clicks(examples=50):
    random = np.random.default_rng(0)
    ids = random.integers(1, 60, (examples, 3))
    ids[::3, 2] = 0
    return ids, (ids[:, :1] % 2).astype("float32")


def outcome(model, history=None):
    """All that training changes."""
    table = model.tables[0]
    weights = [w for w in model.weights if w.name != "rows"] + model.optimizer.variables
    return {
        "weights": np.concatenate([np.ravel(weight) for weight in weights]),
        "rows": table.lookup(KEYS),
        "counts": [sorted(column(table, name).items()) for name in ("show", "click")],
        **(history.history if history else {}),
    }


def assert_same(found, expected, tolerance=1e-5):
    assert list(found) == list(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, tolerance, tolerance, err_msg=name)
