"""A service that keeps being restarted from its directory, beside one that never is."""

import itertools
import json
import os
import shutil
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import tf_ps
from tests import jobs
from tests.jobs import wait_until
from tests.server.history import IDENTITY, History, contents, perform, recovered
from tests.servers import newest
from tests.support import SOAK
from tf_ps import _native
from tf_ps.protos import journal_pb2 as jb
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.server import passes
from tf_ps.server.service import Service
from tf_ps.server.wal import frames
from tf_ps.server.wal.snapshot import Snapshot
from tf_ps.storage.records import record_type


class Pair:
    def __init__(self, path, seed, **history):
        self.path, self.twin, self.service = path, Service(), recovered(path)
        self.history, self.made = History(self.twin, seed, **history), Counter()

    def change(self, count=1, **kinds):
        for _ in range(count):
            method, request = self.history.next(**kinds)
            answer = perform(self.twin, method, request)
            assert perform(self.service, method, request) == answer
            self.made[method] += not isinstance(answer, str)

    def both(self, method, request):
        assert perform(self.service, method, request) == perform(self.twin, method, request)

    def restart(self):
        self.service.journal.close()
        self.service = recovered(self.path)
        assert contents(self.service) == contents(self.twin)


def meanwhile(monkeypatch, work):
    """Runs `work` between any two pieces of a snapshot."""
    shards = Snapshot.frames

    def interleaved(*arguments):
        for position, parts in shards(*arguments):
            yield position, parts
            work(parts)

    monkeypatch.setattr(Snapshot, "frames", interleaved)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(n, marks=SOAK) for n in range(3, 16))])
def test_any_changes_come_back_to_the_bit_also_from_amid_a_snapshot(
    tmp_path, monkeypatch, request, seed
):
    if seed:
        request.getfixturevalue("small_pieces")
    if seed % 2:  # passes then take several entries
        monkeypatch.setattr("tf_ps.server.passes.PASS_BYTES", 10_000)
    pair, random = Pair(tmp_path, seed, tiers=seed % 4 >= 2), np.random.default_rng(seed)
    meanwhile(monkeypatch, lambda parts: pair.change(int(random.random() < 0.4), after=parts))
    for _ in range(12):
        pair.change(30)
        if random.random() < 0.7:
            pair.service.journal.compact()
            pair.change(int(random.integers(20)))
        pair.restart()
    assert len(+pair.made) >= 13
    assert len(list(tmp_path.glob("snapshot-*"))) == 1
    pair.service.journal.close()


def test_a_large_table_evicts_the_same_rows_however_they_came_to_lie(tmp_path):
    """Its cutoff is from a sample, and a snapshot closes the gaps that erased rows left."""
    pair, ref = Pair(tmp_path, 0), pb.TableRef(id=1)
    both = pair.both

    def push(first, last):
        counts = np.random.default_rng(first).random((last - first, 2), np.float32)
        keys = np.arange(first, last, dtype=np.uint64)
        both("Push", pb.PushRequest(table_id=1, keys=keys.tobytes(), counts=counts.tobytes()))

    settings = json.dumps({"dim": 1, "retention": {"max_bytes": 44 * 200_000}})
    both("Claim", IDENTITY)
    fields = {"name": "t", "create": True, "id": 1, "settings": settings}
    both("OpenTable", pb.OpenTableRequest(identity=IDENTITY, **fields))
    push(1, 190_000)
    holes = np.arange(1, 190_000, 7, dtype=np.uint64)
    both("EraseRows", pb.EraseRowsRequest(table=ref, keys=holes.tobytes()))
    pair.service.journal.compact()
    pair.restart()
    push(200_000, 260_000)
    assert pair.twin.hosted[ref].info().evicted_for_memory > 20_000
    pair.restart()
    pair.service.journal.close()


def test_a_death_at_any_step_of_a_compaction_loses_nothing(tmp_path, monkeypatch):
    pair, copies = Pair(tmp_path / "live", 3), []

    def before(function):
        def copying(*arguments, **options):
            copy = shutil.copytree(pair.path, tmp_path / str(len(copies)))
            copies.append((copy, contents(pair.twin)))
            return function(*arguments, **options)

        return copying

    pair.service.journal._write_behind.close()  # whose flushes are no steps of a compaction
    pair.change(40)
    pair.service.journal.compact()
    pair.change(20)
    shards = iter(range(1000))
    with monkeypatch.context() as patch:
        meanwhile(patch, lambda _: pair.change(next(shards) % 20 == 0, across_tables=False))
        for name in ("fsync", "fdatasync", "ftruncate", "rename", "unlink"):
            patch.setattr(os, name, before(getattr(os, name)))
        pair.service.journal.compact()
    pair.service.journal.close()
    assert len(copies) >= 7
    for copy, expected in copies:
        service = recovered(copy)
        assert contents(service) == expected
        service.journal.close()
        assert not (copy / "draft").exists()
        assert len(list(copy.glob("snapshot-*"))) == 1


