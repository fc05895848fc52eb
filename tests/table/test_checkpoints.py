import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tf_ps
from tests.support import EDGE_KEYS, everything, run_python, train_randomly
from tf_ps.optimizers import SGD, Adam, Ftrl
from tf_ps.storage import manifest
from tf_ps.table import saving, transfer

VERSION_1 = Path(__file__).parents[1] / "formats" / "v1"


def make(name="t", **options):
    defaults = {
        "wide": True,
        "optimizer": Adam(0.1),
        "wide_optimizer": Ftrl(0.1),
        "admission": tf_ps.admission.ScoreThreshold(1),
    }
    return tf_ps.Table(name, 5, **{**defaults, **options})


@pytest.fixture(params=["through the client", "by the servers"])
def folder(request, tmp_path, server_root):
    return (
        tmp_path / "saved" if request.param == "through the client" else server_root / tmp_path.name
    )


@pytest.mark.parametrize("servers", [0, 1, 3, 5])
def test_training_goes_on_to_the_same_bits_on_any_number_of_servers(
    on_servers, folder, servers, monkeypatch
):
    monkeypatch.setattr(saving, "_PART_BYTES", 7000)
    options = {"precision": "float16", "optimizer": Adam(lambda step: 0.1 / (1 + step))}
    unbroken = make(cluster=on_servers(2), **options)
    train_randomly(unbroken)
    unbroken.push(EDGE_KEYS, np.ones((4, 6)), click=1, slot=[1, 2, 3, 70_000])
    unbroken.save(folder)
    assert len(list(folder.glob("*.parquet"))) > 2
    resumed = make("other", cluster=on_servers(servers), **options)
    resumed.push([123456], np.ones((1, 6)))
    resumed.load(folder)
    assert everything(resumed) == everything(unbroken)
    for table in (unbroken, resumed):
        train_randomly(table, keys=400, seed=1)
    assert everything(resumed) == everything(unbroken)


def test_an_empty_table_saves_and_loads(cluster, folder):
    table = make()
    table.save(folder)
    train_randomly(table)
    table.load(folder)
    assert len(table) == 0


def test_pandas_and_duckdb_read_a_checkpoint_as_it_is(cluster, tmp_path):
    import duckdb
    import pandas

    table = make()
    train_randomly(table)
    table.push([2**64 - 1], np.ones((1, 6)))
    table.save(tmp_path)
    frame = pandas.read_parquet(tmp_path).sort_values("key")
    assert np.array_equal(np.stack(frame["weights"]), table.lookup(frame["key"]))
    query = 'select count(*), max(key), sum("show") from read_parquet(?)'
    totals = duckdb.execute(query, [f"{tmp_path}/*.parquet"]).fetchone()
    assert totals == (len(table), 2**64 - 1, table.stats()["show"])


def test_a_warm_start_takes_the_weights_into_another_optimiser(cluster, folder):
    old = make("old")
    train_randomly(old)
    old.save(folder)
    new = make("new", optimizer=SGD(1.0, momentum=0.9), wide_optimizer=SGD(1.0), admission=None)
    with pytest.raises(ValueError, match=r"optimizer is Adam, not SGD.*weights_only=True"):
        new.load(folder)
    new.load(folder, weights_only=True)
    assert new.rows().equals(old.rows())
    hot = old.top(1)["key"].to_pylist()
    new.push(hot, np.ones((1, 6)))
    np.testing.assert_allclose(new.lookup(hot), old.lookup(hot) - 1, 1e-6)


def rewrite_manifest(folder, sign=False, **changes):
    path = folder / "_manifest.json"
    fields = {**json.loads(path.read_text()), **changes}
    if sign:
        del fields["sha256"]
        fields["sha256"] = manifest._checksum(fields)
    path.write_text(json.dumps(fields))


def last_part(folder):
    return max(folder.glob("*.parquet"))


