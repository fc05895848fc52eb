import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import grpc
import numpy as np
import pyarrow.parquet as pq
import pytest

import tf_ps
from tests.server.history import recovered
from tests.server.raw import push_request, start
from tests.servers import Server
from tests.support import everything
from tf_ps.optimizers import SGD, Adam, DecayedSum, Ftrl, ShowAdagrad
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.server import service
from tf_ps.storage.records import record_type

KEYS = np.arange(1, 200)
SAMPLE = Path(__file__).parents[1] / "formats" / "v2"


def decaying(name="t", dim=8, **settings):
    usual = {
        "wide": True,
        "optimizer": Adam(0.05, dense_decay=0.9),
        "wide_optimizer": ShowAdagrad(dense_decay=0.2),
        "wide_initializer": "normal",
    }
    return tf_ps.Table(name, dim, **{**usual, **settings})


def halving(name="t", dim=1, **settings):
    return tf_ps.Table(name, dim, optimizer=SGD(1, dense_decay=0.5), **settings)


def train(table, steps):
    """Some steps have one key or none, so that servers go without."""
    for step in steps:
        random = np.random.default_rng(step)
        keys = random.choice(KEYS, [40, 1, 0][step % 3])
        table.push(keys, random.normal(size=(len(keys), table.wide + table.dim)))


def idle(table, steps=1):
    for _ in range(steps):
        table.push([], np.zeros((0, table.wide + table.dim)))


def bits(table):
    return everything(table), table.lookup(KEYS, training=True).tobytes()


def weights_of(rows):
    return np.array(rows.sort_by("key")["weights"].to_pylist(), np.float32)