@pytest.fixture
def written(tmp_path):
    """A directory with a snapshot, and the state and the journal's length after each change."""
    pair, states = Pair(tmp_path, 5, keys=100), {}
    pair.change(20)
    pair.service.journal.compact()
    while len(states) < 10 or np.diff([*states])[-1] < 600:  # the last is longer than a sector
        pair.change()
        states[newest(tmp_path, "journal").stat().st_size] = contents(pair.twin)
    pair.service.journal.close()
    return states


def test_a_torn_tail_is_dropped_and_the_journal_goes_on(tmp_path, written, caplog):
    journal, (*_, whole, end) = newest(tmp_path, "journal"), written
    data = journal.read_bytes()
    cuts = [data[:at] for at in (whole + 1, whole + 43, whole + 44, whole + 50, end - 1)]
    blank = [data[:at].ljust(end, b"\0") for at in (whole, whole - whole % 512 + 512)]
    for torn in (*cuts, *blank, data[:whole] + b"TFP2TFPS" * 15):
        journal.write_bytes(torn)
        service = recovered(tmp_path)
        assert contents(service) == written[whole]
        service.call("DropTable", pb.TableRef(id=1))
        service.journal.close()
        service = recovered(tmp_path)
        assert 1 not in service.hosted.tables
        service.journal.close()
    assert caplog.text.count("Dropped a torn change") == 8


@pytest.mark.parametrize("kind", ["journal", "snapshot"])
def test_damage_anywhere_else_is_refused_by_name_and_left_as_it_is(tmp_path, written, kind):
    file = newest(tmp_path, kind)
    data = file.read_bytes()
    end = sorted(written)[-2] if kind == "journal" else len(data)
    last_header = range(end, min(end + frames.HEADER_BYTES, len(data)), 5)
    anywhere = np.random.default_rng(0).integers(end, size=25)
    for at in (*range(0, 72, 3), *anywhere, *last_header, len(data) - 1):
        damaged = data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]
        file.write_bytes(damaged)
        with pytest.raises(tf_ps.TableError, match=f"{file} is damaged at byte"):
            recovered(tmp_path)
        assert file.read_bytes() == damaged


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: newest(path, "journal").unlink(), "a file is missing"),
        (lambda path: newest(path, "snapshot").unlink(), "a file is missing"),
        (lambda path: os.truncate(newest(path, "snapshot"), 0), "cut short"),
        (lambda path: (path / "format.json").unlink(), "not a server's data directory"),
        (lambda path: (path / "format.json").write_text("[]"), "format.json is damaged"),
        (
            lambda path: (path / "format.json").write_text(
                '{"format": "tf_ps data directory", "version": 3}'
            ),
            "of version 3, and this tf_ps reads up to version 2",
        ),
    ],
)
def test_a_directory_that_is_not_whole_is_refused(tmp_path, written, harm, message):
    harm(tmp_path)
    with pytest.raises(tf_ps.TableError, match=message):
        recovered(tmp_path)


def test_a_snapshot_is_refused_without_the_changes_made_during_it(tmp_path, monkeypatch):
    pair = Pair(tmp_path, 5, keys=100)
    pair.change(20)
    meanwhile(monkeypatch, lambda _: pair.change(across_tables=False))
    pair.service.journal.compact()
    pair.service.journal.close()
    os.truncate(newest(tmp_path, "journal"), 0)
    with pytest.raises(tf_ps.TableError, match="lacks change"):
        recovered(tmp_path)


def test_after_a_power_loss_a_hole_among_changes_not_yet_flushed_is_a_torn_tail(tmp_path):
    for last_flushed, torn in ((1, True), (2, False)):
        with (path := tmp_path / "journal").open("wb") as file:
            for position, safe in ((1, 0), (2, 1), (3, last_flushed)):
                size = file.write(_native.frame_head(position, [b"change"], safe) + b"change")
            file.seek(size)
            file.write(bytes(size))
        with pytest.raises(frames.Damage) as caught:
            list(frames.read(path))
        assert frames.is_torn_tail(caught.value, 2) == torn


