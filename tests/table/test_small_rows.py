"""`precision="int8"` and `counts=False`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import tf_ps
from tests.servers import Server
from tests.support import everything, train_randomly
from tf_ps.storage.folder import Folder
from tf_ps.storage.saved_rows import SavedRows

KEYS = np.arange(1, 300)


@given(
    arrays(
        np.float32,
        st.sampled_from([1, 3, 16, 33]),
        elements=st.floats(-(2.0**120), 2.0**120, width=32),
    )
)
def test_int8_is_within_half_a_step_and_keeps_what_it_has_rounded(vector):
    table = tf_ps.Table("t", len(vector), precision="int8")
    table.assign([1], [vector])
    rounded, largest = table.lookup([1]), float(np.abs(vector).max())
    assert np.abs(rounded[0] - vector).max() <= 0.505 * largest / 127 + 1e-30
    table.assign([2], rounded)
    assert table.lookup([2]).tobytes() == rounded.tobytes()


def test_steps_far_below_int8s_resolution_add_up_without_bias():
    table, keys = (
        tf_ps.Table("t", 2, precision="int8", optimizer=tf_ps.optimizers.SGD(1)),
        np.arange(1, 4001),
    )
    table.assign(keys, np.tile([1.0, 0], (len(keys), 1)))
    for _ in range(200):
        table.push(keys, np.tile([1e-6, -1e-4], (len(keys), 1)))
    # A step of the grid is 0.008, and the means' standard errors are 5e-6 and 2e-4.
    assert table.lookup(keys).mean(0, np.float64).tolist() == [
        pytest.approx(1 - 2e-4, abs=2e-5),
        pytest.approx(0.02, abs=1e-3),
    ]


def test_a_key_reads_the_same_before_and_after_its_int8_row_is_made():
    table = tf_ps.Table("t", 16, precision="int8", initializer="normal")
    before = table.lookup(KEYS, training=True)
    table.push(KEYS, np.zeros((len(KEYS), 16)))
    assert before.any() and table.lookup(KEYS).tobytes() == before.tobytes()


def test_without_counts_the_weights_are_the_same_and_a_row_is_20_bytes_smaller():
    tables = [tf_ps.Table("t", 16, wide=True, precision="int8", counts=c) for c in (True, False)]
    for table in tables:
        train_randomly(table)
    assert tables[0].lookup(KEYS).tobytes() == tables[1].lookup(KEYS).tobytes()
    assert [table.stats()["row_bytes"] / len(table) for table in tables] == [68, 48]
    assert tables[1].stats()["show"] == 0 < tables[0].stats()["show"]


@pytest.mark.parametrize("counts", [True, False])
def test_the_bits_outlast_a_checkpoint_a_snapshot_a_journal_and_a_chain_of_deltas(tmp_path, counts):
    options = dict(
        wide=True,
        precision="int8",
        counts=counts,
        optimizer=tf_ps.optimizers.Adam(0.05, dense_decay=0.5),
        admission=tf_ps.admission.Probability(0.6),
        retention=tf_ps.Retention(max_unseen_days=1),
    )
    twin = tf_ps.Table("t", 7, **options)
    with (
        Server(f"--data-dir={tmp_path / 'data'}") as server,
        tf_ps.connect(server.address) as cluster,
    ):
        table = tf_ps.Table("t", 7, **options)
        for day in range(4):
            for each, folder in ((table, tmp_path), (twin, tmp_path / "twin")):
                train_randomly(each, steps=2, seed=day)
                each.shrink()
                (each.save_delta if day else each.save_base)(folder / str(day))
            [
                lambda: table.save(tmp_path / "saved") or table.load(tmp_path / "saved"),
                cluster.purge,
            ][day % 2]()
            server.restart() if day == 2 else None
        assert everything(table) == everything(twin)
    served = tf_ps.Table.open(tmp_path / "0")
    for day in range(1, 4):
        served.apply(tmp_path / str(day))
    assert served.lookup(KEYS).tobytes() == twin.lookup(KEYS).tobytes()


def test_without_counts_whatever_needs_them_is_refused(cluster, tmp_path):
    table = tf_ps.Table("t", 2, counts=False)
    for work in (
        lambda: tf_ps.Table("u", 2, counts=False, admission=tf_ps.admission.Count(2)),
        lambda: setattr(table, "admission", tf_ps.admission.ScoreThreshold(1)),
        lambda: setattr(table, "retention", tf_ps.Retention(min_score=1)),
        lambda: setattr(table, "retention", tf_ps.Retention(decay=0.9)),
        lambda: table.top(1),
        lambda: table.save_hot(tmp_path, 1),
        lambda: table.save_base(tmp_path, min_score=1),
        lambda: table.save_delta(tmp_path, min_delta_score=1),
        lambda: tf_ps.layers.SparseEmbedding(table, cvm=True),
    ):
        with pytest.raises(ValueError, match="counts=False"):
            work()
    with pytest.raises(Exception, match="counts=False"):
        tf_ps.ops.pull(table, [1], counts=True)
    tf_ps.Table("counted", 2).save(tmp_path)
    with pytest.raises(ValueError, match="counts is True, not False"):
        table.load(tmp_path)
    table.load(tmp_path, weights_only=True)
    table.save(tmp_path / "uncounted")
    with pytest.raises(ValueError, match="counts=False"):
        SavedRows(Folder(tmp_path / "uncounted", None)).top(1)
