"""The tower in another process, in real jobs."""

import json
import textwrap
from pathlib import Path

import pytest

from tests.jobs import launch, own_network
from tests.servers import certify
from tests.support import SOAK

slow = pytest.mark.slow
START = f"""
import contextlib, json, os, signal, sys, time, warnings
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
import tf_ps
from tf_ps.jobs.job import Job, make_current
job = tf_ps.distribute.join()
import keras, numpy as np, tensorflow as tf
from tests.training.split_models import *
warnings.simplefilter("ignore")
def say(**facts):
    with open(f"{{job.role}}{{job.index}}.json", "w") as file:
        json.dump(facts, file, default=lambda array: np.asarray(array).tolist())
def fit(model, *data, **options):
    return model.fit(*data, **{{"shuffle": False, "verbose": 0, **options}})
def alone(make):
    "As in a process that has joined no job."
    with make_current(Job()):
        return make()
"""


def run_job(folder, code, workers=1, heter_workers=1, *flags, **options):
    counts = f"--workers={workers}", f"--heter-workers={heter_workers}"
    done = launch(folder, START + textwrap.dedent(code), *counts, *flags, **options)
    return done, {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}


@slow
def test_at_depth_zero_a_remote_tower_gives_the_plain_result(tmp_path):
    _, said = run_job(
        tmp_path,
        """
        def train(pipeline):
            model = wide_deep("remote" if pipeline else "plain", pipeline=pipeline)
            model.compile(keras.optimizers.Adam(0.01), "bce", metrics=["mae"])
            halve = keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
            options = dict(batch_size=20, epochs=2, callbacks=[halve], validation_data=clicks(9))
            fit(model, *clicks(), **options)
            model.tower.logits.bias.assign([1.0])
            return outcome(model, fit(model, *clicks(), **options))

        found = train(tf_ps.Pipeline(0, micro_batch_size=7))
        if job.role == "worker":
            assert_same(found, alone(lambda: train(None)))
        say(weights=found["weights"])
        """,
    )
    assert said["worker0"] == said["heter0"]


@slow
def test_with_tls_every_port_of_a_job_with_a_remote_tower_has_it(tmp_path):
    if not own_network():
        pytest.skip("without a network of its own, the job's ports cannot be told from others")
    pem = str(certify(tmp_path, "job"))
    secrets = {"TF_PS_TLS_CERT": pem, "TF_PS_TLS_CA": pem, "TF_PS_TLS_KEY": pem[:-3] + "key"}
    _, said = run_job(
        tmp_path,
        """
        import socket, ssl

        def shake_hands(batch, logs):
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            context.set_alpn_protocols(["h2"])
            for kind in ("tcp", "tcp6") if job.role == "worker" else ():
                for _, address, _, state, *_ in map(str.split, open(f"/proc/net/{kind}")):
                    if state == "0A":  # listening
                        port = int(address.split(":")[1], 16)
                        plain = socket.create_connection(("127.0.0.1", port), 30)
                        with context.wrap_socket(plain) as secure:
                            certificates.append(hash(secure.getpeercert(True)))

        certificates, model = [], wide_deep(pipeline=tf_ps.Pipeline(1))
        model.compile("adam", "bce")
        probe = keras.callbacks.LambdaCallback(on_train_batch_end=shake_hands)
        fit(model, *clicks(), batch_size=20, callbacks=[probe])
        say(certificates=len(set(certificates)), weights=model.tower.get_weights())
        """,
        env=secrets,
    )
    assert said["worker0"]["certificates"] == 2  # the servers', and the heterogeneous worker's
    assert said["worker0"]["weights"] == said["heter0"]["weights"]


@slow
def test_masks_losses_seeds_and_a_loss_scale_reach_the_remote_tower(tmp_path):
    _, said = run_job(
        tmp_path,
        """
        def shift(epoch, logs):
            model.tower.layers[2].bias.assign_add(tf.fill([6], 0.1)) if epoch else None

        def train(name, pipeline, make):
            global model
            model = make(name + "_plain" * (pipeline is None))
            model.pipeline = pipeline
            model.compile("adam", "bce", metrics=["mae"])
            change = [keras.callbacks.LambdaCallback(on_epoch_begin=shift)] * (name == "a")
            history = fit(model, *clicks(), batch_size=20, epochs=2, callbacks=change)
            return outcome(model, history)

        cases = {
            "a": lambda name: awkward(name=name, embed_weights=False),
            "b": lambda name: wide_deep(name, dtype="mixed_float16"),
        }
        for name, make in cases.items():
            found = train(name, tf_ps.Pipeline(0), make)
            if job.role == "worker":
                assert_same(found, alone(lambda: train(name, None, make)))
        found = two_heads_trained("c", tf_ps.Pipeline(0))
        if job.role == "worker":
            assert_same(found, alone(lambda: two_heads_trained("c_plain", None)))
        say(cases=len(cases))
        """,
    )
    assert said["worker0"] == {"cases": 2}


