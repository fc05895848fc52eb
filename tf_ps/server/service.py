"""Every call of protos/tf_ps.proto but `STEP_CALLS` and OpenLine, also for the embedded cluster."""

import json
import logging
from contextlib import suppress
from functools import partial
from typing import Any

from tf_ps import _native
from tf_ps.config.table_settings import TableSettings, check_name
from tf_ps.errors import ServerUnavailableError, TableError
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.rpc.protocol import PROTOCOL, SERVICE, staging_name
from tf_ps.server import passes
from tf_ps.server.hosted import Hosted, HostedTable
from tf_ps.server.limits import Limits
from tf_ps.server.roots import Roots
from tf_ps.server.serving_rows import HostedServingRows
from tf_ps.storage import parts, records, streaming
from tf_ps.storage.files import StorageOptions

logger = logging.getLogger("tf_ps")

_MAX_SETTINGS, _MAX_NESTING = 1 << 20, 256
_EXPORTS = (pb.Selection.BASE, pb.Selection.DELTA)
# A call that is not listed counts as a change: it is journaled, and needs the right to write.
_READS = {"Identify", "ListTables", "DescribeTable", "ReadDeletions"}
# These change a table only by way of the others, if at all.
INDIRECT_CALLS = {"CanReach", "SavePart", "VerifyPart", "LoadPart", "Lock", "Unlock", "Purge"}
INDIRECT_CALLS |= {"HoldServingRows", "WriteServingRows"}
# These can leave much memory to give back, which is best done outside the journal's order.
FREEING_CALLS = {"EraseRows", "SetPolicy"}
# From a client that takes no locks, these are refused while another client holds the table's.
_EXCLUSIVE = {"Shrink", "Reset", "EraseRows", "TakeRows", "BeginExport", "DropTable"}


