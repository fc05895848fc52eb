"""A job that is killed, stopped or upgraded goes on as if nothing had happened."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tf_ps
from tests.jobs import TF_PS, wait_until
from tests.online.jobs import (
    EXAMPLES,
    bits,
    donefiles,
    job_keys,
    metrics,
    passes,
    saved_rows,
    small_trainer,
    write_job,
    write_logs,
    write_pass,
)
from tests.support import run_cli, run_python
from tf_ps.online import Follower, Hooks, Publishing
from tf_ps.storage.folder import Folder

FORMATS = Path(__file__).parents[1] / "formats" / "online-v1"

KILLED = """
    import os, signal, sys
    import keras, tf_ps
    from tf_ps.online.output import report
    from tf_ps.releases import artefact, donefiles
    from tf_ps.storage import folder

    job, point, servers = sys.argv[1:]

    def kill_before(owner, name, is_there):
        method = getattr(owner, name)

        def perhaps(self, *args, **kwargs):
            if is_there(self, *args):
                os.kill(os.getpid(), signal.SIGKILL)
            return method(self, *args, **kwargs)

        setattr(owner, name, perhaps)

    def in_a_pass(callback, *_):  # the update phase's steps are made, and its pass not ended
        return callback.model.name == "update" and int(callback.model.optimizer.iterations) == 5 * 6

    kind, _, where = point.partition(" ")
    kill_before(*{
        "pass": (keras.callbacks.History, "on_epoch_end", in_a_pass),
        "table": (folder.Folder, "commit", lambda self, _: self.path.endswith(where + "/000")),
        "draft": (artefact.Draft, "__init__", lambda _, __, entry, ___: entry.folder == where),
        "line": (donefiles.Donefiles, "record", lambda _, entry, *__: entry.folder == where),
        "report": (report.Report, "add", lambda _, record, step: step == int(where)),
    }[kind])
    if servers:
        tf_ps.connect(servers)
    tf_ps.online.run(job)
