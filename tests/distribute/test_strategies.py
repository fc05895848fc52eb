"""Each strategy in processes of its own, since TensorFlow sets up its devices once."""

import json
import os
import subprocess

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.callbacks import LambdaCallback

import tf_ps
from tests import jobs
from tests.distribute import models

QUIET = {"verbose": 0, "shuffle": False}


def two_replicas():
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def train_mirrored():
    with two_replicas().scope():
        model = models.build(steps_per_execution=3)
    np.save("result", models.fit_score_predict(model))
    assert [table.stats()["steps"] for table in model.tables] == [8, 8]


def test_two_replicas_match_one_device(one_device, tmp_path):
    jobs.run(jobs.command_for(train_mirrored), cwd=tmp_path)
    np.testing.assert_allclose(np.load(tmp_path / "result.npy"), one_device, atol=1e-5)


def train_mirrored_in_every_way():
    strategy = two_replicas()
    random = np.random.default_rng(0)
    ids, y = random.integers(1, 30, (50, 3)), random.integers(0, 2, (50, 1))

    def build(optimizer=lambda: "sgd", sparse=False, middle=keras.layers.Identity):
        inputs = keras.Input((3,), dtype="int64", sparse=sparse)
        x = tf_ps.layers.SparseEmbedding(tf_ps.Table("t", 2), "sum")(inputs)
        head = keras.layers.Dense(1, "sigmoid", kernel_initializer=keras.initializers.HeUniform(0))
        model = tf_ps.Model(inputs, head(middle()(x)))
        model.compile(optimizer(), "binary_crossentropy")
        return model

    def same(train, **options):
        alone = build(**options)
        with strategy.scope():
            mirrored = build(**options)
        results = [(train(m), m.tables[0].lookup(range(30))) for m in (alone, mirrored)]
        for ours, theirs in zip(*results, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)

    def losses(model, *data, **options):
        return list(model.fit(*data, **options, **QUIET).history.values())

    weights = {0: 1.0, 1: 3.0}
    same(lambda m: losses(m, ids, y, 7, epochs=2, validation_split=0.2, class_weight=weights))
    same(lambda m: [m.train_on_batch(ids[:5], y[:5]), *m.predict_on_batch(ids[:5])[:, 0]])
    batches = tf.data.Dataset.from_tensor_slices((ids, y)).batch(10)
    same(lambda m: losses(m, batches.repeat(), epochs=3, steps_per_epoch=2))
    same(lambda m: losses(m, batches, epochs=2, steps_per_epoch=5))
    same(lambda m: losses(m, m.distribute_strategy.experimental_distribute_dataset(batches)))
    sparse = tf.data.Dataset.from_tensor_slices((tf.sparse.from_dense(ids), y)).batch(7)
    same(lambda m: losses(m, sparse), sparse=True)

    with strategy.scope():
        model = build(lambda: "adam")
    best = keras.callbacks.EarlyStopping("loss", restore_best_weights=True)
    model.fit(batches, epochs=2, callbacks=[best], **QUIET)
    model.save("model.keras")
    tf_ps.export(model, "exported")
    with strategy.scope():
        loaded = keras.models.load_model("model.keras")
    exported = tf.saved_model.load("exported")  # its variables go with it
    served = exported.serve(ids)
    np.testing.assert_allclose(served, loaded.predict(ids, verbose=0), atol=1e-6)
    assert losses(loaded, batches) == losses(model, batches)

    def clipped():
        return keras.optimizers.SGD(1.0, global_clipnorm=0.01)

    for optimizer in (clipped, lambda: keras.optimizers.LossScaleOptimizer(clipped())):
        same(lambda m: [*losses(m, ids, y, 7)[0], *m.get_weights()[-2][:, 0]], optimizer=optimizer)

    def by_hand(model):
        replicas = model.distribute_strategy

        def step(x, labels):
            share = 5 / replicas.num_replicas_in_sync
            with tf_ps.step(examples=share), tf.GradientTape() as tape:
                each = keras.losses.binary_crossentropy(labels, model(x, training=True))
                tape.gradient(tf.reduce_sum(each) / 5, model.trainable_variables)

        run = tf.function(lambda batch: replicas.run(step, batch))
        for batch in replicas.experimental_distribute_dataset(batches.rebatch(5)):
            run(batch)
        return model.tables[0].stats()["steps"]

    same(by_hand)

    with strategy.scope():  # the last batch leaves the second replica with nothing
        model = build(middle=lambda: keras.layers.BatchNormalization(momentum=0.5))
    model.fit(ids[:17], y[:17], 8, **QUIET)
    first, second = model.predict(ids[[0, 0]], verbose=0)
    assert np.isfinite(first) and first == second

    with strategy.scope():  # an overflow on the second replica only
        model = build(lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1)))
    before = model.layers[-1].kernel.numpy()
    model.fit(ids[:2], y[:2], sample_weight=np.float32([1, 1e38]), **QUIET)
    assert np.array_equal(model.layers[-1].kernel.numpy(), before)
    assert model.tables[0].stats()["skipped_steps"] == 1


