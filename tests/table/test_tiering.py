"""A table with most of its rows on disk, beside one with all of them in memory."""

import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_ps
from tests.jobs import wait_until
from tests.servers import Server, counting_table
from tests.support import column, everything, files_with, run_python, train_randomly
from tests.twin import Twin
from tf_ps.admission import Count, ScoreThreshold
from tf_ps.optimizers import SGD, Adam, ShowAdagrad
from tf_ps.storage.folder import Folder
from tf_ps.storage.saved_rows import SavedRows

KEYS = np.arange(1, 3001)
SAMPLE = Path(__file__).parents[1] / "formats" / "tiering_v1"
COMPARED = ("rows", "full_rows", "row_bytes", "rows_by_slot", "evicted_for_memory")
names = (f"tiered{i}" for i in itertools.count())


def some_keys(random):
    return np.unique(random.choice(KEYS, random.choice([30, 1500])))


def saved(path):
    deleted = b"".join(file.read_bytes() for file in path.glob("_deleted-*"))
    return SavedRows(Folder(path, None)).rows(KEYS.astype(np.uint64)), deleted


@pytest.mark.slow
@settings(max_examples=12)
@given(
    optimizer=st.sampled_from([SGD(0.1, dense_decay=0.7), Adam(0.05), ShowAdagrad()]),
    admission=st.sampled_from([None, Count(3), ScoreThreshold(1.5)]),
    script=st.lists(st.sampled_from(["push", "push", "assign", "shrink"]), min_size=3, max_size=6),
)
def test_it_does_what_the_twin_does(tmp_path, optimizer, admission, script):
    start = {"wide": True, "initializer": "normal", "wide_initializer": "uniform"}
    table = tf_ps.Table(
        "t",
        3,
        optimizer=optimizer,
        admission=admission,
        retention=tf_ps.Retention(decay=0.5, min_score=0.07, max_unseen_days=2),
        tiering=tf_ps.Tiering(12_000, tmp_path),
        **start,
    )
    first = tf_ps.Table("start", 3, **start).lookup(np.arange(3001), training=True).astype(float)
    twin, random = Twin(table, first.__getitem__), np.random.default_rng(len(script))
    for step, action in enumerate(["push", *script]):
        keys = some_keys(random) if step else KEYS[::2]
        values, shows = (
            random.integers(-16, 17, (len(keys), 4)) / 8,
            random.integers(0, 4, len(keys)),
        )
        counts = shows, random.integers(0, shows + 1)
        arguments = {
            "push": (keys, values, *counts),
            "assign": (keys.tolist(), values),
            "shrink": (),
        }
        for each in (table, twin):
            getattr(each, action)(*arguments[action])
        assert step or table.stats()["rows_on_disk"] > 0.8 * len(table)
    expected = [twin.read(key, True) for key in KEYS.tolist()]
    np.testing.assert_allclose(table.lookup(KEYS, training=True), expected, 1e-5, 1e-5)
    for name in ("show", "click", "unseen_days"):
        assert column(table, name) == {key: getattr(row, name) for key, row in twin.rows.items()}


ACTIONS = ["assign", "shrink", "remove", "reload", "base", "delta", "budget", "decay", "memory"]


