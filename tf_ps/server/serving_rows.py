"""The releases that a server keeps for `tf-ps serve`, for as long as someone holds them."""

import threading
import time
from dataclasses import dataclass, field

import numpy as np

from tf_ps import _native
from tf_ps.config.checks import integer
from tf_ps.config.table_settings import MAX_DIM
from tf_ps.errors import TableError
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.storage import records

LEASE_SECONDS = 120.0


@dataclass
class _Draft:
    id: int
    builder: _native.ServingRowsBuilder
    pieces: int = 0


@dataclass
class _Holder:
    ids: frozenset[int] = frozenset()
    renewed: float = 0.0
    draft: _Draft | None = None
    writing: threading.Lock = field(default_factory=threading.Lock)


class HostedServingRows:
    def __init__(self, tables: _native.HostedTables) -> None:
        self._tables, self._lock = tables, threading.Lock()
        self._holders: dict[int, _Holder] = {}
        self.rows: dict[int, _native.ServingRows] = {}

    def hold(self, request: pb.HoldServingRowsRequest) -> pb.HoldServingRowsResponse:
        with self._lock:
            holder = self._holders.setdefault(request.holder, _Holder())
            holder.ids, holder.renewed = frozenset(request.ids), time.monotonic()
            if (draft := holder.draft) and draft.id not in holder.ids:
                holder.draft = None
            sizes = {id: self.rows[id].bytes for id in holder.ids & self.rows.keys()}
        self._drop_unheld()
        return pb.HoldServingRowsResponse(bytes=sizes)

    def write(self, request: pb.WriteServingRowsRequest, servers: int) -> None:
        holder = self._holders.get(request.holder)
        if holder is None or request.id not in holder.ids:
            raise TableError(_LOST)
        keys = records.unpack_keys(request.keys)
        if (records.servers_of(keys, servers) != request.identity.index).any():
            raise ValueError(f"A key does not belong on server {request.identity.index}.")
        with holder.writing:
            # Taken out, so that a piece which fails leaves nothing to go on with.
            draft, holder.draft = holder.draft, None
            if request.id in self.rows:
                return
            if request.piece == 0:
                draft = _Draft(request.id, self._builder(request))
            if draft is None or (draft.id, draft.pieces) != (request.id, request.piece):
                raise TableError(_LOST)
            draft.builder.add(keys, np.frombuffer(request.values, np.float32))
            draft.pieces += 1
            if not request.last:
                holder.draft = draft
                return
            rows = draft.builder.finish()
        with self._lock:
            self.rows[request.id] = rows
            rows.host(self._tables, request.id)

    def forget_expired(self) -> None:
        with self._lock:
            since = time.monotonic() - LEASE_SECONDS
            self._holders = {id: each for id, each in self._holders.items() if each.renewed > since}
        self._drop_unheld()

    def forget_all(self) -> None:
        with self._lock:
            self._holders = {}
        self._drop_unheld()

    def _builder(self, request: pb.WriteServingRowsRequest) -> _native.ServingRowsBuilder:
        parent, clock = self.rows.get(request.parent), request.halvings
        if request.parent and parent is None:
            raise TableError(_LOST)
        form = integer("dim", request.dim, 1, MAX_DIM), request.wide, request.counts, request.int8
        return _native.ServingRowsBuilder(*form, parent, clock.wide, clock.vector)

    def _drop_unheld(self) -> None:
        with self._lock:
            held = {id for holder in self._holders.values() for id in holder.ids}
            unheld = self.rows.keys() - held
            for id in unheld:
                del self.rows[id]
                self._tables.drop_serving_rows(id)
        if unheld:
            _native.release_freed_memory()


_LOST = "This server has lost the serving rows that were being written, as in a restart."
