"""A pipeline trains as the plain step does, with rows no staler than its depth."""

import functools
import threading
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_ps
from tests.jobs import wait_until
from tests.support import column
from tests.training.split_models import (
    KEYS,
    Calls,
    Uncut,
    assert_same,
    awkward,
    clicks,
    outcome,
    two_heads_trained,
    wide_deep,
)
from tf_ps import Pipeline
from tf_ps.layers import SparseEmbedding

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*was passed an input with a mask", "ignore:Your input ran out of data"
)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def trained(model, pipeline=None, loss="bce", **options):
    """In batches of 20, 20 and 10, with sample weights."""
    model.pipeline = pipeline
    model.compile(
        keras.optimizers.Adam(0.01, global_clipnorm=0.5), loss, metrics=["mae"], **options
    )
    history = model.fit(
        *clicks(),
        sample_weight=np.linspace(0.5, 2, 50),
        batch_size=20,
        epochs=2,
        shuffle=False,
        verbose=0,
    )
    return outcome(model, history)


MODELS = {
    "wide&deep": wide_deep,
    "float16": lambda: wide_deep(dtype="mixed_float16"),
    "dropout": lambda: awkward(embed_weights=False),
    "weights in embed": awkward,
    "no randomness": lambda: awkward(embed_weights=False, random=False),
    "no randomness, weights in embed": lambda: awkward(random=False),
}


@functools.cache
def plain(name):
    return trained(MODELS[name]())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        slow("wide&deep", {}),
        ("wide&deep", {"micro_batch_size": 7, "metrics_on_cpu": True}),
        slow("weights in embed", {}),
        slow("float16", {}),
        slow("dropout", {}),
        slow("wide&deep", {"accumulate_steps": 3}),
        slow("wide&deep", {"micro_batch_size": 5, "accumulate_steps": 4}),
        slow("wide&deep", {"micro_batch_size": 2**31 - 1}),
        slow("no randomness", {"micro_batch_size": 7}),
        slow("no randomness, weights in embed", {"micro_batch_size": 7}),
    ],
    ids=str,
)
def test_at_depth_zero_the_result_is_the_plain_one(name, options):
    assert_same(trained(MODELS[name](), Pipeline(0, **options)), plain(name))


@pytest.mark.slow
def test_micro_batches_of_a_compiled_tower_and_of_a_summed_loss():
    make, pipeline = MODELS["no randomness"], Pipeline(0, micro_batch_size=7)
    assert_same(trained(make(), pipeline, jit_compile=True), plain("no randomness"))
    summed = keras.losses.BinaryCrossentropy(reduction="sum")
    assert_same(trained(make(), pipeline, summed), trained(make(), None, summed))


@pytest.mark.slow
def test_a_loss_of_the_models_own_gets_its_piece_of_ragged_inputs():
    class Weighted(tf_ps.models.WideDeep):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return super().compute_loss(x, y, y_pred, tf.cast(x["ids"].row_lengths(), "float32"))

    ids, labels = clicks(20)
    data = {"ids": tf.RaggedTensor.from_tensor(ids, padding=0)}, labels
    results = []
    for pipeline in (None, Pipeline(0, micro_batch_size=3)):
        keras.utils.set_random_seed(0)
        model = Weighted(tf_ps.Table("t", 4, wide=True), tower=[4], slots=1, pipeline=pipeline)
        model.compile("sgd", "bce")
        results.append(outcome(model, model.fit(*data, batch_size=8, shuffle=False, verbose=0)))
    assert_same(*results)


@pytest.mark.slow
def test_micro_batches_of_two_heads_give_each_ones_loss():
    assert_same(two_heads_trained("t", Pipeline(0, 5)), two_heads_trained("t", None))


def counting(pipeline, kind=tf_ps.SplitModel, tower=None, **options):
    """Each step adds 1 to key 1, which it predicts: so many updates its rows have seen."""
    table = tf_ps.Table("t", 1, optimizer=tf_ps.optimizers.SGD(1.0), initializer="zeros")
    model = kind(SparseEmbedding(table, "sum"), tower or keras.layers.Identity(), pipeline=pipeline)
    model.compile("sgd", lambda _, predicted: -predicted, **options)
    return model, table