def flip_a_bit(folder):
    data = bytearray(last_part(folder).read_bytes())
    data[len(data) // 2] ^= 1
    last_part(folder).write_bytes(data)


ESCAPING = [{"name": "../x.parquet", "rows": 1, "bytes": 1, "sha256": ""}]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: os.truncate(last_part(f), 100), r"part-.*parquet is truncated"),
        (flip_a_bit, r"part-.*parquet is damaged"),
        (lambda f: last_part(f).unlink(), r"part-.*parquet is missing"),
        (lambda f: (f / "_manifest.json").unlink(), "has no _manifest.json"),
        (lambda f: os.truncate(f / "_manifest.json", 50), "_manifest.json is damaged"),
        (lambda f: rewrite_manifest(f, parts=[]), "_manifest.json is damaged"),
        (lambda f: rewrite_manifest(f, version=3), "version 3, which is newer"),
        (lambda f: rewrite_manifest(f, sign=True, parts=ESCAPING), "not the name of a file"),
        (shutil.rmtree, "is not a saved table"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name_and_the_table_stays(
    cluster, folder, damage, message
):
    table = make()
    train_randomly(table)
    table.save(folder)
    train_randomly(table, seed=1)
    before = everything(table)
    damage(folder)
    with pytest.raises(tf_ps.TableError, match=message):
        table.load(folder)
    assert everything(table) == before


def test_a_load_that_fails_half_way_never_serves_half_a_table(tmp_path, monkeypatch):
    table = make()
    train_randomly(table)
    table.save(tmp_path)
    before = everything(table)

    def unreadable(*_):
        raise OSError("the store went away")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="went away"):
        patch.setattr("tf_ps.storage.parts.read", unreadable)
        table.load(tmp_path)
    with pytest.raises(tf_ps.TableError, match="failed half way"):
        table.lookup([1])
    table.load(tmp_path)
    assert everything(table) == before


def test_saving_again_replaces_only_the_tables_own_files(tmp_path):
    table = make()
    (tmp_path / "notes.txt").write_text("mine")
    for seed in range(3):
        train_randomly(table, seed=seed)
        table.save(tmp_path)
    assert len(list(tmp_path.iterdir())) == 3
    assert everything(tf_ps.Table.open(tmp_path)) == everything(table)
    for destroy in (make("another").save, table.save_base):
        with pytest.raises(tf_ps.TableError, match="holds a checkpoint of table 't'"):
            destroy(tmp_path)


def test_a_full_disk_leaves_the_earlier_checkpoint_whole(tmp_path):
    done = run_python(
        """
        import resource, sys, tf_ps
        from tests.support import train_randomly
        table = tf_ps.Table("t", 16)
        table.assign([1], [[1] * 16])
        table.save(sys.argv[1])
        train_randomly(table, keys=100_000)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        table.save(sys.argv[1])
        """,
        tmp_path,
        check=False,
    )
    assert "OSError: Cannot write" in done.stderr
    assert len(tf_ps.Table.open(tmp_path)) == 1
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.slow
def test_a_kill_during_a_save_to_the_same_path_leaves_a_whole_checkpoint(tmp_path):
    code = """if True:
        import itertools, sys, numpy as np, tf_ps
        table = tf_ps.Table("t", 16, optimizer=tf_ps.optimizers.SGD(1.0), initializer="zeros")
        while True:
            table.push(np.arange(1, 100_001), -np.ones((100_000, 16)))
            table.save(sys.argv[1])
            print(flush=True)
    """
    for pause in np.random.default_rng(0).uniform(0, 0.15, 6):
        with subprocess.Popen([sys.executable, "-c", code, tmp_path], stdout=subprocess.PIPE) as p:
            assert p.stdout.readline()
            time.sleep(pause)
            p.send_signal(signal.SIGKILL)
        rows = tf_ps.Table.open(tmp_path).lookup(np.arange(1, 100_001))
        assert rows.min() == rows.max() >= 1