@pytest.mark.slow
def test_mirrored_takes_whatever_keras_takes(tmp_path):
    jobs.run(jobs.command_for(train_mirrored_in_every_way), cwd=tmp_path)


def synchronous_model():
    job = tf_ps.distribute.join()
    with tf_ps.distribute.synchronous_strategy().scope():
        return job, models.build()


def train_synchronously():
    job, model = synchronous_model()
    np.save(f"result{job.index}", models.fit_score_predict(model))
    model.save_weights(f"saved{job.index}.weights.h5")

    def shows_added_by(*data, **options):
        before = model.tables[0].stats()["show"]
        job.barrier()
        model.fit(*data, **options, verbose=0)
        return model.tables[0].stats()["show"] - before

    def own(context):  # the chief has none
        return models.batches(5, 40).take(3 * context.input_pipeline_id)

    distributed = model.distribute_strategy.distribute_datasets_from_function(own)
    assert shows_added_by(own) == shows_added_by(distributed) == models.ids_in(5, 40)
    assert shows_added_by(*models.data(), batch_size=8, shuffle=True) == models.ids_in()
    with pytest.raises(ValueError, match="different batches"):
        model.fit(models.batches(job.index), verbose=0)

    steps = []

    def stop(batch, logs):
        steps.append(batch)
        model.stop_training = job.index == 1

    stopping = LambdaCallback(on_train_batch_end=stop)
    model.fit(models.batches(), epochs=3, verbose=0, callbacks=[stopping])
    assert steps == [0]

    with model.distribute_strategy.scope():  # an overflow on the second worker only
        clipped = keras.optimizers.SGD(0.1, global_clipnorm=0.1)
        scaled = models.build("scaled", keras.optimizers.LossScaleOptimizer(clipped))
    x, y = models.data(count=4)
    weights = tf.constant([1, 1, 1, 1e38])
    scaled.fit(tf.data.Dataset.from_tensor_slices((x, y, weights)).batch(2), **QUIET)
    assert int(scaled.optimizer.iterations.numpy()) == 1
    assert [table.stats()["skipped_steps"] for table in scaled.tables] == [1, 1]

    model.load_weights("saved0.weights.h5")
    model.evaluate(models.batches(), verbose=0)
    restored = models.state(model)
    assert np.array_equal(restored, np.load("result0.npy")[: len(restored)])
    job.barrier()


@pytest.mark.slow
def test_two_worker_processes_match_one_device(one_device, tmp_path):
    jobs.launch(tmp_path, train_synchronously, "--servers=2", "--workers=2")
    for worker in range(2):
        np.testing.assert_allclose(np.load(tmp_path / f"result{worker}.npy"), one_device, atol=1e-5)
    assert [path.name for path in tmp_path.glob("*.h5")] == ["saved0.weights.h5"]


def train_and_die_once():
    job, model = synchronous_model()
    epochs = []

    def die(batch, logs):
        if (job.index, epochs[-1], batch) == (1, 1, 1) and not os.path.exists("died"):
            open("died", "w").close()
            os.kill(os.getpid(), 9)

    watch = LambdaCallback(lambda epoch, _: epochs.append(epoch), on_train_batch_end=die)
    backup = keras.callbacks.BackupAndRestore(f"backup{job.index}")
    model.fit(models.batches(), epochs=3, verbose=0, callbacks=[backup, watch])
    np.save(f"result{job.index}", models.state(model))
    print("epochs", epochs)
    job.barrier()


