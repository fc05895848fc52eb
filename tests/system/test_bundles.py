"""The pulls and pushes of many tables in one request to each server."""

import re
import threading
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import tf_ps
from tests.jobs import wait_until
from tests.server.raw import ask
from tests.servers import KEYS, ONES, Server, counting_table, cutting_proxy
from tests.support import everything
from tf_ps import _native
from tf_ps.protos import tf_ps_pb2 as pb


def start_pull(table, keys):
    """Returns a function that waits for the rows."""
    rows = np.empty((len(keys), table._settings.width), np.float32)
    pull = table._handle.client.start_pull(np.uint64(keys), True, rows)
    return lambda: (pull.wait(), rows)[1]


def start_pulls(tables, keys=KEYS):
    return _native.in_one_bundle(lambda: [start_pull(table, keys) for table in tables])


def pull_all(tables, keys=KEYS):
    return [wait() for wait in start_pulls(tables, keys)]


def add_one(tables, keys=KEYS):
    _native.in_one_bundle(lambda: [t.push(keys, -np.ones((len(keys), 1))) for t in tables])


def counts(tables, keys=KEYS):
    """The distinct values in each table's rows."""
    return [np.unique(rows).tolist() for rows in pull_all(tables, keys)]


def counting_tables(count, **settings):
    return [counting_table(f"t{i}", **settings) for i in range(count)]


def peers_of(table):
    return table._placed.connection._peers


def open_data_connections(table):
    wait_until(
        lambda: (table.lookup(KEYS), all(p.data_connection.is_open for p in peers_of(table)))[1]
    )


def counted(server, metric="requests"):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(wait_until(lambda: server.events("metrics"))[0]["url"]) as answer:
        line = rf'tf_ps_{metric}_total{{method="(Pull|Push|Bundle)",status="OK"}} (\S+)'
        return Counter({m: float(n) for m, n in re.findall(line, answer.read().decode())})


@pytest.fixture(scope="module", params=["0", "off"], ids=["data_connection", "grpc"])
def server(request):
    with Server("--metrics=127.0.0.1:0", f"--line-port={request.param}") as server:
        server.has_data_connections = request.param != "off"
        yield server


@pytest.fixture
def tables(server):
    with tf_ps.connect(server.address) as cluster:
        tables = counting_tables(26)
        if server.has_data_connections:
            open_data_connections(tables[0])
        yield tables
        for name in cluster.tables():
            cluster.drop(name)


def test_a_step_of_many_tables_is_one_request_each_way(server, tables):
    before, inside = counted(server), counted(server, "bundled_requests")
    for step in (1, 2, 3):
        add_one(tables)
        assert counts(tables) == [[step]] * 26
    tables[-1].flush()
    assert counted(server) - before == {"Bundle": 6}
    assert counted(server, "bundled_requests") - inside == {"Pull": 78, "Push": 78}


def test_a_bundle_of_one_travels_plainly(server, tables):
    before = counted(server)
    add_one(tables[:1])
    assert counts(tables[:1]) == [[1]]
    tables[0].flush()
    assert counted(server) - before == {"Pull": 1, "Push": 1}


def test_pulls_see_the_pushes_of_their_own_bundle(server, tables):
    before = counted(server)
    waits = _native.in_one_bundle(lambda: (add_one(tables * 2), start_pulls(tables * 2))[1])
    assert all((wait() == 2).all() for wait in waits)
    assert counted(server) - before == {"Bundle": 1}


def test_a_large_bundle_is_split_by_size_and_by_count(server, tables):
    before, keys = counted(server), np.arange(1, 20_001)
    add_one(tables, keys)  # of 480 kB each, so eight fit into a request
    assert counts(tables * 40, KEYS[:1]) == [[1]] * 1040
    tables[-1].flush()
    assert counted(server) - before == {"Bundle": 4 + 2}


def test_a_bundle_that_is_not_sent_changes_nothing_and_holds_nothing_up(tables):
    waits = []

    def fail_midway():
        tables[0].push(KEYS, -ONES)
        waits.append(start_pull(tables[0], KEYS))
        waits[0]()

    with pytest.raises(tf_ps.TableError, match="before its bundle is sent"):
        _native.in_one_bundle(fail_midway)
    with pytest.raises(tf_ps.TableError, match="a pull of table 't0' was not sent"):
        waits[0]()
    add_one(tables)
    assert counts(tables) == [[1]] * 26


def test_a_refusal_reaches_its_own_table_and_spoils_no_other(server, tables):
    for cleared in (tables[0], tables[7]):
        ask(server.address, "Reset", pb.ResetRequest(table=cleared._placed.ref(0), epoch=5))
    ask(server.address, "DropTable", tables[9]._placed.ref(0))
    add_one(tables)
    for index, (table, wait) in enumerate(zip(tables, start_pulls(tables), strict=True)):
        if index == 9:
            with pytest.raises(tf_ps.TableError, match="'t9' is unknown here"):
                wait()
        else:
            assert (wait() == (index not in (0, 7))).all()
        if index in (0, 7, 9):
            with pytest.raises(tf_ps.TableError, match=f"table 't{index}' failed.*No row was"):
                table.flush()
        else:
            table.flush()


def test_a_table_that_is_being_loaded_keeps_only_its_own_pull_waiting(server, tables):
    add_one(tables)
    tables[-1].flush()
    ref = tables[1]._placed.ref(0)
    ask(server.address, "Reset", pb.ResetRequest(table=ref, epoch=1, loading=True))
    first, loading, *others = start_pulls(tables)
    assert all((wait() == 1).all() for wait in (first, *others))
    ask(server.address, "EndLoad", pb.EndLoadRequest(table=ref, epoch=1, complete=True))
    assert (loading() == 0).all()


