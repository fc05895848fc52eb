"""Copies in one process, joined by real data connections. They need no etcd."""

import asyncio
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest

import tf_ps
from tests.jobs import wait_until
from tests.server.history import IDENTITY, History, contents, perform
from tests.support import SOAK
from tf_ps import _native
from tf_ps.errors import PostponedError
from tf_ps.protos import replication_pb2 as rb
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.rpc.credentials import Right
from tf_ps.server.calls.data_connections import DataConnections
from tf_ps.server.calls.handlers import Handlers
from tf_ps.server.replicas.backup import Backup
from tf_ps.server.replicas.copies import Copies
from tf_ps.server.roots import Roots
from tf_ps.server.service import Service
from tf_ps.server.wal.service import JournaledService

CLUSTER = rb.Cluster(id=7, plan=[rb.Placement()])


def maker(folder=None):
    if folder:
        folder.mkdir(exist_ok=True)
    return Copies(
        lambda directory: JournaledService(directory, compact_after=1 << 60), folder, False
    )


class Group:
    def __init__(self, stack):
        self.primary = maker().create_first(CLUSTER, 0)
        self.backups, self.following = _native.Backups(self.primary.journal.native, []), {}
        self._port = DataConnections("127.0.0.1", 0, None)
        self._port.listen(for_servers=True)
        stack.callback(self._port.close)
        stack.callback(self.end_term)

    def dial(self):
        offer = self._port.offer_to_servers()
        connection = socket.create_connection(("127.0.0.1", offer.port))
        return _native.dial(connection.detach(), offer.greeting, offer.key, b"", 60)

    def follow(self, name, copy):
        follower = _native.Follower(next(self._port.of_servers()))
        follower.read_hello(60)
        self.following[name] = Backup(copy, follower, rb.Hello(copy=rb.Copy(id=9)))

    def add(self, name, folder=None, meanwhile=lambda _: None):
        copy, dialled = maker(folder).begin(0), self.dial()
        begin = lambda: self.backups.begin_copy(name, dialled, b"")  # noqa: E731
        with self.primary.journal.snapshotting(begin) as taken, closing(taken.frames()) as frames:
            self.follow(name, copy)
            for position, parts in frames:
                self.backups.send_snapshot(name, position, parts)
                meanwhile(parts)
            self.backups.end_copy(name)
        self.backups.begin_awaiting(name)
        self.primary.journal.native.commit()
        return copy

    def end_term(self):
        self.backups.end(0)
        while self.following:
            self.following.popitem()[1].close()

    def hand_over(self, primary, others):
        self.end_term()
        primary.service.take_over()
        self.primary, self.backups = primary, _native.Backups(primary.journal.native, list(others))
        for name, copy in others.items():
            self.backups.resume(name, self.dial(), b"", copy.journal.native.position)
            self.follow(name, copy)
        primary.service.finish_passes()


@pytest.fixture
def group():
    with ExitStack() as stack:
        yield Group(stack)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 3, *(pytest.param(n, marks=SOAK) for n in range(4, 16))])
def test_any_changes_reach_a_copy_that_is_made_amid_them_and_it_can_take_over(
    group, tmp_path, monkeypatch, request, seed
):
    if seed % 2:  # passes then take several entries, and each several pieces
        request.getfixturevalue("small_pieces")
        monkeypatch.setattr("tf_ps.server.passes.PASS_BYTES", 10_000)
    twin, random, made = Service(), np.random.default_rng(seed), set()
    twin.call("Claim", pb.Identity.FromString(IDENTITY.SerializeToString()))
    history = History(twin, seed, tiers=seed % 4 >= 2)

    def change(count, **kinds):
        for _ in range(count):
            method, request = history.next(**kinds)
            answer = perform(twin, method, request)
            assert perform(group.primary.service, method, request) == answer
            made.update([method] * (not isinstance(answer, str)))

    for number in range(6):
        change(30)
        folder = tmp_path / str(number) if number % 2 else None
        copy = group.add(
            "new", folder, lambda parts: change(int(random.random() < 0.2), after=parts)
        )
        change(20)
        old = group.primary
        group.hand_over(copy, {"old": old})
        assert contents(copy.service) == contents(twin)
        change(10)
        group.hand_over(old, {"new": copy})
        assert contents(old.service) == contents(twin)
        group.end_term()
        old.close()
        if folder:
            copy.close()
            (copy,) = maker(folder).recover().values()
        group.hand_over(copy, {})
        assert contents(copy.service) == contents(twin)
    group.primary.close()
    assert len(made) >= 12


