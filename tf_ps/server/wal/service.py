"""The service of a server that has a data directory, or backups."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

from google.protobuf.message import Message

from tf_ps import _native
from tf_ps.errors import ServerUnavailableError, TableError
from tf_ps.protos import journal_pb2 as jb
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.server import passes
from tf_ps.server.hosted import HostedTable
from tf_ps.server.maintenance import MaintenanceLock
from tf_ps.server.service import INDIRECT_CALLS, Service, parse_request, table_of
from tf_ps.server.wal.directory import Directory
from tf_ps.server.wal.disk_journal import DiskJournal
from tf_ps.server.wal.journal import Journal
from tf_ps.server.wal.replay import end_replay

COMPACT_AFTER = 64 << 20


class JournaledService(Service):
    """Call `recover` before anything else."""

    def __init__(
        self,
        directory: Directory | None,
        *arguments: Any,
        sync: bool = False,
        compact_after: int = COMPACT_AFTER,
    ) -> None:
        super().__init__(*arguments)
        self.journal = (
            DiskJournal(self, directory, sync, compact_after) if directory else Journal(self)
        )

    def recover(self) -> None:
        self.journal.recover()
        self.finish_passes()

    def take_over(self) -> None:
        """Readies a backup's tables for the clients of a new term."""
        end_replay(self)
        self.journal.terms += 1
        self.hosted.restart_counts()
        for table in self.hosted.tables.values():
            table.lock = MaintenanceLock(table.name)
            if held := self.journal.calls.locks.get(table.id):
                table.lock.request(held, lambda: None)

    def finish_passes(self) -> None:
        """Those that another process began."""
        for table_id in list(self.journal.calls.passes):
            table = self.hosted.tables[table_id]
            # If the disk is full, the table's next change tries again.
            with table.changing, suppress(TableError):
                if table_id in self.journal.calls.passes:
                    self._finish_pass(table)
        self.journal.native.commit()

    def record_jobs(self, changes: Sequence[jb.Job]) -> None:
        for change in changes:
            self._record(jb.Entry(method="Job"), change)

    def Lock(self, request: pb.LockRequest) -> pb.LockResponse:
        """Under etcd its holder is journaled, or every move could hand it to one who waits."""
        response, ref = super().Lock(request), request.table
        is_news = (
            ref.id in self.hosted.tables and self.journal.calls.holder_of(ref.id) != ref.holder
        )
        if self.journal.terms and response.held and is_news:
            self._record_unless_full(jb.Entry(method="Lock", table_id=ref.id), request)
        return response

    def Unlock(self, request: pb.TableRef) -> pb.Empty:
        if request.holder and self.journal.calls.holder_of(request.id) == request.holder:
            self._record_unless_full(jb.Entry(method="Unlock", table_id=request.id), request)
        return super().Unlock(request)

    def _record(self, entry: jb.Entry, payload: Message) -> None:
        with self.journal.recording(entry, [payload.SerializeToString()]):
            pass
        self.journal.native.commit()

    def _record_unless_full(self, entry: jb.Entry, payload: Message) -> None:
        """A server with a full disk can still be saved."""
        try:
            self._record(entry, payload)
        except ServerUnavailableError:
            raise
        except TableError:
            pass

    def make(self, method: str, request: Any, call_id: str = "") -> Any:
        if method in INDIRECT_CALLS or self.only_reads(method, request):
            response = getattr(self, method)(request)
            if method == "ReadRows":  # or a save could hold a push that is then undone
                self.journal.native.commit()
            return response
        table = self.hosted.tables.get(table_of(request).id)
        try:
            # Only pushes come between the entries of a pass.
            with table.changing if table else nullcontext():
                return self._make_change(table, method, request, call_id)
        finally:
            self.journal.native.commit()

    def _make_change(
        self, table: HostedTable | None, method: str, request: Any, call_id: str
    ) -> Any:
        if table and (unfinished := self.journal.calls.passes.get(table.id)):
            response = self._finish_pass(table)
            if call_id and call_id == unfinished.entry.answer.call:
                return response
        if method == "TakeRows" and request.source.id in self.journal.calls.passes:
            raise TableError(f"Table '{request.source.name}' is being shrunk or exported.")
        if method in passes.METHODS:
            nothing_yet = jb.Entry(method=method, answer=jb.Answer(call=call_id))
            return self._pass(self.hosted[request.table], request, nothing_yet)
        ref = getattr(request, "table", pb.TableRef())
        entry, payloads = jb.Entry(method=method, table_id=ref.id), [request.SerializeToString()]
        with self.journal.recording(entry, payloads):
            response = getattr(self, method)(request)
            if method == "ReadRows":  # it has marked the rows that it passed
                marked = pb.ReadRowsRequest.FromString(payloads[0])
                marked.end = response.cursor
                payloads[0] = marked.SerializeToString()
            elif call_id:
                entry.answer.call, entry.answer.response = call_id, response.SerializeToString()
        return response

    def _finish_pass(self, table: HostedTable) -> Any:
        unfinished = self.journal.calls.passes[table.id]
        last = unfinished.entry
        return self._pass(table, parse_request(last.method, unfinished.request), last)

    def _pass(self, table: HostedTable, request: Any, last: jb.Entry) -> Any:
        """Goes on after the entry `last`. Once begun, a pass is finished, even after a restart."""
        method, is_shrink = last.method, last.method == "Shrink"
        counted, uncounted = pb.Count.FromString(last.answer.response).count, 0
        if last.uncounted:
            uncounted = passes.finish(table, method, range(last.shards.first, last.shards.end))
        extra = len(table.native.pending_deletions()) if method == "BeginExport" else 0
        for_the_count = [range(_native.SHARDS, _native.SHARDS)] if is_shrink else []
        for shards in passes.pieces(table, last.shards.end) + for_the_count:
            counted += uncounted
            response = pb.Count(count=counted) if is_shrink else pb.Empty()
            entry = jb.Entry(
                method=method,
                table_id=table.id,
                answer=jb.Answer(call=last.answer.call, response=response.SerializeToString()),
                shards=jb.Shards(first=shards.start, end=shards.stop),
                uncounted=is_shrink and bool(shards),
            )
            payloads = [request.SerializeToString()]
            passes.prepare(table, method, request, shards)
            with self.journal.recording(entry, payloads, extra):
                passes.begin(table, method, request, shards)
                if method == "BeginExport":
                    payloads.append(table.deletions[-1])
            table.evicted_by_shrink += uncounted
            uncounted = passes.finish(table, method, shards)
        return response

    def Purge(self, request: pb.Empty) -> pb.Empty:
        super().Purge(request)
        self.journal.purge()
        return pb.Empty()

    def _load_block(self, write: pb.WriteRowsRequest, block: bytes) -> None:
        """The rows themselves are journaled, so a recovery never needs the checkpoint's files."""
        request = pb.WriteRowsRequest(
            table=write.table,
            epoch=write.epoch,
            mode=write.mode,
            with_state=write.with_state,
            with_stamps=write.with_stamps,
            records=block,
        )
        self.make("WriteRows", request)
