"""`local_cluster(replicas=...)` and `tf-ps launch --replicas`."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tf_ps
from tests import jobs
from tests.distribute.test_server_restart import kill_server, train_synchronously
from tests.replication.clusters import needs_etcd
from tests.servers import KEYS, ONES, counting_table
from tests.support import everything, files_with, run_python, train_randomly
from tf_ps.client.cluster import connection_of
from tf_ps.placement.cluster_map import partitions_to_settle


def demanding(name="t", **options):
    return tf_ps.Table(
        name,
        4,
        wide=True,
        optimizer=tf_ps.optimizers.Adam(0.05, dense_decay=0.1),
        precision="bfloat16",
        admission=tf_ps.admission.Count(2),
        retention=tf_ps.Retention(decay=0.9, max_unseen_days=1),
        **options,
    )


@pytest.mark.slow
@needs_etcd
def test_servers_come_and_go_under_two_clients_and_a_chain_of_saves(tmp_path):
    def live(table, dense, folder, goes_on):
        """A day at a time, each with all that a table is put through."""
        day = 0
        while goes_on(day):
            train_randomly(table, steps=3, keys=5000, seed=day)
            dense.push([np.full(700, day % 3)])
            table.shrink()
            table.remove([day + 1])
            (table.save_delta if day else table.save_base)(folder / f"export-{day}")
            table.save(folder / "checkpoint")
            day += 1
        return day

    def count(stop):
        with tf_ps.connect(cluster.addresses[::-1]) as other:
            table, pushes = counting_table("counted", cluster=other), 0
            while not stop.wait(0.01):
                table.push(KEYS, -ONES)
                pushes += 1
                assert (table.lookup(KEYS) == pushes).all()
        return pushes

    start = dict(replicas=2, root=tmp_path, data_dir=tmp_path / "data")
    with tf_ps.local_cluster(2, partitions=6, **start) as cluster, ThreadPoolExecutor(2) as pool:
        table, dense = demanding(), tf_ps.DenseTable("dense", [(700,)])
        stop, first = threading.Event(), cluster.addresses
        living = pool.submit(live, table, dense, tmp_path, lambda day: day < 3 or not stop.is_set())
        counting = pool.submit(count, stop)
        try:
            jobs.wait_until(lambda: "counted" in cluster.tables())
            cluster.add_server()
            assert cluster.addresses[:2] == first and len(set(cluster.pids)) == 3
            rows = table.stats()["rows_by_server"]
            assert len(rows) == 3 and min(rows) > 0.7 * max(rows)
            os.kill(cluster.pids[1], signal.SIGKILL)
            gone = cluster.pids[0]
            cluster.remove_server(0)
            assert not jobs.is_running(gone) and cluster.addresses[0] == first[1]
        finally:
            stop.set()
        days, pushes = living.result(), counting.result()
        with pytest.raises(tf_ps.TableError, match="need 2 running servers"):
            cluster.remove_server(0)

    twin, dense_twin = demanding(), tf_ps.DenseTable("dense", [(700,)])
    live(twin, dense_twin, tmp_path / "twin", lambda day: day < days)
    with tf_ps.local_cluster(2, **start):
        assert everything(demanding()) == everything(twin)
        assert (
            tf_ps.DenseTable("dense", [(700,)]).read()[0].tobytes()
            == dense_twin.read()[0].tobytes()
        )
        assert (counting_table("counted").lookup(KEYS) == pushes).all()
        served = demanding("served")
        for day in range(days):
            served.apply(tmp_path / f"export-{day}", side_by_side=True)
        served = served.lookup(np.arange(5000))
    copy = demanding()
    copy.load(tmp_path / "checkpoint")
    assert everything(copy) == everything(twin)
    for day in range(days):
        copy.apply(tmp_path / "twin" / f"export-{day}")
    assert served.tobytes() == copy.lookup(np.arange(5000)).tobytes()


@pytest.mark.slow
@needs_etcd
def test_a_fixed_lists_directories_are_taken_in_with_their_chain_of_deltas(tmp_path):
    def first_day(table, folder):
        train_randomly(table, keys=3000)
        table.save_base(folder / "base")
        table.remove(np.arange(200))

    twin, secret = demanding(), np.uint64(0x5EC2E7_5EC2E7)
    first_day(twin, tmp_path / "twin")
    with tf_ps.local_cluster(2, data_dir=tmp_path / "data"):
        first_day(demanding(), tmp_path)
    with tf_ps.local_cluster(3, replicas=2, data_dir=tmp_path / "data") as cluster:
        table = demanding()
        assert everything(table) == everything(twin)
        assert min(table.stats()["rows_by_server"]) > 0
        for each, folder in ((table, tmp_path), (twin, tmp_path / "twin")):
            train_randomly(each, keys=3000, seed=1)
            each.save_delta(folder / "delta")
        assert everything(table) == everything(twin)

        table.assign([secret], np.ones((1, 5)))
        table.remove([secret])
        table.save_delta(tmp_path / "without")
        assert len(files_with(tmp_path / "data", secret.tobytes())) >= 2
        cluster.purge()
        assert files_with(tmp_path / "data", secret.tobytes()) == []
    served = []
    for folder in (tmp_path, tmp_path / "twin"):
        twin.apply(folder / "base")
        twin.apply(folder / "delta")
        served.append(twin.rows())
    assert served[0] == served[1]
    assert not list((tmp_path / "data" / "server-0").glob("journal-*"))
    with pytest.raises(tf_ps.TableError, match="did not start"):
        tf_ps.local_cluster(3, data_dir=tmp_path / "data")


@pytest.mark.slow
@needs_etcd
def test_etcd_and_the_servers_end_with_a_killed_script(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    code = """
        import os, pathlib, tf_ps
        tf_ps.local_cluster(2, replicas=2)
        print(pathlib.Path(f"/proc/self/task/{os.getpid()}/children").read_text(), flush=True)
        os.kill(os.getpid(), 9)
    """
    children = run_python(code, check=False).stdout.split()
    assert len(children) == 3
    jobs.wait_until(lambda: not any(map(jobs.is_running, children)))
    jobs.wait_until(lambda: not list(tmp_path.iterdir()))


def meet_through_kills():
    """Without journals, so only the replicas keep what the workers have said."""
    with tf_ps.distribute.join() as job:
        table = counting_table()
        if job.role == "heter":
            return job.announce("last words", b"bye")
        jobs.wait_until(lambda: job.roster()[2] == "finished")
        routes = connection_of(job.cluster).routes
        for number in range(2):
            table.push(KEYS, -ONES)
            before = routes.map.servers[f"server-{number}"].instance
            if job.is_chief:
                kill_server(number)
            assert job.exchange("mail", [bytes([job.index])] * 2) == [b"\0", b"\1"]
            while job.is_chief and (
                routes.map.servers[f"server-{number}"].instance == before
                or partitions_to_settle(routes.map)
            ):
                time.sleep(0.05)
        job.barrier()
        assert job.wait_for("last words", timeout=5) == b"bye"
        assert job.roster()[2] == "finished"
        assert (table.lookup(KEYS) == 4).all()


@pytest.mark.slow
@needs_etcd
def test_a_jobs_coordination_survives_the_loss_of_each_server(tmp_path):
    flags = "--servers=2", "--replicas=2", "--no-journal", "--workers=2", "--heter-workers=1"
    done = jobs.launch(tmp_path, meet_through_kills, *flags, env={"TF_PS_TIMEOUT": "200"})
    assert done.stderr.count("Restarting it.") == 2


@pytest.mark.slow
@pytest.mark.soak
@needs_etcd
def test_two_synchronous_workers_end_with_the_same_bits_through_the_death_of_each_server(tmp_path):
    flags = "--servers=2", "--replicas=2", "--workers=2"
    done = jobs.launch(tmp_path, train_synchronously, *flags, env={"TF_PS_TIMEOUT": "200"})
    assert done.stderr.count("Restarting it.") == 2


def test_what_cannot_have_replicas_says_why(on_servers, monkeypatch):
    with pytest.raises(ValueError, match="3 replicas need as many servers"):
        tf_ps.local_cluster(2, replicas=3)
    with pytest.raises(tf_ps.TableError, match="needs an open `local_cluster` with `replicas`"):
        on_servers(2).add_server()
    with pytest.raises(ValueError, match="tf-ps cluster create"):
        tf_ps.distribute.launch(["true"], servers="127.0.0.1:1", replicas=2)
    with pytest.raises(ValueError, match="takes no user") as refusal:
        tf_ps.connect("etcd://root:hunter2@127.0.0.1:1")
    assert "hunter2" not in str(refusal.value)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(tf_ps.TableError, match="need the program `etcd`"):
        tf_ps.local_cluster(2, replicas=2)
    monkeypatch.setitem(sys.modules, "etcd3gw", None)
    with pytest.raises(tf_ps.TableError, match=r"tf-ps\[etcd\]"):
        tf_ps.connect("etcd://127.0.0.1:1")
