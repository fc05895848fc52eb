import os

import tf_ps
from tf_ps.table import snapshots


def test_only_saves_that_outlive_the_process_are_synced(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(fsync(descriptor)))
    table = tf_ps.Table("t", 2, cluster=tf_ps.embedded())
    table.assign([7], [[1, 2]])
    blob, temporary = snapshots.pack(table, ""), snapshots.Temporary(table)
    assert not synced
    table.save(tmp_path)
    assert synced
    table.clear()
    snapshots.unpack(table, blob)
    assert table.lookup([7]).tolist() == [[1, 2]]
    table.clear()
    snapshots.restore(table, temporary.path)
    assert table.lookup([7]).tolist() == [[1, 2]]
