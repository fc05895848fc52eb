"""Clients whose server is away."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import numpy as np
import pytest

import tf_ps
from tests.jobs import wait_until
from tests.servers import KEYS, ONES, Server, counting_table, cutting_proxy
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.storage.records import record_type
from tf_ps.table import transfer


def python(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, text=True, **pipes)


def read_until(stream, text):
    for line in stream:
        if text in line:
            return line
    raise AssertionError(f"The output ended without {text!r}.")


WORKER = """
    import select, sys, numpy as np, tf_ps
    with tf_ps.connect(sys.argv[1], timeout=200):
        table, random, shows = tf_ps.Table("t", 4), np.random.default_rng(int(sys.argv[2])), 0
        print("ready", flush=True)
        while not select.select([sys.stdin], [], [], 0.005)[0]:
            keys = random.integers(1, 5000, 500)
            table.push(keys, random.normal(size=(500, 4)))
            shows += len(keys)
            if random.random() < 0.2:
                table.lookup(keys)
    print(shows)
"""


@pytest.mark.slow
def test_four_workers_lose_no_show_to_lost_replies_cuts_pauses_and_kills(tmp_path):
    with ExitStack() as stack:
        flags = "--compact-after=200K", "--data-dir"
        servers = [stack.enter_context(Server(*flags, tmp_path / name)) for name in "ab"]
        cuts = [(threading.Event(), threading.Event()) for _ in servers]
        proxies = [
            stack.enter_context(cutting_proxy(server.address, *pair))
            for server, pair in zip(servers, cuts, strict=True)
        ]
        workers = [stack.enter_context(python(WORKER, ",".join(proxies), n)) for n in range(4)]
        for worker in workers:
            stack.callback(worker.kill)
            assert worker.stdout.readline() == "ready\n"
        stack.enter_context(tf_ps.connect([server.address for server in servers]))
        table = tf_ps.Table.attach("t")

        def progress():
            before = table.stats()["show"]
            wait_until(lambda: table.stats()["show"] > before + 5000)

        for server, pair in zip(servers, cuts, strict=True):
            for cut in pair * 5:
                cut.set()
                wait_until(lambda cut=cut: not cut.is_set())
                progress()
            server.process.send_signal(signal.SIGSTOP)
            resume = threading.Timer(1, server.process.send_signal, [signal.SIGCONT])
            resume.start()
            pair[0].set()
            resume.join()
            progress()
            server.restart()
            progress()
        sent = sum(int(worker.communicate("\n")[0]) for worker in workers)
        assert table.stats()["show"] == sent


@pytest.mark.slow
def test_a_connection_that_goes_silent_is_replaced_within_the_timeout(on_servers):
    cut = threading.Event()
    with (
        cutting_proxy(on_servers(1).addresses[0], cut, silently=True) as address,
        tf_ps.connect(address, timeout=15),
    ):
        table = counting_table()
        cut.set()
        table.push(KEYS, -ONES)
        assert (table.lookup(KEYS) == 1).all()
        assert not cut.is_set()


@pytest.mark.slow
def test_a_paused_server_stops_its_worker_after_a_few_pushes(caplog):
    with Server() as server, tf_ps.connect(server.address), ThreadPoolExecutor() as pool:
        table, queued = counting_table(), []
        server.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, server.process.pid, os.WSTOPPED | os.WNOWAIT)
        work = pool.submit(lambda: [queued.append(table.push(KEYS, -ONES)) for _ in range(100)])
        wait_until(lambda: f"Waiting for the table server at {server.address}" in caplog.text)
        assert len(queued) == 8
        server.process.send_signal(signal.SIGCONT)
        work.result()
        assert (table.lookup(KEYS) == 100).all()
        assert "answers again" in caplog.text


FIT = """
    model = {}
    model.compile("sgd", "mse")
    stall = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: epoch or pause())
    model.fit(np.arange(640).reshape(320, 2), np.ones(320), epochs=9, callbacks=[stall], verbose=0)