@pytest.mark.slow
@settings(max_examples=15)
@given(
    precision=st.sampled_from(["float32", "bfloat16", "int8"]),
    admission=st.sampled_from([None, Count(2), ScoreThreshold(1)]),
    script=st.lists(st.sampled_from(["push"] * 3 + ACTIONS), min_size=8, max_size=16),
)
def test_whatever_is_done_to_it_gives_the_bits_of_one_in_memory(
    cluster, tmp_path, precision, admission, script
):
    retention = {"decay": 0.7, "min_score": 0.08, "max_unseen_days": 2}
    options = dict(wide=True, precision=precision, admission=admission, optimizer=Adam(0.05))
    options["retention"] = tf_ps.Retention(**retention)
    tiered = tf_ps.Table(next(names), 5, tiering=tf_ps.Tiering(20_000), **options)
    plain = tf_ps.Table(next(names), 5, **options)

    def act(table, action, step):
        random, folder = np.random.default_rng(step), tmp_path / table.name / str(step)
        keys = some_keys(random) if step else KEYS
        values = random.normal(size=(len(keys), 6))
        if action == "push":
            table.push(keys, values, click=random.random(len(keys)) < 0.3, slot=keys % 3)
        elif action == "assign":
            table.assign(keys, values)
        elif action == "reload":
            table.save(folder), table.load(folder)
        elif action in ("base", "delta"):
            more = {"min_delta_score": 0.15} if action == "delta" else {}
            getattr(table, f"save_{action}")(folder, min_score=0.12, **more)
            return saved(folder)
        elif action == "budget":
            table.retention = tf_ps.Retention(**retention, max_bytes=150_000)
        elif action == "decay":
            table.optimizer = Adam(0.05, dense_decay=1)
        elif action == "memory" and table is tiered:
            table.tiering = [None, tf_ps.Tiering(0), tf_ps.Tiering(50_000)][step % 3]
        elif action in ("shrink", "remove"):
            return table.shrink() if action == "shrink" else table.remove(keys)

    for step, action in enumerate(["push", "base", *script]):
        assert act(tiered, action, step) == act(plain, action, step)
        ours, theirs, keys = tiered.stats(), plain.stats(), KEYS[step::7]
        assert step or ours["rows_on_disk"] > 0.8 * ours["rows"]
        assert [ours[name] for name in COMPARED] == [theirs[name] for name in COMPARED]
        assert ours["show"] == pytest.approx(theirs["show"], abs=1e-6)
        assert tiered.rows(keys) == plain.rows(keys)
        assert tiered.lookup(keys[::5], True).tobytes() == plain.lookup(keys[::5], True).tobytes()
    assert everything(tiered) == everything(plain)
    for table in (tiered, plain) if cluster.addresses else ():
        cluster.drop(table.name)


@pytest.mark.slow
def test_a_fit_and_its_export_have_the_same_bits(tmp_path):
    import keras
    import tensorflow as tf

    keys = np.random.default_rng(0).zipf(1.1, (4096, 8)) % 2**40 + 1
    dataset = tf.data.Dataset.from_tensor_slices((keys, np.float32(keys[:, :1] % 2))).batch(256)
    results = []
    for tiering in (tf_ps.Tiering(100_000, tmp_path), None):
        keras.utils.set_random_seed(0)
        table = tf_ps.Table("t", 8, wide=True, tiering=tiering)
        model = tf_ps.models.WideDeep(table, tower=[16])
        model.compile("adam", "binary_crossentropy")
        model.fit(dataset, epochs=2, shuffle=False, verbose=0)
        if tiering:
            assert table.stats()["rows_in_memory"] < len(table) / 9
            model.save(tmp_path / "model.keras")
            opened = keras.saving.load_model(tmp_path / "model.keras")
            assert opened.tables[0].tiering == tf_ps.Tiering(100_000)
            assert everything(opened.tables[0]) == everything(table)
        results.append((everything(table), model.predict_on_batch(keys[:64]).tobytes()))
    assert results[0] == results[1]


@pytest.mark.slow
def test_often_used_rows_stay_in_memory_through_a_stream_of_others_and_all_maintenance(tmp_path):
    table = tf_ps.Table("t", 16, retention=tf_ps.Retention(decay=0.9, min_score=1e-9))
    keys, often = np.arange(1, 60_001), np.arange(1, 60_001, 30)
    table.push(keys, np.ones((len(keys), 16)))
    table.tiering = tf_ps.Tiering(600_000, tmp_path / "cold")

    def misses(work):
        before = table._placed.describe()[0].disk_hits
        work()
        return table._placed.describe()[0].disk_hits - before

    for rare in np.array_split(keys, 100):
        table.lookup(np.concatenate([often, rare]))
    assert misses(lambda: table.lookup(often)) == 0
    assert 0.7 < table.stats()["hit_rate"] < 0.8  # 2,000 of each 2,600 keys

    table.shrink()
    table.save(tmp_path / "checkpoint")
    table.save_base(tmp_path / "base")
    table.rows(keys), table.top(5)
    table.assign(keys[1::30] + 10**6, np.ones((2000, 16)))
    tf_ps.Table.open(tmp_path / "checkpoint").copy_to(table)
    assert table.remove(keys[2::30]) == 2000
    assert misses(lambda: table.lookup(often)) == 0
    assert table.stats()["rows_in_memory"] * 104 <= 600_000


