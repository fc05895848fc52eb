"""Servers with a data directory, killed and started again."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tf_ps
from tests.jobs import ROOT, wait_until
from tests.server.history import recovered
from tests.server.raw import ask, push_request, start
from tests.servers import KEYS, ONES, Server, counting_table, cutting_proxy, newest
from tests.support import everything, run_cli, run_python, train_randomly
from tf_ps.client.peer import Peer
from tf_ps.jobs.membership import Membership
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.storage import streaming


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def server(data, tmp_path):
    with Server("--data-dir", data, "--root", tmp_path) as server, tf_ps.connect(server.address):
        yield server


def story(folder, crash, **where):
    table = tf_ps.Table("t", 2, retention=tf_ps.Retention(min_score=0.5), **where)
    other, serving = tf_ps.Table("other", 2, **where), tf_ps.Table("serving", 2, **where)
    dense = tf_ps.DenseTable("dense", [(3, 2)], optimizer="adam", **where)
    train_randomly(table)
    table.save(folder / "checkpoint")
    table.clear()
    table.load(folder / "checkpoint")
    shutil.rmtree(folder / "checkpoint")
    table.copy_to(other)
    table.save_base(folder / "base")
    serving.apply(folder / "base")
    dense.assign([np.ones((3, 2))])
    dense.push([np.full((3, 2), 0.5)])
    table.assign([7, 9000], np.ones((2, 2)))
    assert table.shrink() > 0
    dense.read()
    crash()
    train_randomly(table, seed=1)
    table.save_delta(folder / "delta")
    serving.apply(folder / "delta")
    crash()
    return [everything(each) for each in (table, other, serving, dense._blocks)]


def test_loads_copies_dense_tables_and_the_chain_of_deltas_outlive_their_sources(server, tmp_path):
    undisturbed = story(tmp_path / "a", lambda: None, cluster=tf_ps.embedded())
    assert story(tmp_path / "b", server.restart) == undisturbed


@pytest.mark.slow
def test_each_kind_of_call_survives_a_death_between_its_effect_and_its_answer(
    server, tmp_path, monkeypatch
):
    attempt, deaths, lock = Peer._attempt, set(), threading.Lock()

    def dying(peer, method, request, *arguments):
        answer = attempt(peer, method, request, *arguments)
        with lock:
            if method in ("Identify", "DescribeTable") or method in deaths:
                return answer
            deaths.add(method)
            server.kill()
            try:
                return attempt(peer, method, request, *arguments)  # for gRPC's own error
            finally:
                server.start()

    undisturbed = story(tmp_path / "a", lambda: None, cluster=tf_ps.embedded())
    monkeypatch.setattr(Peer, "_attempt", dying)
    assert story(tmp_path / "b", lambda: None) == undisturbed
    changes = {
        "Push",
        "Shrink",
        "Reset",
        "EndLoad",
        "CommitExport",
        "TakeRows",
        "SavePart",
        "LoadPart",
    }
    assert changes <= deaths


def test_what_was_applied_or_refused_is_remembered_across_a_restart(server):
    table = counting_table(retention=tf_ps.Retention(decay=0.5, min_score=0.075))
    pushes = [push_request(table, n, gradient=g) for n, g in ((1, -1), (2, np.nan), (3, -1))]
    pushes.append(push_request(table, 4, key=2))
    shrink = pb.ShrinkRequest(table=table._placed.ref(0), evict=True)
    for _ in range(2):
        answers = [ask(server.address, "Push", push).details() for push in pushes]
        assert ["not finite" in answer for answer in answers] == [False, True, False, False]
        evicted = ask(server.address, "Shrink", shrink, {"tf-ps-call": "once"}).result()
        assert pb.Count.FromString(evicted).count == 1
        assert table.rows().select(["key", "show", "weights"]).to_pylist() == [
            {"key": 1, "show": 1, "weights": [2]}
        ]
        server.restart()


def test_a_synchronous_step_is_applied_once_whenever_the_server_dies(server):
    table = counting_table()

    def part(rank, sequence, piece=0, more=False):
        replica = pb.ReplicaPart(group=5, step=1, rank=rank, size=2, piece=piece, more=more)
        return push_request(
            table, sequence, gradient=-(10**piece), session=rank + 1, replica=replica
        )

    ask(server.address, "Push", part(0, 1, more=True)).result()
    for _ in range(2):
        server.restart()
        with ThreadPoolExecutor() as pool:
            rest = (part(0, 2, piece=1), part(1, 1))
            assert [*pool.map(lambda p: ask(server.address, "Push", p).result(), rest)] == [b""] * 2
        assert table.lookup([1]) == 12


def test_a_scan_goes_on_across_a_restart_and_sees_each_row_once(server):
    table = counting_table()
    table.push(np.arange(1, 20_001), np.ones((20_000, 1)))
    table.flush()
    keys, middle = [], 2**37 + 2**31  # half way through a shard

    def read_rows(request):
        return table._placed.connection.call(0, "ReadRows", request)

    for span in ({"end": middle}, {"cursor": middle, "end": 2**38}):
        request = pb.ReadRowsRequest(table=table._placed.ref(0), **span)
        keys += [block["key"] for block in streaming.scan(read_rows, request, table._settings)]
        if "cursor" not in span:
            server.restart()
    assert sorted(np.concatenate(keys)) == list(range(1, 20_001))


def test_a_shrink_whose_answer_is_lost_is_made_once(server, monkeypatch):
    cut, attempts = threading.Event(), []
    with cutting_proxy(server.address, cut) as address, tf_ps.connect(address) as cluster:
        table = counting_table(retention=tf_ps.Retention(decay=0.5))
        table.push(KEYS, ONES)
        (peer,) = cluster._connection._peers
        attempt = peer._attempt

        def losing_the_first(method, *arguments):
            if method != "Shrink":
                return attempt(method, *arguments)
            attempts.append(method)
            if len(attempts) == 1:
                cut.set()
            try:
                return attempt(method, *arguments)
            except grpc.RpcError:
                server.restart()
                raise

        monkeypatch.setattr(peer, "_attempt", losing_the_first)
        table.shrink()
        assert (len(attempts), table.stats()["show"]) == (2, 50)


@pytest.mark.parametrize("comes_back_with", ["nothing", "an older copy"])
def test_a_server_that_comes_back_without_its_data_fails_the_job(server, data, comes_back_with):
    table = counting_table()
    older = shutil.copytree(data, data.with_name("older"))
    table.push(KEYS, ONES)
    table.flush()
    server.kill()
    shutil.rmtree(data)
    if comes_back_with == "an older copy":
        older.rename(data)
    server.start()
    if comes_back_with == "an older copy":  # a newcomer's changes do not cover the loss up
        with tf_ps.connect(server.address):
            train_randomly(tf_ps.Table("new", 1))
    cause = f"{server.address}.*restarted without changes that it had acknowledged"
    for call in (lambda: table.lookup(KEYS), lambda: (table.push(KEYS, ONES), table.flush())):
        with pytest.raises(tf_ps.TableError, match=cause):
            call()


def test_a_directory_has_one_server_and_damage_stops_the_next_by_name(server, data):
    train_randomly(table := counting_table())
    table.flush()
    command = "server", "--listen=127.0.0.1:0", f"--data-dir={data}"
    assert f"Another server is using {data}" in run_cli(*command, check=False).stderr
    server.kill()
    with newest(data, "journal").open("r+b") as file:
        os.pwrite(file.fileno(), b"\xff\x00\xff", os.fstat(file.fileno()).st_size // 2)
    done = run_cli(*command, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert f"{file.name} is damaged at byte" in done.stderr


def refuses_writes_until(server, fill, make_room):
    with tf_ps.connect(server.address):
        table, keys, acknowledged = counting_table(), np.arange(1, 50_001), 0
        fill()
        with pytest.raises(tf_ps.TableError, match="is full"):
            while acknowledged < 100:
                table.push(keys, -np.ones((len(keys), 1)))
                table.flush()
                acknowledged += 1
        with pytest.raises(tf_ps.TableError, match="is full"):
            table.assign(keys, np.zeros((len(keys), 1)))
        assert (counting_table().lookup(keys) == acknowledged).all()
        make_room()
        table.push(keys, -np.ones((len(keys), 1)))
        assert (table.lookup(keys) == acknowledged + 1).all()
        server.restart()
        assert (table.lookup(keys) == acknowledged + 1).all()
    assert len(server.events("disk_full")) == 1


def test_a_full_disk_refuses_writes_and_serves_reads(tmp_path):
    """The disk is a small one, in a mount namespace that a sleeping shell keeps alive."""
    script = 'mount -t tmpfs -o size=24m none "$0" && echo && read _'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this system gives no mount namespace")
        disk = Path(f"/proc/{holder.pid}/root{tmp_path}")
        with Server("--data-dir", disk / "data") as server:
            ballast = disk / "ballast"

            def fill():
                ballast.write_bytes(bytes(shutil.disk_usage(disk).free - (1 << 20)))

            refuses_writes_until(server, fill, ballast.unlink)


def test_a_limit_on_the_size_of_files_counts_as_a_full_disk(data):
    def limit(size):
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    with Server("--data-dir", data) as server:
        refuses_writes_until(server, lambda: limit(10 << 20), lambda: limit(resource.RLIM_INFINITY))


@pytest.mark.slow
def test_the_directory_follows_the_size_of_the_rows(data):
    def size():
        try:
            return sum(file.stat().st_size for file in data.iterdir())
        except FileNotFoundError:
            return np.inf

    flags = "--data-dir", data, "--compact-after=100K", "--sync"
    with Server(*flags) as server, tf_ps.connect(server.address):
        table, keys = counting_table(), np.arange(1, 20_001)
        for _ in range(60):  # 24 MB of pushes, to 1 MB of rows
            table.push(keys, -np.ones((len(keys), 1)))
        table.flush()
        wait_until(lambda: size() < 3_000_000)  # a snapshot, and a journal of twice the rows
        server.restart()
        assert (table.lookup(keys) == 60).all()
        table.clear()
        wait_until(lambda: size() < 100_000)


@pytest.mark.slow
def test_health_is_not_serving_during_recovery_and_clients_wait_for_its_end(server, data, caplog):
    table = counting_table()
    table.push(KEYS, -ONES)
    table.flush()
    server.kill()
    # A recovery that lasts as long as the test likes: its first file is a pipe with nothing in it.
    journal = newest(data, "journal").rename(data / "held")
    os.mkfifo(slow := data / f"journal-{1:020d}")
    server.spawn()
    with grpc.insecure_channel(server.address) as channel, ThreadPoolExecutor() as pool:
        check, request = health_pb2_grpc.HealthStub(channel).Check, health_pb2.HealthCheckRequest()
        answer = check(request, timeout=60, wait_for_ready=True)
        assert answer.status == answer.NOT_SERVING
        assert start(channel, "Identify", b"").details().endswith("is recovering")
        waiting = pool.submit(lambda: tf_ps.connect(server.address, timeout=120).close())
        wait_until(lambda: "this server is recovering" in caplog.text)
        assert f"Waiting for the table server at {server.address}" in caplog.text
        assert not waiting.done()
        server.kill()
        journal.rename(slow)
        server.start()
        waiting.result()
        answer = check(request, timeout=60, wait_for_ready=True)
        assert answer.status == answer.SERVING
    assert (table.lookup(KEYS) == 1).all()
    assert [event["rows"] for event in wait_until(lambda: server.events("recovered"))] == [100]


def test_a_value_for_a_barrier_is_posted_again_for_a_worker_that_had_not_seen_it(server):
    with tf_ps.connect(server.address) as cluster:
        quick, slow = (Membership(cluster._connection, "job", n, 2, True) for n in range(2))
        quick.post({"barrier": b"here"})
        server.restart()
        wait_until(lambda: slow.look(["barrier"], 1).values.get("barrier") == b"here")
        for member in (quick, slow):
            member.leave(failed=False)


def test_a_server_that_cannot_write_what_it_has_applied_exits_without_an_answer(data):
    code = """
        import os, sys
        from pathlib import Path
        from tests.server.history import History, recovered

        service = recovered(sys.argv[1])
        history = History(service, seed=0)
        service.call(*history.next())  # the claim, which reserves room for more
        for link in Path("/proc/self/fd").iterdir():
            if link.resolve().name.startswith("journal-"):
                os.dup2(os.open("/dev/full", os.O_WRONLY), int(link.name))
        print(service.call(*history.next()))
    """
    done = run_python(code, data, check=False, cwd=ROOT)
    assert (done.returncode, done.stdout) == (74, "")
    assert "No space left on device" in done.stderr
    service = recovered(data)
    assert service.hosted.identity.cluster_id and not service.hosted.tables
    service.journal.close()


@pytest.mark.slow
def test_a_local_cluster_with_a_data_dir_restarts_its_servers_and_outlives_its_script(data):
    with tf_ps.local_cluster(2, data_dir=data) as cluster:
        table = counting_table()
        table.push(KEYS, -ONES)
        for pid in cluster.pids:
            os.kill(pid, signal.SIGKILL)
        table.push(KEYS, -ONES)
        assert (table.lookup(KEYS) == 2).all()
    with tf_ps.local_cluster(2, data_dir=data):
        assert (counting_table().lookup(KEYS) == 2).all()


@pytest.mark.slow
def test_ten_kills_during_fit_leave_the_same_bits_in_table_and_tower():
    command = [sys.executable, "-m", "tests.system.killed_fit", "10"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(done.stdout)
    assert (result["same_table"], result["same_tower"]) == (True, True)
    assert sum(result["kills"].values()) == 10