@pytest.mark.parametrize("sync", [False, True])
def test_only_sync_flushes_each_change_before_its_answer(tmp_path, sync):
    service = recovered(tmp_path, sync=sync)
    service.call("Claim", IDENTITY)
    assert service.journal.native.flushes == sync
    service.journal.close()


def test_the_newest_file_is_flushed_in_the_background(tmp_path, monkeypatch):
    flushed, flush = [], os.fdatasync

    def noting(descriptor):
        flushed.append(os.fstat(descriptor))
        flush(descriptor)

    def is_flushed():
        file = newest(tmp_path, "journal").stat()
        return (file.st_ino, file.st_size) in [(each.st_ino, each.st_size) for each in flushed]

    pair = filled(tmp_path, 10)
    monkeypatch.setattr(os, "fdatasync", noting)
    for step in (1, 2):
        pair.service.journal.compact()
        pair.both("Push", showing([1], step))
        wait_until(is_flushed)
    pair.service.journal.close()


def claim_on_a_disk_that_cannot_flush():
    os.fdatasync = lambda _: os.fsync(os.pipe()[1])
    recovered(Path("data")).call("Claim", IDENTITY)
    time.sleep(60)


def test_a_failed_flush_in_the_background_stops_the_server(tmp_path):
    done = jobs.run(jobs.command_for(claim_on_a_disk_that_cannot_flush), False, cwd=tmp_path)
    assert done.returncode == os.EX_IOERR and "Invalid argument" in done.stderr


def filled(path, rows, **settings):
    """A pair whose table 1 has been shown so many keys, each up to twice."""
    pair = Pair(path, 0)
    pair.both("Claim", IDENTITY)
    table = {"name": "t", "create": True, "id": 1, "settings": json.dumps({"dim": 1, **settings})}
    pair.both("OpenTable", pb.OpenTableRequest(identity=IDENTITY, **table))
    pair.both("Push", showing(range(1, rows + 1), 0))
    return pair


def showing(keys, seed, **fields):
    counts = np.zeros((len(keys), 2), np.float32)
    counts[:, 0] = 2 * np.random.default_rng(seed).random(len(keys))
    keys, ones = np.uint64(keys).tobytes(), np.ones(len(keys), np.float32).tobytes()
    fields = {"gradients": ones, "learning_rate": 0.1, "step": seed, **fields}
    return pb.PushRequest(table_id=1, keys=keys, counts=counts.tobytes(), **fields)


def test_pushes_between_the_pieces_of_a_shard_do_not_show_in_its_snapshot(
    tmp_path, monkeypatch, small_pieces
):
    """They change rows, add some, fill gaps, earn vectors, evict, and begin a decay."""
    admission, retention = {"type": "Count", "shows": 2}, {"max_bytes": 150_000}
    pair = filled(tmp_path, 3000, admission=admission, retention=retention)
    gaps = np.arange(1, 3000, 5, dtype=np.uint64).tobytes()
    pair.both("EraseRows", pb.EraseRowsRequest(table=pb.TableRef(id=1), keys=gaps))
    random, seeds = np.random.default_rng(0), itertools.count(1)

    def push(_):
        seed, keys = next(seeds), np.unique(random.integers(1, 6000, 100))
        pair.both("Push", showing(keys, seed, halvings=0.01 * (seed > 100)))

    monkeypatch.setattr("tf_ps.server.wal.snapshot.PIECE_BYTES", 400)
    meanwhile(monkeypatch, push)
    pair.service.journal.compact()
    assert next(seeds) > 3 * _native.SHARDS
    assert pair.twin.hosted.tables[1].info().evicted_for_memory > 0
    pair.restart()
    pair.service.journal.close()


