"""--max-memory and budgets mean what they say."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

import tf_ps
from tests.jobs import wait_until
from tests.servers import Server, counting_table
from tf_ps.admission import Count, Probability, ScoreThreshold

MIB = 1 << 20


def push(table, keys, **counts):
    table.push(keys, np.ones((len(keys), table.wide + table.dim), np.float32), **counts)
    table.flush()


def fill_up(table, step=20_000, first=1):
    with pytest.raises(tf_ps.TableError, match="--max-memory"):
        for start in range(first, first + 1000 * step, step):
            push(table, np.arange(start, start + step), show=2)


def resident(server, measure="RssAnon"):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{measure}:\s+(\d+)", status)[1]) << 10


@contextmanager
def limited(*limits):
    with ExitStack() as stack:
        servers = [stack.enter_context(Server(f"--max-memory={limit}")) for limit in limits]
        with tf_ps.connect([server.address for server in servers]):
            yield servers[0]


@pytest.mark.parametrize("survivors", [0, 10], ids=["all go", "a tenth stays"])
def test_the_memory_of_evicted_rows_goes_back_to_the_machine(survivors):
    with limited("96M") as server:
        push(counting_table("warm"), np.arange(1, 20_000))
        idle, tables = resident(server), []
        for name in "abc":
            tables.append(table := tf_ps.Table(name, 16, retention=tf_ps.Retention(min_score=1)))
            fill_up(table, step=5000)  # the allocator keeps the buffers of large requests
            assert sum(each.stats()["allocated_bytes"] for each in tables) > 80 * MIB
            assert resident(server) < idle + (96 + 24) * MIB
            if survivors:
                push(table, np.arange(1, len(table), survivors), show=100)
            table.shrink()
            stats = table.stats()
            assert stats["allocated_bytes"] <= 1.5 * stats["row_bytes"]
        held = sum(table.stats()["allocated_bytes"] for table in tables)
        wait_until(lambda: resident(server) < idle + held + 24 * MIB)


def test_a_recovery_needs_no_more_memory_than_the_changes_that_it_repeats(tmp_path):
    flags = f"--data-dir={tmp_path}", "--compact-after=1T", "--max-memory=96M"
    with Server(*flags) as server, tf_ps.connect(server.address):
        for name in "abc":
            fill_up(table := tf_ps.Table(name, 16, retention=tf_ps.Retention(min_score=1)))
            table.shrink()
        peak = resident(server, "VmHWM")
        server.restart()
        assert resident(server, "VmHWM") < peak + 24 * MIB


def test_many_small_tables_take_little_more_than_their_rows_and_are_all_counted():
    with limited("32M") as server:
        push(counting_table("warm"), np.arange(1, 5000))
        idle, tables = resident(server), []
        with pytest.raises(tf_ps.TableError, match="--max-memory"):
            for number in range(100):
                tables.append(tf_ps.Table(f"t{number}", 16))
                push(tables[-1], np.arange(1, 5000))
        assert sum(table.stats()["row_bytes"] for table in tables) > 32 * MIB / 1.5
        assert resident(server) < idle + (32 + 8) * MIB


def test_clients_that_fill_a_server_at_once_stay_within_its_limit_together():
    with limited("64M") as server, ExitStack() as stack:
        clusters = [stack.enter_context(tf_ps.connect(server.address)) for _ in range(4)]
        tables = [tf_ps.Table("t", 16, cluster=cluster) for cluster in clusters]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(fill_up, tables, [30_000] * 4, [1 + (n << 32) for n in range(4)]))
        # The kernel's huge pages round it up.
        assert 54 * MIB < tables[0].stats()["allocated_bytes"] <= (64 + 2) * MIB


def test_deletions_that_serving_has_yet_to_hear_of_are_counted(tmp_path):
    table = counting_table(retention=tf_ps.Retention(max_unseen_days=0))
    push(table, np.arange(1, 100_001))
    table.save_base(tmp_path / "base")
    table.shrink()
    assert table.stats()["allocated_bytes"] >= 800_000
    table.save_delta(tmp_path / "delta")
    assert table.stats()["allocated_bytes"] == 0


@pytest.mark.parametrize("admission", [Count(100), ScoreThreshold(10), Probability(0.9)], ids=repr)
def test_at_the_limit_known_keys_train_on_whatever_their_stage(admission):
    with limited("2M"):
        table = tf_ps.Table("t", 16, wide=True, admission=admission)
        fill_up(table, step=1000)
        known, before = table.rows()["key"].to_numpy(), table.stats()
        push(table, known)
        assert table.stats()["show"] == before["show"] + len(known)
        if not isinstance(admission, Probability):
            with pytest.raises(tf_ps.TableError, match="no room for more rows or vectors"):
                push(table, known, show=1000)


@pytest.mark.parametrize(
    ("limits", "keys"),
    [(["16M"], 300_000), (["1M", "1G"], 40_000), (["100K", "100K"], 40_000)],
    ids=["a large batch", "one of two servers", "both servers"],
)
def test_a_refused_change_says_how_much_of_it_was_made(limits, keys):
    with limited(*limits):
        table, keys = tf_ps.Table("t", 16), np.arange(1, keys + 1)
        with pytest.raises(tf_ps.TableError, match="--max-memory") as refusal:
            push(table, keys)
        said = f"in part, to {len(table)} of its {len(keys)} keys." if len(table) else "No row was"
        assert said in str(refusal.value)
        assert (len(table) == 0) == (limits[0] == "100K")

        table.clear()
        with pytest.raises(tf_ps.TableError, match="--max-memory") as refusal:
            table.assign(keys, np.ones((len(keys), 16)))
        assert (f"in part: {len(table)} rows" in str(refusal.value)) == (len(table) > 0)


@pytest.mark.parametrize("servers", [0, 3])
def test_loading_and_applying_evict_nothing(on_servers, servers, tmp_path):
    source = counting_table(cluster=tf_ps.embedded())
    push(source, np.arange(1, 1001))
    source.save(tmp_path / "checkpoint")
    source.save_base(tmp_path / "base")
    push(source, np.arange(1001, 2001))
    source.save_delta(tmp_path / "delta")

    budget = tf_ps.Retention(max_bytes=source.stats()["row_bytes"] // 4)
    table = counting_table(retention=budget, cluster=on_servers(servers))
    table.load(tmp_path / "checkpoint")
    table.score = tf_ps.Score(click=2)
    assert len(table) == 1000
    for side_by_side in (False, True):
        table.apply(tmp_path / "base", side_by_side=side_by_side)
        assert len(table) == 1000
        table.apply(tmp_path / "delta")
        assert (len(table), table.stats()["evicted_for_memory"]) == (2000, 0)


def test_a_small_tables_evictions_do_not_rewrite_the_large_ones(tmp_path):
    flags = f"--data-dir={tmp_path}", "--compact-after=1M"
    with Server(*flags) as server, tf_ps.connect(server.address):
        push(tf_ps.Table("large", 16), np.arange(1, 200_000))
        small = tf_ps.Table("small", 16, retention=tf_ps.Retention(max_bytes=100_000))
        for step in range(100):
            push(small, np.arange(200) + 200 * step + 1)
        assert small.stats()["evicted_for_memory"] > 15_000
    assert len(server.events("snapshot")) <= 1


def test_a_key_that_repeats_more_often_than_a_float_counts():
    table, times = counting_table(), 2**24 + 1000
    table.push(np.full(times, 7), np.zeros((times, 1), np.float32), click=1)
    assert (table.stats()["show"], table.stats()["click"]) == (times, times)
