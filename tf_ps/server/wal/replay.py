"""Makes a journaled change again."""

from tf_ps import _native
from tf_ps.protos import journal_pb2 as jb
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.server.service import PASSES, Service, parse_request

# What these do to a shard depends on no other shard or table, so they may happen between the shards
# of a snapshot (see cc/table/shard_snapshot.h). Any other change waits for its end, and is replayed
# on the whole state.
SHARD_BY_SHARD = {
    *("Push", "Piece", "Claim", "OpenTable", "SetPolicy", "DropTable", "Shrink", "Reset"),
    *("EndLoad", "ReadRows", "WriteRows", "EraseRows", "BeginExport", "CommitExport"),
}


def replay(service: Service, entry: jb.Entry, payloads: list[bytes], position: int) -> None:
    table = service.hosted.tables.get(entry.table_id)
    if entry.method not in SHARD_BY_SHARD:
        end_replay(service)
    elif table:
        _native.Replayable(table.native).replay_at(position)

    if entry.method == "Push":
        service.hosted.native.apply(payloads[0])
    elif entry.method == "ReadRows":
        scan = pb.ReadRowsRequest.FromString(payloads[0])
        while scan.cursor < scan.end:
            scan.cursor = service.ReadRows(scan).cursor
    elif entry.method in PASSES:
        getattr(service, entry.method)(parse_request(entry.method, payloads[0]), _shards_of(entry))
    elif entry.method != "Piece":
        getattr(service, entry.method)(parse_request(entry.method, payloads[0]))

    if table and entry.method == "BeginExport":
        table.deletions[-1] = payloads[1]
    for eviction in entry.evictions:
        assert table
        shards = _shards_of(eviction)
        rows = _native.Replayable(table.native)
        rows.evict(eviction.round, eviction.cutoff, shards.start, shards.stop)


def _shards_of(message: jb.Entry | jb.Eviction) -> range:
    return range(message.shards.first, message.shards.end or _native.SHARDS)


def end_replay(service: Service) -> None:
    for table in service.hosted.tables.values():
        rows = _native.Replayable(table.native)
        rows.replay_at(0)
        rows.forget_evictions()
