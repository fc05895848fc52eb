"""Pulls and pushes on the data connection beside gRPC."""

import hashlib
import os
import shutil
import signal
import socket
import ssl
import struct
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import numpy as np
import pytest

import tf_ps
from tests.jobs import wait_until
from tests.server.raw import ask, push_request
from tests.servers import KEYS, ONES, Server, certify, counting_table, cutting_proxy
from tests.support import everything, run_cli, train_randomly
from tf_ps.protos import tf_ps_pb2 as pb

HEADER = struct.Struct("<QII")
PULL, PUSH, ANSWER, DECLINED = 1, 2, 3, 4


def peer_of(table):
    return table._placed.connection._peers[0]


def on_a_data_connection(table):
    wait_until(lambda: (table.lookup([1]), peer_of(table).data_connection.is_open)[1])
    return table


@pytest.fixture
def grpc_calls(monkeypatch):
    """`grpc_calls(table)` is a list that grows by each method that then goes through gRPC."""

    def watch(table):
        peer, methods = peer_of(table), []
        attempt = peer._attempt
        monkeypatch.setattr(peer.waits, "_patience_with_connection", 600)  # on a slow machine too
        monkeypatch.setattr(peer, "_attempt", lambda m, *a: (methods.append(m), attempt(m, *a))[1])
        return methods

    return watch


class RawConnection:
    """Written from protos/tf_ps.proto alone."""

    def __init__(self, address, token=None, key=None):
        call = ask(address, "OpenLine", b"", token and {"authorization": f"Bearer {token}"})
        offer = pb.LineOffer.FromString(call.result())
        self.socket = socket.create_connection(("127.0.0.1", offer.port), 60)
        self.file = self.socket.makefile("rb")
        assert self.file.read(16) == offer.greeting
        self.socket.sendall(key or offer.key)

    def send(self, number, kind, request):
        body = request if isinstance(request, bytes) else request.SerializeToString()
        self.socket.sendall(HEADER.pack(number, kind, len(body)) + body)

    def receive(self):
        number, kind, size = HEADER.unpack(self.file.read(HEADER.size))
        return number, kind, self.file.read(size)

    def is_closed(self):
        try:
            return self.file.read(1) == b""
        except ConnectionResetError:
            return True

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()


def pull_request(table, keys=(1,), **fields):
    return pb.PullRequest(table_id=table._placed.id, keys=np.uint64(keys).tobytes(), **fields)


@pytest.mark.slow
def test_a_data_connection_carries_every_request_and_gives_the_bits_of_grpc(on_servers, grpc_calls):
    def train(table):
        train_randomly(table, steps=3)
        train_randomly(
            table, steps=2, keys=400_000
        )  # in pieces, each larger than a socket's buffer
        return table.lookup(np.arange(200_000)).tobytes()

    table = on_a_data_connection(tf_ps.Table("t", 16, cluster=on_servers(1)))
    calls = grpc_calls(table)
    rows = train(table)
    assert calls == []
    with Server("--line-port=off") as server, tf_ps.connect(server.address):
        twin = tf_ps.Table("t", 16)
        assert (train(twin), everything(twin)) == (rows, everything(table))
        assert not peer_of(twin).data_connection.is_open


def test_what_a_data_connection_declines_gets_its_error_and_the_data_connection_goes_on(on_servers):
    cluster = on_servers(1)
    table, other = on_a_data_connection(counting_table()), counting_table("other")
    ask(cluster.addresses[0], "Reset", pb.ResetRequest(table=table._placed.ref(0), epoch=5))
    table.push(KEYS, ONES)
    with pytest.raises(tf_ps.TableError, match="a queued update of table 't' failed"):
        table.flush()
    ask(cluster.addresses[0], "DropTable", other._placed.ref(0))
    with pytest.raises(tf_ps.TableError, match="'other' is unknown here"):
        other.lookup(KEYS)
    table.push(KEYS, -ONES)
    assert (table.lookup(KEYS) == 1).all()
    assert peer_of(table).data_connection.is_open


def test_pushes_are_applied_once_however_often_the_data_connection_is_dropped(
    on_servers, monkeypatch
):
    monkeypatch.setattr("tf_ps.client.data_connection._SHORT_PAUSE", 0)
    table = on_a_data_connection(counting_table(cluster=on_servers(1)))
    connection, keys, enough = (
        peer_of(table).data_connection,
        np.arange(1, 50_001),
        threading.Event(),
    )

    def push():
        pushes = 0
        while not enough.is_set():
            for _ in range(5):
                table.push(keys, -np.ones((len(keys), 1)))
            pushes += 5
            assert (table.lookup(keys) == pushes).all()

    with ThreadPoolExecutor() as pool:
        work = pool.submit(push)
        try:
            for _ in range(30):
                wait_until(lambda: connection.longest_wait or work.done())
                connection.drop()
        finally:
            enough.set()
        work.result()