class Service:
    def __init__(
        self,
        roots: Roots | None = None,
        storage_options: StorageOptions = None,
        limits: Limits | None = None,
    ) -> None:
        self.hosted, self.limits = Hosted(), limits or Limits()
        self.serving = HostedServingRows(self.hosted.native)
        self._roots = roots or Roots()
        self._storage_options = storage_options

    def call(self, method: str, request: Any, call_id: str = "") -> Any:
        """Makes a client's call, if the table's maintenance lock allows it."""
        ref = table_of(request)
        table = self.hosted.tables.get(ref.id)
        if table is None or method in ("Lock", "Unlock"):
            return self.make(method, request, call_id)
        response = self._make_if_allowed(table, ref.holder, method, request, call_id)
        if method in FREEING_CALLS:
            table.native.finish_upkeep()
        return response

    def _make_if_allowed(
        self, table: HostedTable, holder: int, method: str, request: Any, call_id: str
    ) -> Any:
        if not holder:
            if method in _EXCLUSIVE:
                table.lock.check_free(partial(self._clean_up, table))
            return self.make(method, request, call_id)
        with table.lock.held_by(holder):
            try:
                return self.make(method, request, call_id)
            except ServerUnavailableError:
                if not table.native.is_loading:
                    raise
                # Waiting would keep the lock from the load or the clear that could end this.
                raise TableError(
                    f"A load of table '{table.name}' has not ended. If the process that began it "
                    "has died, load the table again or clear it."
                ) from None

    def make(self, method: str, request: Any, call_id: str = "") -> Any:
        return getattr(self, method)(request)

    def clean_up_after_dead_clients(self) -> None:
        self.serving.forget_expired()
        for table in list(self.hosted.tables.values()):
            table.lock.if_expired(partial(self._clean_up, table))

    def _clean_up(self, table: HostedTable) -> None:
        """Pulls then get an error for a load that will not end, and staged rows free their room."""
        server = self.hosted.identity.index
        with suppress(TableError):  # the disk is full, or the table has just been dropped
            if table.native.is_loading:
                ref = pb.TableRef(id=table.id, name=table.name, server=server)
                self.make("EndLoad", pb.EndLoadRequest(table=ref, epoch=table.native.generation))
                fields = {"event": "load_abandoned", "table": table.name}
                logger.warning("The client loading '%s' has gone.", table.name, extra=fields)
            for other in list(self.hosted.tables.values()):
                if other.name == staging_name(table.id):
                    self.make("DropTable", pb.TableRef(id=other.id, name=other.name, server=server))

    def only_reads(self, method: str, request: Any) -> bool:
        """If so, the request is also made unable to change anything, whatever happens meanwhile."""
        if method == "OpenTable":
            exists = any(t.name == request.name for t in list(self.hosted.tables.values()))
            request.create = request.create and not exists
            return not request.create
        if method == "ReadRows":
            return bool(request.keys) or request.selection.kind not in _EXPORTS
        return method in _READS

    def Identify(self, _: pb.Empty) -> pb.Identity:
        answer = pb.Identity()
        answer.CopyFrom(self.hosted.identity)
        answer.protocol = PROTOCOL
        return answer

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
                if len(self.hosted.tables) >= self.limits.tables:
                    raise TableError(
                        f"This server has {self.limits.tables} tables, which is its --max-tables. "
                        f"Drop one to make '{name}'."
                    )
                table = self.hosted.add(request.id, name, settings)
                logger.info("Made table '%s'.", name, extra={"event": "made", "table": name})
        if settings:
            table.check_schema(settings)
        return table.info()

    def SetPolicy(self, request: pb.SetPolicyRequest) -> pb.Empty:
        table = self.hosted[request.table]
        if settings := _settings(request.settings):
            table.check_schema(settings)
            servers = self.hosted.identity.count
            self.hosted.cold_place.configure(table.native, settings.tiering, servers)
            table.native.set_policy(settings.to_native(servers))
            table.settings = settings
        table.complete = True
        return pb.Empty()

    def ListTables(self, request: pb.ListTablesRequest) -> pb.ListTablesResponse:
        self.hosted.check_identity(request.identity)
        return pb.ListTablesResponse(tables=[t.info() for t in list(self.hosted.tables.values())])

    def DescribeTable(self, request: pb.DescribeTableRequest) -> pb.TableInfo:
        table = self.hosted[request.table]
        if not request.after_load:
            return table.info(request.with_totals)
        table.native.check_not_loading()
        info = table.info(request.with_totals)
        table.native.check_not_loading()  # one may have begun meanwhile
        return info

    def DropTable(self, request: pb.TableRef) -> pb.Empty:
        with self.hosted.lock:
            dropped = self.hosted.drop(request.id)
        if dropped:
            fields = {"event": "dropped", "table": dropped.name}
            logger.info("Dropped table '%s'.", dropped.name, extra=fields)
        return pb.Empty()

    def Lock(self, request: pb.LockRequest) -> pb.LockResponse:
        if (table := self.hosted.tables.get(request.table.id)) is None:
            return pb.LockResponse(held=True)  # the next call says that it is gone, or drops it
        return table.lock.request(request, partial(self._clean_up, table))

    def Unlock(self, request: pb.TableRef) -> pb.Empty:
        if table := self.hosted.tables.get(request.id):
            table.lock.release(request.holder)
        return pb.Empty()

    def Shrink(self, request: pb.ShrinkRequest) -> pb.Count:
        return pb.Count(count=passes.run(self.hosted[request.table], "Shrink", request))

    def Reset(self, request: pb.ResetRequest) -> pb.Empty:
        table = self.hosted[request.table]
        with self.hosted.lock:
            if request.epoch <= table.native.generation:
                raise TableError(f"Another process is clearing or loading '{table.name}' too.")
            table.native.reset(
                request.epoch, request.loading, request.halvings.wide, request.halvings.vector
            )
            table.last_export = table.last_applied = table.export_under_way = ""
        return pb.Empty()

    def EndLoad(self, request: pb.EndLoadRequest) -> pb.Empty:
        table = self.hosted[request.table]
        with self.hosted.lock:
            table.native.check_generation(request.epoch)
            table.last_export, table.last_applied = request.last_export, request.last_applied
            table.native.end_load(request.complete, request.step)
        return pb.Empty()

    def ReadRows(self, request: pb.ReadRowsRequest) -> pb.ReadRowsResponse:
        table = self.hosted[request.table]
        extras = request.with_state, request.with_stamps
        if request.keys:
            keys = records.unpack_keys(request.keys)
            size = len(keys) * records.record_type(table.settings, *extras).itemsize
            if size > 4 * records.BLOCK_BYTES:
                raise ValueError(f"These keys' rows could take {size} bytes. Ask for fewer.")
            return pb.ReadRowsResponse(records=table.native.read(keys, *extras))
        wanted, most = request.selection, records.BLOCK_BYTES
        if wanted.kind in _EXPORTS:
            most //= 4  # it marks rows, so under a journal every push waits for it
            table.check_export(wanted.export_id)
        selection = _native.Selection(
            wanted.kind,
            wanted.min_score,
            wanted.max_unseen_days,
            wanted.min_delta_score,
            wanted.min_show,
        )
        span = request.epoch, request.cursor, request.end
        block, cursor, withdrawn = table.native.scan(*span, most, *extras, selection)
        return pb.ReadRowsResponse(records=block, cursor=cursor, withdrawn=withdrawn)

    def WriteRows(self, request: pb.WriteRowsRequest) -> pb.Empty:
        table = self.hosted[request.table]
        deletions = records.unpack_keys(request.pending_deletions)
        _write(table, request, request.records)
        table.native.add_pending_deletions(deletions)
        table.last_applied = request.applied or table.last_applied
        return pb.Empty()

    def EraseRows(self, request: pb.EraseRowsRequest) -> pb.Count:
        native = self.hosted[request.table].native
        return pb.Count(count=native.erase(records.unpack_keys(request.keys)))

    def Purge(self, _: pb.Empty) -> pb.Empty:
        for table in list(self.hosted.tables.values()):
            table.native.erase_dead_rows()
        return pb.Empty()

    def TakeRows(self, request: pb.TakeRowsRequest) -> pb.Empty:
        table, source = self.hosted[request.table], self.hosted[request.source]
        table.check_schema(source.settings)
        with self.hosted.lock:
            table.native.swap_in(source.native, request.epoch, request.replace)
            table.last_applied = request.applied
            if request.replace:
                table.last_export = table.export_under_way = ""
        return pb.Empty()

    def BeginExport(self, request: pb.ExportRequest) -> pb.Empty:
        passes.run(self.hosted[request.table], "BeginExport", request)
        return pb.Empty()

    def CommitExport(self, request: pb.ExportRequest) -> pb.Empty:
        passes.run(self.hosted[request.table], "CommitExport", request)
        return pb.Empty()

    def ReadDeletions(self, request: pb.ReadDeletionsRequest) -> pb.ReadDeletionsResponse:
        table = self.hosted[request.table]
        if request.export_id:
            table.check_export(request.export_id)
        keys = b"".join(table.deletions) if request.export_id else table.native.pending_deletions()
        start = 8 * request.offset
        return pb.ReadDeletionsResponse(keys=keys[start : start + 4 * records.BLOCK_BYTES])

    def CanReach(self, request: pb.CanReachRequest) -> pb.CanReachResponse:
        return pb.CanReachResponse(reachable=self._roots.contain(request.path))

    def SavePart(self, request: pb.SavePartRequest) -> pb.SavePartResponse:
        request.path = self._roots.check(request.path)
        settings = self.hosted[request.scan.table].settings
        read_rows = partial(self.make, "ReadRows")
        return streaming.save_part(read_rows, request, settings, self._storage_options)

    def VerifyPart(self, request: pb.PartRequest) -> pb.Empty:
        request.part.path = self._roots.check(request.part.path)
        write, options = request.write, self._storage_options
        settings = self.hosted[write.table].settings
        parts.verify(request.part, settings, write.with_state, options, write.with_stamps)
        return pb.Empty()

    def LoadPart(self, request: pb.PartRequest) -> pb.Empty:
        path, write = self._roots.check(request.part.path), request.write
        table, me = self.hosted[write.table], self.hosted.identity
        options = self._storage_options
        for block in parts.read(path, table.settings, write.with_state, options, write.with_stamps):
            mine = records.select(block, records.servers_of(block["key"], me.count) == me.index)
            self._load_block(write, mine.tobytes())
        return pb.Empty()

    def HoldServingRows(self, request: pb.HoldServingRowsRequest) -> pb.HoldServingRowsResponse:
        self.hosted.check_identity(request.identity)
        return self.serving.hold(request)

    def WriteServingRows(self, request: pb.WriteServingRowsRequest) -> pb.Empty:
        self.hosted.check_identity(request.identity)
        self.serving.write(request, self.hosted.identity.count)
        return pb.Empty()

    def _load_block(self, write: pb.WriteRowsRequest, block: bytes) -> None:
        _write(self.hosted[write.table], write, block)


def _write(table: HostedTable, how: pb.WriteRowsRequest, block: bytes) -> None:
    table.native.write(how.epoch, block, how.with_state, how.with_stamps, how.mode)


def parse_request(method: str, message: bytes) -> Any:
    return getattr(pb, SERVICE.methods_by_name[method].input_type.name).FromString(message)


def table_of(request: Any) -> pb.TableRef:
    if isinstance(request, pb.SavePartRequest):
        return request.scan.table
    if isinstance(request, pb.PartRequest):
        return request.write.table
    return request if isinstance(request, pb.TableRef) else getattr(request, "table", pb.TableRef())


def _settings(text: str) -> TableSettings | None:
    if len(text) > _MAX_SETTINGS or text.count("[") + text.count("{") > _MAX_NESTING:
        raise ValueError("These table settings are too long to be any table's.")
    fields: Any = json.loads(text) if text else None
    return None if fields is None else TableSettings.from_json(fields)
