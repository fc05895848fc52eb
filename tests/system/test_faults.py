"""Servers that are down, paused, restarted or misordered, and connections that break."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tf_ps
from tests.servers import KEYS, ONES, Server, counting_table, cutting_proxy
from tests.support import run_cli
from tf_ps.client.processes import ServerProcesses


@pytest.mark.slow
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_paused_server_is_named_and_its_lost_push_is_raised(fault):
    with Server() as server, tf_ps.connect(server.address, timeout=1):
        process, address = server.process, server.address
        table = counting_table()
        process.send_signal(fault)
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        table.push(KEYS, ONES)
        with pytest.raises(tf_ps.ServerUnavailableError, match=f"queued update.*{address}"):
            table.flush()
        for call in (
            lambda: table.lookup(KEYS),
            table.shrink,
            lambda: tf_ps.connect(address, timeout=1),
        ):
            with pytest.raises(tf_ps.ServerUnavailableError, match=address):
                call()
        if fault == signal.SIGSTOP:
            process.send_signal(signal.SIGCONT)
            table.push([500], [[-1]])
            assert table.lookup([500]) == 1


def test_nobody_reads_zeros_from_a_server_that_restarted_empty():
    with Server() as one, Server() as other, tf_ps.connect([one.address, other.address]):
        first, second, process = one.address, other.address, other.process
        table = counting_table()
        process.terminate()
        assert process.wait(20) == 0
        with Server(address=second):
            for call in (lambda: table.lookup(KEYS), lambda: len(table), counting_table):
                with pytest.raises(tf_ps.TableError, match=f"{second}.*restarted"):
                    call()
            with pytest.raises(tf_ps.TableError, match=f"{second} is fresh"):
                tf_ps.connect([first, second])


def test_servers_in_another_order_or_cluster_are_refused(on_servers):
    (a, b), (other,) = on_servers(2).addresses, on_servers(1).addresses
    for servers, message in (
        ([b, a], "is number 1 of 2"),
        ([a], "0 of 1"),
        ([a, other], "another cluster"),
    ):
        with pytest.raises(tf_ps.TableError, match=message):
            tf_ps.connect(servers)
    for servers, message in (([a, a], "twice"), ("localhost", "HOST:PORT"), ("", "at least one")):
        with pytest.raises(ValueError, match=message):
            tf_ps.connect(servers)


def test_workers_that_start_together_agree_on_cluster_and_table_and_lose_nothing():
    processes, start = ServerProcesses(3), threading.Barrier(6)

    def work(_):
        start.wait()
        with tf_ps.connect(processes.addresses) as cluster:
            table = tf_ps.Table("t", 1, cluster=cluster)
            for _ in range(20):
                table.push(KEYS, ONES)

    try:
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(work, range(6)))
        with tf_ps.connect(processes.addresses):
            assert tf_ps.Table.attach("t").stats()["show"] == 6 * 20 * len(KEYS)
    finally:
        processes.stop()


def test_pushes_whose_replies_are_lost_are_applied_exactly_once(on_servers):
    cut = threading.Event()
    with cutting_proxy(on_servers(1).addresses[0], cut) as address, tf_ps.connect(address):
        table = counting_table()
        for step in range(1, 9):
            cut.set()
            for _ in range(3):
                table.push(KEYS, -ONES)
            assert (table.lookup(KEYS) == 3 * step).all()
            assert not cut.is_set()


def test_a_busy_port_and_an_open_address_are_refused():
    with Server() as server:
        for listen in (server.address, server.address.replace("127.0.0.1", "localhost")):
            done = run_cli("server", "--listen", listen, check=False)
            assert done.returncode == 1
            assert "port is in use" in done.stderr
    done = run_cli("server", "--listen", "0.0.0.0:0", check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "--insecure" in done.stderr