@pytest.mark.parametrize("dim", [1, 8, 16, 19])
def test_sgd_equals_a_dense_matrix_while_rate_and_decay_change(dim):
    table = tf_ps.Table("t", dim, optimizer=SGD(0.1), initializer="normal")
    dense, random = table.lookup(KEYS, training=True).astype(float), np.random.default_rng(0)
    for step in range(600):
        rate, decay = 0.2 * 0.997**step, [0, 1e-5, 0.05, 0, 0.01, 0.02][step // 100]
        table.optimizer = SGD(rate, dense_decay=decay)
        places = np.minimum(random.zipf(1.5, 6), 150) - 1
        gradients = random.normal(0, 0.1, (6, dim))
        table.push(KEYS[places], gradients)
        dense *= 1 - rate * decay
        np.subtract.at(dense, places, rate * gradients)
    assert 20 < len(table) <= 150
    np.testing.assert_allclose(table.lookup(KEYS, training=True), dense, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_bits_depend_on_neither_servers_nor_reads_nor_saves(
    on_servers, tmp_path, server_root, precision
):
    settings = {"precision": precision, "admission": tf_ps.admission.ScoreThreshold(0.2)}
    plain = decaying(cluster=tf_ps.embedded(), **settings)
    train(plain, range(40))
    plain.save_base(tmp_path / "marks")

    saved = None
    for turn, servers in enumerate([2, 0, 3, 2]):
        table = decaying(f"t{turn}", cluster=on_servers(servers), **settings)
        if saved:
            table.load(saved)
        for step in range(10 * turn, 10 * turn + 10):
            train(table, [step])
            table.lookup(KEYS)
        table.save(saved := (tmp_path if turn % 2 else server_root) / f"decay-{precision}-{turn}")
    table.save_base(tmp_path / "base")
    assert bits(table) == bits(plain)
    assert table.stats()["steps"] == 40


def test_a_killed_server_goes_on_to_the_same_bits(tmp_path):
    train(plain := decaying(), range(30))
    with Server(f"--data-dir={tmp_path}") as server, tf_ps.connect(server.address):
        train(table := decaying(), range(15))
        table.flush()
        server.restart()
        train(table, range(15, 30))
        assert bits(table) == bits(plain)


def test_decay_does_not_begin_where_the_stamps_have_no_room():
    with Server("--max-memory=32M") as server, tf_ps.connect(server.address):
        table = tf_ps.Table("t", 1, wide=True, optimizer=SGD(1))
        with pytest.raises(tf_ps.TableError, match="--max-memory"):
            for first in range(1, 10**6, 30_000):
                table.assign(np.arange(first, first + 30_000), np.ones((30_000, 2)))
        table.optimizer = SGD(1, dense_decay=0.5)
        with pytest.raises(tf_ps.TableError, match="no room to begin `dense_decay`"):
            idle(table)
            table.flush()
        assert table.lookup([1]).tolist() == [[1, 1]]


def test_a_push_in_several_requests_decays_once(on_servers):
    table = halving(dim=2048, initializer="ones", cluster=on_servers(2))
    keys = np.arange(1, 1500)
    table.push(keys, np.zeros((len(keys), 2048)))
    assert np.unique(table.lookup(keys)).tolist() == [0.5]


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("side_by_side", [False, True])
def test_serving_decays_the_rows_that_no_delta_carries(cluster, tmp_path, precision, side_by_side):
    trainer = decaying(precision=precision, cluster=tf_ps.embedded())
    serving = tf_ps.Table("serving", 8, wide=True, precision=precision, read_only=True)
    train(trainer, range(12))
    trainer.save_base(tmp_path / "base")
    serving.apply(tmp_path / "base", side_by_side=side_by_side)
    for number, keys in enumerate([[5], [], [5, 1000]]):
        before = serving.lookup(KEYS)
        trainer.push(keys, np.ones((len(keys), 9)))
        idle(trainer, 3)
        trainer.save_delta(delta := tmp_path / f"delta{number}")
        serving.apply(delta)
        assert pq.read_table(delta)["key"].to_numpy().size == len(keys)
        assert not np.array_equal(serving.lookup(KEYS), before)
        assert serving.lookup([*KEYS, 1000]).tobytes() == trainer.lookup([*KEYS, 1000]).tobytes()


def test_a_decay_that_begins_after_the_base_reaches_serving(cluster, tmp_path):
    trainer, serving = tf_ps.Table("t", 1, optimizer=SGD(1)), tf_ps.Table("serving", 1)
    trainer.assign([1, 2], [[8], [16]])
    trainer.save_base(tmp_path / "base")
    trainer.optimizer = SGD(1, dense_decay=0.5)
    trainer.push([2], [[1]])
    trainer.optimizer = SGD(1)
    trainer.save_delta(tmp_path / "delta")
    serving.apply(tmp_path / "base")
    serving.apply(tmp_path / "delta")
    assert serving.lookup([1, 2]).tolist() == [[4], [7]]


def test_a_delta_reads_as_it_was_saved_in_a_table_that_has_decayed_further(tmp_path):
    trainer, other = halving(), halving()
    trainer.assign([1, 2], [[8], [16]])
    trainer.save_base(tmp_path / "base")
    other.apply(tmp_path / "base")
    idle(other, 3)
    trainer.push([2], [[1]])
    trainer.save_delta(tmp_path / "delta")
    other.apply(tmp_path / "delta")
    assert other.lookup([1, 2]).tolist() == [[1], [7]]


def test_every_way_of_reading_has_the_decay(cluster, tmp_path):
    train(table := decaying(), range(12))
    keys = table.rows()["key"].to_numpy()
    expected = table.lookup(keys)
    table.save(tmp_path / "checkpoint")
    table.save_base(tmp_path / "base")
    table.save_hot(tmp_path / "hot", 1000)
    train(copy := decaying("copy"), range(5))
    table.copy_to(copy)
    train(warm := decaying("warm"), range(5))
    warm.load(tmp_path / "checkpoint", weights_only=True)
    for rows in (table.rows(), table.top(1000), copy.rows(keys), warm.rows()):
        assert np.array_equal(weights_of(rows), expected)
    for kind in ("checkpoint", "base", "hot"):
        assert np.array_equal(weights_of(pq.read_table(tmp_path / kind)), expected)
        opened = tf_ps.Table.open(tmp_path / kind, cluster=tf_ps.embedded())
        assert np.array_equal(opened.lookup(keys), expected)


def test_rows_grow_only_once_decay_begins_and_other_saves_stay_version_1(tmp_path):
    table = tf_ps.Table("t", 8, wide=True, optimizer=SGD(0.1))
    train(table, range(12))
    table.save(tmp_path)
    manifest = (tmp_path / "_manifest.json").read_text()
    assert json.loads(manifest)["version"] == 1
    assert "halvings" not in manifest and "dense_decay" not in manifest
    assert table.stats()["row_bytes"] == len(table) * (36 + 4 * 9)
    table.optimizer = replace(table.optimizer, dense_decay=0.1)
    idle(table)
    assert table.stats()["row_bytes"] == len(table) * (36 + 4 * 9 + 16)


def test_a_small_decay_is_exact_after_that_of_a_billion_steps(on_servers):
    """A billion steps that each take a thousandth off make 1.4 million halvings."""
    table = tf_ps.Table("t", 1, optimizer=SGD(1, dense_decay=1e-6), cluster=on_servers(1))
    table.assign([1], [[3e38]])
    ask_all(table, [push_request(table, 1, key=2, halvings=1.44e6)])
    assert table.lookup([1, 2, 3], training=True).tolist() == [[0], [1], [0]]
    idle(table, 1000)
    assert table.lookup([2]).item() == pytest.approx((1 - 1e-6) ** 1000, abs=2e-7)


def ask_all(table, pushes):
    with grpc.insecure_channel(table.cluster.addresses[0]) as channel:
        for call in [start(channel, "Push", push) for push in pushes]:
            call.result()


@pytest.mark.parametrize(("skipped", "expected"), [(False, [[4], [6]]), (True, [[8], [8]])])
def test_synchronous_workers_make_one_step_of_decay(on_servers, skipped, expected):
    table = halving(cluster=on_servers(1))
    table.assign([1, 2], [[8], [8]])
    parts = [
        pb.ReplicaPart(group=3, step=1, rank=rank, size=2, skipped=skipped and rank == 1)
        for rank in (0, 1)
    ]
    ask_all(
        table,
        [
            push_request(table, 1, 2, session=77 + p.rank + 2 * skipped, halvings=1, replica=p)
            for p in parts
        ],
    )
    assert table.lookup([1, 2]).tolist() == expected


def test_each_step_of_each_asynchronous_worker_decays_all_servers_alike(on_servers, tmp_path):
    tables = [
        tf_ps.Table("t", 1, optimizer=SGD(rate, dense_decay=0.01), cluster=on_servers(3))
        for rate in (0.1, 0.37)
    ]
    tables[0].assign(KEYS, np.ones((len(KEYS), 1)))

    def work(table):
        for step in range(100):
            table.push([1000 + step], [[1]])
            if step % 40 == 0 and table is tables[0]:
                table.save(tmp_path)
        table.flush()

    with ThreadPoolExecutor() as pool:
        list(pool.map(work, tables))
    (value,) = np.unique(tables[0].lookup(KEYS))
    assert value == pytest.approx((0.999 * 0.9963) ** 100, rel=1e-6)
    assert len({info.halvings.vector for info in tables[0]._placed.describe()}) == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SGD(dense_decay=-1), "`dense_decay` must be finite and at least 0"),
        (lambda: SGD(0.5, dense_decay=2), "Keep their product below 1"),
        (lambda: SGD(dense_decay=0.1, bounds=(1, 2)), "outside `bounds`"),
        (lambda: Ftrl(dense_decay=0.1), "Use `l2_regularization_strength`"),
        (lambda: DecayedSum(dense_decay=0.1), "Use `decay`"),
    ],
)
def test_a_decay_that_cannot_work_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_schedule_that_rises_too_far_changes_nothing():
    table = tf_ps.Table("t", 1, optimizer=SGD(lambda step: 1 + step, dense_decay=0.5))
    table.assign([1], [[8]])
    idle(table)
    with pytest.raises(ValueError, match=r"rate of 2 and a `dense_decay` of 0\.5"):
        table.push([1], [[1]])
    assert table.lookup([1]).item() == 4


