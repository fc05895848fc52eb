"""What the launchers do for their servers: a token, a journal, and a restart."""

import json
import os
import signal
import sys
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest

import tf_ps
from tests import jobs
from tests.jobs import launch
from tests.support import SOAK

# Its arguments: the file for its report, and the process id of the test.
KILLING = """
    import json, os, pathlib, signal, sys, numpy as np, tf_ps

    def read(path):
        try:
            return path.read_text(errors="replace")
        except OSError:
            return ""

    def descendants(pid):
        for task in pathlib.Path(f"/proc/{pid}").glob("task/*"):
            for child in read(task / "children").split():
                yield int(child), read(pathlib.Path(f"/proc/{child}/cmdline")).split("\\0")
                yield from descendants(child)

    def server(number):
        everyone = dict(descendants(sys.argv[2]))
        assert os.getpid() in everyone and os.environ["TF_PS_TOKEN"] not in str(everyone)
        ending = f"/server-{number}"
        (found,) = [(pid, w) for pid in everyone for w in everyone[pid] if w.endswith(ending)]
        return found

    with tf_ps.distribute.join() as job:
        table, keys = tf_ps.Table("t", 1), np.arange(1, 101)
        for step in range(6):
            table.push(keys, np.ones((100, 1)))
            if job.is_chief and step in (1, 3):
                pid, folder = server(step // 2)
                if step == 3 and "actor" in sys.argv:
                    pid = int(open(f"/proc/{pid}/stat").read().rpartition(")")[2].split()[1])
                os.kill(pid, signal.SIGKILL)
            job.barrier()
        try:
            tf_ps.connect(job.cluster.addresses, token="guess")
        except tf_ps.TableError as error:
            refused = "valid token" in str(error)
        if job.is_chief:
            report = [table.stats()["show"], refused, folder.split("=")[1]]
            json.dump([*report, os.environ["TF_PS_TOKEN"]], open(sys.argv[1], "w"))
"""


def check(done, report):
    shows, refused, folder, token = json.loads(report.read_text())
    assert (shows, refused) == (1200, True)
    assert done.stderr.count("Restarting it.") == 2
    assert len(token) == 64
    assert token not in done.stdout + done.stderr
    assert not os.path.exists(folder)


@pytest.mark.slow
def test_launch_makes_a_token_and_restarts_dead_servers(tmp_path):
    command = [*jobs.script(tmp_path, KILLING), tmp_path / "report", os.getpid()]
    done = jobs.run([*jobs.TF_PS, "launch", "--servers=2", "--workers=2", *command])
    check(done, tmp_path / "report")


@pytest.mark.slow
@pytest.mark.soak
def test_on_ray_too_even_if_the_servers_actor_dies(tmp_path):
    pytest.importorskip("ray")
    if not jobs.own_network():
        pytest.skip("Ray listens on every interface, and this system gives no network namespace")
    driver = """
        import sys, ray, tf_ps
        ray.init(address="local", num_cpus=1, include_dashboard=False,
                 _node_ip_address="127.0.0.1", object_store_memory=100 << 20)
        sys.exit(tf_ps.distribute.launch(sys.argv[1:], servers=2, workers=2, ray="auto"))
    """
    command = [*jobs.script(tmp_path, KILLING), tmp_path / "report", os.getpid(), "actor"]
    environment = {"RAY_USAGE_STATS_ENABLED": "0", "TF_PS_TIMEOUT": "200"}
    done = jobs.run([*jobs.script(tmp_path, driver, "driver.py"), *command], env=environment)
    check(done, tmp_path / "report")


@pytest.mark.slow
def test_rows_outlast_a_job_that_names_a_data_dir_and_each_job_has_its_own_token(tmp_path):
    code = """
        import os, tf_ps
        with tf_ps.distribute.join():
            table = tf_ps.Table("t", 1)
            table.push([1], [[1]])
            print(table.stats()["show"], os.environ["TF_PS_TOKEN"])
    """
    first, second = (launch(tmp_path, code, "--data-dir=rows").stdout.split() for _ in range(2))
    assert (first[-2], second[-2]) == ("1.0", "2.0")
    assert first[-1] != second[-1]


def spoil_and_kill():
    tf_ps.distribute.join()
    Path("rows/server-0/format.json").write_text("")
    kill_server(0)
    signal.pause()


@pytest.mark.slow
def test_a_server_that_cannot_come_back_ends_the_job_with_the_cause(tmp_path):
    done = launch(tmp_path, spoil_and_kill, "--data-dir=rows", "--grace=0", check=False)
    assert done.returncode == 1
    assert "format.json is damaged" in done.stderr
    assert "Stopping the job" in done.stderr


def test_servers_cannot_be_given_one_directory_to_share():
    with pytest.raises(ValueError, match="cannot share a directory"):
        tf_ps.distribute.launch([sys.executable], server_options=["--data-dir", "rows"])


def kill_server(number):
    """One of those of this process's launcher."""
    launcher = os.getppid()
    for pid in Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split():
        with suppress(FileNotFoundError):
            if f"server-{number}\0" in Path(f"/proc/{pid}/cmdline").read_text():
                return os.kill(int(pid), signal.SIGKILL)
    raise AssertionError(f"Server {number} is not running.")


def train_through_kills(job, scope):
    import keras

    from tests.distribute import models

    def kill(batch, logs):
        if job.is_chief and batch in (2, 6):
            kill_server(batch // 4)

    states = []
    for prefix, callbacks in (
        ("a", []),
        ("b", [keras.callbacks.LambdaCallback(on_batch_end=kill)]),
    ):
        with scope():
            model = models.build(prefix)
        model.fit(models.batches(0, 320), shuffle=False, verbose=0, callbacks=callbacks)
        job.barrier()
        states.append(models.state(model))
    return states, model.tables[0].stats()["show"] / models.ids_in(0, 320)


def train_synchronously():
    with tf_ps.distribute.join() as job:
        strategy = tf_ps.distribute.synchronous_strategy()
        (undisturbed, disturbed), passes = train_through_kills(job, strategy.scope)
        assert (disturbed.tobytes(), passes) == (undisturbed.tobytes(), 1)


def train_asynchronously():
    with tf_ps.distribute.join() as job:
        assert train_through_kills(job, nullcontext)[1] == job.workers


@pytest.mark.slow
@pytest.mark.parametrize(
    "train", [train_synchronously, pytest.param(train_asynchronously, marks=SOAK)]
)
def test_two_workers_train_on_through_the_death_of_each_server(tmp_path, train):
    done = launch(tmp_path, train, "--servers=2", "--workers=2", env={"TF_PS_TIMEOUT": "200"})
    assert done.stderr.count("Restarting it.") == 2
