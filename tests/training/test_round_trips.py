"""A step asks each server once for its rows and once to update them, however many tables it has."""

from collections import Counter

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_ps
from tests.servers import Server
from tests.system.test_bundles import counted
from tf_ps.layers import EmbeddingCollection, SparseEmbedding

TABLES, STEPS, BATCH = 5, 4, 32


@pytest.fixture(scope="module")
def servers():
    with Server("--metrics=127.0.0.1:0") as first, Server("--metrics=127.0.0.1:0") as second:
        yield first, second


@pytest.fixture
def requests_of(servers):
    def requests_of(work):
        before = [counted(server) for server in servers]
        work()
        return [counted(server) - old for server, old in zip(servers, before, strict=True)]

    with tf_ps.connect([server.address for server in servers]) as cluster:
        yield requests_of
        for name in cluster.tables():
            cluster.drop(name)


def build(how, kind):
    tables = {f"f{i}": tf_ps.Table(f"t{i}", 2 + i) for i in range(TABLES)}
    x = {name: keras.Input((2,), dtype="int64", name=name) for name in tables}
    if how == "collection":
        features = {name: tf_ps.Feature(table, "sum") for name, table in tables.items()}
        joined = EmbeddingCollection(features, concatenate=True)(x)
    else:
        pooled = [SparseEmbedding(table, "sum")(x[name]) for name, table in tables.items()]
        joined = keras.layers.concatenate(pooled)
    model = kind(x, keras.layers.Dense(1, "sigmoid")(joined))
    model.compile("sgd", "bce")
    return model


def batches():
    ids = np.arange(2 * STEPS * BATCH).reshape(-1, 2)
    x = {f"f{i}": ids + i for i in range(TABLES)}
    return tf.data.Dataset.from_tensor_slices((x, np.float32(ids[:, :1] % 3 == 0))).batch(BATCH)


@pytest.mark.parametrize(
    ("how", "kind", "ahead"),
    [
        ("collection", keras.Model, None),
        ("collection", tf_ps.Model, None),
        ("separate", tf_ps.Model, None),
        ("separate", tf_ps.Model, "pipeline"),
        ("collection", keras.Model, "prefetch"),
    ],
)
def test_one_request_each_way(requests_of, how, kind, ahead):
    model, data = build(how, kind), batches()
    if ahead == "pipeline":
        model.pipeline = tf_ps.Pipeline(2)
    if ahead == "prefetch":
        data = tf_ps.data.prefetch_rows(data, model.get_layer(index=TABLES))
    trained = requests_of(lambda: model.fit(data, shuffle=False, verbose=0))
    assert trained == [Counter(Bundle=2 * STEPS)] * 2
    predicted = requests_of(lambda: model.predict(batches(), verbose=0))
    assert predicted == [Counter(Bundle=STEPS)] * 2