def test_a_server_from_before_the_decay_is_not_given_its_rows(tmp_path, monkeypatch):
    halving().save_base(tmp_path)
    serving = tf_ps.Table("serving", 1)
    serving.assign([1], [[8]])
    monkeypatch.setattr(service, "PROTOCOL", 2)
    with pytest.raises(tf_ps.TableError, match="Upgrade tf_ps there"):
        serving.apply(tmp_path)
    assert serving.lookup([1]).item() == 8


def test_saves_and_a_data_directory_with_decay_open(tmp_path):
    expected = json.loads((SAMPLE / "expected.json").read_text())
    keys, weights = expected["keys"], np.float32(expected["weights"])
    serving = tf_ps.Table.open(SAMPLE / "base")
    serving.apply(SAMPLE / "delta")
    assert np.array_equal(serving.lookup(keys), weights)
    table = tf_ps.Table.open(SAMPLE / "checkpoint")
    assert np.array_equal(table.lookup(keys), weights)
    table.push(keys[:2], np.ones((2, 3)))
    np.testing.assert_allclose(table.lookup(keys), expected["after_a_push"], rtol=1e-6)

    server = recovered(shutil.copytree(SAMPLE / "data", tmp_path / "data"))
    (hosted,) = server.hosted.tables.values()
    packed = hosted.native.read(np.uint64(keys), False, False)
    server.journal.close()
    assert np.array_equal(
        np.frombuffer(packed, record_type(hosted.settings, False))["weights"], weights
    )