def open_table(group):
    fields = {"name": "t", "create": True, "id": 1, "settings": '{"dim": 1}'}
    group.primary.service.call("OpenTable", pb.OpenTableRequest(identity=IDENTITY, **fields))


def step(copy, method, request):
    async def serve():
        handlers = Handlers(copy.service)
        handlers.open()
        try:
            return await handlers.step(method, Right.WRITE, request.SerializeToString())
        finally:
            handlers.close()

    return asyncio.run(serve())


def show_once(sequence):
    counts = np.float32([1, 0]).tobytes()
    key = np.uint64(5).tobytes()
    return pb.PushRequest(table_id=1, session=3, sequence=sequence, keys=key, counts=counts)


def shows(copy):
    return copy.service.hosted.tables[1].info(with_totals=True).show


def test_a_new_primary_gives_a_backup_what_it_lacks_and_a_repeated_push_counts_once(group):
    open_table(group)
    ahead, behind = group.add("ahead"), group.add("behind")
    step(group.primary, "Push", show_once(1))
    group.following.pop("behind").close()
    with ThreadPoolExecutor(1) as pool:
        unanswered = pool.submit(step, group.primary, "Push", show_once(2))
        wait_until(lambda: shows(ahead) == 2)
        assert not unanswered.done()
        group.end_term()
        with pytest.raises(PostponedError, match="not the partition's primary"):
            unanswered.result()
    assert shows(behind) == 1
    group.hand_over(ahead, {"behind": behind})
    step(ahead, "Push", show_once(2))
    step(ahead, "Push", show_once(3))
    group.end_term()
    assert (shows(ahead), shows(behind)) == (3, 3)


def test_a_copy_that_has_seen_no_change_since_its_snapshot_honours_its_own_receipts(group):
    open_table(group)
    copy = group.add("backup")
    receipt = group.primary.journal.native.lsn
    group.hand_over(copy, {})
    assert copy.journal.native.lsn == receipt
    copy.journal.check_lsn(receipt)


def test_a_call_that_began_in_an_earlier_term_changes_nothing(group):
    open_table(group)
    handlers, drop = Handlers(group.primary.service), pb.TableRef(id=1).SerializeToString()

    async def call_late():
        handlers.open()
        handlers.close()
        group.hand_over(group.primary, {})
        await handlers.maintain("DropTable", Right.WRITE, drop, "")

    with pytest.raises(PostponedError, match="has ended"):
        asyncio.run(call_late())
    assert list(group.primary.service.hosted.tables) == [1]


def test_a_save_at_a_deposed_primary_is_sent_back_and_not_taken_for_a_failure_of_the_disk(
    group, tmp_path
):
    open_table(group)
    group.end_term()
    service, scan = group.primary.service, pb.ReadRowsRequest(table={"id": 1}, end=1)
    service._roots = Roots([str(tmp_path)])
    with pytest.raises(PostponedError, match="not the partition's primary"):
        service.call("SavePart", pb.SavePartRequest(scan=scan, path=f"{tmp_path}/part.parquet"))


def test_a_primary_stops_answering_pulls_before_its_backup_may_take_over(group):
    open_table(group)
    group.add("backup")
    pull = pb.PullRequest(table_id=1, keys=np.uint64(5).tobytes())

    def is_answered():
        try:
            return step(group.primary, "Pull", pull)
        except PostponedError:
            return False

    wait_until(is_answered)
    time.sleep(group.following.pop("backup").close())
    assert not is_answered()
    group.backups.remove("backup")
    assert is_answered()


def test_a_backup_makes_no_change_of_its_own_and_is_not_resumed_from_too_far_behind(group):
    open_table(group)
    copy = group.add("backup")
    with pytest.raises(PostponedError, match="not the partition's primary"):
        copy.service.call("DropTable", pb.TableRef(id=1))
    group.following.pop("backup").close()
    group.backups.remove("backup")
    step(group.primary, "Push", show_once(1))
    with pytest.raises(tf_ps.TableError, match="no longer at hand"):
        group.hand_over(group.primary, {"backup": copy})
