import json
import logging
import subprocess
import threading

import numpy as np
import pyarrow.parquet as pq
import pytest

import tf_ps
from tests.jobs import TF_PS, wait_until
from tests.online.jobs import job_keys, small_trainer, write_job
from tests.online.replayed import RELEASES, Replayed
from tests.support import run_cli, run_python
from tf_ps.online import Follower, Hooks, Publishing, ServingModel


@pytest.fixture
def output(finished, tmp_path):
    return Replayed(finished, tmp_path / "output")


def by_key(rows):
    return {row["key"]: (row["show"], row["click"], row["weights"]) for row in rows.to_pylist()}


def first_batch(logs, folder, layout):
    return next(iter(tf_ps.data.read(logs / folder, layout, batch_size=1000)))


@pytest.fixture(scope="module")
def evicting(logs, tmp_path_factory):
    """An output whose table's budget evicts within a day, so that deltas have deletions."""
    keys = job_keys(logs, phases=[{"name": "only", "network": {"tower": []}, "batch_size": 8}])
    keys["tables"]["features"]["retention"]["max_bytes"] = 2500
    tf_ps.online.run(write_job(folder := tmp_path_factory.mktemp("evicting"), keys))
    return folder / "output"


@pytest.mark.slow
def test_the_copy_is_exactly_the_base_plus_its_deltas(evicting, tmp_path, cluster):
    output = Replayed(evicting, tmp_path / "replayed")
    follower, expected, deleted = Follower(output.path, cluster=cluster), {}, 0
    for _ in RELEASES:
        assert follower.step() is None
        folder = output.path / (release := output.publish()) / "000"
        expected = {} if "base" in release else expected
        for path in folder.glob("_deleted-*"):
            deleted += sum(bool(expected.pop(key, 0)) for key in np.fromfile(path, "<u8").tolist())
        expected |= by_key(pq.read_table(folder))
        assert follower.step()[:2] == (release, len(expected))
        assert by_key(follower.tables["features"].rows()) == expected
    assert deleted > 0 and expected


@pytest.mark.slow
def test_a_model_predicts_throughout_and_takes_up_each_release(output, logs, on_servers):
    cluster, stop, applied = on_servers(2), threading.Event(), []
    follower = Follower(output.path)
    output.publish()
    follower.step()
    model = ServingModel(cluster, refresh_seconds=0)
    x, _ = first_batch(logs, "20240502/1600", model.layout)
    following = threading.Thread(
        target=lambda: follower.run(0.01, stop=stop, on_applied=applied.append)
    )
    following.start()
    try:
        for release in (output.publish() for _ in range(6)):
            wait_until(
                lambda release=release: (
                    np.isfinite(model.predict(x)).all() and model.release == release
                )
            )
        predictions = model.predict(x)
    finally:
        stop.set()
        following.join()
    assert [each.release for each in applied] == RELEASES[1:7]
    afresh = Follower(output.path, cluster=tf_ps.embedded())
    assert [each.release for each in iter(afresh.step, None)] == RELEASES[4:7]
    assert np.array_equal(predictions, ServingModel(afresh).predict(x))


@pytest.mark.slow
def test_with_every_row_published_serving_gives_the_trainers_predictions(logs, tmp_path):
    follower, compared = Follower(tmp_path), []

    class Compare(Hooks):
        model = None

        def on_published(self, at, kind, path):
            follower.step()
            self.model = self.model or ServingModel(follower, refresh_seconds=0)
            x, _ = first_batch(logs, "20240502/0000", self.model.layout)
            own = self.trainer.phases[0].model.predict_on_batch(x)
            compared.append(np.abs(self.model.predict(x) - own).max())

    small_trainer(tmp_path, logs, hooks=[Compare()], publishing=Publishing(every=1)).run()
    assert len(compared) == 4 and max(compared) < 1e-6
    with pytest.raises(tf_ps.TableError, match=r"'update' is not published; \['own'\] are"):
        ServingModel(follower, "update")


@pytest.mark.slow
def test_a_new_follower_goes_on_where_the_servers_are_or_skips_to_the_last_base(output, on_servers):
    on_servers(2)

    def catch_up(releases):
        for _ in range(releases):
            output.publish()
        return [each.release for each in iter(Follower(output.path).step, None)]

    assert catch_up(2) == RELEASES[:2]
    assert catch_up(1) == RELEASES[2:3]
    assert catch_up(3) == RELEASES[4:6]
    tf_ps.Table.attach("features").clear()
    assert catch_up(1) == RELEASES[4:7]


def test_a_damaged_delta_leaves_the_copy_serving_until_it_is_mended(output, caplog):
    follower, stop = Follower(output.path), threading.Event()
    for _ in range(2):
        output.publish()
        follower.step()
    before = follower.tables["features"].rows()
    (part,) = (output.path / output.publish() / "000").glob("part-*")
    whole = part.read_bytes()
    part.write_bytes(whole[:-1])
    following = threading.Thread(
        target=lambda: follower.run(0.01, stop=stop, on_applied=lambda _: stop.set())
    )
    with caplog.at_level(logging.WARNING, "tf_ps"):
        following.start()
        try:
            wait_until(lambda: f"{part} is truncated" in caplog.text)
            assert follower.tables["features"].rows().equals(before)
            part.write_bytes(whole)
            wait_until(stop.is_set)
        finally:
            stop.set()
            following.join()
    assert not follower.tables["features"].rows().equals(before)


@pytest.mark.parametrize("optimizer", [None, "sgd"])
def test_the_trainers_own_tables_are_never_replaced(finished, on_servers, optimizer):
    on_servers(2)
    table = tf_ps.Table("features", 2, wide=True, optimizer=optimizer)
    table.push([1], np.ones((1, 3)))
    with pytest.raises(tf_ps.TableError, match="other servers than the trainer's"):
        Follower(finished).step()
    assert len(table) == 1


def test_following_needs_no_tensorflow(finished, on_servers, tmp_path):
    servers = ",".join(on_servers(2).addresses)
    code = "import sys; sys.modules['tensorflow'] = None; from tf_ps.cli.main import main; main()"
    done = run_python(code, "follow", finished, "--servers", servers, "--once", "--json")
    applied = json.loads(done.stdout.splitlines()[-1])
    assert (applied["release"], applied["rows"]) == (
        "20240503/base",
        len(tf_ps.Table.attach("features")),
    )
    empty = run_cli("follow", tmp_path, "--servers", servers, "--once", check=False)
    assert empty.returncode == 1 and "has no base yet" in empty.stderr


@pytest.mark.slow
def test_the_command_serves_on_its_own_server_until_sigterm(output):
    command = [*TF_PS, "follow", output.path, "--poll=0.02"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = process.stdout.readline().removeprefix("serving on ").strip()
            for _ in range(2):
                assert f"applied {output.publish()} in" in process.stdout.readline()
            with tf_ps.connect(address):
                assert ServingModel().release == "20240501/delta-1"
        finally:
            process.terminate()
    assert process.returncode == 0


def test_a_follower_says_once_that_it_waits_for_a_base(tmp_path, caplog):
    stop, pauses = threading.Event(), []
    stop.wait = lambda seconds: pauses.append(seconds) or len(pauses) < 3 or stop.set()
    Follower(tmp_path / "misspelt").run(stop=stop)
    assert caplog.text.count("misspelt has no base yet") == 1