@pytest.mark.slow
def test_the_disk_holds_at_most_two_and_a_half_times_the_rows_and_a_clear_frees_it(tmp_path):
    table, keys = (
        tf_ps.Table("t", 16, tiering=tf_ps.Tiering(1_000_000, tmp_path)),
        np.arange(1, 100_001),
    )
    random, most = np.random.default_rng(0), 0
    for _ in range(10):
        for batch in random.permutation(keys).reshape(20, -1):
            table.push(batch, np.ones((len(batch), 16)))
            most = max(most, table._placed.describe()[0].disk_bytes)
    assert table.stats()["row_bytes"] < most <= 2.5 * table.stats()["row_bytes"]
    assert table.stats()["show"] == 10 * len(keys)
    table.clear()
    wait_until(lambda: not list(tmp_path.iterdir()))


def test_four_clients_count_exactly_beside_shrinks_and_saves(cluster, tmp_path):
    table = counting_table(tiering=tf_ps.Tiering(20_000), retention=tf_ps.Retention(min_score=0.01))

    def count(client):
        with tf_ps.connect(cluster.addresses) if cluster.addresses else tf_ps.embedded() as own:
            mine = counting_table(cluster=own) if cluster.addresses else table
            for step in range(1, 21):
                keys = np.concatenate([KEYS, KEYS + 10_000 * client])
                mine.push(keys, -np.ones((len(keys), 1)))
                assert (mine.lookup(KEYS + 10_000 * client) == step).all()

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(count, client) for client in range(1, 5)]
        while not all(client.done() for client in clients):
            assert table.shrink() == 0
            table.save(tmp_path / "saved")
            cluster.purge()
    for client in clients:
        client.result()
    assert (table.lookup(KEYS) == 80).all()


def test_a_full_disk_refuses_new_rows_and_serves_all_that_it_has(tmp_path):
    code = """
        import resource, sys, numpy as np, pytest, tf_ps
        from tests.jobs import wait_until
        from tests.servers import counting_table

        table, taken = counting_table(tiering=tf_ps.Tiering(40_000, sys.argv[1])), 0
        def add():
            table.push(np.arange(taken, taken + 1000) + 1, -np.ones((1000, 1)))
            table.flush()
            return 1000
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, -1))
        with pytest.raises(tf_ps.TableError, match="no room for 1000 .*tf_ps-rows-.*too large"):
            while taken < 100_000:
                taken += add()
        in_memory = table.stats()["rows_in_memory"]
        assert len(table) == taken and table.stats()["rows_on_disk"] > 5000
        assert (table.lookup(np.arange(taken) + 1) == 1).all() and table.lookup([taken + 1]) == 0
        assert table.stats()["rows_in_memory"] <= in_memory
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        wait_until(lambda: table.stats()["rows_in_memory"] <= 1000)
        assert add()
    """
    run_python(code, tmp_path, cwd=Path(__file__).parents[2])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("damage", ["a bit", "zeros", "another row", "cut short"])
