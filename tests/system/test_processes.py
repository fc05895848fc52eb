"""Nothing outlives a job, and nothing hangs."""

import os
import time
from pathlib import Path

import pytest

from tests.support import run_python


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    ("ending", "status"),
    [("pass", 0), ("cluster.close()", 0), ("raise KeyError", 1), ("os.kill(os.getpid(), 9)", -9)],
)
def test_local_servers_end_with_their_script(ending, status):
    code = f"""
        import os, tf_ps
        cluster = tf_ps.local_cluster(2)
        print(*cluster.pids, flush=True)
        tf_ps.Table("t", 1).push(range(5000), [[1]] * 5000)
        {ending}
    """
    done = run_python(code, check=False)
    assert done.returncode == status
    pids, deadline = done.stdout.split(), time.monotonic() + 30
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert [is_running(pid) for pid in pids] == [False, False]


def test_queued_pushes_are_delivered_at_exit_and_the_environment_names_the_servers(on_servers):
    import tf_ps

    servers = ",".join(on_servers(2).addresses)
    code = """
        import numpy as np, tf_ps
        table = tf_ps.Table("t", 64)
        for _ in range(20):
            table.push(np.arange(1, 20_001), np.ones((20_000, 64)))
    """
    run_python(code, env={**os.environ, "TF_PS_SERVERS": servers})
    assert tf_ps.Table.attach("t").stats()["show"] == 400_000


def test_children_work_after_grpc_was_used():
    done = run_python("""
        import multiprocessing, os, subprocess, sys, numpy as np, tf_ps
        here = tf_ps.Table("here", 1)
        with tf_ps.local_cluster(1):
            there = tf_ps.Table("there", 1)
            for table in (here, there):
                table.push(np.arange(1, 50_001), np.ones((50_000, 1)))

            def child():
                here.push(np.arange(1, 60_001), np.ones((60_000, 1)))
                print(len(here))
                try:
                    there.lookup([1])
                except tf_ps.TableError as error:
                    print("spawn" in str(error))

            process = multiprocessing.get_context("fork").Process(target=child)
            process.start()
            process.join()
            if os.fork() == 0:
                sys.exit()
            print(process.exitcode, os.wait()[1], subprocess.call(["true"]), len(there))
    """)
    assert done.stdout.split() == ["60000", "True", "0", "0", "0", "50000"]


def test_tables_servers_and_help_need_no_tensorflow():
    run_python("""
        import sys, tf_ps, tf_ps.cli.main
        assert not {"numpy", "grpc", "pyarrow"} & set(sys.modules)
        import tf_ps.server.serve
        with tf_ps.local_cluster(1) as cluster:
            assert len(tf_ps.Table("t", 1, optimizer="adam")) == 0
            assert "tensorflow" not in open(f"/proc/{cluster.pids[0]}/maps").read()
        assert not {"tensorflow", "keras"} & set(sys.modules)
    """)


@pytest.mark.slow
def test_a_script_ends_when_its_server_dies_during_fit():
    code = """
        import os, keras, numpy as np, tf_ps
        cluster = tf_ps.local_cluster(1, timeout=2)
        print(cluster.addresses[0])
        model = tf_ps.models.WideDeep(tf_ps.Table("t", 2, wide=True), tower=[])
        model.compile("sgd", "bce")
        kill = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: os.kill(cluster.pids[0], 9))
        model.fit(np.ones((64, 2), int), np.ones((64, 1)), epochs=2, callbacks=[kill], verbose=0)
    """
    done = run_python(code, check=False)
    assert done.returncode == 1
    assert f"server at {done.stdout.strip()} did not answer" in done.stderr


@pytest.mark.slow
def test_a_strategy_of_several_processes_refuses_an_embedded_table():
    done = run_python(
        """
        import tensorflow as tf, tf_ps
        workers = tf.train.ClusterSpec({"worker": ["127.0.0.1:1", "127.0.0.1:2"]})

        class TwoWorkers(tf.distribute.OneDeviceStrategy):
            cluster_resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(workers)

        with TwoWorkers("/CPU:0").scope():
            tf_ps.ops.pull(tf_ps.Table("t", 1), [1])
        """,
        check=False,
    )
    assert "Table 't' is embedded" in done.stderr


def test_a_process_that_can_start_no_thread_does_the_work_itself():
    code = """
        import ctypes, threading
        import numpy as np, tf_ps

        table = tf_ps.Table("t", 1, optimizer=tf_ps.optimizers.SGD(1.0), initializer="zeros")
        libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(256)
        libc.pthread_attr_init(attributes)
        libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(1 << 60))
        assert libc.pthread_setattr_default_np(attributes) == 0
        try:
            threading.Thread().start()
        except RuntimeError:
            keys = np.arange(1, 50_001)
            for _ in range(3):
                table.push(keys, -np.ones((50_000, 1)))
            print(table.lookup(keys).mean(), table.shrink())
    """
    assert run_python(code, env={**os.environ, "TF_PS_THREADS": "4"}).stdout == "3.0 0\n"


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="a helper needs a second core")
@pytest.mark.parametrize("threads", [2, 3])
def test_a_helper_keeps_off_its_callers_core_if_there_is_one_for_each(threads):
    code = """
        import os, threading, time
        from pathlib import Path

        cores = set(sorted(os.sched_getaffinity(0))[:2])
        os.sched_setaffinity(0, cores)
        import numpy as np, tf_ps

        table, keys = tf_ps.Table("t", 1), np.arange(1, 50_001)
        for _ in range(3):
            table.lookup(keys)  # starts the helpers
            time.sleep(0.1)

        def call_from(core):
            os.sched_setaffinity(0, {core})
            for _ in range(5):  # only a sleeping helper is moved
                time.sleep(0.05)
                table.lookup(keys)

        for core in cores:
            caller = threading.Thread(target=call_from, args=[core])
            caller.start()
            caller.join()
            for task in Path("/proc/self/task").iterdir():
                if int(task.name) != caller.native_id and "helper" in (task / "comm").read_text():
                    allowed = os.sched_getaffinity(int(task.name))
                    print(len(allowed), core in allowed)
    """
    found = run_python(code, env={**os.environ, "TF_PS_THREADS": str(threads)}).stdout
    assert set(found.splitlines()) == {"1 False" if threads == 2 else "2 True"}
