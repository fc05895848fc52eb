"""Makes a journaled change again."""

from tf_ps import _native
from tf_ps.protos import journal_pb2 as jb
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.server import passes
from tf_ps.server.service import FREEING_CALLS, Service, parse_request

_NO_CALLS = ("Push", "Piece", "Job", "Lock", "Unlock")
# What these do to a shard depends on no other shard or table, so they may happen between the shards
# of a snapshot (see cc/table/shard_snapshot.h). Any other change waits for its end, and is replayed
# on the whole state.
SHARD_BY_SHARD = {
    *(*_NO_CALLS, "Claim", "OpenTable", "SetPolicy", "DropTable", "Shrink", "Reset"),
    *("EndLoad", "ReadRows", "WriteRows", "EraseRows", "BeginExport", "CommitExport"),
}


def replay(service: Service, position: int, parts: list[bytes]) -> _native.Table | None:
    """Returns the table that it leaves with upkeep to finish, if any."""
    entry, request = jb.Entry.FromString(parts[0]), parts[1]
    table = service.hosted.tables.get(entry.table_id)
    if entry.method not in SHARD_BY_SHARD:
        end_replay(service)
    elif table:
        _native.Replayable(table.native).replay_at(position)

    if entry.method == "ReadRows":
        scan = pb.ReadRowsRequest.FromString(request)
        while scan.cursor < scan.end:
            scan.cursor = service.ReadRows(scan).cursor
    elif entry.method in passes.METHODS:
        shards = range(entry.shards.first, entry.shards.end or _native.SHARDS)
        call = parse_request(entry.method, request)
        passes.begin(service.hosted[call.table], entry.method, call, shards)
    elif entry.method not in _NO_CALLS:
        getattr(service, entry.method)(parse_request(entry.method, request))

    if table and entry.method == "BeginExport":
        table.deletions[-1] = parts[2]
    service.hosted.native.redo(position, parts[0], request)
    return table.native if table and entry.method in passes.METHODS | FREEING_CALLS else None


def end_replay(service: Service) -> None:
    for table in service.hosted.tables.values():
        rows = _native.Replayable(table.native)
        rows.replay_at(0)
        rows.forget_evictions()
