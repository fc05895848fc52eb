"""`tf-ps serve` on an online job's output."""

import csv
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tf_ps
from tests.jobs import wait_until
from tests.online.jobs import job_keys, write_job
from tests.online.replayed import RELEASES, Replayed
from tests.servers import Server
from tests.serving.served import PREDICT, Served
from tf_ps.online import Follower, ServingModel
from tf_ps.releases.store import Store
from tf_ps.serving.server import loader as loader_module
from tf_ps.serving.server.loader import Loader
from tf_ps.serving.server.query import Query
from tf_ps.serving.server.sources import OnlineOutput

PASS = "20240502/0800/part.csv"


@pytest.fixture(scope="module")
def decaying(logs, tmp_path_factory):
    """With counts, admission, evictions within a day, and decay that no delta carries."""
    keys = job_keys(logs)
    keys["tables"]["features"] |= {
        "optimizer": {"type": "adagrad", "learning_rate": 0.3, "dense_decay": 0.02},
        "admission": {"type": "count", "shows": 2},
    }
    keys["tables"]["features"]["retention"]["max_bytes"] = 4000
    tf_ps.online.run(write_job(folder := tmp_path_factory.mktemp("decaying"), keys))
    return folder / "output"


@pytest.fixture(scope="module")
def expected(decaying, logs, tmp_path_factory):
    """Each release's predictions, from a follower's ordinary tables."""
    output = Replayed(decaying, tmp_path_factory.mktemp("expected") / "output")
    follower, model, found = Follower(output.path, cluster=tf_ps.embedded()), None, {}
    for _ in RELEASES:
        release, _ = output.publish(), follower.step()
        model = model or ServingModel(follower, refresh_seconds=0)
        x, _ = next(iter(tf_ps.data.read(logs / PASS, model.layout, batch_size=1000)))
        found[release] = model.predict(x)
    assert all(np.abs(each - found[RELEASES[0]]).max() > 1e-3 for each in [*found.values()][1:])
    return found


@pytest.fixture
def output(decaying, tmp_path):
    return Replayed(decaying, tmp_path / "output")


@pytest.fixture
def columns(logs):
    rows = list(csv.DictReader((logs / PASS).read_text().splitlines()))
    return {name: [row[name] for row in rows] for name in rows[0]}


@pytest.fixture
def check(columns, expected):
    def check(release, name):
        assert release.name == name
        outputs, _ = release.predict([Query(len(columns["user"]), columns, {})])
        assert_allclose(outputs["prediction"], expected[name], atol=1e-6)

    return check


def loader_of(output, cluster=None, pinned=None):
    source = OnlineOutput(Store(output.path, None), None, pinned)
    return Loader(source, cluster or tf_ps.embedded(), False, poll_seconds=0.01)


@pytest.mark.slow
def test_each_release_stays_whole_while_later_ones_serve(output, cluster, check):
    loader, held = loader_of(output, cluster), {}
    assert not loader.refresh()
    for _ in RELEASES:
        name = output.publish()
        loader.refresh()
        held[name] = loader.current
    for name, release in held.items():
        check(release, name)


def test_a_pinned_release_stays_and_an_unknown_one_is_refused(output, check):
    for _ in range(7):
        output.publish()
    loader = loader_of(output, pinned=RELEASES[2])
    loader.refresh()
    check(loader.current, RELEASES[2])
    with pytest.raises(tf_ps.TableError, match="has no release 20240501/delta-9"):
        loader_of(output, pinned="20240501/delta-9").refresh()


@pytest.fixture
def empty_cluster():
    """Rows that a cluster already has are not read again, and so could not be found damaged."""
    with Server() as server, tf_ps.connect(server.address) as cluster:
        yield cluster


def test_bad_releases_are_skipped_until_they_are_mended_or_passed(
    output, empty_cluster, check, caplog, monkeypatch
):
    monkeypatch.setattr(loader_module, "_FIRST_PAUSE", 0)
    loader = loader_of(output, empty_cluster)

    def publish(damaged=None):
        folder, mend = output.path / output.publish(), None
        if damaged:
            (file,) = folder.glob(damaged)
            whole = file.read_bytes()
            file.write_bytes(whole[:-1])
            mend = lambda: file.write_bytes(whole)  # noqa: E731
        loader.refresh()
        return mend

    caplog.set_level(logging.WARNING, "tf_ps")
    publish()
    publish("dnn_plugin/join.npz")
    check(loader.current, RELEASES[0])
    assert f"Skipping the release {RELEASES[1]}" in caplog.text and "join.npz" in caplog.text
    publish()  # its rows follow those of the release whose tower is damaged
    check(loader.current, RELEASES[2])
    mend = publish("000/part-*")
    check(loader.current, RELEASES[2])
    mend()
    loader.refresh()
    check(loader.current, RELEASES[3])

    publish("000/part-*")  # a base, without which its deltas are of no use
    publish()
    check(loader.current, RELEASES[3])
    assert loader.skipped == 4
    (fresh := loader_of(output, empty_cluster)).refresh()
    check(fresh.current, RELEASES[3])
    for _ in range(3):
        publish()
    check(loader.current, RELEASES[8])


@pytest.mark.slow
def test_clients_get_whole_releases_from_servers_also_after_one_restarts(
    output, columns, expected, tmp_path
):
    stop, seen = threading.Event(), set()

    def ask():
        reply = served.ask(PREDICT, {"inputs": columns})
        if reply.status == 200:
            assert_allclose(reply.json["outputs"], expected[reply.json["release"]], atol=1e-6)
            seen.add(reply.json["release"])
        return reply.status

    def keep_asking():
        while not stop.is_set():
            assert ask() == 200

    output.publish()
    first, second = (Server(f"--data-dir={tmp_path / name}") for name in "ab")
    with first, second, ThreadPoolExecutor(2) as clients:
        servers = f"--servers={first.address},{second.address}"
        with Served(output.path, servers, "--poll=0.02") as served:
            asking = [clients.submit(keep_asking) for _ in range(2)]
            try:
                for _ in RELEASES[1:]:
                    name = output.publish()
                    wait_until(lambda name=name: name in seen or any(x.done() for x in asking))
            finally:
                stop.set()
            for each in asking:
                each.result()
            second.restart()
            statuses = []
            wait_until(lambda: statuses.append(ask()) or statuses[-1] == 200)
            assert set(statuses) <= {200, 503} and served.metric("skipped_releases_total") == 0


def test_a_serving_model_takes_up_releases_without_being_called(output):
    follower = Follower(output.path, cluster=tf_ps.embedded())
    output.publish(), follower.step()
    model = ServingModel(follower, refresh_seconds=0.02)
    name, _ = output.publish(), follower.step()
    wait_until(lambda: model.release == name)


def test_a_serving_model_that_is_dropped_takes_its_thread_along(output):
    follower = Follower(output.path, cluster=tf_ps.embedded())
    output.publish(), follower.step()
    before = set(threading.enumerate())
    model = ServingModel(follower, refresh_seconds=0.02)
    (thread,) = [one for one in set(threading.enumerate()) - before if one.name == "tf_ps refresh"]
    del model
    wait_until(lambda: not thread.is_alive())