def start_two_without_a_launcher():
    with jobs.two_workers(train_and_die_once, servers=2) as workers:
        print("statuses", [worker.wait(300) for worker in workers])


@pytest.mark.slow
def test_a_killed_synchronous_worker_ends_the_job_which_then_resumes_from_its_backup(tmp_path):
    first = jobs.run(jobs.command_for(start_two_without_a_launcher), cwd=tmp_path)
    assert "statuses [1, -9]" in first.stdout, first.stderr[-6000:]
    assert "Synchronous training cannot go on: worker 1 died" in first.stderr

    second = jobs.launch(tmp_path, train_and_die_once, "--servers=3", "--workers=2")
    assert second.stdout.count("epochs [1, 2]") == 2
    undisturbed = models.build()
    undisturbed.fit(models.batches(), epochs=3, **QUIET)
    for worker in range(2):
        result = np.load(tmp_path / f"result{worker}.npy")
        np.testing.assert_allclose(result, models.state(undisturbed), atol=1e-5)


def coordinate():
    tf_ps.distribute.join()
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    with tf.distribute.ParameterServerStrategy(resolver).scope():
        model = models.build(optimizer=keras.optimizers.Adam(0.02))
    ads, examples = model.tables[0], []
    callbacks = [
        LambdaCallback(on_epoch_end=lambda *_: examples.append(model.metrics[0].count.numpy())),
        keras.callbacks.ModelCheckpoint("best.weights.h5", save_weights_only=True),
    ]
    options = {"validation_data": models.batches(), "callbacks": callbacks, "verbose": 0}
    history = model.fit(models.batches(size=4), epochs=3, **options).history
    assert ads.stats()["show"] == 3 * models.ids_in() and examples == [models.EXAMPLES] * 3
    assert int(model.optimizer.iterations.numpy()) == 3 * 13
    assert history["val_loss"][-1] < history["val_loss"][0]

    predictions = model.predict(models.batches(), verbose=0)
    loss = keras.losses.BinaryCrossentropy()(models.data()[1], predictions) + sum(model.losses)
    assert np.isclose(model.evaluate(models.batches(), verbose=0)[0], loss, atol=1e-5)

    ads.learning_rate, before = 0.0, ads.rows()["weights"]
    model.fit(lambda _: models.batches(size=models.EXAMPLES).repeat(), steps_per_epoch=10, **QUIET)
    assert ads.stats()["show"] == 13 * models.ids_in() and ads.rows()["weights"] == before


def start_parameter_server_job():
    own, entry = jobs.command_for(coordinate), [*jobs.TF_PS, "worker"]
    run_coordinated(own, workers=[own, entry])


def run_coordinated(chief, workers):
    first, last, *others = jobs.free_addresses(2 + len(workers))
    tasks = {"chief": [first], "worker": others, "ps": [last]}
    commands = [("chief", 0, chief), ("ps", 0, [*jobs.TF_PS, "worker"])]
    commands += [("worker", index, command) for index, command in enumerate(workers)]
    with tf_ps.local_cluster(2) as cluster:
        started = []
        for kind, index, command in commands:
            config = json.dumps({"cluster": tasks, "task": {"type": kind, "index": index}})
            given = {"TF_CONFIG": config, "TF_PS_SERVERS": ",".join(cluster.addresses)}
            started.append(subprocess.Popen(command, env=os.environ | given))
        try:
            assert started[0].wait(400) == 0
            assert [process.wait(60) for process in started] == [0] * len(commands)
        finally:
            for process in started:
                process.kill()


@pytest.mark.slow
def test_parameter_server_strategy_counts_every_step_once(tmp_path):
    jobs.run(jobs.command_for(start_parameter_server_job), cwd=tmp_path)


def test_a_distributed_dataset_of_bare_inputs_is_predicted():
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    with strategy.scope():
        embed = tf_ps.layers.SparseEmbedding(tf_ps.Table("t", 2), "sum")
        model = tf_ps.SplitModel(embed, keras.layers.Identity())
    model.tables[0].assign([1, 2], [[1, 2], [3, 4]])
    ids = tf.data.Dataset.from_tensor_slices(np.array([[1], [2], [1]])).batch(2)
    predicted = model.predict(strategy.experimental_distribute_dataset(ids), verbose=0)
    assert predicted.tolist() == [[1, 2], [3, 4], [1, 2]]
