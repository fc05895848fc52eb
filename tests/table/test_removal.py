"""Forgetting keys: in a live table, in serving, in saved folders and on the servers' disks."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import tf_ps
from tests.server.raw import start
from tests.servers import KEYS, ONES, Server, counting_table, cutting_proxy
from tests.support import EDGE_KEYS, column, everything, files_with, train_randomly
from tf_ps.client import maintenance
from tf_ps.config.initializer import Initializer
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.storage import parts
from tf_ps.storage.folder import Folder
from tf_ps.table.removal import remove_saved

KEY = 0xA1B2C3D4E5F60718
VECTOR = np.array([0.1234567, -7.654321, 3.1415927, 2.7182817], np.float32)


def keys_in(table):
    return set(column(table, "key"))


def uint64(*keys):
    return np.array(keys, np.uint64)


@pytest.mark.parametrize("servers", [0, 1, 3])
def test_the_rows_of_these_keys_go_and_the_others_keep_every_bit(on_servers, servers):
    on_servers(servers)
    table, without = (tf_ps.Table(name, 2, wide=True, optimizer="adam") for name in "ab")
    for each in (table, without):
        train_randomly(each)
    table.push(EDGE_KEYS, np.ones((4, 3)))  # still queued on servers
    assert table.remove([[2**31, 2**53 + 1, 2**63], [-1, -1, 0], [999, 999, 2**31]]) == 4
    assert table.remove(EDGE_KEYS) == table.remove([]) == 0
    assert everything(table) == everything(without)
    assert not table.lookup(EDGE_KEYS).any()


def test_floats_and_a_read_only_handle_are_refused():
    table = counting_table()
    table.push(KEYS, ONES)
    with pytest.raises(TypeError, match="must be integers"):
        table.remove([7.0])
    table.read_only = True
    with pytest.raises(tf_ps.TableError, match="read-only"):
        table.remove([7])
    assert len(table) == 100


def test_admission_forgets_the_shows_that_it_has_counted(cluster):
    table = counting_table(admission=tf_ps.admission.Count(3))
    table.push([7, 8], ONES[:2], show=2)
    assert table.remove([7]) == 1
    table.push([7, 8], ONES[:2], show=2)
    assert (column(table, "show"), column(table, "stage")) == ({7: 2, 8: 4}, {7: 0, 8: 2})


def test_another_workers_push_in_flight_makes_a_row_with_nothing_of_the_old(on_servers):
    table, worker, fresh = (
        tf_ps.Table(name, 2, optimizer="adam", cluster=on_servers(2)) for name in "aab"
    )
    worker.push([7], [[5, 5]], show=9)
    worker.lookup([7], training=True)
    assert table.remove([7]) == 1
    for each in (worker, fresh):
        each.push([7], [[1, -1]])
    assert everything(worker) == everything(fresh)


@pytest.mark.parametrize("between", ["nothing", "a restore", "removed from the checkpoint"])
def test_the_next_delta_takes_the_rows_out_of_serving(on_servers, tmp_path, between):
    table = counting_table(cluster=on_servers(2))
    table.push(KEYS, ONES)
    table.save_base(tmp_path / "base")
    table.push([500], [[1]])  # serving never hears of this one
    if between != "removed from the checkpoint":
        assert table.remove([7, 8, 500]) == 3
    if between != "nothing":
        table.save(tmp_path / "checkpoint")
        remove_saved(Folder(tmp_path / "checkpoint"), uint64(7, 8, 500))
        table = tf_ps.Table.open(tmp_path / "checkpoint", cluster=on_servers(3))
    table.push([8], [[-5]])  # and this one is back
    table.save_delta(tmp_path / "delta")
    assert Folder(tmp_path / "delta").manifest().deletions.rows == 2
    serving = tf_ps.Table.open(tmp_path / "base", cluster=tf_ps.embedded())
    serving.apply(tmp_path / "delta")
    assert keys_in(serving) == set(KEYS) - {7}
    assert serving.lookup([8, 9]).tolist() == [[5], [-1]]


def test_a_client_that_takes_no_locks_is_told_to_wait(on_servers):
    table = counting_table(cluster=on_servers(1))
    request = pb.EraseRowsRequest(table=table._placed.ref(0), keys=uint64(7).tobytes())
    with (
        grpc.insecure_channel(table.cluster.addresses[0]) as channel,
        maintenance.locked("save", table._placed),
    ):
        assert start(channel, "EraseRows", request).details().endswith("is busy")


def test_a_removal_whose_answer_is_lost_still_counts_its_rows(shared_servers, on_servers):
    counting_table(cluster=on_servers(1)).assign(KEYS, ONES)
    cut = threading.Event()
    with cutting_proxy(shared_servers(1)[0], cut) as address, tf_ps.connect(address) as cluster:
        peer, cuts = cluster._connection._peers[0], []
        attempt = peer._attempt

        def losing_an_answer(method, *arguments):
            if method == "EraseRows" and not cuts:
                cut.set()
            cuts.extend([method] * (method == "EraseRows"))
            return attempt(method, *arguments)

        peer._attempt = losing_an_answer
        assert counting_table().remove(KEYS[:10]) == 10
        assert len(cuts) == 2


@pytest.mark.slow
def test_a_removal_survives_a_kill_and_a_purge_leaves_no_byte_of_the_row(tmp_path):
    data, key = tmp_path / "data", uint64(KEY).tobytes()
    with tf_ps.local_cluster(2, data_dir=data) as cluster:
        table = tf_ps.Table("t", 4)
        train_randomly(table)
        table.assign([KEY], [VECTOR])
        table.save_base(tmp_path / "base")
        cluster.purge()
        table.assign([KEY], [VECTOR])
        assert {file.name[:4] for file in files_with(data, VECTOR.tobytes())} == {"snap", "jour"}

        assert table.remove([KEY]) == 1
        rest = everything(table)
        for pid in cluster.pids:
            os.kill(pid, signal.SIGKILL)
        assert everything(table) == rest
        cluster.purge()
        assert not any(files_with(data, weight.tobytes()) for weight in VECTOR)
        assert len(files_with(data, key)) == 1  # serving has yet to hear of it

        table.save_delta(tmp_path / "delta")
        cluster.purge()
        cluster.purge()  # with no change since the last
        assert not files_with(data, key)
        table.push([1], [VECTOR])
        rest = everything(table)
    with tf_ps.local_cluster(2, data_dir=data):
        assert everything(tf_ps.Table.attach("t")) == rest


def test_purges_from_two_clients_beside_training_lose_nothing_and_leave_nothing(tmp_path):
    with (
        Server(f"--data-dir={tmp_path}", "--compact-after=16K") as server,
        tf_ps.connect(server.address) as first,
        tf_ps.connect(server.address) as second,
    ):
        # Rows that are only counted take the room of the removed ones, and do not write all of it.
        policy = {"wide": True, "admission": tf_ps.admission.ScoreThreshold(9)}
        first_weight = Initializer.from_json({"type": "constant", "value": float(VECTOR[0])})
        short = tf_ps.Table("short", 1, wide_initializer=first_weight, **policy)
        short.push(np.arange(1, 3000), np.zeros((2999, 2)))
        short.flush()
        first.purge()
        assert files_with(tmp_path, VECTOR[0].tobytes())
        short.remove(np.arange(1, 3000))
        short.admission = tf_ps.admission.Count(9)
        short.push(np.arange(5000, 8000), np.zeros((3000, 2)))
        short.flush()

        table = counting_table()
        with ThreadPoolExecutor(2) as pool:
            purges = [pool.submit(cluster.purge) for cluster in (first, second) * 3]
            for _ in range(30):
                table.push(KEYS, -ONES)
            table.flush()
            for purge in purges:
                purge.result()
        assert not server.events("snapshot_failed")
        server.restart()
        assert (table.lookup(KEYS) == 30).all()
        server.kill()
        assert not files_with(tmp_path, VECTOR[0].tobytes())


def test_a_server_from_before_purges_is_to_be_upgraded(on_servers, monkeypatch):
    cluster = on_servers(1)
    stub = cluster._connection._peers[0]._channel.stub
    with grpc.insecure_channel(cluster.addresses[0]) as channel:
        monkeypatch.setitem(stub.methods, "Purge", channel.unary_unary("/tf_ps.v1.TableService/No"))
        with pytest.raises(tf_ps.TableError, match=f"{cluster.addresses[0]}.*Upgrade tf_ps"):
            cluster.purge()


@pytest.mark.parametrize("dense_decay", [0, 0.5])
def test_a_checkpoint_loses_the_same_rows_as_its_table(on_servers, tmp_path, dense_decay):
    optimizer = tf_ps.optimizers.Adam(0.1, dense_decay=dense_decay)
    table = tf_ps.Table("t", 4, optimizer=optimizer, cluster=on_servers(3))
    train_randomly(table)
    table.assign([KEY], [VECTOR])
    table.save_base(tmp_path / "base")
    table.remove([5])
    table.save(tmp_path / "edited")
    assert files_with(tmp_path / "edited", VECTOR.tobytes())
    assert remove_saved(Folder(tmp_path / "edited"), uint64(KEY, 6, 999)) == 2
    assert not files_with(tmp_path / "edited", VECTOR.tobytes())
    table.remove([KEY, 6])
    table.save(tmp_path / "expected")
    edited, expected = (Folder(tmp_path / name).manifest() for name in ("edited", "expected"))
    assert (edited.step, edited.last_export) == (expected.step, expected.last_export)
    assert edited.deletions.sha256 == expected.deletions.sha256
    restored = tf_ps.Table.open(tmp_path / "edited", name="u")
    for each in (restored, table):
        train_randomly(each, steps=2, seed=1)
    assert everything(restored) == everything(table)


def test_a_base_and_a_delta_lose_rows_and_stay_a_chain(tmp_path):
    table = counting_table()
    table.push(KEYS, ONES)
    table.save_base(tmp_path / "base")
    table.push([7, 9], ONES[:2])
    table.save_delta(tmp_path / "delta")
    assert remove_saved(Folder(tmp_path / "base"), uint64(8)) == 1
    assert remove_saved(Folder(tmp_path / "delta"), uint64(7)) == 1
    serving = tf_ps.Table.open(tmp_path / "base")
    serving.apply(tmp_path / "delta")
    assert keys_in(serving) == set(KEYS) - {7, 8}


@pytest.mark.parametrize("failing", [(parts, "rewrite"), (Folder, "_remove_superseded")])
def test_a_removal_that_fails_leaves_a_whole_save_and_can_be_made_again(
    tmp_path, monkeypatch, failing
):
    table = tf_ps.Table("t", 4)
    table.assign([KEY, 7], [VECTOR, -VECTOR])
    table.save(tmp_path)

    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*failing, die)
        remove_saved(Folder(tmp_path), uint64(KEY))
    assert 7 in keys_in(tf_ps.Table.open(tmp_path)) and files_with(tmp_path, VECTOR.tobytes())
    remove_saved(Folder(tmp_path), uint64(KEY))
    assert keys_in(tf_ps.Table.open(tmp_path)) == {7} and not files_with(tmp_path, VECTOR.tobytes())
