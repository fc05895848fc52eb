"""Readers of a serving table see each export whole, and are never turned away."""

import threading

import numpy as np
import pytest

import tf_ps
from tests.support import everything
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.storage.folder import Folder
from tf_ps.table import loading

KEYS = np.arange(1, 60_001)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Export n gives n to every weight of its half of the keys, and deletes the other half."""
    folder = tmp_path_factory.mktemp("exports")
    retention = tf_ps.Retention(max_unseen_days=0)
    table = tf_ps.Table("source", 8, retention=retention, cluster=tf_ps.embedded())
    for number in range(1, 7):
        table.shrink()
        table.assign(KEYS[number % 2 :: 2], np.full((len(KEYS) // 2, 8), number))
        (table.save_base if number in (1, 4) else table.save_delta)(folder / str(number))
    return folder


@pytest.mark.parametrize("servers", [0, 1])
def test_no_pull_sees_half_an_export(exports, on_servers, servers):
    on_servers(servers)
    serving = tf_ps.Table("serving", 8, optimizer="sgd", read_only=True)
    serving.apply(exports / "1")
    sample, seen, done = KEYS[::101], [], threading.Event()

    def read():
        while not done.is_set():
            values = serving.lookup(sample)[:, 0]
            number = int(values.max())
            seen.append(number > 0 and np.array_equal(values, number * (sample % 2 != number % 2)))

    readers = [threading.Thread(target=read) for _ in range(2)]
    for reader in readers:
        reader.start()
    try:
        for number in range(2, 7):
            serving.apply(exports / str(number), side_by_side=True)
        assert all(reader.is_alive() for reader in readers)
    finally:
        done.set()
        for reader in readers:
            reader.join()
    assert seen and all(seen)
    assert np.array_equal(serving.rows()["key"], KEYS[::2])


@pytest.mark.parametrize("export", ["2", "4"], ids=["delta", "base"])
def test_an_export_that_is_given_up_leaves_no_trace(exports, cluster, export):
    serving = tf_ps.Table("unharmed", 8, optimizer="sgd", read_only=True)
    serving.apply(exports / "1")
    before = everything(serving)
    with pytest.raises(KeyError), loading.applying(serving._placed, Folder(exports / export), True):
        assert everything(serving) == before
        raise KeyError
    assert everything(serving) == before
    assert not [name for name in cluster.tables() if name.startswith("incoming")]
    serving.apply(exports / export, side_by_side=True)
    assert serving.lookup([1, 2])[:, 0].tolist() == [int(export), 0]


def test_rows_are_taken_only_from_another_table_of_the_same_schema(on_servers):
    connection = on_servers(1)._connection
    table, wider, twin = (tf_ps.Table(name, dim) for name, dim in (("a", 2), ("b", 3), ("c", 2)))
    table.push([1], [[1, 1]])
    for source, error, problem in (
        (wider, ValueError, "another schema"),
        (table, ValueError, "from another table"),
        (twin, tf_ps.TableError, "cleared or loaded"),
    ):
        refs = {"table": table._placed.ref(0), "source": source._placed.ref(0)}
        with pytest.raises(error, match=problem):
            connection.call(0, "TakeRows", pb.TakeRowsRequest(**refs, replace=True))
    assert len(table) == 1
