"""Writes all of a server's state to one file while changes go on, and reads it back."""

import json
import os
import weakref
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from tf_ps import _native
from tf_ps.config.table_settings import TableSettings
from tf_ps.errors import TableError
from tf_ps.protos import journal_pb2 as jb
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.server.hosted import Hosted, HostedTable
from tf_ps.server.wal import frames
from tf_ps.server.wal.calls import Calls

# Left to itself the kernel would flush gigabytes at the end, and the journal would queue behind.
_SYNC_BYTES = 16 << 20
_FRAME_BYTES = 128  # at most, of an empty shard's snapshot
PIECE_BYTES = 1 << 20

_Frame = tuple[int, list[bytes]]


class Snapshot:
    """Make it while holding the write lock. `write` takes that again to begin each shard."""

    def __init__(self, hosted: Hosted, journal: _native.Journal, calls: Calls) -> None:
        self.position, self._hosted, self._journal = journal.position, hosted, journal
        sessions, pieces = journal.session_state()
        state = jb.State.FromString(sessions)
        state.identity = hosted.identity.SerializeToString()
        calls.save(state)
        self._tables: list[tuple[int, weakref.ref[HostedTable], int]] = []
        for table in hosted.tables.values():
            rows = _native.Replayable(table.native)
            self._tables.append((table.id, weakref.ref(table), rows.salt))
            state.tables.add(
                info=table.info().SerializeToString(),
                readiness=rows.state,
                export_under_way=table.export_under_way,
                salt=rows.salt,
            )
        deletions = [b"".join(table.deletions) for table in hosted.tables.values()]
        self._state = [state.SerializeToString(), *deletions, *pieces]
        self.state_bytes = sum(map(len, self._state)) + _FRAME_BYTES * _native.SHARDS * len(
            state.tables
        )

    def write(self, path: Path, shard_lock: _native.FairLock) -> None:
        """It holds `shard_lock` while it copies a shard. Only pushes may change one without it."""
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            unsynced = _native.write_frame(descriptor, self.position, self._state, 0)
            with closing(self._shards(shard_lock)) as pieces:
                for position, parts in pieces:
                    unsynced += _native.write_frame(descriptor, position, parts, 0)
                    if unsynced > _SYNC_BYTES:
                        os.fdatasync(descriptor)
                        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
                        unsynced = 0
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def _shards(self, shard_lock: _native.FairLock) -> Generator[_Frame, None, None]:
        for table_id, original, salt in self._tables:
            for shard in range(_native.SHARDS):
                with shard_lock:
                    with self._journal.write_lock:
                        position, table = self._journal.position, self._hosted.tables.get(table_id)
                        # Dropped, or with other rows since a Reset: a replay will do the same.
                        if table is None or table is not original():
                            break
                        if (rows := _native.Replayable(table.native)).salt != salt:
                            break
                        copy = rows.snapshot_shard(shard)
                    try:
                        parts = self._piece(copy, table_id, shard)
                        while not copy.done:
                            yield position, parts
                            parts = self._piece(copy, table_id, shard)
                    finally:
                        copy.close()
                yield position, parts
        yield self._journal.position, [b""]

    def _piece(self, copy: _native.ShardSnapshot, table_id: int, shard: int) -> list[bytes]:
        self._journal.check_not_stopping()
        piece = copy.next_piece(PIECE_BYTES)
        name = jb.Image(table_id=table_id, shard=shard, more=not copy.done)
        return [name.SerializeToString(), piece]


def read(path: Path, hosted: Hosted, journal: _native.Journal, calls: Calls) -> int:
    """Returns the position up to which the journal must be replayed to make the state whole."""
    for number, frame in enumerate(frames.read(path)):
        journal.check_not_stopping()
        fields, *payloads = frame.parts
        if number == 0:
            state = jb.State.FromString(fields)
            journal.restore(fields, payloads[len(state.tables) :])
            calls.restore(state)
            _restore(state, payloads, hosted)
        elif (name := jb.Image.FromString(fields)).table_id:
            rows = _native.Replayable(hosted.tables[name.table_id].native)
            rows.restore_shard(name.shard, payloads[0], frame.position, name.more)
        else:
            return frame.position
    raise TableError(f"{path} is cut short.")


def _restore(state: jb.State, payloads: list[bytes], hosted: Hosted) -> None:
    hosted.identity = pb.Identity.FromString(state.identity)
    for saved, deletions in zip(state.tables, payloads, strict=False):
        info = pb.TableInfo.FromString(saved.info)
        table = hosted.add(info.id, info.name, TableSettings.from_json(json.loads(info.settings)))
        rows = _native.Replayable(table.native)
        rows.start(info.epoch, saved.salt, info.halvings.wide, info.halvings.vector)
        if saved.readiness != jb.Table.LOADING:
            table.native.end_load(saved.readiness == jb.Table.READY, info.step)
        table.complete, table.deletions = info.complete, [deletions]
        table.last_export, table.last_applied = info.last_export, info.last_applied
        table.export_under_way = saved.export_under_way
