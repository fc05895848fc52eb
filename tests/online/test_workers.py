"""Online jobs of several processes, and on an object store."""

import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pyarrow import fs

import tf_ps
from tests import object_store as store_fixture
from tests.jobs import TF_PS, own_network, run, wait_until
from tests.online.jobs import (
    EXAMPLES,
    bits,
    job_keys,
    metrics,
    passes,
    saved_rows,
    write_job,
    write_logs,
    write_pass,
)
from tests.support import SOAK
from tf_ps.online.output import lock
from tf_ps.releases.store import Store
from tf_ps.storage.folder import Folder

pytestmark = pytest.mark.slow
object_store = store_fixture.object_store

HOOKS = """
import hashlib, os, signal, tf_ps
from tf_ps.jobs.job import current_job
from tf_ps.layers.table_layer import dense_variables

class Check(tf_ps.online.Hooks):
    def on_phase_end(self, at, phase, metrics):
        every = [v.numpy().tobytes() for p in self.trainer.phases for v in dense_variables(p.model)]
        said = hashlib.sha256(b"".join(every) + repr(metrics).encode()).digest()
        assert len(set(current_job().gather("weights", said))) == 1
        if at.day.day == 2 and at.number == 2 and current_job().index == int(os.environ["VICTIM"]):
            os.kill(os.getpid(), signal.SIGKILL)
"""


def site_shows(output, folder):
    rows = saved_rows(Folder(output / folder / "000"))
    return rows["show"][rows["slot"] == 2].sum()


@pytest.mark.parametrize(
    "how", ["asynchronous", "synchronous", pytest.param("heterogeneous", marks=SOAK), "two towers"]
)
def test_workers_count_each_example_once_also_after_one_is_killed(logs, tmp_path, how):
    (tmp_path / "hooks.py").write_text(HOOKS)
    job = write_job(
        tmp_path, job_keys(logs, hooks=["hooks.py:Check"], synchronous=how == "synchronous")
    )
    command, output = [*TF_PS, "online", job, "--servers=2", "--workers=2"], tmp_path / "output"
    command += ["--heter-workers=1"] * (how == "heterogeneous")
    command += ["--heter-workers=2"] * (how == "two towers")
    failed = run(command, check=False, env={"VICTIM": "1"})
    assert failed.returncode and len(passes(output)) == 4, failed.stderr[-5000:]
    published = bits(output)
    resumed = run(command, env={"VICTIM": "-1"})
    assert "afresh" not in resumed.stderr
    assert bits(output).items() > published.items()
    assert passes(output) == [(day, n, EXAMPLES) for day in (1, 2) for n in (1, 2, 3)]
    assert site_shows(output, "20240503/0") == (3 * EXAMPLES / 2 + 3 * EXAMPLES) / 2
    assert metrics(output)[-1]["auc"] > 0.7
    # DataNorm's last column is the price, which every example has.
    sizes = np.load(output / "20240503/0/dnn_plugin/join.npz")["arr_0"]
    assert sizes[-1] == pytest.approx(100 + 6 * EXAMPLES, rel=1e-4)
    if how in ("asynchronous", "two towers"):
        check_that_the_optimiser_went_on(output / "20240503/0")


def check_that_the_optimiser_went_on(checkpoint):
    """Adam's state on the servers is that of both workers' steps, before and after the kill."""
    number = json.loads((checkpoint / "_online.json").read_text())["tables"]["join.tower"]
    chiefs_steps = np.load(checkpoint / "dnn_plugin/join.optimizer.npz")["arr_0"]
    assert chiefs_steps == 6 * math.ceil(EXAMPLES / 2 / 16)
    assert saved_rows(Folder(checkpoint / number))["show"].max() == 2 * chiefs_steps


@pytest.mark.parametrize("heter_workers", [0, 1, pytest.param(2, marks=SOAK)])
def test_sigterm_to_the_launcher_checkpoints_and_fewer_workers_go_on_with_new_slots(
    logs, tmp_path, heter_workers
):
    write_pass(tmp_path / "live", 0, 1, examples=1)  # so that one worker has nothing
    job, output = write_job(tmp_path, job_keys(tmp_path / "live")), tmp_path / "output"
    command = [*own_network(), *TF_PS, "online", job, "--workers=2"]
    command.append(f"--heter-workers={heter_workers}")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            wait_until(
                lambda: (output / "metrics.jsonl").exists() or launcher.poll() is not None, 400
            )
        finally:
            launcher.send_signal(signal.SIGTERM)
        log = launcher.communicate()[1]
    assert f"Saved {output}/20240501/1 in " in log
    tf_ps.online.run(write_job(tmp_path, job_keys(logs, days=1, slots=["spare", "item", "site"])))
    assert passes(output) == [(1, 1, 1), (1, 2, EXAMPLES), (1, 3, EXAMPLES)]


@pytest.mark.soak
def test_the_avazu_example_reaches_its_auc(real_data, tmp_path):
    example = Path(__file__).parents[2] / "examples" / "online_avazu.py"
    run([sys.executable, example, real_data / "avazu/random10k_10days.csv", tmp_path])
    lines = metrics(tmp_path)
    assert (len(lines), sum(line["examples"] for line in lines)) == (10, 10_000)
    assert np.mean([line["auc"] for line in lines[-2:]]) >= 0.69


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 3)


@pytest.mark.soak
def test_a_job_reads_resumes_and_is_followed_on_an_object_store(
    object_store, short_lease, finished, tmp_path
):
    url, options = object_store
    store = fs.S3FileSystem(**options)
    logs = write_logs(tmp_path / "logs", days=2)
    fs.copy_files(os.fspath(logs), "bucket/logs", destination_filesystem=store)
    for days in (1, 2):
        keys = job_keys(f"{url}/logs", days, output=f"{url}/out", storage_options=options)
        tf_ps.online.run(write_job(tmp_path, {**keys, "checkpoint": {"every": 2, "keep": 2}}))
    for info in store.get_file_info(fs.FileSelector("bucket/out", recursive=True)):
        if info.is_file:
            (path := tmp_path / info.path).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(store.open_input_stream(info.path).read())
    expected = bits(finished)
    for pruned in ("20240501/0", "20240501/2", "20240502/0"):
        del expected[pruned]
    assert bits(tmp_path / "bucket/out") == expected
    assert passes(tmp_path / "bucket/out") == passes(finished)
    assert (
        tf_ps.online.Follower(f"{url}/out", storage_options=options).step().release
        == "20240503/base"
    )


def test_a_lease_refuses_a_second_trainer_and_runs_out_after_a_dead_one(object_store, short_lease):
    store = Store(f"{object_store.url}/leased", object_store.options)
    with lock.locked(store) as check:
        left_behind = store.read(".trainer")
        with pytest.raises(tf_ps.TableError, match="Another trainer"), lock.locked(store):
            pass
        check()
    assert not store.exists(".trainer")
    store.write(".trainer", left_behind)
    with lock.locked(store) as check_of_successor:
        check_of_successor()
        with pytest.raises(tf_ps.TableError, match="Another trainer"):
            check()
