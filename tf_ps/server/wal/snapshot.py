"""Writes all of a server's state to one file while changes go on, and reads it back."""

import json
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from tf_ps import _native
from tf_ps.config.table_settings import TableSettings
from tf_ps.errors import TableError
from tf_ps.protos import journal_pb2 as jb
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.server.hosted import Hosted, HostedTable
from tf_ps.server.wal import frames
from tf_ps.server.wal.session_state import SessionState

# Left to itself the kernel would flush gigabytes at the end, and the journal would queue behind.
_SYNC_BYTES = 16 << 20
_FRAME_BYTES = 128  # at most, of an empty shard's snapshot


class Snapshot:
    """Make it while holding the write lock. `write` takes that lock again for each shard."""

    def __init__(self, hosted: Hosted, session_state: SessionState, position: int) -> None:
        self.position, self._hosted = position, hosted
        state = jb.State(identity=hosted.identity.SerializeToString())
        session_state.save(state)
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
        deletions = [table.deletions for table in hosted.tables.values()]
        self._state = [state.SerializeToString(), *deletions, *session_state.pieces()]
        self.state_bytes = sum(map(len, self._state)) + _FRAME_BYTES * _native.SHARDS * len(
            state.tables
        )

    def write(self, path: Path, write_lock: threading.Lock, now: Callable[[], int]) -> None:
        """`now` gives the journal's position, or raises to give the snapshot up."""
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            unsynced = frames.write(descriptor, self.position, self._state)
            for position, parts in self._shards(write_lock, now):
                if (unsynced := unsynced + frames.write(descriptor, position, parts)) > _SYNC_BYTES:
                    os.fdatasync(descriptor)
                    unsynced = 0
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def _shards(
        self, write_lock: threading.Lock, now: Callable[[], int]
    ) -> Iterator[tuple[int, list[bytes]]]:
        for table_id, original, salt in self._tables:
            for shard in range(_native.SHARDS):
                with write_lock:
                    position, table = now(), self._hosted.tables.get(table_id)
                    # Dropped, or with other rows since a Reset: a replay will do the same.
                    if table is None or table is not original():
                        break
                    if (rows := _native.Replayable(table.native)).salt != salt:
                        break
                    saved = rows.snapshot_shard(shard)
                name = jb.Image(table_id=table_id, shard=shard)
                yield position, [name.SerializeToString(), saved]
        yield now(), [b""]


def read(path: Path, hosted: Hosted, session_state: SessionState, go_on: Callable[[], None]) -> int:
    """Returns the position up to which the journal must be replayed to make the state whole."""
    for number, frame in enumerate(frames.read(path)):
        go_on()
        if number == 0:
            _restore(jb.State.FromString(frame.parts[0]), frame.parts[1:], hosted, session_state)
        elif (name := jb.Image.FromString(frame.parts[0])).table_id:
            rows = _native.Replayable(hosted.tables[name.table_id].native)
            rows.restore_shard(name.shard, frame.parts[1], frame.position)
        else:
            return frame.position
    raise TableError(f"{path} is cut short.")


def _restore(
    state: jb.State, payloads: list[bytes], hosted: Hosted, session_state: SessionState
) -> None:
    hosted.identity = pb.Identity.FromString(state.identity)
    session_state.restore(state, payloads[len(state.tables) :])
    for saved, deletions in zip(state.tables, payloads, strict=False):
        info = pb.TableInfo.FromString(saved.info)
        table = hosted.add(info.id, info.name, TableSettings.from_json(json.loads(info.settings)))
        rows = _native.Replayable(table.native)
        rows.start(info.epoch, saved.salt, info.halvings.wide, info.halvings.vector)
        if saved.readiness != jb.Table.LOADING:
            table.native.end_load(saved.readiness == jb.Table.READY, info.step)
        table.complete, table.deletions = info.complete, deletions
        table.last_export, table.last_applied = info.last_export, info.last_applied
        table.export_under_way = saved.export_under_way
