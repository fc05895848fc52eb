"""The same small model and data for one device and for many. It runs in the jobs' processes."""

import keras
import numpy as np
import tensorflow as tf

import tf_ps
from tf_ps.ops.step import statistics, step_context

BATCH, EXAMPLES = 16, 16 * 3 + 1  # the last batch leaves a replica with nothing


def data(seed=0, count=EXAMPLES):
    random = np.random.default_rng(seed)
    lists = [
        [random.integers(1, 20, random.integers(4)).tolist() for _ in range(2)]
        for _ in range(count)
    ]
    bags = tf.ragged.constant([bag for example in lists for bag in example], tf.int64)
    x = {
        "ids": tf.RaggedTensor.from_uniform_row_length(bags, 2),
        "word": tf.constant([[f"w{n}"] for n in random.integers(0, 5, count)]),
        "dense": tf.constant(random.normal(size=(count, 3)), tf.float32),
    }
    return x, tf.constant(random.integers(0, 2, (count, 1)), tf.float32)


def batches(seed=0, count=EXAMPLES, size=BATCH):
    return tf.data.Dataset.from_tensor_slices(data(seed, count)).batch(size)


def ids_in(seed=0, count=EXAMPLES):
    return int(tf.size(data(seed, count)[0]["ids"]))


class Scale(keras.Layer):
    """Subtracts a running sum, which any mistake in the statistics shows in."""

    def build(self, shape):
        self.total = self.add_weight(shape=(3,), initializer="zeros", trainable=False)
        statistics.declare(self.total, 0.9)

    def call(self, x, training=None):
        y = x - 0.01 * self.total
        if training:
            step_context.accumulate(self.total, tf.reduce_sum(x, 0), 0.9)
        return y


class Clicks(tf_ps.Model):
    def __init__(self, prefix="", **kwargs):
        super().__init__(name=f"{prefix}clicks", **kwargs)
        ads = tf_ps.Table(f"{prefix}ads", 4)
        words = tf_ps.Table(f"{prefix}words", 2, optimizer=tf_ps.optimizers.Adagrad(0.1, 1e-3))
        self.ads = tf_ps.layers.SparseEmbedding(ads, "sum", cvm=True)
        self.keys = tf_ps.layers.FeatureKeys(["word"])
        self.words = tf_ps.layers.SparseEmbedding(words, "sum")
        self.scale = Scale()
        start = keras.initializers.GlorotUniform
        self.hidden = keras.layers.Dense(
            8, "tanh", kernel_initializer=start(1), kernel_regularizer="l2"
        )
        self.head = keras.layers.Dense(1, "sigmoid", kernel_initializer=start(2))

    def call(self, x, training=None):
        slots = tf.reshape(self.ads(x["ids"]), [-1, 12])
        parts = [slots, self.words(self.keys(x["word"])), self.scale(x["dense"])]
        return self.head(self.hidden(tf.concat(parts, 1)))


def build(prefix="", optimizer=None, **options):
    model = Clicks(prefix)
    optimizer = optimizer or keras.optimizers.SGD(0.5, momentum=0.5)
    model.compile(
        optimizer,
        "binary_crossentropy",
        metrics=[keras.metrics.AUC(name="auc"), tf_ps.metrics.ClickMetrics(["copc", "examples"])],
        **options,
    )
    return model


def state(model):
    """The tower, the statistic, and every table's counts and weights."""
    values = [w.numpy() for layer in (model.hidden, model.head, model.scale) for w in layer.weights]
    for table in model.tables:
        rows = table.rows()
        values += [np.array(rows[name].to_pylist()) for name in ("show", "click", "weights")]
    return np.concatenate([np.ravel(value) for value in values])


def fit_score_predict(model):
    history = model.fit(
        batches(), epochs=2, validation_data=batches(1), shuffle=False, verbose=0
    ).history
    scores = model.evaluate(batches(2), verbose=0, return_dict=True)
    predictions = model.predict(batches(3), verbose=0)
    assert predictions.shape == (EXAMPLES, 1)
    logs = [
        history[name] for name in ("loss", "auc", "val_loss", "val_auc", "val_copc", "examples")
    ]
    return np.concatenate(
        [state(model), np.ravel(logs), [scores["loss"], scores["auc"]], predictions[:, 0]]
    )