"""
WAITING = {
    "fit": FIT.format(
        "keras.Model(ids := keras.Input([2], dtype='int64'), "
        "tf_ps.layers.SparseEmbedding(table, 'sum')(ids)[:, :1])"
    ),
    "pipelined fit": FIT.format("tf_ps.models.WideDeep(table, pipeline=tf_ps.Pipeline(depth=2))"),
    "push": "pause(); [table.push(np.arange(99), np.ones((99, 3))) for _ in range(99)]",
    "shrink": "pause(); table.shrink()",
    "lookup": "table.lookup(np.arange(99)); pause(); table.lookup(np.arange(99))",
}


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        pytest.param("fit", signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param("pipelined fit", signal.SIGSTOP, marks=pytest.mark.slow),
        ("push", signal.SIGKILL),
        ("shrink", signal.SIGKILL),
        ("lookup", signal.SIGKILL),
        pytest.param("shrink", signal.SIGSTOP, marks=pytest.mark.slow),
    ],
)
def test_ctrl_c_ends_a_wait_that_would_last_an_hour(call, fault):
    prologue = f"""
        import signal, sys, numpy as np, tf_ps{", keras" * ("fit" in call)}
        signal.signal(signal.SIGINT, signal.default_int_handler)
        tf_ps.connect(sys.argv[1], timeout=3600)
        table = tf_ps.Table("t", 2, wide=True)
        def pause():
            print("ready", flush=True)
            input()
    """
    code = textwrap.dedent(prologue) + textwrap.dedent(WAITING[call])
    with Server() as one, Server() as other, python(code, f"{one.address},{other.address}") as job:
        try:
            read_until(job.stdout, "ready")
            other.process.send_signal(fault)
            os.waitid(os.P_PID, other.process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
            print(file=job.stdin, flush=True)
            assert other.address in read_until(job.stderr, "Waiting for the table server")
            job.send_signal(signal.SIGINT)
            status, said = job.wait(120), job.stderr.read()
            assert status == -signal.SIGINT, said
        finally:
            job.kill()


@pytest.mark.slow
def test_updates_outlast_a_ctrl_c_if_the_program_goes_on(tmp_path):
    code = """
        import signal, sys, numpy as np, tf_ps
        signal.signal(signal.SIGINT, signal.default_int_handler)
        tf_ps.connect(sys.argv[1], timeout=3600)
        table = tf_ps.Table("t", 1)
        print("ready", flush=True)
        input()
        table.push([1, 2], [[1], [1]])
        try:
            table.flush()
        except BaseException:
            print("interrupted", flush=True)
        input()
        print(len(table))
    """
    with Server("--data-dir", tmp_path) as server, python(code, server.address) as job:
        read_until(job.stdout, "ready")
        server.kill()
        print(file=job.stdin, flush=True)
        read_until(job.stderr, "Waiting for the table server")
        job.send_signal(signal.SIGINT)
        read_until(job.stdout, "interrupted")
        server.start()
        read_until(job.stderr, "answers again")
        assert job.communicate("\n")[0] == "2\n"


def test_the_environment_sets_the_timeout(monkeypatch):
    with Server() as server:
        server.kill()
        monkeypatch.setenv("TF_PS_TIMEOUT", "0.25")
        with pytest.raises(tf_ps.ServerUnavailableError, match=r"within 0\.25 s"):
            tf_ps.connect(server.address)
        monkeypatch.setenv("TF_PS_TIMEOUT", "5m")
        with pytest.raises(ValueError, match="TF_PS_TIMEOUT must be a number of seconds"):
            tf_ps.connect(server.address)


@pytest.mark.parametrize("count", [len, lambda table: table.stats()["rows"]], ids=["len", "stats"])
def test_counts_wait_for_the_end_of_a_load(cluster, count):
    table = counting_table(cluster=cluster)
    rows = np.zeros(100, record_type(table._settings, False))
    rows["key"] = KEYS
    with ThreadPoolExecutor() as pool:
        with transfer.replacing_rows(table._placed) as generation:
            counted = pool.submit(count, table)
            for row in np.split(rows, 50):
                transfer.write(table._placed, row, generation, pb.WriteRowsRequest.RESTORE, False)
            assert not wait([counted], 0.1).done
        assert counted.result() == 100