def test_bundles_give_the_bits_of_single_requests_wherever_the_tables_are(on_servers):
    clusters, random = [on_servers(count) for count in (0, 1, 3)], np.random.default_rng(0)

    def make(prefix):
        return [
            tf_ps.Table(f"{prefix}{i}", 1 + i, cluster=clusters[i % 3], seed=i) for i in range(9)
        ]

    bundled, single = make("a"), make("b")
    for _ in range(4):
        keys = random.integers(1, 500, 200)
        rows = pull_all(bundled, keys)
        for table, values in zip(single, rows, strict=True):
            assert start_pull(table, keys)().tobytes() == values.tobytes()
            table.push(keys, values)
        pairs = list(zip(bundled, rows, strict=True))
        _native.in_one_bundle(lambda pairs=pairs, keys=keys: [t.push(keys, v) for t, v in pairs])
    assert [everything(table) for table in bundled] == [everything(table) for table in single]


def test_two_clients_train_the_same_tables_at_once(server, tables):
    def train():
        with tf_ps.connect(server.address) as cluster:
            mine = counting_tables(26, cluster=cluster)
            for step in range(1, 21):
                add_one(mine)
                assert min(min(values) for values in counts(mine)) >= step

    with ThreadPoolExecutor() as pool:
        for work in [pool.submit(train) for _ in range(2)]:
            work.result()
    assert counts(tables) == [[40]] * 26


@pytest.mark.slow
def test_lost_requests_and_answers_neither_repeat_a_push_nor_hide_a_refusal(on_servers):
    address, cuts = on_servers(1).addresses[0], (threading.Event(), threading.Event())
    with cutting_proxy(address, *cuts) as proxy, tf_ps.connect(proxy):
        tables = counting_tables(100)
        for step in range(1, 5):
            cuts[step % 2].set()
            add_one(tables)
            assert counts(tables) == [[step]] * 100
        for table in tables[:90]:
            table.flush()
            ask(address, "Reset", pb.ResetRequest(table=table._placed.ref(0), epoch=5))
        cuts[0].set()
        add_one(tables)
        for table in tables[:90]:
            with pytest.raises(tf_ps.TableError, match="cleared or loaded"):
                table.flush()
        assert counts(tables[90:]) == [[5]] * 10


@pytest.mark.parametrize("kills", [1, pytest.param(6, marks=pytest.mark.slow)])
def test_each_push_is_applied_once_through_kills(tmp_path, kills):
    with (
        Server("--data-dir", tmp_path, "--sync") as server,
        tf_ps.connect(server.address, timeout=90),
    ):
        tables, enough, steps = counting_tables(26), threading.Event(), []

        def train():
            while not enough.is_set():
                for _ in range(3):
                    add_one(tables)
                steps.append(3)
                assert counts(tables) == [[sum(steps)]] * 26

        with ThreadPoolExecutor() as pool:
            work = pool.submit(train)
            try:
                for _ in range(kills):
                    done = len(steps)
                    wait_until(lambda done=done: len(steps) > done + 2 or work.done())
                    server.restart()
            finally:
                enough.set()
            work.result()


def test_a_server_that_lost_a_bundle_that_it_acknowledged_on_a_data_connection_is_refused(tmp_path):
    with Server("--data-dir", tmp_path) as server, tf_ps.connect(server.address):
        tables = counting_tables(2)
        open_data_connections(tables[0])
        older = {path: path.read_bytes() for path in tmp_path.glob("journal-*")}
        add_one(tables)
        tables[1].flush()
        server.kill()
        for path, content in older.items():
            path.write_bytes(content)
        server.start()
        with pytest.raises(tf_ps.TableError, match="without changes that it had acknowledged"):
            pull_all(tables)


def test_a_read_only_token_can_pull_in_a_bundle_and_cannot_push():
    tokens = {"TF_PS_TOKEN": "write", "TF_PS_READ_TOKEN": "read"}
    with Server(environment=tokens) as server, ExitStack() as stack:
        stack.enter_context(tf_ps.connect(server.address, token="write"))
        add_one(written := counting_tables(2))
        written[1].flush()
        stack.enter_context(tf_ps.connect(server.address, token="read"))
        tables = [tf_ps.Table.attach(table.name) for table in written]
        for _ in ("through gRPC", "on a data connection"):
            waits = _native.in_one_bundle(lambda: (add_one(tables), start_pulls(tables))[1])
            assert all((wait() == 1).all() for wait in waits)
            for table in tables:
                with pytest.raises(tf_ps.TableError, match="read-only"):
                    table.flush()
            open_data_connections(tables[0])


def test_a_server_without_bundles_gets_the_requests_singly(server, tables, monkeypatch):
    """To the server, a method of another name is what `Bundle` is to an older one."""
    (peer,) = peers_of(tables[0])
    monkeypatch.setattr(peer, "open_data_connection_if_due", lambda: None)
    wait_until(lambda: (peer.data_connection.drop(), not peer.data_connection.is_open)[1])
    stub = peer._channel.stub
    monkeypatch.setitem(
        stub.methods, "Bundle", stub.channel.unary_unary("/tf_ps.v1.TableService/X")
    )
    before = counted(server)
    for _ in range(4):
        add_one(tables)
    assert counts(tables) == [[4]] * 26
    tables[-1].flush()
    assert counted(server) - before == {"Push": 104, "Pull": 26}
