"""A server returns under its name on another address, as a rescheduled pod does.

Each case runs in namespaces of its own, where the machine's name server is the one below.
"""

import gc
import os
import socket
import struct
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import tf_ps
from tests import jobs
from tests.servers import KEYS, ONES, Server, counting_table
from tests.support import SOAK

pytestmark = pytest.mark.slow

NAME, OLD, NEW, PORT = "ps0.test", "127.0.0.2", "127.0.0.3", 7000


class NameServer:
    """Answers for NAME with `ip`, or that there is no such name."""

    def __init__(self):
        self.ip, self.lookups = OLD, 0
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 53))
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        while True:
            query, asker = self._socket.recvfrom(512)
            end = query.index(b"\0", 12) + 5
            ip, wants_ipv4, answer = self.ip, query[end - 4 : end - 2] == b"\0\1", b""
            self.lookups += wants_ipv4
            if ip and wants_ipv4:
                answer = b"\xc0\x0c" + struct.pack("!HHIH", 1, 1, 0, 4) + socket.inet_aton(ip)
            header = struct.pack("!5H", 0x8180 if ip else 0x8183, 1, bool(answer), 0, 0)
            self._socket.sendto(query[:2] + header + query[12:end] + answer, asker)


@contextmanager
def a_move(timeout):
    """Yields the name server, a table with a data connection, and the old and the new server."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "resolv.conf").write_text("nameserver 127.0.0.1\n")
        subprocess.run(["mount", "--bind", f"{folder}/resolv.conf", "/etc/resolv.conf"], check=True)
        names = NameServer()
        flags = f"--data-dir={folder}/data", f"--parent-pid={os.getpid()}"
        old, new = (Server(*flags, address=f"{ip}:{PORT}") for ip in (OLD, NEW))
        with old, tf_ps.connect(f"{NAME}:{PORT}", timeout=timeout):
            table = counting_table()
            table.push(KEYS, ONES)
            await_data_connection(table)
            yield names, table, old, new
        new.kill()


def await_data_connection(table):
    (peer,) = table.cluster._connection._peers
    jobs.wait_until(lambda: (table.lookup(KEYS) == -1).all() and peer.data_connection.is_open, 30)


def read_while(table, move):
    moving = threading.Thread(target=move)
    moving.start()
    assert (table.lookup(KEYS) == -1).all()
    moving.join()
    await_data_connection(table)


def the_name_changes():
    with a_move(timeout=20) as (names, table, old, new):
        old.kill()
        read_while(table, lambda: (new.start(), setattr(names, "ip", NEW)))


def the_name_is_unknown_for_longer_than_the_timeout():
    with a_move(timeout=3) as (names, table, old, new):
        names.ip = None
        old.kill()
        gc.disable()  # channels that were replaced must go without it
        descriptors, until = len(os.listdir("/proc/self/fd")), time.monotonic() + 17
        while time.monotonic() < until:  # by then gRPC itself waits 10 s between look-ups
            with pytest.raises(tf_ps.ServerUnavailableError):
                table.lookup(KEYS)
        assert names.lookups < 50 and len(os.listdir("/proc/self/fd")) < descriptors + 5
        new.start()
        names.ip = NEW
        await_data_connection(table)


def the_old_address_falls_silent():
    with a_move(timeout=20) as (names, table, old, new):
        old.kill()
        # A listener that never answers stands for a host that drops packets.
        with socket.create_server((OLD, PORT)):
            read_while(table, lambda: (new.start(), time.sleep(4), setattr(names, "ip", NEW)))


def the_name_is_stale_when_the_data_connection_is_dialled():
    with a_move(timeout=20) as (names, table, old, new):
        old.kill()
        new.start()
        names.ip = NEW
        table.stats()
        names.ip = OLD
        asked = names.lookups
        jobs.wait_until(lambda: table.lookup(KEYS).size and names.lookups > asked)
        names.ip = NEW
        await_data_connection(table)


@pytest.mark.parametrize(
    "case",
    [
        the_name_changes,
        pytest.param(the_name_is_unknown_for_longer_than_the_timeout, marks=SOAK),
        the_old_address_falls_silent,
        the_name_is_stale_when_the_data_connection_is_dialled,
    ],
)
def test_a_moved_server_is_found_by_grpc_and_gets_its_data_connection_back(case):
    if not jobs.own_network():
        pytest.skip("the name server needs a network namespace")
    done = jobs.run(["unshare", "--mount", *jobs.command_for(case)])
    assert "--line-port" not in done.stderr