@pytest.mark.slow
def test_a_frozen_server_times_out_and_a_thawed_one_gets_its_data_connection_back():
    with Server() as server, tf_ps.connect(server.address, timeout=4):
        table = on_a_data_connection(counting_table())
        server.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, server.process.pid, os.WSTOPPED | os.WNOWAIT)
        with pytest.raises(tf_ps.ServerUnavailableError, match="did not answer within 4 s"):
            table.lookup(KEYS)
        assert not peer_of(table).data_connection.is_open
        server.process.send_signal(signal.SIGCONT)
        on_a_data_connection(table)


def test_a_server_that_lost_what_it_acknowledged_on_a_data_connection_is_refused(
    tmp_path, grpc_calls
):
    data = tmp_path / "data"
    with Server("--data-dir", data) as server, tf_ps.connect(server.address):
        table = on_a_data_connection(counting_table())
        older, calls = shutil.copytree(data, tmp_path / "older"), grpc_calls(table)
        table.push(KEYS, ONES)
        table.flush()
        assert calls == []
        server.kill()
        shutil.rmtree(data)
        older.rename(data)
        server.start()
        with pytest.raises(tf_ps.TableError, match="without changes that it had acknowledged"):
            table.lookup(KEYS)


def test_a_data_connection_has_the_rights_of_the_token_that_asked_for_it():
    tokens = {"TF_PS_TOKEN": "write", "TF_PS_READ_TOKEN": "read"}
    with Server(environment=tokens) as server, tf_ps.connect(server.address, token="write"):
        table = counting_table()
        with RawConnection(server.address, "read", key=bytes(16)) as connection:
            connection.send(1, PUSH, push_request(table, 1))
            assert connection.is_closed()
        for token, kind, rows in (("read", DECLINED, 0), ("write", ANSWER, 1)):
            with RawConnection(server.address, token) as connection:
                connection.send(7, PUSH, push_request(table, 1))
                assert (connection.receive(), len(table)) == ((7, kind, b""), rows)
                connection.send(8, PULL, pull_request(table))
                answer = pb.PullResponse.FromString(connection.receive()[2])
                assert np.frombuffer(answer.rows, np.float32).tolist() == [rows]


def test_a_held_request_lets_later_ones_pass(on_servers):
    table = counting_table(cluster=(cluster := on_servers(1)))
    with RawConnection(cluster.addresses[0]) as connection:
        connection.send(1, PULL, pull_request(table, session=41, after_push=2))
        connection.send(2, PUSH, push_request(table, 2, session=41))
        connection.send(3, PUSH, push_request(table, 1, session=41))
        answers = {number: body for number, _, body in (connection.receive() for _ in range(3))}
    assert pb.PullResponse.FromString(answers[1]).rows == np.float32(2).tobytes()


def test_nonsense_on_a_data_connection_harms_no_one(on_servers):
    table = on_a_data_connection(counting_table(cluster=(cluster := on_servers(1))))
    random, held = np.random.default_rng(0), pull_request(table, session=42, after_push=9)
    with RawConnection(cluster.addresses[0]) as connection:
        for number in range(100):
            connection.send(number, PULL + number % 2, random.bytes(number))
            assert connection.receive() == (number, DECLINED, b"")
        connection.send(1, PULL, held)
        connection.send(1, PULL, held)
        assert connection.is_closed()
    for header in (HEADER.pack(1, 9, 0), HEADER.pack(1, PUSH, 2**32 - 1)):
        with RawConnection(cluster.addresses[0]) as connection:
            connection.socket.sendall(header)
            assert connection.is_closed()
    with RawConnection(
        cluster.addresses[0]
    ) as slow:  # it leaves 32 MB of answers unread for a while
        wide = tf_ps.Table("wide", 8000)
        for number in range(4):
            slow.send(number, PULL, pull_request(wide, np.arange(250)))
        table.push(KEYS, -ONES)
        assert (table.lookup(KEYS) == 1).all()
        assert [len(pb.PullResponse.FromString(slow.receive()[2]).rows) for _ in range(4)] == [
            8e6
        ] * 4