def test_a_save_during_training_has_each_row_once_and_whole(cluster, folder):
    settings = {"optimizer": SGD(1.0), "wide_optimizer": None, "initializer": "zeros"}
    table = make(**settings, admission=tf_ps.admission.Count(2))
    old = np.arange(1, 200_001)
    table.push(old, -np.ones((len(old), 6)))
    stop = threading.Event()

    def train():  # promotes rows, and adds enough to make the index grow
        random = np.random.default_rng(0)
        while not stop.is_set():
            keys = np.unique(random.integers(1, 2_000_000, 20_000))
            table.push(keys, -np.ones((len(keys), 6)))

    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        table.save(folder)
    finally:
        stop.set()
        trainer.join()
    copy = tf_ps.Table.open(folder, cluster=tf_ps.embedded())
    rows = copy.rows()
    assert json.loads((folder / "_manifest.json").read_text())["rows"] == len(rows)
    assert len(copy.rows(old)) == len(old)
    assert (copy.lookup(rows["key"].to_numpy()) == rows["show"].to_numpy()[:, None] - 1).all()


def test_pulls_during_a_load_wait_and_never_see_part_of_it(cluster, folder):
    table = tf_ps.Table("t", 8)
    keys = np.arange(1, 200_001)
    table.assign(keys, np.ones((len(keys), 8)))
    table.save(folder)
    loader = threading.Thread(target=lambda: [table.load(folder) for _ in range(3)])
    loader.start()
    while loader.is_alive():
        assert table.lookup(keys[::50]).all()
    assert len(table) == len(keys)


@pytest.mark.slow
def test_memory_stays_level_over_20_reloads(tmp_path):
    done = run_python(
        """
        import sys, numpy as np, tf_ps
        table = tf_ps.Table("t", 16)
        table.assign(np.arange(1, 300_001), np.ones((300_000, 16)))
        for _ in range(20):
            table.save(sys.argv[1])
            table.load(sys.argv[1])
            print(int(open("/proc/self/statm").read().split()[1]) * 4096 >> 20)
        """,
        tmp_path,
    )
    resident = list(map(int, done.stdout.split()))
    assert max(resident[10:]) < max(resident[:5]) + 40  # a leaked table would add 35 MiB each time


def test_format_version_1_still_opens(cluster):
    expected = json.loads((VERSION_1 / "expected.json").read_text())
    table = tf_ps.Table.open(VERSION_1 / "checkpoint")
    assert table.rows().to_pylist() == expected["checkpoint"]
    table.push(expected["keys"], np.ones((len(expected["keys"]), 4)))
    np.testing.assert_allclose(table.lookup(expected["keys"]), expected["after_a_push"], 1e-6)
    serving = tf_ps.Table.open(VERSION_1 / "base", name="serving")
    serving.apply(VERSION_1 / "delta")
    assert serving.rows().to_pylist() == expected["serving"]


def test_opening_a_save_never_replaces_a_live_table(on_servers, tmp_path):
    table = make(cluster=on_servers(2))
    train_randomly(table)
    table.save_hot(tmp_path, 2)
    with pytest.raises(tf_ps.TableError, match="has rows on the servers"):
        tf_ps.Table.open(tmp_path)
    assert len(table) > 2


def test_a_checkpoint_of_a_newer_format_is_not_overwritten(tmp_path):
    make().save(tmp_path)
    rewrite_manifest(tmp_path, version=2)
    files = sorted(tmp_path.iterdir())
    with pytest.raises(tf_ps.TableError, match="newer"):
        make().save(tmp_path)
    assert sorted(tmp_path.iterdir()) == files


@pytest.mark.slow
def test_a_pull_waits_for_a_load_beyond_its_timeout(on_servers):
    loader = make(cluster=on_servers(1))
    with tf_ps.connect(loader.cluster.addresses, timeout=1.5), ThreadPoolExecutor() as pool:
        reader = tf_ps.Table.attach("t")
        with transfer.replacing_rows(loader._placed):
            pull = pool.submit(reader.lookup, [1])
            time.sleep(3)
            assert not pull.done()
        assert pull.result().shape == (1, 6)
