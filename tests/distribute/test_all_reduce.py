"""The workers' own all-reduce, and TensorFlow's where they cannot have it."""

import atexit
import logging
import os
import signal
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from keras.callbacks import LambdaCallback

import tf_ps
from tests import jobs
from tests.distribute import models
from tests.servers import certify
from tf_ps.distribute.sync import partners
from tf_ps.rpc import pipes

pytestmark = pytest.mark.slow


def train(job):
    logging.basicConfig(level=logging.INFO)
    with tf_ps.distribute.synchronous_strategy().scope():
        model = models.build()
    graphs, step = [], model.train_step
    model.train_step = lambda data: (graphs.append(tf.compat.v1.get_default_graph()), step(data))[1]
    np.save(f"result{job.index}", models.fit_score_predict(model))
    print("own:", "TfPsAllReduceFloat" in [op.type for op in graphs[0].get_operations()])
    job.barrier()


def train_after_a_forked_child_has_exited():
    def fork_and_exit(handler, *arguments):
        if not (child := os.fork()):
            signal.alarm(20)
            handler(*arguments)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        atexit.register(handler, *arguments)

    partners.atexit = mock.Mock(register=fork_and_exit)
    train(tf_ps.distribute.join())


def train_where_no_port_is_open():
    class Closed(pipes.Listener):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.close()

    if (job := tf_ps.distribute.join()).index == 0:
        pipes.Listener = Closed
    train(job)


def train_with_one_thread():
    if (job := tf_ps.distribute.join()).index == 1:
        tf.config.threading.set_inter_op_parallelism_threads(1)
    train(job)


def test_three_workers_with_tls_match_one_device_and_each_other_to_the_bit(one_device, tmp_path):
    pem = str(certify(tmp_path, "job"))
    secrets = {"TF_PS_TLS_CERT": pem, "TF_PS_TLS_CA": pem, "TF_PS_TLS_KEY": pem[:-3] + "key"}
    program = train_after_a_forked_child_has_exited
    done = jobs.launch(tmp_path, program, "--servers=2", "--workers=3", env=secrets)
    assert done.stdout.count("own: True") == 3
    first, *others = (np.load(tmp_path / f"result{worker}.npy") for worker in range(3))
    np.testing.assert_allclose(first, one_device, atol=1e-5)
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (train_where_no_port_is_open, "worker 1 cannot reach worker 0"),
        (train_with_one_thread, "worker 1 cannot take part: TensorFlow has only one thread"),
    ],
)
def test_if_one_worker_cannot_take_part_all_use_tensorflows(one_device, tmp_path, program, reason):
    done = jobs.launch(tmp_path, program, "--servers=1", "--workers=2")
    assert done.stdout.count("own: False") == 2 and reason in done.stderr
    for worker in range(2):
        np.testing.assert_allclose(np.load(tmp_path / f"result{worker}.npy"), one_device, atol=1e-5)


def train_until_one_freezes():
    os.environ["TF_PS_TIMEOUT"] = "8"
    job = tf_ps.distribute.join()
    with tf_ps.distribute.synchronous_strategy().scope():
        model = models.build()

    def freeze(batch, logs):
        if job.index == 1:
            model.tables[0].flush()
            os.kill(os.getpid(), signal.SIGSTOP)

    model.fit(models.batches(), verbose=0, callbacks=[LambdaCallback(on_train_batch_end=freeze)])


def start_two_of_which_one_freezes():
    with jobs.two_workers(train_until_one_freezes, servers=1) as workers:
        print("status", workers[0].wait(300))


def test_nobody_waits_for_ever_for_a_frozen_worker(tmp_path):
    done = jobs.run(jobs.command_for(start_two_of_which_one_freezes), cwd=tmp_path)
    assert "status 1" in done.stdout, done.stderr[-6000:]
    assert "Synchronous training cannot go on: worker 1 died" in done.stderr
