"""What the error of a failed push says about the rows."""

import os
import resource
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import tf_ps
from tests.jobs import wait_until
from tests.servers import Server, counting_table, cutting_proxy
from tests.system.test_bundles import add_one, counting_tables
from tests.system.test_data_connections import on_a_data_connection, peer_of

OLD, NEW = "old-5f1c09a7e3", "new-77b2d0c4a1"
KEYS = np.arange(1, 2501)  # too many to linger, and few enough for the caller to write at once
IN_DOUBT = "may have reached more"

singly_and_bundled = pytest.mark.parametrize("count", [1, 2])


def check_each_says(tables, words):
    for table in tables:
        with pytest.raises(tf_ps.TableError, match=f"needs a valid token.*{words}"):
            table.flush()


@singly_and_bundled
def test_a_push_that_a_restarted_server_refuses_may_have_been_applied_before(tmp_path, count):
    (tokens := tmp_path / "tokens").write_text(OLD)
    cut = threading.Event()
    with (
        Server(f"--token-file={tokens}", f"--data-dir={tmp_path}/data") as server,
        cutting_proxy(server.address, cut, silently=True) as address,
        tf_ps.connect(address, token=OLD, timeout=120),
    ):
        tables = counting_tables(count)
        with tf_ps.connect(server.address, token=OLD):
            watched = tf_ps.Table.attach(tables[-1].name)
            cut.set()
            add_one(tables, KEYS)
            wait_until(lambda: watched.lookup(KEYS).all())
        tokens.write_text(NEW)
        server.restart()
        check_each_says(tables, IN_DOUBT)
        with tf_ps.connect(server.address, token=NEW):
            assert (tf_ps.Table.attach(tables[0].name).lookup(KEYS) == 1).all()


@singly_and_bundled
@pytest.mark.parametrize("was_sent", [True, False])
def test_a_refusal_proves_nothing_once_a_data_connection_has_lost_the_push(count, was_sent):
    with (
        Server(environment={"TF_PS_TOKEN": OLD}) as server,
        tf_ps.connect(server.address, token=OLD),
    ):
        tables = counting_tables(count)
        peer = peer_of(on_a_data_connection(tables[0]))
        peer._metadata["authorization"] = f"Bearer {NEW}"
        server.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, server.process.pid, os.WSTOPPED | os.WNOWAIT)
        if was_sent:
            add_one(tables, KEYS)
        peer.data_connection.drop()
        wait_until(lambda: not peer.data_connection.is_open)
        if not was_sent:
            add_one(tables, KEYS)
        server.process.send_signal(signal.SIGCONT)
        check_each_says(tables, IN_DOUBT if was_sent else "No row was changed")


@pytest.mark.parametrize(("token", "cause"), [(OLD, "no memory is left"), (NEW, "a valid token")])
def test_a_push_that_runs_out_of_memory_half_way_is_in_doubt_however_its_retry_ends(token, cause):
    with (
        Server(environment={"TF_PS_TOKEN": OLD}) as server,
        tf_ps.connect(server.address, token=OLD),
    ):
        table = on_a_data_connection(counting_table())
        add_one([table], KEYS)
        table.flush()
        peer_of(table)._metadata["authorization"] = f"Bearer {token}"
        pages = int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[0])
        limit = pages * resource.getpagesize() + 2**25
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, (limit, limit))
        with pytest.raises(tf_ps.TableError, match=f"{cause}.*{IN_DOUBT}"):
            for step in range(1, 10_000):
                add_one([table], KEYS + step * len(KEYS))
                table.flush()
