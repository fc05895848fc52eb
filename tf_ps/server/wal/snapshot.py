"""All of a server's state as frames, taken while changes go on: for a file, or for a backup."""

import json
import weakref
from collections.abc import Generator

from tf_ps import _native
from tf_ps.config.table_settings import TableSettings
from tf_ps.protos import journal_pb2 as jb
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.server.hosted import Hosted, HostedTable
from tf_ps.server.wal.calls import Calls

_FRAME_BYTES = 128  # at most, of an empty shard's snapshot
PIECE_BYTES = 1 << 20

_Frame = tuple[int, list[bytes]]


class Snapshot:
    """Make it while holding the write lock. `frames` takes that again to begin each shard."""

    def __init__(
        self, hosted: Hosted, journal: _native.Journal, calls: Calls, shard_lock: _native.FairLock
    ) -> None:
        """It holds `shard_lock` while it copies a shard. Only pushes may change one without it."""
        self.position, self._hosted, self._journal = journal.position, hosted, journal
        self._shard_lock = shard_lock
        sessions, pieces = journal.session_state()
        state = jb.State.FromString(sessions)
        state.identity = hosted.identity.SerializeToString()
        calls.save(state)
        self._tables: list[tuple[int, weakref.ref[HostedTable], int]] = []
        for table in hosted.tables.values():
            rows = _native.Replayable(table.native)
            self._tables.append((table.id, weakref.ref(table), rows.salt))
            state.tables.add(
                info=table.info_at_once().SerializeToString(),
                readiness=rows.state,
                export_under_way=table.export_under_way,
                salt=rows.salt,
            )
        deletions = [b"".join(table.deletions) for table in hosted.tables.values()]
        self._state = [state.SerializeToString(), *deletions, *pieces]
        self.state_bytes = sum(map(len, self._state)) + _FRAME_BYTES * _native.SHARDS * len(
            state.tables
        )

    def frames(self, pins: _native.Pins | None = None) -> Generator[_Frame, None, None]:
        """With `pins` it names the rows on disk, and does not copy them. Close it after use."""
        yield self.position, self._state
        for table_id, original, salt in self._tables:
            for shard in range(_native.SHARDS):
                with self._shard_lock:
                    self._finish_upkeep(table_id, shard)
                    with self._journal.write_lock:
                        position, table = self._journal.position, self._hosted.tables.get(table_id)
                        # Dropped, or with other rows since a Reset: a replay will do the same.
                        if table is None or table is not original():
                            break
                        if (rows := _native.Replayable(table.native)).salt != salt:
                            break
                        copy = rows.snapshot_shard(shard, pins)
                    try:
                        parts = self._piece(copy, table_id, shard)
                        while not copy.done:
                            yield position, parts
                            parts = self._piece(copy, table_id, shard)
                    finally:
                        copy.close()
                yield position, parts
        yield self._journal.position, [b""]

    def _finish_upkeep(self, table_id: int, shard: int) -> None:
        if table := self._hosted.tables.get(table_id):
            table.native.finish_upkeep(shard, shard + 1)

    def _piece(self, copy: _native.ShardSnapshot, table_id: int, shard: int) -> list[bytes]:
        self._journal.check_not_stopping()
        name = jb.Image(table_id=table_id, shard=shard, names_segments=copy.names_segments)
        piece = copy.next_piece(PIECE_BYTES)
        name.more, name.evicted_by_last_shrink = not copy.done, copy.evicted_by_last_shrink
        return [name.SerializeToString(), piece]


class SnapshotReader:
    """A shard ignores changes until its own frames have come, since those will hold them."""

    def __init__(self, hosted: Hosted, journal: _native.Journal, calls: Calls) -> None:
        self._hosted, self._journal, self._calls = hosted, journal, calls
        self._has_state, self.pins = False, _native.Pins()

    def take(self, position: int, parts: list[bytes]) -> bool:
        """Returns whether that was the last frame."""
        self._journal.check_not_stopping()
        fields, *payloads = parts
        if not self._has_state:
            state, self._has_state = jb.State.FromString(fields), True
            self._journal.restore(fields, payloads[len(state.tables) :])
            self._calls.restore(state)
            _restore(state, payloads, self._hosted)
            return False
        if (name := jb.Image.FromString(fields)).table_id:
            rows = _native.Replayable(self._hosted.tables[name.table_id].native)
            rows.replay_at(0)
            if name.names_segments:
                rows.restore_segments(name.shard, payloads[0], self.pins)
            else:
                evicted = name.evicted_by_last_shrink
                rows.restore_shard(name.shard, payloads[0], position, name.more, evicted)
        return not name.table_id


def _restore(state: jb.State, payloads: list[bytes], hosted: Hosted) -> None:
    hosted.identity = pb.Identity.FromString(state.identity)
    for saved, deletions in zip(state.tables, payloads, strict=False):
        info = pb.TableInfo.FromString(saved.info)
        table = hosted.add(info.id, info.name, TableSettings.from_json(json.loads(info.settings)))
        rows = _native.Replayable(table.native)
        rows.start(info.epoch, saved.salt, info.halvings.wide, info.halvings.vector)
        if saved.readiness != jb.Table.LOADING:
            table.native.end_load(saved.readiness == jb.Table.READY, info.step)
        rows.await_snapshot()
        table.complete, table.deletions = info.complete, [deletions]
        table.last_export, table.last_applied = info.last_export, info.last_applied
        table.export_under_way = saved.export_under_way
