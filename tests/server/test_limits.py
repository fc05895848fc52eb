"""Requests that ask too much, or make no sense."""

import json
import re
from collections import Counter
from contextlib import suppress

import grpc
import numpy as np
import pytest
from google.protobuf.message import DecodeError

import tf_ps
from tests.jobs import wait_until
from tests.server.malformed import Malformer
from tests.server.raw import push_request, start
from tests.servers import KEYS, ONES, Server, counting_table
from tests.support import SOAK, everything, train_randomly
from tf_ps.protos import tf_ps_pb2 as pb

Code = grpc.StatusCode


@pytest.fixture(scope="module")
def server():
    with Server("--max-tables=2", "--max-requests=5", "--max-memory=1M") as server:
        yield server


@pytest.fixture
def table(server):
    with tf_ps.connect(server.address) as cluster:
        yield counting_table()
        for name in cluster.tables():
            cluster.drop(name)


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address) as channel:
        yield channel


def test_too_many_tables(table):
    counting_table("second")
    with pytest.raises(tf_ps.TableError, match="2 tables, which is its --max-tables"):
        counting_table("third")
    table.cluster.drop("second")
    assert len(counting_table("third")) == 0


def test_too_large_a_request_or_answer_or_width(table, channel):
    assert start(channel, "Push", bytes(66 << 20)).code() == Code.RESOURCE_EXHAUSTED
    wide = tf_ps.Table("wide", 16384)
    pull = pb.PullRequest(table_id=wide._placed.id, keys=bytes(8 * 2000))
    assert "split it" in start(channel, "Pull", pull).details()
    identity = table._placed.connection.identity(0)
    for settings, message in (
        (json.dumps({"dim": 16385}), "from 1 to 16384"),
        ("[" * 100_000, "too long"),
    ):
        request = pb.OpenTableRequest(identity=identity, name="x", create=True, settings=settings)
        assert message in start(channel, "OpenTable", request).details()


def test_at_its_memory_limit_a_server_refuses_new_rows_and_trains_the_old(table):
    known, new = np.arange(1, 20_001), np.arange(10_001, 30_001)
    ones = np.ones((20_000, 1))
    table.push(known, -ones)
    for call in (lambda: (table.push(new, ones), table.flush()), lambda: table.assign(new, ones)):
        with pytest.raises(tf_ps.TableError, match=r"10000 new ones would pass .* --max-memory"):
            call()
    table.push(known, -ones)
    assert (len(table), (table.lookup(known) == 2).all()) == (20_000, True)
    table.retention = tf_ps.Retention(min_score=1)
    table.shrink()
    table.push(new, ones)
    assert len(table) == 20_000


@pytest.mark.slow
def test_too_many_requests_are_told_to_wait_but_never_the_push_that_frees_them(table, channel):
    pull = pb.PullRequest(table_id=table._placed.id, session=1, after_push=1, keys=bytes(8))
    held = [start(channel, "Pull", pull) for _ in range(6)]
    (refused,) = wait_until(lambda: [call for call in held if call.done()])
    assert refused.code() == Code.UNAVAILABLE
    assert refused.details() == "With --max-requests 5, this server is busy"
    start(channel, "Push", push_request(table, 1, key=999)).result()
    assert sorted(call.code().name for call in held) == ["OK"] * 5 + ["UNAVAILABLE"]
    for _ in range(200):  # a client's window is wider than the limit
        table.push(KEYS, -ONES)
    assert (table.lookup(KEYS) == 200).all()


@pytest.mark.slow
@pytest.mark.parametrize("count", [3000, pytest.param(100_000, marks=SOAK)])
def test_malformed_requests_are_all_refused_and_change_nothing(tmp_path, count):
    flags = f"--data-dir={tmp_path}/data", f"--root={tmp_path}"
    with (
        Server(*flags) as server,
        tf_ps.connect(server.address),
        grpc.insecure_channel(server.address) as channel,
    ):
        table = tf_ps.Table("t", 3, wide=True)
        train_randomly(table)
        before, codes = everything(table), Counter()
        stored = {path: path.read_bytes() for path in tmp_path.glob("data/*")}
        requests = Malformer(table, tmp_path, seed=count)
        for _ in range(count // 100):
            batch = [requests.next() for _ in range(100)]
            for request, call in [(request, start(channel, *request)) for request in batch]:
                assert call.code() in (Code.INVALID_ARGUMENT, Code.FAILED_PRECONDITION), request
                codes[request[0]] += 1
        assert (codes.total(), len(codes)) == (count, len(requests.methods))
        assert (everything(table), table.cluster.tables()) == (before, ["t"])
        assert {path: path.read_bytes() for path in tmp_path.glob("data/*")} == stored
        assert server.process.poll() is None
        assert not server.events("failed")


def would_wait(method, message):
    """For an earlier push that nobody sends."""
    kinds = {"Pull": (pb.PullRequest, "after_push", 0), "Push": (pb.PushRequest, "sequence", 1)}
    with suppress(KeyError):
        kind, field, first = kinds[method]
        try:
            return getattr(kind.FromString(message), field) > first
        except DecodeError:  # such as for a name that is no text, which the server lets pass
            return bool(re.search(rb"\x28[^\x00\x01]", message))
    return False


@pytest.mark.parametrize("count", [1500, pytest.param(20_000, marks=SOAK)])
def test_whatever_a_server_makes_of_mangled_requests_it_makes_again_after_a_kill(tmp_path, count):
    """Random damage leaves some of them valid."""
    flags = f"--data-dir={tmp_path}/data", f"--root={tmp_path}", "--compact-after=1M"
    with (
        Server(*flags) as server,
        tf_ps.connect(server.address) as cluster,
        grpc.insecure_channel(server.address) as channel,
    ):
        table = tf_ps.Table("t", 3, wide=True)
        train_randomly(table)
        requests, codes = Malformer(table, tmp_path, seed=count), Counter()
        for _ in range(count // 100):
            batch = [requests.mangled() for _ in range(100)]
            calls = [start(channel, *request) for request in batch if not would_wait(*request)]
            codes.update(call.code() for call in calls)
        assert codes[Code.OK] > count // 50
        assert not server.events("failed")
        before = everything(table), cluster.tables()
        server.restart()
        assert (everything(table), cluster.tables()) == before