def test_a_damaged_segment_is_named_and_never_read_as_anything(tmp_path, caplog, damage):
    table = counting_table(retention=tf_ps.Retention(min_score=0.01))
    table.push(KEYS, -KEYS[:, None])
    table.save(tmp_path / "whole")
    table.tiering = tf_ps.Tiering(0, tmp_path / "cold")
    (path,) = (tmp_path / "cold").iterdir()
    data, stride = bytearray(path.read_bytes()), 44
    if damage == "a bit":
        data[37] ^= 1
    elif damage == "cut short":
        del data[-1]
    else:
        data[:stride] = data[stride : 2 * stride] if damage == "another row" else bytes(stride)
    path.write_bytes(data)

    named = pytest.raises(tf_ps.TableError, match=f"segment at byte \\d+ of {path} is damaged")
    for work in (
        lambda: table.lookup(KEYS),
        lambda: (table.push(KEYS, np.ones((len(KEYS), 1))), table.flush()),
        lambda: table.save(tmp_path / "damaged"),
    ):
        with named:
            work()
    assert table.shrink() == 0 and str(path) in caplog.text

    def read(key):
        try:
            return table.lookup([key]).item()
        except tf_ps.TableError:
            return None

    values = [read(key) for key in KEYS]
    assert values.count(None) == 1 and all(
        value in (None, key) for key, value in zip(KEYS, values, strict=True)
    )
    table.remove([key for key, value in zip(KEYS, values, strict=True) if value])
    with pytest.raises(tf_ps.TableError, match=f"removed rows stay in .* of {path}"):
        table.cluster.purge()
    table.load(tmp_path / "whole")
    assert (table.lookup(KEYS)[:, 0] == KEYS).all()


@pytest.mark.slow
def test_a_server_keeps_its_rows_on_disk_through_a_kill_and_purges_them(tmp_path):
    secret, twin = np.float32([1.2345678, 8.7654321]), tf_ps.Table("t", 2)
    with Server(f"--data-dir={tmp_path}") as server, tf_ps.connect(server.address) as cluster:
        table = tf_ps.Table("t", 2, tiering=tf_ps.Tiering(50_000, tmp_path / "not for a server"))
        for each in (table, twin):
            each.assign([10**9], [secret])
            train_randomly(each, keys=100_000)
        cluster.purge()
        assert (
            sum(f.stat().st_size for f in tmp_path.glob("snapshot-*"))
            < table.stats()["row_bytes"] / 3
        )
        for each in (table, twin):
            train_randomly(each, keys=100_000, seed=1)
            assert each.remove([10**9]) == 1
        server.restart()
        assert everything(table) == everything(twin)
        assert table.stats()["rows_in_memory"] < 1100
        assert files_with(tmp_path / "cold", secret.tobytes())
        cluster.purge()
        assert not files_with(tmp_path, secret.tobytes())
        assert not (tmp_path / "not for a server").exists()

        server.kill()
        (file,) = (tmp_path / "cold").iterdir()
        file.rename(tmp_path / "away")
        server.spawn()
        assert server.process.wait(60) == 1
        server.kill()
        assert f"cannot open {file}" in server.lines[-1]
        (tmp_path / "away").rename(file)
        server.start()
        table.clear()
        cluster.purge()
        assert not list((tmp_path / "cold").iterdir())


@pytest.mark.slow
def test_reads_bring_snapshots_on_also_after_a_clear_and_a_drop_frees_the_disk(tmp_path):
    def newest():
        return max(tmp_path.glob("snapshot-*"))

    keys = np.arange(1, 20_001)
    with Server(f"--data-dir={tmp_path}", "--compact-after=4M") as server:
        cluster = tf_ps.connect(server.address)
        table = tf_ps.Table("t", 128, tiering=tf_ps.Tiering(0))
        for reads in (3000, 1500):
            table.clear()
            table.assign(keys, np.ones((len(keys), 128)))
            cluster.purge()
            table.assign([1], np.ones((1, 128)))
            before = newest()
            for some in keys[: 3 * reads].reshape(-1, 100).T:
                table.lookup(some)
            wait_until(lambda before=before: newest() != before)
        cluster.purge()
        cluster.drop("t")
        wait_until(lambda: not list((tmp_path / "cold").iterdir()))
        cluster.close()


