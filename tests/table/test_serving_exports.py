import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_ps
from tests.support import column, everything, train_randomly

names = (f"t{i}" for i in itertools.count())
SERVED = ["key", "show", "click", "weights"]


def make(name="t", **options):
    retention = tf_ps.Retention(decay=0.8, min_score=0.15, max_unseen_days=2)
    return tf_ps.Table(name, 3, wide=True, **{"retention": retention, **options})


def serving_table(cluster):
    return tf_ps.Table(next(names), 3, wide=True, optimizer="sgd", read_only=True, cluster=cluster)


@pytest.mark.slow
@settings(max_examples=25)
@given(st.lists(st.sampled_from(["train", "shrink", "assign", "reload", "delta"]), max_size=25))
def test_base_plus_deltas_is_the_serving_set(cluster, tmp_path, script):
    live = {"min_score": 0.3, "max_unseen_days": 1}
    table, follower = make(next(names)), serving_table(tf_ps.embedded())
    paths = (tmp_path / f"{table.name}-{i}" for i in itertools.count())
    train_randomly(table, 2, keys=60)
    table.save_base(path := next(paths), **live)
    follower.apply(path)
    for seed, action in enumerate([*script, "delta"]):
        if action == "train":
            train_randomly(table, 1, keys=80, seed=seed)
        elif action == "shrink":
            table.shrink()
        elif action == "assign":
            table.assign([seed + 1], [[seed] * 4])
        elif action == "reload":
            table.save(path := next(paths))
            table.load(path)
        else:
            table.save_delta(path := next(paths), **live)
            follower.apply(path)
            expected = [
                {name: row[name] for name in SERVED}
                for row in table.rows().to_pylist()
                if np.float32(0.1 * (row["show"] - row["click"]) + row["click"]) >= np.float32(0.3)
                and row["unseen_days"] <= 1
            ]
            assert follower.rows().select(SERVED).to_pylist() == expected


def test_a_delta_holds_only_what_changed_and_names_its_parent(on_servers, server_root, tmp_path):
    root = server_root / tmp_path.name
    table = make(cluster=on_servers(2), retention=tf_ps.Retention(max_unseen_days=1))
    table.push([1, 2, 3], np.ones((3, 4)))
    table.save_base(root / "base")
    table.shrink()
    table.push([2, 3, 4], np.ones((3, 4)), show=[1, 9, 1])
    table.shrink()
    table.save_delta(root / "delta", min_delta_score=0.5)
    base, delta = (json.loads((root / n / "_manifest.json").read_text()) for n in ("base", "delta"))
    assert (delta["parent"], delta["rows"], delta["deletions"]["rows"]) == (base["id"], 2, 1)
    follower = serving_table(on_servers(3))
    follower.apply(root / "base")
    follower.apply(root / "delta")
    assert column(follower, "show") == {2: 1, 3: 10, 4: 1}


def test_a_missing_repeated_or_misordered_delta_is_refused(cluster, tmp_path):
    table, follower = make(), serving_table(cluster)
    with pytest.raises(tf_ps.TableError, match="no base"):
        table.save_delta(tmp_path / "early")
    for number in range(3):
        train_randomly(table, seed=number)
        (table.save_delta if number else table.save_base)(tmp_path / str(number))
    with pytest.raises(tf_ps.TableError, match="last took no base"):
        follower.apply(tmp_path / "1")
    follower.apply(tmp_path / "0")
    before = everything(follower)
    with pytest.raises(tf_ps.TableError, match="in order"):
        follower.apply(tmp_path / "2")
    with pytest.raises(tf_ps.TableError, match="Use `apply`"):
        follower.load(tmp_path / "1", weights_only=True)
    assert everything(follower) == before
    follower.apply(tmp_path / "1")
    with pytest.raises(tf_ps.TableError, match="this very delta"):
        follower.apply(tmp_path / "1")
    with pytest.raises(tf_ps.TableError, match="would destroy"):
        table.save_delta(tmp_path / "2")


def test_an_export_that_fails_changes_no_counter_and_loses_no_change(
    cluster, tmp_path, monkeypatch
):
    table, follower = make(), serving_table(cluster)
    train_randomly(table)
    table.save_base(tmp_path / "base")
    table.shrink()
    train_randomly(table, seed=1)
    before = everything(table)

    def disk_full(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("tf_ps.storage.folder.Folder.commit", disk_full)
        table.save_delta(tmp_path / "delta")
    assert everything(table) == before
    table.save_delta(tmp_path / "delta")
    for name in ("base", "delta"):
        follower.apply(tmp_path / name)
    assert follower.rows().select(SERVED).equals(table.rows().select(SERVED))


def test_what_happens_during_an_export_reaches_the_next_delta(cluster, tmp_path, monkeypatch):
    table, follower = make(), serving_table(cluster)
    train_randomly(table, steps=1)
    commit = tf_ps.storage.folder.Folder.commit

    def train_meanwhile(*arguments):
        assert table.shrink() > 0
        train_randomly(table, steps=1, seed=1)
        table.flush()
        commit(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr("tf_ps.storage.folder.Folder.commit", train_meanwhile)
        table.save_base(tmp_path / "base")
    table.save_delta(tmp_path / "delta")
    for name in ("base", "delta"):
        follower.apply(tmp_path / name)
    assert follower.rows().select(SERVED).equals(table.rows().select(SERVED))


def test_the_hot_subset_is_the_most_shown_rows_that_have_weights(cluster, tmp_path):
    table = make()
    table.push(np.arange(1, 101), np.ones((100, 4)), show=np.arange(1, 101))
    table.admission = tf_ps.admission.Count(1000)
    table.push([500], np.ones((1, 4)), show=999)
    before = everything(table)
    table.save_hot(tmp_path, 3)
    assert tf_ps.Table.open(tmp_path, name="cache").rows().equals(table.rows([98, 99, 100]))
    assert everything(table) == before