def ones(count=-1):
    return tf.data.Dataset.from_tensors((tf.ones([1, 1], tf.int64), [[0.0]])).repeat(count)


def numbered(count):
    """Key 1, and one that tells the batch."""
    keys = np.stack([np.ones(count, int), np.arange(count) + 100], 1)
    return tf.data.Dataset.from_tensor_slices((keys, np.zeros((count, 1), "float32"))).batch(1)


def fit(model, data, **options):
    return model.fit(data, shuffle=False, verbose=0, **options)


def stages_alive():
    ours = [f"tf_ps_{stage}" for stage in ("read", "lookup", "update", "after")]
    return [thread.name for thread in threading.enumerate() if thread.name in ours]


@pytest.mark.parametrize("depth", [slow(0), slow(1), 3])
def test_rows_are_stale_within_the_depth_and_no_update_is_lost(cluster, depth):
    seen = []
    model, table = counting(Pipeline(depth, after_step=lambda _, out: seen.append(int(out[0, 0]))))
    fit(model, ones(40))
    assert len(seen) == 40
    assert all(0 <= step - value <= depth for step, value in enumerate(seen))
    assert table.lookup([1]) == 40
    assert not stages_alive()


def test_the_cpu_pulls_ahead_and_pushes_behind_while_the_tower_works():
    pulled, trained, ahead = [], [], []

    def tower(_):
        """Without overlap, the first could not come true while the tower is in its step."""
        wait_until(lambda: len(pulled) >= len(trained) + 3, 60)
        wait_until(lambda: table.lookup([1]) == len(trained), 60)
        ahead.append(len(pulled) - len(trained) - 1)
        trained.append(None)

    def push(_):
        wait_until(lambda: len(begun) > table.lookup([1]) + 1 or model.stop_training, 60)

    begun = []
    model, table = hooked(Pipeline(2), front=pulled.append, tower=tower, back=push)
    begin = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: begun.append(batch)
    )
    fit(model, ones(), callbacks=[begin, StopAt(8)])
    assert ahead == [2] * 9


class Mixed(keras.Layer):
    """Lookups of random ids, of a vocabulary's, and within a branch."""

    def __init__(self):
        super().__init__()
        first, second = tf_ps.Table("a", 2), tf_ps.Table("b", 2)
        self.lookups = [SparseEmbedding(table, "sum") for table in (first, second, first, second)]
        self.words = keras.layers.IntegerLookup(vocabulary=[3, 5, 8])
        self.seeds = keras.random.SeedGenerator(1)

    def build(self, shape):
        pass

    def call(self, ids, training=None):
        drawn = tf.cast(keras.random.randint(tf.shape(ids), 1, 60, seed=self.seeds), tf.int64)
        each = drawn, tf.RaggedTensor.from_tensor(ids, padding=0), self.words(ids)
        pooled = [one(x, training=training) for one, x in zip(self.lookups, each, strict=False)]
        never = lambda: self.lookups[3](ids + 1, training=False)  # noqa: E731
        nested = tf.cond(tf.size(ids) > 0, lambda: self.lookups[3](ids, training=False), never)
        return tf.concat([nested, *pooled, self.lookups[3](ids + 2, training=training)], 1)


@pytest.mark.slow
def test_any_lookup_in_embed_can_run_ahead():
    """An epoch is one batch, so the rows are fresh at any depth."""
    results = []
    for pipeline in (Pipeline(0), Pipeline(2)):
        keras.utils.set_random_seed(0)
        model = tf_ps.SplitModel(Mixed(), keras.layers.Dense(1), pipeline=pipeline)
        model.compile("sgd", "mse")
        history = fit(model, tf.data.Dataset.from_tensors(clicks()), epochs=3)
        results.append({**outcome(model, history), "b": model.tables[1].lookup(KEYS)})
    assert_same(*results, 1e-6)


