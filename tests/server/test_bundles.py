"""Bundles written from protos/tf_ps.proto alone."""

import asyncio
import json
import random
from itertools import pairwise

import grpc
import numpy as np
import pytest

import tf_ps
from tests.jobs import wait_until
from tests.server.history import IDENTITY, recovered
from tests.server.malformed import Malformer
from tests.server.raw import push_request, start
from tests.servers import Server, counting_table
from tests.support import everything, train_randomly
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.rpc.credentials import Right
from tf_ps.server.calls.handlers import Handlers
from tf_ps.server.limits import Limits

Code = grpc.StatusCode
OK, INVALID, REFUSED, UNAVAILABLE = 0, 3, 9, 14


@pytest.fixture(scope="module")
def server():
    with Server("--max-requests=5") as server:
        yield server


@pytest.fixture
def channel(server):
    with tf_ps.connect(server.address) as cluster, grpc.insecure_channel(server.address) as channel:
        yield channel
        for name in cluster.tables():
            cluster.drop(name)


def pull_request(table_id, **fields):
    return pb.PullRequest(table_id=table_id, **{"keys": np.uint64([1]).tobytes(), **fields})


def outcomes(response):
    """Each request's status code, or the value that it read."""
    return [
        np.frombuffer(each.response.rows, np.float32).tolist() or each.code
        for each in pb.BundleResponse.FromString(response).outcomes
    ]


def test_each_request_has_its_outcome_and_a_repeat_gets_the_same(channel):
    table = counting_table()
    gradients, me = (-1, np.nan, -2), table._placed.id
    pushes = [push_request(table, n, gradient=g, session=2) for n, g in enumerate(gradients, 1)]
    pushes.append(push_request(table, 4, epoch=3, session=2))
    pulls = [pull_request(me, keys=b"x"), pull_request(me ^ 1), pull_request(me)]
    for _ in range(2):
        call = start(channel, "Bundle", pb.BundleRequest(pushes=pushes, pulls=pulls))
        assert outcomes(call.result()) == [OK, INVALID, OK, REFUSED, INVALID, REFUSED, [3]]
    some = start(channel, "Bundle", pb.BundleRequest(pushes=pushes[1::2]))
    assert outcomes(some.result()) == [INVALID, REFUSED]
    assert "not finite" in start(channel, "Push", pushes[1]).details()


def test_a_gap_in_a_bundle_waits_for_its_push_which_a_full_server_lets_in(channel):
    table = counting_table()
    pushes = [push_request(table, number, session=3) for number in (1, 2, 3, 4)]
    even = pb.BundleRequest(pushes=pushes[1::2], pulls=[pull_request(table._placed.id)])
    held = [start(channel, "Bundle", even) for _ in range(6)]
    (refused,) = wait_until(lambda: [call for call in held if call.done()])
    assert refused.details().endswith("is busy")
    odd = start(channel, "Bundle", pb.BundleRequest(pushes=pushes[::2]))
    assert outcomes(odd.result()) == [OK, OK]
    assert [outcomes(call.result()) for call in held if call != refused] == [[OK, OK, [4]]] * 5


def test_a_malformed_bundle_is_refused_whole(channel):
    table = counting_table()
    good = push_request(table, 1, session=4)
    whole = pb.BundleRequest(pushes=[good]).SerializeToString()
    for request, message in (
        (pb.BundleRequest(pushes=[good, good]), "rising numbers"),
        (pb.BundleRequest(pushes=[push_request(table, 0)]), "rising numbers"),
        (pb.BundleRequest(pushes=[good, push_request(table, 2, session=5)]), "one session"),
        (pb.BundleRequest(pushes=[good], pulls=[{}] * 1024), "may hold 1024"),
        (whole + b"\x12\x02\x3a\x10", "ends inside a field"),
        (whole + b"\x10\x01", "wrong type"),
    ):
        call = start(channel, "Bundle", request)
        assert (call.code(), message in call.details()) == (Code.INVALID_ARGUMENT, True)
    assert len(table) == 0


def test_pulls_beyond_the_size_of_a_response_are_refused(channel):
    pull = pull_request(tf_ps.Table("wide", 16384)._placed.id, keys=bytes(8 * 961))
    call = start(channel, "Bundle", pb.BundleRequest(pulls=[pull] * 2))
    answers = pb.BundleResponse.FromString(call.result()).outcomes
    assert [(each.code, "split it" in each.message) for each in answers] == [(INVALID, True)] * 2


def test_malformed_requests_in_bundles_are_all_refused_and_change_nothing(server, channel):
    table = tf_ps.Table("t", 3, wide=True)
    train_randomly(table)
    before, requests, sent = everything(table), Malformer(table, "/", seed=1), 0
    for method, message in (requests.next() for _ in range(1000)):
        if method in ("Pull", "Push"):
            call = start(channel, "Bundle", requests.bundled(method, message))
            assert call.code() == Code.INVALID_ARGUMENT or outcomes(call.result()) in (
                [INVALID],
                [REFUSED],
            )
            sent += 1
    assert (sent > 200, everything(table), server.events("failed")) == (True, before, [])