def test_rows_stay_in_their_directory_when_tiering_is_turned_off(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    table = counting_table(tiering=tf_ps.Tiering(0, tmp_path / "ssd"))
    table.push(KEYS, -KEYS[:, None])
    table.tiering = None
    table.lookup(KEYS[::2])
    table.cluster.purge()
    assert table.stats()["rows_on_disk"] == len(KEYS) / 2
    assert list(tmp_path.iterdir()) == [tmp_path / "ssd"]


@pytest.mark.slow
def test_rows_that_are_written_a_few_at_a_time_take_little_memory(tmp_path):
    code = """
        import sys, numpy as np, tf_ps
        def resident():
            return 4096 * int(open("/proc/self/statm").read().split()[1])
        table, sizes = tf_ps.Table("t", 16, tiering=tf_ps.Tiering(0, sys.argv[1])), []
        for half in np.arange(1, 60_001).reshape(2, -1, 25):
            for keys in half:
                table.assign(keys, np.ones((25, 16)))
            sizes.append(resident())
        print(np.diff(sizes)[0] / 30_000)
    """
    assert float(run_python(code, tmp_path).stdout) < 60  # a segment for each would take 130


@pytest.mark.slow
def test_a_fork_inherits_no_lock_of_the_thread_that_spills(tmp_path):
    code = """
        import os, signal, sys, time, numpy as np, tf_ps
        table = tf_ps.Table("t", 16, tiering=tf_ps.Tiering(10**5, sys.argv[1]))
        keys = np.arange(50_000)
        table.assign(keys + 1, np.ones((len(keys), 16)))
        for attempt in range(30):
            table.lookup(keys)
            time.sleep(attempt / 500)
            if os.fork() == 0:
                signal.alarm(20)
                try:
                    table.lookup(keys)
                finally:
                    os._exit(0)
            assert os.wait()[1] == 0
    """
    run_python(code, tmp_path)


def test_the_files_of_a_killed_process_go_and_a_forked_child_cannot_touch_its_parents(tmp_path):
    code = """
        import os, sys, numpy as np, tf_ps
        table = tf_ps.Table("t", 1, tiering=tf_ps.Tiering(0, sys.argv[1]))
        table.assign([1], [[5]])
        if os.fork() == 0:
            try:
                table.lookup([1])
            except tf_ps.TableError as error:
                print(error)
            sys.exit()
        os.wait()
        print(table.lookup([1]), flush=True)
        os.kill(os.getpid(), 9)
    """
    said = run_python(code, tmp_path, check=False).stdout
    assert "before the process forked" in said and "[[5.]]" in said
    (left,) = tmp_path.iterdir()
    tables = [tf_ps.Table("t", 1, tiering=tf_ps.Tiering(0, tmp_path)) for _ in range(2)]
    for table in tables:
        table.assign([1], [[5]])
    assert not left.exists() and len(list(tmp_path.iterdir())) == 2


def test_bad_tiering_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"Cannot keep rows in .*file"):
        tf_ps.Table("t", 1, tiering=tf_ps.Tiering(1, tmp_path / "file"))
    with pytest.raises(TypeError, match=r"tf_ps\.Tiering"):
        tf_ps.Table("t", 1, tiering=1000)
    with pytest.raises(ValueError, match="memory_bytes"):
        tf_ps.Tiering(-1)
    with pytest.raises(ValueError, match="local folder"):
        tf_ps.Tiering(1, "s3://bucket")


def test_a_data_directory_with_rows_on_disk_of_version_1_opens(tmp_path):
    data = shutil.copytree(SAMPLE / "data", tmp_path / "data")
    expected = json.loads((SAMPLE / "expected.json").read_text())
    with Server(f"--data-dir={data}") as server, tf_ps.connect(server.address):
        for name, rows in expected.items():
            assert tf_ps.Table.attach(name).rows().to_pydict() == rows
    assert tf_ps.Table.open(SAMPLE / "checkpoint").rows().to_pydict() == expected["small"]