def test_a_weight_whose_first_value_is_a_tensor_can_be_built():
    class Scale(keras.Layer):
        def build(self, shape):
            self.factor = keras.Variable(2 * keras.ops.ones(shape[-1:]), trainable=False)

        def call(self, x):
            return x * self.factor

    model, table = counting(Pipeline(0), tower=Scale())
    fit(model, ones(1))
    assert table.lookup([1]) == 2


class StopAt(keras.callbacks.Callback):
    def __init__(self, batch):
        super().__init__()
        self.batch = batch

    def on_train_batch_end(self, batch, logs=None):
        self.model.stop_training = batch == self.batch


@pytest.mark.parametrize("kind", [tf_ps.SplitModel, Uncut])
@pytest.mark.parametrize("each", [1, 2])
def test_epochs_that_share_an_iterator_train_every_batch_once(kind, each):
    model, table = counting(Pipeline(3), kind, steps_per_execution=each)
    fit(model, numbered(30), epochs=3, steps_per_epoch=4)
    assert column(table, "show") == {1: 12} | dict.fromkeys(range(100, 112), 1)


def test_a_stream_of_unknown_length_is_trained_to_its_end_in_each_epoch_and_each_fit():
    model, table = counting(Pipeline(3), steps_per_execution=4)
    stream = ones(7).filter(lambda *_: True)
    fit(model, stream, epochs=2)
    fit(model, stream)
    assert table.lookup([1]) == 21
    model.train_on_batch(np.ones((1, 1), int), np.zeros((1, 1)))
    assert table.lookup([1]) == 22


def test_stopping_trains_no_further_batch():
    model, table = counting(Pipeline(3))
    fit(model, ones(), callbacks=[StopAt(4)])
    assert table.lookup([1]) == 5
    assert not stages_alive()


def test_validation_saving_and_metrics_wait_for_the_steps_under_way(tmp_path):
    """The steps' last stage is slow here."""
    seen = []

    def slowly(_, predictions):
        time.sleep(0.02)
        seen.append(predictions)

    model, table = hooked(
        Pipeline(3, metrics_on_cpu=True, after_step=slowly), back=lambda _: time.sleep(0.02)
    )
    saving = keras.callbacks.ModelCheckpoint(
        tmp_path / "{batch}.weights.h5", save_weights_only=True, save_freq=4
    )
    history = fit(model, ones(6), validation_data=ones(1), callbacks=[saving]).history
    assert history["val_loss"] == [-6]
    assert history["loss"] == [pytest.approx(-np.mean(seen))]
    model.load_weights(tmp_path / "4.weights.h5")
    assert table.lookup([1]) == 4


def test_batches_whose_shape_changes_are_traced_again():
    widths = [1, 1, 3, 2, 5, 1]
    specs = tf.TensorSpec([None, None], tf.int64), tf.TensorSpec([None, 1])
    data = tf.data.Dataset.from_generator(
        lambda: ((np.ones((1, w)), np.zeros((1, 1))) for w in widths), output_signature=specs
    )
    model, table = counting(Pipeline(2))
    fit(model, data)
    assert table.lookup([1]) == sum(widths)


def failing_at(count, error=ZeroDivisionError):
    calls = iter(range(10**6))

    def call(*_, **__):
        if next(calls) == count:
            raise error("on purpose")

    return call


def hooked(pipeline, front=None, tower=None, back=None, **_):
    """A counting model that calls Python in its stages."""

    def with_hooks(embed, tower, **options):
        embed = keras.Sequential([keras.Input((1,), dtype="int64"), embed, Calls(front, back)])
        return tf_ps.SplitModel(embed, tower, **options)

    return counting(pipeline, with_hooks, Calls(tower))


@pytest.mark.parametrize("stage", ["read", "front", "tower", "back", "after", "callback"])
def test_an_error_in_any_stage_stops_them_all_and_reaches_the_caller(stage):
    hooks = {stage: failing_at(5)}
    model, table = hooked(Pipeline(2, after_step=hooks.get("after")), **hooks)
    endless = ones().map(lambda x, y: (x, Calls(hooks.get("read")).call(y)))
    callback = keras.callbacks.LambdaCallback(on_train_batch_begin=hooks.get("callback"))
    with pytest.raises((ZeroDivisionError, tf.errors.OpError), match="on purpose"):
        fit(model, endless, callbacks=[callback])
    assert not stages_alive()
    before = table.lookup([1])
    assert before == (8 if stage == "after" else 5)
    fit(model, ones(3))
    assert table.lookup([1]) == before + 3