class Journaled:
    """A server's handlers with `tables` tables of one weight."""

    def __init__(self, path, hold_seconds, tables=26):
        self.service, self.ids = recovered(path, sync=True), range(1, tables + 1)
        self.service.limits = Limits(hold_seconds=hold_seconds)
        self.handlers = Handlers(self.service)
        self.handlers.open()
        self.service.call("Claim", IDENTITY)
        settings = {
            "dim": 1,
            "optimizer": {"type": "SGD"},
            "initializer": {"type": "constant", "value": 0},
        }
        for i in self.ids:
            table = {"name": f"t{i}", "create": True, "id": i, "settings": json.dumps(settings)}
            self.service.call("OpenTable", pb.OpenTableRequest(identity=IDENTITY, **table))

    def close(self):
        self.handlers.close()
        self.service.journal.close()

    def pushes(self, session, size=1, step=1):
        """Each adds `session` to the row."""
        return [
            pb.PushRequest(
                table_id=i,
                session=session,
                sequence=(step - 1) * len(self.ids) + i,
                keys=np.uint64([1]).tobytes(),
                gradients=np.float32([-session]).tobytes(),
                counts=np.float32([1, 0]).tobytes(),
                learning_rate=1,
                replica={"group": 9, "step": step, "rank": session - 1, "size": size},
            )
            for i in self.ids
        ]

    async def send(self, pushes=(), pulls=()):
        message = pb.BundleRequest(pushes=pushes, pulls=pulls).SerializeToString()
        return outcomes(await self.handlers.step("Bundle", Right.WRITE, message))

    async def values(self):
        return [row[0] for row in await self.send(pulls=[pull_request(i) for i in self.ids])]


@pytest.fixture
def journaled(tmp_path):
    """`journaled()` starts the server, or starts it again."""
    started = []

    async def start(hold_seconds=60):
        if started:
            started.pop().close()
        started.append(server := Journaled(tmp_path, hold_seconds))
        return server

    yield start
    started.pop().close()


@pytest.mark.parametrize("workers", [1, 3])
def test_all_tables_of_a_step_share_one_flush(journaled, workers):
    async def step():
        server = await journaled()
        before = server.service.journal.native.flushes
        bundles = [server.send(server.pushes(rank + 1, workers)) for rank in range(workers)]
        assert await asyncio.gather(*bundles) == [[OK] * 26] * workers
        assert server.service.journal.native.flushes == before + 1
        assert await server.values() == [sum(range(workers + 1))] * 26

    asyncio.run(step())


def test_workers_that_split_their_steps_differently_get_the_same_outcomes_after_a_restart(
    journaled,
):
    expected, choose = [REFUSED if i in (5, 6, 31) else OK for i in range(52)], random.Random(0)

    async def work(server, session):
        pushes = server.pushes(session, 3) + server.pushes(session, 3, step=2)
        for push, code in zip(pushes, expected, strict=True):
            push.epoch = code
        cuts = [0, *sorted(choose.sample(range(1, 52), 4)), 52]
        bundles = [server.send(pushes[a:b]) for a, b in pairwise(cuts)]
        return [code for codes in await asyncio.gather(*bundles) for code in codes]

    async def twice():
        for _ in range(2):
            server = await journaled()
            assert await asyncio.gather(*(work(server, s) for s in (1, 2, 3))) == [expected] * 3
            assert await server.values() == [12] * 5 + [0, 6] + [12] * 19

    asyncio.run(twice())


def test_parts_that_lack_another_workers_are_sent_back_together(journaled):
    async def step():
        server = await journaled(hold_seconds=0.5)
        first, second = server.pushes(1, 2), server.pushes(2, 2)
        pulls = [pull_request(i, session=1, after_push=i) for i in (3, 4)]
        early, _ = await asyncio.gather(server.send(first, pulls), server.send(second[:3]))
        assert early == [OK] * 3 + [UNAVAILABLE] * 23 + [[3], UNAVAILABLE]
        await asyncio.gather(server.send(first[3:]), server.send(second[3:]))
        assert await server.values() == [3] * 26

    asyncio.run(step())


def test_a_repeat_takes_over_from_an_original_that_ends_without_effect(journaled):
    async def step():
        server = await journaled(hold_seconds=0.5)
        mine, other = server.pushes(1, 2)[:1], server.pushes(2, 2)[:1]
        twice = [asyncio.create_task(server.send(mine)) for _ in range(2)]
        (original,), (repeat,) = await asyncio.wait(twice, return_when=asyncio.FIRST_COMPLETED)
        assert original.result() == [UNAVAILABLE]
        assert await asyncio.gather(repeat, server.send(other)) == [[OK], [OK]]
        assert (await server.send(mine), (await server.values())[0]) == ([OK], 3)

    asyncio.run(step())


def test_a_held_piece_outlasts_a_snapshot_and_a_restart(journaled):
    async def step():
        server = await journaled()
        first, last = (server.pushes(1, 2)[0] for _ in range(2))
        first.replica.more, last.replica.piece, last.sequence = True, 1, 2
        assert await server.send([first]) == [OK]
        for compacts in (False, True):
            if compacts:
                server.service.journal.compact()
            server = await journaled()
        both = server.send([last]), server.send(server.pushes(2, 2)[:1])
        assert await asyncio.gather(*both) == [[OK], [OK]]
        assert (await server.values())[0] == 4

    asyncio.run(step())


def test_a_request_that_is_sent_back_says_why_by_a_number(channel):
    table, loading = counting_table(), counting_table("loading")
    reset = pb.ResetRequest(table=loading._placed.ref(0), epoch=1, loading=True)
    start(channel, "Reset", reset).result()
    pulls = [pull_request(each._placed.id) for each in (table, loading)]
    alone = start(channel, "Pull", pulls[1])
    assert dict(alone.trailing_metadata())["tf-ps-reason"] == str(pb.LOADING)
    bundle = start(channel, "Bundle", pb.BundleRequest(pulls=pulls)).result()
    reasons = [each.reason for each in pb.BundleResponse.FromString(bundle).outcomes]
    assert reasons == [pb.NO_REASON, pb.LOADING]
