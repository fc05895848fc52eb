"""Every call of protos/tf_ps.proto but Pull and Push. The embedded cluster calls it directly."""

import json
import logging
from typing import Any

from tf_ps import _native
from tf_ps.errors import TableError
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.server import streaming
from tf_ps.server.hosted import Hosted
from tf_ps.server.roots import Roots
from tf_ps.server.taking import take_rows
from tf_ps.settings.table_settings import TableSettings, check_name
from tf_ps.storage import parts, records
from tf_ps.storage.files import StorageOptions

logger = logging.getLogger("tf_ps")


class Service:
    def __init__(self, roots: Roots | None = None, storage_options: StorageOptions = None) -> None:
        self.hosted = Hosted()
        self._roots = roots or Roots()
        self._storage_options = storage_options

    def Identify(self, _: pb.Empty) -> pb.Identity:
        return self.hosted.identity

    def Claim(self, request: pb.Identity) -> pb.Identity:
        if not request.cluster_id or request.index >= request.count:
            raise ValueError("An identity needs a cluster id, and an index below its count.")
        with self.hosted.lock:
            mine = self.hosted.identity
            if not mine.cluster_id:
                mine = self.hosted.identity = request
                logger.info("This is server %d of %d.", mine.index, mine.count)
            elif mine.cluster_id == request.cluster_id and request.complete:
                mine.complete = True
            return mine

    def OpenTable(self, request: pb.OpenTableRequest) -> pb.TableInfo:
        self.hosted.check_identity(request.identity)
        name = check_name(request.name)
        settings = _settings(request.settings)
        with self.hosted.lock:
            table = next((t for t in self.hosted.tables.values() if t.name == name), None)
            if table is None and not (request.create and settings):
                known = ", ".join(sorted(t.name for t in self.hosted.tables.values())) or "none"
                raise TableError(f"There is no table '{name}' here. Its tables: {known}.")
            if table is None:
                assert settings
                if not request.id or request.id in self.hosted.tables:
                    raise ValueError("A new table needs an id of its own.")
                table = self.hosted.add(request.id, name, settings)
                logger.info("Made table '%s'.", name)
        if settings:
            table.check_schema(settings)
        return table.info()

    def SetPolicy(self, request: pb.SetPolicyRequest) -> pb.Empty:
        table = self.hosted[request.table]
        if settings := _settings(request.settings):
            table.check_schema(settings)
            table.native.set_policy(settings.to_native(self.hosted.identity.count))
            table.settings = settings
        table.complete = True
        return pb.Empty()

    def ListTables(self, request: pb.ListTablesRequest) -> pb.ListTablesResponse:
        self.hosted.check_identity(request.identity)
        return pb.ListTablesResponse(tables=[t.info() for t in list(self.hosted.tables.values())])

    def DescribeTable(self, request: pb.DescribeTableRequest) -> pb.TableInfo:
        return self.hosted[request.table].info(request.with_totals)

    def DropTable(self, request: pb.TableRef) -> pb.Empty:
        with self.hosted.lock:
            dropped = self.hosted.tables.pop(request.id, None)
        if dropped:
            logger.info("Dropped table '%s'.", dropped.name)
        return pb.Empty()

    def Shrink(self, request: pb.ShrinkRequest) -> pb.Count:
        native = self.hosted[request.table].native
        if request.age:
            native.age()
        return pb.Count(count=native.decay_and_evict() if request.evict else 0)

    def Reset(self, request: pb.ResetRequest) -> pb.Empty:
        table = self.hosted[request.table]
        with self.hosted.lock:
            if request.epoch <= table.native.describe(False)["epoch"]:
                raise TableError(f"Another process is clearing or loading '{table.name}' too.")
            table.native.reset(request.epoch, request.loading)
            table.last_export = table.last_applied = table.export_under_way = ""
        return pb.Empty()

    def EndLoad(self, request: pb.EndLoadRequest) -> pb.Empty:
        table = self.hosted[request.table]
        with self.hosted.lock:
            table.native.check_epoch(request.epoch)
            table.last_export, table.last_applied = request.last_export, request.last_applied
            table.native.end_load(request.complete, request.step)
        return pb.Empty()

    def ReadRows(self, request: pb.ReadRowsRequest) -> pb.ReadRowsResponse:
        table = self.hosted[request.table]
        if request.keys:
            keys = records.unpack_keys(request.keys)
            size = len(keys) * records.record_type(table.settings, request.with_state).itemsize
            if size > 4 * records.BLOCK_BYTES:
                raise ValueError(f"These keys' rows could take {size} bytes. Ask for fewer.")
            return pb.ReadRowsResponse(records=table.native.read(keys, request.with_state))
        wanted = request.selection
        if wanted.kind in (pb.Selection.BASE, pb.Selection.DELTA):
            table.check_export(wanted.export_id)
        selection = _native.Selection(
            wanted.kind,
            wanted.min_score,
            wanted.max_unseen_days,
            wanted.min_delta_score,
            wanted.min_show,
        )
        span = request.epoch, request.cursor, request.end
        block, cursor, withdrawn = table.native.scan(
            *span, records.BLOCK_BYTES, request.with_state, selection
        )
        return pb.ReadRowsResponse(records=block, cursor=cursor, withdrawn=withdrawn)

    def WriteRows(self, request: pb.WriteRowsRequest) -> pb.Empty:
        table = self.hosted[request.table]
        deletions = records.unpack_keys(request.pending_deletions)
        table.native.write(request.epoch, request.records, request.with_state, request.mode)
        table.native.add_pending_deletions(deletions)
        table.last_applied = request.applied or table.last_applied
        return pb.Empty()

    def EraseRows(self, request: pb.EraseRowsRequest) -> pb.Count:
        native = self.hosted[request.table].native
        return pb.Count(count=native.erase(records.unpack_keys(request.keys)))

    def TakeRows(self, request: pb.TakeRowsRequest) -> pb.Empty:
        take_rows(self.hosted, request)
        return pb.Empty()

    def BeginExport(self, request: pb.ExportRequest) -> pb.Empty:
        table = self.hosted[request.table]
        table.export_under_way = request.id
        table.deletions = table.native.begin_export()
        return pb.Empty()

    def CommitExport(self, request: pb.ExportRequest) -> pb.Empty:
        table = self.hosted[request.table]
        table.check_export(request.id)
        table.native.commit_export()
        table.last_export, table.export_under_way, table.deletions = request.id, "", b""
        return pb.Empty()

    def ReadDeletions(self, request: pb.ReadDeletionsRequest) -> pb.ReadDeletionsResponse:
        table = self.hosted[request.table]
        if request.export_id:
            table.check_export(request.export_id)
        keys = table.deletions if request.export_id else table.native.pending_deletions()
        start = 8 * request.offset
        return pb.ReadDeletionsResponse(keys=keys[start : start + 4 * records.BLOCK_BYTES])

    def CanReach(self, request: pb.CanReachRequest) -> pb.CanReachResponse:
        return pb.CanReachResponse(reachable=self._roots.contain(request.path))

    def SavePart(self, request: pb.SavePartRequest) -> pb.SavePartResponse:
        request.path = self._roots.check(request.path)
        settings = self.hosted[request.scan.table].settings
        return streaming.save_part(self.ReadRows, request, settings, self._storage_options)

    def VerifyPart(self, request: pb.PartRequest) -> pb.Empty:
        request.part.path = self._roots.check(request.part.path)
        settings = self.hosted[request.write.table].settings
        parts.verify(request.part, settings, request.write.with_state, self._storage_options)
        return pb.Empty()

    def LoadPart(self, request: pb.PartRequest) -> pb.Empty:
        path, write = self._roots.check(request.part.path), request.write
        table, me = self.hosted[write.table], self.hosted.identity
        for block in parts.read(path, table.settings, write.with_state, self._storage_options):
            mine = records.select(block, records.servers_of(block["key"], me.count) == me.index)
            table.native.write(write.epoch, mine.tobytes(), write.with_state, write.mode)
        return pb.Empty()


def _settings(text: str) -> TableSettings | None:
    fields: Any = json.loads(text) if text else None
    return None if fields is None else TableSettings.from_json(fields)