@slow
@pytest.mark.parametrize(
    "heter_workers, shares",
    [pytest.param(1, "30 50 0", marks=SOAK), (2, "30 50 0"), (2, "0 80 0")],
)
def test_workers_with_uneven_shares_end_with_one_trained_tower(tmp_path, heter_workers, shares):
    """Each step adds 1 to the tower's bias, and to a row."""
    _, said = run_job(
        tmp_path,
        """
        table = tf_ps.Table("t", 1, optimizer=tf_ps.optimizers.SGD(1.0), initializer="zeros")

        class Shift(keras.Layer):
            def build(self, shape):
                first = keras.initializers.Constant(1000 if job.is_chief else -5)
                self.bias = self.add_weight((), first)

            def call(self, x):
                return x + self.bias

        model = tf_ps.SplitModel(tf_ps.layers.SparseEmbedding(table, "sum"), Shift())
        model.compile(keras.optimizers.SGD(1.0), lambda _, predicted: -predicted)
        ones = tf.data.Dataset.from_tensors((tf.ones([1, 1], tf.int64), [[0.0]]))
        steps = int(os.environ["SHARES"].split()[job.index])
        biases = []
        for _ in range(2):
            fit(model, ones.repeat(steps).filter(lambda *_: True) if job.role == "worker" else None)
            biases.append(float(model.tower.bias.numpy()))
        if job.role == "worker":
            job.barrier()
            say(biases=biases, row=table.lookup([1]).item())
        """,
        3,
        heter_workers,
        env={"SHARES": shares},
    )
    assert list(said.values()) == [{"biases": [1080, 1160], "row": 160}] * 3


@slow
def test_asynchronous_workers_with_towers_of_their_own_can_have_pipelines(tmp_path):
    _, said = run_job(
        tmp_path,
        """
        table = tf_ps.Table("t", 1, optimizer=tf_ps.optimizers.SGD(0.0))
        embed = tf_ps.layers.SparseEmbedding(table, "sum")
        model = tf_ps.SplitModel(embed, keras.layers.Dense(1), pipeline=tf_ps.Pipeline(2, 1))
        model.compile(keras.optimizers.SGD(1.0), lambda _, predicted: -predicted)
        ones = tf.data.Dataset.from_tensors((tf.ones([2, 1], tf.int64), tf.zeros([2, 1])))
        fit(model, ones.repeat(20))
        job.barrier()
        model.optimizer.pull()
        say(bias=model.tower.bias.numpy(), shows=column(table, "show")[1])
        """,
        2,
        0,
    )
    assert list(said.values()) == [{"bias": [40], "shows": 80}] * 2


DISTURBED = """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the launcher would end the worker first
    model = wide_deep()
    model.compile("adam", "bce")
    if job.role == "heter":
        job.announce("pid", str(os.getpid()).encode())
    pid = int(job.wait_for("pid"))

    def strike(batch, logs):
        if batch == 5:
            os.kill(pid, signal.{})

    endless = tf.data.Dataset.from_tensors(clicks()).repeat()
    try:
        fit(model, endless, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=strike)])
    except tf_ps.TableError as error:
        say(error=str(error))
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
"""


@slow
@pytest.mark.parametrize("blow", ["SIGKILL", pytest.param("SIGSTOP", marks=SOAK)])
def test_a_killed_or_frozen_heterogeneous_worker_is_named(tmp_path, blow):
    done, said = run_job(tmp_path, DISTURBED.format(blow), check=False)
    assert said["worker0"]["error"].startswith("Heterogeneous worker 0 at 127.0.0.1:")
    assert done.returncode
    assert "Heter 0 ended" in done.stderr


@slow
def test_an_error_in_the_remote_tower_reaches_the_worker(tmp_path):
    _, said = run_job(
        tmp_path,
        """
        class Picky(keras.Layer):
            def call(self, x):
                tf.debugging.assert_greater(tf.shape(x)[0], 10, "too small a batch")
                return x

        model = wide_deep(tower=Picky(), device="GPU:7" if job.role == "worker" else None)
        model.compile("adam", "bce")
        try:
            fit(model, *clicks(), batch_size=20)
        except (tf_ps.TableError, tf.errors.InvalidArgumentError) as error:
            message = str(error)
        fit(model, *clicks(), batch_size=25)
        say(error=message, steps=model.optimizer.iterations.numpy())
        """,
    )
    assert said["worker0"]["error"].startswith("Heterogeneous worker 0")
    assert all("too small a batch" in one["error"] for one in said.values())
    assert said["worker0"]["steps"] == said["heter0"]["steps"] >= 2


@slow
def test_the_tower_serves_on_when_a_worker_dies_or_stops_early(tmp_path):
    done, said = run_job(
        tmp_path,
        """
        model = wide_deep()
        model.compile("adam", "bce")

        def end(batch, logs):
            if batch == 3 and job.index == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            model.stop_training = batch == 30

        ending = keras.callbacks.LambdaCallback(on_train_batch_end=end)
        ids, labels = clicks()
        ids[:, 0], ids[0, 1] = 1, 100 + job.index
        fit(model, tf.data.Dataset.from_tensors((ids, labels)).repeat(), callbacks=[ending])
        say(steps=model.optimizer.iterations.numpy(), shows=column(model.tables[0], "show")[100])
        """,
        2,
        1,
        "--keep-going",
        check=False,
    )
    assert "The others go on" in done.stderr
    assert sorted(said) == ["heter0", "worker0"], done.stderr
    assert said["worker0"]["shows"] == 31 + 3  # the steps under way are completed
    assert 34 + 4 <= said["worker0"]["steps"] <= 34 + 7
