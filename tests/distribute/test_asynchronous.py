"""Workers with no strategy, whose tower lives in dense tables."""

import json
import os
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.callbacks import LambdaCallback

import tf_ps
from tests import jobs
from tests.distribute import models
from tests.support import opens_a_saved_dense_layer
from tf_ps.distribute import SharedOptimizer

QUIET = {"verbose": 0, "shuffle": False}


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: keras.optimizers.SGD(0.5, momentum=0.5, global_clipnorm=0.1),
        lambda: keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.01, 8), 0.1),
    ],
)
def test_one_worker_with_shared_weights_matches_the_plain_optimiser(on_servers, optimizer):
    on_servers(2)
    plain, shared = models.build("a", optimizer()), models.build("b", SharedOptimizer(optimizer()))
    results = [models.fit_score_predict(model) for model in (plain, shared)]
    np.testing.assert_allclose(*results, atol=1e-5)
    weights, statistics = shared.optimizer.tables
    assert np.array_equal(weights.read()[-2], shared.head.kernel.numpy())
    assert np.array_equal(statistics.read()[0], shared.scale.total.numpy())


def small_model(optimizer, kind=tf_ps.Model, table="small"):
    ids = keras.Input((2,), dtype="int64")
    x = tf_ps.layers.SparseEmbedding(tf_ps.Table(table, 2), "sum")(ids)
    model = kind(ids, keras.layers.Dense(1, "sigmoid", name="head")(x))
    model.compile(optimizer, "binary_crossentropy")
    return model


IDS, LABELS = np.arange(1, 17).reshape(8, 2), np.arange(8) % 2


def kernel(model):
    return model.get_layer("head").kernel.numpy()


def test_callbacks_set_the_servers_rate_under_a_plain_keras_model(on_servers):
    on_servers(1)
    model, kernels = small_model(SharedOptimizer("sgd"), keras.Model), []
    schedule = keras.callbacks.LearningRateScheduler(lambda epoch: [1.0, 0.0, 1.0][epoch])
    watch = LambdaCallback(on_epoch_end=lambda *_: kernels.append(kernel(model)))
    model.fit(IDS, LABELS, epochs=3, callbacks=[schedule, watch], **QUIET)
    assert np.array_equal(kernels[0], kernels[1]) and not np.array_equal(kernels[1], kernels[2])


@pytest.mark.slow
def test_saving_carries_the_servers_optimiser_state(on_servers, tmp_path):
    with on_servers(2):
        model = small_model(SharedOptimizer(tf_ps.optimizers.AdamD2Sum(0.1)))
        model.fit(IDS, LABELS, epochs=3, **QUIET)
        model.save(tmp_path / "model.keras")
        saved = model.get_weights()

        def one_more(model):
            model.fit(IDS, LABELS, **QUIET)
            return kernel(model)

        expected = one_more(model)
        with pytest.warns(UserWarning, match="is live on the servers"):
            attached = keras.models.load_model(tmp_path / "model.keras")
        attached.predict(IDS, verbose=0)
        assert np.array_equal(kernel(attached), expected)

        model.load_weights(tmp_path / "model.keras")
        assert np.array_equal(one_more(model), expected)
        model.set_weights(saved)
        assert np.array_equal(model.optimizer.tables[0].read()[1], saved[2])
    assert np.array_equal(one_more(keras.models.load_model(tmp_path / "model.keras")), expected)


def test_a_model_that_makes_its_weights_in_its_first_step_shares_them(on_servers):
    on_servers(1)
    for train in (lambda m: m.fit(IDS, LABELS, **QUIET), lambda m: m.train_on_batch(IDS, LABELS)):
        model = tf_ps.models.WideDeep(tf_ps.Table("ads", 2, wide=True), tower=[4])
        model.compile(SharedOptimizer(name=model.name), "bce", steps_per_execution=2)
        train(model)
        kernel = model.tower.logits.kernel.numpy()
        assert kernel.any() and np.array_equal(model.optimizer.tables[0].read()[-2], kernel)


def test_a_model_trained_alone_keeps_its_tower_when_a_job_loads_it(on_servers, tmp_path):
    alone = small_model("adam")
    alone.fit(IDS, LABELS, epochs=2, **QUIET)
    alone.save(tmp_path / "model.keras")
    servers = on_servers(1).addresses
    with tf_ps.distribute.join("chief", workers=2, servers=servers, name="warm start"):
        with pytest.warns(UserWarning, match="Skipping variable loading for optimizer"):
            model = keras.models.load_model(tmp_path / "model.keras")
        model.optimizer.learning_rate = 0.0
        model.fit(IDS, LABELS, **QUIET)
        assert np.array_equal(model.optimizer.tables[0].read()[1], kernel(alone))


