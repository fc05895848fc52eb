import numpy as np
import pytest

import tf_ps
from tests.support import column
from tf_ps.admission import Count, Probability, ScoreThreshold


def table_with(**policy):
    return tf_ps.Table("t", 16, wide=True, initializer="ones", **policy)


def show(table, keys, times=1, click=0):
    table.push(keys, np.full((len(keys), 17), 0.01), show=times, click=click)


def test_a_counted_key_reads_as_zeros_and_takes_no_room_for_a_vector(cluster):
    table = table_with(admission=Count(3))
    show(table, [1, 1, 2, 2, 2])
    assert table.lookup([1, 2, 3], training=True).any(1).tolist() == [False, True, False]
    stats = table.stats()
    assert (stats["rows"], stats["full_rows"], stats["row_bytes"]) == (2, 1, 44 + 112)


def test_probability_is_that_of_admission_for_each_show():
    keys = np.arange(1, 40_001)
    once, thrice, repeated = (table_with(admission=Probability(0.2)) for _ in range(3))
    show(once, keys)
    show(thrice, keys, times=3)
    for _ in range(3):
        show(repeated, keys)
    shares = [len(table) / len(keys) for table in (once, thrice, repeated)]
    assert shares == pytest.approx([0.2, 1 - 0.8**3, 1 - 0.8**3], abs=0.01)


def test_a_vector_comes_at_exactly_100_shows_or_10_clicks():
    table = table_with(admission=ScoreThreshold(10))
    for _ in range(99):
        show(table, [1])
    show(table, [2], times=9, click=9)
    assert table.stats()["full_rows"] == 0
    show(table, [1, 2], click=[0, 1])
    assert (table.lookup([1, 2])[:, 1:] == 1).all()


def test_shrink_evicts_nothing_by_default(cluster):
    table = table_with()
    show(table, [1], times=0)
    assert [table.shrink() for _ in range(3)] == [0, 0, 0]
    assert column(table, "unseen_days") == {1: 3}


def test_a_key_evicted_between_its_pull_and_its_push_starts_afresh(cluster):
    table = table_with(retention=tf_ps.Retention(max_unseen_days=0))
    show(table, [1], times=5)
    table.lookup([1], training=True)
    assert table.shrink() == 1
    show(table, [1])
    assert column(table, "show") == {1: 1}


@pytest.mark.parametrize("rows", [200, 200_000])
def test_a_budget_evicts_the_lowest_scores_and_says_so(cluster, rows, caplog):
    budget = rows * 112
    table = table_with(retention=tf_ps.Retention(max_bytes=budget))
    valued = np.arange(1, rows // 4)
    show(table, valued, times=50)
    for day in range(1, 13):
        show(table, np.arange(rows // 2) + day * rows)
        assert table.stats()["row_bytes"] <= budget
    stats = table.stats()
    assert len(table.rows(valued)) == len(valued)
    assert stats["rows"] > 0.8 * rows
    assert stats["rows"] + stats["evicted_for_memory"] == len(valued) + 6 * rows
    assert cluster.addresses or "reached its memory budget" in caplog.text


def test_the_memory_of_evicted_rows_is_used_again():
    table = table_with(retention=tf_ps.Retention(max_unseen_days=1), admission=Count(2))
    allocated = []
    for day in range(1, 13):
        for _ in range(2):
            show(table, np.arange(100_000) + day * 10**6)
        table.shrink()
        allocated.append(table.stats()["allocated_bytes"])
    assert allocated[-1] <= 1.05 * allocated[2]


def test_lowering_the_budget_takes_effect_at_once(cluster):
    table = table_with()
    keys = np.arange(1, 1001)
    show(table, keys, times=keys)
    table.retention = tf_ps.Retention(max_bytes=112 * 500)
    assert 400 < len(table) <= 500
    assert min(column(table, "show")) > 450
