"""The TakeRows call."""

from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.server.hosted import Hosted


def swap_rows(hosted: Hosted, request: pb.TakeRowsRequest) -> None:
    table, source = hosted[request.table], hosted[request.source]
    table.check_schema(source.settings)
    with hosted.lock:
        table.native.swap_in(source.native, request.epoch, request.replace)
        table.last_applied = request.applied
        if request.replace:
            table.last_export = table.export_under_way = ""