def test_a_model_that_has_not_trained_scores_with_the_servers_tower(on_servers):
    on_servers(1)
    trained = small_model(SharedOptimizer("sgd"))
    trained.fit(IDS, LABELS, **QUIET)
    for score in (
        lambda m: m.predict(IDS, verbose=0),
        lambda m: m.evaluate(IDS, LABELS, verbose=0),
    ):
        assert np.array_equal(score(small_model(SharedOptimizer("sgd"))), score(trained))
    unbuilt = tf_ps.models.WideDeep(tf_ps.Table("ads", 2, wide=True), tower=[4])
    unbuilt.compile(SharedOptimizer("sgd"), "bce")
    with pytest.raises(ValueError, match="no weights yet to fetch it into"):
        unbuilt.predict(IDS, verbose=0)


@opens_a_saved_dense_layer
def test_a_file_of_the_first_version_opens_with_its_optimisers_state():
    folder = jobs.ROOT / "tests" / "formats" / "shared_optimizer_v1"
    model = keras.models.load_model(folder / "model.keras")
    model.fit(IDS, LABELS, **QUIET)
    expected = json.loads((folder / "expected.json").read_text())
    np.testing.assert_allclose(kernel(model), expected["kernel after another step"], atol=1e-6)


def test_what_the_servers_cannot_do_is_refused():
    with pytest.raises(ValueError, match="cannot run the optimiser 'RMSprop'"):
        SharedOptimizer(keras.optimizers.RMSprop())
    with pytest.raises(ValueError, match=r"cannot honour Adam\(use_ema"):
        SharedOptimizer(keras.optimizers.Adam(use_ema=True))
    layer = keras.layers.Dense(1, kernel_constraint="non_neg")
    layer.build((None, 2))
    with pytest.raises(ValueError, match="constraints"):
        SharedOptimizer().build(layer.weights)


def train_and_die_once():
    with tf_ps.distribute.join() as job:
        model, steps = models.build(optimizer="adam"), []

        def on_step(batch, logs):
            steps.append(batch)
            if job.index == 1 and not job.rejoined and len(steps) == 4:
                model.tables[0].flush()
                os.kill(os.getpid(), 9)
            if job.is_chief and len(steps) == 4:  # it goes on while the other is dead
                jobs.wait_until(lambda: job.roster()[1] == "lost" or os.path.exists("back"))

        if job.rejoined:
            open("back", "w").close()
        callbacks = [
            LambdaCallback(on_train_batch_end=on_step),
            keras.callbacks.ModelCheckpoint(f"saved{job.index}.weights.h5", save_weights_only=True),
        ]
        model.fit(models.batches(job.index), epochs=2, callbacks=callbacks, **QUIET)
        if job.is_chief:
            jobs.wait_until(lambda: os.path.exists("back") and job.roster()[1] == "present")
        job.barrier("trained")
        model.evaluate(models.batches(), verbose=0)
        np.save(f"result{job.index}", models.state(model))
        assert model.tables[0].stats()["show"] == 2 * models.ids_in(0) + 3 * models.ids_in(1)
        updates = set(model.optimizer.tables[0]._blocks.rows()["show"].to_pylist())
        assert updates == {8 + 4 + 8}
        job.barrier("checked")


@pytest.mark.slow
def test_a_killed_worker_rejoins_while_the_other_goes_on(tmp_path):
    done = jobs.launch(tmp_path, train_and_die_once, "--servers=2", "--workers=2", "--restarts=1")
    assert "Worker 1 ended with status 137. Restarting it." in done.stderr
    assert np.array_equal(*(np.load(tmp_path / f"result{worker}.npy") for worker in range(2)))
    assert [path.name for path in tmp_path.glob("*.h5")] == ["saved0.weights.h5"]


def train_at_two_speeds():
    with tf_ps.distribute.join() as job:
        model = small_model(SharedOptimizer("sgd", max_staleness=2))
        own, leads = [], []

        def on_step(batch, logs):
            own.append(batch)
            if job.index == 1:
                time.sleep(0.05)
                len(own) < 20 or os.kill(os.getpid(), 9)
            else:
                everyones = int(model.optimizer.tables[0]._blocks.rows()["show"][0].as_py())
                leads.append(len(own) - (everyones - len(own)))

        model.optimizer.build(model.trainable_variables)
        job.barrier()
        # A barrier takes a worker out of the race, so this waits in another way.
        together = LambdaCallback(
            on_train_batch_begin=lambda batch, logs: (
                open(f"ready{job.index}", "w").close(),
                jobs.wait_until(lambda: os.path.exists(f"ready{1 - job.index}")),
            ),
            on_train_batch_end=on_step,
        )
        model.fit(IDS.repeat(5, 0), LABELS.repeat(5), batch_size=1, callbacks=[together], **QUIET)
        # A step is counted just before its push, so the rows can show one less of the other's.
        assert max(leads[:22]) in (2, 3) and leads[-1] == 40 - 20
        print("finished alone")