@pytest.mark.parametrize("batches", [2, 20])
def test_after_a_failed_after_step_the_table_has_all_that_the_tower_has(batches):
    def fail(*_):
        failed.append(None)
        raise ZeroDivisionError

    def push(_):
        wait_until(lambda: failed, 60)

    failed = []
    model, table = hooked(Pipeline(2, after_step=fail), back=push)
    with pytest.raises(ZeroDivisionError):
        fit(model, ones(batches))
    assert table.lookup([1]) == int(model.optimizer.iterations) == min(batches, 3)
    assert len(failed) == 1


def test_an_overflow_skips_the_tower_and_the_table_together():
    model, table = counting(Pipeline(2), tower=keras.layers.Dense(1, use_bias=False))
    scaled = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.0), initial_scale=2.0**62)
    model.compile(scaled, lambda _, predicted: -predicted)
    model(np.ones((1, 1), int))
    model.tower.kernel.assign([[1.0]])
    fit(model, ones(10))
    assert np.array(scaled.dynamic_scale) == 2.0**59  # the first below 1e18
    assert (table.lookup([1]), table.stats()["skipped_steps"]) == (7, 3)
    assert column(table, "show") == {1: 10}


def test_a_functional_model_gets_its_rows_ahead(cluster):
    table = tf_ps.Table("t", 2)
    inputs = [keras.Input((1,), dtype="int64") for _ in range(3)]
    keys = [tf_ps.layers.FeatureKeys([f"column{i}"])(one) for i, one in enumerate(inputs)]
    pooled = keras.ops.concatenate([SparseEmbedding(table, "sum")(one) for one in keys], 1)
    model = tf_ps.Model(inputs, keras.layers.Dense(1)(pooled), pipeline=Pipeline(2))
    model.compile("sgd", "mse")
    values = np.arange(20)[:, None]
    model.fit([values] * 3, values % 2, batch_size=1, verbose=0)
    assert table.stats()["prefetch_hits"] == 60
    assert list(column(table, "show").values()) == [1] * 60


class OwnStep(tf_ps.SplitModel):
    def train_step(self, data):
        return super().train_step(data)


def with_loss(loss):
    model, _ = counting(Pipeline(micro_batch_size=1))
    model.compile("sgd", loss)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Pipeline(-1), "`depth` must be from 0"),
        (lambda: Pipeline(micro_batch_size=0), "`micro_batch_size` must be from 1"),
        (lambda: Pipeline(after_step="dump.txt"), "must be a function"),
        (lambda: counting(2), r"must be a tf_ps\.Pipeline"),
        (lambda: counting(Pipeline(micro_batch_size=2), Uncut)[0], "has no split"),
        (lambda: counting(Pipeline(), OwnStep)[0], "its own `train_step`"),
        (lambda: counting(Pipeline(), run_eagerly=True)[0], "run_eagerly"),
        (lambda: with_loss(keras.losses.Huber(reduction="mean_with_sample_weight")), "do not add"),
        (lambda: counting(Pipeline(0, 1, 2))[0], r"larger than .* = 1 \* 2"),
    ],
)
def test_what_cannot_be_honoured_is_refused(make, message):
    with pytest.raises((TypeError, ValueError, tf.errors.InvalidArgumentError), match=message):
        make().fit(np.ones((3, 1), int), np.zeros((3, 1)), verbose=0)


@pytest.mark.slow
def test_a_model_with_a_pipeline_is_saved_as_one_without(tmp_path):
    model = wide_deep(pipeline=Pipeline(after_step=lambda *_: None))
    model.compile("adam", "bce")
    ids, labels = clicks()
    model.fit(ids, labels, verbose=0)
    model.save(tmp_path / "m.keras")
    loaded = keras.models.load_model(tmp_path / "m.keras")
    assert loaded.pipeline is None
    assert_same(outcome(loaded), outcome(model), 0)