@pytest.mark.parametrize("entry", [20, _native.SHARDS])
@pytest.mark.parametrize("with_snapshot", [False, True])
def test_a_shrink_that_a_stop_cuts_short_is_finished_once_and_its_answer_kept(
    tmp_path, monkeypatch, small_pieces, with_snapshot, entry
):
    pair = filled(tmp_path, 3000, retention={"decay": 0.5, "min_score": 0.05})
    request = pb.ShrinkRequest(table=pb.TableRef(id=1), age=True, evict=True)
    recording, entries = pair.service.journal.recording, itertools.count()

    def stopping_midway(*arguments):
        if next(entries) == entry:
            if with_snapshot:
                pair.service.journal.compact()
            pair.service.journal.stop()
        return recording(*arguments)

    monkeypatch.setattr("tf_ps.server.passes.PASS_BYTES", 1)
    monkeypatch.setattr(pair.service.journal, "recording", stopping_midway)
    with pytest.raises(tf_ps.ServerUnavailableError, match="stopping"):
        pair.service.call("Shrink", request, "the call")
    evicted = pair.twin.call("Shrink", request)
    left = pair.service.hosted.tables[1].info().rows - (3000 - evicted.count)
    assert 0 < left < evicted.count if entry < _native.SHARDS else left == 0
    for _ in range(2):
        pair.restart()
        assert pair.service.journal.calls.answers["the call"] == evicted.SerializeToString()
    pair.service.journal.close()


def test_a_push_amid_the_sweep_of_a_shrink_comes_after_it_also_in_a_replay(
    tmp_path, monkeypatch, small_pieces
):
    pair = filled(tmp_path, 3000, retention={"decay": 0.5, "min_score": 0.05})
    request = pb.ShrinkRequest(table=pb.TableRef(id=1), age=True, evict=True)
    evicted, finish = pair.twin.call("Shrink", request), passes.finish

    def pushing_first(table, method, shards):
        if shards:
            assert table.info_at_once().rows == 3000
            pair.both("Push", showing(range(1, 4000, 7), 1))
        return finish(table, method, shards)

    monkeypatch.setattr(passes, "finish", pushing_first)
    assert pair.service.call("Shrink", request) == evicted
    assert contents(pair.service) == contents(pair.twin)
    pair.restart()
    pair.service.journal.close()


def test_a_table_with_a_large_budget_evicts_from_one_shard_at_a_time_also_in_a_replay(
    tmp_path, small_pieces
):
    rows = 270_000
    pair = filled(tmp_path, rows, retention={"max_bytes": 44 * rows})
    pair.both("Push", showing(range(rows + 1, rows + 11), 1))
    table = pair.twin.hosted.tables[1]
    assert 0 < table.info().evicted_for_memory < rows / _native.SHARDS / 5
    for seed in range(2, 32):
        pair.both("Push", showing(range(seed * rows, seed * rows + 3000), seed))
        assert 0.99 * rows < table.info().rows <= rows
    kept = table.native.read(np.arange(1, rows, dtype=np.uint64), False, False)
    shows = np.frombuffer(kept, record_type(table.settings, False))["show"]
    # A quarter of all keys have gone, and their shows were spread evenly from 0 to 2.
    assert (shows.min() > 0.3, (shows > 0.7).sum()) == (True, pytest.approx(0.65 * rows, 0.01))
    pair.restart()
    pair.service.journal.close()


@pytest.mark.parametrize("version", [1, 2])
def test_a_directory_of_each_version_opens(tmp_path, version):
    """Its snapshot was taken amid changes, and its journal has changes of many kinds."""
    sample = Path(__file__).parents[1] / "formats" / f"journal_v{version}"
    expected = json.loads((sample / "expected.json").read_text())
    recovered(shutil.copytree(sample / "data", tmp_path / "data")).journal.close()
    assert json.loads((tmp_path / "data" / "format.json").read_text())["version"] == 2
    service = recovered(tmp_path / "data")
    sessions = jb.State.FromString(service.journal.native.session_state()[0]).sessions
    answers = service.journal.calls.answers
    assert {str(session.id): session.done for session in sessions} == expected["sessions"]
    assert {call: answer.hex() for call, answer in answers.items()} == expected["answers"]
    assert [table.name for table in service.hosted.tables.values()] == list(expected["tables"])
    for table in service.hosted.tables.values():
        wanted, info = expected["tables"][table.name], table.info()
        assert {name: getattr(info, name) for name in wanted["info"]} == wanted["info"]
        assert np.frombuffer(table.native.pending_deletions(), "u8").tolist() == wanted["deletions"]
        packed = table.native.read(np.arange(100, dtype=np.uint64), True, False)
        rows = np.frombuffer(packed, record_type(table.settings, True))
        for name, values in wanted["rows"].items():
            np.testing.assert_allclose(rows[name], values, rtol=1e-6)
    service.call("DropTable", pb.TableRef(id=table.id))  # a new frame after the old ones
    before = contents(service)
    service.journal.close()
    service = recovered(tmp_path / "data")
    assert contents(service) == before
    service.journal.close()