@pytest.mark.slow
def test_max_staleness_holds_a_fast_worker_back_but_not_for_a_dead_one(tmp_path):
    done = jobs.launch(tmp_path, train_at_two_speeds, "--workers=2", "--keep-going", check=False)
    assert done.returncode == 137 and "[worker 0] finished alone" in done.stdout, done.stderr[
        -6000:
    ]


def train_unevenly():
    with tf_ps.distribute.join(timeout=200) as job:

        def assert_one_tower(model):
            job.barrier()
            model.evaluate(IDS, LABELS, verbose=0)
            assert len(set(job.gather("tower", kernel(model).tobytes()))) == 1

        batches = tf.data.Dataset.from_tensor_slices((IDS, LABELS)).batch(2)
        for idle in range(2):
            model = small_model("sgd")
            model.fit(batches.filter(lambda *_, has_data=job.index != idle: has_data), **QUIET)
            assert_one_tower(model)

        def interrupt(epoch, logs):
            if epoch == 2:
                raise KeyboardInterrupt

        backup, epochs = keras.callbacks.BackupAndRestore("backup"), []
        with pytest.raises(KeyboardInterrupt):
            small_model("sgd").fit(
                batches, epochs=4, callbacks=[backup, LambdaCallback(interrupt)], **QUIET
            )
        job.barrier()
        note = LambdaCallback(lambda epoch, _: epochs.append(epoch))
        small_model("sgd").fit(batches, epochs=4, callbacks=[backup, note], **QUIET)
        assert epochs == [2, 3]
        job.barrier()

        model = small_model("sgd")
        stopping = keras.callbacks.EarlyStopping("loss", restore_best_weights=True)
        model.fit(batches.repeat(1 + 100 * job.index), callbacks=[stopping], **QUIET)
        assert_one_tower(model)

        keras.mixed_precision.set_global_policy("mixed_float16")
        # On trained rows a random head can be so wrong that a step overflows, and is skipped.
        model = small_model("sgd", table="fresh")
        model.fit(batches, **QUIET)
        assert_one_tower(model)
        assert set(
            model.optimizer.inner_optimizer.tables[0]._blocks.rows()["show"].to_pylist()
        ) == {8}

        with pytest.warns(UserWarning, match="a tower of its own"):
            small_model("sgd", keras.Model).fit(batches, **QUIET)
        with tf.distribute.MirroredStrategy().scope():
            model = small_model("sgd")
        with pytest.raises(ValueError, match="would train different towers"):
            model.fit(batches, **QUIET)


@pytest.mark.slow
def test_workers_keep_one_tower_without_data_after_a_backup_and_when_they_stop_early(tmp_path):
    jobs.launch(tmp_path, train_unevenly, "--workers=2")


def train_alone_and_die_once():
    job, model = tf_ps.distribute.join(), small_model("sgd")

    def die(batch, logs):
        if not job.rejoined and os.path.exists("backup") and batch == 1:
            model.tables[0].flush()
            os.kill(os.getpid(), 9)

    callbacks = [keras.callbacks.BackupAndRestore("backup"), LambdaCallback(on_train_batch_end=die)]
    model.fit(IDS, LABELS, batch_size=2, epochs=2, callbacks=callbacks, **QUIET)
    assert job.rejoined and model.tables[0].stats()["show"] == 2 * IDS.size


@pytest.mark.slow
def test_a_lone_worker_that_restarts_rewinds_its_tables_with_its_tower(tmp_path):
    jobs.launch(tmp_path, train_alone_and_die_once, "--workers=1", "--restarts=1")


def test_a_callback_list_of_the_users_gets_what_a_shared_optimiser_needs(on_servers, monkeypatch):
    on_servers(1)
    model, resumed = small_model(SharedOptimizer("sgd")), []
    monkeypatch.setattr(SharedOptimizer, "resume", lambda self: resumed.append(self))
    callbacks = keras.callbacks.CallbackList([], add_history=True, model=model)
    before = list(callbacks.callbacks)
    model.fit(IDS, LABELS, epochs=2, callbacks=callbacks, **QUIET)
    assert len(resumed) == 3  # when it is built, and at each epoch
    assert callbacks.callbacks == before
