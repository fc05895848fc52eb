import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_ps
from tests import paddle_recordings as paddle

KEYS, DIM, STEPS = 40, 6, 50
optimizers = keras.optimizers


class DenseGradientEmbedding(keras.layers.Embedding):
    """Keras' optimisers square a repeated id's gradients one by one, unless they come summed."""

    def call(self, ids):
        return tf.gather(self.embeddings * 1.0, ids)


def train(embedding, model_type, optimizer, every_key, repeats):
    random = np.random.default_rng(0)
    distinct = [random.permutation(KEYS)[: KEYS if every_key else 16] for _ in range(STEPS)]
    again = random.integers(0, KEYS, (STEPS, 24 * repeats))
    ids = np.hstack([distinct, again]).reshape(STEPS, -1, 4)
    inputs = keras.Input((4,), dtype="int64")
    head = keras.layers.Dense(1, "sigmoid", kernel_initializer=keras.initializers.GlorotUniform(1))
    model = model_type(inputs, head(keras.layers.Flatten()(embedding(inputs))))
    model.compile(optimizer, "binary_crossentropy")
    labels = (ids.sum(2) % 2).astype("float32")
    model.fit(tf.data.Dataset.from_tensor_slices((ids, labels)), verbose=0, shuffle=False)
    return head.kernel.numpy()


def decay():
    return optimizers.schedules.ExponentialDecay(0.5, 10, 0.5)


@pytest.mark.parametrize(
    ("make", "every_key", "model_type"),
    [
        (lambda: optimizers.SGD(0.5), False, keras.Model),
        (lambda: optimizers.SGD(decay()), False, keras.Model),
        (lambda: optimizers.SGD(0.2, 0.8, True, weight_decay=0.01), True, tf_ps.Model),
        (lambda: optimizers.Adagrad(0.3), False, keras.Model),
        (lambda: optimizers.Adagrad(decay()), False, tf_ps.Model),
        (lambda: optimizers.Adam(0.01), True, keras.Model),
        (lambda: optimizers.AdamW(0.01, amsgrad=True), True, tf_ps.Model),
        (lambda: optimizers.Ftrl(0.3), True, keras.Model),
        (lambda: optimizers.Ftrl(0.3, -0.4, 0.2, 0.01, 0.02, 0.03, 0.1), True, tf_ps.Model),
    ],
)
@pytest.mark.parametrize("repeats", [False, True], ids=["distinct ids", "repeated ids"])
def test_a_table_learns_what_an_embedding_does(on_servers, make, every_key, model_type, repeats):
    on_servers(2 if model_type is tf_ps.Model else 0)
    start = np.random.default_rng(1).normal(0, 0.3, (KEYS, DIM)).astype("float32")
    stock = (DenseGradientEmbedding if repeats else keras.layers.Embedding)(
        KEYS, DIM, weights=[start]
    )
    kernel = train(stock, keras.Model, make(), every_key, repeats)
    table = tf_ps.Table("t", DIM, optimizer=make(), padding_id=None)
    table.assign(np.arange(KEYS), start)
    ours = train(tf_ps.layers.SparseEmbedding(table), model_type, make(), every_key, repeats)
    assert np.abs(stock.embeddings.numpy() - start).max() > 0.02
    np.testing.assert_allclose(table.lookup(np.arange(KEYS)), stock.embeddings.numpy(), atol=1e-5)
    np.testing.assert_allclose(ours, kernel, atol=1e-5)
    assert table.stats()["steps"] == STEPS


@pytest.mark.parametrize("name", paddle.NAMES)
def test_the_layer_reproduces_the_pulls_of_a_real_paddle_server(cluster, name):
    record = paddle.recording(name)
    config = record["config"]
    table = paddle.table_like(config)
    has_counts = config["accessor"] == "CtrCommonAccessor"
    each = tf_ps.layers.SparseEmbedding(table, cvm=has_counts, return_wide=True)
    inputs = keras.Input((None,), dtype="int64", ragged=True)
    deep, wide = tf_ps.layers.SparseEmbedding(table, "sum", return_wide=True)(inputs)
    model = tf_ps.Model(
        inputs, keras.layers.Concatenate()([wide, deep]), click=lambda x, y, w: y[:, 0]
    )
    sums_examples = "AdaGrad" not in config["rule"]

    def loss(y, pooled):
        batch = tf.cast(tf.shape(y)[0], tf.float32) if sums_examples else 1
        return tf.reduce_sum(y[:, 1:] * pooled, 1) * batch

    model.compile("sgd", loss)
    events = record["events"]
    batches = [e for e in events[: [e["op"] for e in events].index("shrink")] if e["op"] == "train"]
    assert len(batches) == 7
    for event in batches:
        ids = tf.ragged.constant(event["ids"], tf.int64)
        deep, wide = (x.flat_values.numpy() for x in each(ids, training=False))
        pulled = np.array(event["pulled"])
        if has_counts:
            logs = np.log1p(pulled[:, :2])
            np.testing.assert_allclose(deep[:, :2], logs - logs[:, :1] * [0, 1], atol=1e-5)
        weights = np.hstack([wide, deep[:, 2 * has_counts :]])
        np.testing.assert_allclose(weights, pulled[:, 2 * has_counts :], atol=1e-5)
        model.train_on_batch(
            ids, np.column_stack([event["click"], event["coef"]]).astype("float32")
        )