def test_strangers_who_say_nothing_cannot_use_up_the_descriptors():
    with Server() as server, ExitStack() as stack:
        offer = pb.LineOffer.FromString(ask(server.address, "OpenLine", b"").result())
        for _ in range(600):
            last = stack.enter_context(socket.create_connection(("127.0.0.1", offer.port), 60))
        assert last.recv(16) == offer.greeting
        assert len(os.listdir(f"/proc/{server.process.pid}/fd")) < 300


def test_a_client_behind_a_proxy_keeps_to_it(on_servers, grpc_calls):
    with cutting_proxy(on_servers(1).addresses[0], None) as address, tf_ps.connect(address):
        calls = grpc_calls(table := counting_table())
        table.lookup(KEYS)
        wait_until(lambda: peer_of(table).data_connection._next_dial)
        table.lookup(KEYS)
        assert (calls.count("Pull"), peer_of(table).data_connection.is_open) == (2, False)


def test_another_program_at_the_port_gets_no_key_and_the_user_a_hint(
    on_servers, monkeypatch, caplog
):
    table = counting_table(cluster=on_servers(1))
    offer = peer_of(table).call("OpenLine", pb.Empty())
    with socket.create_server(("127.0.0.1", 0)) as other:
        offer.port = other.getsockname()[1]
        monkeypatch.setattr(peer_of(table), "_ask_for_data_connection", lambda: offer)
        table.push(KEYS, -ONES)
        with other.accept()[0] as connection:
            connection.sendall(b"220 ready\r\n")
            wait_until(lambda: "Give the server a --line-port" in caplog.text)
            assert (table.lookup(KEYS) == 1).all()
            try:
                received = connection.recv(16)
            except ConnectionResetError:
                received = b""
            assert received == b""


def test_metrics_count_data_connections_and_their_requests():
    with ExitStack() as stack:
        server = stack.enter_context(Server("--metrics=127.0.0.1:0"))
        wait_until(lambda: server.events("metrics"))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def scrape():
            with opener.open(server.events("metrics")[0]["url"]) as answer:
                return answer.read().decode()

        with tf_ps.connect(server.address):
            table = on_a_data_connection(counting_table())
            for _ in range(3):
                table.push(KEYS, ONES)
            table.flush()
            assert "tf_ps_lines 1.0" in scrape()
            assert 'tf_ps_requests_total{method="Push",status="OK"} 3.0' in scrape()
        wait_until(lambda: "tf_ps_lines 0.0" in scrape())


def test_a_bad_data_port_is_explained():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, message in (
            ([f"--line-port={taken.getsockname()[1]}"], "Address already in use"),
            (["--line-port=no"], "neither a port nor `off`"),
        ):
            assert message in run_cli("server", "--listen=127.0.0.1:0", *flags, check=False).stderr


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    """A server with TLS, a token and a journal, and how to connect to it."""
    home = tmp_path_factory.mktemp("secure")
    pem = certify(home, "server")
    flags = f"--tls-cert={pem}", f"--tls-key={home}/server.key", f"--data-dir={home}/data"
    with Server(*flags, environment={"TF_PS_TOKEN": "secret"}) as server:
        yield server, {"token": "secret", "tls_ca": pem}


@pytest.mark.slow
def test_two_clients_train_on_data_connections_with_tls_through_a_kill(secure, grpc_calls):
    (server, how), keys = secure, np.arange(1, 100_001)
    with tf_ps.connect(server.address, **how) as one, tf_ps.connect(server.address, **how) as other:
        tables = [counting_table("both", cluster=cluster) for cluster in (one, other)]

        def train(table):
            for size in (1, 100, len(keys)) * 4:
                table.push(keys[:size], -np.ones((size, 1)))
                table.lookup(keys[:size])

        for rounds in (1, 2):
            calls = [grpc_calls(on_a_data_connection(table)) for table in tables]
            with ThreadPoolExecutor() as pool:
                list(pool.map(train, tables))
            assert calls == [[], []]
            server.restart()
            counts = tables[0].lookup([1, 2, len(keys)]).ravel()
            assert counts.tolist() == [24 * rounds, 16 * rounds, 8 * rounds]
            wait_until(lambda: not peer_of(tables[1]).data_connection.is_open)


