"""Two clients maintain one table at once. The outcome is that of one order or the other."""

import itertools
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path

import grpc
import numpy as np
import pytest

import tf_ps
from tests.jobs import wait_until
from tests.server.raw import start
from tests.servers import KEYS, ONES, Server, counting_table
from tests.support import SOAK, train_randomly
from tf_ps.client import maintenance
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.storage import parts
from tf_ps.storage.folder import Folder
from tf_ps.storage.saved_rows import SavedRows
from tf_ps.table import transfer

RETENTION = tf_ps.Retention(decay=0.5, min_score=0.12)

# Each takes the table, a second one, the folder of inputs, and a path to write to.
CALLS = {
    "save": lambda table, other, inputs, out: table.save(out),
    "save_base": lambda table, other, inputs, out: table.save_base(out),
    "save_delta": lambda table, other, inputs, out: table.save_delta(out),
    "save_hot": lambda table, other, inputs, out: table.save_hot(out, 30),
    "load": lambda table, other, inputs, out: table.load(inputs / "checkpoint"),
    "apply_base": lambda table, other, inputs, out: table.apply(inputs / "other-base"),
    "apply_aside": lambda table, other, inputs, out: table.apply(
        inputs / "base", side_by_side=True
    ),
    "apply_delta": lambda table, other, inputs, out: table.apply(inputs / "delta"),
    "clear": lambda table, other, inputs, out: table.clear(),
    "clear_all": lambda table, other, inputs, out: table.cluster.clear(),
    "copy_from": lambda table, other, inputs, out: table.copy_to(other),
    "copy_into": lambda table, other, inputs, out: other.copy_to(table),
    "shrink": lambda table, other, inputs, out: table.shrink(),
    "remove": lambda table, other, inputs, out: table.remove(np.arange(0, 400, 3)),
    "drop": lambda table, other, inputs, out: table.cluster.drop("t"),
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """`start` has taken `base` in, has been exported, and has been trained since."""
    folder = tmp_path_factory.mktemp("inputs")
    table, start = (
        tf_ps.Table("t", 2, retention=RETENTION, cluster=tf_ps.embedded()) for _ in "ab"
    )
    for seed, (name, save) in enumerate(
        {
            "checkpoint": table.save,
            "other-base": table.save_base,
            "base": table.save_base,
            "delta": table.save_delta,
        }.items()
    ):
        train_randomly(table, steps=2, keys=100 + 20 * seed, seed=seed)
        save(folder / name)
    start.apply(folder / "base")
    start.save_base(folder / "exported")
    train_randomly(start, steps=1, keys=400, seed=9)
    start.shrink()
    start.save(folder / "start")
    return folder


@pytest.fixture(scope="module")
def in_orders():
    return {}


class Scene:
    """Two clients of the same two tables."""

    def __init__(self, clusters, inputs, out):
        self._inputs, self._out = inputs, out
        shutil.rmtree(out, ignore_errors=True)
        self.clients = [
            [tf_ps.Table(name, 2, retention=RETENTION, cluster=cluster) for name in ("t", "other")]
            for cluster in clusters
        ]
        self.clients[0][0].load(inputs / "start")
        self.clients[0][1].load(inputs / "checkpoint")

    def make(self, client, call):
        try:
            return CALLS[call](*self.clients[client], self._inputs, self._out / str(client))
        except tf_ps.TableError:
            return "refused"

    def outcome(self, results):
        """The results, the tables and the files, with each id replaced by its folder."""
        written = {path.name: SavedRows(Folder(path)) for path in self._out.glob("*")}
        folders = {saved.manifest.id: name for name, saved in written.items()}

        def notes(of):
            return of.step, *(folders.get(id, id) for id in (of.last_export, of.last_applied))

        state = {}
        for name, saved in written.items():
            manifest = saved.manifest
            state[name] = (
                saved.rows(np.arange(400, dtype=np.uint64)).to_pylist(),
                manifest.deletions and manifest.deletions.sha256,
                folders.get(manifest.parent, manifest.parent),
                notes(manifest),
            )
        for placed in self.clients[0][0].cluster._connection.tables():
            rows = np.sort(np.concatenate(list(transfer.scan(placed, True))), order="key")
            state[placed.name] = rows.tobytes(), [notes(info) for info in placed.describe()]
        return results, state


@contextmanager
def watching(cluster, before):
    """Calls `before(method)` ahead of each of the client's requests, and `before(answer)` after."""
    connection = cluster._connection
    call = connection.call

    def watched(server, method, request):
        before(method)
        before(answer := call(server, method, request))
        return answer

    connection.call = watched
    try:
        yield
    finally:
        del connection.call


def overlap(scene, clusters, first, second, place):
    """The second call begins before request `place` of the first, which waits for all it can do."""
    requests, stuck = itertools.count(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        started = []

        def interrupt(event):
            if isinstance(event, str) and "ock" not in event and next(requests) == place:
                started.append(pool.submit(scene.make, *second))
                started[0].add_done_callback(lambda _: stuck.set())
                assert stuck.wait(60)

        def note_waiting(event):
            if isinstance(event, pb.LockResponse) and not event.held:
                stuck.set()

        with watching(clusters[first[0]], interrupt), watching(clusters[second[0]], note_waiting):
            results = {first[0]: scene.make(*first), second[0]: started[0].result()}
    return [results[0], results[1]]


def count_requests(scene, cluster, call):
    methods = []
    with watching(cluster, lambda event: isinstance(event, str) and methods.append(event)):
        scene.make(0, call)
    return sum("ock" not in method for method in methods)


@pytest.mark.parametrize(
    ("servers", "first", "seconds"),
    [
        *[(1, call, [call, "load"]) for call in ("save_delta", "load", "apply_delta", "copy_from")],
        (1, "save_delta", ["remove"]),
        (1, "remove", ["remove", "load"]),
        *[
            pytest.param(servers, call, list(CALLS), marks=SOAK)
            for servers in (1, 3)
            for call in CALLS
        ],
    ],
    ids=lambda value: len(value) if isinstance(value, list) else None,
)
def test_overlapping_calls_end_as_if_one_had_followed_the_other(
    on_servers, inputs, in_orders, tmp_path, servers, first, seconds
):
    clusters = [on_servers(servers), on_servers(servers)]

    def scene():
        return Scene(clusters, inputs, tmp_path / "out")

    def in_order(earlier, later):
        """With the results, and the folders, of whichever client makes each call."""
        if (servers, earlier, later) not in in_orders:
            now = scene()
            results = {client: now.make(client, call) for client, call in (earlier, later)}
            in_orders[servers, earlier, later] = now.outcome([results[0], results[1]])
        return in_orders[servers, earlier, later]

    random = np.random.default_rng(0)
    requests = count_requests(scene(), clusters[0], first)
    for second in seconds:
        # By name, so that the two orders of a pair serve both of its tests.
        mine, theirs = (0, 1) if first <= second else (1, 0)
        calls = (mine, first), (theirs, second)
        orders = [in_order(*calls), in_order(*calls[::-1])]
        if first == second == "drop":  # both may have seen the table, and it is gone either way
            orders.append(([None, None], orders[0][1]))
        now, place = scene(), random.integers(requests)
        outcome = now.outcome(overlap(now, clusters, *calls, place))
        assert outcome in orders, f"{second} began before request {place} of {first}"


def test_two_deltas_into_one_folder_leave_one_and_lose_no_change(cluster, on_servers, tmp_path):
    table = counting_table()
    twin = counting_table(cluster=on_servers(2)) if cluster.addresses else table
    table.save_base(tmp_path / "base")
    table.push(KEYS, -ONES)
    table.flush()
    with ThreadPoolExecutor(2) as pool:
        saves = [pool.submit(each.save_delta, tmp_path / "delta") for each in (table, twin)]
    (error,) = filter(None, (save.exception() for save in saves))
    assert "would destroy" in str(error)
    serving = tf_ps.Table.open(tmp_path / "base", cluster=tf_ps.embedded())
    serving.apply(tmp_path / "delta")
    assert (serving.lookup(KEYS) == 1).all()


def test_a_checkpoint_has_the_step_of_its_rows_after_another_clients_load(on_servers, tmp_path):
    table, other = (counting_table(cluster=on_servers(2)) for _ in "ab")
    table.push(KEYS, ONES)
    table.save(tmp_path / "first")
    for _ in range(4):
        table.push(KEYS, ONES)
    table.flush()
    other.load(tmp_path / "first")
    table.lookup(KEYS)
    table.save(tmp_path / "second")
    assert Folder(tmp_path / "second").manifest().step == 1


@pytest.mark.parametrize("how", ["load", "apply", "apply_aside"])
@pytest.mark.parametrize("during", ["verify", "read"])
def test_a_folder_that_is_saved_again_while_it_is_read_is_read_again(
    tmp_path, monkeypatch, how, during
):
    source, target = counting_table(), counting_table()
    save = source.save if how == "load" else source.save_base
    source.push(KEYS, -ONES)
    save(tmp_path)
    # As on an object store, where nothing keeps the parts for their reader.
    monkeypatch.setattr(Folder, "reading", lambda folder: nullcontext(folder.manifest()))
    original, saves = getattr(parts, during), iter(range(3))

    def after_another_save(*arguments):
        if next(saves, None) is not None:
            source.push(KEYS, -ONES)
            save(tmp_path)
        return original(*arguments)

    monkeypatch.setattr(parts, during, after_another_save)
    if how == "load":
        target.load(tmp_path)
    else:
        target.apply(tmp_path, side_by_side=how == "apply_aside")
    assert (target.lookup(KEYS) == 4).all()


@contextmanager
def client_that_stops(addresses, call, method, path):
    """A process that stops itself, with a short lease, before it first sends `method`."""
    code = f"""
        import os, signal, sys, tf_ps
        from tf_ps.client import maintenance
        maintenance.LEASE_SECONDS = 0.5
        connection = tf_ps.connect(sys.argv[1])._connection
        table, path, call = tf_ps.Table.attach("t"), sys.argv[2], connection.call
        def stopping(server, method, request):
            if method == {method!r}:
                connection.call = call
                os.kill(os.getpid(), signal.SIGSTOP)
            return call(server, method, request)
        connection.call = stopping
        table.{call}
    """
    command = [sys.executable, "-c", textwrap.dedent(code), ",".join(addresses), str(path)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: ") T " in Path(f"/proc/{process.pid}/stat").read_text())
            yield process
        finally:
            process.kill()


@pytest.fixture
def saved(on_servers, tmp_path):
    table = counting_table(cluster=on_servers(2))
    table.push(KEYS, -ONES)
    table.save(tmp_path / "checkpoint")
    table.save_base(tmp_path / "base")
    table.push(KEYS, -ONES)
    table.flush()
    return table


@pytest.mark.slow
def test_a_dead_clients_load_is_an_error_for_readers_and_no_obstacle(saved, tmp_path):
    path = tmp_path / "checkpoint"
    with client_that_stops(saved.cluster.addresses, "load(path)", "EndLoad", path) as loader:
        loader.kill()
    with pytest.raises(tf_ps.TableError, match="failed half way"):
        saved.lookup(KEYS)
    saved.load(path)
    assert (saved.lookup(KEYS) == 1).all()


@pytest.mark.slow
def test_the_rows_that_a_dead_client_staged_are_freed(saved, tmp_path):
    call, cluster = "apply(path, side_by_side=True)", saved.cluster
    with client_that_stops(cluster.addresses, call, "TakeRows", tmp_path / "base"):
        wait_until(lambda: cluster.tables() == ["t"])
    assert (saved.lookup(KEYS) == 2).all()


@pytest.mark.slow
@pytest.mark.parametrize("overtaken", [False, True])
def test_a_paused_client_goes_on_unless_another_has_taken_its_lock(saved, tmp_path, overtaken):
    path = tmp_path / "checkpoint"
    with client_that_stops(saved.cluster.addresses, "load(path)", "WriteRows", path) as loader:
        with pytest.raises(tf_ps.TableError, match="failed half way"):
            saved.lookup(KEYS)
        if overtaken:
            saved.clear()
        loader.send_signal(signal.SIGCONT)
        error = loader.communicate()[1]
    assert ("has taken it over" in error, loader.returncode) == (overtaken, overtaken)
    assert len(saved) == (0 if overtaken else 100)


@pytest.mark.slow
def test_a_holder_keeps_its_lock_past_the_lease_and_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(maintenance, "LEASE_SECONDS", 2.0)
    with (
        Server(f"--data-dir={tmp_path}") as server,
        tf_ps.connect(server.address),
        grpc.insecure_channel(server.address) as channel,
    ):
        table = counting_table()
        unlocked = pb.ResetRequest(table=table._placed.ref(0), epoch=5)
        with maintenance.locked("save", table._placed):
            server.restart()
            shrink = pb.ShrinkRequest(table=unlocked.table)
            wait_until(lambda: "is busy" in str(start(channel, "Shrink", shrink).details()))
            threading.Event().wait(2.5)
            assert start(channel, "Reset", unlocked).details() == (
                "With another client's save, table 't' is busy"
            )
            table.clear()
        wait_until(lambda: start(channel, "Reset", unlocked).code() == grpc.StatusCode.OK)