"""
# In the order in which the job comes to them.
POINTS = {
    "before the first checkpoint": "draft 20240501/0",
    "before a line of metrics": "report 3",
    "before a base's line": "line 20240502/base",
    "between the base and the day's checkpoint": "draft 20240502/0",
    "before a checkpoint's line": "line 20240502/0",
    "in a pass": "pass",
    "before a delta's line": "line 20240502/delta-2",
    "in a checkpoint": "table 20240502/2",
}


def kill_at(job, point, servers=""):
    done = run_python(KILLED, job, POINTS[point], servers, check=False)
    assert done.returncode == -signal.SIGKILL, done.stderr


def assert_same(output, finished):
    assert donefiles(output) == donefiles(finished)
    assert bits(output) == bits(finished)
    assert passes(output) == passes(finished)
    assert [line["auc"] for line in metrics(output)] == [line["auc"] for line in metrics(finished)]


@pytest.mark.slow
def test_a_job_killed_at_each_point_ends_with_the_bits_of_one_never_stopped(
    logs, finished, tmp_path
):
    job = write_job(tmp_path, job_keys(logs))
    for point in POINTS:
        kill_at(job, point)
    tf_ps.online.run(job)
    assert_same(tmp_path / "output", finished)


@pytest.mark.slow
def test_so_does_one_whose_servers_outlive_it(logs, finished, tmp_path, on_servers):
    job, servers = write_job(tmp_path, job_keys(logs)), ",".join(on_servers(2).addresses)
    for point in ("before the first checkpoint", "in a pass"):
        kill_at(job, point, servers)
    tf_ps.online.run(job)
    assert_same(tmp_path / "output", finished)


@pytest.mark.slow
def test_sigterm_checkpoints_and_a_second_command_is_refused(logs, finished, tmp_path):
    write_pass(tmp_path / "live", 0, 1)
    job = write_job(tmp_path, job_keys(tmp_path / "live"))
    with subprocess.Popen([*TF_PS, "online", job], stderr=subprocess.PIPE, text=True) as first:
        try:
            wait_until((tmp_path / "output/metrics.jsonl").exists)
            second = run_cli("online", job, check=False)
        finally:
            first.terminate()
        log = first.communicate()[1]
    assert first.returncode == 0, log
    assert second.returncode == 1 and f"Another trainer (process {first.pid} " in second.stderr
    assert f"Saved {tmp_path}/output/20240501/1 in " in log
    tf_ps.online.run(write_job(tmp_path, job_keys(logs)))
    assert bits(tmp_path / "output").items() > bits(finished).items()


@pytest.mark.slow
def test_a_replay_that_differs_rewrites_nothing_and_brings_serving_back_in_step(tmp_path):
    class Crash(Hooks):
        def on_published(self, at, kind, path):
            if at.number == 1:
                raise KeyboardInterrupt

    logs, output = write_logs(tmp_path / "logs", days=1), tmp_path / "output"
    options = {"publishing": Publishing(every=1, save_first_base=True)}
    with pytest.raises(KeyboardInterrupt):
        small_trainer(output, logs, hooks=[Crash()], **options).run()
    published = bits(output)
    write_pass(logs, 0, 1, examples=5)  # as when workers take their steps in another order
    follower = Follower(output)

    class Compare(Hooks):
        def on_published(self, at, kind, path):
            while follower.step():
                pass
            ours, theirs = self.trainer.phases[0].tables[0].rows(), follower.tables["own"].rows()
            compared.append(
                ours.select(["key", "weights"]).equals(theirs.select(["key", "weights"]))
            )

    compared = []
    small_trainer(output, logs, hooks=[Compare()], **options).run()
    assert compared == [True] * 3
    assert bits(output).items() > published.items()
    kinds = [Folder(output / f"20240501/delta-{n}/000").manifest().kind for n in (1, 2, 3)]
    assert kinds == ["delta", "base", "delta"]


def test_a_damaged_output_is_refused_by_name(logs, finished, tmp_path):
    job, output = write_job(tmp_path, job_keys(logs, days=3)), tmp_path / "output"
    shutil.copytree(finished, output)
    manifest = output / "20240503/0/_online.json"
    for path, content, problem in (
        (output / "20240503/0/dnn_plugin/join.npz", "x", r"join\.npz is damaged"),
        (manifest, json.dumps({**json.loads(manifest.read_text()), "version": 2}), "Upgrade tf_ps"),
        (manifest, "{", r"_online\.json is damaged"),
        (output / "donefile.txt", "yesterday\n", "has a line that tf_ps did not write"),
    ):
        path.write_text(content)
        with pytest.raises(tf_ps.TableError, match=problem):
            tf_ps.online.run(job)


@pytest.mark.slow
def test_an_output_of_version_1_is_followed_and_resumed(tmp_path):
    shutil.copytree(FORMATS, tmp_path, dirs_exist_ok=True)
    output, expected = tmp_path / "output", json.loads((FORMATS / "expected.json").read_text())
    follower = Follower(output)
    assert [each.release for each in iter(follower.step, None)] == expected["releases"]
    model = tf_ps.online.ServingModel(follower)
    x = {"ids": np.int64(expected["ids"]), "dense": np.float32(expected["dense"])}
    np.testing.assert_allclose(model.predict(x)[:, 0], expected["predictions"], rtol=1e-5)

    tf_ps.online.run(tmp_path / "job.yaml")
    assert passes(output) == [(1, n, EXAMPLES) for n in (1, 2, 3)]
    rows = saved_rows(Folder(output / "20240502/0/000"))
    assert rows["key"].tolist() == expected["final_keys"]
    np.testing.assert_allclose(rows["weights"], expected["final_weights"], atol=1e-5)
    assert Folder(output / "20240501/delta-3/000").manifest().kind == "delta"