def test_the_secure_port_shows_the_certificate_and_serves_only_those_with_the_key(secure):
    server, how = secure
    with tf_ps.connect(server.address, **how):
        table = counting_table("guarded")
        offer, push = peer_of(table).call("OpenLine", pb.Empty()), push_request(table, 1)
        frame = HEADER.pack(1, PUSH, push.ByteSize()) + push.SerializeToString()
        assert offer.port == 0  # or a released client would send its key in the clear
        context = ssl.create_default_context(cafile=how["tls_ca"])

        def first_bytes(sent, tls=True):
            connection = socket.create_connection(("127.0.0.1", offer.tls_port), 60)
            if tls:
                connection = context.wrap_socket(connection, server_hostname="127.0.0.1")
                assert hashlib.sha256(connection.getpeercert(True)).digest() == offer.fingerprint
                assert connection.recv(16) == offer.greeting
            with connection, suppress(OSError):
                connection.sendall(sent)
                return connection.recv(HEADER.size)
            return b""

        assert len(first_bytes(offer.key + frame, tls=False)) < HEADER.size
        assert (first_bytes(bytes(16) + frame), len(table)) == (b"", 0)
        assert (HEADER.unpack(first_bytes(offer.key + frame))[:2], len(table)) == ((1, ANSWER), 1)


@pytest.mark.parametrize(
    "change",
    [{"fingerprint": bytes(32)}, {"fingerprint": b"", "tls_port": 0, "port": 1}],
    ids=["another certificate", "no TLS"],
)
def test_a_client_with_tls_takes_no_other_data_connection(secure, monkeypatch, caplog, change):
    server, how = secure
    with tf_ps.connect(server.address, **how):
        table = counting_table("trusting")
        offer = peer_of(table).call("OpenLine", pb.Empty())
        for name, value in change.items():
            setattr(offer, name, value)
        monkeypatch.setattr(peer_of(table), "_ask_for_data_connection", lambda: offer)
        table.lookup(KEYS)
        wait_until(lambda: peer_of(table).data_connection._next_dial)
        assert not peer_of(table).data_connection.is_open
        assert ("another program answers" in caplog.text) == bool(offer.tls_port)
        assert ("Cannot reach" in caplog.text) == bool(offer.tls_port)


def test_a_small_push_arrives_though_no_pull_follows_it(on_servers):
    table = on_a_data_connection(counting_table(cluster=(cluster := on_servers(1))))
    table.push([1], [[-1]])
    with RawConnection(cluster.addresses[0]) as other:

        def read():
            other.send(1, PULL, pull_request(table))
            return pb.PullResponse.FromString(other.receive()[2]).rows

        wait_until(lambda: read() == np.float32(1).tobytes())


def test_half_sent_and_abandoned_requests_change_nothing_and_keep_no_place():
    with Server("--max-requests=2") as server, tf_ps.connect(server.address):
        table = on_a_data_connection(counting_table())
        push = push_request(table, 1).SerializeToString()
        with RawConnection(server.address) as half, RawConnection(server.address) as waiting:
            half.socket.sendall(HEADER.pack(1, PUSH, len(push) + 1) + push)
            assert len(table) == 0
            for number in (1, 2, 3):
                waiting.send(number, PUSH, push_request(table, 5, session=number))
            assert waiting.receive() == (3, DECLINED, b"")
        table.push(KEYS, -ONES)
        assert (table.lookup(KEYS) == 1).all()


@pytest.mark.slow
def test_idle_connections_leave_a_server_the_descriptors_for_a_save(tmp_path):
    flags = f"--data-dir={tmp_path}/data", f"--root={tmp_path}", "--metrics=127.0.0.1:0"
    with ExitStack() as stack:
        server = stack.enter_context(Server(*flags, wrapper=["prlimit", "--nofile=256"]))
        cluster = stack.enter_context(tf_ps.connect(server.address))
        table = on_a_data_connection(counting_table())
        table.push(KEYS, -ONES)
        offer = peer_of(table).call("OpenLine", pb.Empty())
        metrics = urlsplit(wait_until(lambda: server.events("metrics"))[0]["url"]).port
        for port, first_words in (
            (offer.port, offer.key),
            (offer.port, b""),
            (offer.grpc_port, b""),
            (metrics, b""),
        ):
            for _ in range(30 if port == metrics else 125):
                idle = stack.enter_context(socket.create_connection(("127.0.0.1", port), 60))
                idle.sendall(first_words)
                if port != metrics:
                    with suppress(ConnectionError):
                        idle.recv(1)  # once it has been greeted, or turned away
        assert 150 < len(os.listdir(f"/proc/{server.process.pid}/fd")) < 245
        table.save(tmp_path / "saved")
        cluster.purge()
        assert (table.lookup(KEYS) == 1).all()
